//! The gossip overlay of one epoch, which floods failure reports and departures to every pod.
//!
//! A pod's *neighbours* are the pods 1, 2, 4, ... places after it in the roster, skipping pods
//! whose ranks have all exited. A pod passes each new gossip message on to all of its neighbours.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use paceline_core::{PodIndex, Rank};
use paceline_protocol::{
    peer::{Body, Gossip, Manner},
    roster::Roster,
};

use crate::peers::Peers;

/// How many of one origin's gossip messages may overtake an earlier one.
const REORDERED_MESSAGES: usize = 4096;

/// The numbers of one origin's gossip messages that have been seen.
#[derive(Default)]
struct Seen {
    below: u64,
    above: BTreeSet<u64>,
}

impl Seen {
    fn insert(&mut self, number: u64) -> bool {
        let new = number >= self.below && self.above.insert(number);
        while let Some(&first) = self.above.first()
            && (first == self.below || self.above.len() > REORDERED_MESSAGES)
        {
            self.above.pop_first();
            self.below = first.saturating_add(1);
        }
        new
    }
}

pub struct Overlay {
    roster: Arc<Roster>,
    neighbours: BTreeSet<PodIndex>,
    exited: BTreeMap<PodIndex, BTreeSet<Rank>>,
    seen: BTreeMap<PodIndex, Seen>,
    /// The gossip messages that a new neighbour must be sent. The key is `None` for the failure
    /// report that aborted the epoch. Otherwise it is a rank, and whether that exited or regrouped.
    lasting: BTreeMap<Option<(Rank, bool)>, Body>,
}

impl Overlay {
    pub fn new(peers: &mut Peers, roster: Arc<Roster>) -> Self {
        let mut overlay = Self {
            roster,
            neighbours: BTreeSet::new(),
            exited: BTreeMap::new(),
            seen: BTreeMap::new(),
            lasting: BTreeMap::new(),
        };
        overlay.choose_neighbours(peers);
        overlay
    }

    /// Whether all of a pod's ranks have exited cleanly, so that its sidecar may go.
    pub fn has_left(&self, pod: PodIndex) -> bool {
        self.exited.get(&pod).is_some_and(|ranks| ranks.len() as u32 == self.roster.ranks_per_pod)
    }

    pub fn has_exits(&self) -> bool {
        !self.exited.is_empty()
    }

    fn choose_neighbours(&mut self, peers: &mut Peers) {
        let members = &self.roster.members;
        let Some(here) = self.roster.position(peers.pod()) else { return };
        let pod_at = |distance: usize| members[(here + distance) % members.len()].index;
        let distances = (0..).map(|bit| 1 << bit).take_while(|distance| *distance < members.len());
        let neighbours: BTreeSet<_> = distances
            .filter_map(|distance| {
                (distance..members.len()).map(pod_at).find(|pod| !self.has_left(*pod))
            })
            .collect();
        for &new in neighbours.difference(&self.neighbours) {
            peers.send(new, Body::Heartbeat);
            self.lasting.values().for_each(|body| peers.send(new, body.clone()));
        }
        self.neighbours = neighbours;
    }

    /// Floods a gossip message of this pod's own.
    pub fn announce(&mut self, peers: &mut Peers, gossip: &Gossip) {
        let origin = peers.pod();
        let number = self.seen.entry(peers.pod()).or_default().below;
        // An exit goes directly to every contact, which must learn of it before the link closes.
        if matches!(gossip, Gossip::Departure(departure) if departure.manner.is_final()) {
            for pod in peers.contacts().pods() {
                if !self.neighbours.contains(&pod) && !self.has_left(pod) {
                    peers.send(pod, Body::Gossip { origin, number, gossip: gossip.clone() });
                }
            }
        }
        self.relay(peers, origin, number, gossip);
    }

    /// Passes a gossip message on. Returns false, and does nothing, if it has been seen before.
    pub fn relay(
        &mut self,
        peers: &mut Peers,
        origin: PodIndex,
        number: u64,
        gossip: &Gossip,
    ) -> bool {
        if !self.seen.entry(origin).or_default().insert(number) {
            return false;
        }
        let body = Body::Gossip { origin, number, gossip: gossip.clone() };
        self.neighbours
            .iter()
            .filter(|pod| **pod != origin)
            .for_each(|pod| peers.send(*pod, body.clone()));
        match gossip {
            Gossip::FailureReport { group: None, .. } => {
                self.lasting.entry(None).or_insert(body);
            }
            Gossip::Departure(departure) if departure.manner != Manner::Closed => {
                let exited = departure.manner.is_final();
                self.lasting.insert(Some((departure.rank, exited)), body);
                if exited {
                    self.exited.entry(origin).or_default().insert(departure.rank);
                    if !self.has_left(peers.pod()) {
                        self.choose_neighbours(peers);
                    }
                }
            }
            _ => {}
        }
        true
    }
}
