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
/// So many slow yields show that a thread which computes shares the core.
const SLOW_YIELDS: u32 = 3;
/// So many quick ones in a row show that it has gone.
const QUICK_YIELDS: u32 = 64;
/// How long a thread goes without spinning. Each further slow yield doubles that, up to a limit.
const PAUSE: Duration = Duration::from_millis(100);
const DOUBLINGS: u32 = 4;

/// One thread's spinning. Each yield sends it to the back of the core's queue, whereas a sleeper runs
/// soon after it is woken. So it stops spinning while other threads keep the core busy.
#[derive(Debug)]
pub struct Spin {
    time: Duration,
    resumes: Instant,
    slow_yields: u32,
    /// Since the last slow one.
    quick_yields: u32,
}

impl Spin {
    pub fn new(side: Side, now: Instant) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let time = spin_time(side, CpuQuota::read(), cores);
        Self { time, resumes: now, slow_yields: 0, quick_yields: 0 }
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
            self.quick_yields = self.quick_yields.saturating_add(1);
            return;
        }
        let earlier = if self.quick_yields < QUICK_YIELDS { self.slow_yields } else { 0 };
        (self.slow_yields, self.quick_yields) = ((earlier + 1).min(SLOW_YIELDS + DOUBLINGS), 0);
        if let Some(doublings) = self.slow_yields.checked_sub(SLOW_YIELDS) {
            self.resumes = ended + PAUSE * (1 << doublings);
        }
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

    #[test]
    fn a_spin_ends_after_its_time() {
        let start = Instant::now();
        let spin = Spin { time: SPIN, ..Spin::new(Side::Sidecar, start) };
        let is_over = |(times, us)| spin.is_over(start, times, start + Duration::from_micros(us));
        assert_eq!([(1, 99), (10, 999)].map(is_over), [false; 2]);
        assert_eq!([(0, 0), (1, 100), (10, 1000)].map(is_over), [true; 3]);
    }

    /// The pause in milliseconds after each slow yield, when so many quick ones come before it.
    fn pauses<const N: usize>(quick_yields: [u32; N]) -> [u64; N] {
        let mut now = Instant::now();
        let mut spin = Spin { time: SPIN, ..Spin::new(Side::Sidecar, now) };
        let ms = Duration::from_millis;
        quick_yields.map(|count| {
            now += ms(2000);
            (0..count).for_each(|_| spin.note_yield(now - ms(1), now));
            spin.note_yield(now - ms(2), now);
            (0..).find(|&pause| !spin.is_over(now + ms(pause), 1, now + ms(pause))).unwrap()
        })
    }

    #[test]
    fn slow_yields_stop_a_thread_from_spinning_for_longer_and_longer() {
        assert_eq!(pauses([5; 8]), [0, 0, 100, 200, 400, 800, 1600, 1600]);
    }

    #[test]
    fn a_run_of_quick_yields_makes_up_for_earlier_slow_ones() {
        assert_eq!(pauses([0, 0, 63, 64, 0, 0, 1000]), [0, 0, 100, 0, 0, 100, 0]);
    }

    #[test]
    fn only_a_limit_below_one_core_stops_spinning() {
        let spins = ["max 100000\n", "50000 100000\n", "100000 100000\n", "250000 100000\n"]
            .map(|text| !spin_time(Side::Sidecar, CpuQuota::parse(text), 1).is_zero());
        assert_eq!(spins, [true, false, true, true]);
    }
}
