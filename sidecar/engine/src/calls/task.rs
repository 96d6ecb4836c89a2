//! The work of one step on its chunk: combining the sources, and writing the result to the outputs.
//!
//! A task owns all that it touches, so any thread can run it while the engine goes on.

use std::{
    borrow::Cow,
    fmt,
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use bytes::Bytes;
use paceline_core::{
    Reduction, Stripes, copy,
    schedule::{Part, Step},
};
use paceline_protocol::{
    peer::Payload,
    session::{ChunkCopy, Direction},
};
use smallvec::SmallVec;

use super::staging::{Slot, SlotId};
use crate::{interface::CallId, memory::Region};

/// A step's part of an array, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    stripes: Stripes,
    offset: u64,
    pub len: usize,
}

impl Extent {
    pub fn new(reduction: &Reduction, step: &Step, part: Part) -> Self {
        let element_bytes = reduction.element_bytes() as u64;
        Self {
            stripes: part.stripes,
            offset: part.offset_elements * element_bytes,
            len: (step.elements * element_bytes) as usize,
        }
    }

    /// Copies only if the bytes lie in several runs.
    fn read<'a>(self, read: impl Fn(usize, usize) -> &'a [u8]) -> Cow<'a, [u8]> {
        let mut runs =
            self.stripes.runs(self.offset, self.len as u64).map(|run| read(run.start, run.len()));
        let mut bytes = Cow::from(runs.next().unwrap_or_default());
        runs.for_each(|run| bytes.to_mut().extend_from_slice(run));
        bytes
    }

    /// Calls `write` with each run of the chunk and its place in the array.
    pub fn scatter(self, chunk: &Payload, mut write: impl FnMut(usize, &[u8])) {
        for (at, piece) in chunk.pieces() {
            self.stripes.scatter(self.offset + at as u64, piece, &mut write);
        }
    }

    pub fn copy(self, direction: Direction, slot: &SlotId) -> ChunkCopy {
        ChunkCopy {
            direction,
            stripes: self.stripes,
            offset_bytes: self.offset,
            len_bytes: self.len,
            slot: slot.index(),
        }
    }
}

pub(super) enum Source {
    Nothing,
    Owned(Bytes),
    Shared(Region),
    Slot,
}

pub(super) enum Sink {
    Nothing,
    Shared(Region),
    Slot,
}

/// One call's part in a step. If both its input and its output are streamed, they share the slot.
pub(super) struct Share {
    pub call: CallId,
    pub source: Source,
    pub sink: Sink,
    pub slot: Option<Slot>,
}

pub(super) struct Computed {
    /// The result in the form in which it goes to the next pod.
    pub wire: Payload,
    /// The result in the form in which it goes to this pod's outputs.
    pub output: Payload,
    /// The slots that hold the output, for their clients to copy.
    pub filled: SmallVec<[(CallId, SlotId); 2]>,
}

/// Where a task leaves its result.
#[derive(Clone, Default)]
pub(super) struct Outcome(Arc<Mutex<Option<Computed>>>);

impl Outcome {
    pub fn replace(&self, computed: Option<Computed>) -> Option<Computed> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), computed)
    }
}

/// Lets tasks use their calls' memory. Dropping it waits for those that are running, and turns the
/// others into nothing, so that no array is touched after its call has failed.
#[derive(Default)]
pub(super) struct Lease(Arc<RwLock<bool>>);

impl Drop for Lease {
    fn drop(&mut self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = true;
    }
}

pub struct Task {
    reduction: Reduction,
    pub(super) step: Step,
    received: Option<Payload>,
    /// The kept results that the step takes.
    pub(super) recalled: Option<Bytes>,
    /// In rank order.
    pub(super) shares: SmallVec<[Share; 2]>,
    /// The share in whose slot the result is computed. It is then sent from there, and returned to
    /// that rank, without a copy.
    pub(super) in_place: Option<usize>,
    /// The errors that this pod made in rounding the last time, for the whole array.
    pub(super) residual: Option<Region>,
    pub(super) outcome: Outcome,
    is_revoked: Arc<RwLock<bool>>,
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("step", &self.step).finish_non_exhaustive()
    }
}

impl Task {
    pub(super) fn new(
        reduction: Reduction,
        step: Step,
        received: Option<Payload>,
        shares: SmallVec<[Share; 2]>,
        lease: &Lease,
    ) -> Self {
        Self {
            reduction,
            step,
            received,
            recalled: None,
            shares,
            in_place: None,
            residual: None,
            outcome: Outcome::default(),
            is_revoked: lease.0.clone(),
        }
    }

    /// The engine finds the result in its next turn of work.
    pub fn run(mut self) {
        let lease = self.is_revoked.clone();
        let is_revoked = lease.read().unwrap_or_else(PoisonError::into_inner);
        if *is_revoked {
            return;
        }
        let filled = (self.shares.iter().filter(|share| matches!(share.sink, Sink::Slot)))
            .filter_map(|share| Some((share.call, share.slot.as_ref()?.id().clone())))
            .collect();
        let (wire, output) = self.compute();
        self.write(&output);
        // The engine may need these slots as soon as it has the result.
        self.shares.clear();
        self.outcome.replace(Some(Computed { wire, output, filled }));
    }

    /// Returns the result for the wire, and that for the outputs.
    fn compute(&mut self) -> (Payload, Payload) {
        let received = self.received.take();
        let wire = match (self.in_place, received) {
            (Some(first), received) => self.combine_in_slot(first, received),
            (None, received) if !self.step.combines() => received
                .or(self.recalled.take().map(Payload::from))
                .expect("every step has a source"),
            (None, received) => {
                let partial = self.combine(received);
                // A result that other pods get too must be rounded here as it is for them.
                let Step { send, keep, recall, .. } = &self.step;
                if send.is_none() && keep.is_none() && recall.is_empty() {
                    self.set_residual(|| vec![0; partial.len()]);
                    let unrounded = Payload::from(self.finish(partial));
                    return (unrounded.clone(), unrounded);
                }
                self.pack(partial).into()
            }
        };
        let output = self.step.write.map(|_| self.unpack(wire.clone(), true)).unwrap_or_default();
        (wire, output)
    }

    fn finish(&self, partial: Vec<u8>) -> Vec<u8> {
        if self.step.finish { self.reduction.finish(partial) } else { partial }
    }

    /// Turns the step's partial result into its form on the wire.
    fn pack(&self, partial: Vec<u8>) -> Vec<u8> {
        if !self.reduction.is_packed() {
            return self.finish(partial);
        }
        let exact = self.residual.as_ref().map(|_| partial.clone());
        let wire = self.reduction.pack(&self.finish(partial), self.step.finish);
        self.set_residual(|| {
            let mut error = exact.unwrap_or_default();
            self.reduction.subtract_sent(&mut error, &wire, self.step.finish);
            error
        });
        wire
    }

    /// Turns a result from its form on the wire into its plain one.
    fn unpack(&self, wire: Payload, finished: bool) -> Payload {
        if self.reduction.is_packed() {
            self.reduction.unpack(&wire.into_bytes(), self.step.elements as usize, finished).into()
        } else {
            wire
        }
    }

    /// The residual, and the offset in it of the inputs that the step reads.
    fn residual(&self) -> Option<(&Region, usize)> {
        let offset = self.step.read?.offset_elements as usize * self.reduction.partial_bytes();
        Some((self.residual.as_ref()?, offset))
    }

    fn set_residual(&self, errors: impl FnOnce() -> Vec<u8>) {
        if let Some((residual, offset)) = self.residual() {
            let errors = errors();
            residual.lock().write(offset, &errors);
        }
    }

    fn combine_in_slot(&mut self, first: usize, received: Option<Payload>) -> Payload {
        let mut slot = self.shares[first].slot.take().expect("a streamed input has a slot");
        let partial = slot.as_mut();
        self.reduction.lift_in_place(partial);
        if let Some(received) = received {
            received
                .for_each_run(|at, run| self.reduction.merge(&mut partial[at..][..run.len()], run));
        }
        self.for_each_input(first + 1, |input| self.reduction.fold(partial, input));
        if self.step.finish {
            self.reduction.finish_in_place(partial);
        }
        Bytes::from_owner(slot).into()
    }

    fn combine(&mut self, received: Option<Payload>) -> Vec<u8> {
        let mut result: Option<Vec<u8>> =
            received.map(|chunk| self.unpack(chunk, false).into_bytes().into());
        if let Some(recalled) = self.recalled.take() {
            let recalled = self.unpack(recalled.into(), false).into_bytes();
            match &mut result {
                Some(partial) => self.reduction.merge(partial, &recalled),
                None => result = Some(recalled.into()),
            }
        }
        self.for_each_input(0, |input| match &mut result {
            Some(partial) => self.reduction.fold(partial, input),
            None => result = Some(self.reduction.lift(input)),
        });
        let mut partial = result.expect("every step has a source");
        if let Some((residual, offset)) = self.residual() {
            let len = partial.len();
            self.reduction.add_residual(&mut partial, residual.lock().read(offset, len));
        }
        partial
    }

    /// Visits the inputs of the shares from `first` on.
    fn for_each_input(&self, first: usize, mut visit: impl FnMut(&[u8])) {
        let Some(part) = self.step.read else { return };
        let extent = Extent::new(&self.reduction, &self.step, part);
        for share in &self.shares[first..] {
            match (&share.source, &share.slot) {
                (Source::Owned(data), _) => visit(&extent.read(|at, len| &data[at..][..len])),
                (Source::Shared(region), _) => {
                    let memory = region.lock();
                    visit(&extent.read(|at, len| memory.read(at, len)));
                }
                (Source::Slot, Some(slot)) => visit(slot.as_ref()),
                (Source::Slot | Source::Nothing, _) => {}
            }
        }
    }

    fn write(&mut self, output: &Payload) {
        let Some(part) = self.step.write else { return };
        let extent = Extent::new(&self.reduction, &self.step, part);
        for share in &mut self.shares {
            match (&share.sink, &mut share.slot) {
                (Sink::Shared(region), _) => {
                    let mut memory = region.lock();
                    extent.scatter(output, |at, run| memory.write(at, run));
                }
                (Sink::Slot, Some(slot)) => {
                    for (at, piece) in output.pieces() {
                        copy(&mut slot.as_mut()[at..][..piece.len()], piece);
                    }
                }
                // Without its slot, the share is the one that holds the result.
                (Sink::Slot | Sink::Nothing, _) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use paceline_core::{PodIndex, Rank, schedule};
    use smallvec::smallvec;

    use super::*;
    use crate::ClientId;

    #[test]
    fn a_task_writes_its_output_only_while_its_call_lasts() {
        let here = schedule::Placement::new(vec![PodIndex(0)]);
        let mut steps = schedule::message(&here, PodIndex(0), (Rank(0), Rank(0)), 3, 3);
        let step = steps.next().unwrap();
        for (has_failed, expected) in [(false, [1, 2, 3]), (true, [0; 3])] {
            let (output, lease) = (Region::new(vec![0; 3]), Lease::default());
            let share = Share {
                call: CallId { client: ClientId(0), number: 0 },
                source: Source::Owned(vec![1, 2, 3].into()),
                sink: Sink::Shared(output.clone()),
                slot: None,
            };
            let task = Task::new(Reduction::BYTES, step.clone(), None, smallvec![share], &lease);
            let _kept = (!has_failed).then_some(lease);
            task.run();
            assert_eq!(output.lock().read(0, 3), expected);
        }
    }
}
