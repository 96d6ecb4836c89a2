//! What the elected operator does: it watches, reconciles and coordinates.
//!
//! ```text
//! pods, Jobs ──▶ supervise ──▶ worlds ◀── sidecars (authenticate)
//!                                │ news
//! CollectiveJobs ──▶ reconcile ◀─┘ ──▶ the Indexed Job, and the status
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
    authenticate::Pods,
    context::{Context, cache, owner},
    crd::CollectiveJob,
    lenient::Lenient,
    metrics::Metrics,
    reconcile, supervise,
    template::{LABEL, Sidecar},
    worlds::Worlds,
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
    let (jobs, touched_jobs) = cache(&client, LABEL, |job: Job| Job {
        spec: job.spec.map(|spec| JobSpec { template: Default::default(), ..spec }),
        ..job
    });
    let (pods, touched_pods) = cache(&client, LABEL, |pod: Pod| {
        let spec = pod.spec.map(|spec| PodSpec { node_name: spec.node_name, ..PodSpec::default() });
        Pod { spec, ..pod }
    });
    let (news_sender, news) = mpsc::unbounded_channel();
    let (recorder, worlds) = (
        Recorder::new(client.clone(), "paceline".into()),
        Worlds::new(client.clone(), news_sender),
    );
    metrics.count_jobs_in(collectives.clone());
    let cx =
        Arc::new(Context { client, sidecar, metrics, recorder, collectives, jobs, pods, worlds });

    let ((to_supervise, supervised), (to_reconcile, reconciled)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let jobs_of_pods = touched_pods.filter_map(|pod| {
        std::future::ready(owner::<Job>(&*pod).and_then(|job| cx.jobs.get(&job)))
    });
    let touched_jobs = touched_jobs.inspect(|_| cx.worlds.retain(|job| cx.jobs.get(job).is_some()));
    let jobs = stream::select(
        stream::select(touched_jobs, jobs_of_pods),
        UnboundedReceiverStream::new(news),
    );
    let route_jobs = jobs.for_each(async |job| {
        let _ = to_supervise.send(ObjectRef::from_obj(&*job));
        owner(&*job).into_iter().for_each(|owner| _ = to_reconcile.send(owner));
    });
    let route_collectives =
        touched_collectives.for_each(async |job| _ = to_reconcile.send(ObjectRef::from_obj(&*job)));

    let work = async {
        // A pod that is missing from the cache counts as deleted, so nothing starts before it is full.
        let _ = tokio::join!(
            cx.collectives.wait_until_ready(),
            cx.jobs.wait_until_ready(),
            cx.pods.wait_until_ready()
        );
        tokio::select! {
            () = control(&cx, cx.jobs.clone(), supervised, supervise::supervise) => {}
            () = control(&cx, cx.collectives.clone(), reconciled, reconcile::reconcile) => {}
            () = paceline_coordinator::serve(listener, identity, Pods(cx.clone())) => {}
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

async fn control<K, F>(
    cx: &Arc<Context>,
    store: Store<K>,
    due: mpsc::UnboundedReceiver<ObjectRef<K>>,
    act: fn(Arc<K>, Arc<Context>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<Action>> + Send + 'static,
{
    let measured = |object, cx: Arc<Context>| {
        cx.metrics.clone().measure(K::kind(&()), act(object, cx)).map_err(Error)
    };
    let retry = |object: Arc<K>, Error(error): &Error, _| {
        if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found())
        {
            return Action::requeue(RETRY_CONFLICT);
        }
        tracing::warn!(kind = %K::kind(&()), namespace = object.namespace(), name = object.name_any(), "{error:#}");
        Action::requeue(RETRY)
    };
    Controller::for_stream(stream::pending(), store)
        .reconcile_on(UnboundedReceiverStream::new(due))
        .with_config(Config::default().debounce(DEBOUNCE).concurrency(CONCURRENCY))
        .run(measured, retry, cx.clone())
        .for_each(async |_| ())
        .await;
}
