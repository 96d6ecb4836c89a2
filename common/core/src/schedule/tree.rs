//! Broadcast and reductions along a binomial tree in the [cube](super::cube), one chunk at a time.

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
    let mut script = Script::new(placement, chunk);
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
    let mut script = Script::new(placement, chunk);
    for (offset, elements) in chunks(elements, chunk) {
        let (partial, last) = collect(&mut script, &children, offset, elements);
        let write = parent.is_none().then_some(Part::of(root, offset));
        script.push(partial, Step { finish: parent.is_none(), send: parent, write, ..last });
    }
    script.into_steps()
}

/// Reduces to the first pod and broadcasts from there. No allreduce needs fewer messages.
pub fn tree_allreduce(placement: &Placement, pod: PodIndex, elements: u64, chunk: u64) -> Steps {
    let (parent, children) = family(placement, pod, placement.ranks_at(0)[0]);
    let mut script = Script::new(placement, chunk);
    for (offset, elements) in chunks(elements, chunk) {
        let (partial, last) = collect(&mut script, &children, offset, elements);
        let result = if let Some(parent) = parent {
            script.push(partial, Step { send: Some(parent), ..last });
            script.receive(parent, elements)
        } else {
            script.keep(partial, Step { finish: true, ..last })
        };
        children.iter().for_each(|child| script.send(*child, result.clone()));
        script.write(Part::all(offset), result);
    }
    script.into_steps()
}

/// Merges one chunk of the inputs with the children's, from the smallest subtree up. Returns the
/// last step without its sinks, and what that recalls.
fn collect(script: &mut Script, children: &[PodIndex], offset: u64, elements: u64) -> (Held, Step) {
    let mut read = Some(Part::all(offset));
    let mut step = |receive| Step { elements, receive, read: read.take(), ..Step::default() };
    let mut partial = Held::default();
    for child in children.iter().skip(1).rev() {
        partial = script.keep(partial, step(Some(*child)));
    }
    (partial, step(children.first().copied()))
}
