//! Tells a run what Kubernetes reports about its pods, publishes its changes as Events, deletes the
//! pods that it has no use for, has lost pods replaced at once, and stores its trace after a failure.

use std::{
    collections::BTreeSet,
    sync::{Arc, PoisonError},
    time::Duration,
};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ObjectReference, Pod},
};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    runtime::{
        controller::Action,
        events::EventType::{Normal, Warning},
        reflector::ObjectRef,
    },
};
use paceline_coordinator::{Decision, Summary};
use paceline_protocol::roster::Roster;
use serde_json::json;

use super::{
    lessons,
    runs::{Run, Runs},
};
use crate::{
    cluster::{Cluster, LONGEST_WAIT},
    metrics::Metrics,
    resources::{
        backoff, observe,
        settings::Settings,
        trace::{CollectiveTrace, StoredTrace},
    },
};

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub runs: Arc<Runs>,
    pub metrics: Arc<Metrics>,
}

pub async fn supervise(job: Arc<Job>, cx: Arc<Context>) -> anyhow::Result<Action> {
    let Some(job) = cx.cluster.world_of(job) else { return Ok(Action::await_change()) };
    let Some(run) = cx.runs.of(&job).await? else { return Ok(Action::await_change()) };
    let pods = cx.cluster.pods_of(&job);
    let owner = cx.cluster.owner_of(&job);
    run.update(&job, &pods);

    let summary = run.summary();
    let published = std::mem::replace(
        &mut *run.published.lock().unwrap_or_else(PoisonError::into_inner),
        summary.clone(),
    );
    let about = owner.as_ref().map_or_else(|| job.object_ref(&()), |owner| owner.object_ref(&()));
    publish_changes(&cx, &about, &published, &summary).await;
    if summary.lessons != lessons::read(job.annotations()) {
        cx.cluster.patch(&*job, lessons::patch(&summary.lessons)).await?;
    }
    delete_lost_pods(&cx.cluster, &about, &run, &summary, &pods).await?;
    // Any other Job has its own rules for failures.
    if owner.is_some()
        && summary.outcome.is_none()
        && !Settings::read(job.annotations())?.is_rigid()
    {
        skip_back_off(&cx.cluster, &pods).await?;
    }

    if summary.last_calls != published.last_calls
        && let Some(calls) = summary.last_calls.to_json()
        && let Err(error) = store_trace(&cx.cluster, &job, calls).await
    {
        run.published.lock().unwrap_or_else(PoisonError::into_inner).last_calls = Arc::default();
        return Err(anyhow::Error::from(error).context("cannot store the CollectiveTrace"));
    }

    if !observe::is_finished(&job) {
        let next = pods.iter().filter_map(|pod| observe::time_left(pod)).min();
        return Ok(
            next.map_or_else(Action::await_change, |time| Action::requeue(time.min(LONGEST_WAIT)))
        );
    }
    // The run stays until its outcome has reached the status of the CollectiveJob.
    if owner.is_some_and(|owner| !owner.is_finished()) {
        return Ok(Action::requeue(Duration::from_secs(5)));
    }
    cx.runs.retain(|other| *other != ObjectRef::from_obj(&*job));
    Ok(Action::await_change())
}

/// Publishes an Event for each difference between `published` and `summary`.
async fn publish_changes(
    cx: &Context,
    about: &ObjectReference,
    published: &Summary,
    summary: &Summary,
) {
    let epoch = summary.roster.as_ref().map_or(0, |roster| roster.epoch.0);
    if let Some((epoch, failure_report)) = summary
        .failure_report
        .as_ref()
        .filter(|_| summary.failure_report != published.failure_report)
    {
        cx.metrics.verdicts.inc();
        cx.cluster
            .publish_event(
                about,
                Warning,
                "Verdict",
                format!("Epoch{epoch}"),
                &format!("in epoch {epoch}: {failure_report}"),
            )
            .await;
    }
    if let Some(roster) = summary.roster.as_ref().filter(|_| summary.roster != published.roster) {
        cx.metrics.epochs.inc();
        let mut note = format!("epoch {epoch} has {}", roster.extent());
        if let Some(old) = &published.roster {
            note += &(only_in(old, roster, "left") + &only_in(roster, old, "joined"));
        }
        cx.cluster
            .publish_event(about, Normal, "EpochStarted", format!("Epoch{epoch}"), &note)
            .await;
    }
    let last_told = published.decisions.last().map_or(0, |decision| decision.number);
    for Decision { number, reason, note } in
        summary.decisions.iter().filter(|it| it.number > last_told)
    {
        cx.cluster
            .publish_event(about, Normal, reason, format!("Epoch{epoch}: {number}"), note)
            .await;
    }
    if let Some(stall) = summary.stall.as_ref().filter(|_| published.stall.is_none()) {
        cx.cluster.publish_event(about, Warning, "Stalled", format!("Epoch{epoch}"), stall).await;
    }
    for finding in
        summary.findings.iter().filter(|new| !published.findings.iter().any(|old| old.is_like(new)))
    {
        let ranks = paceline_core::list(finding.ranks.iter().take(2).map(|rank| rank.0));
        cx.cluster
            .publish_event(
                about,
                Warning,
                &format!("{:?}", finding.kind),
                format!("Epoch{epoch}: {ranks}"),
                &finding.detail,
            )
            .await;
    }
}

/// Deletes pods that are of no more use to the job but would keep running, so they are replaced.
async fn delete_lost_pods(
    cluster: &Cluster,
    about: &ObjectReference,
    run: &Run,
    summary: &Summary,
    pods: &[Arc<Pod>],
) -> kube::Result<()> {
    let given_up: BTreeSet<_> = summary.given_up.iter().map(|member| &member.name).collect();
    // The coordinator learns that a pod with a checkpoint leaves only once it has handed that over.
    let is_leaving =
        |pod: &Arc<Pod>| observe::is_deleted(&**pod) && summary.holders.contains(&pod.name_any());
    let to_swap = summary.to_swap.as_ref().filter(|_| !pods.iter().any(is_leaving));
    let cause = |pod: &Pod| {
        if given_up.contains(&pod.name_any()) {
            return Some("which has stopped answering");
        }
        if summary.displaced.contains(&pod.name_any()) {
            return Some("whose place another pod has taken");
        }
        if to_swap == Some(&pod.name_any()) {
            return Some("which holds the job back");
        }
        let index = observe::index(pod).filter(|_| observe::lingers(pod))?;
        let is_wanted = run.coordinator.change(|membership| membership.wants_replacement(index));
        is_wanted.then_some("whose trainer has failed")
    };
    for pod in pods.iter().filter(|pod| observe::is_running(pod) && !observe::is_deleted(&***pod)) {
        let Some(cause) = cause(pod) else { continue };
        cluster.api::<Pod>(&**pod).delete(&pod.name_any(), &DeleteParams::default()).await?;
        let note = format!("deleted pod {} on {}, {cause}", pod.name_any(), observe::node(pod));
        cluster.publish_event(about, Warning, "PodGivenUp", pod.name_any(), &note).await;
    }
    Ok(())
}

async fn skip_back_off(cluster: &Cluster, pods: &[Arc<Pod>]) -> kube::Result<()> {
    let patch = Patch::Strategic(
        json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [backoff::FINALIZER]}}),
    );
    for pod in pods.iter().filter(|pod| backoff::is_undeserved(pod)) {
        cluster.api::<Pod>(&**pod).patch(&pod.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(())
}

async fn store_trace(cluster: &Cluster, job: &Job, trace: String) -> kube::Result<()> {
    let mut object = CollectiveTrace::new(&job.name_any(), StoredTrace { trace });
    object.metadata.owner_references = Some(job.owner_ref(&()).into_iter().collect());
    let options = PatchParams::apply("paceline").force();
    let api = cluster.api::<CollectiveTrace>(job);
    api.patch(&job.name_any(), &options, &Patch::Apply(object)).await.map(drop)
}

/// Such as "; left: digits-1-x7k2p", or nothing. Two of these fit into one Event.
fn only_in(roster: &Roster, other: &Roster, label: &str) -> String {
    const SHOWN: usize = 6;
    let members = roster.members.iter();
    let alone = members.filter(|pod| other.member(pod.index).is_none_or(|it| it.name != pod.name));
    let alone: Vec<_> = alone.collect();
    let more = (alone.len() > SHOWN).then(|| format!("{} more", alone.len() - SHOWN));
    let names =
        paceline_core::list(alone.iter().take(SHOWN).map(|pod| pod.name.clone()).chain(more));
    if names.is_empty() { names } else { format!("; {label}: {names}") }
}
