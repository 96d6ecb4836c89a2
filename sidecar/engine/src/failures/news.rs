//! What one epoch remembers of failure reports and departures, so that each is passed on once.
//!
//! Every rank departs in the end, so telling every pod of each would cost too much. A pod tells its
//! contacts of its own ranks, and only those of the first few pods are flooded. Any other pod
//! learns of a departure once one of its calls depends on it.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use paceline_core::{PodIndex, Rank};
use paceline_protocol::{
    GroupId,
    peer::{Departure, Manner},
    roster::Roster,
};

/// For how many pods a pod floods departures in one epoch.
const FLOODED_PODS: usize = 8;
/// How many of its own ranks' closes a pod remembers, for pods that still wait in those groups.
const CLOSES: usize = 1024;

#[derive(Default)]
pub struct News {
    has_relayed_failure: bool,
    /// By pod: each rank, and whether it exited or regrouped.
    flooded: BTreeMap<PodIndex, BTreeSet<(Rank, bool)>>,
    exited: BTreeMap<PodIndex, BTreeSet<Rank>>,
    closes: VecDeque<Arc<Departure>>,
}

impl News {
    /// Returns true the first time.
    pub fn relays_failure(&mut self) -> bool {
        !std::mem::replace(&mut self.has_relayed_failure, true)
    }

    /// Returns true if the departure is to be passed on to the neighbours.
    pub fn floods(&mut self, roster: &Roster, departure: &Departure) -> bool {
        let (pod, manner) = (roster.home(departure.rank).index, departure.manner);
        manner != Manner::Closed
            && (self.flooded.len() < FLOODED_PODS || self.flooded.contains_key(&pod))
            && self.flooded.entry(pod).or_default().insert((departure.rank, manner.is_final()))
    }

    /// Notes that a rank has exited cleanly. Returns its pod, if that has no other rank left.
    pub fn note_exit(&mut self, roster: &Roster, rank: Rank) -> Option<PodIndex> {
        let pod = roster.home(rank).index;
        let ranks = self.exited.entry(pod).or_default();
        ranks.insert(rank);
        (ranks.len() as u32 == roster.ranks_per_pod).then_some(pod)
    }

    pub fn has_exits(&self) -> bool {
        !self.exited.is_empty()
    }

    pub fn note_close(&mut self, departure: Arc<Departure>) {
        if self.closes.len() == CLOSES {
            self.closes.pop_front();
        }
        self.closes.push_back(departure);
    }

    pub fn closes_of(&self, id: GroupId) -> impl Iterator<Item = &Arc<Departure>> {
        self.closes.iter().filter(move |close| close.tallies.iter().any(|of| of.group == id.base()))
    }
}
