//! The slots of one client's window.
//!
//! All of a client's calls share its window. They cannot deadlock over it, because a slot is
//! taken only when nothing but the client's own copying stands between it and its release.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use paceline_core::schedule::TILE_BYTES;
use paceline_protocol::session::WINDOW_SLOTS;

use crate::Memory;

/// A copy takes well under a millisecond, so a client that owes one for this long has stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(200);

pub struct Window {
    memory: Box<dyn Memory>,
    /// A stack, so that the slots in use stay in cache.
    free: Vec<usize>,
    /// Slots that are free once this many copies are done.
    retiring: VecDeque<(u64, usize)>,
    asked: u64,
    done: u64,
    last_progress: Instant,
}

impl Window {
    pub fn new(memory: Box<dyn Memory>, now: Instant) -> Self {
        let (free, retiring) = ((0..WINDOW_SLOTS).rev().collect(), VecDeque::new());
        Self { memory, free, retiring, asked: 0, done: 0, last_progress: now }
    }

    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Takes a slot for the next copy. Returns it, and the count at which that copy is done.
    pub fn ask(&mut self, now: Instant) -> Option<(usize, u64)> {
        let slot = self.free.pop()?;
        if self.asked == self.done {
            self.last_progress = now;
        }
        self.asked += 1;
        Some((slot, self.asked))
    }

    pub fn is_done(&self, ticket: u64) -> bool {
        ticket <= self.done
    }

    /// Frees a slot as soon as the client is done with it.
    pub fn release(&mut self, slot: usize, ticket: u64) {
        if self.is_done(ticket) {
            self.free.push(slot);
        } else {
            self.retiring.push_back((self.asked, slot));
        }
    }

    pub fn copied(&mut self, count: u64, now: Instant) {
        self.done = self.done.saturating_add(count).min(self.asked);
        self.last_progress = now;
        while let Some((_, slot)) = self.retiring.pop_front_if(|(ticket, _)| *ticket <= self.done) {
            self.free.push(slot);
        }
    }

    pub fn has_stopped(&self, now: Instant) -> bool {
        self.done < self.asked && now >= self.last_progress + STOPPED_AFTER
    }

    pub fn read(&self, slot: usize, len: usize) -> &[u8] {
        self.memory.read(slot * TILE_BYTES, len)
    }

    pub fn write(&mut self, slot: usize, data: &[u8]) {
        self.memory.write(slot * TILE_BYTES, data);
    }
}
