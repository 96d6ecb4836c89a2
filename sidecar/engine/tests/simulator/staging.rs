//! A staging buffer on the heap. Mapping real shared memory would take half of a run's time.
#![allow(unsafe_code)]

use std::{cell::UnsafeCell, sync::Arc};

use paceline_core::schedule::CHUNK_BYTES;
use paceline_engine::Memory;
use paceline_protocol::session::STAGING_SLOTS;

pub type Slots = [Slot; STAGING_SLOTS];

/// Clones share their bytes. Those grow as they are written, so reading beyond them panics.
#[derive(Clone, Default)]
pub struct Slot(Arc<Bytes>);

#[derive(Default)]
struct Bytes(UnsafeCell<Vec<u8>>);

// SAFETY: ranks and engines take turns on one thread, and neither keeps a slice past its turn.
unsafe impl Sync for Bytes {}

impl Memory for Slot {
    fn bytes(&self) -> usize {
        CHUNK_BYTES
    }

    fn read(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the only other clone belongs to the side whose turn it is not.
        let bytes = unsafe { &*self.0.0.get() };
        &bytes[offset..][..len]
    }

    fn modify(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= CHUNK_BYTES, "outside the slot");
        // SAFETY: as in `read`.
        let bytes = unsafe { &mut *self.0.0.get() };
        bytes.resize(bytes.len().max(offset + len), 0);
        &mut bytes[offset..][..len]
    }
}
