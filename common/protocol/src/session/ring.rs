//! Two rings of messages in shared memory, one for each direction.
//!
//! A ring is a stream of bytes, and a message is a 32-bit length and then postcard. Each side
//! keeps its own positions privately and trusts nothing in the memory: it copies bytes out before
//! it parses them.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use serde::{Serialize, de::DeserializeOwned};

use super::Shared;
use crate::Malformed;

const RING_BYTES: usize = 128 << 10;
const WORDS_BYTES: usize = 4096;
pub const CHANNEL_BYTES: usize = WORDS_BYTES + 2 * RING_BYTES;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub enum Side {
    Client = 0,
    Sidecar = 1,
}

/// The words that each side writes, each on cache lines of its own.
#[derive(Clone, Copy)]
enum Word {
    Written = 0,
    Read = 1,
    /// Set while the side sleeps; the other side clears it and wakes it through the socket.
    Asleep = 2,
    /// Set while the side has more to write than its ring holds.
    Cramped = 3,
}

/// One side's end of both rings.
#[derive(Debug)]
pub struct Channel {
    memory: Arc<Shared>,
    us: usize,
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
    pub fn new(memory: Arc<Shared>, side: Side) -> Self {
        let (outgoing, incoming, us) = (Vec::new(), Vec::new(), side as usize);
        Self {
            memory,
            us,
            written: 0,
            read: 0,
            outgoing,
            flushed: 0,
            incoming,
            parsed: 0,
            news: false,
        }
    }

    fn ours(&self, word: Word) -> &std::sync::atomic::AtomicU64 {
        self.memory.word((self.us * 4 + word as usize) * 128)
    }

    fn theirs(&self, word: Word) -> &std::sync::atomic::AtomicU64 {
        self.memory.word(((1 - self.us) * 4 + word as usize) * 128)
    }

    /// Queues a message for the next [`flush`](Self::flush).
    pub fn send(&mut self, message: &impl Serialize) {
        let start = self.outgoing.len();
        self.outgoing.extend([0; 4]);
        crate::encode(message, &mut self.outgoing);
        let len = (self.outgoing.len() - start - 4) as u32;
        self.outgoing[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Bytes that wait for room in the ring.
    pub fn backlog_bytes(&self) -> usize {
        self.outgoing.len() - self.flushed
    }

    /// Of what we have written, as the other side says.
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
                self.memory.write(WORDS_BYTES + self.us * RING_BYTES + at, piece);
                self.written += piece.len() as u64;
                data = rest;
            }
            self.ours(Word::Cramped).store(u64::from(self.backlog_bytes() > 0), SeqCst);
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
                    return Ok(Some(postcard::from_bytes(message)?));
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
            let offset = WORDS_BYTES + (1 - self.us) * RING_BYTES + at;
            self.incoming.extend_from_slice(self.memory.read(offset, len));
            self.read += len as u64;
        }
        self.ours(Word::Read).store(self.read, SeqCst);
        self.news |= self.theirs(Word::Cramped).load(SeqCst) != 0;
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_position_that_would_block_the_ring_for_ever_is_malformed() {
        let (client, mut sidecar) = pair();
        client.ours(Word::Read).store(1 << 40, SeqCst);
        sidecar.send(&7u8);
        let _ = sidecar.flush();
        assert!(sidecar.receive::<u8>().is_err());
    }

    fn pair() -> (Channel, Channel) {
        let (memory, fd) = Shared::create(CHANNEL_BYTES).unwrap();
        let theirs = Arc::new(Shared::open(fd).unwrap());
        (Channel::new(Arc::new(memory), Side::Client), Channel::new(theirs, Side::Sidecar))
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
                "only a cramped writer is woken"
            );
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn scribbled_memory_is_an_error() {
        let (client, mut sidecar) = pair();
        client.memory.write(0, &vec![0xee; CHANNEL_BYTES]);
        assert!(sidecar.receive::<u8>().is_err());
        client.ours(Word::Written).store(8, SeqCst);
        assert!(sidecar.receive::<u8>().is_err());
    }
}
