//! Shares a socket's receive buffer among the peers that send chunks to it.
//!
//! The kernel drops what does not fit, and pods cannot raise its limit, which is 208 KiB on many
//! nodes. So each sender is told its share, and keeps no more than that queued.

use std::time::{Duration, Instant};

use super::{connection::Connection, path::Note};

/// A peer keeps its share for this long after its last chunk.
const ACTIVE: Duration = Duration::from_secs(1);
/// How often shares are sent again while chunks arrive.
const REPEAT: Duration = Duration::from_millis(250);
/// Senders that start together are counted together.
const LEAST_PAUSE: Duration = Duration::from_millis(1);

/// With very many senders, some loss costs less than smaller shares would.
const LEAST_SHARE_BYTES: usize = 16 << 10;
/// An acknowledgement waits this long for data to ride on, unless the sender's share is small.
const ACK_DELAY: Duration = Duration::from_micros(100);
const SMALL_SHARE_BYTES: usize = 1 << 20;

pub struct Room {
    bytes: usize,
    share_bytes: usize,
    shared_at: Option<Instant>,
    has_newcomer: bool,
    is_due: bool,
}

impl Room {
    /// `granted_bytes` is the socket's buffer, which the kernel doubles to allow for its own
    /// records. Those take little when datagrams arrive in batches, but up to a quarter of the
    /// doubled buffer has been read and is not yet free.
    pub fn new(granted_bytes: usize) -> Self {
        let bytes = granted_bytes * 3 / 2;
        Self { bytes, share_bytes: bytes, shared_at: None, has_newcomer: false, is_due: false }
    }

    pub fn note_chunk(&mut self, from: &mut Connection, now: Instant) {
        self.has_newcomer |= from.last_chunk.replace(now).is_none_or(|last| now > last + ACTIVE);
        let delay = if self.share_bytes < SMALL_SHARE_BYTES { Duration::ZERO } else { ACK_DELAY };
        from.acknowledge_by.get_or_insert(now + delay);
        let pause = if self.has_newcomer { LEAST_PAUSE } else { REPEAT };
        self.is_due |= self.shared_at.is_none_or(|at| now >= at + pause);
    }

    /// Tells the senders their shares, if that is due.
    pub fn share<'a>(&mut self, all: impl Iterator<Item = &'a mut Connection>, now: Instant) {
        if !std::mem::take(&mut self.is_due) {
            return;
        }
        (self.shared_at, self.has_newcomer) = (Some(now), false);
        let senders: Vec<_> =
            all.filter(|from| from.last_chunk.is_some_and(|last| now <= last + ACTIVE)).collect();
        self.share_bytes = LEAST_SHARE_BYTES.max(self.bytes / senders.len().max(1));
        let share = u32::try_from(self.share_bytes).unwrap_or(u32::MAX);
        for sender in senders {
            Note::Room(share).send(&mut sender.quic);
            sender.dirty = true;
        }
    }
}
