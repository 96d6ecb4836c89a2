//! The labels and annotations that a `CollectiveJob` passes on to its Indexed Job, where queues and
//! schedulers look for them.

use std::collections::BTreeMap;

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use serde_json::Value;

use crate::resources::{
    job::CollectiveJob,
    names::{INJECT_LABEL, SIDECAR_LABEL},
    settings::PREFIX,
};

/// Annotations that are about one object. On another they would confuse the tool that set them.
const OWN: [&str; 5] = [
    PREFIX,
    "kubectl.kubernetes.io/",
    "meta.helm.sh/",
    "argocd.argoproj.io/",
    "batch.kubernetes.io/",
];
/// These annotations list the keys that were passed on, so that those alone are ever removed.
const LISTS: [&str; 2] = ["paceline.dev/copied-labels", "paceline.dev/copied-annotations"];
const VOLCANO_GANG: &str = "scheduling.volcano.sh/group-min-member";
/// With this annotation, Kueue may admit a Job with fewer pods, and then sets its size itself.
pub const KUEUE_MINIMUM: &str = "kueue.x-k8s.io/job-min-parallelism";
const KUEUE_COMPLETIONS: &str = "kueue.x-k8s.io/job-completions-equal-parallelism";

type Map = BTreeMap<String, String>;

pub fn is_passed_on(annotation: &str) -> bool {
    !OWN.iter().any(|prefix| annotation.starts_with(prefix))
}

/// Returns the labels and the annotations.
pub fn passed_on(job: &CollectiveJob) -> [Map; 2] {
    let mut labels = job.labels().clone();
    labels.remove(INJECT_LABEL);
    labels.insert(SIDECAR_LABEL.into(), "true".into());
    let mut annotations = job.annotations().clone();
    annotations.retain(|key, _| is_passed_on(key));
    if job.spec.template["spec"]["schedulerName"] == "volcano" {
        let gang = job.spec.min_pods.unwrap_or(job.spec.pods);
        annotations.entry(VOLCANO_GANG.into()).or_insert(gang.to_string());
    }
    if annotations.contains_key(KUEUE_MINIMUM) {
        annotations.insert(KUEUE_COMPLETIONS.into(), "true".into());
    }
    let keys = [&labels, &annotations].map(|map| Vec::from_iter(map.keys().cloned()).join(","));
    annotations.extend(LISTS.map(String::from).into_iter().zip(keys));
    [labels, annotations]
}

/// A merge patch with what has changed, if anything has.
pub fn changes(job: &CollectiveJob, child: &Job) -> Option<Value> {
    let mut patch = Value::Null;
    let fields = [("labels", child.labels()), ("annotations", child.annotations())];
    for (((field, actual), wanted), list) in fields.into_iter().zip(passed_on(job)).zip(LISTS) {
        let earlier = child.annotations().get(list).into_iter().flat_map(|list| list.split(','));
        for key in earlier.chain(wanted.keys().map(String::as_str)) {
            if actual.get(key) != wanted.get(key) {
                patch["metadata"][field][key] = wanted.get(key).cloned().into();
            }
        }
    }
    (!patch.is_null()).then_some(patch)
}
