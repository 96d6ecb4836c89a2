//! `paceline trace`: all ranks' recent calls, in the JSON format that Perfetto opens.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, ensure};
use paceline_protocol::insight::{self, PodTrace, Trace, TracedCall};
use serde_json::{Value, json};

use super::{print::print_json, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "paceline-trace.json")]
    output: PathBuf,

    /// Use the calls that were saved at the job's last failure, even if the job is running again
    #[arg(long, requires = "job")]
    failure: bool,

    /// Print the calls in the JSON format of the HTTP route /v1/trace, instead of writing a file
    #[arg(long)]
    json: bool,
}

pub fn run(Args { target, output, failure, json }: &Args) -> anyhow::Result<ExitCode> {
    let trace = match &target.job {
        None => target.get("/v1/trace")?,
        Some(job) => {
            match target.in_a_pod(job, &["trace", "--json"], false)?.filter(|_| !failure) {
                Some(mut command) => {
                    let reply = command.stderr(Stdio::inherit()).output()?;
                    ensure!(
                        reply.status.success(),
                        "cannot get the trace from the job's pods; --failure gives the one from its last failure"
                    );
                    serde_json::from_slice(&reply.stdout)?
                }
                None => {
                    let name = target.indexed_job(job)?;
                    let kept = target.kubectl_get(&[
                        "collectivetrace",
                        &name,
                        "--ignore-not-found",
                        "-o=jsonpath={.spec.trace}",
                    ])?;
                    ensure!(
                        !kept.is_empty(),
                        "job {job} has no running pod, and none of its calls has failed"
                    );
                    serde_json::from_str(&kept)?
                }
            }
        }
    };
    if *json {
        return print_json(&trace);
    }
    write(&trace, output).map(|()| ExitCode::SUCCESS)
}

pub fn write(trace: &Trace, file: &Path) -> anyhow::Result<()> {
    ensure!(
        trace.version <= insight::VERSION,
        "the trace comes from a newer version of Paceline; upgrade this command"
    );
    let document =
        json!({"traceEvents": events(trace), "otherData": {"paceline_trace": insight::VERSION}});
    fs::write(file, document.to_string())
        .with_context(|| format!("cannot write {}", file.display()))?;
    if trace.silent_pods > 0 {
        crate::output::say(format_args!(
            "{} of the pods did not answer; `paceline status` names them",
            trace.silent_pods
        ));
    }
    let calls: usize = trace.pods.iter().map(|pod| pod.calls.len()).sum();
    crate::output::say(format_args!(
        "wrote {calls} calls to {}; open it in Perfetto",
        file.display()
    ));
    Ok(())
}

/// What to add to each pod's clock. A collective's wait ends at about the same time on all pods.
fn offsets(pods: &[PodTrace]) -> Vec<i64> {
    let mut known = BTreeMap::new();
    let align = |pod: &'_ PodTrace| {
        let checked = pod.calls.iter().filter(|call| call.seq.is_some() && call.outcome == "ok");
        let marks = || {
            checked
                .clone()
                .map(|call| ((call.epoch, call.group.clone(), call.seq), call.times_us[1] as i64))
        };
        let mut gaps: Vec<i64> =
            marks().filter_map(|(call, at)| Some(known.get(&call)? - at)).collect();
        gaps.sort_unstable();
        let offset = gaps.get(gaps.len() / 2).copied().unwrap_or(0);
        marks().for_each(|(call, at)| _ = known.entry(call).or_insert(at + offset));
        offset
    };
    pods.iter().map(align).collect()
}

/// A process for each rank. Calls that overlap go on tracks of their own.
fn events(trace: &Trace) -> Vec<Value> {
    let mut ranks = BTreeMap::<_, (&str, Vec<([i64; 3], &TracedCall)>)>::new();
    for (pod, offset) in trace.pods.iter().zip(offsets(&trace.pods)) {
        for call in &pod.calls {
            let times = call.times_us.map(|at| at as i64 + offset);
            ranks.entry(call.rank.0).or_insert((&pod.name, Vec::new())).1.push((times, call));
        }
    }
    let mut events = Vec::new();
    for (rank, (pod, mut calls)) in ranks {
        // Perfetto takes process 0 for the kernel's.
        let pid = rank + 1;
        let mut track_ends = Vec::new();
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {rank} (pod {pod})")}}));
        calls.sort_by_key(|(times, _)| *times);
        for ([began, moving, ended], call) in calls {
            let track = track_ends.iter().position(|end| *end <= began).unwrap_or(track_ends.len());
            track_ends.resize(track_ends.len().max(track + 1), 0);
            track_ends[track] = ended.max(began + 1);
            let slice = |name: &str, from: i64, to: i64, args: Value| json!({"ph": "X", "name": name, "pid": pid, "tid": u64::from(pid) << 13 | track as u64, "ts": from, "dur": to - from, "args": args});
            let TracedCall { epoch, group, seq, array, label, outcome, .. } = call;
            let name = if outcome == "ok" {
                call.name.clone()
            } else {
                format!("{} ({outcome})", call.name)
            };
            let args = json!({"epoch": epoch, "group": group, "collective": seq.map(|seq| seq.next()), "array": array, "label": label});
            events.push(slice(&name, began, track_ends[track], args));
            events.extend(
                (began < moving && moving < ended)
                    .then(|| slice("moving", moving, ended, json!({}))),
            );
        }
    }
    events
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Panics unless everything in `stored` is also in `read`, which may have gained fields.
    fn assert_includes(read: &Value, stored: &Value, path: &str) {
        match (read, stored) {
            (_, Value::Object(fields)) => {
                for (name, value) in fields {
                    assert_includes(&read[name], value, &format!("{path}.{name}"));
                }
            }
            (Value::Array(read), Value::Array(stored)) => {
                assert_eq!(read.len(), stored.len(), "{path}");
                for (index, (read, stored)) in read.iter().zip(stored).enumerate() {
                    assert_includes(read, stored, &format!("{path}[{index}]"));
                }
            }
            _ => assert_eq!(read, stored, "{path}"),
        }
    }

    #[test]
    fn every_stored_trace_opens_whole_and_the_current_version_has_one() {
        let mut versions = Vec::new();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures")).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap();
            assert!(name.starts_with("trace-"), "no test opens the fixture {name}");
            let text = fs::read_to_string(entry.path()).expect(&name);
            let trace: Trace = serde_json::from_str(&text).expect(&name);
            assert_eq!(name, format!("trace-{}.json", trace.version));
            assert_includes(&json!(trace), &text.parse().expect(&name), &name);
            write(&trace, tempfile::NamedTempFile::new().unwrap().path()).expect(&name);
            versions.push(trace.version);
        }
        assert!(versions.contains(&insight::VERSION), "the current version needs a fixture");
    }

    /// Version 1, which later releases must read. The second pod's clock is an hour ahead.
    const KEPT: &str = include_str!("../../fixtures/trace-1.json");

    #[test]
    fn a_kept_trace_is_read_and_its_clocks_are_aligned() {
        let events = events(&serde_json::from_str(KEPT).unwrap());
        let starts = |name: &str| -> Vec<_> {
            events
                .iter()
                .filter(|event| event["name"] == name)
                .map(|event| event["ts"].as_i64().unwrap())
                .collect()
        };
        assert_eq!((starts("allreduce"), starts("moving")), (vec![1000, 1900], vec![2000, 2000]));
        assert_eq!(starts("barrier (PeerLost)"), [4000]);
    }
}
