//! Output that the tools share.

use std::{io::Write, process::ExitCode};

use paceline_protocol::insight::Finding;

/// A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush());
}

/// Removes control characters, so that text from a job cannot send escape codes to the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn list_findings(findings: &[Finding]) -> String {
    findings.iter().map(|finding| format!("! {}\n", plain(&finding.detail))).collect()
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<ExitCode> {
    print(&format!("{}\n", serde_json::to_string(value)?));
    Ok(ExitCode::SUCCESS)
}
