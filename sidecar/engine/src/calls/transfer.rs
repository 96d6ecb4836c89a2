//! The executor that runs every schedule.
//!
//! Steps pass through four stages, in order and several at a time:
//!
//! 1. A step *starts* once its chunk has arrived and it has a slot of each client that it streams
//!    from or to. Those clients are asked for the inputs that it reads.
//! 2. It is *launched* as a [`Task`] once they have copied those into their staging buffers, and
//!    the results that it recalls are there.
//! 3. It is *collected* once the task has run. The clients are asked to copy out the result.
//! 4. It is *delivered* once the next pod has given credit.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
};

use paceline_core::{
    PodIndex, Reduction, copy,
    schedule::{self, CREDIT_CHUNKS, LINK_CHUNKS, Step, Steps},
};
use paceline_protocol::{
    GroupId,
    peer::{Body, Flow, GroupBody, Payload},
    session::Direction,
};
use smallvec::SmallVec;

use super::{
    clients::Clients,
    kept::Kept,
    open::Open,
    task::{Computed, Extent, Lease, Outcome, Share, Sink, Source, Task},
};
use crate::{
    interface::{Input, Output},
    peers::{Peers, Violation},
};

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

    fn has_next(&self, from: PodIndex) -> bool {
        self.0.get(&from).is_some_and(|arrivals| arrivals.chunks.contains_key(&arrivals.read))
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
    /// The chunks of steps that have started.
    planned: u64,
    sent: u64,
    read: u64,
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
    /// How many steps may be between start and delivery. The number is small so that their chunks
    /// stay in the cache, and so that one call cannot take a whole staging buffer.
    depth: usize,
    /// Each with the number that picks its lane.
    started: VecDeque<(u64, Box<Task>)>,
    launched: VecDeque<(Step, Outcome)>,
    /// Chunks that wait for credit.
    collected: VecDeque<(PodIndex, Payload)>,
    /// How many steps have started that neither receive nor send.
    local_steps: u64,
    kept: Kept,
    lease: Lease,
    pub inbox: Inbox,
    credit: BTreeMap<PodIndex, Credit>,
}

impl Transfer {
    pub fn new(
        group: GroupId,
        flow: Flow,
        reduction: Reduction,
        steps: Steps,
        lanes: usize,
        inbox: Inbox,
    ) -> Self {
        Self {
            group,
            flow,
            reduction,
            steps: steps.peekable(),
            depth: schedule::chains(lanes) as usize,
            started: VecDeque::new(),
            launched: VecDeque::new(),
            collected: VecDeque::new(),
            local_steps: 0,
            lease: Lease::default(),
            kept: Kept::default(),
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
        let delivery = self.collected.front().map(|(to, _)| *to);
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
        while self.collect(clients, calls)
            || self.deliver(peers)
            || self.start(clients, peers, calls)?
            || self.launch(clients)
        {
            moved = true;
        }
        Ok(match (self.under_way() == 0 && self.steps.peek().is_none(), moved) {
            (true, _) => Advance::Done,
            (false, true) => Advance::Moved,
            (false, false) => Advance::Blocked,
        })
    }

    fn under_way(&self) -> usize {
        self.started.len() + self.launched.len() + self.collected.len()
    }

    fn start(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        calls: &[Open],
    ) -> Result<bool, Violation> {
        let is_full = self.under_way() >= self.depth;
        let Some(step) = self.steps.peek() else { return Ok(false) };
        let is_awaited = step.receive.is_some_and(|from| !self.inbox.has_next(from));
        if is_awaited || is_full {
            return Ok(false);
        }
        let Some(shares) = shares(&self.reduction, clients, calls, step) else { return Ok(false) };
        let step = self.steps.next().expect("it has just been seen");
        let mut received = None;
        // A chunk is computed on the lane that sends it, or else on the one that it came by.
        let mut number = self.local_steps;
        if let Some(from) = step.receive
            && let Some((chunk, read)) = self.inbox.take(from)
        {
            if chunk.len() != step.elements as usize * self.reduction.wire_bytes(!step.combines()) {
                return Err(Violation(from, "a chunk of the wrong length"));
            }
            if read.is_multiple_of(CREDIT_CHUNKS) {
                peers.send_in(self.group, from, GroupBody::Credit { flow: self.flow, read });
            }
            (received, number) = (Some(chunk), read - 1);
        }
        if let Some(to) = step.send {
            let credit = self.credit.entry(to).or_default();
            number = credit.planned;
            credit.planned += 1;
        }
        self.local_steps += u64::from(step.receive.or(step.send).is_none());
        for Share { call, source, slot, .. } in &shares {
            if let (Source::Slot, Some(slot), Some(part)) = (source, slot, step.read) {
                let extent = Extent::new(&self.reduction, &step, part);
                clients.request_copy(*call, extent.copy(Direction::FromInput, slot.id()));
            }
        }
        let task = Task::new(self.reduction, step, received, shares, &self.lease);
        self.started.push_back((number, Box::new(task)));
        Ok(true)
    }

    fn launch(&mut self, clients: &mut Clients) -> bool {
        let is_filled = |share: &Share| {
            let staging = clients.staging(share.call.client);
            share.slot.as_ref().is_none_or(|slot| staging.is_some_and(|s| s.is_copied(slot.id())))
        };
        let is_ready = |(_, task): &mut (u64, Box<Task>)| {
            task.shares.iter().all(is_filled) && self.kept.has(&task.step.recall)
        };
        let Some((number, mut task)) = self.started.pop_front_if(is_ready) else { return false };
        task.recalled = self.kept.recall(&task.step.recall);
        if task.recalled.is_none() && self.reduction.works_in_place() {
            task.in_place = keep_first_slot(clients, &task.shares);
        }
        self.launched.push_back((task.step.clone(), task.outcome.clone()));
        if task.step.combines() || task.step.write.is_some() {
            clients.request_task(number, task);
        } else {
            // It only passes a chunk on, which is less work than handing it to a lane.
            task.run();
        }
        true
    }

    fn collect(&mut self, clients: &mut Clients, calls: &mut [Open]) -> bool {
        let Some((step, outcome)) = self.launched.front() else { return false };
        let Some(Computed { wire, output, filled }) = outcome.replace(None) else { return false };
        if let Some(part) = step.write {
            let extent = Extent::new(&self.reduction, step, part);
            for (call, slot) in filled {
                clients.request_copy(call, extent.copy(Direction::ToOutput, &slot));
            }
            let writers = calls.iter_mut().filter(|open| part.includes(open.rank));
            for gathered in writers.filter_map(|open| open.gathered.as_mut()) {
                extent.scatter(&output, |at, run| copy(&mut gathered[at..][..run.len()], run));
            }
        }
        self.kept.offer(step, &wire);
        self.collected.extend(step.send.map(|to| (to, wire)));
        self.launched.pop_front();
        true
    }

    fn deliver(&mut self, peers: &mut Peers) -> bool {
        let Some(&(to, _)) = self.collected.front() else { return false };
        let credit = self.credit.entry(to).or_default();
        let has_credit = credit.sent < credit.read + LINK_CHUNKS;
        let Some((_, wire)) = self.collected.pop_front_if(|_| has_credit) else { return false };
        let body = GroupBody::Chunk { flow: self.flow, index: credit.sent };
        peers.send_with(to, Body::Group(self.group, body), wire);
        credit.sent += 1;
        true
    }
}

/// Returns `None`, and takes no slot, unless every client has one to spare.
fn shares(
    reduction: &Reduction,
    clients: &mut Clients,
    calls: &[Open],
    step: &Step,
) -> Option<SmallVec<[Share; 2]>> {
    let len = step.elements as usize * reduction.element_bytes();
    let share = |open: &Open| {
        let [reads, writes] =
            [step.read, step.write].map(|part| part.is_some_and(|p| p.includes(open.rank)));
        let source = match &open.call.input {
            Input::Owned(data) if reads => Source::Owned(data.clone()),
            Input::Shared(region) if reads => Source::Shared(region.clone()),
            Input::Streamed if reads => Source::Slot,
            _ => Source::Nothing,
        };
        let sink = match &open.call.output {
            Output::Shared(region) if writes => Sink::Shared(region.clone()),
            Output::Streamed if writes && open.gathered.is_none() => Sink::Slot,
            _ => Sink::Nothing,
        };
        let call = open.call.id;
        let slot = if matches!(source, Source::Slot) || matches!(sink, Sink::Slot) {
            Some(clients.staging_mut(call.client)?.take(call.number, len)?)
        } else {
            None
        };
        Some(Share { call, source, sink, slot })
    };
    calls.iter().map(share).collect()
}

/// Keeps the slot of the step's first input for the result, if it has one and that can be spared.
/// Returns the position of its share.
fn keep_first_slot(clients: &mut Clients, shares: &[Share]) -> Option<usize> {
    let first = shares.iter().position(|share| !matches!(share.source, Source::Nothing))?;
    let Share { call, source: Source::Slot, slot: Some(slot), .. } = &shares[first] else {
        return None;
    };
    clients.staging_mut(call.client)?.keep(slot.id()).then_some(first)
}
