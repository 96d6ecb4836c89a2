//! The engine's dealings with this pod's ranks: their staging buffers, and the ends of their calls.
//!
//! Every call begins in [`Clients::open`] and ends in [`Clients::finish`], which keeps the counts
//! of open calls and the flight recorder exact.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use paceline_core::{ArraySpec, Rank};
use paceline_protocol::{
    Epoch, Fault, FaultKind, LocalRank, Operation, Reply, limits, session::ChunkCopy,
};
use rustc_hash::FxHashMap;

use super::{open::Open, recorder::Recorder, staging::StagingBuffer, task::Task};
use crate::interface::{Call, CallId, ClientId, Event, Output};

/// What is known of one rank from its calls.
#[derive(Debug, Default)]
pub struct Activity {
    pub open_calls: usize,
    /// When one of its calls last began or ended. `None` if its process has made no call.
    pub active_at: Option<Instant>,
    /// The error that its last call ended with. If the rank now leaves, the other ranks are told
    /// this error instead of blaming the rank.
    pub last_fault: Option<Fault>,
    /// Whether its process has called `agree`.
    pub agrees: bool,
}

pub struct Clients {
    now: Instant,
    epoch: Epoch,
    /// The world rank of this pod's first rank.
    first_rank: Rank,
    joiners: u32,
    ranks: Vec<Activity>,
    staging_buffers: FxHashMap<ClientId, StagingBuffer>,
    recorder: Recorder,
    events: VecDeque<Event>,
}

impl Clients {
    pub fn new(ranks: u32, records: bool, now: Instant) -> Self {
        Self {
            now,
            epoch: Epoch::default(),
            first_rank: Rank(0),
            joiners: 0,
            ranks: (0..ranks).map(|_| Activity::default()).collect(),
            staging_buffers: FxHashMap::default(),
            recorder: Recorder::new(ranks, records, now),
            events: VecDeque::new(),
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        self.recorder.tick(now);
    }

    /// The time of the last tick.
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    pub fn begin_epoch(&mut self, epoch: Epoch, first_rank: Rank) {
        self.epoch = epoch;
        self.first_rank = first_rank;
        for rank in &mut self.ranks {
            rank.last_fault = None;
        }
    }

    /// Returns the current epoch, and a local rank's world rank in it.
    pub fn place(&self, local: LocalRank) -> (Epoch, Rank) {
        (self.epoch, Rank(self.first_rank.0 + local.0))
    }

    /// How many pods wait to join. This pod's ranks report the number in `agree`.
    pub fn joiners(&self) -> u32 {
        self.joiners
    }

    pub fn set_joiners(&mut self, joiners: u32) {
        self.joiners = joiners;
    }

    /// The activity of each local rank, in order.
    pub fn ranks(&self) -> &[Activity] {
        &self.ranks
    }

    pub fn rank(&self, local: LocalRank) -> &Activity {
        &self.ranks[local.index()]
    }

    pub fn set_last_fault(&mut self, local: LocalRank, fault: Fault) {
        self.ranks[local.index()].last_fault = Some(fault);
    }

    /// Forgets what a rank's process did, because a new process takes its place.
    pub fn restart_rank(&mut self, local: LocalRank) {
        let rank = &mut self.ranks[local.index()];
        *rank = Activity { open_calls: rank.open_calls, ..Activity::default() };
    }

    pub fn connect(&mut self, client: ClientId, staging: StagingBuffer) {
        self.staging_buffers.insert(client, staging);
    }

    pub fn disconnect(&mut self, client: ClientId) {
        self.staging_buffers.remove(&client);
    }

    pub fn staging(&self, client: ClientId) -> Option<&StagingBuffer> {
        self.staging_buffers.get(&client)
    }

    pub fn staging_mut(&mut self, client: ClientId) -> Option<&mut StagingBuffer> {
        self.staging_buffers.get_mut(&client)
    }

    /// Asks the client for a copy. It learns of that only when the event loop next polls.
    pub fn request_copy(&mut self, call: CallId, copy: ChunkCopy) {
        if let Some(staging) = self.staging_buffers.get_mut(&call.client) {
            staging.count_request(copy.slot, self.now);
            self.events.push_back(Event::Copy(call, copy));
        }
    }

    pub fn request_task(&mut self, number: u64, task: Box<Task>) {
        self.events.push_back(Event::Compute(number, task));
    }

    /// Whether the caller has been asked for copies and has stopped making them.
    pub fn has_stopped(&self, open: &Open) -> bool {
        let CallId { client, number } = open.call.id;
        self.staging(client).is_some_and(|staging| staging.has_stopped(number, self.now))
    }

    pub fn open(&mut self, call: Call, timeout: Duration) -> Open {
        let rank = &mut self.ranks[call.local_rank.index()];
        rank.open_calls += 1;
        rank.active_at = Some(self.now);
        Open::new(call, timeout, self.now)
    }

    /// Notes that a call has reached its group. A valid one shows that its rank has got over the
    /// last error.
    pub fn note_admission(&mut self, call: &Call, is_valid: bool) {
        let rank = &mut self.ranks[call.local_rank.index()];
        if is_valid {
            rank.last_fault = None;
        }
        rank.agrees |= matches!(call.operation, Operation::Agree { .. });
    }

    pub fn finish(&mut self, open: Open, mut result: Result<Reply, Fault>) {
        let Call { id, local_rank, ref operation, .. } = open.call;
        let outcome = result.as_ref().map(drop).map_err(|fault| fault.kind);
        self.recorder.record(&open, self.place(local_rank), outcome, self.now);

        let rank = &mut self.ranks[local_rank.index()];
        if let Some(fault) = result.as_mut().err().filter(|fault| !fault.is_refusal()) {
            rank.last_fault = Some(fault.clone());
            // One loss ends many calls, so its failure report names none. The name is added here.
            if fault.kind == FaultKind::PeerLost
                && !matches!(operation, Operation::Join | Operation::Regroup)
            {
                fault.name_call(operation);
            }
        }
        rank.open_calls -= 1;
        rank.active_at = Some(self.now);
        if let Some(staging) = self.staging_mut(id.client) {
            staging.set_awaits_device(id.number, false);
        }
        self.events.push_back(Event::Finished(id, result));
    }

    /// Ends all of these calls with the same error.
    pub fn fail_all(&mut self, calls: impl IntoIterator<Item = Open>, fault: &Fault) {
        for open in calls {
            self.finish(open, Err(fault.clone()));
        }
    }

    /// Prepares a call's output for a transfer to write, now that its size is known.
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
            Output::Shared(region) => {
                region.lock().write(0, data);
                reply(None)
            }
            Output::Returned { .. } | Output::Streamed => reply(Some(data.clone())),
        };
        self.finish(open, Ok(reply));
    }
}
