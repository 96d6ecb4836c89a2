//! The part of a stage that crosses the network, and the pinned memory that it passes through.
//!
//! The GPU copies a crossing's input into a *slot*, the sidecar works on the slot in place, and the
//! GPU copies the result out. So the client's own cores copy nothing.
#![allow(unsafe_code)]

use std::{ops::Range, time::Duration};

use paceline::{
    Communicator, DType, Method, Rank, Result, SharedArray,
    raw::{ArraySpec, Destination, Layout, Movement, Operation, Request, Target, View, Work},
};

use crate::driver::{Gpu, Pin};

/// Stages that cross the network at a time: one moves while the next starts or the last ends.
pub const SLOTS: usize = 2;

/// What one rank gives to the network in one stage. Larger groups cut that into more pieces.
pub fn stage_bytes(ranks: u32) -> usize {
    (ranks as usize * (512 << 10)).clamp(8 << 20, 32 << 20)
}

/// A reduce-scatter's output lies after its input, and is at most half as long.
fn slot_bytes(ranks: u32) -> usize {
    stage_bytes(ranks) * 3 / 2
}

pub fn parts(bytes: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(most).map(move |start| start..bytes.min(start + most))
}

/// One of a call's arrays.
#[derive(Clone, Copy)]
pub enum Side {
    Input,
    Output,
    Sums,
}

/// Runs of an array's bytes, which lie end to end in the slot from `in_slot` on.
pub struct Span {
    pub side: Side,
    first: Range<usize>,
    count: usize,
    stride: usize,
    in_slot: usize,
}

impl Span {
    fn one(side: Side, first: Range<usize>, in_slot: usize) -> Self {
        Self { side, first, count: 1, stride: 0, in_slot }
    }

    /// Each run's range in the array, and its offset in the slot.
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        (0..self.count).map(|run| {
            let shift = run * self.stride;
            (
                self.first.start + shift..self.first.end + shift,
                self.in_slot + run * self.first.len(),
            )
        })
    }

    /// # Safety
    /// As for [`View::new`], of the slot.
    unsafe fn in_slot(&self, slot: usize) -> View {
        let layout = Layout::contiguous(self.count * self.first.len());
        // SAFETY: the caller's.
        unsafe { View::new((slot + self.in_slot) as *mut u8, layout) }
    }
}

/// A call of the column.
pub struct Crossing {
    operation: Operation,
    pub input: Option<Span>,
    pub output: Span,
}

fn elements(like: &ArraySpec, bytes: usize) -> ArraySpec {
    ArraySpec::new(like.element.clone(), &[(bytes / like.element.bytes()) as u64])
}

fn plain(bytes: usize) -> Option<ArraySpec> {
    Some(ArraySpec::new(DType::UInt8, &[bytes as u64]))
}

impl Crossing {
    pub fn allreduce(like: &ArraySpec, method: Method, source: Side, part: Range<usize>) -> Self {
        let array = elements(like, part.len());
        Self {
            operation: Operation::Reduce { array, method, to: Target::All },
            input: Some(Span::one(source, part.clone(), 0)),
            output: Span::one(Side::Output, part, 0),
        }
    }

    /// Takes the same `part` of each of `blocks` blocks.
    pub fn reduce_scatter(
        like: &ArraySpec,
        method: Method,
        source: Side,
        part: Range<usize>,
        blocks: usize,
        block_bytes: usize,
    ) -> Self {
        let bytes = blocks * part.len();
        let input =
            Span { count: blocks, stride: block_bytes, ..Span::one(source, part.clone(), 0) };
        Self {
            operation: Operation::Reduce {
                array: elements(like, bytes),
                method,
                to: Target::Blocks,
            },
            input: Some(input),
            output: Span::one(Side::Output, part, bytes),
        }
    }

    /// Gathers `part` of the input. In the output, the blocks lie `stride` apart from `start` on.
    pub fn allgather(
        part: Range<usize>,
        own: usize,
        blocks: usize,
        start: usize,
        stride: usize,
    ) -> Self {
        let bytes = part.len();
        let first = start + part.start..start + part.end;
        let how = Movement::Allgather;
        Self {
            operation: Operation::Move { how, array: plain(bytes), out: plain(blocks * bytes) },
            input: Some(Span::one(Side::Input, part, own * bytes)),
            output: Span { count: blocks, stride, ..Span::one(Side::Output, first, 0) },
        }
    }

    pub fn broadcast(root: Rank, own: Rank, part: Range<usize>) -> Self {
        Self {
            operation: Operation::Broadcast { root, array: plain(part.len()) },
            input: (root == own).then(|| Span::one(Side::Input, part.clone(), 0)),
            output: Span::one(Side::Output, part, 0),
        }
    }

    /// # Safety
    /// The slot must stay mapped, and nothing else may use it, while the request runs.
    pub unsafe fn request(&self, slot: usize) -> Request {
        // SAFETY: the caller's; no crossing is larger than a slot.
        let input = self.input.as_ref().map(|span| unsafe { span.in_slot(slot) });
        let output = match self.operation {
            Operation::Broadcast { .. } if input.is_some() => Destination::Nowhere,
            // SAFETY: as above.
            _ => Destination::View(unsafe { self.output.in_slot(slot) }),
        };
        Request {
            // The roll call keeps the time, since it can tell better who is late.
            timeout: Some(Duration::MAX),
            has_equal_parts: true,
            ..Request::new(Work::One { operation: self.operation.clone(), input, output })
        }
    }
}

/// The slots of one group, in memory that the sidecar maps too.
pub struct Slots {
    /// Declared first, so that it is dropped while the memory is still mapped.
    pin: Option<Pin>,
    _memory: SharedArray<u8>,
    start: usize,
    slot_bytes: usize,
}

impl Slots {
    pub fn new(gpu: &'static Gpu, twin: &Communicator) -> Result<Self> {
        let slot_bytes = slot_bytes(twin.size());
        let mut memory = twin.empty::<u8>(SLOTS * slot_bytes)?;
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: the pin is dropped before the memory.
        let pin = unsafe { gpu.pin(start, memory.len()) }.ok();
        Ok(Self { pin, _memory: memory, start, slot_bytes })
    }

    /// A copy from memory that is not pinned reads it when the copy is enqueued.
    pub fn are_pinned(&self) -> bool {
        self.pin.is_some()
    }

    /// The address of the slot for a call's crossing of this number.
    pub fn address(&self, crossing: usize) -> usize {
        self.start + crossing % SLOTS * self.slot_bytes
    }
}
