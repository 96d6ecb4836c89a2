//! A slab of an array: a range of one axis, and all of the others.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Runs of equal length at equal distances, in an array that is laid out in C order. Read one
/// after another, they are the slab's own elements in C order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stripes {
    start: u64,
    run: u64,
    stride: u64,
}

impl Stripes {
    /// Everything from `start` on.
    pub const fn from(start: u64) -> Self {
        Self { start, run: u64::MAX, stride: 0 }
    }

    /// `range` of an axis of length `len`, along which one step is `step` long.
    pub fn slab(range: Range<u64>, len: u64, step: u64) -> Self {
        if range.is_empty() || range == (0..len) || step == 0 {
            return Self::from(0);
        }
        Self {
            start: range.start * step,
            run: (range.end - range.start) * step,
            stride: len * step,
        }
    }

    /// Where `len` units of the slab lie in the array, starting `offset` units into the slab.
    pub fn runs(self, offset: u64, len: u64) -> impl Iterator<Item = Range<usize>> {
        let run = self.run.max(1);
        let mut start = self.start + offset / run * self.stride;
        let mut skip = offset % run;
        let mut left = len;
        std::iter::from_fn(move || {
            let at = start + skip;
            let len = left.min(run - skip);
            start += self.stride;
            skip = 0;
            left -= len;
            (len > 0).then_some(at as usize..(at + len) as usize)
        })
    }

    /// Calls `write(place in the array, bytes)` for `data`, which starts `offset` into the slab.
    pub fn scatter(self, offset: u64, mut data: &[u8], mut write: impl FnMut(usize, &[u8])) {
        for run in self.runs(offset, data.len() as u64) {
            let (piece, rest) = data.split_at(run.len());
            write(run.start, piece);
            data = rest;
        }
    }
}
