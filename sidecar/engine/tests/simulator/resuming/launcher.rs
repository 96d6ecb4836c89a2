//! Runs the ranks' processes, and obeys the sidecars as the launcher in `sidecar/command` does.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use paceline_engine::{ClientId, Engine};
use paceline_protocol::{
    Fault, FaultKind, GroupInfo, LocalRank, Operation, Reply,
    checkpoint::Call,
    launch::{Direction, Ending},
    roster::Assignment,
};
use rand::RngExt;

use super::{
    keeper::{Error, Settings, train},
    ledger::Ledger,
    process::{Handle, Process, Request},
};
use crate::{
    cluster::{Happening, Ticket},
    job::{CALL_TIMEOUT, GRACE, Job, Program},
    network::{Channel, Host},
};

/// How long a launcher holds the signal that stops its pod.
const DRAIN_TIME: Duration = Duration::from_secs(25);

pub type Resuming = Job<Launchers>;
type Running = Pin<Box<dyn Future<Output = Result<Infallible, Error>>>>;

struct Child {
    process: Rc<Process>,
    /// `None` once it has raised an error or been killed.
    program: Option<Running>,
    calls: BTreeMap<Ticket, Handle>,
    assignment: Assignment,
    /// When its launcher ends it.
    deadline: Option<Instant>,
    has_ended: bool,
    /// The job had a checkpoint when it started.
    is_resumed: bool,
    /// Its sidecar knows that the job resumes.
    resumes: bool,
    is_at_fault: bool,
}

#[derive(Default)]
struct Launcher {
    /// Ranks that are to start again.
    due: BTreeSet<LocalRank>,
    has_started: bool,
    resumes: bool,
    is_ending: bool,
    is_draining: bool,
    holds_signal: bool,
    has_exited: bool,
}

#[derive(Default)]
pub struct Launchers {
    pub settings: Settings,
    pub ledger: Rc<RefCell<Ledger>>,
    /// Ranks often crash before their next checkpoint.
    pub crashes_at_start: bool,
    /// A rank stays until its sidecar has acknowledged its exit.
    children: BTreeMap<usize, Child>,
    launchers: BTreeMap<Host, Launcher>,
}

impl Program for Launchers {
    fn is_running(&self, rank: usize) -> bool {
        self.children.get(&rank).is_some_and(|child| !child.has_ended)
    }

    fn follow(job: &mut Resuming, host: Host, direction: Direction) {
        job.follow(host, direction);
        job.exit_if_done(host);
    }

    fn go_on(job: &mut Resuming, rank: usize, ticket: Ticket, result: Result<Reply, Fault>) {
        if job.cluster.control.stored.as_ref().is_some_and(|roster| roster.milestone.is_some()) {
            let epoch = job.cluster.control.stored.as_ref().map(|roster| roster.epoch);
            let first = &mut job.program.ledger.borrow_mut().first_milestone;
            *first = first.or(epoch);
        }
        let child = job.program.children.get_mut(&rank);
        let Some(handle) = child.and_then(|child| child.calls.remove(&ticket)) else { return };
        if let Ok(Reply::Group(place)) = result {
            job.join(rank, place);
        }
        job.answer(rank, handle, result);
    }

    fn end(job: &mut Resuming, rank: usize, ending: Ending) {
        job.program.children.entry(rank).and_modify(|child| child.is_at_fault = true);
        job.kill(rank, ending);
    }

    fn drain(job: &mut Resuming, host: Host) {
        let launcher = job.launcher(host);
        (launcher.is_draining, launcher.holds_signal) = (true, true);
        if !launcher.resumes {
            job.wind_down(host);
        }
        job.cluster.drain(host);
        job.exit_if_done(host);
        job.after(DRAIN_TIME, move |job| job.release(host));
    }
}

impl Resuming {
    fn launcher(&mut self, host: Host) -> &mut Launcher {
        self.program.launchers.entry(host).or_default()
    }

    fn child(&mut self, rank: usize) -> &mut Child {
        self.program.children.get_mut(&rank).expect("the rank has been started")
    }

    fn home(&self, rank: usize) -> (Host, LocalRank) {
        let per_pod = self.cluster.ranks_per_pod;
        (rank / per_pod, LocalRank((rank % per_pod) as u32))
    }

    /// Does something later, if the rank's process is still the same one.
    fn in_child(&mut self, rank: usize, time: Duration, action: impl FnOnce(&mut Self) + 'static) {
        let process = self.child(rank).process.clone();
        self.after(time, move |job| {
            let child = job.program.children.get(&rank);
            if child.is_some_and(|child| Rc::ptr_eq(&child.process, &process)) {
                action(job);
            }
        });
    }

    fn tell_sidecar(&mut self, rank: usize, action: impl FnOnce(&mut Engine) + 'static) {
        let act = Happening::Act(self.home(rank).0, Box::new(action));
        self.cluster.later(Channel::ToSidecar(rank), act);
    }

    fn start(&mut self, rank: usize, assignment: Assignment) {
        let process = Rc::new(Process::new(self.cluster.rng.random()));
        let (own, ledger) = (process.clone(), self.program.ledger.clone());
        let (settings, is_resumed) = (self.program.settings, ledger.borrow().safe.is_some());
        let child = Child {
            process,
            program: Some(Box::pin(async move { train(&own, &ledger, settings).await })),
            calls: BTreeMap::new(),
            assignment,
            deadline: None,
            has_ended: false,
            is_resumed,
            resumes: self.launcher(self.home(rank).0).resumes,
            is_at_fault: false,
        };
        assert!(self.program.children.insert(rank, child).is_none(), "{rank} was started twice");
        self.poll(rank);
    }

    fn join(&mut self, rank: usize, place: GroupInfo) {
        let (host, local) = self.home(rank);
        let Child { assignment, is_resumed, .. } = *self.child(rank);
        let given = (assignment.first_rank.0 + local.0, assignment.world_size);
        assert!(!is_resumed || given == (place.rank.0, place.size), "{given:?} for {place:?}");
        self.cluster.epochs.insert(rank, place.epoch);
        let homes = &mut self.program.ledger.borrow_mut().homes;
        homes.entry(place.epoch).or_default().insert(place.rank.0, host);
    }

    fn answer(&mut self, rank: usize, handle: Handle, result: Result<Reply, Fault>) {
        self.child(rank).process.answers.borrow_mut().insert(handle, result);
        self.poll(rank);
    }

    fn poll(&mut self, rank: usize) {
        let child = self.child(rank);
        let Some(program) = &mut child.program else { return };
        let outcome = program.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        for (handle, request) in child.process.requests.take() {
            match request {
                Request::Sleep(time) => self
                    .in_child(rank, time, move |job| job.answer(rank, handle, Ok(Reply::Nothing))),
                Request::Call(_, operation, _)
                    if *operation == Operation::Checkpoint(Call::Locate)
                        && self.program.crashes_at_start
                        && self.cluster.rng.random() =>
                {
                    return self.end(rank, Ending::Signal(11));
                }
                Request::Call(group, operation, input) => {
                    self.child(rank).resumes |=
                        matches!(*operation, Operation::Checkpoint(Call::Resume(_)));
                    let waits = matches!(*operation, Operation::Join | Operation::Regroup);
                    let timeout = (!waits).then_some(CALL_TIMEOUT);
                    let ticket = self.cluster.call(rank, group, *operation, input, timeout);
                    self.child(rank).calls.insert(ticket, handle);
                }
            }
        }
        self.latest = self.program.ledger.borrow().latest;
        if let Poll::Ready(Err(error)) = outcome {
            self.raise(rank, error);
        }
    }

    /// As in `exits.py`, the rank gives up first, and takes a while to exit.
    fn raise(&mut self, rank: usize, error: Error) {
        println!("rank {rank} raises {error:?}");
        self.errors += 1;
        let child = self.child(rank);
        child.program = None;
        match error {
            Error::Call(fault) => assert_ne!(fault.kind, FaultKind::Mismatch, "{fault}"),
            Error::Lost => child.is_at_fault = true,
            Error::NotRestarted => assert!(!child.is_resumed, "rank {rank} outlived its world"),
        }
        let local = self.home(rank).1;
        self.tell_sidecar(rank, move |engine| engine.give_up(local, "raised an error"));
        let time = self.up_to(1000);
        self.in_child(rank, time, move |job| job.kill(rank, Ending::Status(1)));
    }

    /// The sidecar may see the rank's session end before the launcher reports its exit.
    fn kill(&mut self, rank: usize, ending: Ending) {
        if !self.program.is_running(rank) {
            return;
        }
        let child = self.child(rank);
        (child.program, child.has_ended) = (None, true);
        child.calls.clear();
        if self.cluster.rng.random() {
            self.tell_sidecar(rank, move |engine| engine.close_client(ClientId(rank as u64)));
        }
        let time = self.up_to(100);
        self.after(time, move |job| {
            job.cluster.exit(rank, ending);
            job.cluster.thaw(rank);
        });
    }

    fn set_deadline(&mut self, rank: usize, has_deadline: bool) {
        let end = self.cluster.now + GRACE;
        let deadline = &mut self.child(rank).deadline;
        *deadline = has_deadline.then_some(deadline.unwrap_or(end));
        self.in_child(rank, GRACE, move |job| {
            if job.child(rank).deadline == Some(end) {
                job.kill(rank, Ending::Signal(15));
            }
        });
    }

    fn follow(&mut self, host: Host, direction: Direction) {
        let first = host * self.cluster.ranks_per_pod;
        let launcher = self.launcher(host);
        match direction {
            _ if launcher.has_exited => {}
            Direction::Start(..) | Direction::Laggards(_) if launcher.is_ending => {}
            Direction::Start(assignment, ranks) => {
                launcher.has_started = true;
                for (local, _) in ranks {
                    self.launcher(host).due.remove(&local);
                    self.start(first + local.index(), assignment);
                }
            }
            Direction::Resume(..) => {
                launcher.resumes = true;
                let import = self.up_to(3000);
                self.after(import, move |job| job.cluster.tell(host, Engine::set_prepared));
            }
            Direction::Stop { ranks, .. } => {
                ranks.iter().for_each(|local| self.kill(first + local.index(), Ending::Signal(9)));
            }
            Direction::ExitAck { local_rank, last_fault, again, is_free, .. } => {
                let starts_again = is_free || (again && !launcher.is_ending);
                launcher.due.extend(starts_again.then_some(local_rank));
                let rank = first + local_rank.index();
                let child = self.program.children.remove(&rank).expect("the rank has exited");
                if again && !is_free {
                    self.check_restart(rank, &child, last_fault);
                }
                if !starts_again {
                    self.wind_down(host);
                }
            }
            Direction::Laggards(laggards) => {
                for rank in self.ranks_of(host) {
                    self.set_deadline(rank, laggards.contains(&self.home(rank).1));
                }
            }
            Direction::Release => self.release(host),
            Direction::Close(closing) => {
                println!("pod {host} is closed: {closing:?}");
                self.wind_down(host);
            }
        }
    }

    /// Only a rank that has failed by itself or has held the others up may use a restart.
    fn check_restart(&self, rank: usize, child: &Child, last_fault: Option<Fault>) {
        let own = child.assignment.first_rank.0 + self.home(rank).1.0;
        let was_late = last_fault.as_ref().is_some_and(|fault| {
            fault.kind == FaultKind::Stall && fault.ranks.iter().any(|late| late.0 == own)
        });
        let is_stuck = self.program.crashes_at_start || self.program.ledger.borrow().losses > 0;
        assert!(
            child.is_at_fault || was_late || is_stuck || !child.resumes,
            "rank {rank} uses a restart after {last_fault:?}"
        );
    }

    fn wind_down(&mut self, host: Host) {
        let launcher = self.launcher(host);
        launcher.is_ending = true;
        let has_deadline = !launcher.is_draining;
        self.ranks_of(host).into_iter().for_each(|rank| self.set_deadline(rank, has_deadline));
    }

    fn release(&mut self, host: Host) {
        if std::mem::take(&mut self.launcher(host).holds_signal) {
            self.wind_down(host);
            self.ranks_of(host).into_iter().for_each(|rank| self.kill(rank, Ending::Signal(15)));
            self.exit_if_done(host);
        }
    }

    /// The pod ends soon after its launcher.
    fn exit_if_done(&mut self, host: Host) {
        let has_children = self.program.children.keys().any(|rank| self.home(*rank).0 == host);
        let launcher = self.launcher(host);
        if !has_children && (launcher.is_ending || launcher.has_started && launcher.due.is_empty())
        {
            if std::mem::replace(&mut launcher.has_exited, true) {
                return;
            }
            let detach = |engine: &mut Engine| engine.detach_launcher(&Ending::Signal(9));
            self.tell_sidecar(host * self.cluster.ranks_per_pod, detach);
            let time = self.up_to(1000);
            self.after(time, move |job| job.kill_pod(host, true));
        }
    }
}
