//! A caller's array, with any strides, and the copies in and out of it.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::copy_nonoverlapping};

use paceline_core::Layout;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    first: *mut u8,
    layout: Layout,
}

// SAFETY: whoever made the view promised that the memory may be used from any thread.
unsafe impl Send for View {}
// SAFETY: as above; `&View` gives no safe way to reach the memory from outside this crate.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    ///
    /// The bytes that `layout` describes from `first` must stay valid, from any thread, until the
    /// call that takes this view has finished or its `Pending` has been dropped. Until then
    /// nothing else may write them, nor read those of an output.
    pub unsafe fn new(first: *mut u8, layout: Layout) -> Self {
        Self { first, layout }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        let span = self.layout.span();
        self.first.addr().wrapping_add_signed(span.start)
            ..self.first.addr().wrapping_add_signed(span.end)
    }

    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.addresses(), other.addresses());
        ours.start < theirs.end && theirs.start < ours.end
    }

    /// Copies `range` of the array's bytes, counted in C order.
    ///
    /// # Safety
    /// `to` must be valid for `range.len()` bytes, and no part of the array.
    pub(crate) unsafe fn read(&self, range: Range<usize>, mut to: *mut u8) {
        self.layout.for_each_run(range, |offset, len| {
            // SAFETY: the run is part of the array, and the runs add up to `range.len()` bytes.
            unsafe { copy(self.first.offset(offset), to, len) };
            to = to.wrapping_add(len);
        });
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.layout.bytes()];
        // SAFETY: `bytes` is new, and as long as the array.
        unsafe { self.read(0..bytes.len(), bytes.as_mut_ptr()) };
        bytes
    }

    /// Copies `data` to `start` in the array's bytes, counted in C order. Only for outputs.
    pub(crate) fn write(&self, start: usize, data: &[u8]) {
        let mut from = data.as_ptr();
        self.layout.for_each_run(start..start + data.len(), |offset, len| {
            // SAFETY: the run is part of the array, and the runs add up to `data.len()` bytes.
            // `data` cannot be in the array, which nothing else may read.
            unsafe { copy(from, self.first.offset(offset), len) };
            from = from.wrapping_add(len);
        });
    }
}

/// `copy_nonoverlapping`, without a call to `memcpy` for each element of a strided array.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's, since every arm copies `len` bytes.
    unsafe {
        match len {
            2 => copy_nonoverlapping(from, to, 2),
            4 => copy_nonoverlapping(from, to, 4),
            8 => copy_nonoverlapping(from, to, 8),
            _ => copy_nonoverlapping(from, to, len),
        }
    }
}
