//! The tools that look into a running job: `status`, `top`, `trace` and `doctor`.
//!
//! Each asks one sidecar, which asks the others. From outside a cluster, the same command is run in
//! one of the job's pods through kubectl.

pub mod doctor;
pub mod status;
mod target;
pub mod top;
pub mod trace;

use std::{io::Write, process::ExitCode};

use paceline_protocol::insight::Finding;

pub use self::target::Target;

/// A reader that has gone, such as `head`, is no error.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush());
}

/// Users' words must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn list_findings(findings: &[Finding]) -> String {
    findings.iter().map(|finding| format!("! {}\n", plain(&finding.detail))).collect()
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<ExitCode> {
    print(&format!("{}\n", serde_json::to_string(value)?));
    Ok(ExitCode::SUCCESS)
}
