//! The processes of one pod's ranks: which run, which are to start again, and when each is ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Stdio,
    time::Duration,
};

use paceline_core::{Rank, RankSet};
use paceline_protocol::{
    LocalRank,
    checkpoint::Resumption,
    launch::{Direction, Ending, Exit, News},
    roster::Assignment,
};
use rustix::process::Signal;
use tokio::{task::JoinSet, time::Instant};

use super::{Conclusion, Hold, Launcher, Order, standby::Standby};
use crate::{
    children::{Children, Group},
    failure::Failure,
    output::{Tail, say},
};

/// Between SIGTERM and SIGKILL, for a rank that the job is waiting to start again.
pub const KILL_DELAY: Duration = Duration::from_secs(2);
/// How long a sidecar may take to answer a rank's exit, before it counts as frozen.
const EXIT_ACK_TIME: Duration = Duration::from_secs(5);

struct Process {
    group: Option<Group>,
    rank: u32,
    errors: Tail,
    /// When it gets the next signal.
    deadline: Option<Instant>,
    terminated: bool,
}

pub struct Ranks<'a> {
    launcher: &'a Launcher,
    children: &'a Children,
    failed: &'a mut dyn FnMut(Failure),
    pub assignment: Option<Assignment>,
    running: BTreeMap<LocalRank, Process>,
    pub endings: JoinSet<Exit>,
    /// Ranks that have ended, and until when the sidecar's answer is awaited.
    unacknowledged: BTreeMap<LocalRank, (Failure, Instant)>,
    /// Ranks that are to start again, with their last failure if that uses a restart.
    due: BTreeMap<LocalRank, Option<Failure>>,
    /// How often each rank has been started.
    starts: BTreeMap<LocalRank, u32>,
    /// The job resumes from checkpoints.
    pub resumes: bool,
    pub standby: Option<Standby>,
    /// No more ranks start.
    ending: bool,
    draining: bool,
    held: Option<(Signal, Instant)>,
    pub conclusion: Conclusion,
}

impl<'a> Ranks<'a> {
    pub fn new(
        launcher: &'a Launcher,
        children: &'a Children,
        failed: &'a mut dyn FnMut(Failure),
    ) -> Self {
        Self {
            launcher,
            children,
            failed,
            assignment: None,
            running: BTreeMap::new(),
            endings: JoinSet::new(),
            unacknowledged: BTreeMap::new(),
            due: BTreeMap::new(),
            starts: BTreeMap::new(),
            resumes: false,
            standby: None,
            ending: false,
            draining: false,
            held: None,
            conclusion: Conclusion::default(),
        }
    }

    pub fn are_done(&self) -> bool {
        let none_to_start = self.ending || (self.assignment.is_some() && self.due.is_empty());
        none_to_start && self.running.is_empty() && self.unacknowledged.is_empty()
    }

    pub fn follow(&mut self, direction: Direction) {
        match direction {
            Direction::Start(..) if self.ending => {}
            Direction::Start(assignment, ranks) => {
                self.assignment = Some(assignment);
                ranks
                    .into_iter()
                    .for_each(|(local, restarts)| self.start(&assignment, local, restarts));
            }
            Direction::Resume(resumption, ranks) => self.prepare_to_resume(resumption, ranks),
            Direction::Stop { ranks, reason } => {
                let processes = || ranks.iter().filter_map(|local| self.running.get(local));
                processes()
                    .filter_map(|process| process.group)
                    .for_each(|g| g.signal(Signal::KILL));
                let ranks: RankSet = processes().map(|process| Rank(process.rank)).collect();
                if !ranks.is_empty() {
                    say(format_args!("stopping {ranks} to resume in a new world: {reason}"));
                }
            }
            Direction::ExitAck { local_rank, is_free: true, .. } => {
                self.unacknowledged.remove(&local_rank);
                self.due.insert(local_rank, None);
            }
            Direction::ExitAck { local_rank, rank, last_fault, again, .. } => {
                if let Some((failure, _)) = self.unacknowledged.remove(&local_rank) {
                    let rank = rank.map_or(failure.rank, |rank| rank.0);
                    self.settle(local_rank, Failure { rank, last_fault, ..failure }, again);
                }
            }
            Direction::Laggards(_) if self.ending => {}
            Direction::Laggards(laggards) => {
                let (laggards, end) =
                    (BTreeSet::from_iter(laggards), Instant::now() + self.launcher.grace);
                for (local, process) in
                    self.running.iter_mut().filter(|(_, process)| !process.terminated)
                {
                    process.deadline =
                        laggards.contains(local).then_some(process.deadline.unwrap_or(end));
                }
            }
            Direction::Release => self.release(),
            Direction::Close(closing) => {
                self.conclusion.closing = Some(closing);
                self.wind_down();
            }
        }
    }

    fn prepare_to_resume(&mut self, resumption: Resumption, ranks: u32) {
        self.resumes = true;
        let command = self.launcher.standby.as_ref().filter(|_| resumption == Resumption::Warm);
        let mut variables = self.launcher.lasting_variables(LocalRank(0));
        variables.extend(self.launcher.thread_limit(ranks));
        let start = |command: &Vec<_>| Standby::start(self.children, command, &variables, ranks);
        let warn = |error: &_| say(format_args!("ranks will restart slowly: {error}"));
        self.standby = command.and_then(|command| start(command).inspect_err(warn).ok());
    }

    pub fn obey(&mut self, order: Order) -> Option<News> {
        match order {
            Order::Forward(signal) => self.signal_all(signal),
            Order::WindDown => self.wind_down(),
            Order::Drain(signal, _) if self.draining => self.signal_all(signal),
            Order::Drain(signal, Hold { step, checkpoint }) => {
                let time = if self.resumes { checkpoint } else { step };
                (self.draining, self.held) = (true, Some((signal, Instant::now() + time)));
                if !self.resumes {
                    self.wind_down();
                }
                return Some(News::Drain);
            }
        }
        None
    }

    fn start(&mut self, assignment: &Assignment, local_rank: LocalRank, restarts: u32) {
        if let Some(Failure { rank, ending, .. }) = self.due.remove(&local_rank).flatten() {
            let limit = assignment.max_restarts;
            say(format_args!(
                "rank {rank} {ending}; starting it again (restart {restarts} of {limit})"
            ));
        }
        let starts = self.starts.entry(local_rank).or_default();
        let mut variables = self.launcher.variables(assignment, local_rank, restarts, *starts);
        variables.push(("PACELINE_RESUMES", if self.resumes { "1" } else { "" }.into()));
        *starts += 1;
        let rank = assignment.first_rank.0 + local_rank.0;
        let chosen = self.launcher.command_of_rank(assignment, rank == 0 && *starts == 1);
        let command = chosen.as_ref().map_or(&self.launcher.command[..], |command| command);
        let (spawned, errors) = match self.standby.as_ref().and_then(|s| s.start_rank(&variables)) {
            Some((child, errors)) => (Ok(child), errors),
            None => {
                let errors = Tail::default();
                let tail = Some(errors.clone());
                let spawn = |_| self.children.spawn(command, &variables, Stdio::null(), tail);
                (chosen.map_err(std::io::Error::other).and_then(spawn), errors)
            }
        };
        let group = spawned.as_ref().ok().map(|child| child.group);
        self.running
            .insert(local_rank, Process { group, rank, errors, deadline: None, terminated: false });
        let spawned = spawned.map_err(|error| format!("could not start {:?}: {error}", command[0]));
        self.endings.spawn_local(async move {
            let ending = match spawned {
                Ok(child) => child.ending().await,
                Err(cause) => Ending::Other(cause),
            };
            Exit { local_rank, ending }
        });
    }

    pub fn end(&mut self, exit: Exit) -> News {
        if let Some(Process { group, rank, errors, terminated, .. }) =
            self.running.remove(&exit.local_rank)
        {
            group
                .filter(|_| !exit.ending.is_clean())
                .iter()
                .for_each(|group| group.signal(Signal::TERM));
            let failure =
                Failure { rank, ending: exit.ending.clone(), last_fault: None, terminated, errors };
            self.unacknowledged.insert(exit.local_rank, (failure, Instant::now() + EXIT_ACK_TIME));
        }
        News::Exit(exit)
    }

    fn settle(&mut self, local: LocalRank, failure: Failure, again: bool) {
        if again && !self.ending {
            self.due.insert(local, Some(failure));
        } else if !failure.ending.is_clean() {
            self.wind_down();
            (self.failed)(failure);
        }
    }

    fn wind_down(&mut self) {
        self.ending = true;
        std::mem::take(&mut self.due).into_values().flatten().for_each(&mut self.failed);
        let end = Instant::now() + self.launcher.grace;
        for process in self.running.values_mut().filter(|process| !process.terminated) {
            process.deadline = (!self.draining).then_some(process.deadline.unwrap_or(end));
        }
    }

    pub fn lose_sidecar(&mut self) {
        self.conclusion.lacked_sidecar |= !self.due.is_empty();
        if self.resumes && !self.draining {
            // They may hang in another backend's collective, and have nothing to save.
            self.signal_all(Signal::KILL);
        }
        self.release();
        self.wind_down();
        for (local, (failure, _)) in std::mem::take(&mut self.unacknowledged) {
            self.settle_alone(local, failure);
        }
    }

    fn settle_alone(&mut self, local: LocalRank, failure: Failure) {
        self.conclusion.lacked_sidecar |= !failure.ending.is_clean();
        self.settle(local, failure, false);
    }

    fn release(&mut self) {
        if let Some((signal, _)) = self.held.take() {
            self.wind_down();
            self.signal_all(signal);
        }
    }

    fn signal_all(&self, signal: Signal) {
        self.running
            .values()
            .filter_map(|process| process.group)
            .for_each(|group| group.signal(signal));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let signals = self.running.values().filter_map(|process| process.deadline);
        signals
            .chain(self.unacknowledged.values().map(|(_, at)| *at))
            .chain(self.held.map(|(_, at)| at))
            .min()
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        if self.held.is_some_and(|(_, at)| at <= now) {
            self.release();
        }
        let kill_delay = if self.ending { self.launcher.kill_delay } else { KILL_DELAY };
        for process in
            self.running.values_mut().filter(|process| process.deadline.is_some_and(|at| at <= now))
        {
            let signal = if process.terminated { Signal::KILL } else { Signal::TERM };
            process.group.iter().for_each(|group| group.signal(signal));
            (process.deadline, process.terminated) = (Some(now + kill_delay), true);
        }
        let overdue: Vec<_> = self.unacknowledged.extract_if(.., |_, (_, at)| *at <= now).collect();
        overdue.into_iter().for_each(|(local, (failure, _))| self.settle_alone(local, failure));
    }
}
