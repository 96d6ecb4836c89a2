//! Ranks that keep arriving late, found without comparing clocks.
//!
//! All ranks of a job take the same time for a step. So a rank that calls hold up for less time
//! than most is busy for that much longer between them, and the others wait for it. A slow link
//! holds up all ranks alike, and so does a straggler all those who merely wait for it.

use paceline_core::RankSet;
use paceline_protocol::{
    insight::{Finding, FindingKind, PERIOD_SECONDS, PERIODS, Period, RankState},
    roster::Roster,
};

/// The share of the time that a straggler must cost, in each period.
const NOTICEABLE: f64 = 0.1;
/// Ranks that get a finding of their own.
const NAMED: usize = 8;

#[derive(Debug, Default, Clone, Copy)]
pub struct Lateness {
    /// Of the job's time.
    pub share: f64,
    /// For each call in which the others wait.
    seconds: f64,
    is_steady: bool,
}

/// One for each rank, at the shortest length of period that shows it steadily.
pub fn measure(ranks: &[&RankState]) -> Vec<Lateness> {
    let mut found = vec![Lateness::default(); ranks.len()];
    for (scale, length) in PERIOD_SECONDS.into_iter().enumerate() {
        // The rank that is held up for the median time. Of two, that is the one that waits.
        let usual: [Period; PERIODS] = std::array::from_fn(|at| {
            let mut periods: Vec<_> = ranks.iter().map(|state| state.periods[scale][at]).collect();
            periods.sort_by(|a, b| a.held_seconds.total_cmp(&b.held_seconds));
            periods.get(periods.len() / 2).copied().unwrap_or_default()
        });
        for (state, found) in ranks.iter().zip(&mut found).filter(|(_, found)| !found.is_steady) {
            let own = state.periods[scale];
            // A rank that makes no calls has left, is absent, or has another part to play.
            let late = |at: usize| {
                (usual[at].held_seconds - own[at].held_seconds).max(0.0)
                    * f64::from(own[at].calls > 0)
            };
            let (late_seconds, length) = ((0..PERIODS).map(late).sum::<f64>(), length as f64);
            let is_steady = (0..PERIODS).all(|at| late(at) >= NOTICEABLE * length);
            if is_steady || scale == 0 {
                let waits =
                    usual.iter().map(|period| period.long_calls as f64).sum::<f64>().max(1.0);
                let share = (late_seconds / length / PERIODS as f64).min(1.0);
                *found = Lateness { share, seconds: late_seconds / waits, is_steady };
            }
        }
    }
    found
}

pub fn judge(roster: &Roster, ranks: &[&RankState], lateness: &[Lateness]) -> Vec<Finding> {
    let name = |(state, late): (&&RankState, &Lateness)| {
        let (rank, ms, percent) = (RankSet::of(state.rank), late.seconds * 1e3, late.share * 100.0);
        let detail = format!(
            "{} keeps arriving {ms:.0} ms late, which costs the job up to {percent:.0}% of its time unless the others work meanwhile; \
             look at its input, its GPU and the load of its node",
            roster.describe(&rank)
        );
        Finding::new(FindingKind::Straggler, &rank, detail)
    };
    ranks.iter().zip(lateness).filter(|(_, late)| late.is_steady).map(name).take(NAMED).collect()
}
