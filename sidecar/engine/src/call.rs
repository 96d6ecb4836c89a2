//! What a host gives the engine, and what it gets back.

use std::time::{Duration, Instant};

use bytes::Bytes;
use paceline_core::{ArraySpec, PodIndex, Rank};
use paceline_protocol::{
    Epoch, Fault, GroupId, LocalRank, Operation, Remarks, Reply, Seq, launch::Direction, limits,
    peer::Frame, roster::Report, session::TileCopy,
};

/// Bytes that the engine reads and writes where they lie.
pub trait Memory: Send + Sync {
    fn bytes(&self) -> usize;
    fn read(&self, offset: usize, len: usize) -> &[u8];
    fn modify(&self, offset: usize, len: usize, change: &mut dyn FnMut(&mut [u8]));

    fn write(&self, offset: usize, data: &[u8]) {
        self.modify(offset, data.len(), &mut |target| paceline_core::copy(target, data));
    }
}

pub enum Input {
    Nothing,
    Owned(Bytes),
    Shared(Box<dyn Memory>),
    /// Through the client's window.
    Streamed,
}

pub enum Output {
    Nothing,
    /// In the reply, if `reserve` finds room for so many bytes. If not, this call alone fails.
    Returned {
        reserve: Box<dyn FnMut(u64) -> bool + Send>,
    },
    Shared(Box<dyn Memory>),
    /// Through the client's window, or in the reply if it is small.
    Streamed,
}

/// One session, or one HTTP request.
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
    /// `None` means the current one.
    pub epoch: Option<Epoch>,
    pub group: GroupId,
    pub operation: Operation,
    pub remarks: Remarks,
    pub timeout: Option<Duration>,
    pub input: Input,
    pub output: Output,
    /// If all ranks do, the collective ends after its check, with `Reply::Handed`.
    pub offers: bool,
    /// Its input has a NaN or an infinity, in a job that checks.
    pub not_finite: bool,
}

#[derive(Debug)]
pub enum Event {
    Send(PodIndex, Frame),
    /// What a streamed output is, before the first copy into it.
    Output(CallId, ArraySpec),
    /// To be done in order, and reported with `Engine::copied`.
    Copy(CallId, TileCopy),
    /// Comes once for every call, after its last copy.
    Finished(CallId, Result<Reply, Fault>),
    /// For the coordinator.
    Report(Box<Report>),
    /// For the launcher.
    Direct(Direction),
}

/// A call that has been accepted and has not finished.
pub(crate) struct Open {
    pub call: Call,
    /// The caller's rank in the group.
    pub rank: Rank,
    /// How many calls the caller had had refused in the group.
    pub refused: u64,
    pub timeout: Duration,
    pub deadline: Instant,
    /// The output so far, if it is to go in the reply.
    pub gathered: Option<Vec<u8>>,
    /// Set for a collective.
    pub seq: Option<Seq>,
    /// When it stopped waiting for other ranks, if it has tiles to move.
    pub moving_since: Option<Instant>,
}

impl Open {
    pub fn began(&self) -> Instant {
        self.deadline - self.timeout
    }

    /// The whole input, if it is at hand and small enough to travel in a frame's header.
    pub fn small_input(&self) -> Option<&[u8]> {
        let bytes = self.call.operation.input(self.rank)?.bytes();
        match &self.call.input {
            _ if bytes > limits::INLINE_BYTES => None,
            Input::Owned(data) => Some(data),
            Input::Shared(memory) => Some(memory.read(0, bytes as usize)),
            Input::Nothing | Input::Streamed => None,
        }
    }
}
