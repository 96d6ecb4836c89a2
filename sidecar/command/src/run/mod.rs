//! `paceline run`: a whole job on one machine. This process is the coordinator and every pod's
//! launcher; the sidecars are real processes with real links.

mod losses;
mod pod;
mod supervisor;

use std::{
    ffi::OsString,
    net::IpAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::value_parser;
use paceline_coordinator::{Job, Membership, Replacement, Shape};
use paceline_core::{PodIndex, check_groups, unit_pods};
use paceline_protocol::{Epoch, limits};
use tokio::net::TcpListener;
use tracing::level_filters::LevelFilter;

use self::{pod::Pod, supervisor::Supervisor};
use crate::{
    children::{Children, stop_signals},
    coordinator,
    launcher::{
        Launcher, TorchArgs, standby,
        torchrun::{self, Torchrun},
    },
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

    /// Start a failed rank again beside its sidecar, this many times in all. Ranks that fail
    /// together use one restart
    #[arg(long, value_name = "R", default_value_t = 0)]
    max_restarts: u32,

    /// How long the other ranks have to end after one has failed
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = crate::seconds)]
    grace: Duration,

    /// If calls fail, write all ranks' last calls to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    #[command(flatten)]
    job: sidecar::JobArgs,

    #[command(flatten)]
    torch: TorchArgs,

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
        check_groups(&self.job.groups, pods * ranks_per_pod)?;
        let unit_pods = unit_pods(&self.job.groups, ranks_per_pod);
        Ok(Shape {
            pods,
            ranks_per_pod,
            min_pods,
            unit_pods,
            max_restarts: self.max_restarts,
            replacement: Replacement::Never,
        })
    }

    /// If the command is torchrun, its options set what ours have not.
    fn follow_torchrun(&mut self) -> anyhow::Result<()> {
        let Some(torchrun) = Torchrun::of(&self.command) else { return Ok(()) };
        let Self { pods, max_restarts, .. } = *self;
        let given = torchrun::Shape { pods, ranks_per_pod: self.job.ranks_per_pod, max_restarts };
        let suggested = torchrun.suggest(given);
        if torchrun.check(suggested) == Ok(None) {
            (self.job.ranks_per_pod, self.max_restarts) =
                (suggested.ranks_per_pod, suggested.max_restarts);
            return Ok(());
        }
        torchrun.check(given).map(drop).map_err(anyhow::Error::msg)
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

pub async fn run(mut args: Args, log: LevelFilter) -> anyhow::Result<ExitCode> {
    args.follow_torchrun()?;
    let shape = args.shape()?;
    // A pod has its streams and the pipes of its sidecar and standby. A rank has pipes, and may
    // have those of its predecessor.
    let files = u64::from(shape.pods * (8 + 4 * shape.ranks_per_pod));
    paceline_io::allow_open_files(coordinator::OTHER_FILES + files);
    let signals = stop_signals()?;
    let folder = coordinator::private_folder()?;
    let job = Job::new(Membership::new(shape, Epoch(0)));
    let pods = prepare(&args, log, folder.path(), &job).await?;
    let (children, sweeper) = Children::new()?;
    let code = Supervisor::start(pods, shape, &job, children).watch(signals).await;
    sweeper.sweep().await;
    let kept =
        job.change(|membership| membership.view(Instant::now()).summary.last_calls.to_json());
    if let Some((file, json)) = args.trace.zip(kept) {
        // The job's own status matters more.
        let written = serde_json::from_str(&json)
            .map_err(Into::into)
            .and_then(|trace| crate::tools::trace::write(&trace, &file));
        written.unwrap_or_else(|error| crate::output::say(format_args!("{error:#}")));
    }
    Ok(code)
}

/// Starts the coordinator, and makes each pod's folder and commands.
async fn prepare(
    args: &Args,
    log: LevelFilter,
    folder: &Path,
    job: &Arc<Job>,
) -> anyhow::Result<Vec<Pod>> {
    let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let invitations = coordinator::start(job, args.bind, vec![node; args.pods as usize])?;
    let master_port = TcpListener::bind((args.bind, 0)).await?.local_addr()?.port();
    // As under torchrun: with every rank on one machine, a full thread pool in each would thrash.
    let crowded = args.pods * args.job.ranks_per_pod > 1;
    let defaults = if crowded { vec![("OMP_NUM_THREADS", "1")] } else { Vec::new() };
    let program = [std::env::current_exe()?.into(), format!("--log={log}").into()];

    let mut pods = Vec::new();
    for (index, invitation) in (0..).map(PodIndex).zip(invitations) {
        let sockets = folder.join(index.to_string());
        let job = args.job.clone().sharing_cores(args.pods).of_pod(index.0 as usize);
        let sidecar = invitation.accept(&sockets, job)?;
        let sidecar =
            args.wrapped(index, program.iter().cloned().chain(sidecar.to_command_line()))?;
        let mut torchrun = Torchrun::of(&args.command);
        if let Some(torchrun) = torchrun.as_mut().filter(|torchrun| !torchrun.workers.is_empty()) {
            torchrun.workers = args.wrapped(index, torchrun.workers.clone())?;
        }
        let launcher = Launcher {
            kill_delay: crate::launcher::KILL_DELAY,
            sockets,
            command: args.wrapped(index, args.command.clone())?,
            torchrun,
            standby: (standby::server_command(&torchrun::unwrapped(&args.command)))
                .map(|command| args.wrapped(index, command))
                .transpose()?,
            grace: args.grace,
            master_port,
            defaults: defaults.clone(),
            torch: args.torch.clone(),
            python_path: None,
        };
        pods.push(Pod { index, sidecar, launcher });
    }
    Ok(pods)
}
