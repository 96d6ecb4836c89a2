//! The executor that runs every schedule.
//!
//! The steps of each strand pass through four stages, in order and several at a time:
//!
//! 1. A step *starts* once its chunk has arrived and it has a slot of each client that it streams
//!    from or to. Those clients are asked for the inputs that it reads.
//! 2. It is *launched* as a [`Task`] once they have copied those into their staging buffers, and
//!    the results that it recalls are there.
//! 3. It is *collected* once the task has run. The clients are asked to copy out the result.
//! 4. It is *delivered* once the next pod has given credit.

use std::{collections::VecDeque, iter::Peekable};

use paceline_core::{
    PodIndex, Reduction, copy,
    schedule::{CREDIT_CHUNKS, Schedule, Step, Steps, Strand, Window},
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
    links::{Link, Links},
    open::Open,
    task::{Computed, Extent, Lease, Outcome, Share, Sink, Source, Task},
};
use crate::{
    interface::{Input, Output},
    peers::{Peers, Violation},
};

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
    /// How many steps of a strand may be between start and delivery. The number is small so that
    /// their chunks stay in the cache, and so that one call cannot take a whole staging buffer.
    depth: usize,
    pipelines: SmallVec<[Pipeline; 1]>,
    /// How many steps have started that neither receive nor send.
    local_steps: u64,
    kept: Kept,
    lease: Lease,
    pub links: Links,
}

/// The steps of one strand, in their stages.
struct Pipeline {
    line: u8,
    steps: Peekable<Steps>,
    /// Each with the number that picks its lane.
    started: VecDeque<(u64, Box<Task>)>,
    launched: VecDeque<(Step, Outcome)>,
    /// Chunks that wait for credit.
    collected: VecDeque<(PodIndex, Payload)>,
}

impl Pipeline {
    fn new(Strand { line, steps }: Strand) -> Self {
        Self {
            line,
            steps: steps.peekable(),
            started: VecDeque::new(),
            launched: VecDeque::new(),
            collected: VecDeque::new(),
        }
    }

    fn under_way(&self) -> usize {
        self.started.len() + self.launched.len() + self.collected.len()
    }

    fn is_done(&mut self) -> bool {
        self.under_way() == 0 && self.steps.peek().is_none()
    }

    fn waits_for(&mut self) -> Option<PodIndex> {
        let delivery = self.collected.front().map(|(to, _)| *to);
        delivery.or_else(|| self.steps.peek()?.receive)
    }
}

impl Transfer {
    pub fn new(
        group: GroupId,
        flow: Flow,
        reduction: Reduction,
        schedule: Schedule,
        lanes: usize,
        links: Links,
    ) -> Self {
        Self {
            group,
            flow,
            reduction,
            depth: Window::LEAST.chains(lanes) as usize,
            pipelines: schedule.0.into_iter().map(Pipeline::new).collect(),
            local_steps: 0,
            lease: Lease::default(),
            kept: Kept::default(),
            links,
        }
    }

    /// Returns a pod whose credit or chunk the transfer needs next.
    pub fn waits_for(&mut self) -> Option<PodIndex> {
        self.pipelines.iter_mut().find_map(Pipeline::waits_for)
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
        for strand in 0..self.pipelines.len() {
            while self.collect(strand, clients, calls)
                || self.deliver(strand, peers)
                || self.start(strand, clients, peers, calls)?
                || self.launch(strand, clients)
            {
                moved = true;
            }
        }
        // The strands share the slots of the staging buffers, so they take turns at going first.
        self.pipelines.rotate_left(usize::from(moved));
        Ok(match (self.pipelines.iter_mut().all(Pipeline::is_done), moved) {
            (true, _) => Advance::Done,
            (false, true) => Advance::Moved,
            (false, false) => Advance::Blocked,
        })
    }

    fn start(
        &mut self,
        strand: usize,
        clients: &mut Clients,
        peers: &mut Peers,
        calls: &[Open],
    ) -> Result<bool, Violation> {
        let pipeline = &mut self.pipelines[strand];
        let (line, is_full) = (pipeline.line, pipeline.under_way() >= self.depth);
        let Some(step) = pipeline.steps.peek() else { return Ok(false) };
        let is_awaited = step.receive.is_some_and(|pod| !self.links.has_next(Link { pod, line }));
        if is_awaited || is_full {
            return Ok(false);
        }
        let Some(shares) = shares(&self.reduction, clients, calls, step) else { return Ok(false) };
        let step = pipeline.steps.next().expect("it has just been seen");
        let mut received = None;
        // A chunk is computed on the lane that sends it, or else on the one that it came by.
        let mut number = self.local_steps;
        if let Some(pod) = step.receive
            && let Some((chunk, read)) = self.links.take(Link { pod, line })
        {
            if chunk.len() != self.reduction.wire_bytes(step.elements as usize, !step.combines()) {
                return Err(Violation(pod, "a chunk of the wrong length"));
            }
            if read.is_multiple_of(CREDIT_CHUNKS) {
                peers.send_in(self.group, pod, GroupBody::Credit { flow: self.flow, line, read });
            }
            (received, number) = (Some(chunk), read - 1);
        }
        if let Some(pod) = step.send {
            number = self.links.plan(Link { pod, line });
        }
        self.local_steps += u64::from(step.receive.or(step.send).is_none());
        for Share { call, source, slot, .. } in &shares {
            if let (Source::Slot, Some(slot), Some(part)) = (source, slot, step.read) {
                let extent = Extent::new(&self.reduction, &step, part);
                clients.request_copy(*call, extent.copy(Direction::FromInput, slot.id()));
            }
        }
        let mut task = Task::new(self.reduction, step, received, shares, &self.lease);
        if self.reduction.takes_residual() {
            task.residual = calls.iter().find_map(|open| open.call.residual.clone());
        }
        pipeline.started.push_back((number, Box::new(task)));
        Ok(true)
    }

    fn launch(&mut self, strand: usize, clients: &mut Clients) -> bool {
        let pipeline = &mut self.pipelines[strand];
        let is_filled = |share: &Share| {
            let staging = clients.staging(share.call.client);
            share.slot.as_ref().is_none_or(|slot| staging.is_some_and(|s| s.is_copied(slot.id())))
        };
        let is_ready = |(_, task): &mut (u64, Box<Task>)| {
            task.shares.iter().all(is_filled) && self.kept.has(&task.step.recall)
        };
        let Some((number, mut task)) = pipeline.started.pop_front_if(is_ready) else {
            return false;
        };
        task.recalled = self.kept.recall(&task.step.recall);
        if task.recalled.is_none() && self.reduction.works_in_place() {
            task.in_place = keep_first_slot(clients, &task.shares);
        }
        pipeline.launched.push_back((task.step.clone(), task.outcome.clone()));
        if task.step.combines() || task.step.write.is_some() {
            clients.request_task(number, task);
        } else {
            // It only passes a chunk on, which is less work than handing it to a lane.
            task.run();
        }
        true
    }

    fn collect(&mut self, strand: usize, clients: &mut Clients, calls: &mut [Open]) -> bool {
        let pipeline = &mut self.pipelines[strand];
        let Some((step, outcome)) = pipeline.launched.front() else { return false };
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
        pipeline.collected.extend(step.send.map(|to| (to, wire)));
        pipeline.launched.pop_front();
        true
    }

    fn deliver(&mut self, strand: usize, peers: &mut Peers) -> bool {
        let Pipeline { line, ref mut collected, .. } = self.pipelines[strand];
        let Some(&(pod, _)) = collected.front() else { return false };
        let Some(index) = self.links.spend(Link { pod, line }) else { return false };
        let (_, wire) = collected.pop_front().expect("it has just been seen");
        let body = GroupBody::Chunk { flow: self.flow, line, index };
        peers.send_with(pod, Body::Group(self.group, body), wire);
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
