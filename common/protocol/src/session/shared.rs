//! Memory that a client and its sidecar both map.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::atomic::AtomicU64,
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

/// Older kernels undo all of an allocation at a signal, so under a profiler a large one would never end.
const PIECE_BYTES: usize = 1 << 20;

/// A mapping of a memfd that cannot shrink, so no access to it can fault.
#[derive(Debug)]
pub struct Shared(MmapRaw);

impl Shared {
    /// Makes zeroed memory. The pages are taken now, so the maker's container is charged for them.
    pub fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let system = rustix::system::sysinfo();
        if bytes as u64 > (system.totalram as u64).saturating_mul(system.mem_unit.into()) {
            // A memfd is not checked against the machine's memory; filling it would end in a kill.
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, "more than the machine has"));
        }
        let fd = fs::memfd_create("paceline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let end = bytes.max(1) as u64;
        for start in (0..end).step_by(PIECE_BYTES) {
            let len = (end - start).min(PIECE_BYTES as u64);
            rustix::io::retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), start, len))?;
        }
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self(MmapOptions::new().populate().map_raw(fd.as_raw_fd())?), fd))
    }

    /// Maps memory that the other side made.
    pub fn open(fd: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memfd is not sealed against shrinking"));
        }
        MmapRaw::map_raw(fd.as_fd().as_raw_fd()).map(Self)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// The address of `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they are not all inside the mapping.
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.bytes() && len <= self.bytes() - offset, "outside the mapping");
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// Lends bytes that the protocol gives this side to read. A client that writes them anyway
    /// spoils its own values: whatever is parsed or indexed by is first copied out.
    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the range is inside a live mapping, and every bit pattern is a valid `u8`.
        unsafe { std::slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    /// Lends bytes that the protocol gives this side to write, on the same terms.
    pub fn modify(&self, offset: usize, len: usize, change: impl FnOnce(&mut [u8])) {
        // SAFETY: as in `read`, and the mapping is writable.
        change(unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) })
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        self.modify(offset, data.len(), |target| paceline_core::copy(target, data));
    }

    pub(super) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: mappings start on a page, so the word is aligned; it lives as long as `self`,
        // and both sides only use it atomically.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }
    }
}
