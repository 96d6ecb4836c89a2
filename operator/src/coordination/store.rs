//! Each running Job's last roster, as an object that the Job owns.
//!
//! A write succeeds only if nobody else has written since, so two operators that both believe that
//! they lead cannot announce two rosters for one epoch.

use std::sync::{Arc, Mutex, PoisonError};

use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use paceline_coordinator::StoreError;
use paceline_protocol::roster::Roster;

use crate::resources::roster::{CollectiveRoster, StoredRoster};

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

    pub async fn write(&self, roster: Arc<Roster>) -> Result<(), StoreError<kube::Error>> {
        let metadata = || self.metadata.lock().unwrap_or_else(PoisonError::into_inner);
        let spec = StoredRoster::new(self.attempt.clone(), &roster)
            .map_err(|error| StoreError::Unfit(error.to_string()))?;
        let object = CollectiveRoster { metadata: metadata().clone(), spec };
        let options = PostParams::default();
        let written = match object.metadata.resource_version {
            Some(_) => self.api.replace(&object.name_any(), &options, &object).await,
            None => self.api.create(&options, &object).await,
        };
        metadata().resource_version = written.map_err(StoreError::Failed)?.resource_version();
        Ok(())
    }
}
