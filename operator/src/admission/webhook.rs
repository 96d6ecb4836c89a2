//! Adds the sidecar to Indexed Jobs that have the label `paceline.dev/inject`. Every replica serves
//! the webhook, whether it leads or not.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use k8s_openapi::ByteString;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{
    jobset,
    template::{self, Sidecar, entry},
};
use crate::{
    metrics::Metrics,
    resources::{
        names::{INJECT_LABEL, SIDECAR_LABEL},
        settings::Settings,
        world::{FIRST_INDEX, Part},
    },
};

/// A review holds two objects, of at most 3 MiB each.
const BODY_BYTES: usize = 7 << 20;
const CONNECTIONS: usize = 256;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

struct Webhook {
    client: Client,
    sidecar: Sidecar,
    metrics: Arc<Metrics>,
}

pub fn routes(client: Client, sidecar: Sidecar, metrics: Arc<Metrics>) -> Router {
    let webhook = Arc::new(Webhook { client, sidecar, metrics });
    Router::new().route("/inject", post(review)).with_state(webhook)
}

pub async fn serve(listener: TcpListener, tls: Arc<rustls::ServerConfig>, router: Router) {
    let router = router.layer(DefaultBodyLimit::max(BODY_BYTES));
    let acceptor = TlsAcceptor::from(tls);
    let mut tasks = JoinSet::new();
    loop {
        while tasks.try_join_next().is_some() {}
        if tasks.len() >= CONNECTIONS {
            tasks.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let handshake = acceptor.accept(stream);
        let service = TowerToHyperService::new(router.clone());
        tasks.spawn(async move {
            let stream = TokioIo::new(timeout(HANDSHAKE_TIME, handshake).await??);
            anyhow::Ok(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(stream, service)
                    .await?,
            )
        });
    }
}

async fn review(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let Ok::<AdmissionRequest<_>, _>(request) = review.try_into() else {
        return Json(AdmissionResponse::invalid("the review holds no request").into_review());
    };
    let response = answer(&request, &webhook)
        .await
        .unwrap_or_else(|error| AdmissionResponse::from(&request).deny(format!("{error:#}")));
    let result = if response.allowed { "allowed" } else { "denied" };
    webhook.metrics.injections.with_label_values(&[result]).inc();
    Json(response.into_review())
}

async fn answer(
    request: &AdmissionRequest<DynamicObject>,
    Webhook { client, sidecar, .. }: &Webhook,
) -> anyhow::Result<AdmissionResponse> {
    let job = request.object.as_ref().context("the request holds no Job")?;
    let mut response = AdmissionResponse::from(request);
    let before = serde_json::to_value(job)?;
    let mut after = before.clone();
    match &request.old_object {
        None => {
            Settings::check_names(job.annotations())?;
            let of_pods = &before["spec"]["template"]["metadata"]["annotations"];
            let is_misplaced =
                |key: &String| of_pods.get(key).is_some() && !job.annotations().contains_key(key);
            if let Some(key) = Settings::keys().find(is_misplaced) {
                bail!("the annotation {key} belongs on the Job, and not on its pod template");
            }
            let namespace = request.namespace.as_deref().unwrap_or_default();
            let part = jobset::part(client, namespace, job).await?;
            inject(&mut after, &Settings::read(job.annotations())?, part, sidecar)?;
            // The tools find pods by this label, which Kubernetes sets only with its own selector.
            if before["spec"]["manualSelector"] == true {
                let label =
                    entry(&mut after, &["spec", "template", "metadata", "labels", "job-name"])?;
                if label.is_null() {
                    *label = job.name_any().trim_end_matches('-').into();
                }
            }
            if before["spec"]["template"]["spec"]["restartPolicy"] == "OnFailure" {
                response.warnings = Some(vec![
                    "Paceline has set restartPolicy to Never: the Job replaces failed pods instead"
                        .into(),
                ]);
            }
        }
        Some(old) if old.labels().contains_key(SIDECAR_LABEL) => {
            // An invalid annotation that was set while the webhook was down must stay correctable.
            if let Ok(was) = Settings::read(old.annotations()) {
                let mut is = Settings::read(job.annotations())?;
                is.min_pods = is.min_pods.map(|pods| was.min_pods.unwrap_or(pods));
                is.disruption_budget = was.disruption_budget;
                ensure!(
                    is == was,
                    "Paceline's annotations cannot be changed on an existing Job, except for disruption-budget and the value of min-pods"
                );
                // Applying the same file again would remove the launcher from the command, and the API
                // server would refuse that because a Job's template is immutable.
                let old = old.data["spec"]["template"].clone();
                template::wrap_like(entry(&mut after, &["spec", "template"])?, old, &was)?;
            }
        }
        Some(_) => {}
    }
    Ok(response.with_patch(json_patch::diff(&before, &after))?)
}

fn inject(
    job: &mut Value,
    settings: &Settings,
    part: Option<Part>,
    sidecar: &Sidecar,
) -> anyhow::Result<()> {
    let spec = &job["spec"];
    ensure!(
        spec["completionMode"] == "Indexed",
        "{INJECT_LABEL} needs a Job with completionMode: Indexed"
    );
    ensure!(
        spec["parallelism"] == spec["completions"],
        "all pods must run at once, so parallelism must equal completions"
    );
    ensure!(settings.spares == 0, "only a CollectiveJob can have spares");
    let pods = spec["completions"].as_u64().and_then(|pods| pods.try_into().ok()).unwrap_or(0);
    settings.check(part.as_ref().map_or(pods, |part| part.world_pods))?;
    for (key, value) in part.iter().flat_map(Part::annotations) {
        if key == FIRST_INDEX {
            *entry(job, &["spec", "template", "metadata", "annotations", key])? =
                value.clone().into();
        }
        *entry(job, &["metadata", "annotations", key])? = value.into();
    }
    *entry(job, &["metadata", "labels", SIDECAR_LABEL])? = "true".into();
    sidecar.inject(entry(job, &["spec", "template"])?, settings)
}

/// Makes the API server trust our certificate, unless it already does.
pub async fn register(client: &Client, name: &str, certificate: &[u8]) -> anyhow::Result<()> {
    let bundle = json!(ByteString(certificate.into()));
    for kind in ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"] {
        let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
        let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
        let mut configuration = api.get(name).await?;
        let mut changed = false;
        for webhook in configuration.data["webhooks"].as_array_mut().into_iter().flatten() {
            let trusted = entry(webhook, &["clientConfig", "caBundle"])?;
            changed |= std::mem::replace(trusted, bundle.clone()) != bundle;
        }
        if changed {
            api.replace(name, &PostParams::default(), &configuration).await?;
        }
    }
    Ok(())
}
