//! Copying chunks.

const BLOCK_BYTES: usize = 64;
const STREAMS: usize = 4;
/// Below this, `memcpy` has neither weakness.
const LONG_BYTES: usize = 2048;

/// Does what `copy_from_slice` does, but avoids two weaknesses of `memcpy`. That reads one stream
/// of memory, although a core can fetch several at once. It also uses `rep movsb`, which on AMD's
/// Zen 3 and 4 is up to fifteen times slower if the target lies just past the source within its
/// page, as malloc's arrays do.
#[inline]
pub fn copy(into: &mut [u8], from: &[u8]) {
    if from.len() < LONG_BYTES { into.copy_from_slice(from) } else { copy_long(into, from) }
}

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn copy_long(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    let (targets, _) = into.as_chunks_mut::<BLOCK_BYTES>();
    let (sources, _) = from.as_chunks();
    let blocks = sources.len() / STREAMS;
    for block in 0..blocks {
        for stream in 0..STREAMS {
            targets[stream * blocks + block] = sources[stream * blocks + block];
        }
    }
    let done = STREAMS * blocks * BLOCK_BYTES;
    into[done..].copy_from_slice(&from[done..]);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_exact_at_every_length_and_alignment() {
        let from: Vec<u8> = (0..3000u32).map(|at| (at % 251) as u8).collect();
        for len in (0..8).chain(2040..2600) {
            let mut into = vec![255; 3000];
            let start = len % 67;
            super::copy(&mut into[start..][..len], &from[3..][..len]);
            let expected =
                [&[255].repeat(start), &from[3..][..len], &[255].repeat(3000 - start - len)];
            assert_eq!(into, expected.concat());
        }
    }
}
