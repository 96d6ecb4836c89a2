//! Who is in the next epoch, and when it begins.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_protocol::{Epoch, roster::Roster};

use super::{Membership, partition, pod::Pod};

/// How long after the last pod's arrival the first epoch goes ahead with fewer than all.
const GATHERING: Duration = Duration::from_secs(15);

pub type Lineup<'a> = BTreeMap<PodIndex, &'a Pod>;

impl Membership {
    /// Turns what the members say of each other into times since when each is in doubt.
    pub(super) fn weigh_suspicions(&mut self, now: Instant) {
        let current = self.epoch();
        let active = self.pods.values().filter(|pod| pod.is_active());
        let (mut suspects, mut silent) = (BTreeSet::new(), BTreeSet::new());
        for pod in active {
            // What a pod that has itself been cut off last said would never be taken back.
            if let Some(report) = pod.testimony(current).filter(|_| pod.streams > 0) {
                suspects.extend(report.suspects.iter().copied());
                silent.extend(report.silent.iter().copied());
            }
        }
        for pod in self.pods.values_mut().filter(|pod| pod.seated) {
            let index = pod.member.index;
            let own = pod.testimony(current).filter(|_| pod.streams > 0);
            // A pod that reports on its links after the verdict is alive: the network is at fault.
            let alive = own.is_some_and(|own| !own.silent.is_empty() || !own.heard.is_empty());
            let network = silent.contains(&index) || own.is_some_and(|own| !own.silent.is_empty());
            let since = |old: Option<Instant>, doubt: bool| doubt.then_some(old.unwrap_or(now));
            pod.suspected_since = since(pod.suspected_since, suspects.contains(&index) && !network);
            pod.silent_since = since(pod.silent_since, silent.contains(&index) && !alive);
        }
    }

    /// For each index, the pod that could take it in the next epoch: its member, or else a joiner.
    pub(super) fn candidates(&self) -> Lineup<'_> {
        let mut lineup = Lineup::new();
        for pod in self.pods.values() {
            let (index, present) = (pod.member.index, pod.seated || pod.streams > 0);
            let wanted = index.0 < self.shape.pods && !self.finished.contains(&index);
            let claim = |pod: &Pod| (pod.silent_since.is_none(), pod.seated, pod.since);
            if pod.is_active() && !pod.report.leaving && present && wanted {
                let holder = lineup.entry(index).or_insert(pod);
                *holder = std::cmp::max_by_key(*holder, pod, |pod| claim(pod));
            }
        }
        lineup
    }

    /// Members on the losing side of a partition. If the job cannot do without them there are
    /// none, since trying again is the only way to learn that the network has healed.
    fn cut_off(&self, candidates: &Lineup) -> BTreeSet<PodIndex> {
        let current = self.epoch();
        let heard = || candidates.iter().filter(|(_, pod)| pod.silent_since.is_none());
        let reports = heard().filter_map(|(index, pod)| Some((*index, pod.testimony(current)?)));
        let cut = partition::cut_off(&reports.collect(), |pods| {
            self.shape.whole_units(pods.iter().copied()).len()
        });
        let rest = heard().map(|(index, _)| *index).filter(|index| !cut.contains(index));
        if self.shape.is_enough(rest) { cut } else { BTreeSet::new() }
    }

    /// The whole units among these pods, without benched ones if that leaves enough.
    pub(super) fn pick<'a>(&self, mut pods: Lineup<'a>, now: Instant) -> Lineup<'a> {
        let free = |pod: &Pod| pod.benched_until.is_none_or(|until| until <= now);
        if self.shape.is_enough(pods.iter().filter(|(_, pod)| free(pod)).map(|(index, _)| *index)) {
            pods.retain(|_, pod| free(pod));
        }
        let whole = self.shape.whole_units(pods.keys().copied());
        pods.retain(|index, _| whole.contains(index));
        pods
    }

    pub(super) fn gathering_ends(&self) -> Option<Instant> {
        let last_arrival = self.pods.values().map(|pod| pod.since).max();
        last_arrival.filter(|_| self.roster.is_none()).map(|at| at + GATHERING)
    }

    pub(super) fn propose(&self, now: Instant) -> Option<Arc<Roster>> {
        let (current, candidates) = (self.epoch(), self.candidates());
        let cut = self.cut_off(&candidates);
        let mut ready = candidates.clone();
        ready.retain(|index, pod| pod.is_ready(current) && !cut.contains(index));
        let chosen = self.pick(ready, now);
        if chosen.len() < self.shape.min_pods as usize {
            return None;
        }
        let due = match self.gathering_ends() {
            Some(end) => end <= now || chosen.len() == self.shape.pods as usize,
            None => {
                let admits_later = chosen.values().any(|pod| pod.report.agrees);
                let members = self.seated().filter(|pod| pod.is_active());
                members.chain(candidates.values().copied()).all(|pod| {
                    pod.is_ready(current)
                        || cut.contains(&pod.member.index)
                        || pod.deadline(admits_later).is_some_and(|at| at <= now)
                }) && self.carries_on(&chosen, &candidates)
            }
        };
        due.then(|| {
            Arc::new(Roster {
                epoch: Epoch(self.last_epoch.0 + 1),
                ranks_per_pod: self.shape.ranks_per_pod,
                restarts: self.restarts,
                members: chosen.values().map(|pod| pod.member.clone()).collect(),
            })
        })
    }

    /// Whether an epoch of these pods would go on with the job, and not begin it again by stealth.
    fn carries_on(&self, chosen: &Lineup, candidates: &Lineup) -> bool {
        let any_warm = |pods: &Lineup| pods.values().any(|pod| pod.is_warm());
        (any_warm(chosen) || !any_warm(candidates))
            && (self.finished.is_empty() || chosen.values().any(|pod| pod.seated))
    }

    /// Begins the epoch of a roster that [`decide`](Self::decide) proposed.
    pub fn commit(&mut self, roster: Arc<Roster>, now: Instant) {
        let cut = self.cut_off(&self.candidates());
        for pod in self.pods.values_mut() {
            let (index, was_seated) = (pod.member.index, pod.seated);
            pod.seated = roster.member(index).is_some_and(|member| member.key == pod.member.key);
            pod.suspected_since = None;
            if pod.seated {
                (pod.silent_since, pod.benched_until) = (None, None);
            } else if was_seated {
                // Until it answers the new roster, it may be frozen or cut off.
                pod.silent_since.get_or_insert(now);
                if cut.contains(&index) {
                    pod.bench(now);
                }
            }
        }
        (self.last_epoch, self.first_loss) = (roster.epoch, None);
        self.roster = Some(roster);
    }
}
