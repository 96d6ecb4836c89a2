//! `paceline doctor`: checks the job's links and nodes, and suggests what to change.

use std::{
    path::Path,
    process::{Command, ExitCode},
    thread,
    time::{Duration, Instant},
};

use paceline_io::CpuQuota;
use paceline_protocol::insight::{Finding, FindingKind, Status, THROTTLED};

use super::{
    print::{list_findings, print, print_json},
    status,
};

/// How long to wait for a new job's links to connect and to find their MTU and round trip.
const SETTLING: Duration = Duration::from_secs(4);
const NCCL_SHARED_BYTES: u64 = 256 << 20;

/// Exits with status 1 if it finds anything.
pub fn run(status::Args { target, json }: &status::Args) -> anyhow::Result<ExitCode> {
    if let Some(code) = target.forward("doctor", *json, false)? {
        return Ok(code);
    }
    let began = Instant::now();
    let status = loop {
        let status: Status = target.get("/v1/status")?;
        let is_settled = !status.links.is_empty()
            && status.links.iter().all(|link| link.mtus.is_some() && !link.is_rtt_provisional);
        if is_settled || began.elapsed() > SETTLING {
            break status;
        }
        thread::sleep(Duration::from_millis(250));
    };
    let of_links_or_nodes = |finding: &&Finding| {
        use FindingKind::{LossyLink, Silent, SlowLink, Starved, Unreachable};
        matches!(finding.kind, Silent | Unreachable | SlowLink | LossyLink | Starved)
    };
    let findings = status.findings.iter().filter(of_links_or_nodes).chain(&status.advice).cloned();
    let findings: Vec<_> = findings.chain(this_container()).collect();
    if *json {
        print_json(
            &serde_json::json!({"version": status.version, "findings": findings, "links": status.links}),
        )?;
    } else {
        let open = || status.links.iter().filter(|link| link.failure.is_none());
        let worst_ms = open().fold(0.0, |worst, link| link.rtt_seconds.max(worst)) * 1e3;
        let mtu = open().filter_map(|link| link.mtus).map(|(path, _)| path).min();
        let mtu = mtu.map(|mtu| format!(", packets of {mtu} bytes")).unwrap_or_default();
        let well = if findings.is_empty() && status.size > 0 { "nothing to change\n" } else { "" };
        let links = format!(
            "{} links are open, with round trips of up to {worst_ms:.2} ms{mtu}",
            open().count()
        );
        print(&format!(
            "{}; {links}\n{}{well}",
            status::headline(&status),
            list_findings(&findings)
        ));
    }
    Ok(if findings.is_empty() && status.size > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The problems that can be seen only from inside the training container.
fn this_container() -> impl Iterator<Item = Finding> {
    let throttled = CpuQuota::throttled();
    let throttled = (throttled > THROTTLED).then(|| {
        let detail = format!(
            "this container is throttled {:.0}% of the time; raise its CPU limit",
            throttled * 100.0
        );
        (FindingKind::Throttled, detail)
    });
    let has_gpus =
        (0..64).filter(|gpu| Path::new(&format!("/dev/nvidia{gpu}")).exists()).count() > 1;
    let nccl =
        has_gpus.then(nccl_faults).into_iter().flatten().map(|detail| (FindingKind::Nccl, detail));
    throttled.into_iter().chain(nccl).map(|(kind, detail)| Finding {
        kind,
        ranks: Vec::new(),
        detail,
    })
}

/// This program is static and loads no library, so Python is asked, as a trainer would.
fn nccl_faults() -> impl Iterator<Item = String> {
    let shared =
        rustix::fs::statvfs("/dev/shm").map_or(0, |folder| folder.f_blocks * folder.f_frsize);
    let shared = (shared < NCCL_SHARED_BYTES).then(|| {
        format!(
            "/dev/shm has {} MiB, and NCCL needs more; mount an emptyDir with medium Memory there",
            shared >> 20
        )
    });
    let code = "import contextlib\nwith contextlib.suppress(ImportError): import torch\n\
        from paceline import _native\n_native.nccl_version()";
    let failed = Command::new("python3")
        .args(["-c", code])
        .output()
        .ok()
        .filter(|run| !run.status.success());
    let library = failed.map(|run| {
        String::from_utf8_lossy(&run.stderr).lines().last().unwrap_or_default().to_owned()
    });
    shared.into_iter().chain(library.filter(|error| error.contains("NCCL")))
}
