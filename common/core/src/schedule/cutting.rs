//! Cutting arrays into blocks and chunks.

use std::ops::Range;

/// The most that one step moves.
pub const CHUNK_BYTES: usize = 256 << 10;
/// The chunk size of a large call. With its headers, such a chunk fits into four of the kernel's
/// UDP batches.
pub const PIPELINE_CHUNK_BYTES: u64 = 240 << 10;

/// The next few items of each source in turn.
pub fn lap<I: Iterator>(sources: &mut [I], each: usize) -> Vec<I::Item> {
    sources.iter_mut().flat_map(|source| source.take(each)).collect()
}

/// Part `index` of `len` elements in `parts` parts, cut as `numpy.array_split` cuts.
pub fn block(len: u64, parts: u64, index: u64) -> Range<u64> {
    let start = |index: u64| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

pub fn len(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

/// Ranges of these lengths, one after another.
pub fn end_to_end(lengths: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
    let next = |end: &mut u64, len| {
        let start = std::mem::replace(end, end.saturating_add(len));
        Some(start..*end)
    };
    lengths.into_iter().scan(0, next).collect()
}

/// The offset and length of each chunk of `len` elements.
pub fn chunks(len: u64, chunk: u64) -> impl Iterator<Item = (u64, u64)> + Clone {
    (0..len.div_ceil(chunk)).map(move |index| (index * chunk, chunk.min(len - index * chunk)))
}
