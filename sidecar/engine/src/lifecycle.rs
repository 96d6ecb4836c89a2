//! The pod's life between epochs: ranks that start, end and wait for the next epoch.
//!
//! All that the coordinator and the launcher are told follows from the state here, in
//! [`Lifecycle::update`].

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{
    Epoch, Fault, FaultKind, LocalRank, Operation,
    launch::Direction,
    roster::{Assignment, Closing, Progress, Report, Standing, Wait},
};

use crate::{
    Event,
    call::Open,
    context::{Context, Life},
    world::World,
};

#[derive(Default)]
pub struct Lifecycle {
    /// Calls to `regroup`, and all calls of ranks that have been in no epoch yet.
    pub waiting: Vec<Open>,
    /// Of the newest roster, which this pod may not be on.
    pub latest: Epoch,
    pub progress: Progress,
    pub has_launcher: bool,
    pub leaving: bool,
    pub wait: Option<Wait>,
    /// The end of the first rank that does not start again.
    ended: Option<Fault>,
    /// The cause of the last failure of a rank, and whether the pod has failed with it.
    cause: Option<String>,
    failed: bool,
    /// The last that ranks were started with.
    assignment: Option<Assignment>,
    /// The pods that have not been ready at any time since calls began to wait here.
    absent: Option<Vec<PodIndex>>,
    /// Those that a timeout of `regroup` has named, in this epoch.
    overdue: (Epoch, RankSet),
    told: Told,
}

#[derive(Default)]
struct Told {
    report: Report,
    laggards: Vec<LocalRank>,
    released: bool,
    closed: bool,
}

impl Lifecycle {
    pub fn is_seated(&self, cx: &Context) -> bool {
        cx.epoch == self.latest && cx.epoch != Epoch(0)
    }

    /// Whether the others still watch this pod, and it them.
    pub fn is_watched(&self, cx: &Context) -> bool {
        self.is_seated(cx) && !self.failed && self.progress.closing.is_none()
    }

    fn waits(&self, cx: &Context, rank: LocalRank) -> bool {
        let is_new = cx.ranks[rank.index()].is_new;
        let own = || self.waiting.iter().filter(|open| open.call.local_rank == rank);
        own().any(|open| is_new || open.call.operation == Operation::Regroup)
    }

    /// Notes the end of a rank's process, with `cause` if it failed. Returns true if it starts again.
    pub fn end_rank(
        &mut self,
        cx: &mut Context,
        local: LocalRank,
        blame: Fault,
        cause: Option<String>,
    ) -> bool {
        for open in self.waiting.extract_if(.., |open| open.call.local_rank == local) {
            cx.finish(open, Err(blame.clone()));
        }
        let goes_on = self.obstacle(cx, None).is_none();
        let rank = &mut cx.ranks[local.index()];
        let again = cause.is_some()
            && self.has_launcher
            && !(self.leaving || self.failed)
            && self.progress.closing.is_none()
            && (goes_on || rank.active_at.is_none())
            && self.assignment.is_some_and(|assignment| rank.restarts < assignment.max_restarts);
        if again {
            rank.restart();
        } else {
            rank.life = Life::Ended;
            // A rank that ends because it is told to stop has not finished the job.
            let stopped = || format!("{}, as its pod is being stopped", blame.detail);
            let cause = if self.leaving { Some(stopped()) } else { cause.clone() };
            if !self.failed && cause.is_some() {
                (self.failed, self.cause) = (true, cause);
            }
            self.ended.get_or_insert(blame);
        }
        self.cause = self.cause.take().filter(|_| self.failed).or(cause);
        again
    }

    /// Why this pod will be in no later epoch.
    fn obstacle(&self, cx: &Context, world: Option<&World>) -> Option<Fault> {
        let lost = |reason: &String| {
            let at_fault = world.map(|world| match &world.fault {
                Some(fault) => fault.ranks.clone(),
                None => world.roster.ranks_of_all(&self.progress.retired),
            });
            Fault::new(FaultKind::PeerLost, at_fault.unwrap_or_default(), reason)
        };
        let dismissed = |why| Some(Fault::new(FaultKind::Dismissed, RankSet::default(), why));
        // A pod outside the roster waits to hear how the job ends, since it may well succeed.
        let is_outside = self.latest != Epoch(0) && !self.is_seated(cx);
        let impasse = self.progress.impasse.as_ref().filter(|_| !is_outside);
        let fault = match (&self.progress.closing, &self.ended, impasse) {
            (Some(Closing::Finished), ..) => {
                return dismissed("the job has finished without this pod");
            }
            (Some(Closing::Drained), ..) => {
                return dismissed("this pod is being stopped, and has left the job");
            }
            (_, Some(ended), _) => match world.and_then(|world| world.fault.as_ref()) {
                // A rank that ends because of a verdict is not to blame.
                Some(verdict) if verdict.ranks != ended.ranks => {
                    lost(&format!("{}; and {}", verdict.detail, ended.detail))
                }
                _ => ended.clone(),
            },
            (_, _, Some(reason)) | (Some(Closing::Failed(reason)), ..) => lost(reason),
            (None, None, None) => return None,
        };
        Some(Fault { detail: format!("cannot join a new epoch: {}", fault.detail), ..fault })
    }

    /// Fails calls that wait in vain, and passes on whatever has changed.
    pub fn update(&mut self, cx: &mut Context, world: Option<&World>) {
        let obstacle = self.obstacle(cx, world);
        if let Some(fault) = &obstacle {
            self.waiting.drain(..).for_each(|open| cx.finish(open, Err(fault.clone())));
        }
        let waiting_for = &self.progress.waiting_for;
        match &mut self.absent {
            _ if self.waiting.is_empty() || waiting_for.is_empty() => self.absent = None,
            Some(absent) if absent.iter().any(|pod| waiting_for.binary_search(pod).is_ok()) => {
                absent.retain(|pod| waiting_for.binary_search(pod).is_ok());
            }
            _ => self.absent = Some(waiting_for.clone()),
        }
        self.direct_launcher(cx, world, obstacle);
        let report = self.report(cx, world);
        if report != self.told.report {
            self.told.report = report.clone();
            cx.events.push_back(Event::Report(Box::new(report)));
        }
    }

    fn due(&self, cx: &Context) -> Vec<LocalRank> {
        let is_due =
            |rank: &LocalRank| self.has_launcher && cx.ranks[rank.index()].life == Life::Due;
        cx.local_ranks().filter(is_due).collect()
    }

    fn direct_launcher(
        &mut self,
        cx: &mut Context,
        world: Option<&World>,
        obstacle: Option<Fault>,
    ) {
        if !self.has_launcher {
            return;
        }
        let (due, mut closing) = (self.due(cx), self.progress.closing.clone());
        let alone = closing.is_none()
            && !self.failed
            && due.iter().all(|rank| cx.ranks[rank.index()].needs_no_epoch);
        let assignment = if obstacle.is_none() {
            self.progress.start
        } else {
            self.assignment.filter(|_| alone)
        };
        match (assignment, obstacle) {
            _ if due.is_empty() || self.leaving => {}
            (Some(assignment), _) => {
                self.assignment = Some(assignment);
                let start =
                    |local: LocalRank| (local, cx.ranks[local.index()].start(assignment.restarts));
                let ranks = due.into_iter().map(start).collect();
                cx.events.push_back(Event::Direct(Direction::Start(assignment, ranks)));
            }
            (None, Some(fault)) if fault.kind != FaultKind::Dismissed => {
                self.failed = true;
                self.cause.get_or_insert_with(|| fault.detail.clone());
                closing.get_or_insert(Closing::Failed(fault.detail));
            }
            _ => {}
        }
        let at_a_step =
            self.progress.drains && self.is_watched(cx) && cx.ranks.iter().all(|rank| rank.agrees);
        let release = self.leaving && !at_a_step && closing != Some(Closing::Drained);
        if release && !std::mem::replace(&mut self.told.released, true) {
            cx.events.push_back(Event::Direct(Direction::Release));
        }
        if let Some(closing) = closing.filter(|_| !self.told.closed) {
            self.told.closed = true;
            cx.events.push_back(Event::Direct(Direction::Close(closing)));
        }
        let laggards = world.map(|world| self.laggards(cx, world)).unwrap_or_default();
        if laggards != self.told.laggards {
            self.told.laggards = laggards.clone();
            cx.events.push_back(Event::Direct(Direction::Laggards(laggards)));
        }
    }

    /// Ranks that the job has gone on without, or that it waits for though a timeout named them.
    fn laggards(&self, cx: &Context, world: &World) -> Vec<LocalRank> {
        let timed_out = |local: LocalRank| {
            let stalls = || world.faults().filter(|fault| fault.kind == FaultKind::Stall);
            self.progress.waiting_for.contains(&cx.pod)
                && (world.roster.rank(cx.pod, local))
                    .is_some_and(|rank| stalls().any(|fault| fault.ranks.contains(rank)))
        };
        let lags = |local: &LocalRank| {
            let rank = &cx.ranks[local.index()];
            (!self.is_seated(cx) || timed_out(*local))
                && rank.life == Life::Running
                && !rank.is_new
                && !self.waits(cx, *local)
        };
        cx.local_ranks().filter(lags).collect()
    }

    fn standing(&self, cx: &Context) -> Standing {
        match (&self.cause, &self.ended) {
            (Some(reason), _) if self.failed => Standing::Failed { reason: reason.clone() },
            _ if cx.ranks.iter().all(|rank| rank.life == Life::Ended) => Standing::Finished,
            (_, Some(fault)) => Standing::Finishing { reason: fault.detail.clone() },
            _ if cx.local_ranks().all(|rank| self.waits(cx, rank)) => Standing::Ready,
            _ if cx.ranks.iter().any(|rank| rank.is_new) => Standing::Starting,
            _ => Standing::Working,
        }
    }

    fn report(&self, cx: &Context, world: Option<&World>) -> Report {
        let mut report = Report {
            epoch: self.latest,
            standing: self.standing(cx),
            awaits_start: !self.due(cx).is_empty(),
            restarts: cx.ranks.iter().map(|rank| rank.restarts).max().unwrap_or(0),
            warm: world.is_some(),
            agrees: cx.ranks.iter().any(|rank| rank.agrees),
            leaving: self.leaving,
            ..Report::default()
        };
        let Some(world) = world.filter(|_| self.is_seated(cx)) else { return report };
        let told = &self.told.report;
        // What happens to an epoch after all ranks have left it fails no call.
        report.verdict = match told.standing {
            Standing::Ready if told.epoch == self.latest => told.verdict.clone(),
            _ => world.faults().next().map(|fault| fault.detail.clone()),
        };
        if matches!(report.standing, Standing::Ready | Standing::Starting) {
            let faults = world.faults().filter(|fault| fault.kind != FaultKind::Mismatch);
            let overdue = (self.overdue.0 == self.latest).then_some(&self.overdue.1);
            let ranks = faults.map(|fault| &fault.ranks).chain(overdue).flat_map(RankSet::iter);
            report.suspects = ranks.map(|rank| world.roster.home(rank).index).collect();
            report.suspects.sort_unstable();
            report.suspects.dedup();
        }
        if world.fault.is_some() {
            (report.silent, report.heard) = cx.contacts.survey();
        }
        report.wait =
            self.wait.clone().filter(|wait| wait.overlong.is_some() || self.progress.asks_waits);
        report
    }

    /// Ends the waiting calls whose time is up.
    pub fn expire(&mut self, cx: &mut Context, world: Option<&World>) {
        if self.waiting.iter().all(|open| open.deadline > cx.now) {
            return;
        }
        let (at_fault, cause) = self.hold_up(cx, world.filter(|_| self.is_seated(cx)));
        self.overdue = (self.latest, at_fault.clone());
        let now = cx.now;
        for open in self.waiting.extract_if(.., |open| open.deadline <= now) {
            let detail =
                format!("{} timed out after {:?}: {cause}", open.call.operation, open.timeout);
            cx.finish(open, Err(Fault::new(FaultKind::Stall, at_fault.clone(), detail)));
        }
        self.update(cx, world);
    }

    fn hold_up(&self, cx: &Context, world: Option<&World>) -> (RankSet, String) {
        // A pod whose own regroup has just timed out is not ready either, but is not to blame.
        let (waiting_for, retired) =
            (self.absent.as_deref().unwrap_or_default(), &self.progress.retired);
        if let Some(World { roster, .. }) = world {
            let others = waiting_for.iter().filter(|pod| **pod != cx.pod && !retired.contains(pod));
            let mut ranks = roster.ranks_of_all(others);
            let locals = cx.local_ranks().filter(|rank| !self.waits(cx, *rank));
            ranks.add(&locals.filter_map(|local| roster.rank(cx.pod, local)).collect());
            if !ranks.is_empty() {
                let cause = format!("{} never called regroup()", roster.describe(&ranks));
                return (ranks, cause);
            }
        }
        let cause = match (waiting_for, self.progress.epoch == self.latest && !self.is_seated(cx)) {
            ([], true) if self.latest != Epoch(0) => {
                "the running pods have not regrouped to let this one in".into()
            }
            ([], _) => "the coordinator has not answered".into(),
            (pods, _) => {
                let state =
                    if self.latest == Epoch(0) { "have not started" } else { "are not ready" };
                format!("these pods {state}: {}", paceline_core::list(pods))
            }
        };
        (world.map(|world| world.roster.ranks_of_all(waiting_for)).unwrap_or_default(), cause)
    }
}
