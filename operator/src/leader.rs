//! What the elected operator does: it watches, reconciles and coordinates.
//!
//! ```text
//! pods, Jobs ──▶ supervise ──▶ runs ◀── sidecars (authenticate)
//!                               │ changes
//! CollectiveJobs ──▶ reconcile ◀┘ ──▶ the Indexed Job, and the status
//! ```

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryFutureExt, stream};
use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::{Pod, PodSpec},
};
use kube::{
    Client, Resource, ResourceExt,
    runtime::{
        Controller,
        controller::{Action, Config},
        events::Recorder,
        reflector::{ObjectRef, Store},
    },
};
use paceline_identity::Identity;
use serde::de::DeserializeOwned;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    admission::template::Sidecar,
    cluster::{Cluster, cache, owner},
    coordination::{authenticate::PodAuthenticator, runs::Runs, supervise},
    metrics::Metrics,
    reconciling::reconcile,
    resources::{job::CollectiveJob, lenient::Lenient, names::SIDECAR_LABEL},
};

/// Changes that come together are handled together.
const DEBOUNCE: Duration = Duration::from_millis(50);
const CONCURRENCY: u16 = 16;
const RETRY: Duration = Duration::from_secs(5);
/// After a write that was based on a stale cache.
const RETRY_CONFLICT: Duration = Duration::from_millis(500);

pub async fn lead(
    client: Client,
    sidecar: Sidecar,
    metrics: Arc<Metrics>,
    listener: TcpListener,
    identity: Identity,
) {
    let (collectives, touched_collectives) = cache(&client, "", |mut job: Lenient| {
        job.meta_mut().annotations = None;
        CollectiveJob::from(job)
    });
    let (jobs, touched_jobs) = cache(&client, SIDECAR_LABEL, |job: Job| Job {
        spec: job.spec.map(|spec| JobSpec { template: Default::default(), ..spec }),
        ..job
    });
    let (pods, touched_pods) = cache(&client, SIDECAR_LABEL, |pod: Pod| {
        let spec = pod.spec.map(|spec| PodSpec { node_name: spec.node_name, ..PodSpec::default() });
        Pod { spec, ..pod }
    });
    metrics.count_jobs_in(collectives.clone());
    let (changed_runs_sender, changed_runs) = mpsc::unbounded_channel();
    let runs = Arc::new(Runs::new(client.clone(), changed_runs_sender));
    let recorder = Recorder::new(client.clone(), "paceline".into());
    let cluster = Arc::new(Cluster { client, recorder, collectives, jobs, pods });

    let (to_supervise, supervised) = mpsc::unbounded_channel();
    let (to_reconcile, reconciled) = mpsc::unbounded_channel();
    let jobs_of_pods = touched_pods.filter_map(|pod| {
        std::future::ready(owner::<Job>(&*pod).and_then(|job| cluster.jobs.get(&job)))
    });
    let touched_jobs = touched_jobs.inspect(|_| runs.retain(|job| cluster.jobs.get(job).is_some()));
    let jobs = stream::select(
        stream::select(touched_jobs, jobs_of_pods),
        UnboundedReceiverStream::new(changed_runs),
    );
    let route_jobs = jobs.for_each(async |job| {
        let _ = to_supervise.send(ObjectRef::from_obj(&*job));
        if let Some(owner) = owner(&*job) {
            let _ = to_reconcile.send(owner);
        }
    });
    let route_collectives =
        touched_collectives.for_each(async |job| _ = to_reconcile.send(ObjectRef::from_obj(&*job)));

    let supervisor = supervise::Context {
        cluster: cluster.clone(),
        runs: runs.clone(),
        metrics: metrics.clone(),
    };
    let reconciler = reconcile::Context { cluster: cluster.clone(), runs: runs.clone(), sidecar };
    let authenticator =
        PodAuthenticator { cluster: cluster.clone(), runs: runs.clone(), metrics: metrics.clone() };
    let work = async {
        // A pod that is missing from the cache counts as deleted, so nothing starts before it is full.
        let _ = tokio::join!(
            cluster.collectives.wait_until_ready(),
            cluster.jobs.wait_until_ready(),
            cluster.pods.wait_until_ready()
        );
        tokio::select! {
            () = control(supervisor, &metrics, &cluster.jobs, supervised, supervise::supervise) => {}
            () = control(reconciler, &metrics, &cluster.collectives, reconciled, reconcile::reconcile) => {}
            () = paceline_coordinator::serve(listener, identity, authenticator) => {}
        }
    };
    tokio::select! {
        () = route_jobs => {}
        () = route_collectives => {}
        () = work => {}
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Error(anyhow::Error);

/// Runs a controller that calls `act` on each object that is `due`, and again if that fails.
async fn control<C, K, F>(
    context: C,
    metrics: &Arc<Metrics>,
    store: &Store<K>,
    due: mpsc::UnboundedReceiver<ObjectRef<K>>,
    act: fn(Arc<K>, Arc<C>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<Action>> + Send + 'static,
{
    let measured = |object, context: Arc<C>| {
        metrics.clone().measure(K::kind(&()), act(object, context)).map_err(Error)
    };
    let retry = |object: Arc<K>, Error(error): &Error, _| {
        if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found())
        {
            return Action::requeue(RETRY_CONFLICT);
        }
        tracing::warn!(kind = %K::kind(&()), namespace = object.namespace(), name = object.name_any(), "{error:#}");
        Action::requeue(RETRY)
    };
    Controller::for_stream(stream::pending(), store.clone())
        .reconcile_on(UnboundedReceiverStream::new(due))
        .with_config(Config::default().debounce(DEBOUNCE).concurrency(CONCURRENCY))
        .run(measured, retry, Arc::new(context))
        .for_each(async |_| ())
        .await;
}
