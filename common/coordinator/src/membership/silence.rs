//! What the coordinator makes of silence, which may be its own network's fault.

use std::time::{Duration, Instant};

use paceline_core::PodIndex;
use paceline_protocol::{
    limits::LONG_PEER_TIMEOUT,
    roster::{Doubt, LISTED_PODS},
};

use super::state::Membership;
use crate::shape::Replacement;

/// After a blackout, every sidecar that runs has a new stream within this time.
const RECONNECT: Duration = Duration::from_secs(6);
/// After this long without a sign of life, a pod is given up, so that it can be replaced.
const GIVE_UP: Duration = Duration::from_secs(10);

/// Whether the coordinator has streams to its sidecars.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hearing {
    NotYet,
    Some,
    /// All streams have broken, so the fault is probably not in the pods.
    Nobody,
    /// The first sidecar is back, and the others have until then.
    Again(Instant),
}

impl Hearing {
    /// Whether a silent pod may just be waiting for the network to return.
    pub fn is_in_doubt(self) -> bool {
        matches!(self, Self::Nobody | Self::Again(_))
    }

    pub fn deadline(self) -> Option<Instant> {
        if let Self::Again(end) = self { Some(end) } else { None }
    }
}

impl Membership {
    pub(super) fn track_hearing(&mut self, now: Instant) {
        for pod in self.pods.values_mut() {
            pod.disconnected_since =
                (pod.streams == 0).then_some(pod.disconnected_since.unwrap_or(now));
        }
        let hears = self.pods.values().any(|pod| pod.streams > 0);
        self.hearing = match (self.hearing, hears) {
            (Hearing::NotYet, false) => Hearing::NotYet,
            (_, false) => Hearing::Nobody,
            (Hearing::Nobody, true) => Hearing::Again(now + RECONNECT),
            (Hearing::Again(end), true) if now < end => Hearing::Again(end),
            (_, true) => Hearing::Some,
        };
    }

    /// How long a pod may be silent before it is given up. If most pods are, the few that the
    /// coordinator still hears may be the ones that are cut off, together with it.
    pub(super) fn give_up_time(&self) -> Duration {
        let pods =
            || self.pods.values().filter(|pod| pod.departure.is_none() && pod.has_job_state());
        let silent = pods().filter(|pod| pod.silent_since.is_some()).count();
        if self.hearing.is_in_doubt() || 2 * silent > pods().count() {
            LONG_PEER_TIMEOUT
        } else {
            GIVE_UP
        }
    }

    /// Whether the loss of any pod ends the job.
    pub(super) fn is_rigid(&self) -> bool {
        let shape = &self.shape;
        matches!(shape.replacement, Replacement::Never | Replacement::AfterEviction)
            && shape.min_pods >= shape.pods
            && self.restarts >= shape.max_restarts
    }

    /// Returns the doubt's number, and those of its pods that have finished.
    pub(super) fn answer(&self, doubt: &Doubt) -> (u64, Vec<PodIndex>) {
        let doubted = doubt.pods.iter().take(LISTED_PODS).copied();
        (doubt.number, doubted.filter(|pod| self.finished.contains(pod)).collect())
    }
}
