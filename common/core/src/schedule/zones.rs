//! Schedules for pods in several zones, which send the fewest bytes from one zone to another.
//!
//! The pods stand in a line, zone by zone. Data moves along it in both directions at once, as two
//! [`Strand`]s that do not wait for each other. So a chunk enters each zone once on its way.

use std::ops::Range;

use super::{
    cutting::{chunks, len},
    placement::Placement,
    step::{Part, Schedule, Step, Strand},
};
use crate::{PodIndex, Rank};

/// A pod's place in the line that begins at some position of the ring.
#[derive(Clone, Copy)]
struct Line {
    first: u64,
    pods: u64,
    place: u64,
    previous: Option<PodIndex>,
    next: Option<PodIndex>,
}

impl Line {
    fn new(placement: &Placement, pod: PodIndex, first: u64) -> Self {
        let pods = placement.pods().len() as u64;
        let place = (placement.position(pod) + pods - first) % pods;
        let (previous, next) = placement.neighbours(pod);
        let (previous, next) =
            ((place > 0).then_some(previous), (place + 1 < pods).then_some(next));
        Self { first, pods, place, previous, next }
    }

    fn place_of(self, placement: &Placement, rank: Rank) -> u64 {
        (placement.position(placement.pod_of(rank)) + self.pods - self.first) % self.pods
    }
}

/// One chunk of a result, and where it goes.
#[derive(Clone, Copy)]
struct Wanted {
    offset: u64,
    elements: u64,
    /// The place of the last pod that it is handed back to.
    last_place: u64,
    write: Option<Part>,
}

/// Collects every pod's inputs on the way down the line, and hands the result back up.
fn there_and_back(
    line: Line,
    number: u8,
    wanted: impl Iterator<Item = Wanted> + Clone + Send + 'static,
) -> [Strand; 2] {
    let Line { place, previous, next, .. } = line;
    let back = move |chunk: Wanted| Step {
        elements: chunk.elements,
        send: previous.filter(|_| place > chunk.last_place),
        write: chunk.write,
        ..Step::default()
    };
    let down = wanted.clone().map(move |chunk| {
        let sinks = match next {
            Some(_) => Step { elements: chunk.elements, send: next, ..Step::default() },
            None => Step { finish: true, ..back(chunk) },
        };
        Step { receive: previous, read: Some(Part::all(chunk.offset)), ..sinks }
    });
    let reaches = move |chunk: &Wanted| next.is_some() && place >= chunk.last_place;
    let up = wanted.filter(reaches).map(move |chunk| Step { receive: next, ..back(chunk) });
    [Strand { line: number, steps: Box::new(down) }, Strand { line: number, steps: Box::new(up) }]
}

/// Allreduce. With Z zones, the array crosses 2(Z−1) times.
pub fn line_allreduce(placement: &Placement, pod: PodIndex, elements: u64, chunk: u64) -> Schedule {
    let wanted = chunks(elements, chunk).map(|(offset, elements)| Wanted {
        offset,
        elements,
        last_place: 0,
        write: Some(Part::all(offset)),
    });
    there_and_back(Line::new(placement, pod, 0), 0, wanted).into_iter().collect()
}

/// Reduction into one block for each rank. Each zone has a line that ends in it, for the blocks of
/// its own ranks. With Z zones, the array crosses Z−1 times.
pub fn line_reduce_scatter(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Schedule {
    let of_zone = |(number, positions): (u8, Range<u64>)| {
        let line = Line::new(placement, pod, positions.end % placement.pods().len() as u64);
        let ranks = positions.flat_map(|position| placement.ranks_at(position));
        let owners =
            ranks.map(|&rank| (rank, line.place_of(placement, rank), blocks[rank.index()].clone()));
        let wanted =
            Vec::from_iter(owners).into_iter().flat_map(move |(rank, last_place, block)| {
                chunks(len(&block), chunk).map(move |(offset, elements)| Wanted {
                    offset: block.start + offset,
                    elements,
                    last_place,
                    write: (last_place == line.place).then_some(Part::of(rank, offset)),
                })
            });
        there_and_back(line, number, wanted)
    };
    (0..).zip(placement.zones()).flat_map(of_zone).collect()
}

/// Gives every rank each rank's input, as its block of the result. With one block that is not empty,
/// this is a broadcast. With Z zones, the result crosses Z−1 times.
pub fn line_allgather(
    placement: &Placement,
    pod: PodIndex,
    blocks: &[Range<u64>],
    chunk: u64,
) -> Schedule {
    let Line { pods, place, previous, next, .. } = Line::new(placement, pod, 0);
    // A pod's own blocks go first, so that all links are busy from the start.
    let strand = |places: Vec<u64>, from, send: Option<PodIndex>, writes_own: bool| {
        let ranks = places
            .iter()
            .flat_map(|&at| placement.ranks_at(at).iter().map(move |rank| (at, *rank)));
        let blocks = Vec::from_iter(
            ranks.map(|(at, rank)| (at == place, rank, blocks[rank.index()].clone())),
        );
        let steps = blocks.into_iter().flat_map(move |(is_own, rank, block)| {
            chunks(len(&block), chunk).map(move |(offset, elements)| Step {
                elements,
                receive: if is_own { None } else { from },
                read: is_own.then_some(Part::of(rank, offset)),
                send,
                write: (writes_own || !is_own).then_some(Part::all(block.start + offset)),
                ..Step::default()
            })
        });
        let steps = Box::new(steps.filter(|step| step.send.is_some() || step.write.is_some()));
        Strand { line: 0, steps }
    };
    let down = strand((0..=place).rev().collect(), previous, next, true);
    [down, strand((place..pods).collect(), next, previous, false)].into_iter().collect()
}
