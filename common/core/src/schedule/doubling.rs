//! Allreduce of one chunk by recursive doubling.
//!
//! In round k, pods whose positions differ in bit k swap what they have and both combine it. If
//! the number of pods is no power of two, each extra pod first hands its values to a partner, and
//! gets the result back at the end. The signature check runs on this pattern too.

use super::{
    placement::Placement,
    step::{Part, Step},
};
use crate::PodIndex;

pub fn doubling(placement: &Placement, pod: PodIndex, elements: u64) -> Vec<Step> {
    let position = placement.position(pod);
    let pods = placement.pods().len() as u64;
    let paired = 1 << pods.ilog2();
    let blank = Step { elements, ..Step::default() };
    let whole = Some(Part::all(0));
    if position >= paired {
        let partner = Some(placement.at(position - paired));
        return vec![
            Step { read: whole, send: partner, ..blank },
            Step { receive: partner, write: whole, ..blank },
        ];
    }
    let extra = (position + paired < pods).then(|| placement.at(position + paired));
    let mut steps = Vec::new();
    let mut step = Step { receive: extra, read: whole, ..blank };
    for bit in 0..pods.ilog2() {
        let partner = Some(placement.at(position ^ (1 << bit)));
        steps.push(Step { send: partner, ..step });
        step = Step { receive: partner, carry: true, ..blank };
    }
    steps.push(Step { finish: true, send: extra, write: whole, ..step });
    steps
}
