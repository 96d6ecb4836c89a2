//! Reads the state of Jobs and pods from their Kubernetes objects.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        batch::v1::{Job, JobCondition},
        core::v1::{ContainerStateTerminated, Pod},
    },
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
    jiff::{SignedDuration, Timestamp},
};
use kube::{Resource, ResourceExt};
use paceline_core::PodIndex;
use paceline_protocol::launch::{FOLLOW_ON, JOB_HAS_FAILED, STOPPED};

use super::{
    job::MAX_PODS,
    names::{SIDECAR_CONTAINER, TRAINER_ANNOTATION},
    world,
};

/// How long after its grace period a pod may still be ending.
const DELETION_LAG: SignedDuration = SignedDuration::from_secs(15);

pub fn controller<K: Resource<DynamicType = ()>>(
    object: &impl Resource,
) -> Option<&OwnerReference> {
    let is_one = |owner: &&OwnerReference| {
        owner.controller == Some(true)
            && owner.kind == K::kind(&())
            && owner.api_version == K::api_version(&())
    };
    object.owner_references().iter().find(is_one)
}

pub fn is_owned_by<K: Resource<DynamicType = ()>>(object: &impl Resource, owner: &K) -> bool {
    controller::<K>(object)
        .is_some_and(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

/// The condition, if it holds.
pub fn condition<'a>(job: &'a Job, name: &str) -> Option<&'a JobCondition> {
    let conditions = job.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == name && condition.status == "True")
}

pub fn is_finished(job: &Job) -> bool {
    condition(job, "Complete").or(condition(job, "Failed")).is_some()
}

pub fn is_suspended(job: &Job) -> bool {
    job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true))
        || condition(job, "Suspended").is_some()
}

/// Tells one run of a Job from the next. The Job controller sets the time anew when it resumes a
/// Job, in the same write that clears the condition.
pub fn attempt(job: &Job) -> Option<&Time> {
    job.status.as_ref()?.start_time.as_ref().filter(|_| !is_suspended(job))
}

pub fn size(job: &Job) -> u32 {
    job.spec.as_ref().and_then(|spec| spec.completions).unwrap_or(0) as u32
}

/// The indexes in a list such as "1,3-5", up to as many as a job can have.
pub fn indexes(list: Option<&str>) -> impl Iterator<Item = PodIndex> {
    let run = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.unwrap_or_default()
        .split(',')
        .filter_map(run)
        .flatten()
        .map(PodIndex)
        .take(MAX_PODS as usize)
}

/// The pod's completion index, counted through all Jobs of its world.
pub fn index(pod: &Pod) -> Option<PodIndex> {
    let in_job = pod.annotations().get("batch.kubernetes.io/job-completion-index")?;
    world::first_index(pod.annotations()).checked_add(in_job.parse().ok()?).map(PodIndex)
}

pub fn node(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

/// How a pod's part in its job has ended. Only its training container counts.
pub enum End {
    Finished,
    Failed { reason: String, stderr_tail: String, at: Option<Time> },
}

pub fn trainer_exit(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let name = pod.annotations().get(TRAINER_ANNOTATION)?;
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    statuses.iter().find(|status| status.name == *name)?.state.as_ref()?.terminated.as_ref()
}

pub fn end(pod: &Pod) -> Option<End> {
    let status = pod.status.as_ref()?;
    let (message, at) = match (trainer_exit(pod), status.phase.as_deref()) {
        (Some(exit), _) if exit.exit_code == 0 => return Some(End::Finished),
        (Some(exit), _) => {
            let plain = || {
                format!(
                    "its trainer exited with status {} ({})",
                    exit.exit_code,
                    exit.reason.as_deref().unwrap_or("Error")
                )
            };
            (
                exit.message.clone().or(status.message.clone()).unwrap_or_else(plain),
                exit.finished_at.clone(),
            )
        }
        (None, Some("Failed")) => {
            let init_containers = status.init_container_statuses.iter().flatten();
            let mut exits = init_containers.filter_map(|each| {
                Some((&each.name, each.state.as_ref()?.terminated.as_ref()?.exit_code))
            });
            let init_failure = exits
                .find(|(_, code)| *code != 0)
                .map(|(name, code)| format!("container {name} exited with status {code}"));
            (
                status
                    .message
                    .clone()
                    .or(init_failure)
                    .unwrap_or("it failed before its trainer started".into()),
                None,
            )
        }
        (None, _) => return None,
    };
    let (reason, stderr_tail) = message.split_once('\n').unwrap_or((&message, ""));
    Some(End::Failed { reason: reason.into(), stderr_tail: stderr_tail.trim_end().into(), at })
}

pub struct Failure<'a> {
    pub pod: &'a Pod,
    pub reason: String,
    /// The end of the failed rank's standard error.
    pub stderr_tail: String,
}

/// The pods that have failed. Those that failed only because another pod did come last.
pub fn failures(pods: &[Arc<Pod>]) -> Vec<Failure<'_>> {
    let failure = |pod| match end(pod)? {
        End::Failed { reason, stderr_tail, at } => Some((at, Failure { pod, reason, stderr_tail })),
        End::Finished => None,
    };
    let mut failures: Vec<_> = pods.iter().map(Arc::as_ref).filter_map(failure).collect();
    let follows = |reason: &str| reason.contains(FOLLOW_ON) || reason.contains(JOB_HAS_FAILED);
    failures.sort_by_key(|(at, failure)| {
        (follows(&failure.reason), at.clone(), failure.pod.name_any())
    });
    failures.into_iter().map(|(_, failure)| failure).collect()
}

pub fn is_running(pod: &Pod) -> bool {
    !matches!(
        pod.status.as_ref().and_then(|status| status.phase.as_deref()),
        Some("Succeeded" | "Failed")
    )
}

pub fn has_phase(pod: &Pod, phase: &str) -> bool {
    pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some(phase))
}

/// Whether the pod was deleted, evicted or preempted before its trainer had ended by itself. A pod
/// that its kubelet evicts for lack of memory or disk has failed, since the next may do the same.
pub fn was_stopped(pod: &Pod) -> bool {
    if pod.status.as_ref().is_some_and(|status| status.reason.as_deref() == Some("Evicted")) {
        return false;
    }
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let is_target = conditions.any(|it| it.type_ == "DisruptionTarget" && it.status == "True");
    let exit = trainer_exit(pod);
    let was_signalled = exit.is_none_or(|exit| exit.message.iter().any(|it| it.contains(STOPPED)));
    exit.is_none_or(|exit| exit.exit_code != 0)
        && ((is_target && !is_running(pod)) || (is_deleted(pod) && was_signalled))
}

/// Whether the kernel has killed the pod's sidecar for its use of memory.
pub fn has_starved_sidecar(pod: &Pod) -> bool {
    let all = pod.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
    let states =
        all.filter(|it| it.name == SIDECAR_CONTAINER).flat_map(|it| [&it.state, &it.last_state]);
    let mut exits = states.flatten().filter_map(|state| state.terminated.as_ref());
    exits.any(|exit| exit.reason.as_deref() == Some("OOMKilled"))
}

/// For a pod that is being deleted, the longest that it can keep running on a healthy node.
pub fn time_left(pod: &Pod) -> Option<Duration> {
    let Time(end) = pod.metadata.deletion_timestamp.as_ref().filter(|_| is_running(pod))?;
    Some((end.duration_since(Timestamp::now()) + DELETION_LAG).try_into().unwrap_or_default())
}

/// Whether the pod's trainer has failed, but another container keeps the pod from failing.
pub fn lingers(pod: &Pod) -> bool {
    let statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut states = statuses.filter_map(|container| container.state.as_ref());
    matches!(end(pod), Some(End::Failed { .. })) && states.any(|state| state.terminated.is_none())
}

/// Of the pods that failed before their trainer started, why the newest one failed.
pub fn startup_failure(pods: &[Arc<Pod>]) -> Option<String> {
    let failed = pods.iter().filter(|pod| trainer_exit(pod).is_none() && !is_running(pod));
    let pod = failed.max_by_key(|pod| pod.creation_timestamp())?;
    let End::Failed { reason, .. } = end(pod)? else { return None };
    Some(format!("pod {}: {reason}", pod.name_any()))
}

/// What keeps a pod from starting, as a reason and a message.
pub fn obstacle(pod: &Pod) -> Option<(String, String)> {
    let (status, name) = (pod.status.as_ref()?, pod.name_any());
    let mut conditions = status.conditions.iter().flatten();
    if let Some(unplaced) =
        conditions.find(|each| each.type_ == "PodScheduled" && each.status == "False")
    {
        let message = format!("pod {name}: {}", unplaced.message.as_deref().unwrap_or_default());
        return Some((unplaced.reason.clone().unwrap_or("Unschedulable".into()), message));
    }
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find_map(
        |container| {
            let state = container.state.as_ref()?;
            // A sidecar that keeps failing shows as terminated, and not as waiting, for much of the time.
            if let Some(exit) = &state.terminated
                && (container.name == SIDECAR_CONTAINER && has_phase(pod, "Pending"))
            {
                let detail = exit.message.as_deref().unwrap_or_default().trim_end();
                let reason = exit.reason.clone().unwrap_or("Error".into());
                return Some((
                    reason,
                    format!("container {} of pod {name}: {detail}", container.name),
                ));
            }
            let waiting = state.waiting.as_ref()?;
            let reason = waiting.reason.clone().filter(|reason| {
                !["PodInitializing", "ContainerCreating"].contains(&reason.as_str())
            })?;
            let last_exit = container
                .last_state
                .as_ref()
                .and_then(|state| state.terminated.as_ref()?.message.as_deref());
            let detail = last_exit.or(waiting.message.as_deref()).unwrap_or_default().trim_end();
            Some((reason, format!("container {} of pod {name}: {detail}", container.name)))
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(status: Value) -> Pod {
        serde_json::from_value(json!({"metadata": {"name": "a"}, "status": status})).unwrap()
    }

    #[test]
    fn a_sidecar_that_has_just_failed_to_start_is_an_obstacle() {
        let exit = json!({"exitCode": 128, "reason": "StartError", "message": "too little memory"});
        let sidecar = json!({"name": SIDECAR_CONTAINER, "state": {"terminated": exit}});
        let found = obstacle(&pod(json!({"phase": "Pending", "initContainerStatuses": [sidecar]})));
        let message = "container paceline of pod a: too little memory";
        assert_eq!(found, Some(("StartError".into(), message.into())));
    }

    #[test]
    fn a_preempted_pod_was_stopped_and_one_that_outgrew_its_node_has_failed() {
        let target = json!([{"type": "DisruptionTarget", "status": "True"}]);
        let stopped = ["Preempting", "Evicted"].map(|reason| {
            was_stopped(&pod(json!({"phase": "Failed", "reason": reason, "conditions": target})))
        });
        assert_eq!(stopped, [true, false]);
    }
}
