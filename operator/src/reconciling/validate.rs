//! Refuses a `CollectiveJob` whose Indexed Job the API server would refuse.
//!
//! No schema can hold all the rules for a pod template. So the Job is created as a dry run.

use std::sync::Arc;

use axum::{Json, Router, extract::State, routing::post};
use kube::{
    Client,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};

use super::{indexed_job, reconcile, status::Absence};
use crate::{admission::template::Sidecar, resources::job::CollectiveJob};

pub fn routes(client: Client, sidecar: Sidecar) -> Router {
    Router::new().route("/validate", post(review)).with_state(Arc::new((client, sidecar)))
}

async fn review(
    State(state): State<Arc<(Client, Sidecar)>>,
    Json(review): Json<AdmissionReview<CollectiveJob>>,
) -> Json<AdmissionReview<kube::api::DynamicObject>> {
    let Ok::<AdmissionRequest<_>, _>(request) = review.try_into() else {
        return Json(AdmissionResponse::invalid("the review holds no request").into_review());
    };
    let mut response = AdmissionResponse::from(&request);
    if let Some(job) = &request.object
        && let Some(cause) = mistake(&state.0, &state.1, job).await
    {
        response = response.deny(cause);
    }
    Json(response.into_review())
}

/// A refusal that may pass, such as a quota's, is no mistake.
async fn mistake(client: &Client, sidecar: &Sidecar, job: &CollectiveJob) -> Option<String> {
    let mut child = match indexed_job::build(job, sidecar) {
        Ok(child) => child,
        Err(error) => return Some(format!("{error:#}")),
    };
    // Its owner does not exist yet.
    child["metadata"]["ownerReferences"].take();
    match reconcile::create(client, job, &child, true).await {
        Ok(Err(Absence::Failed(_, cause))) => Some(cause),
        _ => None,
    }
}
