//! The Job controller's back-off, which it keeps for each index.
//!
//! It counts every pod that fails or is deleted, even one that a pod failure policy ignores, and
//! never forgets. But it counts only pods that still have its finalizer. So the operator takes that
//! from a pod that is not part of a crash loop, and the replacement comes at once.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::core::v1::Pod,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use paceline_core::PodIndex;

use super::observe::{self, End};

pub const FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const EARLIER_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// A trainer that has run for this long was not in a crash loop.
const STEADY: SignedDuration = SignedDuration::from_secs(60);
/// Kubernetes' delay after a first failure, and the longest that doubling makes of it.
const FIRST_SECONDS: i64 = 10;
const LONGEST_SECONDS: i64 = 600;

fn is_counted(pod: &Pod) -> bool {
    pod.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

/// Whether the Job controller is about to hold back a replacement that should come at once.
pub fn is_undeserved(pod: &Pod) -> bool {
    let run_time = observe::trainer_exit(pod).filter(|exit| exit.exit_code != 0).and_then(|exit| {
        // A container that could not be started has the start time of 1970.
        let start = exit.started_at.as_ref().filter(|start| start.0.as_second() > 0)?;
        Some(exit.finished_at.as_ref()?.0.duration_since(start.0))
    });
    is_counted(pod) && (observe::was_stopped(pod) || run_time >= Some(STEADY))
}

/// An index whose last pod has crashed, and has not been replaced yet.
pub struct Crash<'a> {
    pub pod: &'a Pod,
    pub reason: String,
    /// How many of the index's pods have failed in a row.
    pub count: u32,
    /// When the last container ended. A pod that its node refused has none.
    pub at: Option<Timestamp>,
}

impl Crash<'_> {
    /// When the Job controller makes the next pod.
    pub fn due(&self) -> Option<Timestamp> {
        let seconds = (FIRST_SECONDS << (self.count - 1).min(8)).min(LONGEST_SECONDS);
        let at = self.at.or(self.pod.creation_timestamp().map(|time| time.0))?;
        at.checked_add(SignedDuration::from_secs(seconds)).ok()
    }
}

pub fn crashes(pods: &[Arc<Pod>]) -> BTreeMap<PodIndex, Crash<'_>> {
    let crash = |pod| {
        let End::Failed { reason, .. } = observe::end(pod)? else { return None };
        let earlier = pod.annotations().get(EARLIER_FAILURES).and_then(|it| it.parse().ok());
        let status = pod.status.as_ref()?;
        let containers = status.init_container_statuses.iter().chain(&status.container_statuses);
        let ends = containers.flatten().filter_map(|container| {
            Some(container.state.as_ref()?.terminated.as_ref()?.finished_at.as_ref()?.0)
        });
        let count = earlier.unwrap_or(0u32).saturating_add(1);
        Some((observe::index(pod)?, Crash { pod, reason, count, at: ends.max() }))
    };
    let counted = pods.iter().map(Arc::as_ref).filter(|pod| is_counted(pod) && !is_undeserved(pod));
    let mut crashes: BTreeMap<_, _> = counted.filter_map(crash).collect();
    for pod in
        pods.iter().filter(|pod| observe::end(pod).is_none() && !observe::is_deleted(&***pod))
    {
        observe::index(pod).and_then(|index| crashes.remove(&index));
    }
    crashes
}
