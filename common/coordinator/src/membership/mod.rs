//! Who is in the job, epoch by epoch.
//!
//! This file takes in what sidecars and the pods' owner say. `epochs` decides the next roster,
//! `outcome` what a loss costs and when the job has ended, and `view` what everybody is told.

mod epochs;
mod evidence;
mod outcome;
mod partition;
mod pod;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    insight::Finding,
    roster::{Member, PublicKey, Report, Roster, Standing},
};

use self::pod::{Out, Pod};
pub use self::{
    evidence::LastCalls,
    outcome::Outcome,
    view::{Summary, View},
};
use crate::Shape;

/// A sidecar has one, besides broken ones that have not timed out yet.
const STREAMS: u32 = 16;

#[derive(Debug)]
pub struct Membership {
    shape: Shape,
    /// An index can have several: a member that is on its way out, and its replacement.
    pods: BTreeMap<PublicKey, Pod>,
    roster: Option<Arc<Roster>>,
    /// Of the last roster, also if that belonged to an earlier run of the job.
    last_epoch: Epoch,
    restarts: u32,
    finished: BTreeSet<PodIndex>,
    /// Indexes whose pod failed and is not replaced, and why.
    vacant: BTreeMap<PodIndex, String>,
    /// The first loss since the last epoch began.
    first_loss: Option<String>,
    verdict: Option<(Epoch, String)>,
    /// Since when some call has been overlong.
    stalled_since: Option<Instant>,
    outcome: Option<Outcome>,
    findings: (Epoch, Vec<Finding>),
    last_calls: Arc<LastCalls>,
}

impl Membership {
    /// A job that starts from the beginning. Its epochs follow `last_epoch`.
    pub fn new(shape: Shape, last_epoch: Epoch) -> Self {
        let (pods, roster, restarts, finished, vacant) = Default::default();
        let (first_loss, verdict, stalled_since, outcome, findings, last_calls) =
            Default::default();
        Self {
            shape,
            pods,
            roster,
            last_epoch,
            restarts,
            finished,
            vacant,
            first_loss,
            verdict,
            stalled_since,
            outcome,
            findings,
            last_calls,
        }
    }

    /// Takes over a running job. All but the roster comes back as its sidecars register again.
    pub fn restore(shape: Shape, roster: Arc<Roster>, now: Instant) -> Self {
        let seat = |member: &Member| (member.key, Pod::new(member.clone(), true, now));
        Self {
            pods: roster.members.iter().map(seat).collect(),
            restarts: roster.restarts,
            roster: Some(roster.clone()),
            ..Self::new(shape, roster.epoch)
        }
    }

    pub fn reshape(&mut self, shape: Shape) {
        self.shape = shape;
    }

    fn epoch(&self) -> Epoch {
        self.roster.as_ref().map_or(Epoch(0), |roster| roster.epoch)
    }

    /// Opens a stream. A sidecar may register again, but only as what it was.
    pub fn register(&mut self, member: Member, now: Instant) -> Result<(), String> {
        if let Some(pod) = self.pods.get_mut(&member.key) {
            if pod.member != member {
                return Err("another pod has registered with this key".into());
            }
            if pod.streams >= STREAMS {
                return Err(format!("a sidecar may have {STREAMS} roster streams"));
            }
            pod.streams += 1;
            return Ok(());
        }
        let holds_name = |pod: &Pod| pod.member.name == member.name && pod.out.is_none();
        if self.pods.values().any(|pod| holds_name(pod) && pod.streams > 0) {
            return Err(format!("another sidecar has registered as pod {}", member.name));
        }
        self.lose(&member.name, "its sidecar was restarted");
        let mut pod = Pod::new(member, false, now);
        pod.streams = 1;
        self.pods.insert(pod.member.key, pod);
        Ok(())
    }

    /// A stream has ended. That alone removes nobody.
    pub fn disconnect(&mut self, key: PublicKey) {
        self.pods.entry(key).and_modify(|pod| pod.streams = pod.streams.saturating_sub(1));
    }

    pub fn report(&mut self, key: PublicKey, report: Report, now: Instant) {
        let current = self.epoch();
        let Some(pod) = self.pods.get_mut(&key).filter(|pod| pod.out.is_none()) else { return };
        if pod.report.standing != report.standing {
            pod.since = now;
        }
        if !pod.seated && report.epoch == current {
            pod.silent_since = None;
        }
        self.restarts = self.restarts.max(report.restarts);
        pod.report = report;
        if let Some(verdict) = pod.testimony(current).and_then(|report| report.verdict.as_ref())
            && self.verdict.as_ref().is_none_or(|(epoch, _)| *epoch < current)
        {
            self.verdict = Some((current, verdict.clone()));
        }
        match pod.report.standing.clone() {
            Standing::Finished => self.go_out(key, Out::Finished),
            Standing::Failed { reason } => self.go_out(key, Out::Failed(reason)),
            _ => {}
        }
    }

    /// The pod is known to be gone. Returns false if no sidecar has registered under its name.
    pub fn lose(&mut self, name: &str, reason: &str) -> bool {
        let keys = self.named(name);
        keys.iter().for_each(|key| self.go_out(*key, Out::Gone(reason.into())));
        !keys.is_empty()
    }

    /// The pod has ended with status 0, whether its sidecar could say so or not.
    pub fn finish(&mut self, name: &str, index: PodIndex) {
        self.named(name).into_iter().for_each(|key| self.go_out(key, Out::Finished));
        self.finished.insert(index);
    }

    /// This index has failed, and will have no other pod.
    pub fn vacate(&mut self, index: PodIndex, reason: &str) {
        self.first_loss.get_or_insert_with(|| reason.into());
        self.vacant.entry(index).or_insert_with(|| reason.into());
    }

    /// Whether the pod at this index is to be replaced, now that it has failed.
    pub fn wants_replacement(&self, index: PodIndex) -> bool {
        self.outcome.is_none() && !self.vacant.contains_key(&index)
    }

    /// The names of the pods that have registered and have a part in the job.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.pods.values().filter(|pod| pod.out.is_none()).map(|pod| pod.member.name.as_str())
    }

    fn named(&self, name: &str) -> Vec<PublicKey> {
        self.pods.iter().filter(|(_, pod)| pod.member.name == name).map(|(key, _)| *key).collect()
    }

    fn seated(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|pod| pod.seated)
    }

    /// Draws the conclusions from all that has been said. Returns the next roster if one is due,
    /// which must be stored and then given to [`commit`](Self::commit).
    pub fn decide(&mut self, now: Instant) -> Option<Arc<Roster>> {
        self.weigh_suspicions(now);
        self.dismiss(now);
        self.judge();
        self.note_stall(now);
        self.outcome.is_none().then(|| self.propose(now))?
    }

    /// When [`decide`](Self::decide) or the view may next change with nothing new being said.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let of_pod = |pod: &Pod| [pod.deadline(false), pod.give_up_at(), pod.benched_until];
        let of_job = [self.gathering_ends(), self.stall_shows_at()];
        self.pods.values().flat_map(of_pod).chain(of_job).flatten().filter(|at| *at > now).min()
    }
}
