//! Each running Job's last roster, as an object that the Job owns.
//!
//! A write succeeds only if nobody else has written since, so two operators that both believe that
//! they lead cannot announce two rosters for one epoch.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::ensure;
use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use paceline_protocol::roster::Roster;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveRoster",
    namespaced,
    doc = "The operator's record of a job's members. It is named by the UID of the Indexed Job.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct Stored {
    /// The version of the roster's format.
    format: u32,
    /// The start time of the run that the roster belongs to.
    attempt: Time,
    /// JSON.
    roster: String,
}

impl Stored {
    fn read(&self) -> anyhow::Result<Roster> {
        ensure!(
            self.format == FORMAT,
            "the stored roster has format {}, from a newer operator",
            self.format
        );
        let roster: Roster = serde_json::from_str(&self.roster)?;
        roster.check()?;
        Ok(roster)
    }
}

pub struct Store {
    api: Api<CollectiveRoster>,
    attempt: Time,
    /// Its resource version is that of the last read or write.
    metadata: Mutex<ObjectMeta>,
}

impl Store {
    /// Also returns the stored roster, and whether it belongs to this attempt.
    pub async fn open(
        client: &Client,
        job: &Job,
        attempt: Time,
    ) -> anyhow::Result<(Self, Option<(Roster, bool)>)> {
        let api = Api::<CollectiveRoster>::namespaced(
            client.clone(),
            &job.namespace().unwrap_or_default(),
        );
        let found = api.get_opt(&job.uid().unwrap_or_default()).await?;
        let metadata = ObjectMeta {
            name: job.uid(),
            owner_references: Some(job.owner_ref(&()).into_iter().collect()),
            resource_version: found.as_ref().and_then(ResourceExt::resource_version),
            ..ObjectMeta::default()
        };
        let last = found
            .map(|found| anyhow::Ok((found.spec.read()?, found.spec.attempt == attempt)))
            .transpose()?;
        Ok((Self { api, attempt, metadata: metadata.into() }, last))
    }

    pub async fn write(&self, roster: Arc<Roster>) -> anyhow::Result<()> {
        let metadata = || self.metadata.lock().unwrap_or_else(PoisonError::into_inner);
        let spec = Stored {
            format: FORMAT,
            attempt: self.attempt.clone(),
            roster: serde_json::to_string(&roster)?,
        };
        let (object, options) =
            (CollectiveRoster { metadata: metadata().clone(), spec }, PostParams::default());
        let written = match object.metadata.resource_version {
            Some(_) => self.api.replace(&object.name_any(), &options, &object).await?,
            None => self.api.create(&options, &object).await?,
        };
        metadata().resource_version = written.resource_version();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roster_of_format_1_opens() {
        let stored: Stored =
            serde_json::from_str(include_str!("../fixtures/roster-1.json")).unwrap();
        let roster = stored.read().unwrap();
        assert_eq!((roster.epoch.0, roster.size(), roster.restarts), (3, 2, 1));
        assert_eq!((roster.members[0].index.0, &roster.members[0].ports[..]), (2, &[40123][..]));
        assert!(Stored { format: 2, ..stored }.read().is_err());
    }
}
