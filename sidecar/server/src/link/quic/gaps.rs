//! Puts a stream's pieces in order.
//!
//! quinn can do that too, but closes a connection whose stream has over 1,024 gaps. A window for a
//! long path has more after one burst of loss.

use std::collections::BTreeMap;

use bytes::Bytes;
use paceline_protocol::Malformed;

/// Credit keeps peers that follow the protocol far below this.
const HELD_BYTES: usize = 512 << 20;
/// Counted for each run, besides its bytes.
const RUN_OVERHEAD_BYTES: usize = 128;
/// A longer run would keep its memory until the last of many chunks had been used.
const RUN_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Gaps {
    next_offset: u64,
    /// Copies, since a piece would keep its whole batch of datagrams alive.
    runs: BTreeMap<u64, Vec<u8>>,
    held_bytes: usize,
}

impl Gaps {
    /// Takes a piece that overlaps no other, and hands on all that is now in order.
    pub fn add(
        &mut self,
        offset: u64,
        piece: Bytes,
        mut take: impl FnMut(&Bytes) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        if offset != self.next_offset {
            return self.hold(offset, &piece);
        }
        let mut next = Some(piece);
        while let Some(piece) = next {
            take(&piece)?;
            self.next_offset += piece.len() as u64;
            next = self.runs.remove(&self.next_offset).map(Bytes::from);
            self.held_bytes -= next.as_ref().map_or(0, |run| run.len() + RUN_OVERHEAD_BYTES);
        }
        Ok(())
    }

    fn hold(&mut self, offset: u64, piece: &[u8]) -> Result<(), Malformed> {
        match self.runs.range_mut(..offset).next_back() {
            Some((start, run)) if start + run.len() as u64 == offset && run.len() < RUN_BYTES => {
                run.extend_from_slice(piece)
            }
            _ => {
                self.runs.insert(offset, piece.to_vec());
                self.held_bytes += RUN_OVERHEAD_BYTES;
            }
        }
        self.held_bytes += piece.len();
        if self.held_bytes > HELD_BYTES {
            return Err(Malformed("too much data beyond a gap in its stream".into()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

    use super::*;

    #[test]
    fn pieces_in_any_order_give_the_stream_and_a_gap_that_stays_is_refused() {
        let stream = Bytes::from_iter((0..700_000u32).map(|at| (at % 251) as u8));
        let mut starts: Vec<_> = (0..stream.len()).step_by(100).collect();
        starts.shuffle(&mut StdRng::seed_from_u64(0));
        let (mut gaps, mut read) = (Gaps::default(), Vec::new());
        for start in starts {
            let take = |piece: &Bytes| {
                read.extend_from_slice(piece);
                Ok(())
            };
            gaps.add(start as u64, stream.slice(start..start + 100), take).unwrap();
        }
        assert_eq!((Bytes::from(read), gaps.held_bytes), (stream.clone(), 0));

        gaps.held_bytes = HELD_BYTES - 1000;
        let mut add = |at: u64| gaps.add(at << 20, stream.slice(..600), |_| unreachable!());
        assert!(add(1).is_ok() && add(2).is_err());
    }
}
