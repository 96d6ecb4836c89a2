//! Gives a `CollectiveJob` its Indexed Job and its status, and cleans up after it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{Event, Pod},
    },
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
    runtime::{controller::Action, events::EventType, reflector::ObjectRef},
};
use serde_json::{Value, json};

pub use super::metadata::is_passed_on;
use super::{
    indexed_job, metadata,
    status::{Absence, Facts, status},
};
use crate::{
    admission::template::Sidecar,
    cluster::{Cluster, LONGEST_WAIT},
    coordination::runs::Runs,
    resources::{
        job::{CollectiveJob, Status},
        observe,
    },
};

/// Changes that no watch reports are polled for. The longer a job has waited, the less often.
const SHORTEST_POLL: Duration = Duration::from_secs(3);
const LONGEST_POLL: Duration = Duration::from_secs(30);
/// The reasons of the Events that tell why a kubelet cannot set a pod up.
const SETUP_FAILURES: [&str; 3] = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"];

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub runs: Arc<Runs>,
    pub sidecar: Sidecar,
}

pub async fn reconcile(job: Arc<CollectiveJob>, cx: Arc<Context>) -> anyhow::Result<Action> {
    if observe::is_deleted(&*job) {
        return Ok(Action::await_change());
    }
    let key = ObjectRef::new(&indexed_job::name(&job)).within(&job.namespace().unwrap_or_default());
    let cached = cx.cluster.jobs.get(&key).filter(|child| observe::is_owned_by(&**child, &*job));
    if job.is_finished() {
        return clean_up(&job, cached, &cx).await;
    }
    let now = Time(Timestamp::from_second(Timestamp::now().as_second())?);
    let (status, polls) = match provide(&job, cached, &cx).await? {
        Ok(child) => {
            let run = cx.runs.of(&child).await?;
            let pods = cx.cluster.pods_of(&child);
            let summary = run.as_ref().map(|run| run.summary()).unwrap_or_default();
            let has_ended = summary.outcome.is_some();
            let decided = run.filter(|_| has_ended).map(|run| run.decided_at().elapsed());
            let started = pods.iter().filter(|pod| {
                observe::has_phase(pod, "Succeeded")
                    || (observe::has_phase(pod, "Running") && !observe::is_deleted(&***pod))
            });
            let lacks_pods = !(observe::is_suspended(&child) || has_ended)
                && (started.count() as u32) < observe::size(&child);
            let hindrance = if lacks_pods { hindrance(&child, &pods, &cx).await? } else { None };
            let facts = Facts { child: &child, pods: &pods, summary: &summary, hindrance, decided };
            (status(&job, Ok(facts), now), lacks_pods || has_ended)
        }
        Err(absence) => {
            let polls = matches!(absence, Absence::Blocked(..));
            (status(&job, Err(absence), now), polls)
        }
    };
    let since = status.conditions.first().map(|ready| ready.last_transition_time.0);
    let waited = since.map(|since| Timestamp::now().duration_since(since).unsigned_abs());
    let pause = (waited.unwrap_or_default() / 10).clamp(SHORTEST_POLL, LONGEST_POLL);
    if job.status.as_ref() != Some(&status) {
        write(&job, status, &cx).await?;
    }
    Ok(if polls { Action::requeue(pause) } else { Action::await_change() })
}

/// Finds or makes the Indexed Job, and passes changes of the spec on to it.
async fn provide(
    job: &CollectiveJob,
    cached: Option<Arc<Job>>,
    cx: &Context,
) -> anyhow::Result<Result<Arc<Job>, Absence>> {
    let jobs = cx.cluster.api::<Job>(job);
    let name = indexed_job::name(job);
    let had_one = job.status.as_ref().is_some_and(|status| status.job_name.is_some());
    if indexed_job::must_not_exist(job, cached.as_deref()) {
        // The status must stop naming the Job first, or its deletion would count as a failure.
        if cached.is_some() && !had_one {
            jobs.delete(&name, &DeleteParams::background()).await?;
        }
        return Ok(Err(Absence::Suspended));
    }
    let found = match cached {
        Some(child) => Some(child),
        None => jobs.get_opt(&name).await?.map(Arc::new),
    };
    Ok(match found {
        Some(child) if observe::is_owned_by(&*child, job) => {
            let spec = indexed_job::changes(job, &child).filter(|_| !observe::is_finished(&child));
            for patch in spec.into_iter().chain(metadata::changes(job, &child)) {
                pass_on(job, &child, patch, cx).await?;
            }
            Ok(child)
        }
        _ if had_one => {
            Err(Absence::Failed("JobDeleted", format!("its Indexed Job {name} was deleted")))
        }
        Some(_) => Err(Absence::Blocked(
            "NameTaken",
            format!("another Job is named {name}; delete it, or rename this CollectiveJob"),
        )),
        None => match indexed_job::build(job, &cx.sidecar) {
            Ok(child) => create(&cx.cluster.client, job, &child, false).await?,
            Err(error) => Err(Absence::Failed("InvalidSpec", format!("{error:#}"))),
        },
    })
}

/// Patches the Indexed Job, and returns false if that was refused. A queue may refuse to have its
/// label or the Job's size changed, which must not stop the status from being written.
async fn pass_on(
    job: &CollectiveJob,
    child: &Job,
    patch: Value,
    cx: &Context,
) -> kube::Result<bool> {
    match cx.cluster.patch(child, patch).await {
        Err(kube::Error::Api(refusal)) if [400, 403, 422].contains(&refusal.code) => {
            let (about, reason) = (job.object_ref(&()), "ChangeRefused");
            let note = format!("the Indexed Job stays as it is: {}", refusal.message);
            cx.cluster
                .publish_event(&about, EventType::Warning, reason, "Reconcile".into(), &note)
                .await;
            Ok(false)
        }
        result => result.map(|()| true),
    }
}

pub(super) async fn create(
    client: &Client,
    job: &CollectiveJob,
    child: &Value,
    is_dry_run: bool,
) -> anyhow::Result<Result<Arc<Job>, Absence>> {
    let path = Job::url_path(&(), job.metadata.namespace.as_deref());
    let mut request =
        Request::new(&path).create(&PostParams::default(), serde_json::to_vec(child)?)?;
    // Otherwise a misspelt field of the template would be dropped in silence.
    let dry_run = if is_dry_run { "&dryRun=All" } else { "" };
    *request.uri_mut() = format!("{path}?fieldValidation=Strict{dry_run}").parse()?;
    match client.request(request).await {
        Ok(child) => Ok(Ok(Arc::new(child))),
        // An admission policy refuses with the same codes, but it may accept a later attempt.
        Err(kube::Error::Api(refusal))
            if [400, 422].contains(&refusal.code)
                && !["denied the request", "denied request"]
                    .iter()
                    .any(|words| refusal.message.contains(words)) =>
        {
            Ok(Err(Absence::Failed("InvalidSpec", refusal.message)))
        }
        Err(kube::Error::Api(refusal)) if !refusal.is_already_exists() => {
            Ok(Err(Absence::Blocked("JobNotCreated", refusal.message)))
        }
        Err(error) => Err(error.into()),
    }
}

/// What keeps a pod from starting and shows only in Events, as a reason and a message.
async fn hindrance(
    child: &Job,
    pods: &[Arc<Pod>],
    cx: &Context,
) -> anyhow::Result<Option<(String, String)>> {
    let alive = || pods.iter().filter(|pod| !observe::is_deleted(&***pod));
    let made = alive().filter(|pod| !observe::has_phase(pod, "Failed")).count() as u32;
    if made < observe::size(child)
        && let Some(refusal) = refusal(child, pods, cx).await?
    {
        return Ok(Some(("PodsNotCreated".into(), refusal)));
    }
    let pending = alive().filter(|pod| observe::has_phase(pod, "Pending"));
    let Some(pod) = pending.min_by_key(|pod| pod.creation_timestamp()) else { return Ok(None) };
    let fields = format!("involvedObject.uid={},type=Warning", pod.uid().unwrap_or_default());
    let events =
        cx.cluster.api::<Event>(child).list(&ListParams::default().fields(&fields)).await?;
    let is_lasting = |event: &Event| event.reason.iter().any(|it| SETUP_FAILURES.contains(&&**it));
    let last =
        events.into_iter().filter(is_lasting).max_by_key(|event| event.last_timestamp.clone());
    let told =
        |event: Event| Some((event.reason?, format!("pod {}: {}", pod.name_any(), event.message?)));
    Ok(last.and_then(told))
}

/// A quota or an admission rule that refuses pods shows only in the Job's Events.
async fn refusal(child: &Job, pods: &[Arc<Pod>], cx: &Context) -> anyhow::Result<Option<String>> {
    let fields =
        format!("involvedObject.uid={},reason=FailedCreate", child.uid().unwrap_or_default());
    let events =
        cx.cluster.api::<Event>(child).list(&ListParams::default().fields(&fields)).await?;
    let newest_pod = pods.iter().filter_map(|pod| pod.creation_timestamp()).max();
    let last = events
        .into_iter()
        .filter(|event| event.last_timestamp >= newest_pod)
        .max_by_key(|event| event.last_timestamp.clone())
        .and_then(|event| event.message);
    // The start of the message names the pod, and that name differs with each attempt.
    let cause = |message: String| {
        message
            .split_once("\" is ")
            .map_or(message.clone(), |(_, cause)| format!("a new pod is {cause}"))
    };
    Ok(last.map(cause))
}

async fn write(job: &CollectiveJob, status: Status, cx: &Context) -> anyhow::Result<()> {
    // The version makes this fail if the cache is behind, so a finished job cannot be started again.
    let patch = json!({"metadata": {"resourceVersion": job.resource_version()}, "status": status});
    cx.cluster
        .api::<CollectiveJob>(job)
        .patch_status(&job.name_any(), &PatchParams::default(), &Patch::Merge(patch))
        .await?;
    let before = job.status.as_ref().map_or("", |status| &status.state);
    let (type_, reason) = match (before, status.state.as_str()) {
        (before, after) if before == after => return Ok(()),
        (_, reason @ ("Complete" | "Suspended")) => (EventType::Normal, reason),
        (_, "Failed") => (EventType::Warning, "Failed"),
        ("Suspended", _) => (EventType::Normal, "Resumed"),
        _ => return Ok(()),
    };
    let note = status.conditions.first().map_or("", |ready| &ready.message);
    cx.cluster.publish_event(&job.object_ref(&()), type_, reason, "Reconcile".into(), note).await;
    Ok(())
}

async fn clean_up(
    job: &CollectiveJob,
    child: Option<Arc<Job>>,
    cx: &Context,
) -> anyhow::Result<Action> {
    // Pods that are pending or on dead nodes would keep the Job open.
    let has_succeeded = job.status.as_ref().is_some_and(|status| status.state == "Complete");
    if let Some(child) = child
        && let pods = cx.cluster.pods_of(&child)
        && let Some(patch) = indexed_job::ending(&child, &pods, has_succeeded)
        && !pass_on(job, &child, patch, cx).await?
        // A Job that may not shrink must still give its quota back.
        && let Some(patch) = indexed_job::ending(&child, &pods, false)
    {
        pass_on(job, &child, patch, cx).await?;
    }
    let finished = job.status.as_ref().and_then(|status| status.completion_time.as_ref());
    let Some((Time(finished), ttl)) = finished.zip(job.spec.ttl_seconds_after_finished) else {
        return Ok(Action::await_change());
    };
    let left = SignedDuration::from_secs(ttl.into()) - Timestamp::now().duration_since(*finished);
    if left.is_positive() {
        return Ok(Action::requeue(left.unsigned_abs().min(LONGEST_WAIT)));
    }
    let unchanged = Preconditions { uid: job.uid(), resource_version: job.resource_version() };
    cx.cluster
        .api::<CollectiveJob>(job)
        .delete(&job.name_any(), &DeleteParams::background().preconditions(unchanged))
        .await?;
    Ok(Action::await_change())
}
