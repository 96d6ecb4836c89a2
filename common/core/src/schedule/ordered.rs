//! Reduction in rank order, whose bits depend on neither the array's size nor the placement.
//!
//! Each chunk passes along a line of *stages*. First comes one for each run of consecutive ranks in
//! one pod, which adds them. Then the result goes around the ring, or to the rank that wants it.

use std::{ops::Range, sync::Arc};

use super::{
    cutting::{chunks, lap},
    placement::Placement,
    step::{Part, Step, Steps},
};
use crate::{PodIndex, Rank};

/// `blocks` gives each rank's part of the result. With `None`, every rank gets all of it.
pub fn ordered(
    placement: &Arc<Placement>,
    pod: PodIndex,
    elements: u64,
    blocks: Option<&[Range<u64>]>,
    chunk: u64,
) -> Steps {
    let ranks: Vec<Rank> = (0..placement.size()).map(Rank).collect();
    let runs: Vec<&[Rank]> =
        ranks.chunk_by(|a, b| placement.pod_of(*a) == placement.pod_of(*b)).collect();
    let mut line: Vec<PodIndex> = runs.iter().map(|run| placement.pod_of(run[0])).collect();
    let adding = runs.len();
    let pods = placement.pods().len();
    let last = line[runs.len() - 1];
    if blocks.is_none() {
        line.extend(
            (1..pods).map(|distance| placement.at(placement.position(last) + distance as u64)),
        );
    }

    // This pod's stages. A stage past the line is the receipt of a block by its owner.
    let stages = (0..=line.len())
        .filter(|stage| line.get(*stage).map_or(blocks.is_some() && pod != last, |at| *at == pod));
    let stages: Vec<(u64, Step)> = stages
        .map(|stage| {
            let step = Step {
                receive: stage.checked_sub(1).map(|before| line[before]),
                read: runs.get(stage).map(|run| Part::of_run(run[0], run[run.len() - 1])),
                finish: stage + 1 == adding,
                send: line.get(stage + 1).copied(),
                write: (stage + 1 >= adding).then_some(Part::all(0)),
                ..Step::default()
            };
            (stage as u64, step)
        })
        .collect();

    let owners: Vec<(Option<Rank>, Range<u64>)> = match blocks {
        None => vec![(None, 0..elements)],
        Some(blocks) => {
            ranks.iter().map(|rank| (Some(*rank), blocks[rank.index()].clone())).collect()
        }
    };
    let count: u64 =
        owners.iter().map(|(_, range)| (range.end - range.start).div_ceil(chunk)).sum();
    let mut streams: Vec<_> = (stages.iter())
        .map(|(_, template)| {
            let (placement, template) = (placement.clone(), template.clone());
            let all = owners.clone().into_iter().flat_map(move |(owner, range)| {
                chunks(range.end - range.start, chunk)
                    .map(move |(offset, elements)| (owner, range.start, offset, elements))
            });
            all.map(move |(owner, start, offset, elements)| {
                let read =
                    template.read.map(|part| Part { offset_elements: start + offset, ..part });
                let mut step = Step {
                    elements,
                    read,
                    write: template.write.map(|_| Part::all(offset)),
                    ..template.clone()
                };
                if let (Some(owner), Some(_)) = (owner, step.write) {
                    let home = placement.pod_of(owner);
                    (step.send, step.write) = if home == pod {
                        (None, Some(Part::of(owner, offset)))
                    } else {
                        (Some(home), None)
                    };
                    return (home == pod || step.finish).then_some(step);
                }
                Some(step)
            })
        })
        .collect();

    // Each stage works a few chunks behind the one before, which keeps the whole line busy. That
    // puts as many chunks on a link for each time that the line crosses it. Where it does so too
    // often for the link's credit, a few chunks at a time go the whole way instead.
    let mut crossings: Vec<_> = line.windows(2).collect();
    crossings.sort_unstable();
    let busiest = crossings.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(0) as u64
        + u64::from(blocks.is_some());
    let lag = placement.window().chunks() / 2 / busiest.max(1);
    if lag == 0 {
        let each = placement.window().chains(1);
        let batches = (0..count.div_ceil(each)).flat_map(move |_| lap(&mut streams, each as usize));
        return Box::new(batches.flatten());
    }
    let beats = (0..count + lag * line.len() as u64).flat_map(move |beat| {
        let begun = streams.iter_mut().zip(&stages).filter(|(_, (stage, _))| beat >= stage * lag);
        begun.filter_map(|(stream, _)| stream.next()?).collect::<Vec<_>>()
    });
    Box::new(beats)
}
