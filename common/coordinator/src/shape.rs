//! What a job asks for.

use std::collections::BTreeSet;

use paceline_core::PodIndex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub pods: u32,
    pub ranks_per_pod: u32,
    /// The fewest pods that may form an epoch.
    pub min_pods: u32,
    /// Pods join and leave in units of this many consecutive indexes, so that groups stay whole.
    pub unit_pods: u32,
    pub max_restarts: u32,
    pub replacement: Replacement,
}

/// When a lost pod is replaced without using up a restart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replacement {
    Never,
    /// Only if it was stopped from outside, as by an eviction.
    AfterEviction,
    /// While some pod is left that can hand the job's state on.
    WhileAnySurvives,
    /// Whoever owns the pods decides when to give up.
    Always,
}

impl Shape {
    /// Whether the job goes on after one of its pods was asked to leave.
    pub(crate) fn lets_pods_leave(&self) -> bool {
        matches!(self.replacement, Replacement::AfterEviction | Replacement::WhileAnySurvives)
    }

    /// Those of the pods whose whole unit is among them.
    pub fn whole_units(&self, pods: impl IntoIterator<Item = PodIndex>) -> BTreeSet<PodIndex> {
        let pods: BTreeSet<_> = pods.into_iter().collect();
        let pods = Vec::from_iter(pods);
        let units = pods.chunk_by(|a, b| a.0 / self.unit_pods == b.0 / self.unit_pods);
        units.filter(|unit| unit.len() == self.unit_pods as usize).flatten().copied().collect()
    }

    /// Whether these pods can form an epoch.
    pub fn is_enough(&self, pods: impl IntoIterator<Item = PodIndex>) -> bool {
        self.whole_units(pods).len() >= self.min_pods as usize
    }

    /// Whether enough pods are left after this many losses, even if each breaks another unit.
    pub(crate) fn can_surely_lose(&self, pods: usize) -> bool {
        let units = ((self.pods / self.unit_pods) as usize).saturating_sub(pods);
        units * self.unit_pods as usize >= self.min_pods as usize
    }

    pub(crate) fn indexes(&self) -> impl Iterator<Item = PodIndex> + use<> {
        (0..self.pods).map(PodIndex)
    }
}
