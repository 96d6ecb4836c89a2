//! The slots of one client's staging buffer.
//!
//! All of a client's calls share its staging buffer, and they cannot deadlock over it. A slot is
//! normally taken only when its release depends on nothing but the clients' copying and a task. The
//! exception is a *kept* slot, which holds a result until the network has taken it. Some slots are
//! never kept, so the other calls can always go on.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{Ordering::Acquire, fence},
    },
    time::{Duration, Instant},
};

use paceline_protocol::session::STAGING_SLOTS;
use rustc_hash::FxHashSet;

use crate::memory::Memory;

/// A copy takes well under a millisecond, so a client that makes none for this long has stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(200);
const KEPT_SLOTS: usize = STAGING_SLOTS - 6;

/// Identifies a slot. The slot is not reused while a clone of this exists outside its buffer.
#[derive(Clone)]
pub struct SlotId {
    index: usize,
    /// Holds the slot's memory whenever no [`Slot`] owns it.
    home: Arc<Mutex<Option<Box<dyn Memory>>>>,
}

impl SlotId {
    pub fn index(&self) -> usize {
        self.index
    }

    fn replace_memory(&self, memory: Option<Box<dyn Memory>>) -> Option<Box<dyn Memory>> {
        std::mem::replace(&mut self.home.lock().unwrap_or_else(PoisonError::into_inner), memory)
    }
}

/// The first bytes of a slot. It owns the slot's memory, and gives that back when it is dropped,
/// which may happen on a lane's thread.
pub struct Slot {
    id: SlotId,
    /// This is `None` only during the drop.
    memory: Option<Box<dyn Memory>>,
    len: usize,
}

impl Slot {
    pub fn id(&self) -> &SlotId {
        &self.id
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref().expect("a slot has its memory").read(0, self.len)
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().expect("a slot has its memory").modify(0, self.len)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.id.replace_memory(self.memory.take());
    }
}

struct Entry {
    id: SlotId,
    /// The slot's last copy is done once the client has reported this many copies.
    done_at: u64,
    kept: bool,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.id.home) > 1
    }
}

pub struct StagingBuffer {
    slots: [Entry; STAGING_SLOTS],
    /// The calls whose arrays are on a GPU that is still working on them.
    awaiting_device: FxHashSet<u64>,
    /// How many copies the client has been asked for, and how many it has reported.
    requested: u64,
    done: u64,
    last_progress: Instant,
}

impl StagingBuffer {
    pub fn new(slots: [impl Memory; STAGING_SLOTS], now: Instant) -> Self {
        let mut memories = slots.into_iter().map(|memory| Box::new(memory) as Box<dyn Memory>);
        let slots = std::array::from_fn(|index| Entry {
            id: SlotId { index, home: Arc::new(Mutex::new(memories.next())) },
            done_at: 0,
            kept: false,
        });
        Self {
            slots,
            awaiting_device: FxHashSet::default(),
            requested: 0,
            done: 0,
            last_progress: now,
        }
    }

    /// Picks the first free slot, so that the few slots in use stay in the cache.
    fn free_slot(&self) -> Option<usize> {
        self.slots.iter().position(|entry| !entry.is_in_use() && entry.done_at <= self.done)
    }

    pub fn set_awaits_device(&mut self, call: u64, awaits_device: bool) {
        if awaits_device {
            self.awaiting_device.insert(call);
        } else {
            self.awaiting_device.remove(&call);
        }
    }

    /// Takes `len` bytes of a free slot, unless there is none or the call's device is not ready.
    pub fn take(&mut self, call: u64, len: usize) -> Option<Slot> {
        let free = self.free_slot().filter(|_| !self.awaiting_device.contains(&call))?;
        let entry = &mut self.slots[free];
        // A lane's thread may have dropped the slot last, and the count was read without ordering.
        fence(Acquire);
        entry.kept = false;
        Some(Slot { memory: entry.id.replace_memory(None), id: entry.id.clone(), len })
    }

    /// Tries to keep the slot for a result. Returns false if too many are kept already.
    pub fn keep(&mut self, slot: &SlotId) -> bool {
        let kept = self.slots.iter().filter(|entry| entry.kept && entry.is_in_use()).count();
        self.slots[slot.index].kept = kept < KEPT_SLOTS;
        kept < KEPT_SLOTS
    }

    /// Notes that the client is being asked for a copy to or from this slot.
    pub fn count_request(&mut self, slot: usize, now: Instant) {
        if self.requested == self.done {
            self.last_progress = now;
        }
        self.requested += 1;
        self.slots[slot].done_at = self.requested;
    }

    pub fn is_copied(&self, slot: &SlotId) -> bool {
        self.slots[slot.index].done_at <= self.done
    }

    pub fn copied(&mut self, count: u64, now: Instant) {
        self.done = self.done.saturating_add(count).min(self.requested);
        self.last_progress = now;
    }

    pub fn has_stopped(&self, call: u64, now: Instant) -> bool {
        self.awaiting_device.contains(&call)
            || (self.done < self.requested && now >= self.last_progress + STOPPED_AFTER)
    }
}
