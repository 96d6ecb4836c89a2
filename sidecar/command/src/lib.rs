//! The `paceline` command.

mod attach;
mod bench;
mod children;
mod coordinator;
mod environment;
mod failure;
mod launch;
mod launcher;
mod log;
mod output;
mod run;
mod sidecar;
mod tools;

use std::{io::Write, process::ExitCode, time::Duration};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

/// Collectives for training jobs
#[derive(Parser)]
#[command(name = "paceline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// How much to log: error, warn, info or debug
    #[arg(long, global = true, env = "PACELINE_LOG", default_value = "warn", value_name = "LEVEL", value_parser = environment::log_level)]
    log: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job on this machine, with one sidecar process for each pod
    Run(run::Args),
    /// Measure a collective; run this as a job's command
    Bench(bench::Args),
    /// Say who waits for whom, and what slows a job down
    Status(tools::status::Args),
    /// The same, live, with each rank's bandwidth and lateness
    Top(tools::status::Args),
    /// Write all ranks' recent calls to a file that Perfetto opens
    Trace(tools::trace::Args),
    /// Check a job's links and nodes, and say what to change
    Doctor(tools::status::Args),
    /// Print a script that completes this command in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Start one pod's ranks beside its sidecar
    Launch(launch::Args),
    /// Serve one pod's ranks
    Sidecar(sidecar::Args),
    /// Exit with status 0 if a sidecar answers
    Probe(launch::ProbeArgs),
    /// Serve ranks that already run. The PyTorch backend starts this outside a job
    #[command(hide = true)]
    Attach(attach::Args),
}

pub fn main() -> ExitCode {
    let matches = environment::without_empty_variables(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    log::init(cli.log);
    let result = match cli.command {
        Command::Run(args) => block_on(run::run(args, cli.log)),
        Command::Bench(args) => bench::run(&args),
        Command::Status(args) => tools::status::run(&args),
        Command::Top(args) => tools::top::run(&args),
        Command::Trace(args) => tools::trace::run(&args),
        Command::Doctor(args) => tools::doctor::run(&args),
        Command::Completions { shell } => print_completions(shell),
        Command::Launch(args) => block_on(launch::run(args)),
        Command::Probe(args) => block_on(launch::probe(args)),
        Command::Attach(args) => block_on(attach::run(args)),
        Command::Sidecar(args) => block_on(sidecar::run(args)),
    };
    result.unwrap_or_else(|error| {
        output::say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // `generate` would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "paceline", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// One thread, which matters to `children`: a child dies with the thread that started it.
fn block_on(task: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, task)
}

/// Parses a flag that may be 0.
fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(0.0) => Ok(Duration::ZERO),
        Ok(seconds) if seconds > 0.0 => {
            paceline_protocol::timeout_from_seconds(seconds).map_err(|fault| fault.detail)
        }
        _ => Err("expected a number of seconds, such as 30 or 0.5".into()),
    }
}

fn positive_seconds(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "expected more than 0 seconds".into())
}

fn bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim() {
        "" | "B" => Some(0),
        "K" | "KB" | "KI" | "KIB" => Some(10),
        "M" | "MB" | "MI" | "MIB" => Some(20),
        "G" | "GB" | "GI" | "GIB" => Some(30),
        _ => None,
    };
    let bytes = shift
        .zip(number.parse::<u64>().ok())
        .and_then(|(shift, number)| number.checked_mul(1 << shift));
    bytes.ok_or_else(|| "expected a whole size, such as 4096, 512M or 8G".into())
}
