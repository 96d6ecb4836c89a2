//! The bytes of a chunk, left in the packets that they arrived in.

use bytes::Bytes;
use smallvec::SmallVec;

/// The widest element, which is a `complex128`.
const ELEMENT_BYTES: usize = 16;

#[derive(Debug, Default, Clone)]
pub struct Payload {
    pieces: SmallVec<[Bytes; 1]>,
    len: usize,
}

impl Payload {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, piece: Bytes) {
        self.len += piece.len();
        if !piece.is_empty() {
            self.pieces.push(piece);
        }
    }

    /// Returns the pieces, each with its offset.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.pieces.iter().scan(0, |end, piece| {
            *end += piece.len();
            Some((*end - piece.len(), &piece[..]))
        })
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Bytes> {
        self.pieces.into_iter()
    }

    /// Visits all bytes in order and with their offsets, in runs that cut no element of any type.
    pub fn for_each_run(&self, mut visit: impl FnMut(usize, &[u8])) {
        let mut cut = SmallVec::<[u8; ELEMENT_BYTES]>::new();
        for (offset, piece) in self.pieces() {
            let (head, rest) =
                piece.split_at(piece.len().min(offset.next_multiple_of(ELEMENT_BYTES) - offset));
            cut.extend_from_slice(head);
            if cut.len() == ELEMENT_BYTES {
                visit(offset + head.len() - ELEMENT_BYTES, &cut);
                cut.clear();
            }
            let (whole, tail) = rest.split_at(rest.len() - rest.len() % ELEMENT_BYTES);
            if !whole.is_empty() {
                visit(offset + head.len(), whole);
            }
            cut.extend_from_slice(tail);
        }
        if !cut.is_empty() {
            visit(self.len - cut.len(), &cut);
        }
    }

    /// Copies only if there are several pieces.
    pub fn into_bytes(mut self) -> Bytes {
        if self.pieces.len() == 1 { self.pieces.remove(0) } else { self.pieces.concat().into() }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.pieces.concat()
    }
}

impl<T: Into<Bytes>> From<T> for Payload {
    fn from(bytes: T) -> Self {
        let mut payload = Self::default();
        payload.push(bytes.into());
        payload
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        self.pieces.iter().flatten().eq(other.pieces.iter().flatten())
    }
}

impl Eq for Payload {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_the_bytes_in_order_and_start_on_whole_elements() {
        let bytes = Bytes::from_iter(0..52);
        for (first, second) in (0..=52).flat_map(|a| (a..=52).map(move |b| (a, b))) {
            let mut payload = Payload::default();
            for piece in [0..first, first..second, second..52] {
                payload.push(bytes.slice(piece));
            }
            let mut seen = Vec::new();
            payload.for_each_run(|offset, run| {
                assert_eq!((offset, offset % ELEMENT_BYTES), (seen.len(), 0));
                seen.extend_from_slice(run);
            });
            assert_eq!(seen, bytes, "cut at {first} and {second}");
        }
    }
}
