//! The `CollectiveTrace` resource, which keeps the calls before a failure after the pods are gone.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveTrace",
    namespaced,
    doc = "The last calls that each rank made before a job's latest failure, which `paceline trace` reads. It has the name of the job's Indexed Job, and is deleted with it.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct StoredTrace {
    /// The calls, as JSON that includes the version of its format.
    pub trace: String,
}
