//! The executor that runs every schedule.
//!
//! Steps pass through three stages, in order and several at a time:
//!
//! 1. A step *starts* once its chunk has arrived. The clients are asked for the inputs it reads.
//! 2. It is *computed* once they have copied those into their staging buffers.
//! 3. It is *delivered* once the next pod has given credit and the staging buffers have room.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
};

use bytes::Bytes;
use paceline_core::{
    PodIndex, Reduction, Stripes, copy,
    schedule::{CREDIT_CHUNKS, LINK_CHUNKS, Part, Step, Steps},
};
use paceline_protocol::{
    GroupId,
    peer::{Body, Flow, GroupBody, Payload},
    session::{ChunkCopy, Direction},
};
use smallvec::SmallVec;

use super::{
    clients::Clients,
    open::Open,
    staging::{Slot, SlotId},
};
use crate::{
    interface::{CallId, ClientId, Input, Output},
    peers::{Peers, Violation},
};

/// How many steps may be between start and delivery. The number is small so that their chunks stay
/// in the cache, and so that one call cannot take a whole staging buffer.
const DEPTH: usize = 4;
/// Only this many steps are computed in a turn, so that a long reduction delays no heartbeat and no
/// other call.
const STEPS_A_TURN: usize = 4;

/// The chunks of one call from each pod. They may come before the call's plan is known, and lanes
/// may bring them out of order.
#[derive(Default)]
pub struct Inbox(BTreeMap<PodIndex, Arrivals>);

#[derive(Default)]
struct Arrivals {
    read: u64,
    chunks: BTreeMap<u64, Payload>,
}

impl Inbox {
    pub fn put(&mut self, from: PodIndex, index: u64, chunk: Payload) -> Result<(), Violation> {
        let arrivals = self.0.entry(from).or_default();
        let credited = (arrivals.read..arrivals.read + LINK_CHUNKS).contains(&index);
        if !credited || arrivals.chunks.insert(index, chunk).is_some() {
            return Err(Violation(from, "a chunk that it had no credit for"));
        }
        Ok(())
    }

    /// Returns the next chunk, and how many have been read including this one.
    fn take(&mut self, from: PodIndex) -> Option<(Payload, u64)> {
        let arrivals = self.0.get_mut(&from)?;
        let chunk = arrivals.chunks.remove(&arrivals.read)?;
        arrivals.read += 1;
        Some((chunk, arrivals.read))
    }
}

#[derive(Default)]
struct Credit {
    sent: u64,
    read: u64,
}

/// A slot that a client has been asked to fill.
struct Loan {
    client: ClientId,
    slot: Slot,
}

struct Started {
    step: Step,
    received: Option<Payload>,
    loans: SmallVec<[Loan; 2]>,
}

struct Computed {
    step: Step,
    /// The result in the form in which it goes to the next pod.
    wire: Payload,
    /// The result in the form in which it goes to this pod's outputs.
    output: Payload,
    /// The slot that holds both, if the result was computed in a staging buffer.
    slot: Option<SlotId>,
}

/// A step's part of an array, in bytes.
#[derive(Clone, Copy)]
struct Extent {
    stripes: Stripes,
    offset: u64,
    len: usize,
}

impl Extent {
    /// Copies only if the bytes lie in several runs.
    fn read<'a>(self, read: impl Fn(usize, usize) -> &'a [u8]) -> Cow<'a, [u8]> {
        let mut runs =
            self.stripes.runs(self.offset, self.len as u64).map(|run| read(run.start, run.len()));
        let mut bytes = Cow::from(runs.next().unwrap_or_default());
        runs.for_each(|run| bytes.to_mut().extend_from_slice(run));
        bytes
    }

    /// Calls `write` with each run of the chunk and its place in the array.
    fn scatter(self, chunk: &Payload, mut write: impl FnMut(usize, &[u8])) {
        for (at, piece) in chunk.pieces() {
            self.stripes.scatter(self.offset + at as u64, piece, &mut write);
        }
    }

    fn copy(self, direction: Direction, slot: &SlotId) -> ChunkCopy {
        ChunkCopy {
            direction,
            stripes: self.stripes,
            offset_bytes: self.offset,
            len_bytes: self.len,
            slot: slot.index(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Advance {
    Blocked,
    Moved,
    Done,
}

pub struct Transfer {
    group: GroupId,
    flow: Flow,
    reduction: Reduction,
    steps: Peekable<Steps>,
    started: VecDeque<Started>,
    computed: VecDeque<Computed>,
    /// The last result, in its form on the wire.
    last: Payload,
    pub inbox: Inbox,
    credit: BTreeMap<PodIndex, Credit>,
}

impl Transfer {
    pub fn new(
        group: GroupId,
        flow: Flow,
        reduction: Reduction,
        steps: Steps,
        inbox: Inbox,
    ) -> Self {
        Self {
            group,
            flow,
            reduction,
            steps: steps.peekable(),
            started: VecDeque::new(),
            computed: VecDeque::new(),
            last: Payload::default(),
            inbox,
            credit: BTreeMap::new(),
        }
    }

    pub fn credit(&mut self, from: PodIndex, read: u64) {
        if let Some(credit) = self.credit.get_mut(&from) {
            credit.read = read.clamp(credit.read, credit.sent);
        }
    }

    /// Returns the pod whose credit or chunk the transfer needs next.
    pub fn waits_for(&mut self) -> Option<PodIndex> {
        let delivery = self.computed.front().and_then(|computed| computed.step.send);
        delivery.or_else(|| self.steps.peek()?.receive)
    }

    /// `calls` are the calls of this pod's ranks, in rank order.
    pub fn advance(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        calls: &mut [Open],
    ) -> Result<Advance, Violation> {
        for open in &mut *calls {
            open.moving_since.get_or_insert(clients.now());
        }
        let mut moved = false;
        for _ in 0..STEPS_A_TURN {
            while self.deliver(clients, peers, calls) || self.start(clients, peers, calls)? {
                moved = true;
            }
            moved |= self.compute(clients, calls);
        }
        while self.deliver(clients, peers, calls) {
            moved = true;
        }
        let done =
            self.started.is_empty() && self.computed.is_empty() && self.steps.peek().is_none();
        Ok(match (done, moved) {
            (true, _) => Advance::Done,
            (false, true) => Advance::Moved,
            (false, false) => Advance::Blocked,
        })
    }

    fn extent(&self, step: &Step, part: Part) -> Extent {
        let element_bytes = self.reduction.element_bytes() as u64;
        Extent {
            stripes: part.stripes,
            offset: part.offset_elements * element_bytes,
            len: (step.elements * element_bytes) as usize,
        }
    }

    fn start(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        calls: &[Open],
    ) -> Result<bool, Violation> {
        let Some(&step) = self.steps.peek() else { return Ok(false) };
        let streamed = || {
            let reads = |open: &&Open| step.read.is_some_and(|part| part.includes(open.rank));
            calls.iter().filter(reads).filter(|open| matches!(open.call.input, Input::Streamed))
        };
        if self.started.len() + self.computed.len() >= DEPTH || !have_room(clients, streamed()) {
            return Ok(false);
        }
        let mut received = None;
        if let Some(from) = step.receive {
            let Some((chunk, read)) = self.inbox.take(from) else { return Ok(false) };
            if chunk.len() != step.elements as usize * self.reduction.wire_bytes(!step.combines()) {
                return Err(Violation(from, "a chunk of the wrong length"));
            }
            if read.is_multiple_of(CREDIT_CHUNKS) {
                peers.send_in(self.group, from, GroupBody::Credit { flow: self.flow, read });
            }
            received = Some(chunk);
        }
        let extent = step.read.map(|part| self.extent(&step, part));
        let loans = streamed()
            .filter_map(|open| {
                let extent = extent?;
                let client = open.call.id.client;
                let slot = clients.staging_mut(client)?.take(extent.len);
                clients.request_copy(open.call.id, extent.copy(Direction::FromInput, slot.id()));
                Some(Loan { client, slot })
            })
            .collect();
        self.started.push_back(Started { step, received, loans });
        self.steps.next();
        Ok(true)
    }

    fn compute(&mut self, clients: &mut Clients, calls: &[Open]) -> bool {
        let filled = |loan: &Loan| {
            clients.staging(loan.client).is_some_and(|staging| staging.is_copied(loan.slot.id()))
        };
        let ready = |started: &mut Started| started.loans.iter().all(filled);
        let Some(started) = self.started.pop_front_if(ready) else { return false };
        let in_place = self.keep_first_slot(clients, calls, &started);
        let Started { step, received, mut loans } = started;
        let mut slot_id = None;
        // The result without the rounding for the wire, if no other pod gets it.
        let mut unrounded = None;
        self.last = match (in_place, received) {
            (Some(first), received) => {
                let mut slot = loans.remove(0).slot;
                let partial = slot.as_mut();
                self.reduction.lift_in_place(partial);
                if let Some(received) = received {
                    received.for_each_run(|at, run| {
                        self.reduction.merge(&mut partial[at..][..run.len()], run)
                    });
                }
                self.for_each_input(&calls[first + 1..], &step, &loans, |input| {
                    self.reduction.fold(partial, input);
                });
                if step.finish {
                    self.reduction.finish_in_place(partial);
                }
                slot_id = Some(slot.id().clone());
                Bytes::from_owner(slot).into()
            }
            (None, Some(chunk)) if !step.combines() => chunk,
            (None, received) => {
                let result = self.combine(calls, &step, received, &loans);
                // A result that other pods get too must be rounded here as it is for them.
                if step.send.is_some() || step.carry {
                    self.reduction.pack(result).into()
                } else {
                    Payload::clone(unrounded.insert(result.into()))
                }
            }
        };
        let unpacked = || self.unpack(self.last.clone());
        let output = step.write.map(|_| unrounded.unwrap_or_else(unpacked)).unwrap_or_default();
        self.computed.push_back(Computed { step, wire: self.last.clone(), output, slot: slot_id });
        true
    }

    /// Turns a result from its form on the wire into its plain one.
    fn unpack(&self, wire: Payload) -> Payload {
        if self.reduction.is_packed() {
            self.reduction.unpack(&wire.into_bytes()).into()
        } else {
            wire
        }
    }

    /// Keeps the slot of the step's first input, if the result can be computed there. The result is
    /// then sent from that slot, and returned to that rank, without a copy. Returns the position of
    /// the rank's call.
    fn keep_first_slot(
        &self,
        clients: &mut Clients,
        calls: &[Open],
        started: &Started,
    ) -> Option<usize> {
        let part = started.step.read?;
        let Loan { client, slot } = started.loans.first()?;
        let first = calls.iter().position(|open| part.includes(open.rank))?;
        let fits = self.reduction.works_in_place()
            && !started.step.carry
            && matches!(calls[first].call.input, Input::Streamed);
        (fits && clients.staging_mut(*client)?.keep(slot.id())).then_some(first)
    }

    /// Visits the inputs that the step reads, in rank order.
    fn for_each_input(
        &self,
        calls: &[Open],
        step: &Step,
        loans: &[Loan],
        mut visit: impl FnMut(&[u8]),
    ) {
        let Some(part) = step.read else { return };
        let extent = self.extent(step, part);
        let mut slots = loans.iter().map(|loan| loan.slot.as_ref());
        for open in calls.iter().filter(|open| part.includes(open.rank)) {
            match &open.call.input {
                Input::Owned(data) => visit(&extent.read(|at, len| &data[at..][..len])),
                Input::Shared(region) => {
                    let memory = region.lock();
                    visit(&extent.read(|at, len| memory.read(at, len)));
                }
                Input::Streamed => visit(slots.next().expect("one loan for each streamed input")),
                Input::Nothing => {}
            }
        }
    }

    fn combine(
        &self,
        calls: &[Open],
        step: &Step,
        received: Option<Payload>,
        loans: &[Loan],
    ) -> Vec<u8> {
        let mut result: Option<Vec<u8>> =
            received.map(|chunk| self.unpack(chunk).into_bytes().into());
        if step.carry {
            let last = self.unpack(self.last.clone()).into_bytes();
            match &mut result {
                Some(partial) => self.reduction.merge(partial, &last),
                None => result = Some(last.into()),
            }
        }
        self.for_each_input(calls, step, loans, |input| match &mut result {
            Some(partial) => self.reduction.fold(partial, input),
            None => result = Some(self.reduction.lift(input)),
        });
        let result = result.expect("every step has a source");
        if step.finish { self.reduction.finish(result) } else { result }
    }

    fn deliver(&mut self, clients: &mut Clients, peers: &mut Peers, calls: &mut [Open]) -> bool {
        let Some(Computed { step, wire, .. }) = self.computed.front_mut() else { return false };
        let mut moved = false;
        if let Some(to) = step.send {
            let credit = self.credit.entry(to).or_default();
            if credit.sent == credit.read + LINK_CHUNKS {
                return false;
            }
            let body =
                Body::Group(self.group, GroupBody::Chunk { flow: self.flow, index: credit.sent });
            peers.send_with(to, body, wire.clone());
            credit.sent += 1;
            step.send = None;
            moved = true;
        }
        let computed = &self.computed[0];
        if let Some(part) = computed.step.write {
            let streamed = |open: &&Open| {
                open.gathered.is_none() && matches!(open.call.output, Output::Streamed)
            };
            let writers = calls.iter().filter(|open| part.includes(open.rank));
            if !have_room(clients, writers.filter(streamed)) {
                return moved;
            }
            let extent = self.extent(&computed.step, part);
            for open in calls.iter_mut().filter(|open| part.includes(open.rank)) {
                write(clients, open, extent, computed);
            }
        }
        self.computed.pop_front();
        true
    }
}

fn have_room<'a>(clients: &Clients, mut calls: impl Iterator<Item = &'a Open>) -> bool {
    calls.all(|open| {
        let CallId { client, number } = open.call.id;
        clients.staging(client).is_some_and(|staging| staging.can_copy(number))
    })
}

/// Puts a step's result into one call's output.
fn write(clients: &mut Clients, open: &mut Open, extent: Extent, computed: &Computed) {
    let chunk = &computed.output;
    match (&mut open.gathered, &open.call.output) {
        (Some(gathered), _) => {
            extent.scatter(chunk, |at, run| copy(&mut gathered[at..][..run.len()], run));
        }
        (None, Output::Shared(region)) => {
            let mut memory = region.lock();
            extent.scatter(chunk, |at, run| memory.write(at, run));
        }
        (None, Output::Streamed) => {
            let Some(staging) = clients.staging_mut(open.call.id.client) else { return };
            let request = match computed.slot.as_ref().filter(|slot| staging.owns(slot)) {
                // The result was computed in this client's own staging buffer.
                Some(slot) => extent.copy(Direction::ToOutput, slot),
                None => {
                    let mut slot = staging.take(extent.len);
                    for (at, piece) in chunk.pieces() {
                        copy(&mut slot.as_mut()[at..][..piece.len()], piece);
                    }
                    extent.copy(Direction::ToOutput, slot.id())
                }
            };
            clients.request_copy(open.call.id, request);
        }
        (None, Output::Nothing | Output::Returned { .. }) => {}
    }
}
