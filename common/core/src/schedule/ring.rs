//! The ring algorithms, which move the fewest bytes.

use std::ops::Range;

use super::{
    cutting::{block, chunks, lap},
    placement::Placement,
    step::{Part, Step, Steps},
    window::Window,
};
use crate::{PodIndex, Rank};

/// Allreduce in chunks of at most `chunk` elements.
///
/// The array is cut into laps of one chunk a pod. Each chunk starts at its own pod and makes
/// 2(P−1) hops: the first P−1 collect every pod's inputs, and the rest hand out the result. So at
/// hop h a pod works on the chunk that started h pods before it. Several chains of laps are
/// interleaved, and a chain starts its next lap as soon as it ends one, so the links never drain.
pub fn ring(placement: &Placement, pod: PodIndex, elements: u64, chunk: u64) -> Steps {
    let position = placement.position(pod);
    let pods = placement.pods().len() as u64;
    if pods == 1 {
        return Box::new(chunks(elements, chunk).map(|(offset, elements)| {
            let part = Some(Part::all(offset));
            Step { elements, read: part, finish: true, write: part, ..Step::default() }
        }));
    }
    let (previous, next) = placement.neighbours(pod);
    let least_laps = elements.div_ceil(chunk * pods).max(1);
    // The cuts decide the order of additions, so they must not depend on the measured window.
    let least_chains = least_laps.min(Window::LEAST.chains(placement.lanes()));
    let all_laps = least_laps.next_multiple_of(least_chains);
    let laps = all_laps.div_ceil(placement.chains());
    let chains = all_laps.div_ceil(laps);
    let hops = 2 * (pods - 1);

    let step = move |lap: u64, chain: u64, hop: u64| {
        let origin = (position + 2 * pods - hop) % pods;
        let (parts, index) = (all_laps * pods, (lap * chains + chain) * pods + origin);
        let range = if index < parts { block(elements, parts, index) } else { 0..0 };
        let part = Part::all(range.start);
        Step {
            elements: range.end - range.start,
            receive: (hop > 0).then_some(previous),
            read: (hop < pods).then_some(part),
            finish: hop == pods - 1,
            send: (hop < hops).then_some(next),
            write: (hop >= pods - 1).then_some(part),
            ..Step::default()
        }
    };
    let steps = (0..=laps * hops).flat_map(move |beat| {
        let lap = beat / hops;
        let hop = beat % hops;
        (0..chains).flat_map(move |chain| {
            let ending = (hop == 0 && lap > 0).then(|| step(lap - 1, chain, hops));
            ending.into_iter().chain((lap < laps).then(|| step(lap, chain, hop)))
        })
    });
    Box::new(steps.filter(|step| step.elements > 0))
}

/// Allgather, in which each rank's input is its block of the result. Each chunk starts at its own
/// pod.
pub fn ring_allgather(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Steps {
    around(placement, pod, blocks, chunk, 0, |step, rank, start, offset| Step {
        read: step.receive.is_none().then_some(Part::of(rank, offset)),
        write: Some(Part::all(start + offset)),
        ..step
    })
}

/// Reduction into one block for each rank. Each chunk starts just after its own pod, and so ends
/// there. With one block that is not empty, this is a reduction to a root.
pub fn ring_reduce_scatter(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Steps {
    around(placement, pod, blocks, chunk, 1, |step, rank, start, offset| Step {
        read: Some(Part::all(start + offset)),
        finish: step.send.is_none(),
        write: step.send.is_none().then_some(Part::of(rank, offset)),
        ..step
    })
}

/// Takes each chunk of each block P−1 hops around the ring, starting `lead` pods after its own.
/// `complete` is given a step with its links, the block's rank and start, and the chunk's offset.
fn around(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
    lead: u64,
    complete: fn(Step, Rank, u64, u64) -> Step,
) -> Steps {
    let position = placement.position(pod);
    let pods = placement.pods().len() as u64;
    let (previous, next) = placement.neighbours(pod);
    let chunks_at = |hop: u64| {
        let ranks = placement.ranks_in(placement.at(position + pods - hop - lead));
        let blocks: Vec<_> =
            ranks.iter().map(|&rank| (rank, blocks[rank.index()].clone())).collect();
        let receive = (hop > 0).then_some(previous);
        let send = (hop < pods - 1).then_some(next);
        blocks.into_iter().flat_map(move |(rank, block)| {
            chunks(block.end - block.start, chunk).map(move |(offset, elements)| {
                complete(
                    Step { elements, receive, send, ..Step::default() },
                    rank,
                    block.start,
                    offset,
                )
            })
        })
    };
    let mut hops: Vec<_> = (0..pods).map(chunks_at).collect();
    let each = placement.chains() as usize;
    let laps = std::iter::from_fn(move || Some(lap(&mut hops, each)).filter(|lap| !lap.is_empty()));
    Box::new(laps.flatten())
}
