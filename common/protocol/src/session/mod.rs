//! A session between a client library and its sidecar.
//!
//! The client upgrades an HTTP connection (`GET /v1/session`), and then passes one memfd over it.
//! That memory holds a ring of [`Request`]s, a ring of [`Notice`]s and the staging buffer. From
//! then on the socket only wakes a sleeping reader, passes more memfds, and shows when a side has
//! gone.
//!
//! An array that is neither small nor in shared memory streams through the staging buffer. The
//! sidecar asks for one chunk at a time with [`Notice::Copy`], and the client copies in that order.

pub mod layout;

use std::time::Duration;

use bytes::Bytes;
use paceline_core::{ArraySpec, RankSet, Stripes};
use serde::{Deserialize, Serialize};

pub use self::layout::{SESSION_BYTES, STAGING_BYTES, STAGING_OFFSET, STAGING_SLOTS, Side};
use crate::{Epoch, Fault, GroupId, Operation, Remarks, Reply};

pub const VERSION: u32 = 3;
/// Later versions have only added operations, so a sidecar serves all from this one on.
pub const OLDEST_VERSION: u32 = 2;
pub const PATH: &str = "/v1/session";
/// In the request: the client's [`Process`].
pub const PROCESS_HEADER: &str = "paceline-process";
/// In the response: the job's timeout, in seconds, for calls that set none.
pub const TIMEOUT_HEADER: &str = "paceline-timeout";
/// In the response: the job's named groupings, with commas.
pub const GROUPS_HEADER: &str = "paceline-groups";
/// In the response: "true" if the client must check the inputs of reductions for NaNs and
/// infinities.
pub const CHECK_FINITE_HEADER: &str = "paceline-check-finite";

/// A process, with the ids that it has in its own container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub id: u32,
    pub parent: u32,
    /// It had started by this time, counted from the machine's start.
    pub started_by_us: u64,
}

impl Process {
    pub fn to_header(self) -> String {
        format!("{} {} {}", self.id, self.parent, self.started_by_us)
    }

    pub fn from_header(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        Some(Self {
            id: words.next()?.parse().ok()?,
            parent: words.next()?.parse().ok()?,
            started_by_us: words.next()?.parse().ok()?,
        })
    }
}

/// A client's `Upgrade` header lists all the versions that it speaks, and the sidecar picks one.
pub fn upgrade_token(version: u32) -> String {
    format!("paceline-session/{version}")
}

pub fn upgrade_version(token: &str) -> Option<u32> {
    token.trim().to_ascii_lowercase().strip_prefix("paceline-session/")?.parse().ok()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Call(Box<CallRequest>),
    /// This many more of the copies asked for are done.
    Copied(u64),
    /// The caller has left the call, which makes its rank lost.
    Cancel {
        call: u64,
    },
    /// The arrays of a call with `awaits_device` may now be copied.
    Release {
        call: u64,
    },
    /// The rank cannot go on, which makes it lost. The text completes "rank 2 ...".
    GiveUp(String),
    /// The client refused a call in this group.
    Refused(Epoch, GroupId),
    Close(Epoch, GroupId),
    /// The next memfd on the socket is this buffer.
    Map {
        buffer: u64,
    },
    Unmap {
        buffer: u64,
    },
    /// A call that the client ran over NCCL has timed out because of these ranks, which fails the
    /// group.
    Stalled(Epoch, GroupId, RankSet, String),
    /// A compressed reduction with error feedback. Its residual is in shared memory.
    CallWithResidual {
        call: Box<CallRequest>,
        buffer: u64,
        offset_bytes: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallRequest {
    /// The client's number for the call.
    pub call: u64,
    pub epoch: Epoch,
    pub group: GroupId,
    pub operation: Operation,
    pub remarks: Remarks,
    pub timeout: Option<Duration>,
    pub input: Place,
    pub output: Place,
    /// Its arrays are on a device that is not done with them, so no copy may be asked for yet.
    #[serde(rename = "held")]
    pub awaits_device: bool,
    /// The caller could move the data itself, over NCCL, if all others could too.
    pub offers: bool,
    /// The input has a NaN or an infinity. The client looks for those if the job asks for it.
    pub not_finite: bool,
}

/// Where an array's bytes are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Place {
    Nowhere,
    /// An input of at most `limits::INLINE_BYTES`.
    Inline(Bytes),
    /// In the client's own memory. A small output comes back in the reply instead.
    Private,
    Shared {
        buffer: u64,
        offset_bytes: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// What the call's output is, before the first copy into it.
    Output {
        call: u64,
        array: ArraySpec,
    },
    Copy {
        call: u64,
        copy: ChunkCopy,
    },
    /// Answers a call with `awaits_device`, so that a reader that sleeps begins to watch the
    /// device.
    #[serde(rename = "Held")]
    AwaitsDevice,
    Finished {
        call: u64,
        result: Result<Reply, Fault>,
    },
}

/// One chunk to move between an array and a slot of the staging buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkCopy {
    pub direction: Direction,
    pub stripes: Stripes,
    /// The offset counts from the start of the stripes.
    pub offset_bytes: u64,
    pub len_bytes: usize,
    pub slot: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    FromInput,
    ToOutput,
}
