//! Ranks that keep arriving late, found without comparing clocks.
//!
//! All ranks of a job take the same time for a step. So a rank that spends less time blocked in
//! calls than most ranks must be busy for that much longer between calls, and the others wait for
//! it. A slow link blocks all ranks equally, so it makes no rank look like a straggler.
//!
//! A rank is also late by the time that it or its sidecar waits for a core. It is a straggler only
//! if it would still be noticeably late without all of that time.

use paceline_core::RankSet;
use paceline_protocol::{
    insight::{Finding, FindingKind, PERIOD_SECONDS, PERIODS, Period, PodState, RankState},
    roster::Roster,
};

use super::starvation;

/// The share of the time that a straggler must cost, in each period.
const NOTICEABLE: f64 = 0.1;
/// Ranks that get a finding of their own.
const NAMED: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Itself,
    StarvedRank,
    StarvedSidecar,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Lateness {
    /// The share of the job's time that the rank costs.
    pub share: f64,
    /// How late it is, for each call in which the others wait.
    seconds: f64,
    is_steady: bool,
    /// Which length of period it was measured in.
    pub scale: usize,
    /// Set if it is steadily late, and the evidence shows why.
    pub cause: Option<Cause>,
}

/// Takes three shares of the job's time: the rank's lateness, its waits, and its sidecar's.
fn cause(late: f64, rank: f64, sidecar: f64) -> Option<Cause> {
    if late - rank - sidecar >= NOTICEABLE {
        return Some(Cause::Itself);
    }
    let starved = if rank >= sidecar { Cause::StarvedRank } else { Cause::StarvedSidecar };
    (rank + sidecar >= NOTICEABLE).then_some(starved)
}

/// Each rank's lateness, measured over the shortest periods in which it is steadily late.
pub fn measure(pods: &[PodState]) -> Vec<Lateness> {
    let ranks: Vec<_> =
        pods.iter().flat_map(|pod| pod.ranks.iter().map(move |rank| (pod, rank))).collect();
    let mut found = vec![Lateness::default(); ranks.len()];
    for (scale, length) in PERIOD_SECONDS.into_iter().enumerate() {
        // The rank that is held up for the median time. Of two, that is the one that waits.
        let usual: [Period; PERIODS] = std::array::from_fn(|at| {
            let mut periods: Vec<_> =
                ranks.iter().map(|(_, state)| state.periods[scale][at]).collect();
            periods.sort_by(|a, b| a.blocked_seconds.total_cmp(&b.blocked_seconds));
            periods.get(periods.len() / 2).copied().unwrap_or_default()
        });
        for ((pod, state), found) in
            ranks.iter().zip(&mut found).filter(|(_, found)| !found.is_steady)
        {
            let own = state.periods[scale];
            // A rank that makes no calls has left, is absent, or has another part to play.
            let late = |at: usize| {
                let in_long_calls = usual[at].blocked_seconds - own[at].blocked_seconds;
                // Its calls may be only just shorter than those that count as long for the others.
                let in_brief_calls = (own[at].brief_seconds - usual[at].brief_seconds).max(0.0);
                (in_long_calls - in_brief_calls).max(0.0) * f64::from(own[at].calls > 0)
            };
            let late_seconds: f64 = (0..PERIODS).map(late).sum();
            let length = length as f64;
            let is_steady = (0..PERIODS).all(|at| late(at) >= NOTICEABLE * length);
            if is_steady || scale == 0 {
                let waits =
                    usual.iter().map(|period| period.long_calls as f64).sum::<f64>().max(1.0);
                let share = (late_seconds / length / PERIODS as f64).min(1.0);
                let [rank, sidecar] =
                    [&state.starved_ms, &pod.starved_ms].map(|ms| starvation::share(ms, scale));
                let cause = cause(share, rank, sidecar).filter(|_| is_steady);
                *found = Lateness { share, seconds: late_seconds / waits, is_steady, scale, cause };
            }
        }
    }
    found
}

pub fn judge(roster: &Roster, ranks: &[&RankState], lateness: &[Lateness]) -> Vec<Finding> {
    let name = |(state, late): (&&RankState, &Lateness)| {
        let rank = RankSet::of(state.rank);
        let ms = late.seconds * 1e3;
        let percent = late.share * 100.0;
        let detail = format!(
            "{} keeps arriving {ms:.0} ms late, which costs the job up to {percent:.0}% of its time unless the others work meanwhile; \
             check its data loading, its GPU and the load on its node",
            roster.describe(&rank)
        );
        Finding::new(FindingKind::Straggler, &rank, detail)
    };
    ranks
        .iter()
        .zip(lateness)
        .filter(|(_, late)| late.cause == Some(Cause::Itself))
        .map(name)
        .take(NAMED)
        .collect()
}
