//! A call between its submission and its end.

use std::time::{Duration, Instant};

use paceline_core::Rank;
use paceline_protocol::{Operation, Seq, limits};

use crate::interface::{Call, Input};

pub struct Open {
    pub call: Call,
    /// The caller's rank in the group.
    pub rank: Rank,
    /// How many of the caller's earlier calls in the group were refused.
    pub refused: u64,
    pub timeout: Duration,
    pub deadline: Instant,
    /// The output so far, if it is to go in the reply.
    pub gathered: Option<Vec<u8>>,
    /// The call's number in its group, if it is a collective.
    pub seq: Option<Seq>,
    /// When it stopped waiting for other ranks and began to move chunks.
    pub moving_since: Option<Instant>,
}

impl Open {
    pub fn new(call: Call, timeout: Duration, now: Instant) -> Self {
        Self {
            call,
            rank: Rank(0),
            refused: 0,
            timeout,
            deadline: now + timeout,
            gathered: None,
            seq: None,
            moving_since: None,
        }
    }

    pub fn began(&self) -> Instant {
        self.deadline - self.timeout
    }

    /// The rank that a send goes to, or that a receive names.
    pub fn other_end(&self) -> Option<Rank> {
        match self.call.operation {
            Operation::Send { dst, .. } => Some(dst),
            Operation::Recv { src, .. } => src,
            _ => None,
        }
    }

    /// Calls `visit` with the whole input, if it is small enough to travel in a frame's header and
    /// the client does not have to copy it first.
    pub fn with_small_input<T>(&self, visit: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let bytes = self.call.operation.input(self.rank)?.bytes();
        match &self.call.input {
            _ if bytes > limits::INLINE_BYTES => None,
            Input::Owned(data) => Some(visit(data)),
            Input::Shared(region) => Some(visit(region.lock().read(0, bytes as usize))),
            Input::Nothing | Input::Streamed => None,
        }
    }
}
