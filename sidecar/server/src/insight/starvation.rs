//! Sidecars and ranks that are ready to run, and wait for a core.
//!
//! The kernel counts that time for each thread. A sidecar reads the count of its event loop, and a
//! client library passes on those of the threads that make its calls.

use std::time::Duration;

use paceline_core::RankSet;
use paceline_protocol::{
    LocalRank,
    insight::{Finding, FindingKind, PERIOD_SECONDS, PERIODS, PodState, Starvation},
    roster::Roster,
};

use super::stragglers::{Cause, Lateness};

/// Waiting for this share of each period is reported even if it makes no rank later than the others.
const SEVERE: f64 = 0.25;

#[derive(Default, Clone)]
struct Log {
    /// The period that is running, for each length of period.
    running: [Duration; PERIOD_SECONDS.len()],
    whole_ms: Starvation,
}

impl Log {
    fn add(&mut self, waited: Duration) {
        self.running.iter_mut().for_each(|sum| *sum = sum.saturating_add(waited));
    }

    fn end_period(&mut self, scale: usize) {
        let waited_ms = std::mem::take(&mut self.running[scale]).as_millis();
        self.whole_ms[scale].rotate_left(1);
        self.whole_ms[scale][PERIODS - 1] = waited_ms.try_into().unwrap_or(u32::MAX);
    }
}

/// One pod's waits, in the same periods as the engine's record of calls.
pub struct RecentStarvation {
    sidecar: Log,
    ranks: Vec<Log>,
    seconds: u64,
}

impl RecentStarvation {
    pub fn new(ranks: u32) -> Self {
        Self { sidecar: Log::default(), ranks: vec![Log::default(); ranks as usize], seconds: 0 }
    }

    pub fn add(&mut self, rank: LocalRank, waited: Duration) {
        self.ranks[rank.index()].add(waited);
    }

    pub fn end_second(&mut self, sidecar_waited: Duration) {
        self.sidecar.add(sidecar_waited);
        self.seconds += 1;
        for (scale, length) in PERIOD_SECONDS.into_iter().enumerate() {
            if self.seconds.is_multiple_of(length) {
                self.sidecar.end_period(scale);
                self.ranks.iter_mut().for_each(|log| log.end_period(scale));
            }
        }
    }

    pub fn describe(&self, state: &mut PodState) {
        state.starved_ms = self.sidecar.whole_ms;
        for (rank, log) in state.ranks.iter_mut().zip(&self.ranks) {
            rank.starved_ms = log.whole_ms;
        }
    }
}

/// The share of the last periods of one length that was spent waiting.
pub fn share(starved_ms: &Starvation, scale: usize) -> f64 {
    let total_ms: f64 = starved_ms[scale].into_iter().map(f64::from).sum();
    (total_ms / 1e3 / (PERIODS as u64 * PERIOD_SECONDS[scale]) as f64).min(1.0)
}

/// The share of the shortest periods in each of which the waiting was severe.
fn severe_share(starved_ms: &Starvation) -> Option<f64> {
    let is_severe = |scale: &usize| {
        let least_ms = SEVERE * PERIOD_SECONDS[*scale] as f64 * 1e3;
        starved_ms[*scale].iter().all(|ms| f64::from(*ms) >= least_ms)
    };
    (0..PERIOD_SECONDS.len()).find(is_severe).map(|scale| share(starved_ms, scale))
}

/// At most one finding for all starved sidecars, and one for all starved ranks. `lateness` has an
/// entry for each rank of `pods`.
pub fn judge(roster: &Roster, pods: &[PodState], lateness: &[Lateness]) -> Vec<Finding> {
    let (mut sidecars, mut ranks) = (Vec::new(), Vec::new());
    let homes = pods.iter().flat_map(|pod| pod.ranks.iter().map(move |rank| (pod, rank)));
    for ((pod, state), late) in homes.zip(lateness) {
        let starved = |cause, starved_ms| {
            let delaying = (late.cause == Some(cause)).then(|| share(starved_ms, late.scale));
            Some((state.rank, delaying.or_else(|| severe_share(starved_ms))?))
        };
        sidecars.extend(starved(Cause::StarvedSidecar, &pod.starved_ms));
        ranks.extend(starved(Cause::StarvedRank, &state.starved_ms));
    }
    let kinds = [
        (sidecars, "the sidecar of ", "raise the CPU request and limit in sidecarResources"),
        (ranks, "", "raise the trainer's CPU request and limit, give it fewer threads or workers"),
    ];
    let name = |(starved, subject, remedy): (Vec<(_, f64)>, _, _)| {
        let percent = starved.iter().map(|(_, share)| *share).reduce(f64::max)? * 100.0;
        let ranks: RankSet = starved.iter().map(|(rank, _)| *rank).collect();
        let detail = format!(
            "{subject}{} had to wait for a core for up to {percent:.0}% of the time, which delays \
             calls; {remedy}, or run less on the node",
            roster.describe(&ranks)
        );
        Some(Finding::new(FindingKind::Starved, &ranks, detail))
    };
    kinds.into_iter().filter_map(name).collect()
}

#[cfg(test)]
mod tests {
    use paceline_protocol::insight::RankState;

    use super::*;

    #[test]
    fn waits_are_kept_for_each_rank_in_periods_of_every_length() {
        let mut recent = RecentStarvation::new(2);
        for second in 1..=17 {
            recent.add(LocalRank(1), Duration::from_millis(second));
            recent.end_second(Duration::from_millis(500));
        }
        recent.add(LocalRank(0), Duration::MAX);
        recent.add(LocalRank(0), Duration::MAX);
        let mut state = PodState { ranks: vec![RankState::default(); 2], ..PodState::default() };
        recent.describe(&mut state);
        assert_eq!(state.starved_ms, [[500; 4], [0, 0, 4000, 4000], [0; 4]]);
        assert_eq!(state.ranks[0].starved_ms, Starvation::default());
        assert_eq!(state.ranks[1].starved_ms, [[14, 15, 16, 17], [0, 0, 36, 100], [0; 4]]);
    }
}
