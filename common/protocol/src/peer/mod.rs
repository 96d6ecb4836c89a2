//! What sidecars tell each other.

mod codec;
mod interface;
mod transport;

use bytes::Bytes;
pub use codec::{Decoder, PREAMBLE, VERSION, wire_bytes};
pub use interface::Interface;
use paceline_core::{ArraySpec, Method, PodIndex, Rank, RankSet, number};
use serde::{Deserialize, Serialize};
pub use transport::Transport;

use crate::{
    Agreement, Epoch, Fault, GroupId, Movement, Remarks, Seq, Shard, Target, bounded::at_most,
    limits,
};

const RANKS: usize = limits::RANKS as usize;
/// The groups of one rank, with those of groupings.
const TALLIES: usize = 1 << 20;

number! {
    /// Counts the messages that one pod has offered in one group.
    MessageId(u64)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub epoch: Epoch,
    pub body: Body,
    /// The bytes of a tile; empty for every other body.
    pub payload: Bytes,
}

impl Frame {
    /// Where a tile goes among `lanes` lanes. Other frames take the control channel, in order.
    pub fn lane(&self, lanes: usize) -> Option<usize> {
        match self.body {
            Body::Group(_, GroupBody::Tile { index, .. }) => Some(index as usize % lanes),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    Heartbeat,
    Group(GroupId, GroupBody),
    /// Flooded to every pod. `number` counts the facts of `origin`.
    Fact {
        origin: PodIndex,
        number: u64,
        fact: Fact,
    },
    /// Returns budget for messages that were sent before their receive.
    Refund {
        bytes: u64,
    },
    /// A call has timed out: who holds it up?
    Inquiry {
        group: GroupId,
        seq: Seq,
    },
    Testimony {
        group: GroupId,
        seq: Seq,
        testimony: Testimony,
    },
    /// The sender has not heard from this pod for a while. Has the receiver?
    Probe(PodIndex),
    /// Yes, just now.
    Sighting(PodIndex),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupBody {
    /// One step of the signature check.
    Check {
        seq: Seq,
        summary: Summary,
    },
    Offer(Offer),
    /// The receive for this offer has been made.
    Accept(MessageId),
    /// `index` counts the flow's tiles between these two pods.
    Tile {
        flow: Flow,
        index: u64,
    },
    /// The receiver has read this many of the flow's tiles.
    Credit {
        flow: Flow,
        read: u64,
    },
}

/// The call that a tile belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flow {
    Collective(Seq),
    /// The sender's pod, and its number for the message.
    Message(PodIndex, MessageId),
}

/// A `send`, as its receiver's pod first hears of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub id: MessageId,
    pub src: Rank,
    pub dst: Rank,
    pub tag: i64,
    pub array: ArraySpec,
    /// Present if the message is small and the budget allows.
    pub data: Option<Bytes>,
}

/// What some of a group's ranks have said about one collective.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// One for each different signature.
    #[serde(deserialize_with = "at_most::<RANKS, _, _>")]
    pub claims: Vec<(Signature, RankSet)>,
    #[serde(deserialize_with = "at_most::<RANKS, _, _>")]
    pub notes: Vec<(Rank, Note)>,
    /// The partial result of a small reduction, while all pods so far have enclosed theirs.
    pub partial: Option<Bytes>,
    /// How many of the ranks offer to move the data themselves.
    pub offers: u32,
    /// Those whose input has a NaN or an infinity.
    pub not_finite: RankSet,
}

impl Summary {
    /// About what it takes in memory, which for many short entries is far more than on the wire.
    pub fn held_bytes(&self) -> usize {
        wire_bytes(self) + size_of_val(&self.claims[..]) + size_of_val(&self.notes[..])
    }
}

impl GroupBody {
    pub fn held_bytes(&self) -> usize {
        if let Self::Check { summary, .. } = self { summary.held_bytes() } else { wire_bytes(self) }
    }
}

impl Frame {
    pub fn held_bytes(&self) -> usize {
        self.payload.len()
            + if let Body::Group(_, body) = &self.body {
                body.held_bytes()
            } else {
                wire_bytes(&self.body)
            }
    }
}

/// All that must be the same in every rank's call. Group, epoch and number are in the frame.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub call: SharedArguments,
    pub remarks: Remarks,
    /// A rank that had a call refused would otherwise pair its next call with the others' last.
    pub refused: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SharedArguments {
    Barrier,
    Reduce { array: ArraySpec, method: Method, to: Target },
    Broadcast { root: Rank, array: Option<ArraySpec> },
    Move { how: Movement, template: Option<ArraySpec> },
    Split,
    Agree,
}

/// An argument that may differ between ranks, and that all must learn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// The input of a small broadcast's root, or of any rank in a small, reproducible reduction.
    Input(Bytes),
    /// With its data, if that is small.
    Shard(Shard, Option<Bytes>),
    Color {
        color: Option<i64>,
        key: Option<i64>,
    },
    /// Left out by a rank with nothing to object or to add.
    Vote(Agreement),
}

/// Ranks in a fact count in the world, except inside a [`Tally`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    /// Fails one group, or with no group the whole epoch.
    Verdict {
        group: Option<GroupId>,
        fault: Fault,
    },
    Departure(Departure),
}

/// A rank will make no more calls in these groups. The calls that it did make can still finish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    pub rank: Rank,
    pub manner: Manner,
    /// The error that made it leave, which others then get instead of blaming it.
    pub cause: Option<Fault>,
    #[serde(deserialize_with = "at_most::<TALLIES, _, _>")]
    pub tallies: Vec<Tally>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manner {
    Exited,
    Regrouped,
    Closed,
    /// As `Exited`, but its status is not known.
    Detached,
}

impl Manner {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Exited | Self::Detached)
    }
}

/// What a rank has done in one group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub group: GroupId,
    /// The first collective that it did not make.
    pub next: Seq,
    /// How many messages it sent to each rank of the group.
    pub sent: Vec<(Rank, u64)>,
}

impl Tally {
    pub fn empty(group: GroupId) -> Self {
        Self { group, next: Seq(0), sent: Vec::new() }
    }
}

/// One pod's answer to an inquiry, in world ranks.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Testimony {
    /// Ranks that have not made the call.
    pub absent: RankSet,
    /// Ranks that made it, and have stopped moving its data.
    pub stopped: RankSet,
    /// An absent rank, and the other call that it is in.
    pub elsewhere: Option<(Rank, String)>,
}
