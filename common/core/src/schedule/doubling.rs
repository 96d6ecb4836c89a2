//! Allreduce of one chunk by recursive doubling on the [cube](super::cube).
//!
//! In round k, corners that differ in bit k swap what they have and both combine it. Each extra pod
//! first hands its values to its corner, and gets the result back at the end. The signature check
//! runs on this pattern too.

use super::{
    cube::Cube,
    placement::Placement,
    step::{Part, Span, Step},
};
use crate::PodIndex;

pub fn doubling(placement: &Placement, pod: PodIndex, elements: u64) -> Vec<Step> {
    let cube = Cube::new(placement, pod);
    let blank = || Step { elements, ..Step::default() };
    let whole = Some(Part::all(0));
    if cube.proxy.is_some() {
        return vec![
            Step { read: whole, send: cube.proxy, ..blank() },
            Step { receive: cube.proxy, write: whole, ..blank() },
        ];
    }
    let mut steps = Vec::new();
    let mut step = Step { receive: cube.extra, read: whole, ..blank() };
    for bit in 0..cube.dimensions {
        let partner = Some(cube.partner(bit));
        let recall = vec![Span { chunk: Some(steps.len()), start: 0, elements }];
        steps.push(Step { send: partner, keep: Some(elements), ..step });
        step = Step { receive: partner, recall, ..blank() };
    }
    steps.push(Step { finish: true, send: cube.extra, write: whole, ..step });
    steps
}
