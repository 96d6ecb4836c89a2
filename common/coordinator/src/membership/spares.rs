//! Pods that wait, with no ranks running, to take the place of one that is lost.
//!
//! An index in the roster is a *seat*. In a job with spares, each pod registers without one and is
//! given one here, so a spare takes over the very ranks of the pod that it replaces.

use std::{cmp::Reverse, collections::BTreeSet, time::Instant};

use paceline_core::PodIndex;
use paceline_protocol::roster::Standing;

use super::{pod::Pod, state::Membership};

/// The index of a pod that has no seat. It is beyond the size of any job, so no epoch has it.
pub const NO_SEAT: PodIndex = PodIndex(u32::MAX);

impl Pod {
    fn is_available(&self) -> bool {
        self.is_active()
            && !self.report.leaving
            && self.silent_since.is_none()
            && (self.is_member || self.streams > 0)
    }
}

impl Membership {
    /// For a job that has more pods than its shape says. Call this before any pod registers.
    pub fn with_spares(self) -> Self {
        Self { has_spares: true, ..self }
    }

    /// The pods without a seat that could start their ranks now.
    pub(super) fn spares(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|pod| {
            pod.member.index == NO_SEAT
                && pod.is_available()
                && (pod.report.awaits_start || pod.has_started)
        })
    }

    /// Whether every seat has a member that holds the job's state and stays.
    pub(super) fn is_whole(&self) -> bool {
        let sound = self.members().filter(|pod| pod.is_available() && pod.holds_state);
        self.outcome.is_none() && sound.count() >= self.shape.pods as usize
    }

    pub(super) fn displaced(&self) -> impl Iterator<Item = &Pod> {
        let are_useless = self.has_spares && self.is_whole();
        let outside = self.pods.values().filter(move |pod| are_useless && !pod.is_member);
        outside.filter(|pod| pod.has_started && pod.departure.is_none())
    }

    pub(super) fn seat_spares(&mut self, now: Instant) {
        // Once a rank has finished, a spare would only run the program again.
        if !(self.has_spares && self.finished.is_empty() && self.finishing.is_empty()) {
            return;
        }
        // No rank starts before the first epoch, so until then each pod can still get its own index.
        if self.roster.is_none() {
            self.pods.values_mut().for_each(|pod| pod.member.index = NO_SEAT);
        }
        // A member that was silent may answer again before its spare has started.
        let held = self.members().filter(|pod| pod.is_available()).map(|pod| pod.member.index);
        let held: BTreeSet<_> = held.collect();
        for pod in self.pods.values_mut().filter(|pod| !pod.is_member && !pod.has_started) {
            if held.contains(&pod.member.index) {
                pod.member.index = NO_SEAT;
            }
        }
        let is_free = |pod: &Pod| pod.quarantined_until.is_none_or(|until| until <= now);
        let seated = self.pods.values().filter(|pod| pod.is_available() && is_free(pod));
        let taken: BTreeSet<_> = seated.map(|pod| pod.member.index).collect();
        let mut empty: BTreeSet<_> =
            self.shape.indexes().filter(|seat| !taken.contains(seat)).collect();
        if empty.is_empty() {
            return;
        }
        // A spare on the node of a silent pod may be just as dead.
        let silent = self.members().filter(|pod| pod.silent_since.is_some());
        let doubtful: BTreeSet<_> = silent.map(|pod| &pod.member.node).collect();
        let mut spares: Vec<_> = self.spares().collect();
        spares.sort_by_key(|pod| {
            let node = &pod.member.node;
            let is_prepared = pod.report.standing == Standing::Ready;
            let is_slow = self.is_slow(node);
            (doubtful.contains(node), is_slow, pod.has_started, Reverse(is_prepared), pod.home)
        });
        spares.truncate(empty.len());
        let (at_home, others): (Vec<_>, Vec<_>) =
            spares.into_iter().partition(|pod| empty.remove(&pod.home));
        let at_home = at_home.into_iter().map(|pod| (pod.member.key, pod.home));
        let others = others.into_iter().map(|pod| pod.member.key).zip(empty);
        for (key, seat) in Vec::from_iter(at_home.chain(others)) {
            self.pods.entry(key).and_modify(|pod| pod.member.index = seat);
        }
    }
}
