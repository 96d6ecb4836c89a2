//! The coordinator's state for each Indexed Job that runs.
//!
//! A world depends on its Job and that Job's pods alone, so a `CollectiveJob` and an injected Job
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
use paceline_coordinator::{Membership, Shape, Summary};
use paceline_protocol::{Epoch, roster::Roster};
use tokio::{sync::mpsc, task::AbortHandle};

use crate::{
    crd::CollectiveJob,
    observe::{self, End},
    settings::Settings,
    store::Store,
};

pub struct World {
    pub coordinator: Arc<paceline_coordinator::Job>,
    /// What Events have already told.
    pub told: Mutex<Summary>,
    run: (Option<String>, Time),
    shape: Shape,
    decided_at: OnceLock<Instant>,
    task: AbortHandle,
}

impl World {
    pub fn summary(&self) -> Summary {
        self.coordinator
            .watch()
            .borrow()
            .as_ref()
            .map(|view| view.summary.clone())
            .unwrap_or_default()
    }

    /// When this was first asked of a job that had ended.
    pub fn decided_at(&self) -> Instant {
        *self.decided_at.get_or_init(Instant::now)
    }

    /// Tells the coordinator what Kubernetes knows.
    pub fn update(&self, job: &Job, pods: &[Arc<Pod>]) {
        let roster = self.summary().roster;
        self.coordinator.change(|membership| {
            // What sidecars were started with cannot change.
            if let Ok(Shape { pods, min_pods, .. }) = shape(job) {
                membership.reshape(Shape { pods, min_pods, ..self.shape });
            }
            inform(membership, roster.as_deref(), job, pods);
        });
    }
}

fn shape(job: &Job) -> anyhow::Result<Shape> {
    let (settings, pods) = (Settings::read(job.annotations())?, observe::size(job));
    settings.check(pods)?;
    Ok(settings.shape(pods, observe::controller::<CollectiveJob>(job).is_some()))
}

fn inform(membership: &mut Membership, roster: Option<&Roster>, job: &Job, pods: &[Arc<Pod>]) {
    let status = job.status.as_ref();
    // A pod can finish and be deleted while the operator is down.
    for index in observe::indexes(status.and_then(|status| status.completed_indexes.as_deref())) {
        membership.finish(
            roster.and_then(|roster| roster.member(index)).map_or("", |member| &member.name),
            index,
        );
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
    failures
        .iter()
        .for_each(|failure| _ = membership.lose(&failure.pod.name_any(), &failure.reason));
    let names: BTreeSet<_> = pods.iter().map(|pod| pod.name_any()).collect();
    let gone: Vec<_> =
        membership.names().filter(|name| !names.contains(*name)).map(str::to_owned).collect();
    gone.iter().for_each(|name| _ = membership.lose(name, "it was deleted"));
    // An index counts as failed as soon as its pod is deleted, but that pod still has its grace period.
    for index in observe::indexes(status.and_then(|status| status.failed_indexes.as_deref()))
        .filter(|index| !live.contains(index))
    {
        let reason = match failures
            .iter()
            .find(|failure| observe::index(failure.pod) == Some(index))
        {
            Some(failure) => format!("pod {} failed: {}", failure.pod.name_any(), failure.reason),
            None => format!("the pod with index {index} was deleted"),
        };
        membership.vacate(index, &reason);
    }
}

pub struct Worlds {
    client: Client,
    worlds: Mutex<HashMap<ObjectRef<Job>, Arc<World>>>,
    /// Told of each Job whose world has news.
    news: mpsc::UnboundedSender<Arc<Job>>,
}

impl Worlds {
    pub fn new(client: Client, news: mpsc::UnboundedSender<Arc<Job>>) -> Self {
        Self { client, worlds: Mutex::default(), news }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<ObjectRef<Job>, Arc<World>>> {
        self.worlds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the worlds that `keep` refuses. Their sidecars' streams end, and their calls go on.
    pub fn retain(&self, keep: impl Fn(&ObjectRef<Job>) -> bool) {
        self.lock().extract_if(|job, _| !keep(job)).for_each(|(_, world)| world.task.abort());
    }

    fn find(&self, job: &Job) -> Option<Arc<World>> {
        let (key, run) = (
            ObjectRef::from_obj(job),
            observe::attempt(job).map(|attempt| (job.uid(), attempt.clone())),
        );
        let world = self.lock().get(&key).cloned()?;
        if Some(&world.run) == run.as_ref() && !world.task.is_finished() {
            return Some(world);
        }
        self.retain(|other| *other != key);
        None
    }

    /// A Job has no world while it is suspended, and gets none once it has finished.
    pub async fn of(&self, job: &Arc<Job>) -> anyhow::Result<Option<Arc<World>>> {
        let found = self.find(job);
        let Some(attempt) =
            observe::attempt(job).filter(|_| found.is_none() && !observe::is_finished(job))
        else {
            return Ok(found);
        };
        let (shape, (store, last)) =
            (shape(job)?, Store::open(&self.client, job, attempt.clone()).await?);
        // Somebody else may have made it meanwhile. From here on nothing waits.
        if let Some(world) = self.find(job) {
            return Ok(Some(world));
        }
        let coordinator = paceline_coordinator::Job::new(match last {
            Some((roster, true)) => Membership::restore(shape, roster.into(), Instant::now()),
            other => Membership::new(shape, other.map_or(Epoch(0), |(roster, _)| roster.epoch)),
        });
        let task = tokio::spawn(drive(coordinator.clone(), store, job.clone(), self.news.clone()))
            .abort_handle();
        let (told, decided_at) = Default::default();
        let world = Arc::new(World {
            coordinator,
            told,
            run: (job.uid(), attempt.clone()),
            shape,
            decided_at,
            task,
        });
        *world.told.lock().unwrap_or_else(PoisonError::into_inner) = world.summary();
        self.lock().insert(ObjectRef::from_obj(job), world.clone());
        Ok(Some(world))
    }
}

async fn drive(
    coordinator: Arc<paceline_coordinator::Job>,
    store: Store,
    job: Arc<Job>,
    news: mpsc::UnboundedSender<Arc<Job>>,
) {
    let tell = async {
        let (mut views, mut last) = (coordinator.watch(), None);
        while views.changed().await.is_ok() {
            let summary = views.borrow_and_update().as_ref().map(|view| view.summary.clone());
            if std::mem::replace(&mut last, summary) != last {
                let _ = news.send(job.clone());
            }
        }
    };
    tokio::select! {
        error = coordinator.drive(|roster| store.write(roster)) => {
            tracing::warn!(namespace = job.namespace(), job = job.name_any(), "cannot store a roster: {error:#}");
        }
        () = tell => {}
    }
}
