//! Schedules: what one pod does in a call, as a lazy sequence of [`Step`]s.
//!
//! A schedule is a pure function of facts that all members share. Between two pods, the n-th tile
//! that one sends is the n-th that the other receives, so tiles need no names. Every schedule
//! finishes when each pod runs its steps in order and a link holds [`LINK_TILES`] unread tiles.
//! `docs/algorithms.md` gives the costs.

mod chain;
mod doubling;
mod placement;
mod ring;

use std::{ops::Range, sync::Arc};

pub use chain::{broadcast, local, message};
pub use doubling::doubling;
pub use placement::Placement;
pub use ring::{allgather, ring};

use crate::{PodIndex, Rank, Reduction};

/// The most that one step moves.
pub const TILE_BYTES: usize = 256 << 10;
/// Tiles that one pod may send to another in one call before that one has read the first.
pub const LINK_TILES: u64 = 16;
/// Independent tiles that a ring keeps moving, so that links stay busy while pods compute.
const CHAINS: u64 = LINK_TILES / 2;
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
    /// One rank, or all of them: reading from all is the reduction inside the pod.
    pub rank: Option<Rank>,
    pub offset_elements: u64,
}

impl Part {
    fn all(offset_elements: u64) -> Self {
        Self { rank: None, offset_elements }
    }

    fn of(rank: Rank, offset_elements: u64) -> Self {
        Self { rank: Some(rank), offset_elements }
    }

    pub fn includes(&self, rank: Rank) -> bool {
        self.rank.is_none_or(|only| only == rank)
    }
}

/// Picks the allreduce algorithm.
pub fn allreduce(
    placement: &Arc<Placement>,
    pod: PodIndex,
    elements: u64,
    reduction: &Reduction,
) -> Steps {
    let partial_bytes = reduction.partial_bytes() as u64;
    if elements * partial_bytes <= DOUBLING_BYTES {
        Box::new(doubling(placement, pod, elements).into_iter())
    } else {
        ring(placement, pod, elements, TILE_BYTES as u64 / partial_bytes)
    }
}

/// Part `index` of `len` elements in `parts` parts, cut as `numpy.array_split` cuts.
pub fn block(len: u64, parts: u64, index: u64) -> Range<u64> {
    let start = |index: u64| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

/// The offset and length of each tile of `len` elements.
fn tiles(len: u64, tile: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len.div_ceil(tile)).map(move |index| (index * tile, tile.min(len - index * tile)))
}
