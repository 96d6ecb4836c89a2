//! What the sidecars and the pods' owner are told.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Epoch,
    insight::Finding,
    launch::JOB_HAS_FAILED,
    roster::{
        Assignment, Closing, LISTED_PODS, Member, Progress, PublicKey, Roster, Standing, Wait,
    },
};

use super::{
    last_calls::LastCalls,
    lists::Lists,
    pod::{Departure, Pod},
    state::{Membership, Outcome},
    swaps::{Decision, Lessons},
};
use crate::{line::RosterLines, shape::Replacement};

/// How long all pods have to report their waits, before those who have none are named.
const STALL_QUERY_TIME: Duration = Duration::from_secs(2);

/// The state of a job, for whoever owns its pods.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Summary {
    pub roster: Option<Arc<Roster>>,
    pub restarts: u32,
    /// Pods outside the roster that could be on the next, by name.
    pub joiners: BTreeSet<String>,
    /// Pods that wait to take the place of another, by name.
    pub spares: BTreeSet<String>,
    /// The members that could hand the job's state on, by name.
    pub holders: BTreeSet<String>,
    /// How many members may be stopped at the same time.
    pub dispensable: u32,
    /// Members that have had no stream for a long time, without which the job cannot regroup.
    pub unreachable: Vec<String>,
    /// Pods whose ranks have run, and whose place another has taken. They are no use as spares.
    pub displaced: Vec<String>,
    /// The straggler that is to be stopped, so that a spare takes its place.
    pub to_swap: Option<String>,
    /// The latest decisions about stragglers, and what the job has learned from all of them.
    pub decisions: Vec<Decision>,
    pub lessons: Lessons,
    /// What the job is waiting for, if it is not running.
    pub wait_reason: Option<String>,
    /// The first error of the last epoch that had one.
    pub failure_report: Option<(Epoch, String)>,
    pub stall: Option<String>,
    /// Pods that the job has given up on, which may still be running.
    pub given_up: Vec<Member>,
    pub outcome: Option<Outcome>,
    /// What slows this epoch down.
    pub findings: Vec<Finding>,
    pub last_calls: Arc<LastCalls>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct View {
    pub summary: Summary,
    pub(crate) roster_lines: Option<RosterLines>,
    /// What is the same for all pods, apart from the lists.
    shared: Progress,
    whole_lists: Lists,
    short_lists: Lists,
    own: BTreeMap<PublicKey, Own>,
}

/// The part of a view that concerns only one pod.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Own {
    index: PodIndex,
    is_member: bool,
    is_surplus: bool,
    departure: Option<Departure>,
    start: Option<Assignment>,
    /// The number of its doubt, and the doubted pods that have finished.
    doubt: Option<(u64, Vec<PodIndex>)>,
}

impl View {
    /// What this pod is told. If it is `compact`, neither the size of that nor the time to make it
    /// grows with the job. It is called for every stream after every round.
    pub fn progress(&self, pod: PublicKey, compact: bool) -> Progress {
        let Lists { gone, retired, waiting_for, waits_for_many } =
            if compact { &self.short_lists } else { &self.whole_lists }.clone();
        let mut progress =
            Progress { gone, retired, waiting_for, waits_for_many, ..self.shared.clone() };
        let Some(own) = self.own.get(&pod) else { return progress };
        if self.whole_lists.waiting_for.binary_search(&own.index).is_ok()
            && own.departure.is_none()
            && let Err(position) = progress.waiting_for.binary_search(&own.index)
        {
            progress.waiting_for.insert(position, own.index);
        }
        if !own.is_member {
            progress.joiners = 0;
        } else if compact && progress.joiners as usize > LISTED_PODS {
            progress.joiners = 1 << progress.joiners.ilog2();
        }
        progress.surplus.extend(own.is_surplus.then_some(own.index));
        if let Some((number, finished)) = &own.doubt {
            (progress.answers_doubt, progress.finished) = (Some(*number), finished.clone());
        }
        Progress { start: own.start, closing: self.closing(own), ..progress }
    }

    fn closing(&self, pod: &Own) -> Option<Closing> {
        match (&pod.departure, &self.summary.outcome) {
            (Some(Departure::Drained), _) => Some(Closing::Drained),
            (Some(departure @ (Departure::Gone(_) | Departure::GivenUp)), _) => {
                Some(Closing::Failed(format!(
                    "the job has given up on this pod: {}",
                    departure.reason()
                )))
            }
            (_, Some(Outcome::Failed(cause))) => {
                Some(Closing::Failed(format!("{JOB_HAS_FAILED}: {cause}")))
            }
            (None, Some(Outcome::Complete)) => Some(Closing::Finished),
            _ => None,
        }
    }
}

/// Merges halves, since adding the sets one by one would sort a growing list each time.
fn union(sets: &[&RankSet]) -> RankSet {
    match sets {
        [] => RankSet::default(),
        [set] => RankSet::clone(set),
        _ => {
            let (first, second) = sets.split_at(sets.len() / 2);
            let mut all = union(first);
            all.add(&union(second));
            all
        }
    }
}

impl Membership {
    pub fn view(&self, now: Instant) -> View {
        let (whole_lists, short_lists) = self.lists();
        let staying = self.members().any(|pod| pod.is_active() && !pod.report.leaving);
        let shared = Progress {
            epoch: self.epoch(),
            impasse: self.no_quorum(),
            joiners: self.joiners(now),
            unit_pods: if self.shape.min_pods < self.shape.pods { self.shape.unit_pods } else { 1 },
            resumption: self.resumption,
            drains: staying && self.shape.lets_pods_leave(),
            is_evicting: self.shape.replacement != Replacement::Never
                && self.members().any(|pod| pod.report.leaving),
            is_rigid: self.is_rigid(),
            asks_waits: self.stalled_since.is_some(),
            ..Progress::default()
        };
        let outside = self.candidates().into_values().filter(|pod| !pod.is_member);
        let name = |pod: &Pod| pod.member.name.clone();
        let is_unreachable = |pod: &&Pod| pod.unreachable_at().is_some_and(|at| at <= now);
        let swaps = self.swaps.as_ref();
        let summary = Summary {
            spares: self.spares().map(name).collect(),
            holders: self.members().filter(|pod| pod.holds_state).map(name).collect(),
            dispensable: self.dispensable(),
            unreachable: self.members().filter(is_unreachable).map(name).collect(),
            displaced: self.displaced().map(name).collect(),
            to_swap: self.to_swap().map(name),
            decisions: swaps.map(|swaps| swaps.decisions.clone()).unwrap_or_default(),
            lessons: swaps.map(|swaps| swaps.lessons.clone()).unwrap_or_default(),
            roster: self.roster.clone(),
            restarts: self.restarts,
            joiners: outside.map(name).collect(),
            wait_reason: self.wait_reason(&whole_lists.waiting_for),
            failure_report: self.failure_report.clone(),
            stall: self.stall(now),
            given_up: self
                .pods
                .values()
                .filter(|pod| pod.departure == Some(Departure::GivenUp))
                .map(|pod| pod.member.clone())
                .collect(),
            outcome: self.outcome.clone(),
            findings: if self.findings.0 == self.epoch() {
                self.findings.1.clone()
            } else {
                Vec::new()
            },
            last_calls: self.last_calls.clone(),
        };
        let starts = self.starts();
        let own = |pod: &Pod| Own {
            index: pod.member.index,
            is_member: pod.is_member,
            is_surplus: pod.is_member && pod.member.index.0 >= self.shape.pods,
            departure: pod.departure.clone(),
            doubt: pod.report.doubt.as_ref().map(|doubt| self.answer(doubt)),
            start: starts.get(&pod.member.key).copied(),
        };
        View {
            summary,
            roster_lines: self.roster_lines.clone(),
            shared,
            whole_lists,
            short_lists,
            own: self.pods.iter().map(|(key, pod)| (*key, own(pod))).collect(),
        }
    }

    fn wait_reason(&self, waiting_for: &[PodIndex]) -> Option<String> {
        const SHOWN: usize = 16;
        if self.roster.is_some() && !self.finished.is_empty() {
            return None;
        }
        // A pod that an earlier epoch left out may be given up while this one runs.
        let is_current = |(epoch, _): &&(Epoch, _)| *epoch == self.epoch();
        let failed = self.failure_report.as_ref().filter(is_current);
        let failed = failed.filter(|_| self.first_loss.is_some());
        let shown = waiting_for.iter().take(SHOWN).map(PodIndex::to_string);
        let more =
            (waiting_for.len() > SHOWN).then(|| format!("{} more", waiting_for.len() - SHOWN));
        match waiting_for.len() {
            0 => failed.map(|(_, failure_report)| failure_report.clone()),
            1 => Some(format!("waiting for pod {}", waiting_for[0])),
            _ => Some(format!("waiting for pods {}", paceline_core::list(shown.chain(more)))),
        }
    }

    /// How many pods a regroup would add, or if that is more, how many wait to leave.
    fn joiners(&self, now: Instant) -> u32 {
        let current = self.epoch();
        let mut expected = self.candidates();
        expected.retain(|_, pod| pod.is_member || pod.is_ready(current));
        let arriving = self.pick(expected, now).values().filter(|pod| !pod.is_member).count();
        let leaving = |pod: &&Pod| pod.report.leaving || self.drops(pod);
        let members = || self.members().filter(|pod| pod.is_active());
        let departing = members().filter(leaving).count();
        let goes_on = self.shape.lets_pods_leave() && departing < members().count();
        arriving.max(if goes_on { departing } else { 0 }) as u32
    }

    /// The ranks to give to each pod that waits to start its processes. A member gets its place on
    /// the roster. Any other pod gets the place that it is expected to have in the next epoch, once
    /// enough pods have registered to predict that.
    fn starts(&self) -> BTreeMap<PublicKey, Assignment> {
        let Some(roster) = self.roster.as_ref().filter(|_| self.outcome.is_none()) else {
            return BTreeMap::new();
        };
        let mut expected = self.candidates();
        let in_doubt = |pod: &Pod| pod.streams == 0 && pod.suspected_since.is_some();
        expected.retain(|_, pod| pod.silent_since.is_none() && !in_doubt(pod));
        let enough = self.shape.is_enough(expected.keys().copied());
        let expected: Vec<_> = expected.values().map(|pod| &pod.member).collect();
        let on_roster: Vec<_> = roster.members.iter().collect();
        let start = |pod: &Pod| {
            let in_place = pod
                .current_report(roster.epoch)
                .is_some_and(|report| report.standing == Standing::Working);
            let members = if in_place { &on_roster } else { enough.then_some(&expected)? };
            let position =
                members.binary_search_by_key(&pod.member.index, |member| member.index).ok()?;
            (members[position].key == pod.member.key).then(|| Assignment {
                first_rank: Rank(position as u32 * roster.ranks_per_pod),
                ranks_per_pod: roster.ranks_per_pod,
                world_size: members.len() as u32 * roster.ranks_per_pod,
                restarts: if in_place { roster.restarts } else { self.restarts },
                max_restarts: self.shape.max_restarts,
                master_address: members[0].address,
            })
        };
        let awaiting =
            self.pods.iter().filter(|(_, pod)| pod.report.awaits_start && pod.is_active());
        awaiting.filter_map(|(key, pod)| Some((*key, start(pod)?))).collect()
    }

    fn waits(&self) -> impl Iterator<Item = &Wait> {
        let current = self.epoch();
        let size = self.roster.as_ref().map_or(0, |roster| roster.size());
        (self.members().filter(|pod| pod.is_active()))
            .filter_map(move |pod| pod.current_report(current)?.wait.as_ref())
            .filter(move |wait| wait.ranks.fits(size) && wait.awaited.fits(size))
    }

    pub(super) fn note_stall(&mut self, now: Instant) {
        let stalled = self.waits().any(|wait| wait.overlong.is_some());
        self.stalled_since = stalled.then_some(self.stalled_since.unwrap_or(now));
    }

    pub(super) fn stall_shows_at(&self) -> Option<Instant> {
        self.stalled_since.map(|since| since + STALL_QUERY_TIME)
    }

    /// The ranks that others wait for, and that wait for nobody themselves, hold the job up.
    fn stall(&self, now: Instant) -> Option<String> {
        let roster =
            self.roster.as_ref().filter(|_| self.stall_shows_at().is_some_and(|at| at <= now))?;
        let waiting = union(&Vec::from_iter(self.waits().map(|wait| &wait.ranks)));
        let awaited = union(&Vec::from_iter(self.waits().map(|wait| &wait.awaited)));
        let call = self.waits().filter_map(|wait| wait.overlong.as_ref()).min()?;
        let absent = awaited.without(&waiting);
        if absent.is_empty() {
            let moving = self.waits().any(|wait| wait.moving);
            return (!moving).then(|| format!("{waiting} wait for each other, as in {call}"));
        }
        Some(format!(
            "{call} is waiting for {}; check that rank's log, or inspect its stack with py-spy or gdb",
            roster.describe(&absent)
        ))
    }
}
