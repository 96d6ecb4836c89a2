//! The operator's memory and times with a job of 4,096 pods, or of `PODS`.
//!
//! The operator is a process of its own. This process holds the mock API server and the sidecars.

#[path = "../tests/many_pods/rig/mod.rs"]
mod rig;

use std::{fs, process::ExitCode, time::Instant};

use rig::Rig;

const TARGET_KIB_PER_POD: f64 = 100.0;
/// What a sidecar allows its trace, as its share of all.
const ALL_TRACES_BYTES: u64 = 32 << 20;
const TRACE_BYTES: u64 = 500 << 10;

fn kibibytes(rig: &Rig, field: &str) -> f64 {
    let path = format!("/proc/{}/status", rig.operator.process.id());
    let status = fs::read_to_string(path).expect("the operator runs");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).expect("the field");
    line.trim_end_matches("kB").trim().parse().expect("a number")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let pods = std::env::var("PODS").map_or(4096, |pods| pods.parse().expect("a number"));
    let mut rig = Rig::new(pods, |_| true).await;
    let idle_kib = kibibytes(&rig, "VmRSS:");
    println!("{pods} pods. Without them the operator has {:.0} MiB.", idle_kib / 1024.0);
    println!("{:<44}{:>8}{:>18}{:>18}", "step", "seconds", "KiB a pod, after", "KiB a pod, peak");
    let mut worst_kib = 0.0_f64;
    let mut step = async |name: &str, runs: bool, action: fn(&mut Rig, u32) -> Step<'_>| {
        let start = Instant::now();
        action(&mut rig, pods).await;
        let seconds = start.elapsed().as_secs_f64();
        if runs {
            rig.settle().await;
        }
        let [after, peak] =
            ["VmRSS:", "VmHWM:"].map(|field| (kibibytes(&rig, field) - idle_kib) / f64::from(pods));
        worst_kib = worst_kib.max(peak);
        println!("{name:<44}{seconds:>8.2}{after:>18.1}{peak:>18.1}");
    };
    step("start", true, |rig, _| Box::pin(rig.start())).await;
    step("collect a trace from all pods", true, |rig, pods| {
        let bytes = TRACE_BYTES.min(ALL_TRACES_BYTES / u64::from(pods));
        Box::pin(async move { _ = rig.survey(bytes).await })
    })
    .await;
    step("delete a pod and regroup", true, |rig, _| Box::pin(rig.lose_pod_and_regroup())).await;
    step("restart the operator", true, |rig, _| Box::pin(rig.replace_operator())).await;
    step("delete another and regroup", true, |rig, _| Box::pin(rig.lose_pod_and_regroup())).await;
    step("finish", false, |rig, _| Box::pin(rig.finish())).await;

    let (format, bytes) = rig.stored_roster();
    println!("The stored roster has format {format} and {} KiB.", bytes >> 10);
    let sent =
        rig.heard().map(|(_, heard)| (heard.bytes, heard.announcements, heard.whole_rosters));
    let (bytes, announcements, rosters) = sent.max().expect("a pod");
    println!(
        "The pod that was sent most got {rosters} whole roster(s), and {announcements} other announcements of {bytes} bytes in all."
    );
    println!("The peak is {worst_kib:.1} KiB a pod, and the target is under {TARGET_KIB_PER_POD}.");
    if worst_kib < TARGET_KIB_PER_POD { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

type Step<'a> = futures_util::future::LocalBoxFuture<'a, ()>;
