//! What every part of the engine shares: the time, the way out, and the state of the local ranks.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;
use paceline_core::{ArraySpec, PodIndex, Rank};
use paceline_protocol::{
    Epoch, Fault, FaultKind, GroupId, LocalRank, Operation, Reply, limits,
    peer::{Body, Frame, GroupBody},
};
use rustc_hash::FxHashMap;

use crate::{
    CallId, ClientId, Event, Output,
    budget::{Budget, Held, Holdings},
    call::Open,
    contacts::Contacts,
    recorder::Recorder,
    window::Window,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Life {
    /// It waits to be started.
    Due,
    Running,
    Ended,
}

#[derive(Debug)]
pub struct RankState {
    pub open_calls: usize,
    /// When one of its calls last began or ended.
    pub active_at: Option<Instant>,
    /// An error that it has made no call since, and passes on if it now leaves.
    pub last_fault: Option<Fault>,
    pub life: Life,
    /// Its process has been in no epoch, so its calls wait for the next.
    pub is_new: bool,
    /// Its process has called `agree`.
    pub agrees: bool,
    /// The job's restarts, as far as it has taken part in them. Ranks that fail in one epoch all
    /// count on from the same number, so together they use one restart.
    pub restarts: u32,
    /// Its last process made no call, so the next may do its work even if no epoch can follow.
    pub needs_no_epoch: bool,
}

impl RankState {
    pub fn new() -> Self {
        let (open_calls, active_at, last_fault, agrees, restarts, needs_no_epoch) =
            Default::default();
        Self {
            open_calls,
            active_at,
            last_fault,
            life: Life::Due,
            is_new: true,
            agrees,
            restarts,
            needs_no_epoch,
        }
    }

    /// Returns its restart count.
    pub fn start(&mut self, jobs_restarts: u32) -> u32 {
        (self.life, self.restarts) = (Life::Running, self.restarts.max(jobs_restarts));
        self.restarts
    }

    pub fn restart(&mut self) {
        let (restarts, needs_no_epoch) = (self.restarts + 1, self.active_at.is_none());
        *self = Self { open_calls: self.open_calls, restarts, needs_no_epoch, ..Self::new() };
    }
}

pub struct Context {
    pub now: Instant,
    pub pod: PodIndex,
    pub epoch: Epoch,
    /// This pod's, in the world.
    pub first_rank: Rank,
    pub recorder: Recorder,
    pub events: VecDeque<Event>,
    pub ranks: Vec<RankState>,
    pub windows: FxHashMap<ClientId, Window>,
    pub budget: Budget,
    pub holdings: Holdings,
    pub contacts: Contacts,
    /// What this pod's ranks say of joiners in `agree`.
    pub joiners: u32,
}

impl Context {
    pub fn local_ranks(&self) -> impl Iterator<Item = LocalRank> + use<> {
        (0..self.ranks.len() as u32).map(LocalRank)
    }

    pub fn send(&mut self, to: PodIndex, body: Body) {
        self.send_with(to, body, Bytes::new());
    }

    pub fn send_in(&mut self, group: GroupId, to: PodIndex, body: GroupBody) {
        self.send(to, Body::Group(group, body));
    }

    pub fn send_with(&mut self, to: PodIndex, body: Body, payload: Bytes) {
        self.contacts.add(to);
        self.events.push_back(Event::Send(to, Frame { epoch: self.epoch, body, payload }));
    }

    /// Counts something that a peer sent before it could be used.
    pub fn hold(&self, from: PodIndex, bytes: usize) -> Result<Held, Breach> {
        self.holdings.hold(bytes).ok_or(Breach(from, "more early data than the budget allows"))
    }

    /// Gives a sender its budget back for an early message that has been taken or dropped.
    pub fn refund(&mut self, sender: PodIndex, data: &Bytes) {
        let cost = crate::budget::cost(data.len());
        if sender == self.pod {
            self.budget.refunded(sender, cost);
        } else if let Some(bytes) = self.budget.owe(sender, cost) {
            self.send(sender, Body::Refund { bytes });
        }
    }

    /// Whether the caller owes copies and has stopped making them.
    pub fn has_stopped(&self, open: &Open) -> bool {
        let CallId { client, number } = open.call.id;
        self.windows.get(&client).is_some_and(|window| window.has_stopped(number, self.now))
    }

    /// The epoch and the world rank that a call belongs to.
    pub fn place(&self, open: &Open) -> (Epoch, Rank) {
        (self.epoch, Rank(self.first_rank.0 + open.call.local_rank.0))
    }

    pub fn finish(&mut self, open: Open, mut result: Result<Reply, Fault>) {
        let outcome = result.as_ref().map(drop).map_err(|fault| fault.kind);
        self.recorder.record(&open, self.place(&open), outcome, self.now);
        let (rank, operation) =
            (&mut self.ranks[open.call.local_rank.index()], &open.call.operation);
        if let Some(fault) = result.as_mut().err().filter(|fault| !fault.is_refusal()) {
            rank.last_fault = Some(fault.clone());
            // A loss ends calls of all kinds, so its verdict cannot name this one.
            if fault.kind == FaultKind::PeerLost
                && !matches!(operation, Operation::Join | Operation::Regroup)
            {
                fault.name_call(operation);
            }
        }
        (rank.open_calls, rank.active_at) = (rank.open_calls - 1, Some(self.now));
        if let Some(window) = self.windows.get_mut(&open.call.id.client) {
            window.held.remove(&open.call.id.number);
        }
        self.events.push_back(Event::Finished(open.call.id, result));
    }

    /// Readies a call's output, now that its size is known, for a transfer to write.
    pub fn expect_output(&mut self, open: &mut Open, array: &ArraySpec) {
        let fits = match &mut open.call.output {
            Output::Returned { reserve } => reserve(array.bytes()),
            Output::Streamed => array.bytes() <= limits::INLINE_BYTES,
            Output::Nothing | Output::Shared(_) => return,
        };
        if fits {
            open.gathered = Some(vec![0; array.bytes() as usize]);
        } else if matches!(open.call.output, Output::Streamed) {
            self.events.push_back(Event::Output(open.call.id, array.clone()));
        }
    }

    /// Ends a call whose output a transfer has written.
    pub fn finish_written(&mut self, mut open: Open, array: &ArraySpec, sender: Option<Rank>) {
        let data = open.gathered.take().map(Bytes::from);
        let result = match open.call.output {
            Output::Nothing => Ok(Reply::Nothing),
            Output::Returned { .. } if data.is_none() => Err(Fault::limit(format!(
                "there is no room for the result, {array}: a reply may hold {} GiB, and a pod's \
                 unfinished requests and replies {} GiB in all; use a client library",
                limits::BODY_BYTES >> 30,
                limits::ALL_BODIES_BYTES >> 30
            ))),
            _ => Ok(Reply::Array { array: array.clone(), sender, data }),
        };
        self.finish(open, result);
    }

    /// Ends a call whose small output arrived whole.
    pub fn finish_whole(
        &mut self,
        open: Open,
        array: &ArraySpec,
        sender: Option<Rank>,
        data: &Bytes,
    ) {
        let reply = |data| Reply::Array { array: array.clone(), sender, data };
        let reply = match &open.call.output {
            Output::Nothing => Reply::Nothing,
            Output::Shared(memory) => {
                memory.write(0, data);
                reply(None)
            }
            Output::Returned { .. } | Output::Streamed => reply(Some(data.clone())),
        };
        self.finish(open, Ok(reply));
    }
}

/// A peer that broke the protocol, and what it sent.
#[derive(Debug, Clone, Copy)]
pub struct Breach(pub PodIndex, pub &'static str);

/// What stops a group.
#[derive(Debug)]
pub enum Trouble {
    Breach(Breach),
    /// A verdict that every pod of the group reaches by itself.
    Common(Fault),
    /// A verdict that the other pods must be told.
    News(Fault),
}

impl From<Breach> for Trouble {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}
