//! Keeps a Job's world in step with its pods, removes pods that it has given up, and tells its news
//! as Events.

use std::{
    sync::{Arc, PoisonError},
    time::Duration,
};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{
    Resource, ResourceExt,
    api::DeleteParams,
    runtime::{
        controller::Action,
        events::EventType::{Normal, Warning},
        reflector::ObjectRef,
    },
};
use paceline_protocol::roster::Roster;

use crate::{
    context::{Context, LONGEST_WAIT},
    observe, trace,
};

pub async fn supervise(job: Arc<Job>, cx: Arc<Context>) -> anyhow::Result<Action> {
    let Some(world) = cx.worlds.of(&job).await? else { return Ok(Action::await_change()) };
    let (pods, owner) = (cx.pods_of(&job), cx.owner_of(&job));
    world.update(&job, &pods);

    let summary = world.summary();
    let told = std::mem::replace(
        &mut *world.told.lock().unwrap_or_else(PoisonError::into_inner),
        summary.clone(),
    );
    let about = owner.as_ref().map_or_else(|| job.object_ref(&()), |owner| owner.object_ref(&()));
    let epoch = summary.roster.as_ref().map_or(0, |roster| roster.epoch.0);
    if let Some((epoch, verdict)) =
        summary.verdict.as_ref().filter(|_| summary.verdict != told.verdict)
    {
        cx.metrics.verdicts.inc();
        cx.tell(
            &about,
            Warning,
            "Verdict",
            format!("Epoch{epoch}"),
            &format!("in epoch {epoch}: {verdict}"),
        )
        .await;
    }
    if let Some(roster) = summary.roster.as_ref().filter(|_| summary.roster != told.roster) {
        cx.metrics.epochs.inc();
        let mut note = format!("epoch {epoch} has {}", roster.extent());
        if let Some(old) = &told.roster {
            note += &(only_in(old, roster, "left") + &only_in(roster, old, "joined"));
        }
        cx.tell(&about, Normal, "EpochStarted", format!("Epoch{epoch}"), &note).await;
    }
    if let Some(stall) = summary.stall.as_ref().filter(|_| told.stall.is_none()) {
        cx.tell(&about, Warning, "Stalled", format!("Epoch{epoch}"), stall).await;
    }
    for finding in
        summary.findings.iter().filter(|new| !told.findings.iter().any(|old| old.is_like(new)))
    {
        let ranks = paceline_core::list(finding.ranks.iter().take(2).map(|rank| rank.0));
        cx.tell(
            &about,
            Warning,
            &format!("{:?}", finding.kind),
            format!("Epoch{epoch}: {ranks}"),
            &finding.detail,
        )
        .await;
    }

    let cause = |pod: &Pod| {
        if summary.given_up.iter().any(|member| member.name == pod.name_any()) {
            return Some("which has stopped answering");
        }
        let index = observe::index(pod).filter(|_| observe::lingers(pod))?;
        let is_wanted = world.coordinator.change(|membership| membership.wants_replacement(index));
        is_wanted.then_some("whose trainer has failed")
    };
    for pod in pods.iter().filter(|pod| observe::is_running(pod) && !observe::is_deleted(&***pod)) {
        let Some(cause) = cause(pod) else { continue };
        cx.api::<Pod>(&*job).delete(&pod.name_any(), &DeleteParams::default()).await?;
        let note = format!("deleted pod {} on {}, {cause}", pod.name_any(), observe::node(pod));
        cx.tell(&about, Warning, "PodGivenUp", pod.name_any(), &note).await;
    }

    if summary.last_calls != told.last_calls
        && let Some(calls) = summary.last_calls.to_json()
        && let Err(error) = trace::keep(cx.api(&*job), &job, calls).await
    {
        world.told.lock().unwrap_or_else(PoisonError::into_inner).last_calls = Arc::default();
        return Err(anyhow::Error::from(error).context("cannot keep the last calls"));
    }

    if !observe::is_finished(&job) {
        let next = pods.iter().filter_map(|pod| observe::time_left(pod)).min();
        return Ok(
            next.map_or_else(Action::await_change, |time| Action::requeue(time.min(LONGEST_WAIT)))
        );
    }
    // The owner's status needs the world's last word.
    if owner.is_some_and(|owner| !owner.is_finished()) {
        return Ok(Action::requeue(Duration::from_secs(5)));
    }
    cx.worlds.retain(|other| *other != ObjectRef::from_obj(&*job));
    Ok(Action::await_change())
}

/// Such as "; left: digits-1-x7k2p", or nothing.
fn only_in(roster: &Roster, other: &Roster, label: &str) -> String {
    let members = roster.members.iter();
    let alone = members.filter(|pod| other.member(pod.index).is_none_or(|it| it.name != pod.name));
    let names = paceline_core::list(alone.map(|pod| &pod.name));
    if names.is_empty() { names } else { format!("; {label}: {names}") }
}
