//! The engine's public methods. They route calls and frames, change epochs, and run the timers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{ArraySpec, DType, PodIndex, Rank, RankSet};
use paceline_protocol::{
    Epoch, Fault, FaultKind, GroupId, LocalRank, Operation, Reply,
    checkpoint::{self, Whereabouts},
    insight::{PodState, TracedCall},
    launch::Ending,
    limits,
    peer::{Body, Frame, Manner},
    roster::{Closing, Progress, Roster},
    session::STAGING_SLOTS,
};

use crate::{
    calls::{Clients, Open, recorder::Totals, saved::Saved, staging::StagingBuffer, validation},
    failures::detection::Detector,
    interface::{Call, CallId, ClientId, Event},
    lifecycle::Lifecycle,
    memory::Memory,
    observation::{inspection, waits},
    peers::{Peers, budget::Reservation, contacts::BEAT},
    world::World,
};

/// How often a call that has timed out is looked at again while its status query runs.
const OVERDUE_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub struct Config {
    pub ranks_per_pod: u32,
    /// The timeout of calls that set none.
    pub timeout: Duration,
    /// How long another sidecar may be silent. `None` leaves that to the kind of job.
    pub peer_timeout: Option<Duration>,
    /// How much all of the pod's ranks together may save.
    pub max_saved_bytes: u64,
    /// Whether calls that end are recorded and counted.
    pub records: bool,
}

pub struct Engine {
    config: Config,
    clients: Clients,
    peers: Peers,
    detector: Detector,
    /// The last epoch that this pod was in.
    world: Option<World>,
    /// Whether that had been aborted at the last call of `work`.
    has_failed: bool,
    lifecycle: Lifecycle,
    saved: Saved,
    /// Frames of an epoch whose roster has not come yet.
    ahead: Vec<(PodIndex, Frame, Reservation)>,
    next_beat: Instant,
    /// No call times out before this.
    next_expiry: Option<Instant>,
}

impl Engine {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            clients: Clients::new(config.ranks_per_pod, config.records, now),
            peers: Peers::default(),
            detector: Detector::new(config.peer_timeout),
            world: None,
            has_failed: false,
            lifecycle: Lifecycle::new(config.ranks_per_pod),
            saved: Saved::new(config.max_saved_bytes),
            ahead: Vec::new(),
            next_beat: now + BEAT,
            next_expiry: None,
            config,
        }
    }

    /// Has saves refused that would take the process too close to this many bytes.
    pub fn limit_memory(&mut self, bytes: u64) {
        self.saved.limit_memory(bytes);
    }

    fn update(&mut self) {
        let hearing = (&self.detector, self.peers.contacts());
        self.lifecycle.update(&mut self.clients, hearing, self.world.as_ref());
    }

    /// Returns the next event. Frames come first, then the events for clients, and then those for
    /// the launcher and the coordinator. Within each of the three, events keep their order.
    pub fn poll(&mut self) -> Option<Event> {
        if let Some((to, frame)) = self.peers.next_frame() {
            return Some(Event::Send(to, frame));
        }
        self.clients.next_event().or_else(|| self.lifecycle.next_event())
    }

    /// Moves a few chunks of each running call. Until it returns false, there may be more to move.
    pub fn work(&mut self) -> bool {
        let mut moved = self.saved.work(&mut self.clients, &mut self.peers);
        if let Some(milestone) = self.saved.take_new_milestone() {
            self.lifecycle.reach(milestone);
            self.update();
        }
        if let Some(world) = &mut self.world {
            moved |= world.work(&mut self.clients, &mut self.peers);
        }
        // An epoch can fail in many places, and ranks that use another backend do not notice.
        let has_failed = self.world.as_ref().is_some_and(|world| world.fault().is_some());
        if std::mem::replace(&mut self.has_failed, has_failed) != has_failed {
            self.update();
            moved = true;
        }
        moved
    }

    /// Whether any of the pod's ranks has an unfinished call.
    pub fn has_calls(&self) -> bool {
        self.clients.ranks().iter().any(|rank| rank.open_calls > 0)
    }

    /// Sets the time for everything that follows, and runs the timers that are due.
    pub fn tick(&mut self, now: Instant) {
        self.clients.tick(now);
        if now >= self.next_beat {
            self.next_beat = now + BEAT;
            self.beat();
        }
        if self.next_expiry.is_some_and(|expiry| now >= expiry) {
            self.expire(now);
        }
    }

    fn beat(&mut self) {
        if let Some(world) = &mut self.world {
            if self.lifecycle.is_watched() {
                let retired = &self.lifecycle.progress().retired;
                world.beat(&mut self.clients, &mut self.peers, &mut self.detector, retired);
            }
            self.lifecycle.set_wait(waits::survey(&self.clients, world));
        }
        self.update();
    }

    fn expire(&mut self, now: Instant) {
        if let Some(world) = &mut self.world {
            world.expire(&mut self.clients, &mut self.peers, &self.detector);
        }
        if self.lifecycle.expire(&mut self.clients, self.world.as_ref()) {
            self.update();
        }
        let calls = self.world.iter().flat_map(World::calls).chain(self.lifecycle.waiting());
        let next_look =
            |open: &Open| if open.deadline > now { open.deadline } else { now + OVERDUE_POLL };
        self.next_expiry = calls.map(next_look).min();
    }

    pub fn next_tick(&self) -> Instant {
        self.next_expiry.map_or(self.next_beat, |expiry| expiry.min(self.next_beat))
    }

    /// The bytes that are buffered for calls which local ranks have not made yet.
    pub fn buffered_bytes(&self) -> usize {
        self.peers.buffered_bytes()
    }

    /// The pod's state, without its links and its setup, which only the event loop knows.
    pub fn state(&self) -> PodState {
        match self.world.as_ref().filter(|_| self.lifecycle.is_on_roster()) {
            Some(world) => {
                inspection::state(&self.clients, &self.lifecycle, world, self.peers.pod())
            }
            None => PodState::default(),
        }
    }

    /// Returns at most `most` calls of each rank. `now_us` is the wall clock at the last tick.
    pub fn trace(&self, now_us: u64, most: usize) -> Vec<TracedCall> {
        inspection::trace(&self.clients, self.world.as_ref(), now_us, most)
    }

    pub fn totals(&self) -> &[Totals] {
        self.clients.recorder().totals()
    }

    /// Starts the roster's epoch. `pod` is this pod's index, if it is on the roster.
    pub fn set_roster(&mut self, roster: Arc<Roster>, pod: Option<PodIndex>) {
        if roster.epoch <= self.lifecycle.latest_epoch() {
            return;
        }
        self.lifecycle.set_roster(&roster, pod);
        if let Some(milestone) = roster.milestone {
            self.saved.set_milestone(milestone);
        }
        match pod {
            Some(pod) => self.join_epoch(roster, pod),
            None => self.miss_epoch(roster.epoch),
        }
    }

    fn miss_epoch(&mut self, epoch: Epoch) {
        if let Some(world) = &mut self.world {
            let detail = format!("the job went on to epoch {epoch} without this pod");
            let ranks = world.roster().ranks_of(self.peers.pod());
            let fault = Fault::new(FaultKind::PeerLost, ranks, detail);
            world.fail(&mut self.clients, &mut self.peers, &fault);
        }
        self.peers.contacts_mut().set_roster(None);
        self.ahead.retain(|(_, frame, _)| frame.epoch > epoch);
        self.update();
    }

    fn join_epoch(&mut self, roster: Arc<Roster>, pod: PodIndex) {
        if let Some(world) = &mut self.world {
            let ended = ended_epoch(self.peers.epoch(), roster.epoch);
            world.fail(&mut self.clients, &mut self.peers, &ended);
        }
        self.peers.begin_epoch(&roster, pod);
        self.clients.begin_epoch(roster.epoch, roster.rank(pod, LocalRank(0)).unwrap_or_default());
        self.world = Some(World::new(&mut self.peers, roster));
        // A rank can end after its pod has said that it is ready.
        let ended = self.lifecycle.local_ranks().find(|rank| self.lifecycle.has_ended(*rank));
        if let Some(local) = ended {
            self.lose_rank(local, "ended while the epoch was being formed");
        }
        for mut open in self.lifecycle.take_waiting() {
            if open.call.operation == Operation::Regroup && open.call.epoch.is_some() {
                open.call.operation = Operation::Join;
                open.call.group = GroupId::WORLD;
            }
            self.dispatch(open);
        }
        self.update();
        for (from, frame, _) in std::mem::take(&mut self.ahead) {
            self.receive(from, frame);
        }
    }

    pub fn set_progress(&mut self, progress: Progress) {
        if progress.epoch != self.lifecycle.latest_epoch() {
            return;
        }
        for (pod, reason) in &progress.gone {
            self.lose_pod(*pod, reason);
        }
        if let Some(world) = self.world.as_mut().filter(|_| self.lifecycle.is_on_roster()) {
            progress.finished.iter().for_each(|pod| world.finish_pod(&mut self.peers, *pod));
        }
        self.detector.set_progress(&progress);
        self.lifecycle.set_progress(progress);
        self.update();
    }

    /// Notes that the job has ended, whatever its last epoch was.
    pub fn close(&mut self, closing: Closing) {
        self.lifecycle.close(closing);
        self.update();
    }

    /// No epoch can begin until the coordinator is back, so no rank is told to wait for one.
    pub fn lose_coordinator(&mut self) {
        self.lifecycle.lose_coordinator();
        self.update();
    }

    /// From now on the engine tells the launcher when to start ranks.
    pub fn attach_launcher(&mut self) {
        self.lifecycle.set_has_launcher(true);
        self.update();
    }

    /// Ends all ranks, since they do not outlive their launcher.
    pub fn detach_launcher(&mut self, ending: &Ending) {
        self.lifecycle.set_has_launcher(false);
        for rank in self.lifecycle.local_ranks() {
            self.end_rank(rank, ending);
        }
    }

    /// Notes that the launcher has done what `Direction::Resume` asked for.
    pub fn set_prepared(&mut self) {
        self.lifecycle.set_prepared();
        self.update();
    }

    /// Notes that the pod is being stopped.
    pub fn drain(&mut self) {
        self.lifecycle.drain();
        self.update();
    }

    /// Aborts the epoch, because frames to or from this pod may have been lost.
    pub fn lose_pod(&mut self, pod: PodIndex, cause: &str) {
        if let Some(world) = &mut self.world {
            world.lose_pods(&mut self.clients, &mut self.peers, &[pod], cause);
        }
    }

    /// Takes the least round trip that the link to a pod has lately had.
    pub fn set_round_trip(&mut self, pod: PodIndex, round_trip: Duration) {
        self.peers.windows.set(pod, round_trip);
    }

    /// `from` must be the authenticated sender.
    pub fn receive(&mut self, from: PodIndex, frame: Frame) {
        if let Some(world) = &mut self.world
            && world.roster().member(from).is_some()
        {
            self.peers.heard(from);
            if let Body::Ping(_) = frame.body {
                self.peers.send(from, Body::Heartbeat);
            }
            if frame.epoch == self.peers.epoch() {
                let Frame { body, payload, .. } = frame;
                let Self { clients, peers, detector, .. } = self;
                return world.receive(clients, peers, detector, from, body, payload);
            }
        }
        if frame.epoch > self.lifecycle.latest_epoch() {
            self.keep_for_later_epoch(from, frame);
        }
    }

    fn keep_for_later_epoch(&mut self, from: PodIndex, frame: Frame) {
        // One frame is enough to show that the sender is alive, so more heartbeats are dropped.
        let is_from_same_pod =
            |(other, kept, _): &(_, Frame, _)| *other == from && kept.epoch == frame.epoch;
        let says_nothing_else = matches!(frame.body, Body::Heartbeat | Body::Ping(_));
        if says_nothing_else && self.ahead.iter().any(is_from_same_pod) {
            return;
        }
        match self.peers.reserve(from, frame.buffered_bytes()) {
            Ok(reservation) => self.ahead.push((from, frame, reservation)),
            Err(violation) => {
                if let Some(world) = &mut self.world {
                    world.report_violation(&mut self.clients, &mut self.peers, violation);
                }
            }
        }
    }

    pub fn submit(&mut self, call: Call) {
        let timeout = call.timeout.unwrap_or(self.config.timeout).min(limits::TIMEOUT);
        let open = self.clients.open(call, timeout);
        let deadline = open.deadline;
        self.next_expiry = Some(self.next_expiry.map_or(deadline, |expiry| expiry.min(deadline)));
        self.dispatch(open);
    }

    fn dispatch(&mut self, mut open: Open) {
        let Call { local_rank, epoch, group, .. } = open.call;
        if self.clients.rank(local_rank).open_calls > limits::OPEN_CALLS {
            let limit = limits::OPEN_CALLS;
            let detail = format!("a rank may have {limit} unfinished calls; wait for some");
            self.clients.finish(open, Err(Fault::limit(detail)));
            return self.refuse(local_rank, epoch, group);
        }
        if open.call.operation.is_private() {
            return match validation::check(&open.call, Rank(0), 1) {
                Ok(()) => self.serve_privately(open),
                Err(fault) => self.clients.finish(open, Err(fault)),
            };
        }
        if let Err(fault) = self.saved.areas().resolve(&mut open.call) {
            self.clients.finish(open, Err(fault));
            return self.refuse(local_rank, epoch, group);
        }
        let place = locate(&mut self.world, self.peers.pod(), local_rank);
        let Some((world, rank)) = place.filter(|_| !self.lifecycle.is_new(local_rank)) else {
            self.lifecycle.add_waiting(open);
            return self.update();
        };
        let current = self.peers.epoch();
        let epoch = epoch.unwrap_or(current);
        match open.call.operation {
            Operation::Regroup if epoch >= current => {
                open.call.epoch = Some(epoch);
                world.leave(&mut self.clients, &mut self.peers, rank, Manner::Regrouped);
                self.lifecycle.add_waiting(open);
                self.update();
            }
            Operation::Join | Operation::Regroup => {
                let id =
                    if open.call.operation == Operation::Join { group } else { GroupId::WORLD };
                let info = world.group_info(id, rank);
                self.clients.finish(open, info.map(Reply::Group));
            }
            _ if epoch != current => self.clients.finish(open, Err(ended_epoch(epoch, current))),
            _ => world.submit(&mut self.clients, &mut self.peers, rank, open),
        }
    }

    fn serve_privately(&mut self, open: Open) {
        let Operation::Checkpoint(call) = &open.call.operation else {
            return self.saved.submit(open);
        };
        let result = match (call, &self.world) {
            (checkpoint::Call::Reserve { key, bytes }, _) => {
                self.saved.reserve(open.call.local_rank, key, *bytes)
            }
            (checkpoint::Call::Resume(resumption), Some(_)) => {
                self.lifecycle.resume(*resumption);
                self.update();
                Ok(())
            }
            (checkpoint::Call::Locate, Some(world)) => {
                let data = self.lifecycle.locate(world).to_words().map(u64::to_ne_bytes).concat();
                return self.clients.finish_whole(open, &Whereabouts::array(), None, &data.into());
            }
            (checkpoint::Call::Zone, Some(world)) => {
                let own = world.roster().member(self.peers.pod());
                let name = own.map(|member| member.zone.clone()).unwrap_or_default();
                let array = ArraySpec::new(DType::UInt8, &[name.len() as u64]);
                return self.clients.finish_whole(open, &array, None, &name.into());
            }
            _ => Err(Fault::usage("this pod has not been in an epoch")),
        };
        self.clients.finish(open, result.map(|()| Reply::Nothing));
    }

    /// Whether a client's epoch is the one that this pod is in. `None` stands for that one.
    fn is_current(&self, epoch: Option<Epoch>) -> bool {
        epoch.is_none_or(|epoch| epoch == self.peers.epoch())
    }

    /// Counts a call that the HTTP API or a client library refused.
    pub fn refuse(&mut self, local: LocalRank, epoch: Option<Epoch>, group: GroupId) {
        if self.is_current(epoch)
            && let Some((world, rank)) = locate(&mut self.world, self.peers.pod(), local)
        {
            world.count_refusal(group, rank);
        }
    }

    /// Frees a rank's part in a group, once its calls there have finished. The world and the groups
    /// of groupings stay, since other connections of the same rank may use them.
    pub fn close_group(&mut self, local: LocalRank, epoch: Option<Epoch>, group: GroupId) {
        if group != GroupId::WORLD
            && group.part.is_none()
            && self.is_current(epoch)
            && let Some((world, rank)) = locate(&mut self.world, self.peers.pod(), local)
        {
            world.close_group(&mut self.clients, &mut self.peers, group, rank);
        }
    }

    /// Takes the slots of a session's staging buffer. Each must have `schedule::CHUNK_BYTES`.
    pub fn open_client(&mut self, client: ClientId, slots: [impl Memory; STAGING_SLOTS]) {
        let staging = StagingBuffer::new(slots, self.clients.now());
        self.clients.connect(client, staging);
    }

    /// Notes that the client has made `count` more of the copies that it was asked for.
    pub fn copied(&mut self, client: ClientId, count: u64) {
        let now = self.clients.now();
        if let Some(staging) = self.clients.staging_mut(client) {
            staging.copied(count, now);
        }
    }

    /// While a call waits for its GPU, the client is not asked to copy its arrays.
    pub fn set_awaits_device(&mut self, call: CallId, awaits_device: bool) {
        if let Some(staging) = self.clients.staging_mut(call.client) {
            staging.set_awaits_device(call.number, awaits_device);
        }
    }

    /// Aborts the epoch, because the rank says that it cannot go on. The text comes from the rank.
    pub fn give_up(&mut self, local: LocalRank, what_it_did: &str) {
        self.lose_rank(local, &one_line(what_it_did));
    }

    /// Fails a group, because a call that this rank ran over NCCL has timed out waiting for `late`.
    pub fn declare_stall(
        &mut self,
        local: LocalRank,
        epoch: Epoch,
        id: GroupId,
        late: RankSet,
        detail: &str,
    ) {
        if self.is_current(Some(epoch))
            && let Some((world, rank)) = locate(&mut self.world, self.peers.pod(), local)
            && late.fits(world.roster().size())
            && world.is_member(id, rank)
        {
            let fault = Fault::new(FaultKind::Stall, late, one_line(detail));
            world.abort_group(&mut self.clients, &mut self.peers, id, fault.clone());
            self.clients.set_last_fault(local, fault);
        }
    }

    /// Notes that the client has hung up. If it was in a call, its rank is lost.
    pub fn close_client(&mut self, client: ClientId) {
        self.abandon(
            |id| id.client == client,
            "hung up in",
            "; it was killed, crashed or was interrupted",
        );
        self.clients.disconnect(client);
    }

    /// Notes that the caller has left the call. If that had not finished, its rank is lost.
    pub fn cancel(&mut self, call: CallId) {
        self.abandon(|id| id == call, "was interrupted in", "");
    }

    fn abandon(&mut self, chosen: impl Fn(CallId) -> bool, how: &str, hint: &str) {
        self.lifecycle.abandon(&mut self.clients, &chosen);
        self.saved.abandon(&mut self.clients, &chosen);
        self.update();
        let open = self.world.iter().flat_map(World::calls).find(|open| chosen(open.call.id));
        if let Some(Open { call, .. }) = open {
            let local = call.local_rank;
            let what_it_did = format!("{how} {}{hint}", call.operation);
            self.lose_rank(local, &what_it_did);
        }
    }

    /// Aborts the epoch. If the rank's last call had failed, that error is reported instead of the
    /// rank, since it is probably why the rank went.
    fn lose_rank(&mut self, local: LocalRank, what_it_did: &str) {
        let last_fault = self.clients.rank(local).last_fault.clone();
        let fault = last_fault.unwrap_or_else(|| self.blame(local, what_it_did));
        if let Some((world, rank)) = locate(&mut self.world, self.peers.pod(), local) {
            let is_victim = matches!(fault.kind, FaultKind::PeerLost | FaultKind::Stall)
                && !fault.ranks.contains(rank);
            if world.fault().is_none() && !is_victim {
                self.lifecycle.blame(local);
            }
            world.abort(&mut self.clients, &mut self.peers, fault);
        }
    }

    fn blame(&self, local: LocalRank, what_it_did: &str) -> Fault {
        let named = self.world.as_ref().and_then(|world| {
            let ranks = RankSet::of(world.roster().rank(self.peers.pod(), local)?);
            Some((world.roster().describe(&ranks), ranks))
        });
        let (who, ranks) = named.unwrap_or_else(|| {
            (format!("local rank {local} of a pod that was about to join"), RankSet::default())
        });
        Fault::new(FaultKind::PeerLost, ranks, format!("{who} {what_it_did}"))
    }

    /// Notes that a rank's process has ended. The launcher is answered with `Direction::ExitAck`.
    pub fn end_rank(&mut self, local: LocalRank, ending: &Ending) {
        if local.0 >= self.config.ranks_per_pod || self.lifecycle.has_ended(local) {
            return;
        }
        let last_fault = self.clients.rank(local).last_fault.clone();
        let was_new = self.lifecycle.is_new(local);
        // The job has already let a drained pod go, so it does not matter how its ranks end.
        if self.lifecycle.progress().closing != Some(Closing::Drained) {
            self.announce_end(local, ending);
        }
        let blame = self.blame(local, &ending.to_string());
        // The epoch's error names the rank that failed first, even if this rank never learned of
        // it.
        let epochs_fault = self.world.as_ref().and_then(World::fault).filter(|_| !was_new);
        let cause = epochs_fault
            .or(last_fault.as_ref())
            .filter(|fault| last_fault.is_some() || fault.ranks != blame.ranks);
        let cause = (!ending.is_clean()).then(|| cause.unwrap_or(&blame).detail.clone());
        let rank = blame.ranks.iter().next().filter(|_| !was_new);
        let world = self.world.as_ref();
        let sequel = self.lifecycle.end_rank(&mut self.clients, world, local, blame, cause);
        self.lifecycle.acknowledge_exit(local, rank, last_fault, sequel);
        self.update();
    }

    /// Tells the other pods that a rank has ended: with a departure if it ended cleanly between
    /// calls, and otherwise by aborting the epoch.
    fn announce_end(&mut self, local: LocalRank, ending: &Ending) {
        let in_call =
            self.world.iter().flat_map(World::calls).any(|open| open.call.local_rank == local);
        if self.lifecycle.is_stopping(local) {
            if in_call {
                self.lose_rank(local, "was stopped for a restart");
            }
        } else if !ending.is_clean() {
            self.lose_rank(local, &format!("{ending}; look at its log"));
        } else if in_call {
            self.lose_rank(local, &format!("{ending} before its calls had finished"));
        } else if let Some((world, rank)) = locate(&mut self.world, self.peers.pod(), local) {
            let manner =
                if *ending == Ending::Detached { Manner::Detached } else { Manner::Exited };
            world.leave(&mut self.clients, &mut self.peers, rank, manner);
        }
    }
}

/// Returns the world, and a local rank's world rank in it.
fn locate(
    world: &mut Option<World>,
    pod: PodIndex,
    local: LocalRank,
) -> Option<(&mut World, Rank)> {
    let world = world.as_mut()?;
    let rank = world.roster().rank(pod, local)?;
    Some((world, rank))
}

/// Shortens a client's text and removes its control characters, so that it can go in an error.
fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(limits::LABEL_BYTES)].replace(char::is_control, " ")
}

fn ended_epoch(old: Epoch, new: Epoch) -> Fault {
    Fault::usage(format!(
        "this communicator is from epoch {old} and the job is in epoch {new}; use the one that regroup() returns"
    ))
}
