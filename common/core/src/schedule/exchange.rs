//! Calls in which each piece goes straight from the rank that has it to the one that needs it:
//! gather, scatter, all-to-all, redistribute and reshape. No byte crosses the network twice.

use std::{ops::Range, sync::Arc};

use super::{
    cutting::{LINK_CHUNKS, PIPELINE_CHUNK_BYTES, chunks, lap},
    placement::Placement,
    step::{Part, Step, Steps},
};
use crate::{PodIndex, Rank, Stripes};

/// What all other pods together may send ahead to one, in a call where each sends to each.
const FAN_IN_BYTES: u64 = 64 << 20;
/// Chunks for each other pod in one lap. Two laps are in flight.
const LAP_CHUNKS: usize = LINK_CHUNKS as usize / 4;

/// Which bytes of which input belong in which output.
#[derive(Debug, Clone)]
pub enum Routes {
    /// The ranks hold ranges of one axis of an array, and want ranges of another, or of the same.
    Slabs { shape: Vec<u64>, element_bytes: u64, from: Shards, to: Shards },
    /// Each rank's input is cut into one run of rows for each rank: `cuts[src]` holds where each
    /// run starts, and then the end. A rank that gave no counts has `None`, and equal runs.
    Rows { row_bytes: u64, rows: Vec<u64>, cuts: Vec<Option<Vec<u64>>> },
}

#[derive(Debug, Clone)]
pub struct Shards {
    pub axis: usize,
    /// One for each rank.
    pub ranges: Vec<Range<u64>>,
}

/// What one rank has for another.
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    pub src: Rank,
    pub from: Stripes,
    pub to: Stripes,
    pub bytes: u64,
}

fn len(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

impl Routes {
    /// The rows that `src` has for `dst`, if the routes are by rows.
    pub fn rows(&self, src: Rank, dst: Rank) -> Range<u64> {
        let Self::Rows { rows, cuts, .. } = self else { return 0..0 };
        match &cuts[src.index()] {
            Some(cuts) => cuts[dst.index()]..cuts[dst.index() + 1],
            None => super::block(rows[src.index()], rows.len() as u64, dst.0.into()),
        }
    }

    /// `to` is right only if all ranks' pieces for `dst` are asked for in order, with one `filled`.
    fn piece(&self, src: Rank, dst: Rank, filled: &mut u64) -> Piece {
        match self {
            Self::Rows { row_bytes, .. } => {
                let rows = self.rows(src, dst);
                let from = Stripes::from(rows.start * row_bytes);
                let bytes = len(&rows) * row_bytes;
                Piece {
                    src,
                    from,
                    to: Stripes::from(std::mem::replace(filled, *filled + bytes)),
                    bytes,
                }
            }
            Self::Slabs { shape, element_bytes, from, to } => {
                let have = &from.ranges[src.index()];
                let want = &to.ranges[dst.index()];
                // The bytes in `axes` of an array that has only `cut` of `axis`.
                let size = |axes: Range<usize>, axis: usize, cut: &Range<u64>| -> u64 {
                    axes.map(|at| if at == axis { len(cut) } else { shape[at] }).product::<u64>()
                        * element_bytes
                };
                let all = 0..shape.len();
                let after = |axis: usize| axis + 1..shape.len();
                if from.axis == to.axis {
                    let both = have.start.max(want.start)..have.end.min(want.end);
                    let step = size(after(from.axis), from.axis, have);
                    let within = |own: &Range<u64>| {
                        Stripes::slab(
                            both.start - own.start..both.end.saturating_sub(own.start),
                            len(own),
                            step,
                        )
                    };
                    return Piece {
                        src,
                        from: within(have),
                        to: within(want),
                        bytes: size(all, from.axis, &both),
                    };
                }
                Piece {
                    src,
                    from: Stripes::slab(
                        want.clone(),
                        shape[to.axis],
                        size(after(to.axis), from.axis, have),
                    ),
                    to: Stripes::slab(
                        have.clone(),
                        shape[from.axis],
                        size(after(from.axis), to.axis, want),
                    ),
                    bytes: size(all, from.axis, have).checked_div(shape[to.axis]).unwrap_or(0)
                        * len(want),
                }
            }
        }
    }

    /// The pieces that make up the output of `dst`, in rank order.
    pub fn pieces_for(&self, dst: Rank, ranks: u32) -> impl Iterator<Item = Piece> {
        (0..ranks).scan(0, move |filled, src| Some(self.piece(Rank(src), dst, filled)))
    }
}

/// The chunk of an [`exchange`], which shrinks as more pods can send to one.
pub fn exchange_chunk_bytes(placement: &Placement) -> u64 {
    (FAN_IN_BYTES / LINK_CHUNKS / placement.pods().len() as u64)
        .clamp(1 << 10, PIPELINE_CHUNK_BYTES)
}

/// In each lap a pod sends a few chunks to every other pod, each starting with the pod after it,
/// and receives the chunks of the lap before.
pub fn exchange(placement: &Arc<Placement>, pod: PodIndex, routes: &Routes, chunk: u64) -> Steps {
    let position = placement.position(pod);
    let pods = placement.pods().len() as u64;
    let locals = placement.ranks_in(pod);
    let wanted: Vec<Vec<Piece>> =
        locals.iter().map(|dst| routes.pieces_for(*dst, placement.size()).collect()).collect();

    let between = |from: PodIndex, to: PodIndex| {
        let mut pieces = Vec::new();
        for (at, &dst) in placement.ranks_in(to).iter().enumerate() {
            let piece = |src: &Rank| {
                if to == pod { wanted[at][src.index()] } else { routes.piece(*src, dst, &mut 0) }
            };
            pieces.extend(
                placement
                    .ranks_in(from)
                    .iter()
                    .map(piece)
                    .filter(|piece| piece.bytes > 0)
                    .map(|piece| (dst, piece)),
            );
        }
        pieces.into_iter().flat_map(move |(dst, piece)| {
            chunks(piece.bytes, chunk).map(move |(offset, elements)| Step {
                elements,
                read: (from == pod).then_some(Part::of(piece.src, offset).within(piece.from)),
                receive: (from != pod).then_some(from),
                send: (to != pod).then_some(to),
                write: (to == pod).then_some(Part::of(dst, offset).within(piece.to)),
                ..Step::default()
            })
        })
    };
    let mut outgoing: Vec<_> =
        (1..=pods).map(|distance| between(pod, placement.at(position + distance))).collect();
    let mut incoming: Vec<_> =
        (1..pods).map(|distance| between(placement.at(position + pods - distance), pod)).collect();
    let first = lap(&mut outgoing, LAP_CHUNKS);
    let laps = std::iter::from_fn(move || {
        let steps = [lap(&mut outgoing, LAP_CHUNKS), lap(&mut incoming, LAP_CHUNKS)].concat();
        (!steps.is_empty()).then_some(steps)
    });
    Box::new(first.into_iter().chain(laps.flatten()))
}
