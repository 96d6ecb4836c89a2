//! The frames that sidecars send to each other.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use paceline_core::{ArraySpec, Method, PodIndex, Rank, RankSet, number, schedule::Window};
use serde::{Deserialize, Serialize};

use super::Payload;
use crate::{
    Agreement, CountsDigest, Epoch, Fault, GroupId, Movement, Remarks, Seq, Shard, Target,
    bounded::at_most, encoding::wire_bytes, limits,
};

const RANKS: usize = limits::RANKS as usize;
/// The most groups that one rank can be in, including those of groupings.
const TALLIES: usize = 1 << 20;

number! {
    /// Counts the messages that one pod has sent in one group.
    MessageId(u64)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub epoch: Epoch,
    pub body: Body,
    /// The bytes of a chunk; empty for every other body.
    pub payload: Payload,
}

/// Picks the lane of a flow's chunk. The first lane's thread also runs the engine, which keeps it
/// busy enough once there are several others.
pub fn chunk_lane(index: u64, lanes: usize) -> usize {
    let first = usize::from(lanes >= 4);
    first + (index % (lanes - first) as u64) as usize
}

impl Frame {
    /// Picks a chunk's lane. Other frames get `None`, and go on the control channel in order.
    pub fn lane(&self, lanes: usize) -> Option<usize> {
        match self.body {
            Body::Group(_, GroupBody::Chunk { index, .. }) => Some(chunk_lane(index, lanes)),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    Heartbeat,
    Group(GroupId, GroupBody),
    Gossip(Gossip),
    /// Returns budget for messages that were sent before their receive.
    Refund {
        bytes: u64,
    },
    /// Part of the search for the ranks that have not done their part in a collective.
    Status {
        group: GroupId,
        seq: Seq,
        message: StatusMessage,
    },
    /// Asks for a heartbeat. With a group, it says that a call there waits for the receiver.
    Ping(Option<GroupId>),
    /// The sender has no more use for the connection. Both sides close it once all frames have
    /// arrived, and either may open another.
    Idle,
    /// The sender has not heard from this pod for a while, and asks whether the receiver has.
    Probe(PodIndex),
    /// Answers a probe: the sender has just heard from this pod.
    ProbeAck(PodIndex),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupBody {
    /// One step of the signature check.
    Check {
        seq: Seq,
        summary: Box<Summary>,
    },
    Envelope(Envelope),
    /// The receive for this offer has been made.
    Accept(MessageId),
    /// `index` counts the flow's chunks between these two pods, on one of its schedule's lines.
    Chunk {
        flow: Flow,
        line: u8,
        index: u64,
    },
    /// The receiver has read this many of the line's chunks.
    Credit {
        flow: Flow,
        line: u8,
        read: u64,
    },
}

/// The call that a chunk belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flow {
    Collective(Seq),
    /// The sender's pod, and its number for the message.
    Message(PodIndex, MessageId),
}

/// A `send`, as its receiver's pod first hears of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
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
    /// Each different signature, with the ranks that have it.
    #[serde(deserialize_with = "at_most::<RANKS, _, _>")]
    pub claims: Vec<(Signature, RankSet)>,
    /// In rank order. Consecutive ranks with the same note share an entry.
    #[serde(deserialize_with = "at_most::<RANKS, _, _>")]
    pub notes: Vec<(Range<u32>, Note)>,
    /// The small inputs of a broadcast, a movement or a reproducible reduction.
    #[serde(deserialize_with = "at_most::<RANKS, _, _>")]
    pub inputs: Vec<(Rank, Bytes)>,
    /// Stands for the counts of a [`Movement::Exchange`], which stay in their pods.
    pub counts: CountsDigest,
    /// The partial result of a small reduction, while all pods so far have enclosed theirs.
    pub partial: Option<Bytes>,
    /// How many of the ranks offer to move the data themselves.
    pub offers: u32,
    /// The ranks whose input has a NaN or an infinity.
    pub not_finite: RankSet,
    /// The largest that any of the pods needs for its paths to the others.
    pub window: Window,
    /// Whether any of the ranks keeps the errors of a compressed reduction.
    pub has_residual: bool,
}

impl Summary {
    /// Estimates its size in memory. With many short entries, that is far more than on the wire.
    pub fn buffered_bytes(&self) -> usize {
        wire_bytes(self)
            + size_of_val(&self.claims[..])
            + size_of_val(&self.notes[..])
            + size_of_val(&self.inputs[..])
    }
}

impl GroupBody {
    pub fn buffered_bytes(&self) -> usize {
        if let Self::Check { summary, .. } = self {
            summary.buffered_bytes()
        } else {
            wire_bytes(self)
        }
    }
}

impl Frame {
    pub fn buffered_bytes(&self) -> usize {
        self.payload.len()
            + if let Body::Group(_, body) = &self.body {
                body.buffered_bytes()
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
    /// How many of the rank's calls were refused. Without this count, a rank that had a call
    /// refused would pair its next call with the previous one of the others.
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
    Shard(Shard),
    Color {
        color: Option<i64>,
        key: Option<i64>,
    },
    /// A rank's part in `agree`. It is left out if the flag is true and no pod waits to join.
    Vote(Agreement),
}

/// Ranks in a gossip message count in the world, except inside a [`Tally`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gossip {
    /// Fails one group, or with no group the whole epoch.
    FailureReport {
        group: Option<GroupId>,
        fault: Fault,
    },
    Departure(Arc<Departure>),
}

/// A rank will make no more calls in these groups. The calls that it did make can still finish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    pub rank: Rank,
    pub manner: Manner,
    /// The error that made the rank leave. Other ranks get this error instead of one that blames
    /// it.
    pub cause: Option<Fault>,
    #[serde(deserialize_with = "at_most::<TALLIES, _, _>")]
    pub tallies: Vec<Tally>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manner {
    Exited,
    Regrouped,
    Closed,
    /// Like `Exited`, but its status is not known.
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum StatusMessage {
    /// The collective has timed out in some pod, after this long. This is flooded.
    Query(Duration),
    /// The answer of the sender's subtree, for its parent.
    Reply(StatusReply),
    /// What was found. This is flooded.
    Result(StatusReply),
}

/// The answer of some pods to a status query, in world ranks.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatusReply {
    /// Ranks that have not made the call.
    pub absent: RankSet,
    /// Ranks that made it, and have stopped moving its data.
    pub stopped: RankSet,
    /// Ranks whose sidecar has stopped answering.
    pub mute: RankSet,
    /// All of the pods have answered, and every rank that is not named has made the call.
    pub is_whole: bool,
    /// An absent rank, and the other call that it is in.
    pub elsewhere: Option<(Rank, String)>,
}
