//! A caller's array, with any strides, and the copies in and out of it.
#![allow(unsafe_code)]

use std::{any::Any, fmt, ops::Range, ptr::copy_nonoverlapping, slice, sync::Arc};

use paceline_core::{DType, Layout, schedule::CHUNK_BYTES};
use paceline_protocol::limits;
use smallvec::{SmallVec, smallvec};

use crate::Result;

/// One call's access to a GPU. Its arrays stream through the staging buffer like any others, with
/// the device's copy engine in place of `memcpy`.
pub trait Device: fmt::Debug + Send + Sync {
    /// Whether the work that the caller queued before the call is done, or has failed.
    fn is_ready(&self) -> bool;

    /// Starts a copy, after waiting until the device is ready.
    ///
    /// # Safety
    /// Both ranges must be valid, on the device or the host, until [`settle`](Self::settle)
    /// returns.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize);

    /// Waits for the copies, and fails if any of the call's has.
    fn settle(&self) -> Result<()>;

    /// Makes the device copy the view, as part of getting ready. The copy lives as long as `self`.
    fn snapshot(&self, view: &View) -> Result<*mut u8>;

    /// Lets the device reach host memory directly, for as long as the result lives.
    ///
    /// # Safety
    /// The memory must outlive the result.
    unsafe fn pin(&self, start: *mut u8, len: usize) -> Box<dyn Any + Send>;
}

/// Some of one array's bytes, counted in C order.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Segment {
    first: *mut u8,
    layout: Layout,
    range: Range<usize>,
    /// Where it ends in the view.
    end: usize,
}

impl Segment {
    fn addresses(&self) -> Range<usize> {
        let start = self.range.start as isize;
        let end = self.range.end as isize;
        let span = if self.layout.is_contiguous() { start..end } else { self.layout.span() };
        self.first.addr().wrapping_add_signed(span.start)
            ..self.first.addr().wrapping_add_signed(span.end)
    }
}

/// An array's bytes in C order, or for a fused call those of several arrays, one after another.
#[derive(Debug, Default, Clone)]
pub struct View {
    segments: SmallVec<[Segment; 1]>,
    /// Does the copying, if any segment is on a device.
    device: Option<Arc<dyn Device>>,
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
        let end = layout.bytes();
        Self { segments: smallvec![Segment { first, layout, range: 0..end, end }], device: None }
    }

    /// Says that its addresses are a device's. All views of one call share one `Device`.
    pub fn on(self, device: Arc<dyn Device>) -> Self {
        Self { device: Some(device), ..self }
    }

    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.device.as_ref()
    }

    /// Whether each of its arrays is one run of memory.
    pub fn is_dense(&self) -> bool {
        self.segments.iter().all(|segment| segment.layout.is_contiguous())
    }

    /// Whether its bytes are sent inside the request.
    pub(crate) fn is_inline(&self) -> bool {
        self.device.is_none() && self.bytes() as u64 <= limits::INLINE_BYTES
    }

    pub fn bytes(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.end)
    }

    /// Whether an axis repeats the same memory, as in a broadcast view.
    pub(crate) fn repeats(&self) -> bool {
        self.segments.iter().any(|segment| segment.layout.repeats())
    }

    /// Its addresses, if it is one run of memory.
    pub fn contiguous(&self) -> Option<Range<usize>> {
        match &self.segments[..] {
            [only] if only.layout.is_contiguous() => Some(only.addresses()),
            _ => None,
        }
    }

    /// The bytes of these views, one after another.
    pub fn joined<'a>(views: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut joined = Self::default();
        views.into_iter().for_each(|view| joined.push(view, 0..view.bytes()));
        joined
    }

    /// Appends `range` of another view's bytes.
    pub(crate) fn push(&mut self, other: &Self, range: Range<usize>) {
        if !range.is_empty() && self.device.is_none() {
            self.device = other.device.clone();
        }
        for (segment, range) in other.segments(range) {
            let end = self.bytes() + range.len();
            let goes_on = |last: &&mut Segment| {
                (last.first, &last.layout, last.range.end)
                    == (segment.first, &segment.layout, range.start)
            };
            match self.segments.last_mut().filter(goes_on) {
                Some(last) => (last.range.end, last.end) = (range.end, end),
                None => self.segments.push(Segment { range, end, ..segment.clone() }),
            }
        }
    }

    /// Whether writing `output` could change bytes of this input that are still to be read.
    /// `in_place` allows each byte to be written where it was read.
    pub(crate) fn is_spoiled_by(&self, output: &Self, in_place: bool) -> bool {
        let inputs = self.segments.iter().map(|segment| (segment, false));
        let same = in_place && self.segments == output.segments;
        let all =
            output.segments.iter().map(|segment| (segment, true)).chain(inputs.filter(|_| !same));
        let mut spans: SmallVec<[_; 2]> =
            all.map(|(segment, written)| (segment.addresses(), written)).collect();
        spans.sort_unstable_by_key(|(span, _)| span.start);
        // How far the inputs so far reach, and the outputs.
        let mut reach = [0, 0];
        spans.into_iter().filter(|(span, _)| !span.is_empty()).any(|(span, written)| {
            let ours = usize::from(written);
            let theirs = usize::from(written == same);
            let overlaps = span.start < reach[theirs];
            reach[ours] = reach[ours].max(span.end);
            overlaps
        })
    }

    /// Whether it is block `index` of `whole`, in blocks of its own size.
    pub(crate) fn is_block_of(&self, whole: &Self, index: usize) -> bool {
        let spans = self.contiguous().zip(whole.contiguous());
        spans.is_some_and(|(block, whole)| block.start == whole.start + index * block.len())
    }

    /// The segments that hold `range`, each with the range of its own array.
    fn segments(&self, range: Range<usize>) -> impl Iterator<Item = (&Segment, Range<usize>)> {
        assert!(range.end <= self.bytes(), "the range lies outside the view");
        self.segments[self.segments.partition_point(|segment| segment.end <= range.start)..]
            .iter()
            .map_while(move |segment| {
                let start = segment.end - segment.range.len();
                let own = |at: usize| segment.range.start + at - start;
                (start < range.end).then(|| {
                    (segment, own(range.start.max(start))..own(range.end.min(segment.end)))
                })
            })
    }

    #[inline]
    pub fn for_each_run(&self, range: Range<usize>, mut visit: impl FnMut(*mut u8, usize)) {
        for (segment, range) in self.segments(range) {
            segment.layout.for_each_run(range, |offset, len| {
                visit(segment.first.wrapping_offset(offset), len)
            });
        }
    }

    /// # Safety
    /// `to` must be valid for `range.len()` bytes, until the device has settled if there is one,
    /// and no part of the view.
    pub(crate) unsafe fn read(&self, range: Range<usize>, mut to: *mut u8) {
        self.for_each_run(range, |from, len| {
            // SAFETY: the run is part of the view, and the runs add up to `range.len()` bytes.
            unsafe { self.copy(from, to, len) };
            to = to.wrapping_add(len);
        });
    }

    /// Only for outputs.
    ///
    /// # Safety
    /// As for `read`, of `from`.
    pub(crate) unsafe fn write_from(&self, range: Range<usize>, mut from: *const u8) {
        self.for_each_run(range, |to, len| {
            // SAFETY: as in `read`.
            unsafe { self.copy(from, to, len) };
            from = from.wrapping_add(len);
        });
    }

    #[inline(always)]
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's.
        unsafe {
            match &self.device {
                None => copy(from, to, len),
                Some(device) => device.copy(from, to, len),
            }
        }
    }

    fn settle(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.settle())
    }

    pub(crate) fn read_all(&self, to: &mut [u8]) -> Result<()> {
        // SAFETY: nothing else may write the view's memory, so it cannot be part of `to`.
        unsafe { self.read(0..to.len(), to.as_mut_ptr()) };
        self.settle()
    }

    pub(crate) fn is_finite(&self, dtype: DType) -> Result<bool> {
        let mut chunk = vec![0; self.bytes().min(CHUNK_BYTES)];
        for start in (0..self.bytes()).step_by(CHUNK_BYTES) {
            let part = &mut chunk[..CHUNK_BYTES.min(self.bytes() - start)];
            // SAFETY: as in `read_all`.
            unsafe { self.read(start..start + part.len(), part.as_mut_ptr()) };
            self.settle()?;
            if !paceline_core::is_finite(dtype, part) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes()];
        self.read_all(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn write(&self, start: usize, data: &[u8]) -> Result<()> {
        // SAFETY: `data` cannot be in the view, which nothing else may read.
        unsafe { self.write_from(start..start + data.len(), data.as_ptr()) };
        self.settle()
    }
}

/// # Safety
/// As for `copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's, since every arm copies the same `len` bytes.
    unsafe {
        match len {
            0 => {}
            // A strided array would otherwise call `memcpy` for each element.
            2 => copy_nonoverlapping(from, to, 2),
            4 => copy_nonoverlapping(from, to, 4),
            8 => copy_nonoverlapping(from, to, 8),
            _ => paceline_core::copy(
                slice::from_raw_parts_mut(to, len),
                slice::from_raw_parts(from, len),
            ),
        }
    }
}
