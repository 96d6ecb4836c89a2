//! What surrounds a call: where it is made, and what it gives back.

use std::{fmt, time::Duration};

use bytes::Bytes;
use paceline_core::{
    ArraySpec, Grouping, NamedGrouping, PodIndex, Progression, Rank, list, number,
};
use serde::{Deserialize, Serialize};

use crate::{Fault, Shard, limits};

number! {
    /// Counts the job's memberships, from 1.
    Epoch(u64)
}

number! {
    /// Counts the collectives of one group, from 0.
    Seq(u64)
}

number! {
    /// A rank's position in its pod.
    LocalRank(u32)
}

/// Names a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Hash)]
pub struct GroupId {
    /// The world, or a group that a split made. All members derive the number from that call.
    pub base: u64,
    pub part: Option<Subgroup>,
}

/// A group of a grouping. Its id says who is in it, so it needs no call to make it: a pod sets it
/// up when a rank or a peer first uses it. It lasts as long as its base.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Hash)]
pub struct Subgroup {
    /// Ranks of the base.
    pub ranks: Progression,
    /// Counts the job's named groupings from 1, which keeps two with the same members apart.
    /// The numbers from 128 are for the groups that [`GroupInfo::twin`] makes.
    pub name: u8,
}

impl GroupId {
    pub const WORLD: Self = Self { base: 0, part: None };

    pub fn base(self) -> Self {
        Self { part: None, ..self }
    }
}

impl Seq {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl LocalRank {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What ranks must agree on besides the operation.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remarks {
    pub label: Option<String>,
    /// The arrays of a `_many` call, which the operation shows only as one.
    pub fused: Option<String>,
}

impl Remarks {
    pub fn check(&self) -> Result<(), Fault> {
        let mut lengths = self.label.iter().chain(&self.fused).map(String::len);
        match lengths.find(|bytes| *bytes > limits::LABEL_BYTES) {
            Some(bytes) => Err(Fault::limit(format!(
                "a label has at most {} bytes, not {bytes}",
                limits::LABEL_BYTES
            ))),
            None => Ok(()),
        }
    }
}

/// Formats the remarks to follow the operation in an error message.
impl fmt::Display for Remarks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fused.iter().try_for_each(|arrays| {
            write!(f, " fused from {}", arrays.replace(char::is_control, " "))
        })?;
        self.label.iter().try_for_each(|label| write!(f, " with label {label:?}"))
    }
}

/// One rank's view of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupInfo {
    pub epoch: Epoch,
    pub id: GroupId,
    pub rank: Rank,
    pub size: u32,
    pub world_rank: Rank,
    pub pod: PodIndex,
    pub local_rank: LocalRank,
    /// This is set if every pod has this many of the group's ranks in a row.
    pub ranks_per_pod: Option<u32>,
}

/// Computes [`GroupInfo::ranks_per_pod`] from each rank's pod. If a pod's ranks might not be
/// consecutive, `count` must give the number of different pods.
pub fn ranks_per_pod<T: PartialEq>(pods: &[T], count: Option<usize>) -> Option<u32> {
    let runs = || pods.chunk_by(T::eq).map(<[T]>::len);
    let first = runs().next()?;
    let is_even = runs().all(|run| run == first) && count.is_none_or(|n| n * first == pods.len());
    is_even.then_some(first as u32)
}

impl GroupInfo {
    /// The place of a rank that has joined no epoch.
    pub fn nowhere() -> Self {
        Self {
            epoch: Epoch(0),
            id: GroupId::WORLD,
            rank: Rank(0),
            size: 1,
            world_rank: Rank(0),
            pod: PodIndex(0),
            local_rank: LocalRank(0),
            ranks_per_pod: Some(1),
        }
    }

    /// A group of the same ranks with calls of its own, for a library that drives their GPUs.
    pub fn twin(&self) -> Self {
        let whole =
            Subgroup { ranks: Progression { first: 0, stride: 1, size: self.size }, name: 127 };
        let Subgroup { ranks, name } = self.id.part.unwrap_or(whole);
        Self {
            id: GroupId { part: Some(Subgroup { ranks, name: name | 128 }), ..self.id },
            ..*self
        }
    }

    /// The same rank's view of its group in a grouping of this group's ranks.
    pub fn within(&self, grouping: Grouping) -> Result<Self, Fault> {
        if grouping.replicas() != self.size {
            return Err(Fault::usage(format!(
                "{grouping} does not fit a communicator of {} ranks",
                self.size
            )));
        }
        Ok(self.subgroup(grouping, self.id.part.map_or(0, |part| part.name)))
    }

    /// The same rank's view of its group in one of the job's named groupings.
    pub fn named(&self, name: &str, known: &[NamedGrouping]) -> Result<Self, Fault> {
        if self.id != GroupId::WORLD {
            return Err(Fault::usage(
                "named groups divide the world, so only its communicator has them",
            ));
        }
        if name.eq_ignore_ascii_case("world") {
            return Ok(*self);
        }
        let (number, named) = (1..)
            .zip(known)
            .find(|(_, named)| named.name.eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                let names = list(
                    ["world"].into_iter().chain(known.iter().map(|named| named.name.as_str())),
                );
                Fault::usage(format!("unknown group {name:?}; the job's groups are {names}"))
            })?;
        Ok(self.subgroup(named.over(self.size)?, number))
    }

    fn subgroup(&self, grouping: Grouping, name: u8) -> Self {
        let (inner, rank) = grouping.locate(self.rank);
        let ranks = self.id.part.map_or(inner, |outer| outer.ranks.then(inner));
        Self {
            id: GroupId { part: Some(Subgroup { ranks, name }), ..self.id },
            rank,
            size: ranks.size,
            ranks_per_pod: self.ranks_per_pod.and_then(|run| {
                ranks_per_pod(&inner.ranks().map(|rank| rank.0 / run).collect::<Vec<_>>(), None)
            }),
            ..*self
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Nothing,
    Array {
        array: ArraySpec,
        /// Set by `recv`.
        sender: Option<Rank>,
        /// The bytes, unless they have already been put in place.
        data: Option<Bytes>,
    },
    Group(GroupInfo),
    Agreed(Agreement),
    /// The check has passed, and all ranks had offered to move the data themselves.
    Handed(Box<Handover>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub seq: Seq,
    /// For a movement inside one pod, its template and each rank's shard.
    pub shards: Option<(ArraySpec, Vec<Shard>)>,
}

/// What `agree` finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agreement {
    /// True only if every rank passed true.
    pub agreed: bool,
    /// How many pods wait for the ranks to regroup.
    pub joiners: u32,
}

impl Agreement {
    pub const UNANIMOUS: Self = Self { agreed: true, joiners: 0 };

    pub fn and(self, other: Self) -> Self {
        Self { agreed: self.agreed && other.agreed, joiners: self.joiners.max(other.joiners) }
    }
}

pub fn timeout_from_seconds(seconds: f64) -> Result<Duration, Fault> {
    if seconds > 0.0 {
        Ok(Duration::from_secs_f64(seconds.min(limits::TIMEOUT.as_secs_f64())))
    } else {
        Err(Fault::usage(format!("timeout must be a number of seconds above 0, not {seconds}")))
    }
}
