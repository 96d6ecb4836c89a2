//! The members of a group and their pods. They never change during the group's life.

use std::sync::Arc;

use paceline_core::{
    PodIndex, Rank, RankSet,
    schedule::{self, Placement, Step},
};
use paceline_protocol::{Epoch, GroupId, GroupInfo, Seq, Subgroup, ranks_per_pod, roster::Roster};

pub struct Members {
    pub id: GroupId,
    pub roster: Arc<Roster>,
    /// This pod's own index.
    pub pod: PodIndex,
    /// The world rank of each of the group's ranks.
    pub world_ranks: Vec<Rank>,
    pub placement: Arc<Placement>,
    /// This pod's part in every signature check.
    pub check_pattern: Vec<Step>,
    ranks_per_pod: Option<u32>,
}

impl Members {
    pub fn new(id: GroupId, roster: Arc<Roster>, world_ranks: Vec<Rank>, pod: PodIndex) -> Self {
        let pods: Vec<_> = world_ranks.iter().map(|rank| roster.home(*rank).index).collect();
        let lanes = world_ranks.iter().map(|rank| roster.home(*rank).ports.len()).min();
        let node = |rank: &Rank| &roster.home(*rank).node;
        let on_one_node = world_ranks
            .iter()
            .all(|rank| !node(rank).is_empty() && node(rank) == node(&world_ranks[0]));
        let zone = |rank: Rank| &roster.home(world_ranks[rank.index()]).zone;
        let placement = Placement::in_zones(pods.clone(), zone).with_lanes(lanes.unwrap_or(1));
        let placement = Arc::new(placement.with_one_node(on_one_node));
        let ranks_per_pod = ranks_per_pod(&pods, Some(placement.pods().len()));
        let check_pattern = schedule::check_pattern(&placement, pod);
        Self { id, roster, pod, world_ranks, placement, check_pattern, ranks_per_pod }
    }

    pub fn size(&self) -> u32 {
        self.placement.size()
    }

    pub fn to_world(&self, ranks: impl IntoIterator<Item = Rank>) -> RankSet {
        ranks.into_iter().map(|rank| self.world_ranks[rank.index()]).collect()
    }

    pub fn rank_of(&self, world_rank: Rank) -> Option<Rank> {
        // In the world, and in most groups' first ranks, the two numbers are the same.
        if self.world_ranks.get(world_rank.index()) == Some(&world_rank) {
            return Some(world_rank);
        }
        self.world_ranks.iter().position(|rank| *rank == world_rank).map(|at| Rank(at as u32))
    }

    pub fn info(&self, rank: Rank) -> GroupInfo {
        GroupInfo {
            epoch: self.roster.epoch,
            id: self.id,
            rank,
            size: self.size(),
            world_rank: self.world_ranks[rank.index()],
            pod: self.placement.pod_of(rank),
            local_rank: self.roster.local_rank(self.world_ranks[rank.index()]),
            ranks_per_pod: self.ranks_per_pod,
        }
    }

    pub fn name(&self) -> String {
        match self.id {
            GroupId::WORLD => "the world".into(),
            _ => format!("the group of {}", self.world_ranks.iter().copied().collect::<RankSet>()),
        }
    }

    /// Names a collective in a message. `Seq` counts from 0, but messages count from 1.
    pub fn name_call(&self, seq: Seq) -> String {
        format!("collective {} of {}", seq.next(), self.name())
    }

    /// The id that a split gives to the group of one color.
    pub fn child_id(&self, seq: Seq, color: i64) -> GroupId {
        self.derive_id([seq.0, color as u64])
    }

    /// The group that `Operation::Form` makes.
    pub fn form(&self, ranks: &[Rank], token: u64) -> Self {
        // No split has the sequence number `u64::MAX`, so the id differs from every split's.
        let words = [u64::MAX, token].into_iter().chain(ranks.iter().map(|rank| rank.0.into()));
        self.subset(self.derive_id(words), ranks.iter().copied())
    }

    /// The group `id` that consists of these ranks of this group, in this order.
    pub fn subset(&self, id: GroupId, ranks: impl IntoIterator<Item = Rank>) -> Self {
        let world_ranks = ranks.into_iter().map(|rank| self.world_ranks[rank.index()]).collect();
        Self::new(id, self.roster.clone(), world_ranks, self.pod)
    }

    pub fn is_local(&self, rank: Rank) -> bool {
        self.placement.pod_of(rank) == self.pod
    }

    fn derive_id(&self, words: impl IntoIterator<Item = u64>) -> GroupId {
        let Epoch(epoch) = self.roster.epoch;
        // SplitMix64's finalizer. It is part of the peer protocol, so no library's hash will do.
        let mix = |state: u64, word: u64| {
            let mut z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
            z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ (z >> 31)
        };
        let part = self.id.part.iter().flat_map(|Subgroup { ranks, name }| {
            [ranks.first, ranks.stride, ranks.size, (*name).into()]
        });
        let words = [epoch, self.id.base].into_iter().chain(words).chain(part.map(u64::from));
        GroupId { base: words.fold(0, mix).max(1), part: None }
    }
}
