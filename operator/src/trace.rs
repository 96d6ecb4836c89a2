//! The ranks' last calls before a failure, as an object that outlives the pods.

use k8s_openapi::api::batch::v1::Job;
use kube::{
    Api, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveTrace",
    namespaced,
    doc = "The last calls before a job's latest failure, for `paceline trace`. It is named as the Indexed Job, and goes with it.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct Kept {
    /// JSON, which holds the version of its format.
    trace: String,
}

pub async fn keep(api: Api<CollectiveTrace>, job: &Job, trace: String) -> kube::Result<()> {
    let mut object = CollectiveTrace::new(&job.name_any(), Kept { trace });
    object.metadata.owner_references = Some(job.owner_ref(&()).into_iter().collect());
    let options = PatchParams::apply("paceline").force();
    api.patch(&job.name_any(), &options, &Patch::Apply(object)).await.map(drop)
}
