//! Where the bytes of a strided array lie.
//!
//! Every call sees an array as its bytes in C order. A layout maps any range of those bytes to
//! runs of memory, so a view streams through a small staging buffer without being packed first.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Axis {
    len: usize,
    stride_bytes: isize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    /// The length of the runs that are contiguous in memory.
    run_bytes: usize,
    /// The axes over those runs, innermost first.
    axes: SmallVec<[Axis; 2]>,
}

impl Layout {
    pub fn contiguous(bytes: usize) -> Self {
        Self { run_bytes: bytes, axes: SmallVec::new() }
    }

    /// The layout of an array with NumPy's `shape` and `strides`.
    pub fn strided(element_bytes: usize, shape: &[u64], strides_bytes: &[isize]) -> Self {
        if element_bytes == 0 || shape.contains(&0) {
            return Self::contiguous(0);
        }
        let mut layout = Self::contiguous(element_bytes);
        for (&len, &stride_bytes) in shape.iter().zip(strides_bytes).rev() {
            let len = len as usize;
            match layout.axes.last_mut() {
                _ if len == 1 => {}
                None if stride_bytes == layout.run_bytes as isize => layout.run_bytes *= len,
                Some(inner) if stride_bytes == inner.stride_bytes * inner.len as isize => {
                    inner.len *= len;
                }
                _ => layout.axes.push(Axis { len, stride_bytes }),
            }
        }
        layout
    }

    pub fn bytes(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product::<usize>() * self.run_bytes
    }

    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// Whether an axis repeats the same memory, as in a broadcast view.
    pub fn repeats(&self) -> bool {
        self.axes.iter().any(|axis| axis.stride_bytes == 0)
    }

    /// The memory that the array spans, relative to its first element.
    pub fn span(&self) -> Range<isize> {
        self.axes.iter().fold(0..self.run_bytes as isize, |span, axis| {
            let reach = axis.stride_bytes * (axis.len as isize - 1);
            span.start + reach.min(0)..span.end + reach.max(0)
        })
    }

    /// Calls `visit(offset from the first element, length)` for the runs that hold `range`.
    #[inline]
    pub fn for_each_run(&self, range: Range<usize>, mut visit: impl FnMut(isize, usize)) {
        assert!(range.end <= self.bytes(), "the range lies outside the array");
        if range.is_empty() {
            return;
        }
        let mut position: SmallVec<[usize; 4]> = smallvec![0; self.axes.len()];
        let mut runs_before = range.start / self.run_bytes;
        let mut offset = 0;
        for (at, axis) in position.iter_mut().zip(&self.axes) {
            *at = runs_before % axis.len;
            runs_before /= axis.len;
            offset += *at as isize * axis.stride_bytes;
        }
        let position = position.as_mut_slice();
        let axes = self.axes.as_slice();
        let mut skip = range.start % self.run_bytes;
        let mut left = range.len();
        while left > 0 {
            let len = left.min(self.run_bytes - skip);
            visit(offset + skip as isize, len);
            skip = 0;
            left -= len;
            for (at, axis) in position.iter_mut().zip(axes) {
                *at += 1;
                offset += axis.stride_bytes;
                if *at < axis.len {
                    break;
                }
                *at = 0;
                offset -= axis.stride_bytes * axis.len as isize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn runs_cover_the_bytes_that_index_arithmetic_gives(
            element in 1usize..4,
            axes in vec((0u64..4, -6isize..13), 0..5),
            cut in (0usize..=100, 0usize..=100),
        ) {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let mut all = vec![0isize];
            for (&len, &stride) in shape.iter().zip(&strides).chain([(&(element as u64), &1)]) {
                all = all.iter().flat_map(|at| (0..len as isize).map(move |i| at + i * stride)).collect();
            }
            let range = all.len() * cut.0.min(cut.1) / 100..all.len() * cut.0.max(cut.1) / 100;

            let layout = Layout::strided(element, &shape, &strides);
            let mut seen = Vec::new();
            layout.for_each_run(range.clone(), |at, len| seen.extend(at..at + len as isize));
            prop_assert_eq!(&seen, &all[range]);
            if let (Some(low), Some(high)) = (all.iter().min(), all.iter().max()) {
                prop_assert_eq!(layout.span(), *low..high + 1);
            }
        }
    }
}
