//! All pods' states, put together. This is a pure function.

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{
    insight::{self, Finding, FindingKind, PERIODS, PodState, RankRow, RankState, Setup, Status},
    roster::Roster,
};

use super::{
    links, starvation,
    stragglers::{self, Cause},
    waits,
};

/// Less than this slows large calls down on a busy network.
const AMPLE_BUFFER_BYTES: usize = 1 << 20;

pub fn diagnose(roster: &Roster, mut pods: Vec<PodState>) -> Status {
    pods.retain(|state| is_sound(roster, state));
    pods.sort_by_key(|state| state.pod);
    pods.dedup_by_key(|state| state.pod);
    let ranks: Vec<&RankState> = pods.iter().flat_map(|state| &state.ranks).collect();
    let links: Vec<_> = pods.iter().flat_map(|state| state.links.iter().cloned()).collect();
    let waits = waits::find(&ranks);
    let lateness = stragglers::measure(&pods);

    let mut findings = Vec::new();
    if let Some(failure_report) = pods.iter().find_map(|state| state.failure_report.clone()) {
        findings.push(Finding::new(FindingKind::Failed, &RankSet::default(), failure_report));
    }
    let has_answered =
        |pod: &&PodIndex| pods.binary_search_by_key(&Some(**pod), |state| state.pod).is_ok();
    let silent = roster
        .ranks_of_all(roster.members.iter().map(|pod| &pod.index).filter(|pod| !has_answered(pod)));
    if !silent.is_empty() {
        let detail = format!(
            "the sidecar of {} did not answer: it is frozen or gone, or the coordinator is down",
            roster.describe(&silent)
        );
        findings.push(Finding::new(FindingKind::Silent, &silent, detail));
    }
    findings.extend(waits::judge(roster, &waits, &ranks));
    findings.extend(stragglers::judge(roster, &ranks, &lateness));
    findings.extend(starvation::judge(roster, &pods, &lateness));
    findings.extend(links::judge(roster, &links));

    let row = |(state, late): (&&RankState, &stragglers::Lateness)| {
        let last = &state.periods[0];
        RankRow {
            rank: state.rank,
            pod: roster.home(state.rank).name.clone(),
            has_ended: state.has_ended,
            call: state.open.first().map(|open| (open.call.clone(), open.seconds)),
            calls_per_second: last.iter().map(|period| period.calls as f64).sum::<f64>()
                / PERIODS as f64,
            bytes_per_second: last.iter().map(|period| period.bytes as f64).sum::<f64>()
                / PERIODS as f64,
            lateness: late.share,
        }
    };
    let awaited: RankSet = waits.iter().flat_map(|wait| wait.waiting_for.iter().copied()).collect();
    let late = findings.iter().filter(|finding| finding.kind == FindingKind::Straggler);
    let starved = ranks.iter().zip(&lateness).filter_map(|(state, late)| {
        matches!(late.cause?, Cause::StarvedRank | Cause::StarvedSidecar).then_some(state.rank)
    });
    Status {
        version: insight::VERSION,
        epoch: roster.epoch,
        size: roster.size(),
        waiting_for: awaited.iter().collect(),
        stragglers: late.flat_map(|finding| finding.ranks.iter().copied()).collect(),
        starved: starved.collect(),
        ranks: ranks.iter().zip(&lateness).map(row).collect(),
        advice: advise(roster, &pods).chain(links::advise(roster, &links)).collect(),
        waits,
        links,
        findings,
    }
}

/// Whether every rank and pod that the state names is on the roster.
fn is_sound(roster: &Roster, state: &PodState) -> bool {
    let own = state.pod.map(|pod| roster.ranks_of(pod)).unwrap_or_default();
    let open = || state.ranks.iter().flat_map(|rank| &rank.open);
    own.iter().eq(state.ranks.iter().map(|rank| rank.rank))
        && open().all(|open| open.partners.fits(roster.size()))
        && state
            .links
            .iter()
            .all(|link| Some(link.from) == state.pod && roster.member(link.to).is_some())
}

fn advise<'a>(roster: &'a Roster, pods: &'a [PodState]) -> impl Iterator<Item = Finding> + 'a {
    type Rule = (FindingKind, fn(&Setup) -> bool, &'static str);
    let rules: [Rule; 3] = [
        (
            FindingKind::NoOffload,
            |setup| setup.udp.is_some_and(|(offloads, ..)| !offloads),
            "has no UDP segmentation offload (GSO), which makes large calls several times slower; \
             use Linux 4.18 or later without a sandbox runtime, or set the transport to tcp",
        ),
        (
            FindingKind::SmallBuffer,
            |setup| {
                setup.udp.is_some_and(|(_, granted, asked)| granted < asked.min(AMPLE_BUFFER_BYTES))
            },
            "was granted a socket buffer below 1 MiB; set net.core.rmem_max and net.core.wmem_max to \
             4194304 on its node",
        ),
        (
            FindingKind::Throttled,
            |setup| setup.throttled > insight::THROTTLED,
            "is throttled by its CPU limit; raise or remove the limit in sidecarResources",
        ),
    ];
    rules.into_iter().filter_map(|(kind, applies, text)| {
        let hit = pods
            .iter()
            .filter(|state| applies(&state.setup))
            .filter_map(|state| state.pod.as_ref());
        let ranks = Some(roster.ranks_of_all(hit)).filter(|ranks| !ranks.is_empty())?;
        Some(Finding::new(
            kind,
            &ranks,
            format!("the sidecar of {} {text}", roster.describe(&ranks)),
        ))
    })
}

#[cfg(test)]
mod tests {
    use paceline_core::Rank;
    use paceline_protocol::{
        Epoch,
        insight::{LinkState, Period},
        roster::{Member, PublicKey},
    };

    use super::*;

    /// The kinds and ranks of what is found in three pods, of which `change` alters the second.
    fn found(change: impl Fn(&mut PodState)) -> Vec<(FindingKind, Vec<u32>)> {
        let Status { findings, advice, .. } = status(change);
        let brief =
            |finding: Finding| (finding.kind, finding.ranks.iter().map(|rank| rank.0).collect());
        findings.into_iter().chain(advice).map(brief).collect()
    }

    /// Each second, the rank makes ten calls that block it for so long in all.
    fn block(rank: &mut RankState, blocked_seconds: f64, brief_seconds: f64) {
        let period = Period { calls: 10, bytes: 0, long_calls: 10, blocked_seconds, brief_seconds };
        rank.periods[0] = [period; PERIODS];
    }

    fn status(change: impl Fn(&mut PodState)) -> Status {
        let pods = || (0..3).map(PodIndex);
        let member = |index: PodIndex| Member {
            zone: String::new(),
            index,
            name: String::new(),
            node: String::new(),
            address: [127, 0, 0, 1].into(),
            ports: Vec::new(),
            key: PublicKey([0; 32]),
        };
        let roster = Roster {
            milestone: None,
            resumption: None,
            epoch: Epoch(1),
            ranks_per_pod: 1,
            restarts: 0,
            members: pods().map(member).collect(),
        };
        let state = |pod: PodIndex| PodState {
            pod: Some(pod),
            ranks: vec![RankState { rank: Rank(pod.0), ..RankState::default() }],
            setup: Setup { udp: Some((true, 4 << 20, 4 << 20)), ..Setup::default() },
            ..PodState::default()
        };
        let mut states: Vec<_> = pods().map(state).collect();
        states.iter_mut().for_each(|state| block(&mut state.ranks[0], 0.8, 0.0));
        change(&mut states[1]);
        diagnose(&roster, states)
    }

    /// Takes milliseconds of each second: the rank's lateness, its waits, and its sidecar's.
    fn late(late_ms: u32, rank_ms: u32, sidecar_ms: u32) -> impl Fn(&mut PodState) {
        move |pod| {
            block(&mut pod.ranks[0], 0.8 - f64::from(late_ms) / 1e3, 0.0);
            pod.ranks[0].starved_ms[0] = [rank_ms; PERIODS];
            pod.starved_ms[0] = [sidecar_ms; PERIODS];
        }
    }

    #[test]
    fn a_late_rank_is_a_straggler_only_if_waiting_for_cores_does_not_explain_it() {
        let [straggler, starved] =
            [FindingKind::Straggler, FindingKind::Starved].map(|kind| (kind, vec![1]));
        assert_eq!(found(late(700, 20, 20)), std::slice::from_ref(&straggler));
        assert_eq!(found(late(700, 300, 20)), [straggler, starved]);
        assert_eq!(found(late(120, 20, 20)), []);
        for (rank_ms, sidecar_ms, subject) in [(150, 20, "rank 1"), (20, 150, "the sidecar of")] {
            let Status { findings, stragglers, starved, .. } =
                status(late(200, rank_ms, sidecar_ms));
            assert_eq!((findings.len(), stragglers, starved), (1, vec![], vec![Rank(1)]));
            let detail = &findings[0].detail;
            assert!(detail.starts_with(subject) && detail.contains("up to 15%"), "{detail}");
        }
    }

    #[test]
    fn waiting_that_makes_nobody_late_is_reported_only_if_it_is_severe_and_lasts() {
        assert_eq!(found(late(0, 200, 200)), []);
        assert_eq!(found(|pod| pod.starved_ms[0] = [0, 900, 900, 900]), []);
        assert_eq!(found(late(0, 0, 300)), [(FindingKind::Starved, vec![1])]);
    }

    #[test]
    fn calls_that_are_only_just_brief_make_no_straggler() {
        assert_eq!(found(|pod| block(&mut pod.ranks[0], 0.0, 0.75)), []);
    }

    #[test]
    fn a_long_round_trip_is_reported_once_it_is_known_even_of_a_starved_sidecar() {
        let distant = |is_rtt_provisional| {
            found(|pod| {
                late(0, 0, 900)(pod);
                let near = LinkState { from: PodIndex(1), ..LinkState::default() };
                let to = PodIndex(2);
                let far = LinkState { to, rtt_seconds: 0.152, is_rtt_provisional, ..near.clone() };
                pod.links = vec![near, far];
            })
        };
        assert_eq!(distant(true), [(FindingKind::Starved, vec![1])]);
        assert_eq!(distant(false)[1..], [(FindingKind::SlowLink, vec![1, 2])]);
    }

    #[test]
    fn each_fault_of_a_node_is_named_alone() {
        assert_eq!(found(|_| ()), []);
        assert_eq!(found(|pod| pod.setup.throttled = 0.3), [(FindingKind::Throttled, vec![1])]);
        assert_eq!(
            found(|pod| pod.setup.udp = Some((false, 1, 1))),
            [(FindingKind::NoOffload, vec![1])]
        );
        assert_eq!(
            found(|pod| pod.setup.udp = Some((true, 212_992, 4 << 20))),
            [(FindingKind::SmallBuffer, vec![1])]
        );
    }

    #[test]
    fn a_pod_that_names_unknown_ranks_or_pods_counts_as_silent() {
        let silent = [(FindingKind::Silent, vec![1])];
        assert_eq!(found(|pod| pod.ranks[0].rank = Rank(9)), silent);
        assert_eq!(
            found(|pod| pod.links.push(LinkState {
                from: PodIndex(1),
                to: PodIndex(9),
                ..Default::default()
            })),
            silent
        );
    }
}
