//! The engine's surface. It admits calls, moves from epoch to epoch, and keeps the timers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Epoch, Fault, FaultKind, GroupId, LocalRank, Operation, Reply,
    insight::{PodState, TracedCall},
    launch::{Direction, Ending},
    limits,
    peer::{Body, Frame, Manner},
    roster::{Closing, Progress, Roster},
};

use crate::{
    Call, CallId, ClientId, Event, Memory,
    admission::{self, admit, no_such_group},
    budget::{Budget, Held},
    call::Open,
    contacts::{BEAT, Contacts},
    context::{Context, Life, RankState, Trouble},
    inspection,
    lifecycle::Lifecycle,
    recorder::{Recorder, Totals},
    saved::Saved,
    waits,
    window::Window,
    world::World,
};

/// How often calls are looked at again while an inquiry into their timeout runs.
const OVERDUE_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub struct Config {
    pub ranks_per_pod: u32,
    /// For calls that set none.
    pub timeout: Duration,
    /// How long another sidecar may be silent.
    pub peer_timeout: Duration,
    /// What the pod's ranks may save in all.
    pub max_saved_bytes: u64,
    /// Whether calls that end are recorded and counted.
    pub records: bool,
}

pub struct Engine {
    config: Config,
    cx: Context,
    /// The last epoch that this pod was in.
    world: Option<World>,
    lifecycle: Lifecycle,
    saved: Saved,
    /// Frames of an epoch whose roster has not come yet.
    ahead: Vec<(PodIndex, Frame, Held)>,
    next_beat: Instant,
    /// No call times out before this.
    next_expiry: Option<Instant>,
}

impl Engine {
    pub fn new(config: Config, now: Instant) -> Self {
        let ranks = (0..config.ranks_per_pod).map(|_| RankState::new()).collect();
        let (pod, epoch, events, windows, budget, holdings, joiners) = Default::default();
        let contacts = Contacts::new(config.peer_timeout);
        let cx = Context {
            now,
            pod,
            epoch,
            first_rank: Rank(0),
            recorder: Recorder::new(config.ranks_per_pod, config.records, now),
            events,
            ranks,
            windows,
            budget,
            holdings,
            contacts,
            joiners,
        };
        let (world, lifecycle, ahead, next_expiry) = Default::default();
        let saved = Saved::new(config.max_saved_bytes);
        Self { config, cx, world, lifecycle, saved, ahead, next_beat: now + BEAT, next_expiry }
    }

    fn update(&mut self) {
        self.lifecycle.update(&mut self.cx, self.world.as_ref());
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.cx.events.pop_front()
    }

    /// Moves a few tiles of each running call. Until it returns false, there may be more to move.
    pub fn work(&mut self) -> bool {
        self.saved.work(&mut self.cx)
            | self.world.as_mut().is_some_and(|world| world.work(&mut self.cx))
    }

    /// Sets the time for everything that follows, and runs the timers that are due.
    pub fn tick(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.recorder.tick(now);
        if now >= self.next_beat {
            self.next_beat = now + BEAT;
            if let Some(world) = self.world.as_mut().filter(|_| self.lifecycle.is_watched(&self.cx))
            {
                world.beat(
                    &mut self.cx,
                    self.config.peer_timeout,
                    &self.lifecycle.progress.retired,
                );
            }
            self.lifecycle.wait =
                self.world.as_ref().and_then(|world| waits::survey(&self.cx, world));
            self.update();
        }
        if self.next_expiry.is_some_and(|expiry| now >= expiry) {
            self.world.iter_mut().for_each(|world| world.expire(&mut self.cx));
            self.lifecycle.expire(&mut self.cx, self.world.as_ref());
            let calls = self.world.iter().flat_map(World::calls).chain(&self.lifecycle.waiting);
            let next_look =
                |open: &Open| if open.deadline > now { open.deadline } else { now + OVERDUE_POLL };
            self.next_expiry = calls.map(next_look).min();
        }
    }

    pub fn next_tick(&self) -> Instant {
        self.next_expiry.map_or(self.next_beat, |expiry| expiry.min(self.next_beat))
    }

    /// Bytes held for calls that local ranks have not made yet.
    pub fn held_bytes(&self) -> usize {
        self.cx.holdings.bytes()
    }

    /// Without its links and its setup, which the host knows.
    pub fn state(&self) -> PodState {
        let seated = self.world.as_ref().filter(|_| self.cx.epoch == self.lifecycle.latest);
        seated.map(|world| inspection::state(&self.cx, world)).unwrap_or_default()
    }

    /// At most `most` calls of each rank. `now_us` is the wall clock at the last tick.
    pub fn trace(&self, now_us: u64, most: usize) -> Vec<TracedCall> {
        inspection::trace(&self.cx, self.world.as_ref(), now_us, most)
    }

    pub fn totals(&self) -> &[Totals] {
        &self.cx.recorder.totals
    }

    /// Starts the roster's epoch. `pod` is this pod's index, if it is on the roster.
    pub fn set_roster(&mut self, roster: Arc<Roster>, pod: Option<PodIndex>) {
        if roster.epoch <= self.lifecycle.latest {
            return;
        }
        let (cx, lifecycle) = (&mut self.cx, &mut self.lifecycle);
        let Progress { drains, closing, .. } = std::mem::take(&mut lifecycle.progress);
        lifecycle.progress = Progress { drains, closing, ..Progress::default() };
        (lifecycle.latest, lifecycle.wait, cx.joiners) = (roster.epoch, None, 0);
        let Some(pod) = pod else {
            if let Some(world) = &mut self.world {
                let detail = format!("the job went on to epoch {} without this pod", roster.epoch);
                world.fail(
                    cx,
                    &Fault::new(FaultKind::PeerLost, world.roster.ranks_of(cx.pod), detail),
                );
            }
            self.ahead.retain(|(_, frame, _)| frame.epoch > roster.epoch);
            return self.update();
        };
        let ended = ended_epoch(cx.epoch, roster.epoch);
        self.world.iter_mut().for_each(|world| world.fail(cx, &ended));
        (cx.pod, cx.epoch) = (pod, roster.epoch);
        cx.first_rank = roster.rank(pod, LocalRank(0)).unwrap_or_default();
        cx.budget = Budget::new(roster.members.len());
        cx.contacts = Contacts::new(self.config.peer_timeout);
        for rank in &mut cx.ranks {
            (rank.last_fault, rank.is_new) = (None, false);
            rank.restarts = rank.restarts.max(roster.restarts);
        }
        self.world = Some(World::new(cx, roster));
        // A rank can end after its pod has said that it is ready.
        if let Some(local) =
            cx.local_ranks().find(|rank| cx.ranks[rank.index()].life == Life::Ended)
        {
            self.lose_rank(local, "ended while the epoch was being formed");
        }
        for mut open in std::mem::take(&mut self.lifecycle.waiting) {
            if open.call.operation == Operation::Regroup && open.call.epoch.is_some() {
                (open.call.operation, open.call.group) = (Operation::Join, GroupId::WORLD);
            }
            self.dispatch(open);
        }
        self.update();
        for (from, frame, _) in std::mem::take(&mut self.ahead) {
            self.receive(from, frame);
        }
    }

    pub fn set_progress(&mut self, progress: Progress) {
        if progress.epoch != self.lifecycle.latest {
            return;
        }
        for (pod, reason) in &progress.gone {
            self.lose_pod(*pod, reason);
        }
        self.cx.joiners = progress.joiners;
        self.lifecycle.progress = progress;
        self.update();
    }

    /// The job has ended, whatever its last epoch was.
    pub fn close(&mut self, closing: Closing) {
        self.lifecycle.progress.closing.get_or_insert(closing);
        self.update();
    }

    /// Until the coordinator is back no epoch can begin, so no rank is told to wait for one.
    pub fn lose_coordinator(&mut self) {
        let progress = &mut self.lifecycle.progress;
        (progress.drains, progress.start, self.cx.joiners) = (false, None, 0);
        self.update();
    }

    /// From now on the engine says when to start ranks.
    pub fn attach_launcher(&mut self) {
        self.lifecycle.has_launcher = true;
        self.update();
    }

    /// Ranks do not outlive their launcher.
    pub fn detach_launcher(&mut self, ending: &Ending) {
        self.lifecycle.has_launcher = false;
        self.cx.local_ranks().for_each(|rank| self.end_rank(rank, ending));
    }

    /// The pod is being stopped.
    pub fn drain(&mut self) {
        self.lifecycle.leaving = true;
        self.update();
    }

    /// Frames to or from the pod may have been lost.
    pub fn lose_pod(&mut self, pod: PodIndex, cause: &str) {
        self.world.iter_mut().for_each(|world| world.lose_pods(&mut self.cx, &[pod], cause));
    }

    /// `from` must be the authenticated sender.
    pub fn receive(&mut self, from: PodIndex, frame: Frame) {
        let world = self.world.as_mut().filter(|world| world.roster.member(from).is_some());
        if let Some(world) = world {
            self.cx.contacts.heard(from);
            if frame.epoch == self.cx.epoch {
                return world.receive(&mut self.cx, from, frame.body, frame.payload);
            }
        }
        if frame.epoch > self.lifecycle.latest {
            // One heartbeat shows who is in contact; more would only pile up.
            let repeats =
                |(other, held, _): &(_, Frame, _)| *other == from && held.epoch == frame.epoch;
            if frame.body == Body::Heartbeat && self.ahead.iter().any(repeats) {
                return;
            }
            match self.cx.hold(from, frame.held_bytes()) {
                Ok(held) => self.ahead.push((from, frame, held)),
                Err(breach) => {
                    self.world.iter_mut().for_each(|world| world.breach(&mut self.cx, breach))
                }
            }
        }
    }

    pub fn submit(&mut self, call: Call) {
        let timeout = call.timeout.unwrap_or(self.config.timeout).min(limits::TIMEOUT);
        let deadline = self.cx.now + timeout;
        self.next_expiry = Some(self.next_expiry.map_or(deadline, |expiry| expiry.min(deadline)));
        let rank = &mut self.cx.ranks[call.local_rank.index()];
        (rank.open_calls, rank.active_at) = (rank.open_calls + 1, Some(self.cx.now));
        let (rank, refused, gathered, seq, moving_since) = Default::default();
        self.dispatch(Open { call, rank, refused, timeout, deadline, gathered, seq, moving_since });
    }

    fn dispatch(&mut self, mut open: Open) {
        let (cx, call) = (&mut self.cx, &open.call);
        if cx.ranks[call.local_rank.index()].open_calls > limits::OPEN_CALLS {
            let (rank, epoch, group) = (call.local_rank, call.epoch, call.group);
            let limit = limits::OPEN_CALLS;
            cx.finish(
                open,
                Err(Fault::limit(format!(
                    "a rank may have {limit} unfinished calls; wait for some"
                ))),
            );
            return self.refuse(rank, epoch, group);
        }
        if call.operation.is_private() {
            return match admission::check(call, Rank(0), 1) {
                Ok(()) => self.saved.submit(open),
                Err(fault) => cx.finish(open, Err(fault)),
            };
        }
        let is_new = cx.ranks[call.local_rank.index()].is_new;
        let Some((world, rank)) = locate(&mut self.world, cx, call.local_rank).filter(|_| !is_new)
        else {
            self.lifecycle.waiting.push(open);
            return self.update();
        };
        let epoch = call.epoch.unwrap_or(cx.epoch);
        match call.operation {
            Operation::Regroup if epoch >= cx.epoch => {
                open.call.epoch = Some(epoch);
                world.leave(cx, rank, Manner::Regrouped);
                self.lifecycle.waiting.push(open);
                self.update();
            }
            Operation::Join | Operation::Regroup => {
                let group =
                    if call.operation == Operation::Join { call.group } else { GroupId::WORLD };
                let result = match world.group(cx, group) {
                    Some(group) => {
                        group.seat(rank).map(|(rank, _)| rank).map(|rank| group.members.info(rank))
                    }
                    None => None,
                };
                cx.finish(open, result.map(Reply::Group).ok_or_else(no_such_group));
            }
            _ if epoch != cx.epoch => cx.finish(open, Err(ended_epoch(epoch, cx.epoch))),
            _ => match admit(cx, world, rank, &mut open) {
                Ok(()) => world.act(cx, open.call.group, |group, cx| group.submit(cx, open)),
                Err(fault) => cx.finish(open, Err(fault)),
            },
        }
    }

    /// Counts a call that a door or a client library refused.
    pub fn refuse(&mut self, local: LocalRank, epoch: Option<Epoch>, group: GroupId) {
        if epoch.is_none_or(|epoch| epoch == self.cx.epoch)
            && let Some((world, rank)) = locate(&mut self.world, &self.cx, local)
            && let Some((_, seat)) =
                world.group(&mut self.cx, group).and_then(|group| group.seat(rank))
        {
            seat.refused += 1;
        }
    }

    /// Frees a rank's part in a group, once its calls there are done. The world and the groups of
    /// groupings stay: other connections of the same rank may use them.
    pub fn close_group(&mut self, local: LocalRank, epoch: Option<Epoch>, group: GroupId) {
        if group != GroupId::WORLD
            && group.part.is_none()
            && epoch.is_none_or(|epoch| epoch == self.cx.epoch)
            && let Some((world, rank)) = locate(&mut self.world, &self.cx, local)
        {
            world.act(&mut self.cx, group, |group, _| {
                group.seat(rank).into_iter().for_each(|(_, seat)| seat.closing = true);
                Ok(())
            });
        }
    }

    /// Gives a session's window, of `session::WINDOW_BYTES`.
    pub fn open_client(&mut self, client: ClientId, window: Box<dyn Memory>) {
        self.cx.windows.insert(client, Window::new(window, self.cx.now));
    }

    pub fn copied(&mut self, client: ClientId, count: u64) {
        if let Some(window) = self.cx.windows.get_mut(&client) {
            window.copied(count, self.cx.now);
        }
    }

    /// No copy is asked for a call while it is held.
    pub fn set_held(&mut self, call: CallId, held: bool) {
        if let Some(window) = self.cx.windows.get_mut(&call.client) {
            let _ = if held {
                window.held.insert(call.number)
            } else {
                window.held.remove(&call.number)
            };
        }
    }

    /// The rank says that it cannot go on. The words are its own.
    pub fn give_up(&mut self, local: LocalRank, what_it_did: &str) {
        self.lose_rank(local, &one_line(what_it_did));
    }

    /// The rank has found that `late` hold up a call that it was handed back. That fails the group.
    pub fn declare_stall(
        &mut self,
        local: LocalRank,
        epoch: Epoch,
        id: GroupId,
        late: RankSet,
        detail: &str,
    ) {
        if epoch == self.cx.epoch
            && let Some((world, rank)) = locate(&mut self.world, &self.cx, local)
            && late.fits(world.roster.size())
            && let Some(group) = world.group(&mut self.cx, id)
            && group.seat(rank).is_some()
        {
            let fault = Fault::new(FaultKind::Stall, late, one_line(detail));
            if group.fault.is_none() {
                world.act(&mut self.cx, id, |_, _| Err(Trouble::News(fault.clone())));
            }
            self.cx.ranks[local.index()].last_fault = Some(fault);
        }
    }

    /// The client has hung up. If it was in a call, its rank is lost.
    pub fn close_client(&mut self, client: ClientId) {
        self.abandon(
            |id| id.client == client,
            "hung up in",
            "; it was killed, crashed or was interrupted",
        );
        self.cx.windows.remove(&client);
    }

    /// The caller has left the call. If that had not finished, its rank is lost.
    pub fn cancel(&mut self, call: CallId) {
        self.abandon(|id| id == call, "was interrupted in", "");
    }

    fn abandon(&mut self, chosen: impl Fn(CallId) -> bool, how: &str, hint: &str) {
        for open in self.lifecycle.waiting.extract_if(.., |open| chosen(open.call.id)) {
            self.cx.finish(open, Err(Fault::usage("the call was cancelled")));
        }
        self.saved.abandon(&mut self.cx, &chosen);
        self.update();
        let call = self.world.iter().flat_map(World::calls).find(|open| chosen(open.call.id));
        if let Some((local, what)) =
            call.map(|open| (open.call.local_rank, open.call.operation.to_string()))
        {
            self.lose_rank(local, &format!("{how} {what}{hint}"));
        }
    }

    /// Fails the epoch. A rank that goes because of a verdict passes that on, and is not blamed.
    fn lose_rank(&mut self, local: LocalRank, what_it_did: &str) {
        let own = self.blame(local, what_it_did);
        let fault = self.cx.ranks[local.index()].last_fault.clone().unwrap_or(own);
        self.world.iter_mut().for_each(|world| world.condemn(&mut self.cx, fault.clone()));
    }

    fn blame(&mut self, local: LocalRank, what_it_did: &str) -> Fault {
        let (ranks, who) = match locate(&mut self.world, &self.cx, local) {
            Some((world, rank)) => (RankSet::of(rank), world.roster.describe(&RankSet::of(rank))),
            None => {
                (RankSet::default(), format!("local rank {local} of a pod that was about to join"))
            }
        };
        Fault::new(FaultKind::PeerLost, ranks, format!("{who} {what_it_did}"))
    }

    /// A rank's process has ended. The launcher gets a [`Direction::Witness`].
    pub fn end_rank(&mut self, local: LocalRank, ending: &Ending) {
        let Some(state) = self.cx.ranks.get(local.index()).filter(|rank| rank.life != Life::Ended)
        else {
            return;
        };
        let (last_fault, was_new) = (state.last_fault.clone(), state.is_new);
        let in_call =
            self.world.iter().flat_map(World::calls).any(|open| open.call.local_rank == local);
        if self.lifecycle.progress.closing == Some(Closing::Drained) {
            // Its pod has left the job, and how it ends is nobody's business.
        } else if !ending.is_clean() {
            self.lose_rank(local, &format!("{ending}; look at its log"));
        } else if in_call {
            self.lose_rank(local, &format!("{ending} before its calls had finished"));
        } else if let Some((world, rank)) = locate(&mut self.world, &self.cx, local) {
            let is_seen = *ending != Ending::Detached;
            world.leave(
                &mut self.cx,
                rank,
                if is_seen { Manner::Exited } else { Manner::Detached },
            );
        }
        let blame = self.blame(local, &ending.to_string());
        // The epoch's verdict names who was first, also if this rank made no call to learn it.
        let verdict =
            self.world.as_ref().and_then(|world| world.fault.as_ref()).filter(|_| !was_new);
        let cause = verdict
            .or(last_fault.as_ref())
            .filter(|fault| last_fault.is_some() || fault.ranks != blame.ranks);
        let cause = (!ending.is_clean()).then(|| cause.unwrap_or(&blame).detail.clone());
        let rank = blame.ranks.iter().next().filter(|_| !was_new);
        let again = self.lifecycle.end_rank(&mut self.cx, local, blame, cause);
        self.cx.events.push_back(Event::Direct(Direction::Witness {
            local_rank: local,
            rank,
            last_fault,
            again,
        }));
        self.update();
    }
}

fn locate<'a>(
    world: &'a mut Option<World>,
    cx: &Context,
    local: LocalRank,
) -> Option<(&'a mut World, Rank)> {
    let world = world.as_mut()?;
    let rank = world.roster.rank(cx.pod, local)?;
    Some((world, rank))
}

/// A client's own words, fit to stand in a verdict.
fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(limits::LABEL_BYTES)].replace(char::is_control, " ")
}

fn ended_epoch(old: Epoch, new: Epoch) -> Fault {
    Fault::usage(format!(
        "this communicator is from epoch {old} and the job is in epoch {new}; use the one that regroup() returns"
    ))
}
