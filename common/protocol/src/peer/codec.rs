//! Frames on an ordered byte channel.
//!
//! A channel starts with [`PREAMBLE`]. Each frame is the length of its header and of its payload
//! (32 bits each, little-endian), then the header (epoch and body, in postcard), then the payload.

use std::mem;

use bytes::Bytes;
use paceline_core::schedule::CHUNK_BYTES;

use super::{Frame, Payload};
use crate::Malformed;

pub const VERSION: u16 = 5;
pub const PREAMBLE: [u8; 8] = {
    let [low, high] = VERSION.to_le_bytes();
    [b'P', b'A', b'C', b'E', b'L', b'N', low, high]
};
const PREFIX_BYTES: usize = 8;
/// Enough for a check in which each of the most ranks has a signature and a label of its own.
const MAX_HEADER_BYTES: usize = 64 << 20;
/// A larger buffer is not kept from one header to the next.
const KEPT_HEADER_BYTES: usize = 64 << 10;
/// Smaller pieces are copied, since a piece that is shared keeps its whole buffer alive.
const SHARED_BYTES: usize = 16 << 10;

impl Frame {
    /// Appends all of the frame but its payload, which the caller sends next without a copy.
    pub fn encode_head(&self, buffer: &mut Vec<u8>) {
        let start = buffer.len();
        buffer.extend([0; PREFIX_BYTES]);
        crate::encode(&(self.epoch, &self.body), buffer);
        let header_bytes = (buffer.len() - start - PREFIX_BYTES) as u32;
        buffer[start..start + 4].copy_from_slice(&header_bytes.to_le_bytes());
        buffer[start + 4..start + 8].copy_from_slice(&(self.payload.len() as u32).to_le_bytes());
    }
}

/// Puts frames together from pieces of any size.
#[derive(Debug, Default)]
pub struct Decoder {
    greeted: bool,
    /// The preamble, or the prefix and header of the frame being read.
    head: Vec<u8>,
    payload: Payload,
    /// What follows `payload`, and was copied.
    copied: Vec<u8>,
    /// The lengths of the head and the payload once they are whole.
    lengths: Option<(usize, usize)>,
}

impl Decoder {
    /// Whether the preamble has arrived, which shows that the other side accepted us.
    pub fn greeted(&self) -> bool {
        self.greeted
    }

    /// Hands on each frame that `piece` makes whole.
    pub fn feed(
        &mut self,
        mut piece: &[u8],
        deliver: &mut impl FnMut(Frame),
    ) -> Result<(), Malformed> {
        while let Some(frame) = self.next(&mut piece)? {
            deliver(frame);
        }
        Ok(())
    }

    /// As [`feed`](Self::feed), but payloads point into a large piece instead of copying it.
    pub fn feed_shared(
        &mut self,
        piece: &Bytes,
        deliver: &mut impl FnMut(Frame),
    ) -> Result<(), Malformed> {
        let owner = (piece.len() >= SHARED_BYTES).then_some(piece);
        let mut rest = &piece[..];
        while let Some(frame) = self.next_in(owner, &mut rest)? {
            deliver(frame);
        }
        Ok(())
    }

    /// The payload's buffer, if the next bytes are for it and would exactly fill its capacity. A
    /// reader may put them there itself, and then feed an empty piece.
    pub fn unfinished_payload(&mut self) -> Option<&mut Vec<u8>> {
        let lengths = (self.head.len(), self.payload.len() + self.copied.capacity());
        (self.lengths == Some(lengths)).then_some(&mut self.copied)
    }

    /// Takes bytes from `piece` until a frame is whole or the piece is used up.
    pub fn next(&mut self, piece: &mut &[u8]) -> Result<Option<Frame>, Malformed> {
        self.next_in(None, piece)
    }

    fn next_in(
        &mut self,
        owner: Option<&Bytes>,
        piece: &mut &[u8],
    ) -> Result<Option<Frame>, Malformed> {
        let (head_bytes, payload_bytes) = loop {
            if let Some(lengths) = self.lengths {
                break lengths;
            }
            if !fill(&mut self.head, PREFIX_BYTES, piece) {
                return Ok(None);
            }
            if self.greeted { self.read_prefix()? } else { self.read_preamble()? }
        };
        if !fill(&mut self.head, head_bytes, piece)
            || !self.fill_payload(payload_bytes, owner, piece)
        {
            return Ok(None);
        }
        let (epoch, body) = crate::decode(&self.head[PREFIX_BYTES..])?;
        self.head.clear();
        self.head.shrink_to(KEPT_HEADER_BYTES);
        self.lengths = None;
        Ok(Some(Frame { epoch, body, payload: mem::take(&mut self.payload) }))
    }

    fn fill_payload(&mut self, len: usize, owner: Option<&Bytes>, piece: &mut &[u8]) -> bool {
        let wanted = len - self.payload.len() - self.copied.len();
        let (taken, rest) = piece.split_at(piece.len().min(wanted));
        *piece = rest;
        if let Some(owner) = owner.filter(|_| !taken.is_empty()) {
            self.copied.shrink_to_fit();
            self.payload.push(mem::take(&mut self.copied).into());
            self.payload.push(owner.slice_ref(taken));
        } else if !taken.is_empty() {
            self.copied.reserve_exact(wanted);
            self.copied.extend_from_slice(taken);
        }
        if taken.len() == wanted {
            self.payload.push(mem::take(&mut self.copied).into());
        }
        taken.len() == wanted
    }

    fn read_preamble(&mut self) -> Result<(), Malformed> {
        if self.head[..6] != PREAMBLE[..6] {
            return Err(Malformed("bytes that are not Paceline's protocol".into()));
        }
        let version = u16::from_le_bytes([self.head[6], self.head[7]]);
        if version != VERSION {
            let versions = [("this sidecar", VERSION.into()), ("the sender", version.into())];
            let cause = crate::version_mismatch("peer", versions);
            return Err(Malformed(format!("frames of another release: {cause}")));
        }
        self.head.clear();
        self.greeted = true;
        Ok(())
    }

    fn read_prefix(&mut self) -> Result<(), Malformed> {
        let (words, _) = self.head.as_chunks::<4>();
        let [header, payload] = [0, 1].map(|word| u32::from_le_bytes(words[word]) as usize);
        if header > MAX_HEADER_BYTES || payload > CHUNK_BYTES {
            return Err(Malformed(format!("a frame of {header} + {payload} bytes")));
        }
        self.lengths = Some((PREFIX_BYTES + header, payload));
        Ok(())
    }
}

/// Moves bytes from `piece` until `buffer` has `len`, and says whether it does.
fn fill(buffer: &mut Vec<u8>, len: usize, piece: &mut &[u8]) -> bool {
    let (taken, rest) = piece.split_at(piece.len().min(len - buffer.len()));
    buffer.extend_from_slice(taken);
    *piece = rest;
    buffer.len() == len
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{
        Epoch, GroupId, Seq, limits,
        peer::{Body, Flow, GroupBody, Note, Summary},
    };

    fn decode_all(bytes: &[u8], piece_bytes: usize) -> Result<Vec<Frame>, Malformed> {
        let mut decoder = Decoder::default();
        let mut frames = Vec::new();
        for piece in bytes.chunks(piece_bytes) {
            decoder.feed(piece, &mut |frame| frames.push(frame))?;
        }
        Ok(frames)
    }

    fn sample() -> (Vec<Frame>, Vec<u8>) {
        let chunk = GroupBody::Chunk { flow: Flow::Collective(Seq(300)), line: 0, index: 2 };
        let frames = vec![
            Frame {
                epoch: Epoch(1),
                body: Body::Group(GroupId::WORLD, chunk),
                payload: vec![7, 8, 9].into(),
            },
            Frame { epoch: Epoch(2), body: Body::Heartbeat, payload: Default::default() },
        ];
        let mut bytes = PREAMBLE.to_vec();
        for frame in &frames {
            frame.encode_head(&mut bytes);
            bytes.extend(frame.payload.to_vec());
        }
        (frames, bytes)
    }

    #[test]
    fn frames_survive_being_cut_anywhere() {
        let (frames, bytes) = sample();
        for piece_bytes in 1..=bytes.len() {
            assert_eq!(decode_all(&bytes, piece_bytes).as_ref(), Ok(&frames));
        }
    }

    #[test]
    fn a_payload_shares_large_pieces_and_copies_small_ones() {
        let (mut frames, _) = sample();
        frames[0].payload = Vec::from_iter((0..100_000).map(|at| (at % 251) as u8)).into();
        let mut bytes = PREAMBLE.to_vec();
        frames[0].encode_head(&mut bytes);
        bytes.extend(frames[0].payload.to_vec());
        frames[1].encode_head(&mut bytes);
        let (bytes, mut decoder, mut decoded) = (Bytes::from(bytes), Decoder::default(), vec![]);
        for piece in [0..30_000, 30_000..31_000, 31_000..32_000, 32_000..bytes.len()] {
            decoder.feed_shared(&bytes.slice(piece), &mut |frame| decoded.push(frame)).unwrap();
        }
        assert!(decoded == frames);
        let is_shared = |(_, piece): (_, &[u8])| bytes.as_ptr_range().contains(&piece.as_ptr());
        assert!(decoded[0].payload.pieces().map(is_shared).eq([true, false, true]));
    }

    #[test]
    fn another_version_and_an_oversized_frame_are_named() {
        let error = decode_all(b"PACELN\x09\x00", 8).unwrap_err();
        assert!(error.0.ends_with("the sender version 9; upgrade this sidecar"), "{error}");
        let error = decode_all(&[&PREAMBLE[..], &[0xff; 8]].concat(), 8).unwrap_err();
        assert!(error.0.contains("4294967295"), "{error}");
    }

    #[test]
    fn a_check_with_more_notes_than_a_job_has_ranks_is_refused() {
        let decodes = |count: u32| {
            let note = (0..1, Note::Color { color: None, key: None });
            let summary =
                Summary { notes: vec![note; count as usize], ..Summary::default() }.into();
            let body = Body::Group(GroupId::WORLD, GroupBody::Check { seq: Seq(0), summary });
            let mut bytes = PREAMBLE.to_vec();
            Frame { epoch: Epoch(1), body, payload: Default::default() }.encode_head(&mut bytes);
            decode_all(&bytes, 4096).is_ok()
        };
        assert_eq!([limits::RANKS, limits::RANKS + 1].map(decodes), [true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 2000, ..Default::default() })]

        #[test]
        fn a_header_of_noise_is_refused_or_read_as_one_frame(noise in vec(0u8..6, 0..40)) {
            let prefix = [noise.len() as u8, 0, 0, 0, 0, 0, 0, 0];
            let frames = decode_all(&[&PREAMBLE[..], &prefix, &noise].concat(), 7);
            prop_assert!(frames.is_err() || frames.is_ok_and(|frames| frames.len() == 1));
        }
    }
}
