//! `paceline top`: the status, redrawn every second.

use std::{io::IsTerminal, process::ExitCode, thread, time::Duration};

use paceline_protocol::insight::{RankRow, Status};

use super::{
    print::{plain, print, print_json},
    status,
};

const PERIOD: Duration = Duration::from_secs(1);
const FINDING_LINES: usize = 6;

pub fn run(status::Args { target, json }: &status::Args) -> anyhow::Result<ExitCode> {
    let is_terminal = std::io::stdout().is_terminal();
    if let Some(code) = target.forward("top", *json, is_terminal && !json)? {
        return Ok(code);
    }
    loop {
        let status: Status = target.get("/v1/status")?;
        let size =
            rustix::termios::tcgetwinsize(std::io::stdout()).ok().filter(|size| size.ws_col > 0);
        match size.filter(|_| !json) {
            // It changes no mode of the terminal, so Ctrl-C has nothing to restore.
            Some(size) => {
                let lines = screen(&status, size.ws_col.into(), size.ws_row.into());
                print(&format!("\x1b[H{}\x1b[K\x1b[J", lines.join("\x1b[K\n")));
            }
            None if *json => return print_json(&status),
            None => {
                print(&(screen(&status, 120, usize::MAX).join("\n") + "\n"));
                return Ok(ExitCode::SUCCESS);
            }
        }
        thread::sleep(PERIOD);
    }
}

/// The last column stays empty, since some terminals wrap on it.
fn screen(status: &Status, columns: usize, rows: usize) -> Vec<String> {
    let width = columns.saturating_sub(1).max(20);
    let total: f64 = status.ranks.iter().map(|row| row.bytes_per_second).sum();
    let mut lines = vec![format!("{}, {:.1} MB/s in all", status::headline(status), total / 1e6)];
    let findings = status.findings.iter().flat_map(|finding| wrap(&plain(&finding.detail), width));
    lines.extend(findings.take(FINDING_LINES));
    lines.push(format!(
        "{:>5} {:<12} {:>8} {:>8} {:>5}  STATE",
        "RANK", "POD", "CALLS/S", "MB/S", "LATE"
    ));

    // Where not all ranks fit, those that hold the job up come first.
    let mut ranks: Vec<&RankRow> = status.ranks.iter().collect();
    let room = rows.saturating_sub(lines.len());
    let shown = if ranks.len() > room { room.saturating_sub(1) } else { ranks.len() };
    if shown < ranks.len() {
        let is_named =
            |row: &RankRow| status.findings.iter().any(|finding| finding.ranks.contains(&row.rank));
        ranks.sort_by_key(|row| (!is_named(row), !status.waiting_for.contains(&row.rank)));
    }
    lines.extend(ranks[..shown].iter().map(|row| describe(status, row)));
    lines.extend((shown < ranks.len()).then(|| format!("and {} more ranks", ranks.len() - shown)));
    lines.iter().take(rows).map(|line| line.chars().take(width).collect()).collect()
}

fn describe(status: &Status, row: &RankRow) -> String {
    let state = match &row.call {
        _ if row.has_ended => "has ended".into(),
        Some((call, seconds)) => format!("{seconds:.1} s in {}", plain(call)),
        None if status.waiting_for.contains(&row.rank) => "in no call; others wait for it".into(),
        None => "in no call".into(),
    };
    // Pods' names differ at their ends.
    let pod: String =
        plain(&row.pod).chars().skip(row.pod.chars().count().saturating_sub(12)).collect();
    let calls = row.calls_per_second;
    let megabytes = row.bytes_per_second / 1e6;
    let late = row.lateness * 100.0;
    format!("{:>5} {pod:<12} {calls:>8.1} {megabytes:>8.1} {late:>4.0}%  {state}", row.rank.0)
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = vec![String::from("!")];
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(format!("  {word}")),
        }
    }
    lines
}
