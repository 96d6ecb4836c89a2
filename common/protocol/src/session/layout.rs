//! The layout of a session's first memfd.
//!
//! It holds, in this order, a page of control words, the client's ring, the sidecar's ring and the
//! slots of the staging buffer. A ring is a stream of bytes, in which each message is a 32-bit
//! little-endian length followed by postcard.

use paceline_core::schedule::CHUNK_BYTES;

pub const WORDS_BYTES: usize = 4096;
/// A word after both sides' [`Word`]s. The client adds the microseconds for which its calling threads
/// waited for a core, and the sidecar takes them. Either side may ignore it.
pub const STARVED_OFFSET: usize = 1024;
pub const RING_BYTES: usize = 128 << 10;
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
pub const STAGING_OFFSET: usize = WORDS_BYTES + 2 * RING_BYTES;
pub const STAGING_SLOTS: usize = 16;
pub const STAGING_BYTES: usize = STAGING_SLOTS * CHUNK_BYTES;
/// The size of the whole memfd.
pub const SESSION_BYTES: usize = STAGING_OFFSET + STAGING_BYTES;

#[derive(Debug, Clone, Copy)]
pub enum Side {
    Client = 0,
    Sidecar = 1,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Sidecar,
            Self::Sidecar => Self::Client,
        }
    }
}

/// The 64-bit control words that each side has.
#[derive(Debug, Clone, Copy)]
pub enum Word {
    /// How many bytes the side has written to its own ring.
    Written = 0,
    /// How many bytes the side has read from the other side's ring.
    Read = 1,
    /// Set while the side sleeps. The other side clears it, and wakes it through the socket.
    Asleep = 2,
    /// Set while the side has more to write than its ring has room for.
    NeedsRoom = 3,
}

impl Word {
    /// Words are 128 bytes apart, so that no two share a cache line.
    pub fn offset(self, side: Side) -> usize {
        (side as usize * 4 + self as usize) * 128
    }
}
