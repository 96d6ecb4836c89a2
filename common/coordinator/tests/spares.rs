//! Spares, evictions, crash loops and swaps, with sidecars that do at once what they are told.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use paceline_coordinator::{Lessons, Membership, Outcome, Replacement, Shape, Summary};
use paceline_core::{PodIndex, Rank};
use paceline_protocol::{
    Epoch,
    checkpoint::Resumption,
    insight::{Finding, FindingKind},
    roster::{Member, Milestone, Pace, PublicKey, Report, Standing},
};

struct Job {
    membership: Membership,
    shape: Shape,
    now: Instant,
    /// By name, with whether the pod's ranks have been started.
    pods: BTreeMap<String, (Member, bool)>,
    added: u8,
    /// What all reports have in common.
    common: Report,
    has_loop: bool,
}

fn shape(replacement: Replacement, max_restarts: u32) -> Shape {
    Shape { pods: 3, ranks_per_pod: 1, min_pods: 3, unit_pods: 1, max_restarts, replacement }
}

impl Job {
    fn new(shape: Shape, membership: Membership) -> Self {
        let (now, common) = (Instant::now(), Report::default());
        Self { membership, shape, now, pods: BTreeMap::new(), added: 0, common, has_loop: true }
    }

    /// The first pods of this shape run, and are named by their indexes.
    fn running(shape: Shape, pods: u32) -> Self {
        let mut job = Self::new(shape, Membership::new(shape, Epoch(0)));
        (0..pods).for_each(|index| job.add(&index.to_string(), index, "node"));
        job.now += Duration::from_secs(15);
        job.regroup();
        job
    }

    /// Pods a, b and c are members on nodes of their own. The spare, which came first, is d.
    fn with_spare_on(node: &str) -> Self {
        let shape = shape(Replacement::WhileAnySurvives, 0);
        let membership = Membership::new(shape, Epoch(0)).with_spares();
        let mut job = Self::new(shape, membership.with_swaps(Lessons::default()));
        job.add("d", 3, node);
        job.membership.decide(job.now);
        for (index, name) in (0..).zip(["a", "b", "c"]) {
            job.add(name, index, name);
        }
        job.regroup();
        assert_eq!(job.members(), "a b c");
        job
    }

    fn add(&mut self, name: &str, index: u32, node: &str) {
        self.added += 1;
        let member = Member {
            index: PodIndex(index),
            name: name.into(),
            node: node.into(),
            zone: String::new(),
            address: Ipv4Addr::LOCALHOST.into(),
            ports: vec![1],
            key: PublicKey([self.added; 32]),
        };
        self.membership.register(member.clone(), self.now).expect("a new pod");
        self.pods.insert(name.into(), (member, false));
        self.report(name, Standing::Starting, false);
    }

    fn summary(&self) -> Summary {
        self.membership.view(self.now).summary
    }

    fn epoch(&self) -> Epoch {
        self.summary().roster.map_or(Epoch(0), |roster| roster.epoch)
    }

    fn members(&self) -> String {
        let roster = self.summary().roster.expect("an epoch");
        Vec::from_iter(roster.members.iter().map(|member| &*member.name)).join(" ")
    }

    fn report(&mut self, name: &str, standing: Standing, leaving: bool) {
        let (Member { key, .. }, has_started) = self.pods[name];
        let (epoch, awaits_start, agrees) =
            (self.epoch(), !has_started, has_started && self.has_loop);
        let report =
            Report { epoch, standing, awaits_start, agrees, leaving, ..self.common.clone() };
        self.membership.report(key, report, self.now);
    }

    /// Starts the ranks of the pods that are told to, and has all that run take this standing.
    fn round(&mut self, standing: Standing) {
        if let Some(roster) = self.membership.decide(self.now) {
            self.membership.commit(roster, self.now);
        }
        let view = self.membership.view(self.now);
        for (name, (member, has_started)) in self.pods.clone() {
            let has_started = has_started || view.progress(member.key, true).start.is_some();
            self.pods.insert(name.clone(), (member, has_started));
            self.report(
                &name,
                if has_started { standing.clone() } else { Standing::Starting },
                false,
            );
        }
    }

    fn regroup(&mut self) {
        let before = self.epoch();
        for _ in 0..4 {
            let is_due = self.epoch() == before && before != Epoch(0);
            if is_due {
                self.round(Standing::Ready);
                if let Some(roster) = self.membership.decide(self.now) {
                    self.membership.commit(roster, self.now);
                }
            } else {
                self.round(Standing::Working);
            }
        }
    }

    fn drain(&mut self, name: &str) {
        self.report(name, Standing::Ready, true);
        self.pods.remove(name);
        self.regroup();
    }

    /// Surveys of 5 s each, which name the rank.
    fn survey(&mut self, count: u32, straggler: Option<u32>, calls: u32) -> Option<String> {
        let key = self.summary().roster.expect("an epoch").members[0].key;
        let finding = |rank| Finding {
            kind: FindingKind::Straggler,
            ranks: vec![Rank(rank)],
            detail: String::new(),
        };
        for _ in 0..count {
            let pace = Pace { epoch: self.epoch(), calls, ms: 5000 };
            self.membership.note_findings(key, Vec::from_iter(straggler.map(finding)), Some(pace));
        }
        self.summary().to_swap
    }

    fn decisions(&self) -> Vec<&'static str> {
        self.summary().decisions.iter().map(|decision| decision.reason).collect()
    }
}

#[test]
fn a_spare_takes_the_ranks_of_each_pod_that_leaves_and_starts_none_before() {
    let mut job = Job::with_spare_on("d");
    assert!(!job.pods["d"].1 && job.summary().spares.contains("d"));
    job.drain("b");
    assert_eq!(job.members(), "a d c");
    job.add("e", 1, "b");
    job.round(Standing::Working);
    assert!(!job.pods["e"].1);
    job.drain("a");
    assert_eq!((job.members(), job.summary().restarts), ("e d c".into(), 0));
}

#[test]
fn a_new_coordinator_keeps_the_seats_and_names_the_members_that_do_not_come_back() {
    let mut job = Job::with_spare_on("d");
    job.drain("a");
    let roster = job.summary().roster.expect("an epoch");
    job.membership = Membership::restore(job.shape, roster, job.now).with_spares();
    for name in ["d", "b"] {
        job.membership.register(job.pods[name].0.clone(), job.now).expect("the same pod");
    }
    job.membership.decide(job.now);
    assert!(job.summary().unreachable.is_empty());
    job.now += Duration::from_secs(20);
    assert_eq!((job.members(), job.summary().unreachable), ("d b c".into(), vec!["c".into()]));
}

#[test]
fn a_spare_is_not_started_at_the_end_and_its_loss_is_not_the_jobs() {
    let mut job = Job::with_spare_on("d");
    job.add("e", 4, "e");
    job.membership.lose("e", "it was deleted");
    for name in ["a", "b", "c"] {
        assert_eq!((job.summary().outcome, job.summary().wait_reason), (None, None));
        job.report(name, Standing::Finished, false);
        job.membership.decide(job.now);
        let view = job.membership.view(job.now);
        assert_eq!(view.progress(job.pods["d"].0.key, true).start, None);
    }
    assert_eq!(job.summary().outcome, Some(Outcome::Complete));
}

#[test]
fn an_eviction_uses_no_restart_and_a_loss_does() {
    let shape = shape(Replacement::AfterEviction, 1);
    let mut job = Job::new(shape, Membership::new(shape, Epoch(0)));
    (0..).zip(["a", "b", "c"]).for_each(|(index, name)| job.add(name, index, name));
    job.regroup();
    job.membership.evict("b", "it was deleted");
    assert_eq!(job.summary().restarts, 0);
    job.membership.lose("c", "it crashed");
    assert_eq!((job.summary().restarts, job.summary().outcome), (1, None));
}

#[test]
fn a_job_that_has_regrouped_is_not_said_to_wait_when_a_pod_outside_it_is_lost() {
    let shape = Shape { min_pods: 2, ..shape(Replacement::WhileAnySurvives, 0) };
    let mut job = Job::new(shape, Membership::new(shape, Epoch(0)));
    (0..).zip(["a", "b", "c"]).for_each(|(index, name)| job.add(name, index, name));
    job.regroup();
    let report =
        Report { epoch: Epoch(1), failure_report: Some("c is lost".into()), ..Report::default() };
    job.membership.report(job.pods["a"].0.key, report, job.now);
    job.membership.lose("c", "its node is gone");
    assert_eq!(job.summary().wait_reason.as_deref(), Some("c is lost"));
    job.regroup();
    job.add("d", 2, "d");
    job.membership.lose("d", "its node is gone");
    assert_eq!((job.members(), job.summary().wait_reason), ("a b".into(), None));
}

#[test]
fn a_lasting_straggler_is_swapped_and_its_node_is_used_last() {
    let mut job = Job::with_spare_on("d");
    for _ in 0..30 {
        assert_eq!((job.survey(4, Some(1), 50), job.survey(1, None, 100)), (None, None));
    }
    assert_eq!(job.survey(5, Some(1), 50), Some("b".into()));
    job.add("e", 1, "b");
    job.drain("b");
    // The program is slow at first.
    job.survey(6, None, 10);
    assert_eq!((job.members(), job.survey(5, None, 100)), ("a d c".into(), None));
    assert_eq!(job.survey(20, Some(2), 50), None);
    assert_eq!(job.decisions(), ["StragglerSwapped", "SwapHelped", "StragglerKept"]);
    assert!(job.summary().decisions[1].note.contains("2.00 times"));
}

#[test]
fn a_rank_with_more_work_is_moved_once_and_two_such_ranks_end_all_swaps() {
    let mut job = Job::with_spare_on("d");
    for (rank, name, next) in [(0, "a", "e"), (1, "b", "f")] {
        assert_eq!(job.survey(5, Some(rank), 50).as_deref(), Some(name));
        job.drain(name);
        job.add(next, rank, next);
        assert_eq!(job.survey(100, Some(rank), 51), None);
    }
    assert_eq!(job.survey(100, Some(2), 50), None);
    assert_eq!(job.decisions(), ["StragglerSwapped", "SwapDidNotHelp"].repeat(2));
    assert!(job.summary().lessons.slow_nodes.is_empty());
}

#[test]
fn a_straggler_is_not_swapped_for_a_spare_on_its_own_node() {
    let mut job = Job::with_spare_on("b");
    assert_eq!((job.survey(20, Some(1), 50), job.decisions()), (None, vec!["StragglerKept"]));
}

#[test]
fn evictions_leave_a_whole_unit_and_pause_only_a_job_that_cannot_shrink() {
    for (pods, present, min_pods, unit_pods, dispensable) in [
        (4, 4, 2, 1, 2),
        (4, 4, 4, 1, 1),
        (4, 2, 2, 1, 0),
        (2, 2, 1, 1, 1),
        (1, 1, 1, 1, 0),
        (8, 8, 2, 2, 3),
        (8, 4, 2, 2, 1),
        (4, 4, 2, 2, 1),
        (4, 4, 4, 4, 0),
    ] {
        let shape = Shape { pods, min_pods, unit_pods, ..shape(Replacement::WhileAnySurvives, 0) };
        let job = Job::running(shape, present);
        assert_eq!(job.summary().dispensable, dispensable, "{present} of {shape:?}");
    }
}

#[test]
fn a_program_without_an_elastic_loop_spares_a_pod_only_if_it_may_restart() {
    for restarts in [0, 1] {
        let mut job = Job::running(shape(Replacement::WhileAnySurvives, restarts), 3);
        job.has_loop = false;
        job.round(Standing::Working);
        assert_eq!(job.summary().dispensable, restarts);
    }
}

#[test]
fn a_job_with_checkpoints_spares_one_pod_and_the_next_only_after_another_checkpoint() {
    let shape = Shape { pods: 4, min_pods: 1, ..shape(Replacement::WhileAnySurvives, 0) };
    let mut job = Job::running(shape, 4);
    job.common.resumption = Some(Resumption::Warm);
    for (steps, pod) in [(1, "0"), (2, "1")] {
        job.round(Standing::Working);
        assert_eq!(job.summary().dispensable, 0);
        job.common.milestone = Some(Milestone { training: 1, steps });
        job.round(Standing::Working);
        assert_eq!(job.summary().dispensable, 1);
        job.common.milestone = None;
        job.drain(pod);
    }
    assert_eq!((job.members(), job.summary().dispensable), ("2 3".into(), 0));
}

#[test]
fn pods_that_keep_failing_end_the_job_unless_it_gets_further() {
    for gain in [0, 1] {
        let mut job = Job::running(shape(Replacement::WhileAnySurvives, 0), 3);
        let mut name = "2".to_owned();
        for round in 0..30 {
            job.common.milestone = Some(Milestone { training: 1, steps: 7 + gain * round });
            job.round(Standing::Working);
            job.report(&name, Standing::Failed { reason: "a bad sample".into() }, false);
            job.pods.remove(&name);
            name = format!("2-{round}");
            job.add(&name, 2, "node");
            job.regroup();
        }
        let cause = "20 restarts in a row made no progress; then a bad sample";
        assert_eq!(job.summary().outcome, (gain == 0).then(|| Outcome::Failed(cause.into())));
    }
}

#[test]
fn a_new_coordinator_seats_a_spare_whose_ranks_the_old_one_has_started() {
    let mut job = Job::with_spare_on("d");
    job.pods.remove("a");
    job.membership.lose("a", "it was deleted");
    job.round(Standing::Ready);
    assert!(job.pods["d"].1);
    let roster = job.summary().roster.expect("an epoch");
    job.membership = Membership::restore(job.shape, roster, job.now).with_spares();
    job.membership.lose("a", "it was deleted");
    for (member, _) in job.pods.values() {
        job.membership.register(member.clone(), job.now).expect("the same pod");
    }
    job.regroup();
    assert_eq!(job.members(), "d b c");
}

#[test]
fn a_spare_is_one_again_if_the_member_that_it_was_to_replace_answers() {
    let mut job = Job::with_spare_on("d");
    job.common.silent = vec![PodIndex(2)];
    job.report("a", Standing::Working, false);
    job.membership.decide(job.now);
    assert!(job.summary().spares.is_empty());
    job.common.silent.clear();
    job.report("a", Standing::Working, false);
    job.membership.decide(job.now);
    assert!(job.summary().spares.contains("d"));
}

#[test]
fn a_member_whose_node_has_got_another_zone_comes_back_and_keeps_its_old_one() {
    let mut job = Job::running(shape(Replacement::Never, 0), 3);
    let roster = job.summary().roster.expect("an epoch");
    job.membership = Membership::restore(job.shape, roster.clone(), job.now);
    for member in &roster.members {
        let moved = Member { zone: "new".into(), ..member.clone() };
        let other = Member { name: "other".into(), ..member.clone() };
        assert_eq!(job.membership.register(moved, job.now), Ok(()));
        assert!(job.membership.register(other, job.now).is_err());
    }
    job.regroup();
    let next = job.summary().roster.expect("an epoch");
    assert_eq!((next.epoch, &next.members), (Epoch(2), &roster.members));
}
