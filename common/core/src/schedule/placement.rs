//! Which pod holds each rank of a group, and what is known of the paths between the pods.

use std::{collections::BTreeMap, ops::Range};

use super::window::Window;
use crate::{PodIndex, Rank};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pod_of_rank: Vec<PodIndex>,
    /// In ring order. That is zone by zone, and by index within a zone, since schedulers put
    /// consecutive indexes close together.
    pods: Vec<PodIndex>,
    /// Each pod with its position in the ring, in index order.
    positions: Vec<(PodIndex, u32)>,
    /// The number of pods in each zone.
    zone_sizes: Vec<u64>,
    ranks_at_position: Vec<Vec<Rank>>,
    lanes: usize,
    on_one_node: bool,
    window: Window,
}

impl Placement {
    /// Takes the pod of each rank, in rank order.
    pub fn new(pod_of_rank: Vec<PodIndex>) -> Self {
        Self::in_zones(pod_of_rank, |_| ())
    }

    pub fn in_zones<Z: Ord>(pod_of_rank: Vec<PodIndex>, zone_of: impl Fn(Rank) -> Z) -> Self {
        let mut zones = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (rank, pod) in (0..).map(Rank).zip(&pod_of_rank) {
            zones.entry(zone_of(rank)).or_default().entry(*pod).or_default().push(rank);
        }
        let zone_sizes = zones.values().map(|pods| pods.len() as u64).collect();
        let (pods, ranks_at_position): (Vec<_>, _) = zones.into_values().flatten().unzip();
        let mut positions: Vec<_> = pods.iter().copied().zip(0..).collect();
        positions.sort_unstable();
        Self {
            pod_of_rank,
            pods,
            positions,
            zone_sizes,
            ranks_at_position,
            lanes: 1,
            on_one_node: false,
            window: Window::LEAST,
        }
    }

    /// All pods must give the same.
    #[must_use]
    pub fn with_window(self, window: Window) -> Self {
        Self { window, ..self }
    }

    pub fn window(&self) -> Window {
        self.window
    }

    pub(super) fn chains(&self) -> u64 {
        self.window.chains(self.lanes)
    }

    /// The positions of each zone's pods.
    pub(super) fn zones(&self) -> impl ExactSizeIterator<Item = Range<u64>> {
        super::cutting::end_to_end(self.zone_sizes.iter().copied()).into_iter()
    }

    #[must_use]
    pub fn with_lanes(self, lanes: usize) -> Self {
        Self { lanes, ..self }
    }

    #[must_use]
    pub fn with_one_node(self, on_one_node: bool) -> Self {
        Self { on_one_node, ..self }
    }

    pub(super) fn is_on_one_node(&self) -> bool {
        self.on_one_node
    }

    /// How many lanes all of the pods have.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    pub fn size(&self) -> u32 {
        self.pod_of_rank.len() as u32
    }

    /// In ring order.
    pub fn pods(&self) -> &[PodIndex] {
        &self.pods
    }

    pub fn pod_of(&self, rank: Rank) -> PodIndex {
        self.pod_of_rank[rank.index()]
    }

    /// In ascending order; empty for a pod outside the group.
    pub fn ranks_in(&self, pod: PodIndex) -> &[Rank] {
        self.find(pod).map_or(&[], |position| self.ranks_at(position))
    }

    fn find(&self, pod: PodIndex) -> Option<u64> {
        let at = self.positions.binary_search_by_key(&pod, |(pod, _)| *pod).ok()?;
        Some(self.positions[at].1.into())
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.size()).map(Rank)
    }

    /// Empty for a position past the last.
    pub(super) fn ranks_at(&self, position: u64) -> &[Rank] {
        self.ranks_at_position.get(position as usize).map_or(&[], Vec::as_slice)
    }

    pub fn position(&self, pod: PodIndex) -> u64 {
        self.find(pod).expect("schedules are made for members only")
    }

    /// The pod at a position, counted around the ring.
    pub(super) fn at(&self, position: u64) -> PodIndex {
        self.pods[position as usize % self.pods.len()]
    }

    /// The pods before and after `pod` in the ring.
    pub(super) fn neighbours(&self, pod: PodIndex) -> (PodIndex, PodIndex) {
        let position = self.position(pod);
        (self.at(position + self.pods.len() as u64 - 1), self.at(position + 1))
    }
}
