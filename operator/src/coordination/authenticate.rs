//! Authenticates a sidecar. Its service account token names a pod, and its job, index and address
//! are then read from that pod's object.

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::{Api, ResourceExt, api::PostParams, runtime::reflector::ObjectRef};
use paceline_coordinator::{Admission, Authenticator, Denial, Outcome};
use paceline_protocol::{
    launch::JOB_HAS_FAILED,
    roster::{Closing, PublicKey},
};
use tokio::sync::Semaphore;

use super::runs::Runs;
use crate::{
    cluster::{Cluster, owner},
    metrics::Metrics,
    resources::{
        names::{SIDECAR_LABEL, TOKEN_AUDIENCE},
        observe,
        settings::Settings,
    },
};

/// A sidecar can connect before its pod's address has reached our cache. It is kept waiting for a
/// few seconds, which costs the API server less than a second registration would.
const CACHE_POLL: Duration = Duration::from_millis(25);
const CACHE_POLLS: u32 = 200;
/// How many sidecars are identified at a time. Each needs a connection to the API server.
const REVIEWS: usize = 64;
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub struct PodAuthenticator {
    cluster: Arc<Cluster>,
    runs: Arc<Runs>,
    metrics: Arc<Metrics>,
    reviews: Semaphore,
}

impl Authenticator for PodAuthenticator {
    async fn admit(&self, token: &str, key: PublicKey, _: IpAddr) -> Result<Admission, Denial> {
        let result = async { self.place(&self.identify(token).await?, key).await }.await;
        let label = match &result {
            Ok(_) => "admitted",
            Err(Denial::Refused(_)) => "refused",
            Err(Denial::Over(_)) => "over",
            Err(Denial::Later(_)) => "deferred",
        };
        self.metrics.registrations.with_label_values(&[label]).inc();
        result
    }
}

fn later(cause: impl ToString) -> Denial {
    Denial::Later(cause.to_string())
}

impl PodAuthenticator {
    pub fn new(cluster: Arc<Cluster>, runs: Arc<Runs>, metrics: Arc<Metrics>) -> Self {
        Self { cluster, runs, metrics, reviews: Semaphore::new(REVIEWS) }
    }

    async fn identify(&self, token: &str) -> Result<Pod, Denial> {
        let _turn = self.reviews.acquire().await;
        let client = &self.cluster.client;
        let spec = TokenReviewSpec {
            audiences: Some(vec![TOKEN_AUDIENCE.into()]),
            token: Some(token.into()),
        };
        let review = TokenReview { spec, ..TokenReview::default() };
        let status = Api::all(client.clone())
            .create(&PostParams::default(), &review)
            .await
            .map_err(later)?
            .status;
        let is_ours =
            |audiences: &Vec<String>| audiences.iter().any(|audience| audience == TOKEN_AUDIENCE);
        let user = status
            .filter(|status| {
                status.authenticated == Some(true) && status.audiences.as_ref().is_some_and(is_ours)
            })
            .and_then(|status| status.user)
            .ok_or_else(|| {
                Denial::Refused(format!(
                    "its service account token is not valid for the audience {TOKEN_AUDIENCE}"
                ))
            })?;
        let extra = |key: &str| {
            user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first()
        };
        let account = user
            .username
            .as_deref()
            .and_then(|name| name.strip_prefix("system:serviceaccount:")?.split_once(':'));
        let (Some((namespace, _)), Some(name), Some(uid)) =
            (account, extra("pod-name"), extra("pod-uid"))
        else {
            return Err(Denial::Refused("its token is not bound to a pod".into()));
        };
        let pod =
            Api::<Pod>::namespaced(client.clone(), namespace).get_opt(name).await.map_err(later)?;
        pod.filter(|pod| pod.metadata.uid.as_ref() == Some(uid))
            .ok_or_else(|| Denial::Refused(format!("pod {name} no longer exists")))
    }

    async fn zone_of(&self, pod: &Pod) -> Result<Option<String>, Denial> {
        let _turn = self.reviews.acquire().await;
        let nodes = Api::<Node>::all(self.cluster.client.clone());
        let node = nodes.get_metadata_opt(observe::node(pod)).await.map_err(later)?;
        Ok(node.and_then(|node| node.labels().get(ZONE_LABEL).cloned()))
    }

    async fn place(&self, pod: &Pod, key: PublicKey) -> Result<Admission, Denial> {
        let name = pod.name_any();
        let not_in_a_job = || {
            Denial::Refused(format!(
                "pod {name} does not belong to an Indexed Job that uses Paceline"
            ))
        };
        let (job, index) = owner::<Job>(pod)
            .zip(observe::index(pod))
            .filter(|_| pod.labels().contains_key(SIDECAR_LABEL))
            .ok_or_else(not_in_a_job)?;
        let cached = || {
            let job =
                self.cluster.jobs.get(&job).filter(|job| observe::is_owned_by(pod, &**job))?;
            let job = self.cluster.world_of(job).filter(|job| observe::attempt(job).is_some())?;
            let cached_pod = self.cluster.pods.get(&ObjectRef::from_obj(pod))?;
            let address = cached_pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
            Some((job, address))
        };
        for _ in (0..CACHE_POLLS).take_while(|_| cached().is_none()) {
            tokio::time::sleep(CACHE_POLL).await;
        }
        let (job, address) = cached().ok_or_else(|| later("its Job is not running"))?;

        let over = |succeeded| {
            Denial::Over(if succeeded {
                Closing::Finished
            } else {
                Closing::Failed(JOB_HAS_FAILED.into())
            })
        };
        if let Some(status) = self
            .cluster
            .owner_of(&job)
            .filter(|owner| owner.is_finished())
            .and_then(|owner| owner.status.clone())
        {
            return Err(over(status.state == "Complete"));
        }
        let run = self
            .runs
            .of(&job)
            .await
            .map_err(later)?
            .ok_or_else(|| over(observe::condition(&job, "Complete").is_some()))?;
        let view = run.view();
        let mut members = view.summary.roster.iter().flat_map(|roster| &roster.members);
        let is_member = members.any(|member| member.key == key);
        match &view.summary.outcome {
            _ if is_member => {}
            Some(outcome) => return Err(over(*outcome == Outcome::Complete)),
            None if observe::is_deleted(pod) => {
                return Err(Denial::Refused(format!("pod {name} is being deleted")));
            }
            None => {}
        }
        Ok(Admission {
            job: run.coordinator.clone(),
            index,
            name,
            node: observe::node(pod).into(),
            zone: self.zone_of(pod).await?,
            address,
            may_choose_address: Settings::read(job.annotations())
                .is_ok_and(|settings| settings.interface.is_some()),
        })
    }
}
