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
use paceline_protocol::{Epoch, roster::Roster};
use tokio::{sync::mpsc, task::AbortHandle};

use super::store::Store;
use crate::resources::{
    job::CollectiveJob,
    observe::{self, End},
    settings::Settings,
};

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
        });
    }
}

fn shape(job: &Job) -> anyhow::Result<Shape> {
    let settings = Settings::read(job.annotations())?;
    let pods = observe::size(job);
    settings.check(pods)?;
    Ok(settings.shape(pods, observe::controller::<CollectiveJob>(job).is_some()))
}

fn inform(membership: &mut Membership, roster: Option<&Roster>, job: &Job, pods: &[Arc<Pod>]) {
    let status = job.status.as_ref();
    // A pod can finish and be deleted while the operator is down.
    for index in observe::indexes(status.and_then(|status| status.completed_indexes.as_deref())) {
        let member = roster.and_then(|roster| roster.member(index));
        membership.finish(member.map_or("", |member| &member.name), index);
    }
    let mut live = BTreeSet::new();
    for (pod, index) in pods.iter().filter_map(|pod| Some((pod, observe::index(pod)?))) {
        match observe::end(pod) {
            Some(End::Finished) => membership.finish(&pod.name_any(), index),
            Some(End::Failed { .. }) => {}
            None => live.extend([index]),
        }
    }
    let failures = observe::failures(pods);
    for failure in &failures {
        membership.lose(&failure.pod.name_any(), &failure.reason);
    }
    let names: BTreeSet<_> = pods.iter().map(|pod| pod.name_any()).collect();
    let gone: Vec<_> =
        membership.names().filter(|name| !names.contains(*name)).map(str::to_owned).collect();
    for name in &gone {
        membership.lose(name, "it was deleted");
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
        let coordinator = paceline_coordinator::Job::new(match last {
            Some((roster, true)) => Membership::restore(shape, roster.into(), Instant::now()),
            Some((roster, false)) => {
                Membership::new(shape, roster.epoch).with_milestone(roster.milestone)
            }
            None => Membership::new(shape, Epoch(0)),
        });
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
