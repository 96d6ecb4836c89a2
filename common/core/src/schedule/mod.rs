//! Schedules: what one pod does in a call, as a lazy sequence of [`Step`]s.
//!
//! A schedule is a pure function of facts that all members share. Between two pods, the n-th tile
//! that one sends is the n-th that the other receives, so tiles need no names. Every schedule
//! finishes when each pod runs its steps in order and a link holds `LINK_TILES - CREDIT_TILES + 1`
//! unread tiles.
//! `docs/algorithms.md` gives the costs.

mod chain;
mod doubling;
mod exchange;
mod ordered;
mod placement;
mod ring;

use std::{ops::Range, sync::Arc};

pub use chain::{broadcast, local, message};
pub use doubling::doubling;
pub use exchange::{Piece, Routes, Shards, exchange};
pub use ordered::ordered;
pub use placement::Placement;
pub use ring::{allgather, reduce_scatter, ring};

use crate::{PodIndex, Rank, Reduction, Stripes};

/// The most that one step moves.
pub const TILE_BYTES: usize = 256 << 10;
/// The tile of a long call. With its headers it fills four of the kernel's batches, and no fifth.
pub const PIPELINE_TILE_BYTES: u64 = 240 << 10;
/// Tiles that one pod may send to another in one call before that one has read the first.
pub const LINK_TILES: u64 = 16;
/// Tiles read before their sender is told.
pub const CREDIT_TILES: u64 = LINK_TILES / 4;
/// What all other pods together may send ahead to one, in a call where each sends to each.
const FAN_IN_BYTES: u64 = 64 << 20;
/// Independent tiles that a ring keeps moving, so that links stay busy while pods compute.
/// More would cover a longer round trip, but push the tiles out of the cache.
const CHAINS: u64 = LINK_TILES / 4;
/// Up to this size, fewer steps matter more than fewer bytes.
const DOUBLING_BYTES: u64 = 64 << 10;

pub type Steps = Box<dyn Iterator<Item = Step> + Send>;

/// One tile's way through one pod: its sources are combined, and the result goes to its sinks.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    pub elements: u64,
    /// Source: the next tile from this pod.
    pub receive: Option<PodIndex>,
    /// Source: the result of the step before.
    pub carry: bool,
    /// Source: inputs of ranks in this pod.
    pub read: Option<Part>,
    /// The sources hold every rank's input, so the reduction ends here.
    pub finish: bool,
    /// Sink: another pod.
    pub send: Option<PodIndex>,
    /// Sink: outputs of ranks in this pod.
    pub write: Option<Part>,
}

impl Step {
    /// Whether the step computes. If not, it passes a finished tile on.
    pub fn combines(&self) -> bool {
        self.carry || self.read.is_some() || self.finish
    }
}

/// A place in the arrays of this pod's ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    /// The first and the last rank. Reading from several is the reduction inside the pod.
    ranks: (Rank, Rank),
    /// In bytes. The offset counts from the start of these.
    pub stripes: Stripes,
    pub offset_elements: u64,
}

impl Part {
    fn of_run(first: Rank, last: Rank) -> Self {
        Self { ranks: (first, last), stripes: Stripes::from(0), offset_elements: 0 }
    }

    fn all(offset_elements: u64) -> Self {
        Self { offset_elements, ..Self::of_run(Rank(0), Rank(u32::MAX)) }
    }

    fn of(rank: Rank, offset_elements: u64) -> Self {
        Self { offset_elements, ..Self::of_run(rank, rank) }
    }

    fn within(self, stripes: Stripes) -> Self {
        Self { stripes, ..self }
    }

    pub fn includes(&self, rank: Rank) -> bool {
        (self.ranks.0..=self.ranks.1).contains(&rank)
    }
}

/// Picks the algorithm of a reduction. `blocks` gives each rank's part of the result; with `None`,
/// every rank gets all of it.
pub fn reduce(
    placement: &Arc<Placement>,
    pod: PodIndex,
    elements: u64,
    blocks: Option<&[Range<u64>]>,
    reduction: &Reduction,
) -> Steps {
    let partial_bytes = reduction.partial_bytes() as u64;
    let tile = PIPELINE_TILE_BYTES / partial_bytes;
    // Between two pods, doubling moves no more bytes than the ring.
    let doubling_bytes =
        if placement.pods().len() == 2 { TILE_BYTES as u64 } else { DOUBLING_BYTES };
    match blocks {
        _ if reduction.is_ordered() => ordered(placement, pod, elements, blocks, tile),
        Some(blocks) => reduce_scatter(placement, pod, blocks, tile),
        None if elements * partial_bytes <= doubling_bytes => {
            Box::new(doubling(placement, pod, elements).into_iter())
        }
        None => ring(placement, pod, elements, tile),
    }
}

/// The tile of an [`exchange`], which shrinks as more pods can send to one.
pub fn exchange_tile_bytes(placement: &Placement) -> u64 {
    (FAN_IN_BYTES / LINK_TILES / placement.pods().len() as u64).clamp(1 << 10, PIPELINE_TILE_BYTES)
}

/// The next few items of each source in turn.
fn lap<I: Iterator>(sources: &mut [I], each: usize) -> Vec<I::Item> {
    sources.iter_mut().flat_map(|source| source.take(each)).collect()
}

/// Part `index` of `len` elements in `parts` parts, cut as `numpy.array_split` cuts.
pub fn block(len: u64, parts: u64, index: u64) -> Range<u64> {
    let start = |index: u64| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Ranges of these lengths, one after another.
pub fn end_to_end(lengths: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
    let next = |end: &mut u64, len| {
        let start = std::mem::replace(end, end.saturating_add(len));
        Some(start..*end)
    };
    lengths.into_iter().scan(0, next).collect()
}

/// The offset and length of each tile of `len` elements.
fn tiles(len: u64, tile: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len.div_ceil(tile)).map(move |index| (index * tile, tile.min(len - index * tile)))
}
