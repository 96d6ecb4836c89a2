//! The `CollectiveRoster` resource, which stores a job's latest roster for the next leader.

use anyhow::ensure;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use paceline_protocol::roster::Roster;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveRoster",
    namespaced,
    doc = "The operator's record of which pods are members of a job. Its name is the UID of the job's Indexed Job. Only the operator should change it.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct StoredRoster {
    /// The version of the format that the roster field is written in.
    pub format: u32,
    /// The start time of the run that the roster belongs to. A job that is suspended and resumed begins a new run.
    pub attempt: Time,
    /// The membership epoch and its member pods, as JSON.
    roster: String,
}

impl StoredRoster {
    pub fn new(attempt: Time, roster: &Roster) -> serde_json::Result<Self> {
        Ok(Self { format: FORMAT, attempt, roster: serde_json::to_string(roster)? })
    }

    pub fn read(&self) -> anyhow::Result<Roster> {
        ensure!(
            self.format == FORMAT,
            "the stored roster has format {}, which only a newer operator can read",
            self.format
        );
        let roster: Roster = serde_json::from_str(&self.roster)?;
        roster.check()?;
        Ok(roster)
    }
}
