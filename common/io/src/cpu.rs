//! Reads the CPU limit of this process, and how often it was enforced, from its cgroup.

use std::fs;

/// A container's CPU limit, in cores.
#[derive(Debug, PartialEq)]
pub struct CpuQuota(pub(crate) f64);

impl CpuQuota {
    /// Returns `None` if there is no limit, or no cgroup v2.
    pub fn read() -> Option<Self> {
        Self::parse(&read_own("cpu.max")?)
    }

    /// The share of the scheduler's periods in which the limit has stopped this container.
    pub fn throttled() -> f64 {
        Self::parse_throttled(&read_own("cpu.stat").unwrap_or_default())
    }

    fn parse_throttled(text: &str) -> f64 {
        let count =
            |name| text.lines().find_map(|line| line.strip_prefix(name)?.parse::<f64>().ok());
        // Counting at least 100 periods keeps a container's busy start from looking like
        // throttling.
        count("nr_throttled ").unwrap_or(0.0) / count("nr_periods ").unwrap_or(0.0).max(100.0)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (quota, period) = text.trim().split_once(' ')?;
        Some(Self(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?))
    }
}

/// A privileged container sees all of its node's cgroups, so its own need not be the root.
fn read_own(file: &str) -> Option<String> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::"))?;
    fs::read_to_string(format!("/sys/fs/cgroup{own}/{file}")).ok()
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
}
