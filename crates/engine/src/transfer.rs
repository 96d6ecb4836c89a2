//! The one executor, which runs any schedule.
//!
//! Steps pass three stages, in order and several at a time:
//!
//! 1. *Start*, once its tile has arrived: ask the clients for the inputs that it reads.
//! 2. *Compute*, once they have copied them.
//! 3. *Deliver*, once the next pod has credit and the clients' windows have room.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
};

use bytes::Bytes;
use paceline_core::{
    PodIndex, Reduction,
    schedule::{LINK_TILES, Part, Step, Steps},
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

/// Steps between start and delivery. Half a window, so that one call cannot take all of it.
const DEPTH: usize = 8;
/// Steps computed in one turn, so that a long reduction delays no heartbeat and no other call.
const STEPS_A_TURN: usize = 2;
/// Tiles read before the sender is told.
const CREDIT_TILES: u64 = LINK_TILES / 4;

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
    computed: VecDeque<(Step, Bytes)>,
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
        let delivery = self.computed.front().and_then(|(step, _)| step.send);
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

    /// The offset and length, in bytes, of a step's part of an array.
    fn extent(&self, step: &Step, part: Part) -> (u64, usize) {
        let element_bytes = self.reduction.element_bytes() as u64;
        (part.offset_elements * element_bytes, (step.elements * element_bytes) as usize)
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
            let element_bytes = if step.combines() {
                self.reduction.partial_bytes()
            } else {
                self.reduction.element_bytes()
            };
            if tile.len() != step.elements as usize * element_bytes {
                return Err(Breach(from, "a tile of the wrong length"));
            }
            if read.is_multiple_of(CREDIT_TILES) {
                cx.send_in(self.group, from, GroupBody::Credit { flow: self.flow, read });
            }
            received = Some(tile);
        }
        let extent = step.read.map(|part| self.extent(&step, part)).unwrap_or_default();
        let loans = streamed().map(|open| ask(cx, open, Direction::FromInput, extent)).collect();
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
        self.last = match received {
            Some(tile) if !step.combines() => tile,
            received => self.combine(cx, calls, &step, received, &loans).into(),
        };
        release(cx, &loans);
        self.computed.push_back((step, self.last.clone()));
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
        let mut result: Option<Vec<u8>> = received.map(Vec::from);
        match &mut result {
            Some(partial) if step.carry => self.reduction.merge(partial, &self.last),
            None if step.carry => result = Some(self.last.to_vec()),
            _ => {}
        }
        if let Some(part) = step.read {
            let (offset, len) = self.extent(step, part);
            let mut slots = loans.iter().map(|loan| cx.windows[&loan.client].read(loan.slot, len));
            for open in calls.iter().filter(|open| part.includes(open.rank)) {
                let input = match &open.call.input {
                    Input::Owned(data) => &data[offset as usize..][..len],
                    Input::Shared(memory) => memory.read(offset as usize, len),
                    Input::Streamed => slots.next().expect("one loan for each streamed input"),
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
        let Some((step, tile)) = self.computed.front_mut() else { return false };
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
        let (step, tile) = (*step, tile.clone());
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

fn ask(cx: &mut Context, open: &Open, direction: Direction, extent: (u64, usize)) -> Loan {
    let client = open.call.id.client;
    let taken = cx.windows.get_mut(&client).and_then(|window| window.ask(cx.now));
    let (slot, ticket) = taken.expect("the window has room");
    let copy = TileCopy { direction, offset_bytes: extent.0, len_bytes: extent.1, slot };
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

fn write(cx: &mut Context, open: &mut Open, extent: (u64, usize), tile: &[u8]) {
    match (&mut open.gathered, &mut open.call.output) {
        (Some(gathered), _) => gathered[extent.0 as usize..][..extent.1].copy_from_slice(tile),
        (None, Output::Shared(memory)) => memory.write(extent.0 as usize, tile),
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
