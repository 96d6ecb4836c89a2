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

/// A yield that takes this long shows that many threads wait for the core.
const SLOW_YIELD: Duration = Duration::from_micros(300);
/// How long a client then goes without spinning.
const ABSTAIN: Duration = Duration::from_millis(100);

/// A client's spinning. Each yield sends it to the back of the core's queue, whereas a sleeper runs
/// soon after it is woken. So it stops spinning while that queue is long.
#[derive(Debug)]
pub struct ClientSpin {
    time: Duration,
    resumes: Instant,
}

impl ClientSpin {
    pub fn new(time: Duration, now: Instant) -> Self {
        Self { time, resumes: now }
    }

    pub fn is_over(&self, last_busy: Instant, now: Instant) -> bool {
        now < self.resumes || now > last_busy + self.time
    }

    pub fn note_yield(&mut self, began: Instant, ended: Instant) {
        if ended > began + SLOW_YIELD {
            self.resumes = ended + ABSTAIN;
        }
    }
}

pub fn spin_time(side: Side) -> Duration {
    spin_time_with(side, CpuQuota::read(), thread::available_parallelism().map_or(1, usize::from))
}

fn spin_time_with(side: Side, quota: Option<CpuQuota>, cores: usize) -> Duration {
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
    fn a_slow_yield_stops_a_client_from_spinning_for_a_while() {
        let start = Instant::now();
        let at = |us| start + Duration::from_micros(us);
        let mut spin = ClientSpin::new(SPIN, start);
        spin.note_yield(at(0), at(10));
        assert!(!spin.is_over(at(10), at(20)) && spin.is_over(at(10), at(200)));
        spin.note_yield(at(1_000), at(3_000));
        assert!(spin.is_over(at(4_000), at(4_010)) && !spin.is_over(at(200_000), at(200_010)));
    }

    #[test]
    fn only_a_limit_below_one_core_stops_spinning() {
        let spins = ["max 100000\n", "50000 100000\n", "100000 100000\n", "250000 100000\n"]
            .map(|text| !spin_time_with(Side::Sidecar, CpuQuota::parse(text), 1).is_zero());
        assert_eq!(spins, [true, false, true, true]);
    }
}
