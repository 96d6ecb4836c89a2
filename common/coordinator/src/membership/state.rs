//! Everything that the coordinator knows about one job.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    checkpoint::Resumption,
    insight::Finding,
    roster::{Member, Milestone, PublicKey, Roster},
};

use super::{last_calls::LastCalls, pod::Pod, silence::Hearing};
use crate::shape::Shape;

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
    pub(super) hearing: Hearing,
    pub(super) roster: Option<Arc<Roster>>,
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
}

impl Membership {
    /// A job that starts from the beginning. Its epochs follow `last_epoch`.
    pub fn new(shape: Shape, last_epoch: Epoch) -> Self {
        Self {
            shape,
            pods: BTreeMap::new(),
            hearing: Hearing::NotYet,
            roster: None,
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
        }
    }

    /// Takes over a running job. All but the roster comes back as its sidecars register again.
    pub fn restore(shape: Shape, roster: Arc<Roster>, now: Instant) -> Self {
        let pod = |member: &Member| (member.key, Pod::new(member.clone(), true, now));
        Self {
            pods: roster.members.iter().map(pod).collect(),
            restarts: roster.restarts,
            roster: Some(roster.clone()),
            ..Self::new(shape, roster.epoch).with_milestone(roster.milestone)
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
