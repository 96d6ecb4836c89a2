//! `paceline launch`, the first process of a training container, and `paceline probe`.

use std::{ffi::OsString, fs, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use paceline_protocol::{launch::STOPPED, roster::Closing};
use tokio::sync::mpsc;

use crate::{
    children::{Children, stop_signals},
    failure::Failure,
    launcher::{
        Hold, Launcher, Order, TorchArgs, greet, standby,
        torchrun::{self, Torchrun},
    },
    output::say,
};

#[derive(clap::Args)]
pub struct Args {
    /// The folder with the sidecar's sockets
    #[arg(long, value_name = "FOLDER")]
    sockets: PathBuf,

    /// How long the other ranks have to end after one has failed
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = crate::seconds)]
    grace: Duration,

    /// How long they have after the SIGTERM that follows, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = crate::seconds)]
    kill_delay: Duration,

    /// How long SIGTERM is held back in an elastic job, so that ranks can leave at a step boundary
    #[arg(long, value_name = "SECONDS", default_value = "7", value_parser = crate::seconds)]
    drain_time: Duration,

    /// The same in a job that resumes from checkpoints, whose ranks first make one
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = crate::seconds)]
    handover_time: Duration,

    /// A file to add the cause of a failure to
    #[arg(long, value_name = "FILE")]
    termination_log: Option<PathBuf>,

    /// The ranks' MASTER_PORT; by default this process's own, or else 29500
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,

    #[command(flatten)]
    torch: TorchArgs,

    /// A folder to add to the end of the ranks' PYTHONPATH
    #[arg(long, value_name = "FOLDER")]
    python_path: Option<PathBuf>,

    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args {
        sockets,
        grace,
        kill_delay,
        drain_time,
        handover_time,
        termination_log,
        master_port,
        torch,
        python_path,
        command,
    } = args;
    // A Service named "master" makes Kubernetes set the variable to a URL.
    let inherited = || std::env::var("MASTER_PORT").ok()?.trim().parse().ok();
    let master_port = master_port.or_else(inherited).unwrap_or(29500);
    let (children, sweeper) = Children::new()?;
    let (mut signals, (sender, mut orders)) = (stop_signals()?, mpsc::unbounded_channel());
    let launcher = Launcher {
        sockets: std::path::absolute(sockets)?,
        standby: standby::server_command(&torchrun::unwrapped(&command)),
        torchrun: Torchrun::of(&command),
        command,
        grace,
        kill_delay,
        master_port,
        defaults: Vec::new(),
        torch,
        python_path,
    };
    let (mut failures, mut stopped) = (Vec::new(), None);
    let pass_on_signals = async {
        while let Some(signal) = signals.recv().await {
            stopped.get_or_insert(signal);
            let _ = sender
                .send(Order::Drain(signal, Hold { step: drain_time, checkpoint: handover_time }));
        }
        std::future::pending().await
    };
    let result = tokio::select! {
        result = launcher.run(&children, &mut orders, |failure| failures.push(failure)) => result,
        never = pass_on_signals => never,
    };
    drop(children);
    sweeper.sweep().await;

    let (message, errors, code) = match (result?.closing, stopped, Failure::first(&failures)) {
        (Some(Closing::Finished), ..) | (None, None, None) => return Ok(ExitCode::SUCCESS),
        // Status 0 would tell Kubernetes that this pod's part of the job is done.
        (_, Some(signal), _) => {
            let message = format!("{STOPPED} {}", signal.as_raw());
            (message, String::new(), ExitCode::from(128 + signal.as_raw() as u8))
        }
        (Some(Closing::Failed(cause)), None, Some(failure)) if failure.terminated => {
            (cause, String::new(), failure.exit_code())
        }
        (_, None, Some(failure)) => {
            (failure.seen_alone(), failure.errors.text(), failure.exit_code())
        }
        (Some(Closing::Failed(cause)), None, None) => (cause, String::new(), ExitCode::FAILURE),
        (Some(Closing::Drained), None, None) => {
            ("this pod has left the job".into(), String::new(), ExitCode::FAILURE)
        }
    };
    say(&message);
    if let Some(path) = termination_log {
        // The message is on standard error too, so nothing is lost if this fails.
        let file = fs::OpenOptions::new().append(true).create(true).open(path);
        let _ = file.and_then(|mut file| write!(file, "{message}\n{errors}"));
    }
    Ok(code)
}

#[derive(clap::Args)]
pub struct ProbeArgs {
    /// The folder with the sidecar's sockets
    #[arg(long, value_name = "FOLDER")]
    sockets: PathBuf,

    /// How long to wait for a sidecar that is starting
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = crate::seconds)]
    wait: Duration,
}

pub async fn probe(ProbeArgs { sockets, wait }: ProbeArgs) -> anyhow::Result<ExitCode> {
    greet(&sockets, true, wait).await.map(|_| ExitCode::SUCCESS)
}
