//! How long each side of a session polls for work before it goes to sleep.

use std::{thread, time::Duration};

use paceline_protocol::session::Side;

use crate::cpu::CpuQuota;

/// Waking a thread on another core takes about half of this time.
const SPIN: Duration = Duration::from_micros(100);
/// Clients spin for less time on a machine with few cores. A spinning rank looks busy to the
/// kernel, which then leaves two sidecars on one core.
const CROWDED_SPIN: Duration = Duration::from_micros(20);
const AMPLE_CORES: usize = 4;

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
    fn only_a_limit_below_one_core_stops_spinning() {
        let spins = ["max 100000\n", "50000 100000\n", "100000 100000\n", "250000 100000\n"]
            .map(|text| !spin_time_with(Side::Sidecar, CpuQuota::parse(text), 1).is_zero());
        assert_eq!(spins, [true, false, true, true]);
    }
}
