//! The slots of one client's window.
//!
//! All of a client's calls share its window. They cannot deadlock over it, because a slot is
//! taken only when nothing but the client's own copying stands between it and its release. The
//! exception is a slot that is *kept*, to hold a result until the network has taken it, and only
//! some slots may be.

use std::{
    sync::{
        Arc,
        atomic::{Ordering::Acquire, fence},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use paceline_core::schedule::TILE_BYTES;
use paceline_protocol::session::WINDOW_SLOTS;
use rustc_hash::FxHashSet;

use crate::Memory;

/// A copy takes well under a millisecond, so a client that owes one for this long has stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(200);
const KEPT_SLOTS: usize = WINDOW_SLOTS - 6;

struct Place {
    memory: Arc<dyn Memory>,
    index: usize,
}

/// Part of a slot. The slot is free once its last clone is gone and its last copy is done.
#[derive(Clone)]
pub struct Slot {
    place: Arc<Place>,
    len: usize,
}

impl Slot {
    pub fn index(&self) -> usize {
        self.place.index
    }

    pub fn modify(&self, mut change: impl FnMut(&mut [u8])) {
        self.place.memory.modify(self.index() * TILE_BYTES, self.len, &mut change);
    }

    pub fn to_bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        self.place.memory.read(self.index() * TILE_BYTES, self.len)
    }
}

struct Entry {
    place: Arc<Place>,
    /// Its last copy is done at this count.
    ticket: u64,
    kept: bool,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.place) > 1
    }
}

pub struct Window {
    slots: [Entry; WINDOW_SLOTS],
    /// The calls whose arrays cannot be copied yet.
    pub held: FxHashSet<u64>,
    asked: u64,
    done: u64,
    last_progress: Instant,
}

impl Window {
    pub fn new(memory: Box<dyn Memory>, now: Instant) -> Self {
        let memory: Arc<dyn Memory> = memory.into();
        let slots = std::array::from_fn(|index| Entry {
            place: Arc::new(Place { memory: memory.clone(), index }),
            ticket: 0,
            kept: false,
        });
        Self { slots, held: FxHashSet::default(), asked: 0, done: 0, last_progress: now }
    }

    /// The first, so that the slots in use stay in cache.
    fn free_slot(&self) -> Option<usize> {
        self.slots.iter().position(|entry| !entry.is_in_use() && entry.ticket <= self.done)
    }

    pub fn can_copy(&self, call: u64) -> bool {
        !self.held.contains(&call) && self.free_slot().is_some()
    }

    pub fn take(&mut self, len: usize) -> Option<Slot> {
        let entry = &mut self.slots[self.free_slot()?];
        // A lane's thread may have been its last reader.
        fence(Acquire);
        entry.kept = false;
        Some(Slot { place: entry.place.clone(), len })
    }

    /// Returns false if the slot must be let go as soon as it has been read.
    pub fn keep(&mut self, slot: &Slot) -> bool {
        let kept = self.slots.iter().filter(|entry| entry.kept && entry.is_in_use()).count();
        self.slots[slot.index()].kept = kept < KEPT_SLOTS;
        kept < KEPT_SLOTS
    }

    pub fn owns(&self, slot: &Slot) -> bool {
        Arc::ptr_eq(&self.slots[slot.index()].place, &slot.place)
    }

    /// Counts a copy that the client is asked for.
    pub fn ask(&mut self, slot: &Slot, now: Instant) {
        if self.asked == self.done {
            self.last_progress = now;
        }
        self.asked += 1;
        self.slots[slot.index()].ticket = self.asked;
    }

    pub fn is_copied(&self, slot: &Slot) -> bool {
        self.slots[slot.index()].ticket <= self.done
    }

    pub fn copied(&mut self, count: u64, now: Instant) {
        self.done = self.done.saturating_add(count).min(self.asked);
        self.last_progress = now;
    }

    pub fn has_stopped(&self, call: u64, now: Instant) -> bool {
        self.held.contains(&call)
            || (self.done < self.asked && now >= self.last_progress + STOPPED_AFTER)
    }
}
