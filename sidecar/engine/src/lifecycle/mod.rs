//! The pod's life across epochs: ranks that start, end, and wait for the next epoch.
//!
//! [`Lifecycle::update`] derives everything that the coordinator and the launcher are told from the
//! state here. The engine calls it after every change to that state.

mod renewal;

use std::collections::VecDeque;

use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Epoch, Fault, FaultKind, LocalRank, Operation,
    launch::Direction,
    limits,
    roster::{
        Assignment, Closing, LISTED_PODS, Milestone, Progress, Report, Roster, Standing, Wait,
    },
};

use self::renewal::Renewal;
use crate::{
    calls::{Clients, Open},
    failures::detection::Detector,
    interface::{CallId, Event},
    peers::contacts::Contacts,
    world::World,
};

/// What this pod hears of the others.
type Hearing<'a> = (&'a Detector, &'a Contacts);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Life {
    /// The process waits to be started.
    Due,
    Running,
    /// The launcher is ending it, so that another can start in the next epoch.
    Stopping,
    Ended,
}

/// The process of one local rank.
#[derive(Debug, Clone)]
struct Process {
    life: Life,
    /// It has not been in any epoch, so its calls wait for the next one.
    is_new: bool,
    /// How many restarts the job has used, as far as this rank knows. Ranks that fail in the same
    /// epoch all count on from the same number, so together they use only one restart.
    restarts: u32,
    /// The rank's previous process made no call, so this one may start even if no epoch can follow.
    needs_no_epoch: bool,
    /// It is why its epoch ended.
    is_at_fault: bool,
}

/// What follows the end of a rank's process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sequel {
    None,
    Restart,
    Renewal,
}

impl Process {
    const FIRST: Self = Self {
        life: Life::Due,
        is_new: true,
        restarts: 0,
        needs_no_epoch: false,
        is_at_fault: false,
    };

    /// Returns the restart count to start the process with.
    fn start(&mut self, jobs_restarts: u32) -> u32 {
        self.life = Life::Running;
        self.restarts = self.restarts.max(jobs_restarts);
        self.restarts
    }
}

/// What the coordinator and the launcher were last told, so that only changes are sent.
#[derive(Default)]
struct Told {
    report: Report,
    laggards: Vec<LocalRank>,
    released: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Lifecycle {
    processes: Vec<Process>,
    /// Calls to `regroup`, and all calls of ranks that have not been in an epoch yet.
    waiting: Vec<Open>,
    /// The epoch of the newest roster, which this pod may not be on.
    latest: Epoch,
    /// The last epoch that this pod was in, and its index there.
    joined: Epoch,
    pod: PodIndex,
    progress: Progress,
    has_launcher: bool,
    /// The pod is being stopped.
    leaving: bool,
    /// The calls that have been open for a while, as of the last heartbeat.
    wait: Option<Wait>,
    /// How the first rank ended that does not start again.
    ended: Option<Fault>,
    /// Why a rank last failed, and whether the whole pod has failed because of that.
    cause: Option<String>,
    failed: bool,
    /// The assignment that ranks were last started with.
    assignment: Option<Assignment>,
    /// The pods that have not been ready at any time since calls began to wait here.
    absent: Option<Vec<PodIndex>>,
    /// The ranks that a timeout of `regroup` has blamed, and the epoch in which it did.
    overdue: (Epoch, RankSet),
    /// That timeout came while too many pods were absent for the coordinator to list them.
    many_are_overdue: bool,
    /// The last milestone that a rank has saved, and the epoch in which it did.
    milestone: Option<(Epoch, Milestone)>,
    renewal: Renewal,
    told: Told,
    events: VecDeque<Event>,
}

impl Lifecycle {
    pub fn new(ranks: u32) -> Self {
        Self { processes: vec![Process::FIRST; ranks as usize], ..Self::default() }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn local_ranks(&self) -> impl Iterator<Item = LocalRank> + use<> {
        (0..self.processes.len() as u32).map(LocalRank)
    }

    /// Whether the rank's process has not been in any epoch.
    pub fn is_new(&self, rank: LocalRank) -> bool {
        self.processes[rank.index()].is_new
    }

    /// Whether the rank's process has ended, and no other takes its place.
    pub fn has_ended(&self, rank: LocalRank) -> bool {
        self.processes[rank.index()].life == Life::Ended
    }

    /// The epoch of the newest roster, which this pod may not be on.
    pub fn latest_epoch(&self) -> Epoch {
        self.latest
    }

    pub fn is_on_roster(&self) -> bool {
        self.joined == self.latest && self.joined != Epoch(0)
    }

    /// Whether this pod and the others still expect heartbeats from each other.
    pub fn is_watched(&self) -> bool {
        self.is_on_roster() && !self.failed && self.progress.closing.is_none()
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn set_progress(&mut self, progress: Progress) {
        if let Some(resumption) = progress.resumption {
            self.resume(resumption);
        }
        self.progress = progress;
    }

    /// Whether the pod is being stopped, and the job may let it go.
    fn is_going(&self) -> bool {
        self.leaving && !self.must_hand_over()
    }

    pub fn reach(&mut self, milestone: Milestone) {
        self.milestone = Some((self.joined, milestone));
    }

    /// Notes a newer roster. `pod` is this pod's index, if it is on that roster.
    pub fn set_roster(&mut self, roster: &Roster, pod: Option<PodIndex>) {
        let Progress { drains, closing, unit_pods, .. } = std::mem::take(&mut self.progress);
        self.progress = Progress { drains, closing, unit_pods, ..Progress::default() };
        self.latest = roster.epoch;
        self.wait = None;
        let Some(pod) = pod else { return };
        self.joined = roster.epoch;
        self.pod = pod;
        self.renewal.begin_epoch(roster.milestone);
        for process in &mut self.processes {
            process.is_new = false;
            process.restarts = process.restarts.max(roster.restarts);
        }
    }

    pub fn close(&mut self, closing: Closing) {
        self.progress.closing.get_or_insert(closing);
    }

    pub fn lose_coordinator(&mut self) {
        self.progress.drains = false;
        self.progress.joiners = 0;
        self.progress.start = None;
    }

    pub fn set_has_launcher(&mut self, has_launcher: bool) {
        self.has_launcher = has_launcher;
    }

    pub fn drain(&mut self) {
        self.leaving = true;
    }

    pub fn set_wait(&mut self, wait: Option<Wait>) {
        self.wait = wait;
    }

    /// Keeps a call until the next epoch begins.
    pub fn add_waiting(&mut self, open: Open) {
        self.waiting.push(open);
    }

    pub fn waiting(&self) -> &[Open] {
        &self.waiting
    }

    pub fn take_waiting(&mut self) -> Vec<Open> {
        std::mem::take(&mut self.waiting)
    }

    /// Ends the chosen calls among those that wait for an epoch.
    pub fn abandon(&mut self, clients: &mut Clients, chosen: impl Fn(CallId) -> bool) {
        for open in self.waiting.extract_if(.., |open| chosen(open.call.id)) {
            clients.finish(open, Err(Fault::usage("the call was cancelled")));
        }
    }

    /// Whether the rank waits for the next epoch.
    fn waits(&self, rank: LocalRank) -> bool {
        let mut own = self.waiting.iter().filter(|open| open.call.local_rank == rank);
        own.any(|open| self.is_new(rank) || open.call.operation == Operation::Regroup)
    }

    /// Notes the end of a rank's process, and decides whether another takes its place. `blame`
    /// describes the end, and `cause` is set if the rank failed.
    pub fn end_rank(
        &mut self,
        clients: &mut Clients,
        world: Option<&World>,
        local: LocalRank,
        blame: Fault,
        mut cause: Option<String>,
    ) -> Sequel {
        clients.fail_all(self.waiting.extract_if(.., |open| open.call.local_rank == local), &blame);
        let epoch_can_follow = self.obstacle(None).is_none();
        let made_no_call = clients.rank(local).active_at.is_none();
        let (may_renew, is_going) = (self.may_renew(world), self.is_going());
        // The launcher of a pod that is being stopped ends its ranks when its time runs out.
        let is_excused = !self.processes[local.index()].is_at_fault || self.must_hand_over();
        let process = &mut self.processes[local.index()];
        let has_lost_world = cause.is_some() && world.is_some_and(|world| world.fault().is_some());
        if is_excused && (process.life == Life::Stopping || may_renew && has_lost_world) {
            if self.has_launcher && !self.renewal.is_exhausted() {
                *process = Process { restarts: process.restarts, ..Process::FIRST };
                clients.restart_rank(local);
                return Sequel::Renewal;
            } else if self.has_launcher {
                let (limit, last) = (limits::FRUITLESS_RESTARTS, cause.unwrap_or_default());
                cause = Some(format!("{limit} restarts in a row made no checkpoint; then {last}"));
            }
        }
        // The rank has failed only because a pod was stopped from outside.
        let is_free =
            self.progress.is_evicting && has_lost_world && !process.is_new && !process.is_at_fault;
        let has_restart = |assignment: Assignment| {
            process.restarts < assignment.max_restarts || (is_free && assignment.max_restarts > 0)
        };
        let again = cause.is_some()
            && self.has_launcher
            && !(is_going || self.failed)
            && self.progress.closing.is_none()
            && (epoch_can_follow || made_no_call)
            && self.assignment.is_some_and(has_restart);
        if again {
            let restarts = process.restarts + u32::from(!is_free);
            *process = Process { restarts, needs_no_epoch: made_no_call, ..Process::FIRST };
            clients.restart_rank(local);
        } else {
            process.life = Life::Ended;
            // A rank that ends because it is told to stop has not finished the job.
            let stopped = || format!("{}, as its pod is being stopped", blame.detail);
            let cause = if self.leaving { Some(stopped()) } else { cause.clone() };
            if !self.failed && cause.is_some() {
                self.failed = true;
                self.cause = cause;
            }
            self.ended.get_or_insert(blame);
        }
        self.cause = self.cause.take().filter(|_| self.failed).or(cause);
        match (again, is_free) {
            (true, true) => Sequel::Renewal,
            (true, false) => Sequel::Restart,
            (false, _) => Sequel::None,
        }
    }

    /// Answers the launcher's report that a rank has exited.
    pub fn acknowledge_exit(
        &mut self,
        local_rank: LocalRank,
        rank: Option<Rank>,
        last_fault: Option<Fault>,
        sequel: Sequel,
    ) {
        let (again, is_free) = (sequel != Sequel::None, sequel == Sequel::Renewal);
        self.direct(Direction::ExitAck { local_rank, rank, last_fault, again, is_free });
    }

    fn direct(&mut self, direction: Direction) {
        self.events.push_back(Event::Direct(direction));
    }

    /// Returns the reason, if this pod can be in no later epoch.
    fn obstacle(&self, world: Option<&World>) -> Option<Fault> {
        let lost = |reason: &String| {
            let at_fault = world.map(|world| match world.fault() {
                Some(fault) => fault.ranks.clone(),
                None => world.roster().ranks_of_all(&self.progress.retired),
            });
            Fault::new(FaultKind::PeerLost, at_fault.unwrap_or_default(), reason)
        };
        let dismissed = |why| Some(Fault::new(FaultKind::Dismissed, RankSet::default(), why));
        // A pod outside the roster waits to hear how the job ends, since the job may well succeed.
        let is_outside = self.latest != Epoch(0) && !self.is_on_roster();
        let no_quorum = self.progress.impasse.as_ref().filter(|_| !is_outside);
        let fault = match (&self.progress.closing, &self.ended, no_quorum) {
            (Some(Closing::Finished), ..) => {
                return dismissed("the job has finished without this pod");
            }
            (Some(Closing::Drained), ..) => {
                return dismissed("this pod is being stopped, and has left the job");
            }
            (_, Some(ended), _) => match world.and_then(World::fault) {
                // A rank that ends because another has failed is not to blame.
                Some(first) if first.ranks != ended.ranks => {
                    lost(&format!("{}; and {}", first.detail, ended.detail))
                }
                _ => ended.clone(),
            },
            (_, _, Some(reason)) | (Some(Closing::Failed(reason)), ..) => lost(reason),
            (None, None, None) => return None,
        };
        Some(Fault { detail: format!("cannot join a new epoch: {}", fault.detail), ..fault })
    }

    /// Fails the calls that wait for an epoch which cannot come, and tells the launcher and the
    /// coordinator what has changed.
    pub fn update(&mut self, clients: &mut Clients, hearing: Hearing<'_>, world: Option<&World>) {
        self.renew(clients, world);
        clients.set_joiners(self.progress.joiners.max(self.must_hand_over().into()));
        let obstacle = self.obstacle(world);
        if let Some(fault) = &obstacle {
            clients.fail_all(self.waiting.drain(..), fault);
        }
        let waiting_for = &self.progress.waiting_for;
        match &mut self.absent {
            _ if self.waiting.is_empty() || waiting_for.is_empty() => self.absent = None,
            _ if self.progress.waits_for_many => self.absent = None,
            Some(absent) if absent.iter().any(|pod| waiting_for.binary_search(pod).is_ok()) => {
                absent.retain(|pod| waiting_for.binary_search(pod).is_ok());
            }
            _ => self.absent = Some(waiting_for.clone()),
        }
        self.direct_launcher(clients, world, obstacle);
        let report = self.report(clients, hearing, world);
        if report != self.told.report {
            self.told.report = report.clone();
            self.events.push_back(Event::Report(Box::new(report)));
        }
    }

    /// Lists the ranks that the launcher has yet to start.
    fn due(&self) -> Vec<LocalRank> {
        let is_due =
            |rank: &LocalRank| self.has_launcher && self.processes[rank.index()].life == Life::Due;
        self.local_ranks().filter(is_due).collect()
    }

    fn direct_launcher(
        &mut self,
        clients: &Clients,
        world: Option<&World>,
        obstacle: Option<Fault>,
    ) {
        if !self.has_launcher {
            return;
        }
        let due = self.due();
        let mut closing = self.progress.closing.clone();
        let may_run_alone = closing.is_none()
            && !self.failed
            && due.iter().all(|rank| self.processes[rank.index()].needs_no_epoch);
        let assignment = if self.resumes() {
            let is_in_epoch = obstacle.is_none() && due.iter().all(|rank| !self.is_new(*rank));
            let start = self.progress.start.zip(world).filter(|_| is_in_epoch);
            start.and_then(|(start, world)| start.on(world.roster(), self.pod))
        } else if obstacle.is_none() {
            self.progress.start
        } else {
            self.assignment.filter(|_| may_run_alone)
        };
        match (assignment, obstacle) {
            _ if due.is_empty() || self.is_going() => {}
            (Some(assignment), _) => {
                self.assignment = Some(assignment);
                let start = |local: LocalRank| {
                    (local, self.processes[local.index()].start(assignment.restarts))
                };
                let ranks = due.into_iter().map(start).collect();
                self.direct(Direction::Start(assignment, ranks));
            }
            (None, Some(fault)) if fault.kind != FaultKind::Dismissed => {
                self.failed = true;
                self.cause.get_or_insert_with(|| fault.detail.clone());
                closing.get_or_insert(Closing::Failed(fault.detail));
            }
            _ => {}
        }
        // Ranks that call `agree` can leave between two steps. Other ranks get the signal at once.
        let all_agree = self.progress.drains && clients.ranks().iter().all(|rank| rank.agrees);
        let can_leave_between_steps = self.is_watched() && (all_agree || self.resumes());
        let release = self.leaving && !can_leave_between_steps && closing != Some(Closing::Drained);
        if release && !self.told.released {
            self.told.released = true;
            self.direct(Direction::Release);
        }
        if let Some(closing) = closing.filter(|_| !self.told.closed) {
            self.told.closed = true;
            self.direct(Direction::Close(closing));
        }
        let laggards = world.map(|world| self.laggards(world)).unwrap_or_default();
        if laggards != self.told.laggards {
            self.told.laggards = laggards.clone();
            self.direct(Direction::Laggards(laggards));
        }
    }

    /// Lists the running ranks that have not regrouped, although the job has gone on without them
    /// or a timeout has blamed them.
    fn laggards(&self, world: &World) -> Vec<LocalRank> {
        let timed_out = |local: LocalRank| {
            let stalls = || world.faults().filter(|fault| fault.kind == FaultKind::Stall);
            let is_blamed = |rank| stalls().any(|fault| fault.ranks.contains(rank));
            self.progress.waiting_for.contains(&self.pod)
                && world.roster().rank(self.pod, local).is_some_and(is_blamed)
        };
        let lags = |local: &LocalRank| {
            let process = &self.processes[local.index()];
            (!self.is_on_roster() || timed_out(*local) || (process.is_at_fault && self.resumes()))
                && process.life == Life::Running
                && !process.is_new
                && !self.waits(*local)
        };
        self.local_ranks().filter(lags).collect()
    }

    fn standing(&self) -> Standing {
        match (&self.cause, &self.ended) {
            (Some(reason), _) if self.failed => Standing::Failed { reason: reason.clone() },
            _ if self.local_ranks().all(|rank| self.has_ended(rank)) => Standing::Finished,
            (_, Some(fault)) => Standing::Finishing { reason: fault.detail.clone() },
            _ if self.resumes() && self.joined == Epoch(0) && !self.renewal.is_prepared => {
                Standing::Starting
            }
            _ if self.resumes() => {
                let is_ready = |process: &Process| process.life == Life::Due && process.is_new;
                if self.processes.iter().all(is_ready) {
                    Standing::Ready
                } else {
                    Standing::Working
                }
            }
            _ if self.local_ranks().all(|rank| self.waits(rank)) => Standing::Ready,
            _ if self.local_ranks().any(|rank| self.is_new(rank)) => Standing::Starting,
            _ => Standing::Working,
        }
    }

    fn report(&self, clients: &Clients, hearing: Hearing<'_>, world: Option<&World>) -> Report {
        let mut report = Report {
            epoch: self.latest,
            standing: self.standing(),
            awaits_start: !self.due().is_empty(),
            restarts: self.processes.iter().map(|process| process.restarts).max().unwrap_or(0),
            warm: world.is_some(),
            agrees: self.resumes() || clients.ranks().iter().any(|rank| rank.agrees),
            leaving: self.is_going(),
            resumption: self.renewal.resumption(),
            ..Report::default()
        };
        let Some(world) = world.filter(|_| self.is_on_roster()) else { return report };
        report.milestone =
            self.milestone.filter(|(epoch, _)| *epoch == self.latest).map(|(_, reached)| reached);
        let told = &self.told.report;
        // A failure that comes after all local ranks have left the epoch fails no call here, so it
        // is not reported.
        report.failure_report = match told.standing {
            Standing::Ready if told.epoch == self.latest => told.failure_report.clone(),
            _ => world.faults().next().map(|fault| fault.detail.clone()),
        };
        if matches!(report.standing, Standing::Ready | Standing::Starting) {
            let faults = world.faults().filter(|fault| fault.kind != FaultKind::Mismatch);
            let overdue = (self.overdue.0 == self.latest).then_some(&self.overdue.1);
            let ranks = faults.map(|fault| &fault.ranks).chain(overdue).flat_map(RankSet::iter);
            report.suspects = ranks.map(|rank| world.roster().home(rank).index).collect();
            report.suspects.sort_unstable();
            report.suspects.dedup();
            report.suspects_awaited = overdue.is_some() && self.many_are_overdue;
        }
        let (detector, contacts) = hearing;
        if world.fault().is_some() {
            (report.silent, report.heard) = detector.survey(contacts);
        } else {
            report.doubt = detector.doubt().cloned();
        }
        report.wait =
            self.wait.clone().filter(|wait| wait.overlong.is_some() || self.progress.asks_waits);
        report
    }

    /// Ends the waiting calls that have timed out. Returns true if there were any.
    pub fn expire(&mut self, clients: &mut Clients, world: Option<&World>) -> bool {
        let now = clients.now();
        if self.waiting.iter().all(|open| open.deadline > now) {
            return false;
        }
        let (at_fault, cause) = self.explain_delay(world.filter(|_| self.is_on_roster()));
        self.overdue = (self.latest, at_fault.clone());
        self.many_are_overdue = self.progress.waits_for_many;
        for open in self.waiting.extract_if(.., |open| open.deadline <= now) {
            let detail =
                format!("{} timed out after {:?}: {cause}", open.call.operation, open.timeout);
            clients.finish(open, Err(Fault::new(FaultKind::Stall, at_fault.clone(), detail)));
        }
        true
    }

    /// Says which ranks keep the next epoch from beginning, and how.
    fn explain_delay(&self, world: Option<&World>) -> (RankSet, String) {
        // A pod whose own regroup has just timed out is not ready either, but is not to blame. So
        // only the pods that were never ready count.
        let absent = self.absent.as_deref().unwrap_or_default();
        let roster = world.map(World::roster);
        if let Some(roster) = roster {
            let retired = &self.progress.retired;
            let others = absent.iter().filter(|pod| **pod != self.pod && !retired.contains(pod));
            let mut ranks = roster.ranks_of_all(others);
            let locals = self.local_ranks().filter(|rank| !self.waits(*rank));
            ranks.add(&locals.filter_map(|local| roster.rank(self.pod, local)).collect());
            if !ranks.is_empty() {
                let cause = format!("{} never called regroup()", roster.describe(&ranks));
                return (ranks, cause);
            }
        }
        let has_begun = self.latest != Epoch(0);
        let state = if has_begun { "are not ready" } else { "have not started" };
        let cause = if self.progress.waits_for_many {
            format!("more than {LISTED_PODS} pods {state}")
        } else if !absent.is_empty() {
            format!("these pods {state}: {}", paceline_core::list(absent))
        } else if has_begun && self.progress.epoch == self.latest && !self.is_on_roster() {
            "the running pods have not regrouped to let this one in".into()
        } else {
            "the coordinator has not answered".into()
        };
        (roster.map(|roster| roster.ranks_of_all(absent)).unwrap_or_default(), cause)
    }
}
