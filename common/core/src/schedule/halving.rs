//! Recursive halving and doubling on the [cube](super::cube), for two or more pods.
//!
//! In each round of halving, a pod gives its partner half of what it has and merges the other half
//! with the partner's. Each round of doubling swaps all that the two have. Between corners, they move
//! as few bytes as the ring does. Every input is read once at the start and every output is written
//! once at the end, so no round waits for a rank.

use std::ops::Range;

use super::{
    cube::Cube,
    cutting::{block, chunks, len},
    placement::Placement,
    script::{Held, Incoming, Script},
    step::{Part, Steps},
};
use crate::{PodIndex, Rank};

/// Reduces `partial`, in which the share of each corner begins at `start(corner)`. Returns this
/// corner's share of the result. The nearest partner comes first, since it gets the most.
fn halve(script: &mut Script, cube: &Cube, mut partial: Held, start: impl Fn(u64) -> u64) -> Held {
    let mut first = 0;
    for bit in 0..cube.dimensions {
        let middle = first + (cube.corners() >> (bit + 1));
        let lower = partial.take(start(middle) - start(first));
        let is_upper = cube.corner >> bit & 1 == 1;
        let (own, theirs) = if is_upper { (partial, lower) } else { (lower, partial) };
        first = if is_upper { middle } else { first };
        let finish = bit + 1 == cube.dimensions;
        partial = script.swap(cube.partner(bit), theirs, Incoming::Merge { own, finish });
    }
    partial
}

/// Retraces the rounds of [`halve`], and returns all corners' shares in order.
fn double(script: &mut Script, cube: &Cube, mut result: Held, start: impl Fn(u64) -> u64) -> Held {
    for (round, bit) in (0..cube.dimensions).rev().enumerate() {
        let theirs = (mirrored(cube, cube.corner) >> round ^ 1) << round;
        let incoming = Incoming::Keep(start(theirs + (1 << round)) - start(theirs));
        let received = script.swap(cube.partner(bit), result.clone(), incoming);
        let is_upper = cube.corner >> bit & 1 == 1;
        result = Held::from_iter(if is_upper { [received, result] } else { [result, received] });
    }
    result
}

/// Halving from the lowest bit up leaves each corner the share with the mirror image of its number.
fn mirrored(cube: &Cube, number: u64) -> u64 {
    number.reverse_bits() >> (u64::BITS - cube.dimensions)
}

/// Allreduce, in which a pod keeps one `segment` of the array at a time.
pub fn halving_allreduce(
    placement: &Placement,
    pod: PodIndex,
    elements: u64,
    segment: u64,
    chunk: u64,
) -> Steps {
    let (cube, mut script) = (Cube::new(placement, pod), Script::new(placement, chunk));
    for (offset, elements) in chunks(elements, segment) {
        let part = Part::all(offset);
        let result = if let Some(proxy) = cube.proxy {
            script.hand_over(part, elements, proxy);
            script.receive(proxy, elements)
        } else {
            let start = |share| block(elements, cube.corners(), share).start;
            let partial = script.read(part, elements, cube.extra);
            let share = halve(&mut script, &cube, partial, start);
            let result = double(&mut script, &cube, share, start);
            if let Some(extra) = cube.extra {
                script.send(extra, result.clone());
            }
            result
        };
        script.write(part, result);
    }
    script.into_steps()
}

/// Reduction into one block for each rank. The blocks lie end to end.
pub fn halving_reduce_scatter(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Steps {
    let (cube, mut script) = (Cube::new(placement, pod), Script::new(placement, chunk));
    let elements = blocks.iter().map(len).sum();
    let locals = placement.ranks_in(pod);
    let own_elements = locals.iter().map(|rank| len(&blocks[rank.index()])).sum();
    let mut result;
    if let Some(proxy) = cube.proxy {
        script.hand_over(Part::all(0), elements, proxy);
        result = script.receive(proxy, own_elements);
    } else {
        let mut input = script.read(Part::all(0), elements, cube.extra);
        let mut by_rank: Vec<Held> = blocks.iter().map(|block| input.take(len(block))).collect();
        let (mut partial, mut starts) = (Held::default(), Vec::new());
        for share in 0..cube.corners() {
            starts.push(partial.len());
            for rank in cube.ranks_at(mirrored(&cube, share)) {
                partial.append(std::mem::take(&mut by_rank[rank.index()]));
            }
        }
        let mut share = halve(&mut script, &cube, partial, |share| starts[share as usize]);
        result = share.take(own_elements);
        if let Some(extra) = cube.extra {
            script.send(extra, share);
        }
    }
    for &rank in locals {
        script.write(Part::of(rank, 0), result.take(len(&blocks[rank.index()])));
    }
    script.into_steps()
}

/// Allgather, in which each rank's input is its block of the result. The blocks lie end to end.
pub fn doubling_allgather(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Steps {
    let (cube, mut script) = (Cube::new(placement, pod), Script::new(placement, chunk));
    let len_of = |rank: Rank| len(&blocks[rank.index()]);
    let read = |&rank: &Rank| script.read(Part::of(rank, 0), len_of(rank), None);
    let mut held: Held = placement.ranks_in(pod).iter().map(read).collect();
    let result = if let Some(proxy) = cube.proxy {
        script.send(proxy, held);
        script.receive(proxy, blocks.iter().map(len).sum())
    } else {
        if let Some(extra) = cube.extra {
            let elements = placement.ranks_in(extra).iter().copied().map(len_of).sum();
            held.append(script.receive(extra, elements));
        }
        for bit in 0..cube.dimensions {
            let elements = cube.ranks_met(cube.corner ^ (1 << bit), bit).map(len_of).sum();
            held.append(script.swap(cube.partner(bit), held.clone(), Incoming::Keep(elements)));
        }
        let mut by_rank = vec![Held::default(); blocks.len()];
        for rank in cube.ranks_met(cube.corner, cube.dimensions) {
            by_rank[rank.index()] = held.take(len_of(rank));
        }
        let result = Held::from_iter(by_rank);
        if let Some(extra) = cube.extra {
            script.send(extra, result.clone());
        }
        result
    };
    script.write(Part::all(0), result);
    script.into_steps()
}
