//! Starts one pod's ranks, and tells its sidecar how each of them ends.

use std::{
    collections::BTreeMap, env, ffi::OsString, fmt, path::PathBuf, process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use paceline_protocol::{
    Fault, LocalRank,
    launch::{self, Assignment, Ending, Exit, Hello, Witness},
    limits,
    lines::Lines,
};
use rustix::process::Signal;
use tokio::{
    net::UnixStream,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::children::{Children, Group};

/// Between SIGTERM and SIGKILL, for a rank that outstays its grace.
const KILL_DELAY: Duration = Duration::from_secs(2);
const WITNESS_TIME: Duration = Duration::from_secs(2);

pub struct Launcher {
    pub sockets: PathBuf,
    pub command: Vec<OsString>,
    /// How long the other ranks have to end, after one has failed.
    pub grace: Duration,
    pub master_port: u16,
    /// Variables to set unless the user has.
    pub defaults: Vec<(&'static str, &'static str)>,
}

#[derive(Clone, Copy)]
pub enum Order {
    Forward(Signal),
    /// Starts the grace period.
    WindDown,
}

/// A rank that did not exit with status 0.
#[derive(Clone)]
pub struct Failure {
    pub rank: u32,
    pub ending: Ending,
    /// The error that its last call ended with.
    pub last_fault: Option<Fault>,
    /// We ended it, after its grace.
    pub terminated: bool,
}

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.ending {
            Ending::Status(status) => status as u8,
            Ending::Signal(signal) => 128 + signal as u8,
            Ending::Other(_) => 1,
        })
    }

    /// The failure that the others follow from. A rank that was told of another's loss can be
    /// quicker to exit than that rank itself.
    pub fn first(failures: &[Self]) -> Option<&Self> {
        let own = |failure: &&Self| failure.last_fault.is_none() && !failure.terminated;
        let first = failures.first()?;
        let blamed = |failure: &&Self| {
            first
                .last_fault
                .as_ref()
                .is_some_and(|fault| fault.ranks.iter().any(|rank| rank.0 == failure.rank))
        };
        Some(failures.iter().filter(own).find(blamed).unwrap_or(first))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} failed first: it {}", self.rank, self.ending)?;
        self.last_fault
            .iter()
            .try_for_each(|fault| write!(f, ", after its last call ended with: {fault}"))
    }
}

impl Launcher {
    /// Returns when all ranks have ended, or if an order comes before they have started.
    pub async fn run(
        &self,
        children: &Children,
        mut orders: mpsc::UnboundedReceiver<Order>,
        mut failed: impl FnMut(Failure),
    ) -> anyhow::Result<()> {
        let (mut sidecar, assignment) = tokio::select! {
            assigned = self.assignment() => assigned?,
            _ = orders.recv() => anyhow::bail!("it was stopped before its ranks started"),
        };
        let (mut groups, mut endings) = (BTreeMap::<LocalRank, Group>::new(), JoinSet::new());
        for local in (0..assignment.ranks_per_pod).map(LocalRank) {
            match children.spawn(&self.command, &self.variables(&assignment, local)) {
                Ok((group, ending)) => {
                    groups.insert(local, group);
                    endings.spawn_local(async move { (local, ending.await) });
                }
                Err(error) => {
                    let ending =
                        Ending::Other(format!("could not start {:?}: {error}", self.command[0]));
                    endings.spawn_local(async move { (local, ending) });
                }
            }
        }
        let (mut deadline, mut terminated) = (None, false);
        loop {
            let signal_all = |signal| groups.values().for_each(|group| group.signal(signal));
            tokio::select! {
                ended = endings.join_next() => {
                    let Some((local_rank, ending)) = ended.transpose()? else { return Ok(()) };
                    let group = groups.remove(&local_rank);
                    let last_fault = report(&mut sidecar, Exit { local_rank, ending: ending.clone() }).await;
                    if !ending.is_clean() {
                        group.iter().for_each(|group| group.signal(Signal::TERM));
                        deadline.get_or_insert(Instant::now() + self.grace);
                        failed(Failure { rank: assignment.first_rank.0 + local_rank.0, ending, last_fault, terminated });
                    }
                }
                Some(order) = orders.recv() => match order {
                    Order::Forward(signal) => signal_all(signal),
                    Order::WindDown => _ = deadline.get_or_insert(Instant::now() + self.grace),
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    signal_all(if terminated { Signal::KILL } else { Signal::TERM });
                    (deadline, terminated) = (Some(Instant::now() + KILL_DELAY), true);
                }
            }
        }
    }

    async fn assignment(&self) -> anyhow::Result<(Lines<UnixStream>, Assignment)> {
        let path = launch::launcher_socket(&self.sockets);
        let patience = Instant::now() + Duration::from_secs(120);
        let stream = loop {
            match UnixStream::connect(&path).await {
                Err(_) if Instant::now() < patience => sleep(Duration::from_millis(5)).await,
                result => {
                    break result
                        .with_context(|| format!("no sidecar listens on {}", path.display()))?;
                }
            }
        };
        let mut sidecar = Lines::new(stream, limits::LINE_BYTES);
        sidecar.send(&Hello { version: launch::VERSION }).await?;
        let assignment: Assignment =
            sidecar.receive().await.context("its sidecar stopped before the job started")?;
        let (ours, theirs) = (launch::VERSION, assignment.version);
        ensure!(
            ours == theirs,
            "the launcher speaks version {ours}, and the sidecar version {theirs}"
        );
        Ok((sidecar, assignment))
    }

    fn variables(
        &self,
        assignment: &Assignment,
        local: LocalRank,
    ) -> Vec<(&'static str, OsString)> {
        let mut texts = vec![
            ("PACELINE_RESTART_COUNT", "0".into()),
            ("RANK", (assignment.first_rank.0 + local.0).to_string()),
            ("WORLD_SIZE", assignment.world_size.to_string()),
            ("LOCAL_RANK", local.to_string()),
            ("LOCAL_WORLD_SIZE", assignment.ranks_per_pod.to_string()),
            ("MASTER_ADDR", assignment.master_address.to_string()),
            ("MASTER_PORT", self.master_port.to_string()),
        ];
        // Output goes through a pipe, where Python would otherwise hold it back.
        let defaults = self.defaults.iter().chain(&[("PYTHONUNBUFFERED", "1")]);
        let unset = defaults.filter(|(name, _)| env::var_os(name).is_none());
        texts.extend(unset.map(|(name, value)| (*name, value.to_string())));
        let socket = ("PACELINE_SOCKET", launch::rank_socket(&self.sockets, local).into());
        texts.into_iter().map(|(name, text)| (name, text.into())).chain([socket]).collect()
    }
}

/// A sidecar that is gone or frozen has nothing to add.
async fn report(sidecar: &mut Lines<UnixStream>, exit: Exit) -> Option<Fault> {
    let ask = async {
        sidecar.send(&exit).await.ok()?;
        loop {
            let witness: Witness = sidecar.receive().await.ok()?;
            if witness.local_rank == exit.local_rank {
                return witness.last_fault;
            }
        }
    };
    timeout(WITNESS_TIME, ask).await.ok()?
}
