//! How long either side keeps looking for work, yielding between looks, before it sleeps.

use std::{fs, thread, time::Duration};

use super::Side;

/// A wake-up across cores costs about half of this.
const SPIN: Duration = Duration::from_micros(100);
/// A rank that spins looks busy to the kernel, which then leaves two sidecars on one core.
const CROWDED_SPIN: Duration = Duration::from_micros(20);
const AMPLE_CORES: usize = 4;

/// A container's CPU limit, in cores.
#[derive(Debug, PartialEq)]
pub struct CpuQuota(f64);

impl CpuQuota {
    /// `None` if there is no limit, or no cgroup v2.
    pub fn read() -> Option<Self> {
        Self::parse(&fs::read_to_string("/sys/fs/cgroup/cpu.max").ok()?)
    }

    /// The share of the scheduler's periods in which the limit has stopped this container.
    pub fn throttled() -> f64 {
        Self::parse_throttled(&fs::read_to_string("/sys/fs/cgroup/cpu.stat").unwrap_or_default())
    }

    fn parse_throttled(text: &str) -> f64 {
        let count =
            |name| text.lines().find_map(|line| line.strip_prefix(name)?.parse::<f64>().ok());
        // A container's first seconds say little.
        count("nr_throttled ").unwrap_or(0.0) / count("nr_periods ").unwrap_or(0.0).max(100.0)
    }

    fn parse(text: &str) -> Option<Self> {
        let (quota, period) = text.trim().split_once(' ')?;
        Some(Self(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?))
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
    fn throttling_is_a_share_of_the_periods() {
        assert_eq!(
            CpuQuota::parse_throttled("usage_usec 9\nnr_periods 400\nnr_throttled 100\n"),
            0.25
        );
        assert_eq!(CpuQuota::parse_throttled("usage_usec 9\n"), 0.0);
    }

    #[test]
    fn only_a_limit_below_one_core_stops_spinning() {
        let spins = ["max 100000\n", "50000 100000\n", "100000 100000\n", "250000 100000\n"]
            .map(|text| !spin_time_with(Side::Sidecar, CpuQuota::parse(text), 1).is_zero());
        assert_eq!(spins, [true, false, true, true]);
    }
}
