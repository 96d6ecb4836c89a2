//! `paceline run`: a whole job on one machine. This process is the coordinator and every pod's
//! launcher; the sidecars are real processes that speak real QUIC.

mod pod;
mod tokens;

use std::{
    ffi::OsString, fs, net::IpAddr, os::unix::fs::PermissionsExt, path::Path, process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::value_parser;
use paceline_coordinator::{Job, Shape};
use paceline_core::PodIndex;
use paceline_identity::Identity;
use paceline_protocol::{LocalRank, launch::rank_socket, limits};
use rustix::process::Signal;
use tokio::{net::TcpListener, sync::mpsc};
use tracing::level_filters::LevelFilter;

use self::{
    pod::{Pod, Report},
    tokens::Tokens,
};
use crate::{
    children::{Children, stop_signals},
    launcher::{Failure, Launcher, Order},
    output::say,
    sidecar,
};

#[derive(clap::Args)]
pub struct Args {
    /// The number of pods
    #[arg(short = 'n', long, value_name = "PODS", value_parser = value_parser!(u32).range(1..=1024))]
    pods: u32,

    /// Go on without failed pods while this many remain
    #[arg(long, value_name = "M", value_parser = value_parser!(u32).range(1..))]
    min_pods: Option<u32>,

    /// How long the other ranks have to end after one has failed
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = crate::seconds)]
    grace: Duration,

    #[command(flatten)]
    job: sidecar::JobArgs,

    /// The coordinator's address, which every pod must be able to reach
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    bind: IpAddr,

    /// Start each pod's processes through this command, with {pod} replaced by the pod's index,
    /// as in "ip netns exec net{pod}"
    #[arg(long, value_name = "COMMAND")]
    pod_wrapper: Option<String>,

    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn shape(&self) -> anyhow::Result<Shape> {
        let (pods, ranks_per_pod) = (self.pods, self.job.ranks_per_pod);
        let min_pods = self.min_pods.unwrap_or(pods);
        ensure!(min_pods <= pods, "--min-pods is {min_pods}, but the job has only {pods} pods");
        ensure!(pods * ranks_per_pod <= limits::RANKS, "a job has at most {} ranks", limits::RANKS);
        self.job.check()?;
        self.job.groups.iter().try_for_each(|group| group.over(pods * ranks_per_pod).map(drop))?;
        Ok(Shape { pods, ranks_per_pod, min_pods })
    }

    fn wrapped(
        &self,
        pod: PodIndex,
        words: impl IntoIterator<Item = OsString>,
    ) -> anyhow::Result<Vec<OsString>> {
        let wrapper =
            self.pod_wrapper.as_deref().unwrap_or_default().replace("{pod}", &pod.to_string());
        let wrapper = shlex::split(&wrapper).context("--pod-wrapper has an unclosed quote")?;
        Ok(wrapper.into_iter().map(OsString::from).chain(words).collect())
    }
}

pub async fn run(args: Args, log: LevelFilter) -> anyhow::Result<ExitCode> {
    let shape = args.shape()?;
    let signals = stop_signals()?;
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new()
        .prefix("paceline-")
        .permissions(private)
        .tempdir()
        .context("cannot make a folder for the sockets")?;
    let (children, sweeper) = Children::new()?;
    let (sender, reports) = mpsc::unbounded_channel();
    let mut job = Supervisor {
        shape,
        pods: Vec::new(),
        failures: Vec::new(),
        pod_failure: None,
        signal: None,
    };

    let started = start(&args, log, folder.path(), &children, &sender, &mut job.pods).await;
    if started.is_err() {
        job.order_all(Order::WindDown);
    }
    drop(children);
    job.watch(reports, signals).await;
    job.pods.iter().for_each(Pod::kill_sidecar);
    sweeper.sweep().await;
    started.map(|()| job.conclude())
}

async fn start(
    args: &Args,
    log: LevelFilter,
    folder: &Path,
    children: &Children,
    reports: &mpsc::UnboundedSender<(PodIndex, Report)>,
    pods: &mut Vec<Pod>,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind((args.bind, 0))
        .await
        .with_context(|| format!("cannot listen on {}", args.bind))?;
    let (coordinator, identity, job) =
        (listener.local_addr()?, Identity::generate()?, Job::new(args.shape()?));
    let (coordinator_key, tokens) = (identity.public_key(), Tokens::new(job.clone(), args.pods)?);
    let secrets = tokens.secrets.clone();
    tokio::spawn(paceline_coordinator::serve(listener, identity, tokens));
    let master_port = TcpListener::bind((args.bind, 0)).await?.local_addr()?.port();
    // As under torchrun: with every rank on one machine, a full thread pool in each would thrash.
    let crowded = args.pods * args.job.ranks_per_pod > 1;
    let defaults = if crowded { vec![("OMP_NUM_THREADS", "1")] } else { Vec::new() };
    let program = [std::env::current_exe()?.into(), format!("--log={log}").into()];

    for (index, secret) in (0..).map(PodIndex).zip(secrets) {
        let sockets = folder.join(index.to_string());
        let longest = rank_socket(&sockets, LocalRank(limits::RANKS_PER_POD));
        std::os::unix::net::SocketAddr::from_pathname(&longest).with_context(|| {
            format!(
                "{} is too long a path for a socket; set TMPDIR to a shorter one",
                longest.display()
            )
        })?;
        let token_file = sockets.join("token");
        fs::create_dir(&sockets).and_then(|()| fs::write(&token_file, secret))?;
        let sidecar = sidecar::Args {
            sockets: sockets.clone(),
            coordinator,
            coordinator_key,
            token_file,
            job: args.job.clone(),
        };
        let sidecar =
            args.wrapped(index, program.iter().cloned().chain(sidecar.to_command_line()))?;
        let launcher = Launcher {
            sockets,
            command: args.wrapped(index, args.command.clone())?,
            grace: args.grace,
            master_port,
            defaults: defaults.clone(),
        };
        let pod = Pod::start(index, &sidecar, launcher, children, &job, reports);
        pods.push(pod.with_context(|| format!("cannot start {:?}", sidecar[0]))?);
    }
    Ok(())
}

struct Supervisor {
    shape: Shape,
    pods: Vec<Pod>,
    failures: Vec<Failure>,
    /// Set if a pod was lost before any rank failed.
    pod_failure: Option<String>,
    signal: Option<Signal>,
}

impl Supervisor {
    fn order_all(&self, order: Order) {
        self.pods.iter().for_each(|pod| pod.order(order));
    }

    fn healthy(&self) -> u32 {
        self.pods.iter().filter(|pod| !pod.failed).count() as u32
    }

    async fn watch(
        &mut self,
        mut reports: mpsc::UnboundedReceiver<(PodIndex, Report)>,
        mut signals: mpsc::Receiver<Signal>,
    ) {
        while !self.pods.iter().all(|pod| pod.ended) {
            tokio::select! {
                Some((index, report)) = reports.recv() => self.note(index, report),
                Some(signal) = signals.recv() => {
                    // A second Ctrl-C does not wait.
                    self.order_all(Order::Forward(if self.signal.is_some() { Signal::KILL } else { signal }));
                    self.order_all(Order::WindDown);
                    self.signal.get_or_insert(signal);
                }
            }
        }
    }

    fn note(&mut self, index: PodIndex, report: Report) {
        let pod = &mut self.pods[index.0 as usize];
        let reason = match report {
            Report::Ended => return pod.ended = true,
            Report::RankFailed(failure) => {
                let reason = format!("rank {} {}", failure.rank, failure.ending);
                self.failures.push(failure);
                reason
            }
            Report::PodFailed(reason) => {
                if self.failures.is_empty() {
                    self.pod_failure.get_or_insert(format!("pod {index} failed first: {reason}"));
                }
                reason
            }
        };
        pod.order(Order::WindDown);
        if std::mem::replace(&mut pod.failed, true) {
            return;
        }
        if self.healthy() < self.shape.min_pods {
            self.order_all(Order::WindDown);
        } else if self.signal.is_none() {
            say(format_args!(
                "pod {index} failed: {reason}; the job may go on with {} pods",
                self.healthy()
            ));
        }
    }

    fn conclude(&self) -> ExitCode {
        if let Some(signal) = self.signal {
            say(format_args!("stopped by signal {}", signal.as_raw()));
            return ExitCode::from(128 + signal.as_raw() as u8);
        }
        match (&self.pod_failure, Failure::first(&self.failures)) {
            _ if self.healthy() >= self.shape.min_pods => ExitCode::SUCCESS,
            (None, Some(failure)) => {
                say(failure);
                failure.exit_code()
            }
            (reason, _) => {
                reason.iter().for_each(say);
                ExitCode::FAILURE
            }
        }
    }
}
