//! Several Jobs whose pods form one world, as those of a JobSet do.
//!
//! The webhook gives each such Job its [`Part`]. Everything else sees them as a single Job, which
//! has the name of the first and the pods of all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{job::MAX_PODS, observe};

const WORLD: &str = "paceline.dev/world";
const WORLD_PODS: &str = "paceline.dev/world-pods";
/// It is on the Job's pods too.
pub const FIRST_INDEX: &str = "paceline.dev/first-index";

#[derive(Debug, PartialEq)]
pub struct Part {
    /// The same for all Jobs of the world, and for no others in their namespace.
    pub world: String,
    pub world_pods: u32,
    /// The index in the world of the Job's first pod.
    pub first_index: u32,
}

impl Part {
    pub fn of(job: &Job) -> Option<Self> {
        let annotations = job.annotations();
        Some(Self {
            world: annotations.get(WORLD)?.clone(),
            world_pods: annotations.get(WORLD_PODS)?.parse().ok()?,
            first_index: first_index(annotations),
        })
    }

    pub fn annotations(&self) -> [(&'static str, String); 3] {
        [
            (WORLD, self.world.clone()),
            (WORLD_PODS, self.world_pods.to_string()),
            (FIRST_INDEX, self.first_index.to_string()),
        ]
    }
}

pub fn first_index(annotations: &BTreeMap<String, String>) -> u32 {
    annotations.get(FIRST_INDEX).and_then(|text| text.parse().ok()).unwrap_or(0).min(MAX_PODS)
}

pub fn are_parts_of_one(job: &Job, other: &Job) -> bool {
    let world = job.annotations().get(WORLD);
    world.is_some()
        && world == other.annotations().get(WORLD)
        && job.metadata.namespace == other.metadata.namespace
}

/// The Job that stands for all these parts, once the first of them exists.
pub fn join(parts: &[Arc<Job>]) -> Option<Job> {
    let first = parts.iter().find(|job| first_index(job.annotations()) == 0)?;
    let mut whole = Job::clone(first);
    let spec = whole.spec.as_mut()?;
    spec.completions = Some(Part::of(first)?.world_pods.try_into().ok()?);
    spec.suspend = Some(parts.iter().any(|job| observe::is_suspended(job)));
    let (mut completed, mut failed) = (Vec::new(), Vec::new());
    for job in parts {
        let Some(status) = &job.status else { continue };
        // No webhook may have checked this Job's size.
        let own = 0..observe::size(job).min(MAX_PODS - first_index(job.annotations()));
        let in_world = |index: u32| (first_index(job.annotations()) + index).to_string();
        let listed = |list: &Option<String>| {
            let indexes = observe::indexes(list.as_deref()).map(|index| index.0);
            BTreeSet::from_iter(indexes.filter(|index| own.contains(index)))
        };
        let done = listed(&status.completed_indexes);
        // A Job that has failed makes no more pods.
        let lost = match observe::condition(job, "Failed") {
            Some(_) => own.clone().filter(|index| !done.contains(index)).collect(),
            None => listed(&status.failed_indexes),
        };
        completed.extend(done.into_iter().map(in_world));
        failed.extend(lost.into_iter().map(in_world));
    }
    let open = parts.iter().find(|job| !observe::is_finished(job));
    let decisive = open.or(parts.iter().find(|job| observe::condition(job, "Failed").is_some()));
    let status = whole.status.get_or_insert_default();
    status.conditions = decisive.unwrap_or(first).status.clone().unwrap_or_default().conditions;
    (status.completed_indexes, status.failed_indexes) =
        (Some(completed.join(",")), Some(failed.join(",")));
    Some(whole)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_of_any_size_gives_no_more_indexes_than_a_world_can_have() {
        let job = json!({
            "metadata": {"annotations": {WORLD: "w", WORLD_PODS: "2"}},
            "spec": {"completions": i32::MAX, "template": {}},
            "status": {
                "completedIndexes": "4000-2000000000",
                "conditions": [{"type": "Failed", "status": "True"}],
            },
        });
        let status = join(&[serde_json::from_value(job).unwrap()]).unwrap().status.unwrap();
        let counts = [status.completed_indexes, status.failed_indexes]
            .map(|list| list.unwrap().split(',').count());
        assert_eq!(counts, [96, 4000]);
    }
}
