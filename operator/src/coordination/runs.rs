//! The coordinator's state for each Indexed Job that runs.
//!
//! A run depends on its Job and that Job's pods alone, so a `CollectiveJob` and an injected Job
//! work alike. It is made when it is first needed, from the stored roster if there is one.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Instant,
};

use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Client, ResourceExt, runtime::reflector::ObjectRef};
use paceline_coordinator::{Membership, Shape, Summary, View};
use paceline_core::PodIndex;
use paceline_protocol::{Epoch, roster::Roster};
use tokio::{sync::mpsc, task::AbortHandle};

use super::{lessons, store::Store};
use crate::resources::{
    backoff,
    job::CollectiveJob,
    observe::{self, End},
    settings::Settings,
};

/// So many quick failures in a row at one index are a crash loop, unless more restarts are allowed.
const CRASHES: u32 = 4;

/// One run of an Indexed Job. A Job that is suspended and resumed begins a new one.
pub struct Run {
    pub coordinator: Arc<paceline_coordinator::Job>,
    /// The state that Events have already reported.
    pub published: Mutex<Summary>,
    /// The Job's UID and start time.
    id: (Option<String>, Time),
    shape: Shape,
    decided_at: OnceLock<Instant>,
    task: AbortHandle,
}

impl Run {
    /// Once the run has ended, this is empty.
    pub fn view(&self) -> Arc<View> {
        self.coordinator.watch().borrow().clone().unwrap_or_default()
    }

    pub fn summary(&self) -> Summary {
        self.view().summary.clone()
    }

    /// When the job's outcome was first seen. Call this only once the job has an outcome.
    pub fn decided_at(&self) -> Instant {
        *self.decided_at.get_or_init(Instant::now)
    }

    /// Tells the coordinator what Kubernetes knows.
    pub fn update(&self, job: &Job, pods: &[Arc<Pod>]) {
        let roster = self.view().summary.roster.clone();
        self.coordinator.change(|membership| {
            // Only the size can change, since the sidecars were started with the other settings.
            if let Ok(Shape { pods, min_pods, .. }) = shape(job) {
                membership.reshape(Shape { pods, min_pods, ..self.shape });
            }
            inform(membership, roster.as_deref(), job, pods);
            if let Some(cause) = crash_loop(job, pods) {
                membership.fail(cause);
            }
        });
    }
}

fn shape(job: &Job) -> anyhow::Result<Shape> {
    let settings = Settings::read(job.annotations())?;
    let pods = observe::size(job).saturating_sub(settings.spares);
    settings.check(pods)?;
    Ok(settings.shape(pods, observe::controller::<CollectiveJob>(job).is_some()))
}

/// Why a `CollectiveJob` must end, if it cannot do without the indexes that keep crashing.
fn crash_loop(job: &Job, pods: &[Arc<Pod>]) -> Option<String> {
    observe::controller::<CollectiveJob>(job)?;
    let mut crashes = backoff::crashes(pods);
    let shape = shape(job).ok()?;
    let limit = CRASHES.max(shape.max_restarts.saturating_add(1));
    crashes.retain(|_, crash| crash.count >= limit && crash.at.is_some());
    let backoff::Crash { pod, reason, count, .. } = crashes.values().next()?;
    let others = (0..observe::size(job)).map(PodIndex).filter(|index| !crashes.contains_key(index));
    let is_enough = match observe::size(job) > shape.pods {
        true => shape.is_enough((0..shape.pods).take(others.count()).map(PodIndex)),
        false => shape.is_enough(others),
    };
    let (name, node) = (pod.name_any(), observe::node(pod));
    (!is_enough).then(|| {
        format!(
            "{count} pods in a row failed soon after their start; in pod {name} on {node}, {reason}"
        )
    })
}

fn inform(membership: &mut Membership, roster: Option<&Roster>, job: &Job, pods: &[Arc<Pod>]) {
    let status = job.status.as_ref();
    let has_spares = shape(job).is_ok_and(|shape| observe::size(job) > shape.pods);
    // With spares, a member's place is not its completion index. That is in its name, though.
    let members = roster.iter().flat_map(|roster| &roster.members);
    let by_completion: HashMap<_, _> = members
        .filter_map(|member| match has_spares {
            true => Some((PodIndex(member.name.rsplit('-').nth(1)?.parse().ok()?), member)),
            false => Some((member.index, member)),
        })
        .collect();
    let mut finish = |name: Option<&str>, index| match by_completion.get(&index) {
        Some(member) if name.is_none_or(|name| name == member.name) => {
            membership.finish(&member.name, member.index);
        }
        _ if has_spares => {}
        _ => membership.finish(name.unwrap_or_default(), index),
    };
    // A pod can finish and be deleted while the operator is down.
    for index in observe::indexes(status.and_then(|status| status.completed_indexes.as_deref())) {
        finish(None, index);
    }
    let mut live = BTreeSet::new();
    for (pod, index) in pods.iter().filter_map(|pod| Some((pod, observe::index(pod)?))) {
        match observe::end(pod) {
            Some(End::Finished) => finish(Some(&pod.name_any()), index),
            Some(End::Failed { .. }) => {}
            None => live.extend([index]),
        }
    }
    let failures = observe::failures(pods);
    for failure in &failures {
        if observe::was_stopped(failure.pod) {
            membership.evict(&failure.pod.name_any(), &failure.reason);
        } else {
            membership.lose(&failure.pod.name_any(), &failure.reason);
        }
    }
    let names: BTreeSet<_> = pods.iter().map(|pod| pod.name_any()).collect();
    let gone: Vec<_> =
        membership.names().filter(|name| !names.contains(*name)).map(str::to_owned).collect();
    for name in &gone {
        membership.evict(name, "it was deleted");
    }
    // Of several failures at one index, the first is kept.
    let by_index: HashMap<_, _> =
        failures.iter().rev().map(|failure| (observe::index(failure.pod), failure)).collect();
    // An index counts as failed as soon as its pod is deleted, but that pod still has its grace period.
    for index in observe::indexes(status.and_then(|status| status.failed_indexes.as_deref()))
        .filter(|index| !live.contains(index))
    {
        let reason = match by_index.get(&Some(index)) {
            Some(failure) => format!("pod {} failed: {}", failure.pod.name_any(), failure.reason),
            None => format!("the pod with index {index} was deleted"),
        };
        membership.vacate(index, &reason);
    }
}

pub struct Runs {
    client: Client,
    runs: Mutex<HashMap<ObjectRef<Job>, Arc<Run>>>,
    /// Receives each Job whose run has changed.
    changes: mpsc::UnboundedSender<Arc<Job>>,
}

impl Runs {
    pub fn new(client: Client, changes: mpsc::UnboundedSender<Arc<Job>>) -> Self {
        Self { client, runs: Mutex::default(), changes }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<ObjectRef<Job>, Arc<Run>>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the runs that `keep` refuses. Their sidecars' streams end, and their calls go on.
    pub fn retain(&self, keep: impl Fn(&ObjectRef<Job>) -> bool) {
        self.lock().extract_if(|job, _| !keep(job)).for_each(|(_, run)| run.task.abort());
    }

    fn find(&self, job: &Job) -> Option<Arc<Run>> {
        let key = ObjectRef::from_obj(job);
        let id = observe::attempt(job).map(|attempt| (job.uid(), attempt.clone()));
        let run = self.lock().get(&key).cloned()?;
        if Some(&run.id) == id.as_ref() && !run.task.is_finished() {
            return Some(run);
        }
        self.retain(|other| *other != key);
        None
    }

    /// A Job has no run while it is suspended, and gets none once it has finished.
    pub async fn of(&self, job: &Arc<Job>) -> anyhow::Result<Option<Arc<Run>>> {
        let found = self.find(job);
        let Some(attempt) =
            observe::attempt(job).filter(|_| found.is_none() && !observe::is_finished(job))
        else {
            return Ok(found);
        };
        let shape = shape(job)?;
        let (store, last) = Store::open(&self.client, job, attempt.clone()).await?;
        // Another task may have made the run meanwhile. None can from here on, as nothing awaits.
        if let Some(run) = self.find(job) {
            return Ok(Some(run));
        }
        let mut membership = match last {
            Some((roster, true)) => Membership::restore(shape, roster.into(), Instant::now()),
            Some((roster, false)) => {
                Membership::new(shape, roster.epoch).with_milestone(roster.milestone)
            }
            None => Membership::new(shape, Epoch(0)),
        };
        let settings = Settings::read(job.annotations())?;
        if settings.spares > 0 {
            membership = membership.with_spares();
            if settings.swap_stragglers {
                membership = membership.with_swaps(lessons::read(job.annotations()));
            }
        }
        let coordinator = paceline_coordinator::Job::new(membership);
        let task =
            tokio::spawn(drive(coordinator.clone(), store, job.clone(), self.changes.clone()))
                .abort_handle();
        let run = Arc::new(Run {
            coordinator,
            published: Mutex::default(),
            id: (job.uid(), attempt.clone()),
            shape,
            decided_at: OnceLock::new(),
            task,
        });
        *run.published.lock().unwrap_or_else(PoisonError::into_inner) = run.summary();
        self.lock().insert(ObjectRef::from_obj(job), run.clone());
        Ok(Some(run))
    }
}

async fn drive(
    coordinator: Arc<paceline_coordinator::Job>,
    store: Store,
    job: Arc<Job>,
    changes: mpsc::UnboundedSender<Arc<Job>>,
) {
    let report_changes = async {
        let mut views = coordinator.watch();
        let mut last = None;
        while views.changed().await.is_ok() {
            let summary = views.borrow_and_update().as_ref().map(|view| view.summary.clone());
            if summary != last {
                last = summary;
                let _ = changes.send(job.clone());
            }
        }
    };
    tokio::select! {
        error = coordinator.drive(|roster| store.write(roster)) => {
            tracing::warn!(namespace = job.namespace(), job = job.name_any(), "cannot store a roster: {error:#}");
        }
        () = report_changes => {}
    }
}
