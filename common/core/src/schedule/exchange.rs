//! Calls in which each piece goes straight from the rank that has it to the one that needs it:
//! gather, scatter, all-to-all, redistribute and reshape. No byte crosses the network twice.

use std::sync::Arc;

use super::{
    cutting::{PIPELINE_CHUNK_BYTES, chunks, lap},
    placement::Placement,
    routes::{Piece, Routes},
    step::{Part, Step, Steps},
    window::Window,
};
use crate::{PodIndex, Rank};

/// What all other pods together may send ahead to one, in a call where each sends to each.
const FAN_IN_BYTES: u64 = 64 << 20;

/// The chunk of an [`exchange`], which shrinks as more pods can send to one.
pub(super) fn exchange_chunk_bytes(placement: &Placement) -> u64 {
    (FAN_IN_BYTES / Window::LEAST.chunks() / placement.pods().len() as u64)
        .clamp(1 << 10, PIPELINE_CHUNK_BYTES)
}

/// In each lap a pod sends a few chunks to every other pod, each starting with the pod after it,
/// and receives the chunks of the lap before.
pub fn exchange(placement: &Arc<Placement>, pod: PodIndex, routes: &Routes, chunk: u64) -> Steps {
    let position = placement.position(pod);
    let pods = placement.pods().len() as u64;
    let locals = placement.ranks_in(pod);
    let wanted: Vec<Vec<Piece>> =
        locals.iter().map(|dst| routes.pieces_for(*dst, placement.size()).collect()).collect();

    let between = |from: PodIndex, to: PodIndex| {
        let mut pieces = Vec::new();
        for (at, &dst) in placement.ranks_in(to).iter().enumerate() {
            let piece = |src: &Rank| {
                if to == pod { wanted[at][src.index()] } else { routes.piece(*src, dst, &mut 0) }
            };
            pieces.extend(
                placement
                    .ranks_in(from)
                    .iter()
                    .map(piece)
                    .filter(|piece| piece.bytes > 0)
                    .map(|piece| (dst, piece)),
            );
        }
        pieces.into_iter().flat_map(move |(dst, piece)| {
            chunks(piece.bytes, chunk).map(move |(offset, elements)| Step {
                elements,
                read: (from == pod).then_some(Part::of(piece.src, offset).within(piece.from)),
                receive: (from != pod).then_some(from),
                send: (to != pod).then_some(to),
                write: (to == pod).then_some(Part::of(dst, offset).within(piece.to)),
                ..Step::default()
            })
        })
    };
    let mut outgoing: Vec<_> =
        (1..=pods).map(|distance| between(pod, placement.at(position + distance))).collect();
    let mut incoming: Vec<_> =
        (1..pods).map(|distance| between(placement.at(position + pods - distance), pod)).collect();
    // Two laps are in flight, and a pod can be one lap ahead of another.
    let room = (FAN_IN_BYTES / chunk / (pods - 1).max(1)).max(Window::LEAST.chunks());
    let each = placement.window().chunks().min(room) as usize / 4;
    let first = lap(&mut outgoing, each);
    let laps = std::iter::from_fn(move || {
        let mut steps = lap(&mut outgoing, each);
        steps.extend(lap(&mut incoming, each));
        (!steps.is_empty()).then_some(steps)
    });
    Box::new(first.into_iter().chain(laps.flatten()))
}
