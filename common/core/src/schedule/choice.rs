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
    step::{LINES, Schedule, Step},
    tree::{tree_allreduce, tree_broadcast, tree_reduce},
    zones::{line_allgather, line_allreduce, line_reduce_scatter},
};
use crate::{PodIndex, Rank, Reduction};

/// Logarithmic schedules send the largest chunks, because they are chosen where messages are costly.
const ROUND_CHUNK_BYTES: u64 = CHUNK_BYTES as u64;

/// The hops along so many pods take about as long as one between two zones of a region.
const SHORT_LINE_PODS: usize = 16;
/// A line's chunks are no smaller than this, unless the array is.
const LEAST_LINE_CHUNK_BYTES: u64 = 32 << 10;

/// How often a pod may round one element of a compressed reduction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Freely,
    /// Only in the step that reads its inputs, so that it can keep the error beside them.
    Once,
}

/// Whether a line sends less between zones than the ring does, which leaves each zone once. With
/// many zones the two differ little.
fn takes_line(placement: &Placement) -> bool {
    let zones = placement.zones().len();
    (2..=LINES.into()).contains(&zones) && zones < placement.pods().len()
}

/// The cost model knows only hops and bytes, and would have several copies cross between zones.
fn unless_in_zones(placement: &Placement, cheapest: Algorithm) -> Algorithm {
    let is_short = takes_line(placement) && placement.pods().len() <= SHORT_LINE_PODS;
    if is_short { Algorithm::Linear } else { cheapest }
}

/// The first chunk passes all pods before a line is busy, so it is a small part of the array.
fn line_chunk_bytes(placement: &Placement, bytes: u64) -> u64 {
    let part = bytes / (8 * placement.pods().len() as u64);
    part.next_power_of_two().clamp(LEAST_LINE_CHUNK_BYTES, PIPELINE_CHUNK_BYTES)
}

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
    rounding: Rounding,
) -> Schedule {
    let partial_bytes = reduction.partial_bytes() as u64;
    let (chunk, round_chunk) =
        (PIPELINE_CHUNK_BYTES / partial_bytes, ROUND_CHUNK_BYTES / partial_bytes);
    if reduction.is_ordered() {
        return ordered(placement, pod, elements, blocks, chunk).into();
    }
    let (costs, bytes) = (costs(placement), elements * partial_bytes);
    let root = blocks
        .and_then(|blocks| placement.ranks().find(|rank| blocks[rank.index()] == (0..elements)));
    let algorithm = match (blocks, root) {
        // The others keep results, which they cut and round anew.
        _ if rounding == Rounding::Once || !reduction.is_divisible() => Algorithm::Linear,
        (None, _) => costs.allreduce(bytes),
        (_, Some(_)) => costs.rooted(bytes),
        (Some(blocks), None) => costs.blocks(largest_share(placement, blocks) * partial_bytes),
    };
    let algorithm = unless_in_zones(placement, algorithm);
    if algorithm == Algorithm::Linear && takes_line(placement) {
        let chunk = line_chunk_bytes(placement, bytes) / partial_bytes;
        return match blocks {
            None => line_allreduce(placement, pod, elements, chunk),
            Some(blocks) => line_reduce_scatter(placement, pod, blocks, chunk),
        };
    }
    Schedule::from(match (algorithm, blocks, root) {
        (Algorithm::Linear, None, _) => ring(placement, pod, elements, chunk),
        (Algorithm::Linear, Some(blocks), _) => ring_reduce_scatter(placement, pod, blocks, chunk),
        (_, None, _) if is_crowded(placement) && !takes_line(placement) => {
            tree_allreduce(placement, pod, elements, round_chunk)
        }
        // In doubling, every pod would send the whole array to another zone.
        (Algorithm::Doubling, ..) if !takes_line(placement) => {
            Box::new(doubling(placement, pod, elements).into_iter())
        }
        (_, None, _) => {
            halving_allreduce(placement, pod, elements, KEPT_BYTES / partial_bytes, round_chunk)
        }
        (_, _, Some(root)) => tree_reduce(placement, pod, root, elements, round_chunk),
        (_, Some(blocks), None) => halving_reduce_scatter(placement, pod, blocks, round_chunk),
    })
}

pub fn broadcast(placement: &Placement, pod: PodIndex, root: Rank, bytes: u64) -> Schedule {
    match unless_in_zones(placement, costs(placement).rooted(bytes)) {
        Algorithm::Logarithmic => {
            tree_broadcast(placement, pod, root, bytes, ROUND_CHUNK_BYTES).into()
        }
        _ if takes_line(placement) => {
            let blocks = placement.ranks().map(|rank| 0..if rank == root { bytes } else { 0 });
            line_allgather(placement, pod, &Vec::from_iter(blocks), PIPELINE_CHUNK_BYTES)
        }
        _ => chain_broadcast(placement, pod, root, bytes, PIPELINE_CHUNK_BYTES).into(),
    }
}

/// `blocks` gives the bytes of the result that are each rank's input.
pub fn allgather(placement: &Placement, pod: PodIndex, blocks: &[Range<u64>]) -> Schedule {
    match unless_in_zones(placement, costs(placement).blocks(largest_share(placement, blocks))) {
        Algorithm::Logarithmic => {
            doubling_allgather(placement, pod, blocks, ROUND_CHUNK_BYTES).into()
        }
        _ if takes_line(placement) => line_allgather(placement, pod, blocks, PIPELINE_CHUNK_BYTES),
        _ => ring_allgather(placement, pod, blocks, PIPELINE_CHUNK_BYTES).into(),
    }
}

/// Any movement in which each byte goes to one rank.
pub fn rearrange(placement: &Arc<Placement>, pod: PodIndex, routes: &Routes) -> Schedule {
    let positions = 0..placement.pods().len() as u64;
    let ranks = positions.map(|at| placement.ranks_at(at).len() as u64).max().unwrap_or(0);
    let algorithm = match routes.pattern() {
        Pattern::Neighbours => Algorithm::Linear,
        Pattern::Star { piece_bytes } => costs(placement).star(piece_bytes.saturating_mul(ranks)),
        Pattern::AllToAll { piece_bytes } => {
            costs(placement).alltoall(piece_bytes.saturating_mul(ranks * ranks))
        }
    };
    Schedule::from(match unless_in_zones(placement, algorithm) {
        Algorithm::Logarithmic => relay(placement, pod, routes, ROUND_CHUNK_BYTES),
        _ => exchange(placement, pod, routes, exchange_chunk_bytes(placement)),
    })
}
