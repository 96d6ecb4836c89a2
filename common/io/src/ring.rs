//! A session's two rings of messages, one for each direction.
//!
//! Each side keeps its own positions in private memory and trusts nothing in the shared memory. It
//! checks the other side's positions, and copies bytes out of the ring before it parses them.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use paceline_protocol::{
    Malformed,
    session::layout::{MAX_MESSAGE_BYTES, RING_BYTES, STARVED_OFFSET, Side, WORDS_BYTES, Word},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::shared::{Shared, Words};

/// One side's end of both rings.
#[derive(Debug)]
pub struct Channel {
    side: Side,
    words: Words,
    our_ring: Shared,
    their_ring: Shared,
    written: u64,
    read: u64,
    /// Encoded messages, of which the first `flushed` bytes are in the ring.
    outgoing: Vec<u8>,
    flushed: usize,
    /// Bytes from the ring, of which the first `parsed` have been returned.
    incoming: Vec<u8>,
    parsed: usize,
    /// The other side may be waiting for something that we have done.
    news: bool,
}

impl Channel {
    /// `memory` is the part of a session's memory that comes before the staging buffer.
    pub fn new(mut memory: Shared, side: Side) -> Self {
        let [clients_ring, sidecars_ring] = memory.split_off(WORDS_BYTES).split_evenly();
        assert_eq!(clients_ring.bytes(), RING_BYTES);
        let (our_ring, their_ring) = match side {
            Side::Client => (clients_ring, sidecars_ring),
            Side::Sidecar => (sidecars_ring, clients_ring),
        };
        Self {
            side,
            words: Words::new(memory),
            our_ring,
            their_ring,
            written: 0,
            read: 0,
            outgoing: Vec::new(),
            flushed: 0,
            incoming: Vec::new(),
            parsed: 0,
            news: false,
        }
    }

    fn ours(&self, word: Word) -> &AtomicU64 {
        self.words.at(word.offset(self.side))
    }

    fn theirs(&self, word: Word) -> &AtomicU64 {
        self.words.at(word.offset(self.side.other()))
    }

    /// Queues a message for the next [`flush`](Self::flush).
    pub fn send(&mut self, message: &impl Serialize) {
        let start = self.outgoing.len();
        self.outgoing.extend([0; 4]);
        paceline_protocol::encode(message, &mut self.outgoing);
        let len = (self.outgoing.len() - start - 4) as u32;
        self.outgoing[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Bytes that wait for room in the ring.
    pub fn backlog_bytes(&self) -> usize {
        self.outgoing.len() - self.flushed
    }

    /// How much of what we have written the other side claims not to have read.
    fn unread_bytes(&self) -> u64 {
        self.written.wrapping_sub(self.theirs(Word::Read).load(SeqCst))
    }

    fn room(&self) -> usize {
        (RING_BYTES as u64).saturating_sub(self.unread_bytes()) as usize
    }

    /// Writes what fits. Returns true if the other side sleeps and must now be woken.
    #[must_use]
    pub fn flush(&mut self) -> bool {
        if self.backlog_bytes() > 0 {
            let mut data = &self.outgoing[self.flushed..][..self.backlog_bytes().min(self.room())];
            self.flushed += data.len();
            self.news |= !data.is_empty();
            while !data.is_empty() {
                let at = self.written as usize % RING_BYTES;
                let (piece, rest) = data.split_at(data.len().min(RING_BYTES - at));
                self.our_ring.write(at, piece);
                self.written += piece.len() as u64;
                data = rest;
            }
            self.ours(Word::NeedsRoom).store(u64::from(self.backlog_bytes() > 0), SeqCst);
            self.ours(Word::Written).store(self.written, SeqCst);
            if self.flushed >= self.backlog_bytes() {
                self.outgoing.drain(..std::mem::take(&mut self.flushed));
                self.outgoing.shrink_to(RING_BYTES);
            }
        }
        let asleep = || self.theirs(Word::Asleep);
        let wake = self.news && asleep().load(SeqCst) != 0 && asleep().swap(0, SeqCst) != 0;
        self.news = false;
        wake
    }

    /// The next whole message, if there is one.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Malformed> {
        loop {
            if let Some((len, rest)) = self.incoming[self.parsed..].split_first_chunk::<4>() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > MAX_MESSAGE_BYTES {
                    return Err(Malformed(format!("a message of {len} bytes")));
                }
                if let Some(message) = rest.get(..len) {
                    self.parsed += 4 + len;
                    return paceline_protocol::decode(message).map(Some);
                }
            }
            let end = self.theirs(Word::Written).load(SeqCst);
            match end.wrapping_sub(self.read) {
                0 if self.backlog_bytes() == 0 || self.unread_bytes() <= RING_BYTES as u64 => {
                    return Ok(None);
                }
                unread @ 1.. if unread <= RING_BYTES as u64 => self.copy_out(end),
                _ => return Err(Malformed("a ring position out of range".into())),
            }
        }
    }

    fn copy_out(&mut self, end: u64) {
        self.incoming.drain(..std::mem::take(&mut self.parsed));
        while self.read != end {
            let at = self.read as usize % RING_BYTES;
            let len = ((end - self.read) as usize).min(RING_BYTES - at);
            self.incoming.extend_from_slice(self.their_ring.read(at, len));
            self.read += len as u64;
        }
        self.ours(Word::Read).store(self.read, SeqCst);
        self.news |= self.theirs(Word::NeedsRoom).load(SeqCst) != 0;
    }

    /// Asks to be woken through the socket. Returns false if there is work to do instead.
    #[must_use]
    pub fn prepare_to_sleep(&self) -> bool {
        self.ours(Word::Asleep).store(1, SeqCst);
        self.theirs(Word::Written).load(SeqCst) == self.read
            && (self.backlog_bytes() == 0 || self.room() == 0)
    }

    pub fn woke(&self) {
        self.ours(Word::Asleep).store(0, SeqCst);
    }

    /// For the client, whose calling thread has waited this long for a core.
    pub fn add_starved(&self, waited: Duration) {
        if !waited.is_zero() {
            self.words.at(STARVED_OFFSET).fetch_add(waited.as_micros() as u64, SeqCst);
        }
    }

    /// For the sidecar: what the client has added since the last time.
    pub fn take_starved(&self) -> Duration {
        Duration::from_micros(self.words.at(STARVED_OFFSET).swap(0, SeqCst))
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use paceline_protocol::session::{Request, SESSION_BYTES, STAGING_OFFSET, STAGING_SLOTS};

    use super::*;

    #[test]
    fn a_read_position_that_would_block_the_ring_for_ever_is_malformed() {
        let (client, mut sidecar) = pair();
        client.ours(Word::Read).store(1 << 40, SeqCst);
        sidecar.send(&7u8);
        let _ = sidecar.flush();
        assert!(sidecar.receive::<u8>().is_err());
    }

    fn map_twice() -> (Shared, Shared) {
        // SAFETY: each test has one thread, and never borrows from both mappings at once.
        unsafe {
            let (first, fd) = Shared::create(STAGING_OFFSET).unwrap();
            (first, Shared::open(fd).unwrap())
        }
    }

    fn pair() -> (Channel, Channel) {
        let (clients, sidecars) = map_twice();
        (Channel::new(clients, Side::Client), Channel::new(sidecars, Side::Sidecar))
    }

    #[test]
    fn the_shared_memory_of_version_2_keeps_its_layout() {
        assert_eq!((STAGING_OFFSET, STAGING_SLOTS, SESSION_BYTES), (266_240, 16, 4_460_544));
        for (side, count_at, ring_at) in [(Side::Client, 0, 4096), (Side::Sidecar, 512, 135_168)] {
            let (ours, memory) = map_twice();
            let mut channel = Channel::new(ours, side);
            channel.send(&Request::Copied(7));
            let _ = channel.flush();
            assert_eq!(memory.read(count_at, 8), 6u64.to_ne_bytes());
            assert_eq!(memory.read(ring_at, 6), [2, 0, 0, 0, 1, 7]);
        }
    }

    #[test]
    fn messages_larger_than_the_ring_arrive_in_order_and_every_sleeper_is_woken() {
        let (mut client, mut sidecar) = pair();
        let sent: Vec<Vec<u8>> = (0..9).map(|i| vec![i; usize::from(i) * 30_001]).collect();
        sent.iter().for_each(|message| client.send(message));
        let mut received = Vec::new();
        while received.len() < sent.len() {
            assert!(sidecar.prepare_to_sleep());
            assert!(client.flush(), "the reader must be woken");
            assert!(client.prepare_to_sleep());
            while let Some(message) = sidecar.receive::<Vec<u8>>().unwrap() {
                received.push(message);
            }
            assert_eq!(
                sidecar.flush(),
                client.backlog_bytes() > 0,
                "only a writer that needs room is woken"
            );
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn scribbled_memory_is_an_error() {
        let (mut memory, theirs) = map_twice();
        let mut sidecar = Channel::new(theirs, Side::Sidecar);
        memory.modify(0, STAGING_OFFSET).fill(0xee);
        let client = Channel::new(memory, Side::Client);
        assert!(sidecar.receive::<u8>().is_err());
        client.ours(Word::Written).store(8, SeqCst);
        assert!(sidecar.receive::<u8>().is_err());
    }
}
