//! Who is in the job, epoch by epoch.
//!
//! `state` holds what is known, and this file updates it with what the sidecars and the pods' owner
//! report. From that, `silence` judges whether the network itself is down, `spares` fills empty
//! seats, `swaps` judges whether a straggler should give up its seat, `epochs` decides the
//! next roster, `outcome` decides whether a lost pod is replaced and when the job has ended,
//! `budget` counts the pods that may be evicted, and `view` computes what everybody is told, with
//! the lists of pods from `lists`.
//!
//! One report or loss takes a time that is logarithmic in the number of pods. A *round*, which is
//! `decide` and then `view`, looks at all pods, so one round serves many reports.

mod budget;
mod epochs;
mod last_calls;
mod lists;
mod milestone;
mod outcome;
mod partition;
mod pod;
mod silence;
mod spares;
mod state;
mod swaps;
mod view;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_protocol::{
    insight::Finding,
    roster::{Member, Pace, PublicKey, Report, Roster, Standing},
};

use self::pod::{Departure, Pod};
pub use self::{
    state::{Membership, Outcome},
    swaps::{Decision, Lessons},
    view::{Summary, View},
};
use crate::shape::Shape;

/// The most roster streams of one sidecar. It uses one, but broken ones linger until they time out.
const STREAMS: u32 = 16;
/// The most findings that are kept.
const FINDINGS: usize = 16;
/// A longer reason in a report is cut off, since it may be repeated to every pod.
const REASON_BYTES: usize = 8 << 10;
/// The pause after a round, for each pod. It leaves most of the time to the streams.
const PAUSE_PER_POD: Duration = Duration::from_micros(25);

fn shorten(reason: &mut String) {
    reason.truncate(reason.floor_char_boundary(REASON_BYTES));
    reason.shrink_to_fit();
}

impl Membership {
    pub fn reshape(&mut self, shape: Shape) {
        self.shape = shape;
    }

    /// Opens a stream. A sidecar may register again, but only as the same pod.
    pub fn register(&mut self, member: Member, now: Instant) -> Result<(), String> {
        if let Some(pod) = self.pods.get_mut(&member.key) {
            let index = if self.has_spares { pod.member.index } else { member.index };
            // Its peers plan with the zone that it first had, whatever its node's label says now.
            let zone = pod.member.zone.clone();
            if pod.member != (Member { index, zone, ..member }) {
                return Err("another pod has registered with this key".into());
            }
            if pod.streams >= STREAMS {
                return Err(format!("a sidecar may have at most {STREAMS} roster streams"));
            }
            pod.streams += 1;
            return Ok(());
        }
        let holds_name = |pod: &Pod| pod.departure.is_none() && pod.streams > 0;
        if self.named(&member.name).iter().filter_map(|key| self.pods.get(key)).any(holds_name) {
            return Err(format!("another sidecar has registered as pod {}", member.name));
        }
        self.lose(&member.name, "its sidecar was restarted");
        let mut pod = Pod::new(member, false, now);
        pod.streams = 1;
        if self.has_spares {
            pod.member.index = spares::NO_SEAT;
        }
        self.add_pod(pod);
        Ok(())
    }

    /// A stream has ended. That alone removes nobody.
    pub fn disconnect(&mut self, key: PublicKey) {
        self.pods.entry(key).and_modify(|pod| pod.streams = pod.streams.saturating_sub(1));
    }

    pub fn report(&mut self, key: PublicKey, mut report: Report, now: Instant) {
        let current = self.epoch();
        let Some(pod) = self.pods.get_mut(&key).filter(|pod| pod.departure.is_none()) else {
            return;
        };
        report.failure_report.iter_mut().for_each(shorten);
        match &mut report.standing {
            Standing::Finishing { reason } | Standing::Failed { reason } => shorten(reason),
            Standing::Ready => pod.was_ready_in = Some(report.epoch),
            _ => {}
        }
        if pod.report.standing != report.standing {
            pod.since = now;
        }
        if !pod.is_member && report.epoch == current {
            pod.silent_since = None;
        }
        self.restarts = self.restarts.max(report.restarts);
        self.resumption = self.resumption.or(report.resumption);
        if report.epoch == current && report.milestone != pod.report.milestone {
            self.milestone = report.milestone.or(self.milestone);
        }
        // Ranks that wait for an epoch may have been started by an earlier coordinator.
        let was_due = pod.report.awaits_start || report.standing == Standing::Ready;
        pod.has_started |= report.warm || (was_due && !report.awaits_start);
        pod.report = report;
        if let Some(failure_report) =
            pod.current_report(current).and_then(|report| report.failure_report.as_ref())
            && self.failure_report.as_ref().is_none_or(|(epoch, _)| *epoch < current)
        {
            self.failure_report = Some((current, failure_report.clone()));
        }
        match pod.report.standing.clone() {
            Standing::Finished => self.depart(key, Departure::Finished),
            Standing::Failed { reason } => self.depart(key, Departure::Failed(reason)),
            _ => self.note_activity(key),
        }
    }

    /// The pod is known to be gone. Returns false if no sidecar has registered under its name.
    pub fn lose(&mut self, name: &str, reason: &str) -> bool {
        let keys = self.named(name);
        for key in &keys {
            self.depart(*key, Departure::Gone(reason.into()));
        }
        !keys.is_empty()
    }

    /// The pod is gone because it was deleted or evicted, which is no fault of the job's.
    pub fn evict(&mut self, name: &str, reason: &str) {
        for key in self.named(name) {
            let pod = self.pods.get_mut(&key).filter(|pod| pod.departure.is_none());
            pod.into_iter().for_each(|pod| pod.report.leaving = true);
        }
        self.lose(name, reason);
    }

    /// The pod has ended with status 0, whether its sidecar could say so or not.
    pub fn finish(&mut self, name: &str, index: PodIndex) {
        for key in self.named(name) {
            self.depart(key, Departure::Finished);
        }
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
        self.pods.values().filter(|pod| pod.departure.is_none()).map(|pod| pod.member.name.as_str())
    }

    /// Keeps findings for people to read, and judges the stragglers among them.
    pub fn note_findings(
        &mut self,
        key: PublicKey,
        mut findings: Vec<Finding>,
        pace: Option<Pace>,
    ) {
        if self.pods.get(&key).is_some_and(|pod| pod.is_member) {
            findings.truncate(FINDINGS);
            // Figures change with each survey, and alone are no news for the job's owner.
            let (epoch, known) = &self.findings;
            let is_known = *epoch == self.epoch()
                && known.len() == findings.len()
                && known.iter().zip(&findings).all(|(old, new)| old.is_like(new));
            if !is_known {
                self.findings = (self.epoch(), findings);
            }
            pace.into_iter().for_each(|pace| self.judge_stragglers(pace));
        }
    }

    /// Keeps a pod's last calls for people to read. No decision depends on them.
    pub fn keep_last_calls(&mut self, key: PublicKey, json: String) {
        let epoch = self.epoch();
        if let Some(pod) = self.pods.get(&key).filter(|pod| pod.is_member) {
            Arc::make_mut(&mut self.last_calls).add(epoch, pod.member.index, json);
        }
    }

    /// Acts on everything that has been reported. Returns the next roster if one is due,
    /// which must be stored and then given to [`commit`](Self::commit).
    pub fn decide(&mut self, now: Instant) -> Option<Arc<Roster>> {
        self.track_hearing(now);
        self.track_suspicions(now);
        self.remove_leavers(now);
        self.decide_outcome();
        self.note_stall(now);
        self.track_state();
        if self.outcome.is_some() {
            return None;
        }
        self.seat_spares(now);
        let roster = self.propose(now)?;
        self.fail_if_fruitless(&roster);
        self.outcome.is_none().then_some(roster)
    }

    /// How long to wait after a round, before the next one begins.
    pub fn round_pause(&self) -> Duration {
        PAUSE_PER_POD * self.shape.pods.max(self.pods.len() as u32)
    }

    /// When [`decide`](Self::decide) or the view may next change without any new report.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let time = self.give_up_time();
        let of_pod = |pod: &Pod| {
            [pod.deadline(false), pod.give_up_at(time), pod.quarantined_until, pod.unreachable_at()]
        };
        let of_job = [self.rendezvous_ends(), self.stall_shows_at(), self.hearing.deadline()];
        self.pods.values().flat_map(of_pod).chain(of_job).flatten().filter(|at| *at > now).min()
    }
}
