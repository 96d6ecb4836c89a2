//! `paceline launch`.

use std::{ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use tokio::sync::mpsc;

use crate::{
    children::{Children, stop_signals},
    launcher::{Failure, Launcher, Order},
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

    /// The ranks' MASTER_PORT
    #[arg(long, value_name = "PORT", default_value_t = 29500)]
    master_port: u16,

    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(Args { sockets, grace, master_port, command }: Args) -> anyhow::Result<ExitCode> {
    let (children, sweeper) = Children::new()?;
    let (mut signals, (sender, orders)) = (stop_signals()?, mpsc::unbounded_channel());
    tokio::task::spawn_local(async move {
        while let Some(signal) = signals.recv().await
            && sender.send(Order::Forward(signal)).is_ok()
        {}
    });
    let launcher = Launcher {
        sockets: std::path::absolute(sockets)?,
        command,
        grace,
        master_port,
        defaults: Vec::new(),
    };
    let mut failures = Vec::new();
    let result = launcher.run(&children, orders, |failure| failures.push(failure)).await;
    drop(children);
    sweeper.sweep().await;
    result?;
    Ok(Failure::first(&failures)
        .inspect(|failure| say(failure))
        .map_or(ExitCode::SUCCESS, Failure::exit_code))
}
