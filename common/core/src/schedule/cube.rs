//! The hypercube on which all logarithmic schedules run, so that they share their connections.
//!
//! Its *corners* are the first 2^d positions, for the largest d that fits. Two corners are partners
//! if they differ in one bit. Each further pod is an *extra*, and talks only to the corner that is
//! 2^d positions before it.

use super::placement::Placement;
use crate::{PodIndex, Rank};

/// The cube as one pod sees it.
pub(super) struct Cube<'a> {
    placement: &'a Placement,
    pub dimensions: u32,
    /// The pod's own position, or for an extra that of its corner.
    pub corner: u64,
    /// The pod at `corner`, if this one is an extra.
    pub proxy: Option<PodIndex>,
    /// The extra that this pod acts for.
    pub extra: Option<PodIndex>,
}

impl<'a> Cube<'a> {
    pub fn new(placement: &'a Placement, pod: PodIndex) -> Self {
        let dimensions = placement.pods().len().ilog2();
        let (position, corners) = (placement.position(pod), 1 << dimensions);
        Self {
            placement,
            dimensions,
            corner: position % corners,
            proxy: position.checked_sub(corners).map(|corner| placement.at(corner)),
            extra: placement.pods().get((position + corners) as usize).copied(),
        }
    }

    pub fn corners(&self) -> u64 {
        1 << self.dimensions
    }

    pub fn partner(&self, bit: u32) -> PodIndex {
        self.placement.at(self.corner ^ (1 << bit))
    }

    pub fn corner_of(&self, rank: Rank) -> u64 {
        self.placement.position(self.placement.pod_of(rank)) % self.corners()
    }

    /// The ranks of a corner's pod, and then those of its extra.
    pub fn ranks_at(&self, corner: u64) -> impl Iterator<Item = Rank> + use<'a> {
        let placement = self.placement;
        let positions = [corner, corner + self.corners()].into_iter();
        positions.flat_map(move |position| placement.ranks_at(position)).copied()
    }

    /// The ranks whose data `corner` has after `rounds` rounds from the lowest bit up, if in each it
    /// puts what it receives after what it had.
    pub fn ranks_met(&self, corner: u64, rounds: u32) -> impl Iterator<Item = Rank> {
        (0..1 << rounds).flat_map(move |distance| self.ranks_at(corner ^ distance))
    }
}
