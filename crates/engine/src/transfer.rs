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
    PodIndex, Reduction, Stripes,
    schedule::{CREDIT_TILES, LINK_TILES, Part, Step, Steps},
};
use paceline_protocol::{
    GroupId,
    peer::{Body, Flow, GroupBody},
    session::{Direction, TileCopy},
};
use smallvec::SmallVec;

use crate::{
    ClientId, Event, Input, Output,
    call::Open,
    context::{Breach, Context},
};

/// Steps between start and delivery. Few, so that they stay in the cache, and so that one call
/// cannot take a whole window.
const DEPTH: usize = 4;
/// Steps computed in one turn, so that a long reduction delays no heartbeat and no other call.
const STEPS_A_TURN: usize = 2;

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
    slot: usize,
    ticket: u64,
}

struct Started {
    step: Step,
    received: Option<Bytes>,
    loans: SmallVec<[Loan; 2]>,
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
    /// With the tile for the next pod, and the tile for this pod's outputs.
    computed: VecDeque<(Step, Bytes, Bytes)>,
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
        let delivery = self.computed.front().and_then(|(step, ..)| step.send);
        delivery.or_else(|| self.steps.peek()?.receive)
    }

    /// `calls` are this pod's, in rank order.
    pub fn advance(&mut self, cx: &mut Context, calls: &mut [Open]) -> Result<Advance, Breach> {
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

    /// Frees the slots of a transfer that will not finish.
    pub fn abandon(self, cx: &mut Context) {
        self.started.into_iter().for_each(|started| release(cx, &started.loans));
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
            .filter_map(|open| Some(ask(cx, open, Direction::FromInput, extent?)))
            .collect();
        self.started.push_back(Started { step, received, loans });
        self.steps.next();
        Ok(true)
    }

    fn compute(&mut self, cx: &mut Context, calls: &[Open]) -> bool {
        let filled =
            |loan: &Loan| cx.windows.get(&loan.client).is_some_and(|w| w.is_done(loan.ticket));
        let ready = |started: &mut Started| started.loans.iter().all(filled);
        let Some(Started { step, received, loans }) = self.started.pop_front_if(ready) else {
            return false;
        };
        let mut plain = None;
        self.last = match received {
            Some(tile) if !step.combines() => tile,
            received => {
                let result = self.combine(cx, calls, &step, received, &loans);
                // A result that other pods hold too must be rounded here as it was for them.
                if step.send.is_some() || step.carry {
                    self.reduction.pack(result).into()
                } else {
                    Bytes::clone(plain.insert(result.into()))
                }
            }
        };
        release(cx, &loans);
        let unpacked =
            || self.reduction.unpack(&self.last).map_or_else(|| self.last.clone(), Bytes::from);
        let output = step.write.map(|_| plain.unwrap_or_else(unpacked)).unwrap_or_default();
        self.computed.push_back((step, self.last.clone(), output));
        true
    }

    fn combine(
        &self,
        cx: &Context,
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
        if let Some(part) = step.read {
            let extent = self.extent(step, part);
            let mut slots =
                loans.iter().map(|loan| cx.windows[&loan.client].read(loan.slot, extent.len));
            for open in calls.iter().filter(|open| part.includes(open.rank)) {
                let input = &match &open.call.input {
                    Input::Owned(data) => extent.read(|at, len| &data[at..][..len]),
                    Input::Shared(memory) => extent.read(|at, len| memory.read(at, len)),
                    Input::Streamed => {
                        slots.next().expect("one loan for each streamed input").into()
                    }
                    Input::Nothing => continue,
                };
                match &mut result {
                    Some(partial) => self.reduction.fold(partial, input),
                    None => result = Some(self.reduction.lift(input)),
                }
            }
        }
        let result = result.expect("every step has a source");
        if step.finish { self.reduction.finish(result) } else { result }
    }

    fn deliver(&mut self, cx: &mut Context, calls: &mut [Open]) -> bool {
        let Some((step, tile, output)) = self.computed.front_mut() else { return false };
        let mut moved = false;
        if let Some(to) = step.send {
            let credit = self.credit.entry(to).or_default();
            if credit.sent == credit.read + LINK_TILES {
                return false;
            }
            let body =
                Body::Group(self.group, GroupBody::Tile { flow: self.flow, index: credit.sent });
            cx.send_with(to, body, tile.clone());
            credit.sent += 1;
            (step.send, moved) = (None, true);
        }
        let (step, tile) = (*step, output.clone());
        if let Some(part) = step.write {
            let streamed = |open: &&Open| {
                open.gathered.is_none() && matches!(open.call.output, Output::Streamed)
            };
            if !have_room(cx, calls.iter().filter(|open| part.includes(open.rank)).filter(streamed))
            {
                return moved;
            }
            let extent = self.extent(&step, part);
            for open in calls.iter_mut().filter(|open| part.includes(open.rank)) {
                write(cx, open, extent, &tile);
            }
        }
        self.computed.pop_front();
        true
    }
}

fn have_room<'a>(cx: &Context, mut calls: impl Iterator<Item = &'a Open>) -> bool {
    calls.all(|open| cx.windows.get(&open.call.id.client).is_some_and(|window| window.has_room()))
}

fn ask(cx: &mut Context, open: &Open, direction: Direction, extent: Extent) -> Loan {
    let client = open.call.id.client;
    let taken = cx.windows.get_mut(&client).and_then(|window| window.ask(cx.now));
    let (slot, ticket) = taken.expect("the window has room");
    let copy = TileCopy {
        direction,
        stripes: extent.stripes,
        offset_bytes: extent.offset,
        len_bytes: extent.len,
        slot,
    };
    cx.events.push_back(Event::Copy(open.call.id, copy));
    Loan { client, slot, ticket }
}

fn release(cx: &mut Context, loans: &[Loan]) {
    for loan in loans {
        if let Some(window) = cx.windows.get_mut(&loan.client) {
            window.release(loan.slot, loan.ticket);
        }
    }
}

fn write(cx: &mut Context, open: &mut Open, extent: Extent, tile: &[u8]) {
    match (&mut open.gathered, &mut open.call.output) {
        (Some(gathered), _) => {
            extent.stripes.scatter(extent.offset, tile, |at, run| {
                gathered[at..][..run.len()].copy_from_slice(run)
            });
        }
        (None, Output::Shared(memory)) => {
            extent.stripes.scatter(extent.offset, tile, |at, run| memory.write(at, run))
        }
        (None, Output::Streamed) => {
            // The client hears of the copy only when the host next takes the events.
            let loan = ask(cx, open, Direction::ToOutput, extent);
            if let Some(window) = cx.windows.get_mut(&loan.client) {
                window.write(loan.slot, tile);
                window.release(loan.slot, loan.ticket);
            }
        }
        (None, Output::Nothing | Output::Returned { .. }) => {}
    }
}
