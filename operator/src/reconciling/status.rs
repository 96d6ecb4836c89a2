//! A `CollectiveJob`'s status, from what is known of it. No I/O, and no clock of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::ResourceExt;
use paceline_coordinator::{Outcome, Summary};
use paceline_core::{NamedGrouping, Rank};
use paceline_protocol::roster::{Member, Roster};

use crate::admission::template::grace_seconds;
use crate::resources::{
    backoff,
    job::{CollectiveJob, PodStatus, Status},
    observe::{self, End},
    settings::Settings,
};

/// The list of pods is cut off at this size, which is well within the limit for one object.
const PODS_BYTES: usize = 512 << 10;
const MESSAGE_BYTES: usize = 8 << 10;
/// Once a job has ended, its pods have its `graceSeconds`, these seconds for a slow kubelet, and so
/// many of their own grace periods to exit. Removing a pod loses its log.
const ENDING_SECONDS: u64 = 10;
const GRACE_PERIODS: u64 = 3;
const USUAL_GRACE_SECONDS: u32 = 10;

/// Why a job has no Indexed Job.
pub enum Absence {
    /// It is suspended, and its Indexed Job is created when it resumes.
    Suspended,
    /// The Job cannot be created for now. This holds a reason and a message.
    Blocked(&'static str, String),
    /// The Job will never exist. This holds a reason and a message.
    Failed(&'static str, String),
}

pub struct Facts<'a> {
    pub child: &'a Job,
    pub pods: &'a [Arc<Pod>],
    pub summary: &'a Summary,
    /// What Events say keeps a pod from starting, as a reason and a message.
    pub hindrance: Option<(String, String)>,
    /// For how long the outcome has been known.
    pub decided: Option<Duration>,
}

enum State {
    Suspended,
    /// With a reason and a message.
    Pending(String, String),
    Regrouping(String, String),
    Running(String),
    Disconnected(String),
    Ending(String),
    Complete,
    Failed(&'static str, String),
}

pub fn status(job: &CollectiveJob, facts: Result<Facts, Absence>, now: Time) -> Status {
    let mut status = job.status.clone().unwrap_or_default();
    let stall = facts.as_ref().ok().and_then(|facts| facts.summary.stall.clone());
    let state = match facts {
        Ok(facts) => {
            describe(&mut status, job, &facts);
            state(job, &facts)
        }
        Err(Absence::Suspended) => {
            status.job_name = None;
            (status.members, status.spares) = (0, 0);
            status.pods.clear();
            State::Suspended
        }
        Err(Absence::Blocked(reason, message)) => State::Pending(reason.into(), message),
        Err(Absence::Failed(reason, message)) => State::Failed(reason, message),
    };
    let stall = stall.filter(|_| matches!(state, State::Running(_)));
    let (name, reason, message) = match &state {
        State::Suspended => {
            ("Suspended", "Suspended", "the job is suspended, or waits in its queue")
        }
        State::Pending(reason, message) => ("Pending", reason.as_str(), message.as_str()),
        State::Regrouping(reason, message) => ("Regrouping", reason.as_str(), message.as_str()),
        State::Running(message) => match &stall {
            Some(stall) => ("Stalled", "Running", stall.as_str()),
            None => ("Running", "Running", message.as_str()),
        },
        State::Disconnected(message) => ("Disconnected", "Disconnected", message.as_str()),
        State::Ending(message) => ("Ending", "Ending", message.as_str()),
        State::Complete => ("Complete", "Succeeded", "all ranks have exited with status 0"),
        State::Failed(reason, message) => ("Failed", *reason, message.as_str()),
    };
    status.state = name.into();
    let mut set = |type_: &str, holds: bool, reason: &str, message: &str| {
        let value = if holds { "True" } else { "False" };
        let message = &message[..message.floor_char_boundary(MESSAGE_BYTES)];
        let at = status.conditions.iter().position(|condition| condition.type_ == type_);
        let unchanged = at.map(|at| &status.conditions[at]).filter(|old| old.status == value);
        let condition = Condition {
            last_transition_time: unchanged.map_or(&now, |old| &old.last_transition_time).clone(),
            observed_generation: job.metadata.generation,
            type_: type_.into(),
            status: value.into(),
            reason: reason.into(),
            message: message.into(),
        };
        match at {
            Some(at) => status.conditions[at] = condition,
            None => status.conditions.push(condition),
        }
    };
    set(
        "Ready",
        matches!(state, State::Running(_)),
        reason,
        message.lines().next().unwrap_or_default(),
    );
    match &stall {
        Some(stall) => set("Stalled", true, "WaitingForRanks", stall),
        None => set("Stalled", false, "NoLongWait", "no call has been waiting for long"),
    }
    if matches!(state, State::Complete | State::Failed(..)) {
        set(name, true, reason, message);
        status.completion_time = Some(now);
    }
    status
}

fn describe(status: &mut Status, job: &CollectiveJob, Facts { child, pods, summary, .. }: &Facts) {
    status.job_name = child.metadata.name.clone();
    status.start_time = observe::attempt(child).cloned();
    if let Some((epoch, failure_report)) = &summary.failure_report {
        status.last_verdict = Some(format!("in epoch {epoch}: {failure_report}"));
    }
    if observe::is_suspended(child) {
        status.members = 0;
        status.restarts = 0;
        status.pods.clear();
    }
    status.spares = summary.spares.len() as u32;
    let Some(roster) = &summary.roster else { return };
    status.epoch = roster.epoch.0;
    status.members = roster.members.len() as u32;
    status.restarts = summary.restarts;
    let groups = Settings::from(&job.spec).groups;
    let joiners =
        pods.iter().filter(|pod| summary.joiners.contains(&pod.name_any())).filter_map(|pod| {
            Some(PodStatus {
                index: observe::index(pod)?.0,
                name: pod.name_any(),
                node: observe::node(pod).into(),
                ranks: Vec::new(),
                groups: BTreeMap::new(),
            })
        });
    let mut bytes = 0;
    let fits = |pod: &PodStatus| {
        bytes += serde_json::to_string(pod).map_or(0, |json| json.len());
        bytes <= PODS_BYTES
    };
    status.pods = roster
        .members
        .iter()
        .map(|pod| member(roster, pod, &groups))
        .chain(joiners)
        .take_while(fits)
        .collect();
}

fn member(roster: &Roster, member: &Member, groups: &[NamedGrouping]) -> PodStatus {
    let ranks: Vec<_> = roster.ranks_of(member.index).iter().map(|Rank(rank)| rank).collect();
    let numbers = |group: &NamedGrouping| {
        let size = group.size.unwrap_or(roster.size() / group.stride).max(1);
        let number = |rank: &u32| rank / (group.stride * size) * group.stride + rank % group.stride;
        (group.name.clone(), ranks.iter().map(number).collect())
    };
    let groups = groups.iter().map(numbers).collect();
    PodStatus {
        index: member.index.0,
        name: member.name.clone(),
        node: member.node.clone(),
        ranks,
        groups,
    }
}

fn state(job: &CollectiveJob, facts: &Facts) -> State {
    let Facts { child, pods, summary, .. } = facts;
    let failed = observe::condition(child, "Failed").or(observe::condition(child, "FailureTarget"));
    if failed.is_some_and(|condition| condition.reason.as_deref() == Some("DeadlineExceeded"))
        && summary.outcome != Some(Outcome::Complete)
    {
        return State::Failed(
            "DeadlineExceeded",
            "the job ran for longer than activeDeadlineSeconds".into(),
        );
    }
    let patience = grace_seconds(&job.spec.template).saturating_mul(GRACE_PERIODS).saturating_add(
        ENDING_SECONDS + u64::from(job.spec.grace_seconds.unwrap_or(USUAL_GRACE_SECONDS)),
    );
    let members = summary.roster.iter().flat_map(|roster| &roster.members);
    let members: BTreeSet<_> = members.map(|member| &member.name).collect();
    // A member has run, even if its kubelet has not said so yet.
    let is_at_work = |pod: &Arc<Pod>| {
        observe::is_running(pod)
            && !observe::is_deleted(&**pod)
            && (observe::has_phase(pod, "Running") || members.contains(&pod.name_any()))
    };
    // The standard error of the pod that failed first reaches its status only when it has ended.
    let has_ended = facts.decided >= Some(Duration::from_secs(patience))
        || observe::is_finished(child)
        || !pods.iter().any(is_at_work);
    let failures = observe::failures(pods);
    let failure = |cause: &str| {
        let mut named = failures.iter().filter(|failure| cause.contains(&failure.pod.name_any()));
        let stderr_tail = named.next().map_or("", |failure| &failure.stderr_tail);
        let starved = pods.iter().find(|pod| observe::has_starved_sidecar(pod));
        if let Some(pod) = starved.filter(|pod| cause.contains(&pod.name_any())) {
            let name = pod.name_any();
            let advice = "raise its limit in sidecarResources";
            let message = format!("the sidecar of pod {name} ran out of memory; {advice}\n{cause}");
            return State::Failed("SidecarOutOfMemory", message);
        }
        State::Failed("RankFailed", format!("{cause}\n{stderr_tail}").trim_end().into())
    };
    match (&summary.outcome, failed) {
        (Some(Outcome::Complete), _) if has_ended => State::Complete,
        (Some(Outcome::Complete), _) => {
            State::Ending("the ranks have finished, and the pods are ending".into())
        }
        (Some(Outcome::Failed(cause)), _) if has_ended => failure(cause),
        (Some(Outcome::Failed(cause)), _) => State::Ending(cause.clone()),
        (None, _) if observe::condition(child, "Complete").is_some() => State::Complete,
        (None, Some(condition)) if observe::is_finished(child) => {
            failure(&match failures.first() {
                Some(first) => format!(
                    "in pod {} on {}, {}",
                    first.pod.name_any(),
                    observe::node(first.pod),
                    first.reason
                ),
                None => condition.message.clone().unwrap_or_default(),
            })
        }
        _ if job.spec.suspend || observe::is_suspended(child) => State::Suspended,
        _ => readiness(job, facts),
    }
}

fn readiness(job: &CollectiveJob, Facts { child, pods, summary, hindrance, .. }: &Facts) -> State {
    if let [first, others @ ..] = &summary.unreachable[..] {
        let others =
            if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        return State::Disconnected(format!(
            "the operator has no connection from pod {first}{others}, so the job cannot regroup; \
             check the node, and see `kubectl logs {first} -c paceline`"
        ));
    }
    let obstacle = || {
        let mut starting =
            pods.iter().filter(|pod| observe::is_running(pod) && !observe::is_deleted(&***pod));
        starting.find_map(|pod| observe::obstacle(pod)).or_else(|| hindrance.clone())
    };
    let due = backoff::crashes(pods).into_values().filter_map(|it| Some((it.due()?, it)));
    let due = due.min_by_key(|(at, _)| *at).map(|(at, crash)| {
        let (name, count) = (crash.pod.name_any(), crash.count);
        format!("the replacement of pod {name} is due at {at}, after failure {count} in a row")
    });
    let with_due = |message: String| match &due {
        Some(due) => format!("{message}; {due}"),
        None => message,
    };
    match (&summary.roster, &summary.wait_reason) {
        (Some(roster), None) => {
            let mut message = format!("{}, in epoch {}", roster.extent(), roster.epoch);
            let present = (roster.members.len() + summary.spares.len()) as u32;
            let is_ending = pods.iter().any(|pod| matches!(observe::end(pod), Some(End::Finished)));
            let missing = observe::size(child).saturating_sub(present);
            if missing > 0 && !is_ending {
                let is_whole = roster.members.len() as u32 >= job.spec.pods;
                let noun = if is_whole { "spare" } else { "pod" };
                let count = if missing == 1 {
                    format!("1 {noun} is")
                } else {
                    format!("{missing} {noun}s are")
                };
                message += &match obstacle().map(|(_, message)| message).or(due) {
                    Some(cause) => format!("; {count} missing: {cause}"),
                    None => format!("; {count} starting or waiting to join"),
                };
            }
            State::Running(message)
        }
        (Some(_), Some(wait_reason)) => {
            let (reason, message) =
                obstacle().unwrap_or(("Regrouping".into(), wait_reason.clone()));
            State::Regrouping(reason, with_due(message))
        }
        (None, wait_reason) => {
            let waiting = || {
                (
                    "WaitingForPods".into(),
                    wait_reason.clone().unwrap_or("waiting for the pods to start".into()),
                )
            };
            let failed = || observe::startup_failure(pods).map(|cause| ("PodFailed".into(), cause));
            let (reason, message) = obstacle().or_else(failed).unwrap_or_else(waiting);
            State::Pending(reason, with_due(message))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::reconciling::indexed_job::tests::{child, job};

    fn at(second: i64) -> Time {
        Time(k8s_openapi::jiff::Timestamp::from_second(second).unwrap())
    }

    fn pod(index: u32, status: Value) -> Arc<Pod> {
        let annotations = json!({"batch.kubernetes.io/job-completion-index": index.to_string(), "paceline.dev/trainer": "t"});
        let pod = json!({"metadata": {"name": format!("a-{index}-x"), "annotations": annotations}, "status": status});
        Arc::new(serde_json::from_value(pod).unwrap())
    }

    fn exited(index: u32, second: i64, message: &str) -> Arc<Pod> {
        let state =
            json!({"terminated": {"exitCode": 1, "finishedAt": at(second), "message": message}});
        pod(index, json!({"phase": "Failed", "containerStatuses": [{"name": "t", "state": state}]}))
    }

    fn find(
        job: &CollectiveJob,
        child: &Job,
        pods: &[Arc<Pod>],
        summary: &Summary,
        second: i64,
    ) -> Status {
        status(job, Ok(Facts { child, pods, summary, hindrance: None, decided: None }), at(second))
    }

    #[test]
    fn the_same_facts_give_the_same_status_later() {
        let mut job = job("a");
        let unplaced = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no GPU"}]});
        let child = child(&job);
        let pods = [pod(0, json!({})), pod(1, unplaced)];
        let first = find(&job, &child, &pods, &Summary::default(), 1);
        assert_eq!(
            (&*first.conditions[0].reason, &*first.conditions[0].message),
            ("Unschedulable", "pod a-1-x: no GPU")
        );
        job.status = Some(first.clone());
        assert_eq!(find(&job, &child, &pods, &Summary::default(), 2), first);
    }

    #[test]
    fn the_status_of_the_largest_job_leaves_most_of_an_object_to_its_spec() {
        let roster = Some(crate::resources::roster::tests::largest(4096, 10, 63).into());
        let job = job("a");
        let status = find(&job, &child(&job), &[], &Summary { roster, ..Summary::default() }, 1);
        assert_eq!((status.members, status.pods[0].index), (4096, 0));
        assert!(serde_json::to_vec(&status).unwrap().len() < 600 << 10);
    }

    #[test]
    fn with_no_word_from_the_coordinator_the_pod_that_failed_by_itself_is_named() {
        let job = job("a");
        let failed = json!({"conditions": [{"type": "Failed", "status": "True"}]});
        let child = Job { status: serde_json::from_value(failed).unwrap(), ..child(&job) };
        let follows =
            format!("rank 0 exited{}a loss\nPeerLostError", paceline_protocol::launch::FOLLOW_ON);
        let pods =
            [exited(0, 1, &follows), exited(1, 2, "rank 2 failed first: it exited\nKeyError\n")];
        let status = find(&job, &child, &pods, &Summary::default(), 3);
        assert_eq!(
            status.conditions[2].message,
            "in pod a-1-x on , rank 2 failed first: it exited\nKeyError"
        );
        assert_eq!((&*status.state, status.completion_time), ("Failed", Some(at(3))));
    }
}
