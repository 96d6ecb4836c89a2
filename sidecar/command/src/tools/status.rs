//! `paceline status`.

use std::process::ExitCode;

use paceline_core::{Rank, RankSet};
use paceline_protocol::insight::{Status, Waiting};

use super::{
    print::{list_findings, plain, print, print_json},
    target::Target,
};

const WAITS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub target: Target,

    /// Print one JSON document instead of text
    #[arg(long)]
    pub json: bool,
}

pub fn run(Args { target, json }: &Args) -> anyhow::Result<ExitCode> {
    if let Some(code) = target.forward("status", *json, false)? {
        return Ok(code);
    }
    let status: Status = target.get("/v1/status")?;
    if *json {
        return print_json(&status);
    }
    let waits: String =
        status.waits.iter().take(WAITS_SHOWN).map(|wait| describe(wait) + "\n").collect();
    let well =
        if status.findings.is_empty() && status.size > 0 { "nothing is wrong\n" } else { "" };
    print(&format!("{}\n{waits}{}{well}", headline(&status), list_findings(&status.findings)));
    Ok(ExitCode::SUCCESS)
}

pub fn headline(status: &Status) -> String {
    match status.size {
        0 => "the job has not started: it is waiting for all of its pods to register".into(),
        size => format!("epoch {}, {size} rank{}", status.epoch, if size == 1 { "" } else { "s" }),
    }
}

fn describe(Waiting { ranks, waiting_for, call, seconds }: &Waiting) -> String {
    let set = |ranks: &[Rank]| ranks.iter().copied().collect::<RankSet>();
    let verb = if ranks.len() == 1 { "has" } else { "have" };
    format!(
        "{} {verb} waited {seconds:.1} s for {} in {}",
        set(ranks),
        set(waiting_for),
        plain(call)
    )
}
