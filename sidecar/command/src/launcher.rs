//! Starts and ends one pod's ranks as its sidecar directs, and tells it how each of them ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::future::OptionFuture;
use paceline_core::{Rank, RankSet};
use paceline_io::Lines;
use paceline_protocol::{
    LocalRank,
    checkpoint::Resumption,
    launch::{self, Direction, Ending, Exit, Hello, News},
    limits,
    roster::{Assignment, Closing},
};
use rustix::process::Signal;
use tokio::{
    net::UnixStream,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    children::{Children, Group},
    failure::Failure,
    output::{Tail, say},
    standby::Standby,
};

/// Between SIGTERM and SIGKILL, for a rank that outstays its grace.
const KILL_DELAY: Duration = Duration::from_secs(2);
/// How long a sidecar may take to answer a rank's exit, before it counts as frozen.
const EXIT_ACK_TIME: Duration = Duration::from_secs(5);
const SIDECAR_START: Duration = Duration::from_secs(120);

#[derive(clap::Args, Clone)]
pub struct TorchArgs {
    /// Send the "gloo" groups of PyTorch programs to Paceline
    #[arg(long)]
    replace_gloo: bool,
}

pub struct Launcher {
    pub sockets: PathBuf,
    pub command: Vec<OsString>,
    /// The command of a [`Standby`] server for that, if it can have one.
    pub standby: Option<Vec<OsString>>,
    /// How long ranks have to end, once the job has no more use for them.
    pub grace: Duration,
    pub master_port: u16,
    /// Variables to set unless the user has.
    pub defaults: Vec<(&'static str, &'static str)>,
    pub torch: TorchArgs,
    /// A folder to add to the end of `PYTHONPATH`.
    pub python_path: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Order {
    Forward(Signal),
    /// Starts the grace period, and no more ranks.
    WindDown,
    /// The pod is being stopped. The signal is held for at most this long, so that ranks can leave
    /// at a step boundary. Ending them is left to whoever stops the pod.
    Drain(Signal, Duration),
}

/// Connects to a sidecar, which answers only if its engine runs.
pub async fn greet(
    sockets: &Path,
    probe: bool,
    patience: Duration,
) -> anyhow::Result<Lines<UnixStream>> {
    let (path, deadline) = (launch::launcher_socket(sockets), Instant::now() + patience);
    let stream = loop {
        match UnixStream::connect(&path).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(5)).await,
            result => {
                break result
                    .with_context(|| format!("no sidecar listens on {}", path.display()))?;
            }
        }
    };
    let (mut sidecar, ours) = (Lines::new(stream, limits::LINE_BYTES), launch::VERSION);
    sidecar.send(&Hello { version: ours, probe }).await.context(NOT_STARTED)?;
    let Hello { version, .. } = sidecar.receive().await.context(NOT_STARTED)?;
    let versions = [("the launcher", ours), ("the sidecar", version)];
    ensure!(version == ours, paceline_protocol::version_mismatch("launch", versions));
    Ok(sidecar)
}

const NOT_STARTED: &str = "its sidecar stopped before the job started";

#[derive(Default)]
pub struct Conclusion {
    /// The job's last word to this pod.
    pub closing: Option<Closing>,
    /// A rank has failed, and the sidecar was not there to start it again or to say that it may not.
    pub lacked_sidecar: bool,
}

impl Launcher {
    /// Returns when all ranks have ended and none is to start again. `failed` is told of ranks that
    /// fail and do not start again.
    pub async fn run(
        &self,
        children: &Children,
        orders: &mut mpsc::UnboundedReceiver<Order>,
        mut failed: impl FnMut(Failure),
    ) -> anyhow::Result<Conclusion> {
        let sidecar = tokio::select! {
            sidecar = greet(&self.sockets, false, SIDECAR_START) => sidecar?,
            _ = orders.recv() => return Ok(Conclusion::default()),
        };
        let (mut sidecar, mut ranks) = (Some(sidecar), Ranks::new(self, children, &mut failed));
        while !ranks.are_done() {
            let deadline = ranks.next_deadline();
            let news = tokio::select! {
                biased;
                Some(ended) = ranks.endings.join_next() => Some(ranks.end(ended?)),
                Some(order) = orders.recv() => ranks.obey(order),
                Some(direction) = async { Some(sidecar.as_mut()?.receive().await) } => {
                    match direction {
                        Ok(direction) => ranks.follow(direction),
                        Err(_) => {
                            sidecar = None;
                            ranks.lose_sidecar();
                        }
                    }
                    None
                }
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {
                    ranks.expire();
                    None
                }
            };
            match (&mut sidecar, news) {
                // If this fails, so does the next receive.
                (Some(sidecar), Some(news)) => drop(sidecar.send(&news).await),
                (None, Some(_)) => ranks.lose_sidecar(),
                (_, None) => {}
            }
        }
        ensure!(sidecar.is_some() || ranks.assignment.is_some(), NOT_STARTED);
        Ok(ranks.conclusion)
    }

    fn variables(
        &self,
        assignment: &Assignment,
        local: LocalRank,
        restarts: u32,
        starts: u32,
    ) -> Vec<(&'static str, OsString)> {
        let rank = assignment.first_rank.0 + local.0;
        let pod = assignment.first_rank.0 / assignment.ranks_per_pod;
        let texts = [
            ("PACELINE_LAUNCHED_AS", format!("{rank}/{}", assignment.world_size)),
            // The PyTorch backend sets it, and this job may have been started by a rank of another.
            ("PACELINE_WORLD_OWNER", String::new()),
            ("PACELINE_RESTART_COUNT", restarts.to_string()),
            ("PACELINE_START_COUNT", starts.to_string()),
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", assignment.world_size.to_string()),
            ("LOCAL_RANK", local.to_string()),
            ("LOCAL_WORLD_SIZE", assignment.ranks_per_pod.to_string()),
            ("MASTER_ADDR", assignment.master_address.to_string()),
            ("MASTER_PORT", self.master_port.to_string()),
            ("GROUP_RANK", pod.to_string()),
            ("NODE_RANK", pod.to_string()),
            ("GROUP_WORLD_SIZE", (assignment.world_size / assignment.ranks_per_pod).to_string()),
            ("ROLE_NAME", "default".into()),
            ("ROLE_RANK", rank.to_string()),
            ("ROLE_WORLD_SIZE", assignment.world_size.to_string()),
            // Lightning trusts the other variables only if this one is set. The PyTorch backend
            // knows by its value that no real torchrun has started the process.
            ("TORCHELASTIC_RUN_ID", "paceline".into()),
            ("TORCHELASTIC_RESTART_COUNT", restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", assignment.max_restarts.to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ];
        let texts = texts.into_iter().map(|(name, text)| (name, text.into()));
        texts.chain(self.lasting_variables(local)).collect()
    }

    /// The variables that do not depend on the job's world.
    fn lasting_variables(&self, local: LocalRank) -> Vec<(&'static str, OsString)> {
        // Output goes through a pipe, where Python would otherwise hold it back.
        let defaults = self.defaults.iter().chain(&[("PYTHONUNBUFFERED", "1")]);
        let unset = defaults.filter(|(name, _)| env::var_os(name).is_none()).copied();
        let texts = unset.chain(self.torch.replace_gloo.then_some(("PACELINE_REPLACE_GLOO", "1")));
        let socket = ("PACELINE_SOCKET", launch::rank_socket(&self.sockets, local).into());
        let python_path = self.python_path.as_ref().map(|folder| {
            let given = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
            let folders: Vec<OsString> = given.into_iter().chain([folder.into()]).collect();
            ("PYTHONPATH", folders.join(OsStr::new(":")))
        });
        texts.map(|(name, text)| (name, text.into())).chain([socket]).chain(python_path).collect()
    }
}

struct Process {
    group: Option<Group>,
    rank: u32,
    errors: Tail,
    /// When it gets the next signal.
    deadline: Option<Instant>,
    terminated: bool,
}

struct Ranks<'a> {
    launcher: &'a Launcher,
    children: &'a Children,
    failed: &'a mut dyn FnMut(Failure),
    assignment: Option<Assignment>,
    running: BTreeMap<LocalRank, Process>,
    endings: JoinSet<Exit>,
    /// Ranks that have ended, and until when the sidecar's answer is awaited.
    unacknowledged: BTreeMap<LocalRank, (Failure, Instant)>,
    /// Ranks that are to start again, with their last failure if that uses a restart.
    due: BTreeMap<LocalRank, Option<Failure>>,
    /// How often each rank has been started.
    starts: BTreeMap<LocalRank, u32>,
    /// The job resumes from checkpoints.
    resumes: bool,
    standby: Option<Standby>,
    /// No more ranks start.
    ending: bool,
    draining: bool,
    held: Option<(Signal, Instant)>,
    conclusion: Conclusion,
}

impl<'a> Ranks<'a> {
    fn new(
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

    fn are_done(&self) -> bool {
        let none_to_start = self.ending || (self.assignment.is_some() && self.due.is_empty());
        none_to_start && self.running.is_empty() && self.unacknowledged.is_empty()
    }

    fn follow(&mut self, direction: Direction) {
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
        let variables = self.launcher.lasting_variables(LocalRank(0));
        let start = |command: &Vec<_>| Standby::start(self.children, command, &variables, ranks);
        let warn = |error: &_| say(format_args!("ranks will restart slowly: {error}"));
        self.standby = command.and_then(|command| start(command).inspect_err(warn).ok());
    }

    fn obey(&mut self, order: Order) -> Option<News> {
        match order {
            Order::Forward(signal) => self.signal_all(signal),
            Order::WindDown => self.wind_down(),
            Order::Drain(signal, _) if self.draining => self.signal_all(signal),
            Order::Drain(signal, time) => {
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
        let command = &self.launcher.command;
        let (spawned, errors) = match self.standby.as_ref().and_then(|s| s.start_rank(&variables)) {
            Some((child, errors)) => (Ok(child), errors),
            None => {
                let errors = Tail::default();
                let tail = Some(errors.clone());
                (self.children.spawn(command, &variables, Stdio::null(), tail), errors)
            }
        };
        let group = spawned.as_ref().ok().map(|child| child.group);
        let rank = assignment.first_rank.0 + local_rank.0;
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

    fn end(&mut self, exit: Exit) -> News {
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

    fn lose_sidecar(&mut self) {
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

    fn next_deadline(&self) -> Option<Instant> {
        let signals = self.running.values().filter_map(|process| process.deadline);
        signals
            .chain(self.unacknowledged.values().map(|(_, at)| *at))
            .chain(self.held.map(|(_, at)| at))
            .min()
    }

    fn expire(&mut self) {
        let now = Instant::now();
        if self.held.is_some_and(|(_, at)| at <= now) {
            self.release();
        }
        for process in
            self.running.values_mut().filter(|process| process.deadline.is_some_and(|at| at <= now))
        {
            let signal = if process.terminated { Signal::KILL } else { Signal::TERM };
            process.group.iter().for_each(|group| group.signal(signal));
            (process.deadline, process.terminated) = (Some(now + KILL_DELAY), true);
        }
        let overdue: Vec<_> = self.unacknowledged.extract_if(.., |_, (_, at)| *at <= now).collect();
        overdue.into_iter().for_each(|(local, (failure, _))| self.settle_alone(local, failure));
    }
}
