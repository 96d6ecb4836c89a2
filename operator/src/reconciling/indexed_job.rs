//! The Indexed Job of a `CollectiveJob`.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::{
    admission::template::Sidecar,
    resources::{
        job::CollectiveJob,
        names::{INJECT_LABEL, SIDECAR_LABEL},
        observe,
        settings::Settings,
    },
};

/// The annotation with the value of `suspend` that was last copied to the Indexed Job. A queue may
/// have changed the Job's own field since then.
const SUSPEND: &str = "paceline.dev/suspend";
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

pub fn build(job: &CollectiveJob, sidecar: &Sidecar) -> anyhow::Result<Value> {
    let spec = &job.spec;
    let settings = Settings::from(spec);
    if let Some(cause) = spec.template.as_str() {
        anyhow::bail!("the job cannot be read: {cause}");
    }
    settings.check(spec.pods)?;
    let mut template = spec.template.clone();
    let resources = spec.sidecar_resources.clone().unwrap_or_else(|| sidecar.resources.clone());
    Sidecar { resources, ..sidecar.clone() }.inject(&mut template, &settings)?;
    let mut labels = job.labels().clone();
    labels.remove(INJECT_LABEL);
    labels.insert(SIDECAR_LABEL.into(), "true".into());
    let mut annotations = settings.annotations();
    annotations.insert(SUSPEND.into(), spec.suspend.to_string());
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
            "completions": spec.pods,
            "parallelism": spec.pods,
            "suspend": spec.suspend,
            "activeDeadlineSeconds": spec.active_deadline_seconds,
            // The coordinator decides when to give up. A limit for each index never makes the Job
            // controller delete the other pods, and their logs with them.
            "backoffLimitPerIndex": if spec.min_pods.is_some() { i32::MAX as u32 } else { spec.max_restarts },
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
    if theirs.completions != Some(spec.pods as i32) {
        patch["spec"]["completions"] = spec.pods.into();
        patch["spec"]["parallelism"] = spec.pods.into();
    }
    if theirs.active_deadline_seconds != spec.active_deadline_seconds.map(i64::from) {
        patch["spec"]["activeDeadlineSeconds"] = spec.active_deadline_seconds.into();
    }
    let mut annotations = Settings::from(spec).annotations();
    annotations.insert(SUSPEND.into(), spec.suspend.to_string());
    for (key, value) in
        annotations.into_iter().filter(|(key, value)| child.annotations().get(key) != Some(value))
    {
        if key == SUSPEND && !job.labels().contains_key(QUEUE) {
            patch["spec"]["suspend"] = spec.suspend.into();
        }
        patch["metadata"]["annotations"][key] = value.into();
    }
    (!patch.is_null()).then_some(patch)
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
