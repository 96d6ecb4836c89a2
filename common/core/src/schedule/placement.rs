//! Which pod holds each rank of a group.

use std::collections::BTreeMap;

use crate::{PodIndex, Rank};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pod_of_rank: Vec<PodIndex>,
    /// In ring order, which is index order: schedulers put consecutive indexes close together.
    pods: Vec<PodIndex>,
    ranks_at_position: Vec<Vec<Rank>>,
    lanes: usize,
    on_one_node: bool,
}

impl Placement {
    /// Takes the pod of each rank, in rank order.
    pub fn new(pod_of_rank: Vec<PodIndex>) -> Self {
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        for (rank, pod) in (0..).map(Rank).zip(&pod_of_rank) {
            ranks.entry(*pod).or_default().push(rank);
        }
        let (pods, ranks_at_position) = ranks.into_iter().unzip();
        Self { pod_of_rank, pods, ranks_at_position, lanes: 1, on_one_node: false }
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

    pub fn pods(&self) -> &[PodIndex] {
        &self.pods
    }

    pub fn pod_of(&self, rank: Rank) -> PodIndex {
        self.pod_of_rank[rank.index()]
    }

    /// In ascending order; empty for a pod outside the group.
    pub fn ranks_in(&self, pod: PodIndex) -> &[Rank] {
        self.pods.binary_search(&pod).map_or(&[], |position| &self.ranks_at_position[position])
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.size()).map(Rank)
    }

    /// Empty for a position past the last.
    pub(super) fn ranks_at(&self, position: u64) -> &[Rank] {
        self.ranks_at_position.get(position as usize).map_or(&[], Vec::as_slice)
    }

    pub(super) fn position(&self, pod: PodIndex) -> u64 {
        self.pods.binary_search(&pod).expect("schedules are made for members only") as u64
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
