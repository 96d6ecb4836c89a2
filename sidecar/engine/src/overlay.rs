//! The standing connections of an epoch, over which facts are flooded to every pod.
//!
//! A pod's *fingers* are the pods 1, 2, 4, ... places after it, passing over pods whose ranks have
//! all exited. Facts travel along fingers. Heartbeats go both ways between any two pods that have
//! been in contact.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use paceline_core::{PodIndex, Rank};
use paceline_protocol::{
    peer::{Body, Fact, Manner},
    roster::Roster,
};

use crate::context::Context;

/// Facts of one origin that may overtake an earlier one.
const REORDERED_FACTS: usize = 4096;

/// The numbers of one origin's facts that have been seen.
#[derive(Default)]
struct Seen {
    below: u64,
    above: BTreeSet<u64>,
}

impl Seen {
    fn insert(&mut self, number: u64) -> bool {
        let new = number >= self.below && self.above.insert(number);
        while let Some(&first) = self.above.first()
            && (first == self.below || self.above.len() > REORDERED_FACTS)
        {
            self.above.pop_first();
            self.below = first.saturating_add(1);
        }
        new
    }
}

pub struct Overlay {
    roster: Arc<Roster>,
    fingers: BTreeSet<PodIndex>,
    exited: BTreeMap<PodIndex, BTreeSet<Rank>>,
    seen: BTreeMap<PodIndex, Seen>,
    /// The facts that a new finger must be told: each rank's exit or regrouping, and the verdict.
    lasting: BTreeMap<Option<(Rank, bool)>, Body>,
}

impl Overlay {
    pub fn new(cx: &mut Context, roster: Arc<Roster>) -> Self {
        let (fingers, exited, seen, lasting) = Default::default();
        let mut overlay = Self { roster, fingers, exited, seen, lasting };
        overlay.point_fingers(cx);
        overlay
    }

    /// Whether all of a pod's ranks have exited cleanly, so that its sidecar may go.
    pub fn has_left(&self, pod: PodIndex) -> bool {
        self.exited.get(&pod).is_some_and(|ranks| ranks.len() as u32 == self.roster.ranks_per_pod)
    }

    fn point_fingers(&mut self, cx: &mut Context) {
        let (members, Some(here)) = (&self.roster.members, self.roster.position(cx.pod)) else {
            return;
        };
        let pod_at = |distance: usize| members[(here + distance) % members.len()].index;
        let distances = (0..).map(|bit| 1 << bit).take_while(|distance| *distance < members.len());
        let fingers: BTreeSet<_> = distances
            .filter_map(|distance| {
                (distance..members.len()).map(pod_at).find(|pod| !self.has_left(*pod))
            })
            .collect();
        for &new in fingers.difference(&self.fingers) {
            cx.send(new, Body::Heartbeat);
            self.lasting.values().for_each(|body| cx.send(new, body.clone()));
        }
        self.fingers = fingers;
    }

    /// Floods a fact of this pod's own.
    pub fn announce(&mut self, cx: &mut Context, fact: &Fact) {
        let (origin, number) = (cx.pod, self.seen.entry(cx.pod).or_default().below);
        // Every contact must hear of an exit from this pod itself, before it sees the link close.
        if matches!(fact, Fact::Departure(departure) if departure.manner.is_final()) {
            for pod in cx.contacts.pods() {
                if !self.fingers.contains(&pod) && !self.has_left(pod) {
                    cx.send(pod, Body::Fact { origin, number, fact: fact.clone() });
                }
            }
        }
        self.relay(cx, origin, number, fact);
    }

    /// Passes a fact on, and returns true, unless it has been seen before.
    pub fn relay(&mut self, cx: &mut Context, origin: PodIndex, number: u64, fact: &Fact) -> bool {
        if !self.seen.entry(origin).or_default().insert(number) {
            return false;
        }
        let body = Body::Fact { origin, number, fact: fact.clone() };
        self.fingers
            .iter()
            .filter(|pod| **pod != origin)
            .for_each(|pod| cx.send(*pod, body.clone()));
        match fact {
            Fact::Verdict { group: None, .. } => drop(self.lasting.entry(None).or_insert(body)),
            Fact::Departure(departure) if departure.manner != Manner::Closed => {
                let exited = departure.manner.is_final();
                self.lasting.insert(Some((departure.rank, exited)), body);
                if exited {
                    self.exited.entry(origin).or_default().insert(departure.rank);
                    if !self.has_left(cx.pod) {
                        self.point_fingers(cx);
                    }
                }
            }
            _ => {}
        }
        true
    }
}
