//! Keeps a job's disruption budget, and the marks on its pods.
//!
//! The budget counts only the pods with a label that says that they hold the job's state. So after
//! one eviction, the next has to wait until the replacement has caught up, and not just started.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use paceline_coordinator::Shape;
use paceline_protocol::launch::Contact;
use serde_json::{Value, json};

use super::runs::{Runs, shape};
use crate::{
    cluster::Cluster,
    resources::{
        names::{CONTACT_ANNOTATION, HOLDER_LABEL},
        observe,
        settings::Settings,
    },
};

/// How many of a job's pods are patched at a time.
const PATCHES: usize = 8;

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub runs: Arc<Runs>,
    pub contact: Contact,
}

/// How many pods with the state must stay. A job that can wait for a replacement spares one pod
/// even at its minimum. In the worst case each pod that leaves takes another unit with it.
fn pods_to_keep(shape: &Shape, is_rigid: bool) -> u32 {
    let may_leave = (shape.pods.saturating_sub(shape.min_pods) / shape.unit_pods).max(1);
    if is_rigid { shape.pods } else { shape.pods.saturating_sub(may_leave).max(1) }
}

pub async fn keep_up(job: Arc<Job>, cx: Arc<Context>) -> anyhow::Result<Action> {
    let Some(job) = cx.cluster.world_of(job) else { return Ok(Action::await_change()) };
    let Some(run) = cx.runs.of(&job).await? else { return Ok(Action::await_change()) };
    let summary = run.summary();
    let settings = Settings::read(job.annotations())?;
    let is_guarded = settings.disruption_budget && summary.outcome.is_none();
    let members = summary.roster.iter().flat_map(|roster| &roster.members);
    let members: BTreeSet<_> = members.map(|member| &member.name).collect();
    let contact = cx.contact.to_string();
    let changes = |pod: Arc<Pod>| {
        let mut patch = Value::Null;
        // The sidecars of release 0.1.0 have no such annotation, and would not read it.
        if pod.annotations().get(CONTACT_ANNOTATION).is_some_and(|known| *known != contact) {
            patch["metadata"]["annotations"][CONTACT_ANNOTATION] = contact.clone().into();
        }
        // A new leader does not know at once which members hold the state.
        let (name, is_marked) = (pod.name_any(), pod.labels().contains_key(HOLDER_LABEL));
        let holds = members.contains(&name) && (is_marked || summary.holders.contains(&name));
        let is_wanted = settings.disruption_budget && holds;
        if is_wanted != is_marked && (is_guarded || is_marked) && !observe::is_deleted(&*pod) {
            patch["metadata"]["labels"][HOLDER_LABEL] = json!(job.uid().filter(|_| is_wanted));
        }
        (observe::is_running(&pod) && !patch.is_null()).then_some((pod, patch))
    };
    let patches: Vec<_> = cx.cluster.pods_of(&job).into_iter().filter_map(changes).collect();
    let cluster = &cx.cluster;
    let send = |(pod, patch): (Arc<Pod>, Value)| async move { cluster.patch(&*pod, patch).await };
    let patched = stream::iter(patches).map(Ok).try_for_each_concurrent(PATCHES, send).await;

    if is_guarded {
        let keep = pods_to_keep(&shape(&job)?, settings.is_rigid());
        if run.budget.load(Ordering::Relaxed) != keep {
            apply_budget(cluster, &job, keep).await?;
            run.budget.store(keep, Ordering::Relaxed);
        }
    }
    patched?;
    Ok(Action::await_change())
}

async fn apply_budget(cluster: &Cluster, job: &Job, keep: u32) -> kube::Result<()> {
    let name = format!("{}-paceline", job.name_any());
    let budget = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "ownerReferences": [job.owner_ref(&())]},
        "spec": {"minAvailable": keep, "selector": {"matchLabels": {HOLDER_LABEL: job.uid()}}},
    });
    let options = PatchParams::apply("paceline").force();
    let api = cluster.api::<PodDisruptionBudget>(job);
    api.patch(&name, &options, &Patch::Apply(budget)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use paceline_coordinator::Replacement;

    use super::*;

    #[test]
    fn a_whole_unit_with_the_state_always_stays() {
        for (pods, min_pods, unit_pods, keep) in
            [(4, 2, 1, 2), (4, 4, 1, 3), (2, 1, 1, 1), (1, 1, 1, 1), (8, 2, 2, 5), (4, 2, 2, 3)]
        {
            let (ranks_per_pod, replacement) = (1, Replacement::WhileAnySurvives);
            let shape =
                Shape { pods, ranks_per_pod, min_pods, unit_pods, max_restarts: 0, replacement };
            assert_eq!(pods_to_keep(&shape, false), keep, "{shape:?}");
        }
    }
}
