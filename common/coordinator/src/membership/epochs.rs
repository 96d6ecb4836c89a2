//! Who is in the next epoch, and when it begins.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_protocol::{Epoch, roster::Roster};

use super::{partition, pod::Pod, state::Membership};

/// How long the first epoch waits for missing pods after the latest pod has arrived.
const RENDEZVOUS: Duration = Duration::from_secs(15);

pub type PodsByIndex<'a> = BTreeMap<PodIndex, &'a Pod>;

impl Membership {
    /// Records since when each member has been suspected by others, or silent to them.
    pub(super) fn track_suspicions(&mut self, now: Instant) {
        let current = self.epoch();
        let active = self.pods.values().filter(|pod| pod.is_active());
        let mut suspects = self.unnamed_suspects();
        let mut silent = BTreeSet::new();
        for pod in active.filter(|_| !self.hearing.is_in_doubt()) {
            // A pod without a stream is ignored, since it could never withdraw its last report.
            if let Some(report) = pod.current_report(current).filter(|_| pod.streams > 0) {
                suspects.extend(report.suspects.iter().copied());
                silent.extend(report.silent.iter().copied());
            }
        }
        for pod in self.pods.values_mut().filter(|pod| pod.is_member) {
            let index = pod.member.index;
            let own = pod.current_report(current).filter(|_| pod.streams > 0);
            // A pod that still reports on its links is alive, so the network is at fault.
            let alive = own.is_some_and(|own| !own.silent.is_empty() || !own.heard.is_empty());
            let network = silent.contains(&index) || own.is_some_and(|own| !own.silent.is_empty());
            let since = |old: Option<Instant>, doubt: bool| doubt.then_some(old.unwrap_or(now));
            pod.suspected_since = since(pod.suspected_since, suspects.contains(&index) && !network);
            pod.silent_since = since(pod.silent_since, silent.contains(&index) && !alive);
        }
    }

    /// Whether the next epoch leaves this pod out because the job has been scaled down. A member of
    /// a job that resumes may hold the only copy of a part, so it stays until it is drained.
    pub(super) fn drops(&self, pod: &Pod) -> bool {
        pod.member.index.0 >= self.shape.pods && !(pod.is_member && self.resumption.is_some())
    }

    /// For each index, the pod that could take it in the next epoch: its member, or else a joiner.
    pub(super) fn candidates(&self) -> PodsByIndex<'_> {
        let mut candidates = PodsByIndex::new();
        for pod in self.pods.values() {
            let index = pod.member.index;
            let present = pod.is_member || pod.streams > 0;
            let wanted = !self.drops(pod) && !self.finished.contains(&index);
            let claim = |pod: &Pod| {
                (
                    pod.silent_since.is_none(),
                    pod.is_member,
                    pod.quarantined_until.is_none(),
                    pod.since,
                )
            };
            if pod.is_active() && !pod.report.leaving && present && wanted {
                let holder = candidates.entry(index).or_insert(pod);
                *holder = std::cmp::max_by_key(*holder, pod, |pod| claim(pod));
            }
        }
        candidates
    }

    /// Members on the losing side of a partition. If the job cannot do without them there are
    /// none, since trying again is the only way to learn that the network has healed.
    fn cut_off(&self, candidates: &PodsByIndex) -> BTreeSet<PodIndex> {
        let current = self.epoch();
        let heard = || candidates.iter().filter(|(_, pod)| pod.silent_since.is_none());
        let reports =
            heard().filter_map(|(index, pod)| Some((*index, pod.current_report(current)?)));
        let cut = partition::cut_off(&reports.collect(), |pods| {
            self.shape.whole_units(pods.iter().copied()).len()
        });
        let rest = heard().map(|(index, _)| *index).filter(|index| !cut.contains(index));
        if self.shape.is_enough(rest) { cut } else { BTreeSet::new() }
    }

    /// The whole units among these pods, without quarantined ones if that leaves enough.
    pub(super) fn pick<'a>(&self, mut pods: PodsByIndex<'a>, now: Instant) -> PodsByIndex<'a> {
        let free = |pod: &Pod| pod.quarantined_until.is_none_or(|until| until <= now);
        if self.shape.is_enough(pods.iter().filter(|(_, pod)| free(pod)).map(|(index, _)| *index)) {
            pods.retain(|_, pod| free(pod));
        }
        let whole = self.shape.whole_units(pods.keys().copied());
        pods.retain(|index, _| whole.contains(index));
        pods
    }

    pub(super) fn rendezvous_ends(&self) -> Option<Instant> {
        let last_arrival = self.pods.values().map(|pod| pod.since).max();
        last_arrival.filter(|_| self.roster.is_none()).map(|at| at + RENDEZVOUS)
    }

    pub(super) fn propose(&self, now: Instant) -> Option<Arc<Roster>> {
        let current = self.epoch();
        let candidates = self.candidates();
        let cut = self.cut_off(&candidates);
        if self.hearing.is_in_doubt() && !cut.is_empty() {
            return None;
        }
        let mut ready = candidates.clone();
        ready.retain(|index, pod| pod.is_ready(current) && !cut.contains(index));
        let chosen = self.pick(ready, now);
        if chosen.len() < self.shape.min_pods as usize {
            return None;
        }
        let due = match self.rendezvous_ends() {
            Some(end) => end <= now || chosen.len() == self.shape.pods as usize,
            None => {
                let admits_later = chosen.values().any(|pod| pod.report.agrees);
                let members = self.members().filter(|pod| pod.is_active());
                members.chain(candidates.values().copied()).all(|pod| {
                    pod.is_ready(current)
                        || cut.contains(&pod.member.index)
                        || pod.deadline(admits_later).is_some_and(|at| at <= now)
                }) && self.continues_job(&chosen, &candidates)
            }
        };
        due.then(|| {
            Arc::new(Roster {
                epoch: Epoch(self.last_epoch.0 + 1),
                ranks_per_pod: self.shape.ranks_per_pod,
                restarts: self.restarts,
                members: chosen.values().map(|pod| pod.member.clone()).collect(),
                milestone: self.milestone,
                resumption: self.resumption,
            })
        })
    }

    /// Whether an epoch of these pods would continue the job, instead of silently starting it over.
    fn continues_job(&self, chosen: &PodsByIndex, candidates: &PodsByIndex) -> bool {
        let any_has_state = |pods: &PodsByIndex| pods.values().any(|pod| pod.has_job_state());
        (any_has_state(chosen) || !any_has_state(candidates))
            && (self.finished.is_empty() || chosen.values().any(|pod| pod.is_member))
    }

    /// Begins the epoch of a roster that [`decide`](Self::decide) proposed.
    pub fn commit(&mut self, roster: Arc<Roster>, now: Instant) {
        self.fruitless_epochs = self.fruitless_epochs_with(&roster);
        let cut = self.cut_off(&self.candidates());
        for pod in self.pods.values_mut() {
            let index = pod.member.index;
            let was_member = pod.is_member;
            pod.is_member = roster.member(index).is_some_and(|member| member.key == pod.member.key);
            pod.suspected_since = None;
            pod.holds_state &= pod.is_member;
            if pod.is_member {
                pod.silent_since = None;
                pod.quarantined_until = None;
            } else if was_member {
                // Until it answers the new roster, it may be frozen or cut off.
                pod.silent_since.get_or_insert(now);
                if cut.contains(&index) {
                    pod.quarantine(now);
                }
            }
        }
        self.last_epoch = roster.epoch;
        self.first_loss = None;
        self.set_roster(roster);
    }
}
