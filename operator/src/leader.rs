//! What the elected operator does: it watches, reconciles and coordinates.
//!
//! ```text
//! pods, Jobs ──▶ supervise ──▶ runs ◀── sidecars (authenticate)
//!      └───────▶ upkeep ◀───────┤ changes
//! CollectiveJobs ──▶ reconcile ◀┘ ──▶ the Indexed Job, and the status
//! ```

use std::{
    fmt::Debug,
    future::poll_fn,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use futures_util::{StreamExt, stream};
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
use tokio::{
    net::TcpListener,
    runtime,
    sync::{mpsc, oneshot},
    time::sleep,
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    admission::template::Sidecar,
    cluster::{Cluster, cache, owner},
    coordination::{authenticate::PodAuthenticator, runs::Runs, supervise, upkeep},
    metrics::Metrics,
    reconciling::reconcile,
    resources::{
        job::{CollectiveJob, MAX_PODS},
        lenient::Lenient,
        names::SIDECAR_LABEL,
        observe,
    },
};

/// Changes that come together are handled together.
const DEBOUNCE: Duration = Duration::from_millis(50);
const CONCURRENCY: u16 = 16;
const RETRY: Duration = Duration::from_secs(5);
/// After a write that was based on a stale cache.
const RETRY_CONFLICT: Duration = Duration::from_millis(500);
/// Each pass over a job looks at all its pods, and a reconcile may write a list of them. So the
/// next pass over the same job waits at least this long for each pod.
const SUPERVISE_PAUSE: Duration = Duration::from_micros(100);
const RECONCILE_PAUSE: Duration = Duration::from_micros(500);

/// Leads until it fails or the future is dropped. The work has a thread of its own, so that a large
/// job cannot delay the renewal of the Lease, the webhook or the health check.
pub async fn lead(
    sidecar: Sidecar,
    metrics: Arc<Metrics>,
    address: SocketAddr,
    identity: Identity,
) -> anyhow::Result<()> {
    let start = async move || {
        // A client's connections are driven by the thread that made them.
        let client = Client::try_default().await?;
        let listener = paceline_coordinator::listen(address)
            .with_context(|| format!("cannot listen on port {}", address.port()))?;
        work(client, sidecar, metrics, listener, identity).await;
        bail!("a watch of the Kubernetes API has ended unexpectedly")
    };
    let (mut sender, ended) = oneshot::channel();
    let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime.block_on(async {
            tokio::select! {
                result = start() => drop(sender.send(result)),
                () = sender.closed() => {}
            }
        }),
        Err(error) => _ = sender.send(Err(error.into())),
    };
    thread::Builder::new().name("leader".into()).spawn(run)?;
    ended.await.unwrap_or_else(|_| Err(anyhow!("the leader's thread has panicked")))
}

async fn work(
    client: Client,
    sidecar: Sidecar,
    metrics: Arc<Metrics>,
    listener: TcpListener,
    identity: Identity,
) {
    let (collectives, touched_collectives) = cache(&client, "", |mut job: Lenient| {
        job.annotations_mut().retain(|key, _| reconcile::is_passed_on(key));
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
    let (to_keep_up, kept_up) = mpsc::unbounded_channel();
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
        if let Some(world) = cluster.world_of(job.clone()) {
            let _ = to_supervise.send(ObjectRef::from_obj(&*world));
            let _ = to_keep_up.send(ObjectRef::from_obj(&*world));
        }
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
    let keeper =
        upkeep::Context { cluster: cluster.clone(), runs: runs.clone(), contact: sidecar.contact };
    let reconciler = reconcile::Context { cluster: cluster.clone(), runs: runs.clone(), sidecar };
    let authenticator = PodAuthenticator::new(cluster.clone(), runs.clone(), metrics.clone());
    let supervise_pause = |job: &Job| SUPERVISE_PAUSE * observe::size(job).min(MAX_PODS);
    let upkeep_pause = |job: &Job| RECONCILE_PAUSE * observe::size(job).min(MAX_PODS);
    let reconcile_pause = |job: &CollectiveJob| RECONCILE_PAUSE * job.spec.pods.min(MAX_PODS);
    let work = async {
        // A pod that is missing from the cache counts as deleted, so nothing starts before it is full.
        let _ = tokio::join!(
            cluster.collectives.wait_until_ready(),
            cluster.jobs.wait_until_ready(),
            cluster.pods.wait_until_ready()
        );
        tokio::select! {
            () = control(supervisor, &metrics, &cluster.jobs, supervised, supervise::supervise, supervise_pause) => {}
            () = control(keeper, &metrics, &cluster.jobs, kept_up, upkeep::keep_up, upkeep_pause) => {}
            () = control(reconciler, &metrics, &cluster.collectives, reconciled, reconcile::reconcile, reconcile_pause) => {}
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
/// After each call, the object rests for at least its `pause`.
async fn control<C, K, F>(
    context: C,
    metrics: &Arc<Metrics>,
    store: &Store<K>,
    due: mpsc::UnboundedReceiver<ObjectRef<K>>,
    act: fn(Arc<K>, Arc<C>) -> F,
    pause: fn(&K) -> Duration,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<Action>> + Send + 'static,
{
    let measured = |object: Arc<K>, context: Arc<C>| {
        let pause = pause(&object);
        let acted = metrics.clone().measure(K::kind(&()), act(object, context));
        async move {
            // Waiting for the API server takes no time from the sidecars' streams.
            let (mut acted, mut busy) = (pin!(acted), Duration::ZERO);
            let timed = poll_fn(|task| {
                let start = Instant::now();
                let poll = acted.as_mut().poll(task);
                busy += start.elapsed();
                poll
            });
            let result = timed.await;
            sleep(paceline_coordinator::pause_after(busy, pause)).await;
            result.map_err(Error)
        }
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
