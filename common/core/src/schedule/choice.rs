//! Choosing the algorithm of a reduction.

use std::{ops::Range, sync::Arc};

use super::{
    cutting::{CHUNK_BYTES, PIPELINE_CHUNK_BYTES},
    doubling::doubling,
    ordered::ordered,
    placement::Placement,
    ring::{reduce_scatter, ring},
    step::Steps,
};
use crate::{PodIndex, Reduction};

/// Up to this size, fewer steps matter more than fewer bytes.
const DOUBLING_BYTES: u64 = 64 << 10;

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
    let chunk = PIPELINE_CHUNK_BYTES / partial_bytes;
    // Between two pods, doubling moves no more bytes than the ring.
    let doubling_bytes =
        if placement.pods().len() == 2 { CHUNK_BYTES as u64 } else { DOUBLING_BYTES };
    match blocks {
        _ if reduction.is_ordered() => ordered(placement, pod, elements, blocks, chunk),
        Some(blocks) => reduce_scatter(placement, pod, blocks, chunk),
        None if elements * partial_bytes <= doubling_bytes => {
            Box::new(doubling(placement, pod, elements).into_iter())
        }
        None => ring(placement, pod, elements, chunk),
    }
}
