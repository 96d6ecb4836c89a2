//! How long each side of a session polls for work before it goes to sleep.

use std::{
    thread,
    time::{Duration, Instant},
};

use paceline_protocol::session::Side;

use crate::cpu::CpuQuota;

/// Waking a thread on another core takes about half of this time.
const SPIN: Duration = Duration::from_micros(100);
/// Clients spin for less time on a machine with few cores. A spinning rank looks busy to the
/// kernel, which then leaves two sidecars on one core.
const CROWDED_SPIN: Duration = Duration::from_micros(20);
const AMPLE_CORES: usize = 4;

/// A yield that takes this long has given away a whole time slice. A rank and its sidecar return the
/// core to each other sooner.
const SLOW_YIELD: Duration = Duration::from_micros(1800);
/// So many slow yields, each soon after the last, show that a thread which computes shares the core.
const SLOW_YIELDS: u32 = 3;
const SOON: Duration = Duration::from_millis(12);
/// How long a thread then goes without spinning.
const ABSTAIN: Duration = Duration::from_millis(100);

/// One thread's spinning. Each yield sends it to the back of the core's queue, whereas a sleeper runs
/// soon after it is woken. So it stops spinning while other threads keep the core busy.
#[derive(Debug)]
pub struct Spin {
    time: Duration,
    resumes: Instant,
    slow_yields: u32,
    /// A slow yield that begins before this adds to the count.
    suspects_until: Instant,
}

impl Spin {
    pub fn new(side: Side, now: Instant) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let time = spin_time(side, CpuQuota::read(), cores);
        Self { time, resumes: now, slow_yields: 0, suspects_until: now }
    }

    /// Whether a thread should sleep that wants to poll for `times` as long as usual.
    pub fn is_over(&self, last_busy: Instant, times: u32, now: Instant) -> bool {
        now < self.resumes || now >= last_busy + self.time * times
    }

    pub fn yield_core(&mut self) {
        let began = Instant::now();
        thread::yield_now();
        self.note_yield(began, Instant::now());
    }

    /// For a caller that must let go of `self` while it yields.
    pub fn note_yield(&mut self, began: Instant, ended: Instant) {
        if ended < began + SLOW_YIELD {
            return;
        }
        let earlier = if began < self.suspects_until { self.slow_yields } else { 0 };
        self.slow_yields = SLOW_YIELDS.min(earlier + 1);
        if self.slow_yields == SLOW_YIELDS {
            self.resumes = ended + ABSTAIN;
        }
        self.suspects_until = self.resumes.max(ended) + SOON;
    }
}

fn spin_time(side: Side, quota: Option<CpuQuota>, cores: usize) -> Duration {
    match (side, quota) {
        // Spinning would use up the quota, and get the container throttled.
        (_, Some(CpuQuota(..1.0))) => Duration::ZERO,
        (Side::Client, _) if cores < AMPLE_CORES => CROWDED_SPIN,
        _ => SPIN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a thread spins at each time, after yields of 4 ms that began at those times.
    fn spins_after<const N: usize>(yields_ms: &[u64], times_ms: [u64; N]) -> [bool; N] {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut spin = Spin { time: SPIN, ..Spin::new(Side::Sidecar, start) };
        for &ms in yields_ms {
            spin.note_yield(at(ms), at(ms) + SLOW_YIELD / 2);
            spin.note_yield(at(ms), at(ms + 4));
        }
        times_ms.map(|ms| !spin.is_over(at(ms), 1, at(ms)))
    }

    #[test]
    fn a_run_of_slow_yields_stops_a_thread_from_spinning_for_a_while() {
        assert_eq!(spins_after(&[0, 5], [10]), [true]);
        assert_eq!(spins_after(&[0, 5, 10], [15, 113, 115]), [false, false, true]);
        assert_eq!(spins_after(&[0, 50, 100, 150], [155]), [true]);
    }

    #[test]
    fn a_core_that_stays_busy_costs_one_slow_yield_for_each_pause() {
        assert_eq!(spins_after(&[0, 5, 10, 115], [120, 220]), [false, true]);
        assert_eq!(spins_after(&[0, 5, 10, 200], [205]), [true]);
    }

    #[test]
    fn only_a_limit_below_one_core_stops_spinning() {
        let spins = ["max 100000\n", "50000 100000\n", "100000 100000\n", "250000 100000\n"]
            .map(|text| !spin_time(Side::Sidecar, CpuQuota::parse(text), 1).is_zero());
        assert_eq!(spins, [true, false, true, true]);
    }
}
