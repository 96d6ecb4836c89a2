//! Elects one replica through a Lease.
//!
//! Every write is a compare-and-swap, and every wait is by this replica's own clock. The crate
//! `kube-lease-manager` does neither: replicas that start together can both lead, and a leader that
//! cannot reach the API server never steps down.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, ResourceExt, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// A lease that has not changed for this long is taken over.
const EXPIRY: Duration = Duration::from_secs(15);
/// A leader that could not renew for this long steps down, well before another may take over.
const RENEWAL: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_secs(1);
const RENEWAL_PAUSE: Duration = Duration::from_secs(3);

pub struct Election<'a> {
    pub api: Api<Lease>,
    pub lease: &'a str,
    /// A container that restarts has the same name, and so need not wait for its own lease.
    pub replica: &'a str,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

impl Election<'_> {
    /// Returns once this replica leads, with the time at which its lease began.
    pub async fn win(&self) -> Instant {
        let mut seen_version = None;
        let mut seen_since = Instant::now();
        loop {
            let start = Instant::now();
            let is_free = |lease: &Lease| {
                if seen_version != lease.resource_version() {
                    seen_version = lease.resource_version();
                    seen_since = Instant::now();
                }
                holder(lease).is_none() || seen_since.elapsed() >= EXPIRY
            };
            if timeout(RENEWAL, self.claim(is_free)).await == Ok(true) {
                return start;
            }
            sleep(POLL).await;
        }
    }

    /// Returns once this replica must no longer lead.
    pub async fn hold(&self, mut renewed_at: Instant) {
        loop {
            sleep(RENEWAL_PAUSE).await;
            let start = Instant::now();
            match timeout_at(renewed_at + RENEWAL, self.claim(|_| false)).await {
                Ok(true) => renewed_at = start,
                Ok(false) => {}
                Err(_) => return,
            }
        }
    }

    /// Lets the next leader begin at once.
    pub async fn resign(&self) -> kube::Result<()> {
        let mut lease = self.api.get(self.lease).await?;
        if holder(&lease) == Some(self.replica) {
            lease.spec = None;
            self.api.replace(self.lease, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    async fn claim(&self, is_free: impl FnOnce(&Lease) -> bool) -> bool {
        let claim = async {
            let mut lease = self.api.get_opt(self.lease).await?.unwrap_or_default();
            if holder(&lease) != Some(self.replica) && !is_free(&lease) {
                return Ok(false);
            }
            lease.metadata.name = Some(self.lease.into());
            let spec = lease.spec.get_or_insert_default();
            spec.holder_identity = Some(self.replica.into());
            spec.lease_duration_seconds = Some(EXPIRY.as_secs() as i32);
            spec.renew_time = Some(MicroTime(Timestamp::now()));
            match lease.resource_version() {
                Some(_) => self.api.replace(self.lease, &PostParams::default(), &lease).await,
                None => self.api.create(&PostParams::default(), &lease).await,
            }
            .map(|_| true)
        };
        claim.await.unwrap_or_else(|error| {
            if !matches!(&error, kube::Error::Api(status) if status.code == 409) {
                tracing::warn!(%error, "cannot use the Lease");
            }
            false
        })
    }
}
