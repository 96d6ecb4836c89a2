//! The calls that the event loop gives to the engine, and the events that it gets back.

use std::time::Duration;

use bytes::Bytes;
use paceline_core::{ArraySpec, PodIndex};
use paceline_protocol::{
    Epoch, Fault, GroupId, LocalRank, Operation, Remarks, Reply, launch::Direction, peer::Frame,
    roster::Report, session::ChunkCopy,
};

use crate::{calls::task::Task, memory::Region};

pub enum Input {
    Nothing,
    Owned(Bytes),
    Shared(Region),
    /// The client copies it into its staging buffer, a chunk at a time.
    Streamed,
}

pub enum Output {
    Nothing,
    /// It goes in the reply, if `reserve` finds room for that many bytes. Otherwise this rank's
    /// call fails, and the other ranks are not affected.
    Returned {
        reserve: Box<dyn FnMut(u64) -> bool + Send>,
    },
    Shared(Region),
    /// The client copies it out of its staging buffer. A small output goes in the reply instead.
    Streamed,
}

/// Identifies a session or an HTTP request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ClientId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallId {
    pub client: ClientId,
    pub number: u64,
}

pub struct Call {
    pub id: CallId,
    pub local_rank: LocalRank,
    /// `None` means the current epoch.
    pub epoch: Option<Epoch>,
    pub group: GroupId,
    pub operation: Operation,
    pub remarks: Remarks,
    pub timeout: Option<Duration>,
    pub input: Input,
    pub output: Output,
    /// The rank offers to move the data itself, over NCCL. If all ranks do, the collective ends
    /// after its signature check, with `Reply::Handed`.
    pub offers: bool,
    /// The input has a NaN or an infinity. This is only set in a job that checks for them.
    pub not_finite: bool,
    /// For error feedback: a compressed reduction adds this to its partial results, and replaces it
    /// with what it then loses by rounding them. A pod uses that of its first rank.
    pub residual: Option<Region>,
}

#[derive(Debug)]
pub enum Event {
    Send(PodIndex, Frame),
    /// Work for the lane that carries the chunk of this number. Once it has run, `Engine::work`
    /// finds its result.
    Compute(u64, Box<Task>),
    /// Gives the type and shape of a streamed output. It comes before the first copy into it.
    Output(CallId, ArraySpec),
    /// Asks the client for a copy. It makes them in order, and `Engine::copied` reports them.
    Copy(CallId, ChunkCopy),
    /// Comes once for every call, after its last copy.
    Finished(CallId, Result<Reply, Fault>),
    /// A message for the coordinator.
    Report(Box<Report>),
    /// A message for the launcher.
    Direct(Direction),
}
