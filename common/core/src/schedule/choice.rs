//! The schedule of each collective, as the [cost model](super::cost) chooses it.

use std::{ops::Range, sync::Arc};

use super::{
    chain::chain_broadcast,
    cost::{Algorithm, CROWD_PODS, Costs, KEPT_BYTES},
    cutting::{CHUNK_BYTES, PIPELINE_CHUNK_BYTES, len},
    doubling::doubling,
    exchange::{exchange, exchange_chunk_bytes},
    halving::{doubling_allgather, halving_allreduce, halving_reduce_scatter},
    ordered::ordered,
    placement::Placement,
    relay::relay,
    ring::{ring, ring_allgather, ring_reduce_scatter},
    routes::{Pattern, Routes},
    step::{Step, Steps},
    tree::{tree_allreduce, tree_broadcast, tree_reduce},
};
use crate::{PodIndex, Rank, Reduction};

/// Logarithmic schedules send the largest chunks, because they are chosen where messages are costly.
const ROUND_CHUNK_BYTES: u64 = CHUNK_BYTES as u64;

fn costs(placement: &Placement) -> Costs {
    Costs::new(placement.pods().len())
}

fn is_crowded(placement: &Placement) -> bool {
    placement.is_on_one_node() && placement.pods().len() >= CROWD_PODS
}

/// A pod's part in every signature check, which is that in an allreduce of one element.
pub fn check_pattern(placement: &Placement, pod: PodIndex) -> Vec<Step> {
    if is_crowded(placement) {
        tree_allreduce(placement, pod, 1, 1).collect()
    } else {
        doubling(placement, pod, 1)
    }
}

/// The most elements in the blocks of one pod.
fn largest_share(placement: &Placement, blocks: &[Range<u64>]) -> u64 {
    let len_of = |rank: &Rank| len(&blocks[rank.index()]);
    let share = |position| placement.ranks_at(position).iter().map(len_of).sum();
    (0..placement.pods().len() as u64).map(share).max().unwrap_or(0)
}

/// `blocks` gives each rank's part of the result. With `None`, every rank gets all of it.
pub fn reduce(
    placement: &Arc<Placement>,
    pod: PodIndex,
    elements: u64,
    blocks: Option<&[Range<u64>]>,
    reduction: &Reduction,
) -> Steps {
    let partial_bytes = reduction.partial_bytes() as u64;
    let (chunk, round_chunk) =
        (PIPELINE_CHUNK_BYTES / partial_bytes, ROUND_CHUNK_BYTES / partial_bytes);
    if reduction.is_ordered() {
        return ordered(placement, pod, elements, blocks, chunk);
    }
    let (costs, bytes) = (costs(placement), elements * partial_bytes);
    let Some(blocks) = blocks else {
        return match costs.allreduce(bytes) {
            Algorithm::Doubling | Algorithm::Logarithmic if is_crowded(placement) => {
                tree_allreduce(placement, pod, elements, round_chunk)
            }
            Algorithm::Doubling => Box::new(doubling(placement, pod, elements).into_iter()),
            Algorithm::Logarithmic => {
                halving_allreduce(placement, pod, elements, KEPT_BYTES / partial_bytes, round_chunk)
            }
            Algorithm::Linear => ring(placement, pod, elements, chunk),
        };
    };
    let root = placement.ranks().find(|rank| blocks[rank.index()] == (0..elements));
    let share_bytes = largest_share(placement, blocks) * partial_bytes;
    match root {
        Some(root) if costs.rooted(bytes) == Algorithm::Logarithmic => {
            tree_reduce(placement, pod, root, elements, round_chunk)
        }
        None if costs.blocks(share_bytes) == Algorithm::Logarithmic => {
            halving_reduce_scatter(placement, pod, blocks, round_chunk)
        }
        _ => ring_reduce_scatter(placement, pod, blocks, chunk),
    }
}

pub fn broadcast(placement: &Placement, pod: PodIndex, root: Rank, bytes: u64) -> Steps {
    match costs(placement).rooted(bytes) {
        Algorithm::Logarithmic => tree_broadcast(placement, pod, root, bytes, ROUND_CHUNK_BYTES),
        _ => chain_broadcast(placement, pod, root, bytes, PIPELINE_CHUNK_BYTES),
    }
}

/// `blocks` gives the bytes of the result that are each rank's input.
pub fn allgather(placement: &Placement, pod: PodIndex, blocks: &[Range<u64>]) -> Steps {
    match costs(placement).blocks(largest_share(placement, blocks)) {
        Algorithm::Logarithmic => doubling_allgather(placement, pod, blocks, ROUND_CHUNK_BYTES),
        _ => ring_allgather(placement, pod, blocks, PIPELINE_CHUNK_BYTES),
    }
}

/// Any movement in which each byte goes to one rank.
pub fn rearrange(placement: &Arc<Placement>, pod: PodIndex, routes: &Routes) -> Steps {
    let positions = 0..placement.pods().len() as u64;
    let ranks = positions.map(|at| placement.ranks_at(at).len() as u64).max().unwrap_or(0);
    let algorithm = match routes.pattern() {
        Pattern::Neighbours => Algorithm::Linear,
        Pattern::Star { piece_bytes } => costs(placement).star(piece_bytes.saturating_mul(ranks)),
        Pattern::AllToAll { piece_bytes } => {
            costs(placement).alltoall(piece_bytes.saturating_mul(ranks * ranks))
        }
    };
    match algorithm {
        Algorithm::Logarithmic => relay(placement, pod, routes, ROUND_CHUNK_BYTES),
        _ => exchange(placement, pod, routes, exchange_chunk_bytes(placement)),
    }
}
