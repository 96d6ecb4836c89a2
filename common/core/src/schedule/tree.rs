//! Broadcast and reduction along a binomial tree in the [cube](super::cube), one chunk at a time.

use super::{
    cube::Cube,
    cutting::chunks,
    placement::Placement,
    script::{Held, Script},
    step::{Part, Step, Steps},
};
use crate::{PodIndex, Rank};

/// A pod's parent, and its children from the largest subtree to the smallest.
fn family(placement: &Placement, pod: PodIndex, root: Rank) -> (Option<PodIndex>, Vec<PodIndex>) {
    let (cube, top) = (Cube::new(placement, pod), placement.pod_of(root));
    match cube.proxy {
        Some(proxy) if pod == top => return (None, vec![proxy]),
        Some(proxy) => return (Some(proxy), Vec::new()),
        None => {}
    }
    let height = (cube.corner ^ cube.corner_of(root)).trailing_zeros().min(cube.dimensions);
    let parent = if height < cube.dimensions {
        Some(cube.partner(height))
    } else {
        (pod != top).then_some(top)
    };
    let corners = (0..height).rev().map(|bit| cube.partner(bit));
    (parent, corners.chain(cube.extra.filter(|extra| *extra != top)).collect())
}

pub fn tree_broadcast(
    placement: &Placement,
    pod: PodIndex,
    root: Rank,
    elements: u64,
    chunk: u64,
) -> Steps {
    let (parent, children) = family(placement, pod, root);
    let mut script = Script::new(chunk);
    for (offset, elements) in chunks(elements, chunk) {
        let read = parent.is_none().then_some(Part::of(root, offset));
        let step = Step { elements, read, receive: parent, ..Step::default() };
        let held = script.keep(Held::default(), step);
        children.iter().for_each(|child| script.send(*child, held.clone()));
        script.write(Part::all(offset), held);
    }
    script.into_steps()
}

pub fn tree_reduce(
    placement: &Placement,
    pod: PodIndex,
    root: Rank,
    elements: u64,
    chunk: u64,
) -> Steps {
    let (parent, children) = family(placement, pod, root);
    let mut script = Script::new(chunk);
    for (offset, elements) in chunks(elements, chunk) {
        let mut read = Some(Part::all(offset));
        let mut step = |receive| Step { elements, receive, read: read.take(), ..Step::default() };
        let mut partial = Held::default();
        // The smallest subtree is done first.
        for child in children.iter().skip(1).rev() {
            partial = script.keep(partial, step(Some(*child)));
        }
        let write = parent.is_none().then_some(Part::of(root, offset));
        let last = step(children.first().copied());
        script.push(partial, Step { finish: parent.is_none(), send: parent, write, ..last });
    }
    script.into_steps()
}
