//! Memory that a client and its sidecar both map.
//!
//! Within one process the borrow checker keeps accesses apart: a [`Shared`] owns its bytes, cannot
//! be cloned, and lends them mutably only through `&mut self`. Parts of a mapping that have
//! different users are split off, as with `Vec::split_off`, but without a copy.
//!
//! No type can control what the other process does. Mapping is therefore `unsafe`, as it is in
//! memmap2, and the caller relies on the session protocol to say whose turn it is.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, atomic::AtomicU64},
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

/// Memory is allocated in pieces of this size. Older kernels undo a whole allocation when a signal
/// arrives, so under a profiler one large allocation would never finish.
const PIECE_BYTES: usize = 1 << 20;

/// A range of a mapped memfd. The memfd is sealed against shrinking, so no access can fault.
#[derive(Debug)]
pub struct Shared {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Shared {
    /// Makes zeroed memory. Its pages are allocated now, so that the container of this process is
    /// charged for them.
    ///
    /// # Safety
    /// The same rule applies as for [`open`](Self::open), to everyone who is given the memfd.
    pub unsafe fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let system = rustix::system::sysinfo();
        if bytes as u64 > (system.totalram as u64).saturating_mul(system.mem_unit.into()) {
            // The kernel accepts a memfd of any size, and kills the process that fills it.
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, "more than the machine has"));
        }
        let fd = fs::memfd_create("paceline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let end = bytes.max(1) as u64;
        for start in (0..end).step_by(PIECE_BYTES) {
            let len = (end - start).min(PIECE_BYTES as u64);
            rustix::io::retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), start, len))?;
        }
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = MmapOptions::new().populate().map_raw(fd.as_raw_fd())?;
        Ok((Self::whole(mapping), fd))
    }

    /// Maps memory that the other side made.
    ///
    /// # Safety
    /// While a slice from [`read`](Self::read) is borrowed, nothing may write those bytes through
    /// another mapping or the memfd. While one from [`modify`](Self::modify) is borrowed, nothing
    /// may read them either.
    pub unsafe fn open(fd: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memfd is not sealed against shrinking"));
        }
        MmapRaw::map_raw(fd.as_fd().as_raw_fd()).map(Self::whole)
    }

    fn whole(mapping: MmapRaw) -> Self {
        Self { start: 0, len: mapping.len(), mapping: Arc::new(mapping) }
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Keeps the first `at` bytes and returns the rest. The mapping lasts until both are dropped.
    ///
    /// # Panics
    /// If there are fewer than `at` bytes.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.len, "outside the shared memory");
        let rest =
            Self { mapping: self.mapping.clone(), start: self.start + at, len: self.len - at };
        self.len = at;
        rest
    }

    /// Splits the memory into `N` parts of equal size.
    pub fn split_evenly<const N: usize>(mut self) -> [Self; N] {
        let part_bytes = self.len / N;
        std::array::from_fn(|_| {
            let rest = self.split_off(part_bytes);
            std::mem::replace(&mut self, rest)
        })
    }

    /// Returns the address of `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they are not all inside this range. So do the other methods that take an offset.
    #[inline]
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "outside the shared memory");
        self.mapping.as_mut_ptr().wrapping_add(self.start + offset)
    }

    /// Borrows only the bytes that are asked for, since the other side may be using the rest.
    #[inline]
    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the bytes are inside a live mapping. No other `Shared` of that mapping covers
        // them, and the caller of `create` or `open` has vouched for all other mappings.
        unsafe { std::slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    #[inline]
    pub fn modify(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as in `read`. The mapping is writable, and `&mut self` excludes other borrows.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }

    #[inline]
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        paceline_core::copy(self.modify(offset, data.len()), data);
    }
}

/// Shared memory that is only accessed atomically, so that both sides may use it at any time.
#[derive(Debug)]
pub(crate) struct Words(Shared);

impl Words {
    pub fn new(memory: Shared) -> Self {
        Self(memory)
    }

    #[inline]
    pub fn at(&self, offset: usize) -> &AtomicU64 {
        let word = self.0.pointer(offset, size_of::<u64>()).cast::<AtomicU64>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned and lives as long as `self`, which lends out no slice of it.
        unsafe { &*word }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create(bytes: usize) -> Shared {
        // SAFETY: the memfd is closed at once, so this is its only mapping.
        unsafe { Shared::create(bytes) }.unwrap().0
    }

    #[test]
    fn parts_cover_the_memory_in_order_and_outlive_each_other() {
        let mut head = create(8);
        head.write(0, &[0, 1, 2, 3, 4, 5, 6, 7]);
        let [first, second, third] = head.split_off(2).split_evenly();
        assert_eq!(
            [head.read(0, 2), first.read(0, 2), second.read(0, 2)],
            [[0, 1], [2, 3], [4, 5]]
        );
        drop((head, first, second));
        assert_eq!(third.read(0, 2), [6, 7]);
    }

    #[test]
    #[should_panic = "outside the shared memory"]
    fn a_part_cannot_reach_the_next_one() {
        let [mut first, _second] = create(8).split_evenly();
        first.modify(3, 2);
    }
}
