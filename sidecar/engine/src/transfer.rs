//! The one executor, which runs any schedule.
//!
//! Steps pass three stages, in order and several at a time:
//!
//! 1. *Start*, once its tile has arrived: ask the clients for the inputs that it reads.
//! 2. *Compute*, once they have copied them.
//! 3. *Deliver*, once the next pod has credit and the clients' windows have room.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
};

use bytes::Bytes;
use paceline_core::{
    PodIndex, Reduction, Stripes, copy,
    schedule::{CREDIT_TILES, LINK_TILES, Part, Step, Steps},
};
use paceline_protocol::{
    GroupId,
    peer::{Body, Flow, GroupBody},
    session::{Direction, TileCopy},
};
use smallvec::SmallVec;

use crate::{
    CallId, ClientId, Event, Input, Output,
    call::Open,
    context::{Breach, Context},
    window::Slot,
};

/// Steps between start and delivery. Few, so that they stay in the cache, and so that one call
/// cannot take a whole window.
const DEPTH: usize = 4;
/// Steps computed in one turn, so that a long reduction delays no heartbeat and no other call.
const STEPS_A_TURN: usize = 4;

/// The tiles of one call from each pod. They may come before the call's plan is known, and lanes
/// may bring them out of order.
#[derive(Default)]
pub struct Inbox(BTreeMap<PodIndex, Arrivals>);

#[derive(Default)]
struct Arrivals {
    read: u64,
    tiles: BTreeMap<u64, Bytes>,
}

impl Inbox {
    pub fn put(&mut self, from: PodIndex, index: u64, tile: Bytes) -> Result<(), Breach> {
        let arrivals = self.0.entry(from).or_default();
        let credited = (arrivals.read..arrivals.read + LINK_TILES).contains(&index);
        if !credited || arrivals.tiles.insert(index, tile).is_some() {
            return Err(Breach(from, "a tile that it had no credit for"));
        }
        Ok(())
    }

    /// The next tile, and how many have then been read.
    fn take(&mut self, from: PodIndex) -> Option<(Bytes, u64)> {
        let arrivals = self.0.get_mut(&from)?;
        let tile = arrivals.tiles.remove(&arrivals.read)?;
        arrivals.read += 1;
        Some((tile, arrivals.read))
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
    received: Option<Bytes>,
    loans: SmallVec<[Loan; 2]>,
}

struct Computed {
    step: Step,
    /// For the next pod.
    wire: Bytes,
    /// For this pod's outputs.
    output: Bytes,
    /// Where both lie, if that is in a window.
    slot: Option<Slot>,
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
    last: Bytes,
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
        let (started, computed, last, credit) = Default::default();
        Self {
            group,
            flow,
            reduction,
            steps: steps.peekable(),
            started,
            computed,
            last,
            inbox,
            credit,
        }
    }

    pub fn credit(&mut self, from: PodIndex, read: u64) {
        if let Some(credit) = self.credit.get_mut(&from) {
            credit.read = read.clamp(credit.read, credit.sent);
        }
    }

    /// The pod whose credit or tile comes next.
    pub fn waits_for(&mut self) -> Option<PodIndex> {
        let delivery = self.computed.front().and_then(|computed| computed.step.send);
        delivery.or_else(|| self.steps.peek()?.receive)
    }

    /// `calls` are this pod's, in rank order.
    pub fn advance(&mut self, cx: &mut Context, calls: &mut [Open]) -> Result<Advance, Breach> {
        calls.iter_mut().for_each(|open| _ = open.moving_since.get_or_insert(cx.now));
        let mut moved = false;
        for _ in 0..STEPS_A_TURN {
            while self.deliver(cx, calls) || self.start(cx, calls)? {
                moved = true;
            }
            moved |= self.compute(cx, calls);
        }
        while self.deliver(cx, calls) {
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

    fn start(&mut self, cx: &mut Context, calls: &[Open]) -> Result<bool, Breach> {
        let Some(&step) = self.steps.peek() else { return Ok(false) };
        let streamed = || {
            let reads = |open: &&Open| step.read.is_some_and(|part| part.includes(open.rank));
            calls.iter().filter(reads).filter(|open| matches!(open.call.input, Input::Streamed))
        };
        if self.started.len() + self.computed.len() >= DEPTH || !have_room(cx, streamed()) {
            return Ok(false);
        }
        let mut received = None;
        if let Some(from) = step.receive {
            let Some((tile, read)) = self.inbox.take(from) else { return Ok(false) };
            if tile.len() != step.elements as usize * self.reduction.wire_bytes(!step.combines()) {
                return Err(Breach(from, "a tile of the wrong length"));
            }
            if read.is_multiple_of(CREDIT_TILES) {
                cx.send_in(self.group, from, GroupBody::Credit { flow: self.flow, read });
            }
            received = Some(tile);
        }
        let extent = step.read.map(|part| self.extent(&step, part));
        let loans = streamed()
            .filter_map(|open| {
                let slot = ask(cx, open, Direction::FromInput, extent?, None)?;
                Some(Loan { client: open.call.id.client, slot })
            })
            .collect();
        self.started.push_back(Started { step, received, loans });
        self.steps.next();
        Ok(true)
    }

    fn compute(&mut self, cx: &mut Context, calls: &[Open]) -> bool {
        let filled = |loan: &Loan| {
            cx.windows.get(&loan.client).is_some_and(|window| window.is_copied(&loan.slot))
        };
        let ready = |started: &mut Started| started.loans.iter().all(filled);
        let Some(started) = self.started.pop_front_if(ready) else { return false };
        let (step, slot, mut plain) = (started.step, self.keep(cx, calls, &started), None);
        self.last = match (&slot, started.received) {
            (Some(slot), received) => {
                let others = self.inputs(calls, &step, &started.loans).skip(1);
                for other in received.as_deref().map(Cow::from).into_iter().chain(others) {
                    slot.modify(|partial| self.reduction.merge(partial, &other));
                }
                slot.to_bytes()
            }
            (None, Some(tile)) if !step.combines() => tile,
            (None, received) => {
                let result = self.combine(calls, &step, received, &started.loans);
                // A result that other pods hold too must be rounded here as it was for them.
                if step.send.is_some() || step.carry {
                    self.reduction.pack(result).into()
                } else {
                    Bytes::clone(plain.insert(result.into()))
                }
            }
        };
        let unpacked =
            || self.reduction.unpack(&self.last).map_or_else(|| self.last.clone(), Bytes::from);
        let output = step.write.map(|_| plain.unwrap_or_else(unpacked)).unwrap_or_default();
        self.computed.push_back(Computed { step, wire: self.last.clone(), output, slot });
        true
    }

    /// The slot of the step's first input, if the result can be made there. It is then sent from
    /// there, and handed back to that rank, without a copy.
    fn keep(&self, cx: &mut Context, calls: &[Open], started: &Started) -> Option<Slot> {
        let (part, Loan { client, slot }) = (started.step.read?, started.loans.first()?);
        let first = calls.iter().find(|open| part.includes(open.rank))?;
        let fits = self.reduction.is_plain()
            && !started.step.carry
            && matches!(first.call.input, Input::Streamed);
        (fits && cx.windows.get_mut(client)?.keep(slot)).then(|| slot.clone())
    }

    /// What the step reads, in rank order.
    fn inputs<'a>(
        &self,
        calls: &'a [Open],
        step: &Step,
        loans: &'a [Loan],
    ) -> impl Iterator<Item = Cow<'a, [u8]>> + use<'a> {
        let read = step.read.map(|part| (part, self.extent(step, part)));
        let mut slots = loans.iter().map(|loan| loan.slot.as_ref());
        calls.iter().filter_map(move |open| {
            let (_, extent) = read.filter(|(part, _)| part.includes(open.rank))?;
            Some(match &open.call.input {
                Input::Owned(data) => extent.read(|at, len| &data[at..][..len]),
                Input::Shared(memory) => extent.read(|at, len| memory.read(at, len)),
                Input::Streamed => slots.next().expect("one loan for each streamed input").into(),
                Input::Nothing => return None,
            })
        })
    }

    fn combine(
        &self,
        calls: &[Open],
        step: &Step,
        received: Option<Bytes>,
        loans: &[Loan],
    ) -> Vec<u8> {
        // The received buffer is ours alone, so it becomes the result without a copy.
        let mut result =
            received.map(|tile| self.reduction.unpack(&tile).unwrap_or_else(|| tile.into()));
        if step.carry {
            let last =
                self.reduction.unpack(&self.last).map_or(Cow::from(&self.last[..]), Cow::from);
            match &mut result {
                Some(partial) => self.reduction.merge(partial, &last),
                None => result = Some(last.into_owned()),
            }
        }
        for input in self.inputs(calls, step, loans) {
            match &mut result {
                Some(partial) => self.reduction.fold(partial, &input),
                None => result = Some(self.reduction.lift(&input)),
            }
        }
        let result = result.expect("every step has a source");
        if step.finish { self.reduction.finish(result) } else { result }
    }

    fn deliver(&mut self, cx: &mut Context, calls: &mut [Open]) -> bool {
        let Some(Computed { step, wire, .. }) = self.computed.front_mut() else { return false };
        let mut moved = false;
        if let Some(to) = step.send {
            let credit = self.credit.entry(to).or_default();
            if credit.sent == credit.read + LINK_TILES {
                return false;
            }
            let body =
                Body::Group(self.group, GroupBody::Tile { flow: self.flow, index: credit.sent });
            cx.send_with(to, body, wire.clone());
            credit.sent += 1;
            (step.send, moved) = (None, true);
        }
        let computed = &self.computed[0];
        if let Some(part) = computed.step.write {
            let streamed = |open: &&Open| {
                open.gathered.is_none() && matches!(open.call.output, Output::Streamed)
            };
            if !have_room(cx, calls.iter().filter(|open| part.includes(open.rank)).filter(streamed))
            {
                return moved;
            }
            let extent = self.extent(&computed.step, part);
            for open in calls.iter_mut().filter(|open| part.includes(open.rank)) {
                write(cx, open, extent, computed);
            }
        }
        self.computed.pop_front();
        true
    }
}

fn have_room<'a>(cx: &Context, mut calls: impl Iterator<Item = &'a Open>) -> bool {
    let can_copy = |id: CallId| cx.windows.get(&id.client).is_some_and(|w| w.can_copy(id.number));
    calls.all(|open| can_copy(open.call.id))
}

/// Asks for a copy with `slot`, or else a free one. The client hears of it only when the host next
/// takes the events.
fn ask(
    cx: &mut Context,
    open: &Open,
    direction: Direction,
    extent: Extent,
    slot: Option<Slot>,
) -> Option<Slot> {
    let window = cx.windows.get_mut(&open.call.id.client)?;
    let slot = slot.unwrap_or_else(|| window.take(extent.len).expect("the window has room"));
    window.ask(&slot, cx.now);
    let copy = TileCopy {
        direction,
        stripes: extent.stripes,
        offset_bytes: extent.offset,
        len_bytes: extent.len,
        slot: slot.index(),
    };
    cx.events.push_back(Event::Copy(open.call.id, copy));
    Some(slot)
}

fn write(cx: &mut Context, open: &mut Open, extent: Extent, computed: &Computed) {
    let tile = &computed.output;
    match (&mut open.gathered, &open.call.output) {
        (Some(gathered), _) => {
            extent.stripes.scatter(extent.offset, tile, |at, run| {
                copy(&mut gathered[at..][..run.len()], run)
            });
        }
        (None, Output::Shared(memory)) => {
            extent.stripes.scatter(extent.offset, tile, |at, run| memory.write(at, run))
        }
        (None, Output::Streamed) => {
            let window = cx.windows.get(&open.call.id.client);
            let own = computed.slot.clone().filter(|slot| window.is_some_and(|w| w.owns(slot)));
            let is_there = own.is_some();
            let slot = ask(cx, open, Direction::ToOutput, extent, own).filter(|_| !is_there);
            slot.into_iter().for_each(|slot| slot.modify(|target| copy(target, tile)));
        }
        (None, Output::Nothing | Output::Returned { .. }) => {}
    }
}
