//! The lists of pods that every pod is told about: who is gone, retired or waited for.
//!
//! If all pods were told the whole lists at each change, the bytes of a regroup or of a job's end
//! would grow with the cube of the job's size. So a long list is cut to a part that is true, and
//! that stays the same while the rest of the list changes.

use std::collections::BTreeSet;

use paceline_core::PodIndex;
use paceline_protocol::roster::{LISTED_PODS, Standing};

use super::{
    pod::{Departure, Pod},
    state::Membership,
};

/// `Progress` describes the fields.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Lists {
    pub gone: Vec<(PodIndex, String)>,
    pub retired: Vec<PodIndex>,
    pub waiting_for: Vec<PodIndex>,
    pub waits_for_many: bool,
}

impl Membership {
    /// Returns the whole lists, and the short ones.
    pub(super) fn lists(&self) -> (Lists, Lists) {
        let mut retired: Vec<_> = self.members().filter(|pod| !pod.is_active()).collect();
        retired.sort_by_key(|pod| pod.retired_after);
        let mut gone = retired.clone();
        gone.retain(|pod| matches!(pod.departure, Some(Departure::Gone(_) | Departure::GivenUp)));
        // The loss of a pod whose ranks had already left the epoch fails no call.
        gone.sort_by_key(|pod| pod.report.standing != Standing::Working);
        let with_reason =
            |pod: &&Pod| Some((pod.member.index, pod.departure.as_ref()?.reason().to_owned()));
        let whole = Lists {
            gone: gone.iter().filter_map(with_reason).collect(),
            retired: retired.iter().map(|pod| pod.member.index).collect(),
            waiting_for: self.waiting_for(),
            waits_for_many: false,
        };

        let awaited = self.few_of(&whole.waiting_for);
        let waits_for_many = awaited.is_none();
        let waiting_for = awaited.unwrap_or_default();
        // A timeout must not blame a retired pod for never having called regroup.
        let (first, later) = whole.retired.split_at(whole.retired.len().min(LISTED_PODS));
        let retired = first.iter().chain(later.iter().filter(|pod| waiting_for.contains(pod)));
        let short = Lists {
            gone: whole.gone.iter().take(LISTED_PODS).cloned().collect(),
            retired: retired.copied().collect(),
            waiting_for,
            waits_for_many,
        };
        (whole, short)
    }

    /// Whether the job is between two epochs. Joiners alone do not make it so.
    fn is_regrouping(&self) -> bool {
        let current = self.epoch();
        let moves_on = |pod: &Pod| {
            pod.current_report(current).is_some_and(|report| {
                matches!(report.standing, Standing::Ready | Standing::Starting)
            })
        };
        let mut members = self.members().filter(|pod| pod.is_active()).peekable();
        members.peek().is_none() || members.any(moves_on)
    }

    /// The pods that the next epoch waits for. A running job lists none, so it causes no traffic.
    fn waiting_for(&self) -> Vec<PodIndex> {
        if !self.is_regrouping() {
            return Vec::new();
        }
        let current = self.epoch();
        let candidates = self.candidates();
        let members = self.members().filter(|pod| pod.is_active() && !pod.is_ready(current));
        let mut lagging: BTreeSet<_> = members.map(|pod| pod.member.index).collect();
        let is_ready =
            |index: &PodIndex| candidates.get(index).is_some_and(|pod| pod.is_ready(current));
        if lagging.is_empty() || !self.shape.is_enough(candidates.keys().copied()) {
            lagging.extend(self.shape.indexes().filter(|index| !is_ready(index)));
        }
        lagging.into_iter().collect()
    }

    /// The awaited pods that a timeout should name, or `None` if there are too many.
    fn few_of(&self, awaited: &[PodIndex]) -> Option<Vec<PodIndex>> {
        if awaited.len() <= LISTED_PODS {
            return Some(awaited.to_vec());
        }
        // When one pod is late, the others' regroups time out, and they are awaited too.
        let current = Some(self.epoch());
        let has_asked = self.members().filter(|pod| pod.is_active() && pod.was_ready_in == current);
        let has_asked: BTreeSet<_> = has_asked.map(|pod| pod.member.index).collect();
        let absent: Vec<_> =
            awaited.iter().copied().filter(|pod| !has_asked.contains(pod)).collect();
        (1..=LISTED_PODS).contains(&absent.len()).then_some(absent)
    }

    /// The pods that a timeout of `regroup` would have named, if they had not been so many.
    pub(super) fn unnamed_suspects(&self) -> BTreeSet<PodIndex> {
        let current = self.epoch();
        let witnesses = self.members().filter(|pod| pod.is_active() && pod.streams > 0);
        let mut reports = witnesses.filter_map(|pod| pod.current_report(current));
        if reports.any(|report| report.suspects_awaited) {
            self.waiting_for().into_iter().collect()
        } else {
            BTreeSet::new()
        }
    }
}
