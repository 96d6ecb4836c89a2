//! Everything that the coordinator knows about one job.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::Instant,
};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    checkpoint::Resumption,
    insight::Finding,
    roster::{Milestone, PublicKey, Roster},
};

use super::{last_calls::LastCalls, pod::Pod, silence::Hearing, swaps::Swaps};
use crate::{line::RosterLines, shape::Shape};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Complete,
    /// The text names who failed first.
    Failed(String),
}

#[derive(Debug)]
pub struct Membership {
    pub(super) shape: Shape,
    /// One index can have several pods: a member that is leaving, and its replacement.
    pub(super) pods: BTreeMap<PublicKey, Pod>,
    /// The keys in `pods`, by the pod's name. A sidecar that restarts has a new key.
    pub(super) keys: BTreeMap<String, BTreeSet<PublicKey>>,
    /// The pods that have not departed, but of which a rank has finished.
    pub(super) finishing: BTreeSet<PublicKey>,
    /// How many pods have stopped being active.
    pub(super) retirements: u64,
    pub(super) hearing: Hearing,
    pub(super) roster: Option<Arc<Roster>>,
    pub(super) roster_lines: Option<RosterLines>,
    /// The epoch of the last roster, even if that belonged to an earlier run of the job.
    pub(super) last_epoch: Epoch,
    pub(super) restarts: u32,
    pub(super) finished: BTreeSet<PodIndex>,
    /// Indexes whose pod failed and is not replaced, and why.
    pub(super) vacant: BTreeMap<PodIndex, String>,
    /// The first loss since the last epoch began.
    pub(super) first_loss: Option<String>,
    pub(super) failure_report: Option<(Epoch, String)>,
    /// Since when some call has been waiting for unusually long.
    pub(super) stalled_since: Option<Instant>,
    pub(super) outcome: Option<Outcome>,
    /// What slows the job down, and the epoch in which that was found.
    pub(super) findings: (Epoch, Vec<Finding>),
    pub(super) last_calls: Arc<LastCalls>,
    pub(super) milestone: Option<Milestone>,
    /// The milestone of the roster that was stored last.
    pub(super) stored_milestone: Option<Milestone>,
    pub(super) resumption: Option<Resumption>,
    /// How many epochs have used no restart since the milestone last changed.
    pub(super) fruitless_epochs: u32,
    /// The job has more pods than indexes, and the coordinator chooses which pod has which.
    pub(super) has_spares: bool,
    /// Set if stragglers are exchanged for spares.
    pub(super) swaps: Option<Swaps>,
}

impl Membership {
    /// A job that starts from the beginning. Its epochs follow `last_epoch`.
    pub fn new(shape: Shape, last_epoch: Epoch) -> Self {
        Self {
            shape,
            pods: BTreeMap::new(),
            keys: BTreeMap::new(),
            finishing: BTreeSet::new(),
            retirements: 0,
            hearing: Hearing::NotYet,
            roster: None,
            roster_lines: None,
            last_epoch,
            restarts: 0,
            finished: BTreeSet::new(),
            vacant: BTreeMap::new(),
            first_loss: None,
            failure_report: None,
            stalled_since: None,
            outcome: None,
            findings: (Epoch(0), Vec::new()),
            last_calls: Arc::default(),
            milestone: None,
            stored_milestone: None,
            resumption: None,
            fruitless_epochs: 0,
            has_spares: false,
            swaps: None,
        }
    }

    /// Takes over a running job. All but the roster comes back as its sidecars register again.
    pub fn restore(shape: Shape, roster: Arc<Roster>, now: Instant) -> Self {
        let mut membership = Self::new(shape, roster.epoch).with_milestone(roster.milestone);
        for member in &roster.members {
            membership.add_pod(Pod::new(member.clone(), true, now));
        }
        (membership.restarts, membership.resumption) = (roster.restarts, roster.resumption);
        membership.set_roster(roster);
        membership
    }

    pub(super) fn set_roster(&mut self, roster: Arc<Roster>) {
        self.roster_lines = Some(RosterLines::new(self.roster.as_deref(), &roster));
        self.roster = Some(roster);
    }

    pub(super) fn add_pod(&mut self, pod: Pod) {
        self.keys.entry(pod.member.name.clone()).or_default().insert(pod.member.key);
        self.pods.insert(pod.member.key, pod);
    }

    pub(super) fn forget_pod(&mut self, key: PublicKey) {
        if let Some(pod) = self.pods.remove(&key)
            && let Entry::Occupied(mut keys) = self.keys.entry(pod.member.name)
        {
            keys.get_mut().remove(&key);
            if keys.get().is_empty() {
                keys.remove();
            }
        }
    }

    pub(super) fn named(&self, name: &str) -> Vec<PublicKey> {
        self.keys.get(name).into_iter().flatten().copied().collect()
    }

    /// Call this when a pod's standing or departure has changed.
    pub(super) fn note_activity(&mut self, key: PublicKey) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        if !pod.is_active() && pod.retired_after.is_none() {
            pod.retired_after = Some(self.retirements);
            self.retirements += 1;
        }
        if !pod.is_active() && pod.departure.is_none() {
            self.finishing.insert(key);
        } else {
            self.finishing.remove(&key);
        }
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.roster.as_ref().map_or(Epoch(0), |roster| roster.epoch)
    }

    /// The pods on the current roster.
    pub(super) fn members(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|pod| pod.is_member)
    }
}
