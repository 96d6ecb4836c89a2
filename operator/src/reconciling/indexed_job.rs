//! The Indexed Job of a `CollectiveJob`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::metadata;
use crate::{
    admission::template::Sidecar,
    resources::{job::CollectiveJob, observe, settings::Settings},
};

/// The annotation with the value of `suspend` that was last copied to the Indexed Job. A queue may
/// have changed the Job's own field since then.
const SUSPEND: &str = "paceline.dev/suspend";
/// The same for the number of pods.
const SIZE: &str = "paceline.dev/size";
const QUEUE: &str = "kueue.x-k8s.io/queue-name";
/// A pod's host name is the Job's name and an index, and has at most 63 characters.
const NAME_CHARACTERS: usize = 58;

pub fn name(job: &CollectiveJob) -> String {
    let name = job.name_any();
    if name.len() <= NAME_CHARACTERS && !name.contains('.') {
        return name;
    }
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, name.as_bytes()));
    format!("{:.*}-{digest:.8}", NAME_CHARACTERS - 9, name.replace('.', "-"))
}

/// Whether the job must have no Indexed Job for now, because suspending that would not be enough.
pub fn must_not_exist(job: &CollectiveJob, child: Option<&Job>) -> bool {
    // Kueue would resume a suspended Job. A default queue shows only in the labels of the Job.
    let is_queued = job.labels().contains_key(QUEUE)
        || match child {
            Some(child) => child.labels().contains_key(QUEUE),
            None => (job.status.iter())
                .any(|status| status.state == "Suspended" && status.job_name.is_none()),
        };
    // A resumed Job does not rerun the indexes that have ended, so a new Job must take its place.
    let has_ended_indexes = |child: &Job| {
        let lists = child
            .status
            .iter()
            .flat_map(|status| [&status.completed_indexes, &status.failed_indexes]);
        observe::is_suspended(child)
            && !observe::is_finished(child)
            && lists.flatten().any(|list| !list.is_empty())
    };
    (job.spec.suspend && is_queued) || child.is_some_and(has_ended_indexes)
}

/// The Indexed Job's number of pods.
pub fn size(job: &CollectiveJob) -> u32 {
    job.spec.pods.saturating_add(job.spec.spares.unwrap_or(0))
}

fn own_annotations(job: &CollectiveJob) -> BTreeMap<String, String> {
    let mut annotations = Settings::from(&job.spec).annotations();
    annotations.insert(SUSPEND.into(), job.spec.suspend.to_string());
    annotations.insert(SIZE.into(), size(job).to_string());
    annotations
}

pub fn build(job: &CollectiveJob, sidecar: &Sidecar) -> anyhow::Result<Value> {
    let spec = &job.spec;
    let settings = Settings::from(spec);
    if let Some(cause) = spec.template.as_str() {
        anyhow::bail!("the job cannot be read: {cause}");
    }
    settings.check(spec.pods)?;
    let mut template = spec.template.clone();
    sidecar.inject(&mut template, &settings)?;
    let [labels, mut annotations] = metadata::passed_on(job);
    annotations.extend(own_annotations(job));
    // With this, a deletion in the foreground waits for the pods.
    let owner = (job.controller_owner_ref(&()))
        .map(|owner| OwnerReference { block_owner_deletion: Some(true), ..owner });
    Ok(json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": name(job),
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner],
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": size(job),
            "parallelism": size(job),
            "suspend": spec.suspend,
            "activeDeadlineSeconds": spec.active_deadline_seconds,
            // The coordinator decides when to give up. A limit for each index never makes the Job
            // controller delete the other pods, and their logs with them.
            "backoffLimitPerIndex": if settings.is_rigid() { 0 } else { i32::MAX },
            // A pod on a dead node never finishes terminating. The roster fences it.
            "podReplacementPolicy": "TerminatingOrFailed",
            "template": template,
        },
    }))
}

/// A merge patch with what has changed in the spec, if anything has.
pub fn changes(job: &CollectiveJob, child: &Job) -> Option<Value> {
    let spec = &job.spec;
    let theirs = child.spec.as_ref()?;
    let mut patch = Value::Null;
    let is_sized_by_queue = job.annotations().contains_key(metadata::KUEUE_MINIMUM)
        && child.annotations().get(SIZE) == Some(&size(job).to_string());
    if observe::size(child) != size(job) && !is_sized_by_queue {
        patch["spec"]["completions"] = size(job).into();
        patch["spec"]["parallelism"] = size(job).into();
    }
    if theirs.active_deadline_seconds != spec.active_deadline_seconds.map(i64::from) {
        patch["spec"]["activeDeadlineSeconds"] = spec.active_deadline_seconds.into();
    }
    for (key, value) in own_annotations(job)
        .into_iter()
        .filter(|(key, value)| child.annotations().get(key) != Some(value))
    {
        if key == SUSPEND && !job.labels().contains_key(QUEUE) {
            patch["spec"]["suspend"] = spec.suspend.into();
        }
        patch["metadata"]["annotations"][key] = value.into();
    }
    (!patch.is_null()).then_some(patch)
}

/// A merge patch that makes the Indexed Job end as its job has, unless it will by itself. Pods that
/// have ended stay, with their logs, and the Job controller removes the others.
pub fn ending(child: &Job, pods: &[Arc<Pod>], has_succeeded: bool) -> Option<Value> {
    if observe::is_finished(child) {
        return None;
    }
    if !has_succeeded {
        let is_due = child.spec.as_ref()?.active_deadline_seconds == Some(1);
        return (!is_due).then(|| json!({"spec": {"activeDeadlineSeconds": 1}}));
    }
    // A Job is complete when all its indexes are, so it is cut off before the first that is not.
    let listed = child.status.as_ref().and_then(|status| status.completed_indexes.as_deref());
    let succeeded = pods.iter().filter(|pod| observe::has_phase(pod, "Succeeded"));
    let succeeded = succeeded.filter_map(|pod| observe::index(pod));
    let done: BTreeSet<_> = observe::indexes(listed).chain(succeeded).map(|it| it.0).collect();
    let size = (0..observe::size(child)).find(|index| !done.contains(index))?;
    Some(json!({"spec": {"completions": size, "parallelism": size}}))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::admission::template::tests::sidecar;

    pub fn job(name: &str) -> CollectiveJob {
        let template = json!({"spec": {"containers": [{"name": "trainer", "command": ["train"]}]}});
        let spec = json!({"pods": 3, "ranksPerPod": 2, "minPods": 2, "groups": {"data": {"stride": 2}}, "template": template});
        let mut job = CollectiveJob::new(name, serde_json::from_value(spec).unwrap());
        job.metadata.uid = Some("1".into());
        job
    }

    pub fn child(job: &CollectiveJob) -> Job {
        serde_json::from_value(build(job, &sidecar()).unwrap()).unwrap()
    }

    #[test]
    fn every_name_gives_its_own_host_names() {
        let given = ["a".repeat(58), "a".repeat(63), "a".repeat(253), "v1.2".into(), "v1-2".into()];
        let names: std::collections::BTreeSet<_> =
            given.iter().map(|given| name(&job(given))).collect();
        assert_eq!(names.len(), given.len());
        assert!(names.iter().all(|name| format!("{name}-4095").len() <= 63 && !name.contains('.')));
    }

    #[test]
    fn a_suspended_job_has_no_job_that_a_queue_would_resume() {
        let mut job = job("a");
        job.spec.suspend = true;
        let mut child = child(&job);
        assert!(!must_not_exist(&job, None) && !must_not_exist(&job, Some(&child)));
        child.labels_mut().insert(QUEUE.into(), "default".into());
        assert!(must_not_exist(&job, Some(&child)));
        job.status = serde_json::from_value(json!({"state": "Suspended"})).unwrap();
        assert!(must_not_exist(&job, None));
        job.spec.suspend = false;
        assert!(!must_not_exist(&job, None) && !must_not_exist(&job, Some(&child)));
    }

    #[test]
    fn only_a_change_of_the_spec_is_passed_on_and_a_queue_keeps_its_say() {
        let mut job = job("a");
        let mut child = child(&job);
        child.spec.as_mut().unwrap().suspend = Some(true);
        assert_eq!(changes(&job, &child), None);
        job.spec.pods = 5;
        job.spec.suspend = true;
        assert_eq!(
            changes(&job, &child).unwrap()["spec"],
            json!({"completions": 5, "parallelism": 5, "suspend": true})
        );
        job.labels_mut().insert(QUEUE.into(), "a".into());
        assert_eq!(changes(&job, &child).unwrap()["spec"]["suspend"], Value::Null);
    }
}
