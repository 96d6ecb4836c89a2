//! Client memory that the engine reads and writes in place, without a copy of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A range of bytes with one owner. The methods panic on offsets outside it.
pub trait Memory: Send + Sync + 'static {
    fn bytes(&self) -> usize;
    fn read(&self, offset: usize, len: usize) -> &[u8];
    fn modify(&mut self, offset: usize, len: usize) -> &mut [u8];
}

impl Memory for Vec<u8> {
    fn bytes(&self) -> usize {
        self.len()
    }

    fn read(&self, offset: usize, len: usize) -> &[u8] {
        &self[offset..][..len]
    }

    fn modify(&mut self, offset: usize, len: usize) -> &mut [u8] {
        &mut self[offset..][..len]
    }
}

/// The part of a client's shared buffer from some offset to its end.
///
/// Regions may overlap: a call that works in place has the same bytes as its input and its output.
/// All regions of one buffer therefore share a lock, which keeps a read and a write from being
/// borrowed at the same time. Tasks on different lanes take turns at one buffer.
#[derive(Clone)]
pub struct Region {
    buffer: Arc<Mutex<dyn Memory>>,
    start: usize,
    len: usize,
}

impl Region {
    /// Returns a region that covers all of `buffer`.
    pub fn new(buffer: impl Memory) -> Self {
        Self { start: 0, len: buffer.bytes(), buffer: Arc::new(Mutex::new(buffer)) }
    }

    /// Returns the region without its first `bytes`, or `None` if it is shorter than that.
    pub fn skip(&self, bytes: u64) -> Option<Self> {
        let bytes = usize::try_from(bytes).ok()?;
        let len = self.len.checked_sub(bytes)?;
        Some(Self { buffer: self.buffer.clone(), start: self.start + bytes, len })
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Whether no other region of its buffer exists.
    pub fn is_only_user(&self) -> bool {
        Arc::strong_count(&self.buffer) == 1
    }

    /// The guard must be dropped before another region of the same buffer is locked.
    pub fn lock(&self) -> RegionGuard<'_> {
        let buffer = self.buffer.lock().unwrap_or_else(PoisonError::into_inner);
        RegionGuard { buffer, start: self.start }
    }
}

/// Access to a [`Region`]. Offsets count from the region's start.
pub struct RegionGuard<'a> {
    buffer: MutexGuard<'a, dyn Memory>,
    start: usize,
}

impl RegionGuard<'_> {
    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        self.buffer.read(self.start + offset, len)
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        paceline_core::copy(self.buffer.modify(self.start + offset, data.len()), data);
    }
}
