//! Keeps a job's disruption budget, and the marks on its pods.
//!
//! The budget counts only the pods with a label that says that they hold the job's state. So after
//! one eviction, the next has to wait until the replacement has caught up, and not just started.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use paceline_protocol::launch::Contact;
use serde_json::{Value, json};

use super::runs::Runs;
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
/// Budgets are not watched, so one that somebody deletes or edits is put right after this long.
const RECHECK: Duration = Duration::from_secs(60);

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub runs: Arc<Runs>,
    pub contact: Contact,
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
        let is_wanted = is_guarded && holds;
        if is_wanted != is_marked && !observe::is_deleted(&*pod) {
            patch["metadata"]["labels"][HOLDER_LABEL] = json!(job.uid().filter(|_| is_wanted));
        }
        (observe::is_running(&pod) && !patch.is_null()).then_some((pod, patch))
    };
    let cluster = &cx.cluster;
    let (marks, others): (Vec<_>, Vec<_>) = (cluster.pods_of(&job).into_iter().filter_map(changes))
        .partition(|(_, patch)| patch["metadata"]["labels"][HOLDER_LABEL].is_string());
    // In this order, the budget never allows more than it did before or will afterwards.
    let patched = patch_all(cluster, others).await;
    if is_guarded && !members.is_empty() {
        let dispensable = if settings.is_rigid() { 0 } else { summary.dispensable };
        keep_budget(cluster, &job, members.len() as i32 - dispensable as i32).await?;
    }
    patch_all(cluster, marks).await.and(patched)?;
    Ok(if is_guarded { Action::requeue(RECHECK) } else { Action::await_change() })
}

async fn patch_all(cluster: &Cluster, patches: Vec<(Arc<Pod>, Value)>) -> kube::Result<()> {
    let send = |(pod, patch): (Arc<Pod>, Value)| async move { cluster.patch(&*pod, patch).await };
    stream::iter(patches).map(Ok).try_for_each_concurrent(PATCHES, send).await
}

async fn keep_budget(cluster: &Cluster, job: &Job, keep: i32) -> kube::Result<()> {
    let name = format!("{}-paceline", job.name_any());
    let api = cluster.api::<PodDisruptionBudget>(job);
    // One that an earlier Job of this name has left selects none of this Job's pods.
    let is_own = |budget: &PodDisruptionBudget| {
        budget.owner_references().iter().any(|owner| Some(&owner.uid) == job.meta().uid.as_ref())
    };
    let kept = api.get_opt(&name).await?.filter(is_own).and_then(|it| it.spec?.min_available);
    if kept == Some(IntOrString::Int(keep)) {
        return Ok(());
    }
    let budget = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "ownerReferences": [job.owner_ref(&())]},
        "spec": {"minAvailable": keep, "selector": {"matchLabels": {HOLDER_LABEL: job.uid()}}},
    });
    let options = PatchParams::apply("paceline").force();
    api.patch(&name, &options, &Patch::Apply(budget)).await.map(drop)
}
