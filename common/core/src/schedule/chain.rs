//! Schedules in which chunks move one way, along a line of pods.

use std::ops::Range;

use super::{
    cutting::chunks,
    placement::Placement,
    step::{Part, Step, Steps},
};
use crate::{PodIndex, Rank};

/// The root's pod starts, and each pod passes chunks on around the ring as they arrive.
pub fn chain_broadcast(
    placement: &Placement,
    pod: PodIndex,
    root: Rank,
    elements: u64,
    chunk: u64,
) -> Steps {
    let first = placement.pod_of(root);
    let (previous, next) = placement.neighbours(pod);
    Box::new(chunks(elements, chunk).map(move |(offset, elements)| Step {
        elements,
        read: (pod == first).then_some(Part::of(root, offset)),
        receive: (pod != first).then_some(previous),
        send: (next != first).then_some(next),
        write: Some(Part::all(offset)),
        ..Step::default()
    }))
}

/// One array from one rank to another, in the same pod or not.
pub fn message(
    placement: &Placement,
    pod: PodIndex,
    (src, dst): (Rank, Rank),
    elements: u64,
    chunk: u64,
) -> Steps {
    let from = placement.pod_of(src);
    let to = placement.pod_of(dst);
    Box::new(chunks(elements, chunk).map(move |(offset, elements)| Step {
        elements,
        read: (pod == from).then_some(Part::of(src, offset)),
        receive: (pod != from).then_some(from),
        send: (pod != to).then_some(to),
        write: (pod == to).then_some(Part::of(dst, offset)),
        ..Step::default()
    }))
}

/// A block of each rank's input to its own output.
pub fn local(
    placement: &Placement,
    pod: PodIndex,
    block_of: impl Fn(Rank) -> Range<u64>,
    chunk: u64,
) -> Steps {
    let blocks: Vec<_> =
        placement.ranks_in(pod).iter().map(|&rank| (rank, block_of(rank))).collect();
    Box::new(blocks.into_iter().flat_map(move |(rank, block)| {
        chunks(block.end - block.start, chunk).map(move |(offset, elements)| Step {
            elements,
            read: Some(Part::of(rank, block.start + offset)),
            write: Some(Part::of(rank, offset)),
            ..Step::default()
        })
    }))
}
