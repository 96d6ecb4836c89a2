//! Spreads failure reports and departures, and acts on those that arrive.

use std::sync::Arc;

use paceline_core::{PodIndex, Rank};
use paceline_protocol::{
    Fault, GroupId,
    peer::{Body, Departure, Gossip, Manner, Tally, wire_bytes},
};

use super::{Deferred, World};
use crate::{
    calls::Clients,
    failures::{Overlay, wording},
    groups::GroupError,
    peers::{Peers, Violation},
};

impl World {
    /// Acts on a message from `from`, which may be this pod, and passes it on if it is new.
    pub(super) fn apply(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        from: PodIndex,
        gossip: Gossip,
    ) {
        let about_unknown_groups = match gossip {
            Gossip::FailureReport { group: None, fault } => {
                self.relay_failure(peers, &fault);
                return self.fail(clients, peers, &fault);
            }
            Gossip::FailureReport { group: Some(id), fault } if self.group(id).is_some() => {
                return self.abort_group(clients, peers, id, fault);
            }
            Gossip::FailureReport { .. } => Some(gossip),
            Gossip::Departure(departure) => {
                self.note_departure(peers, from, &departure);
                self.apply_departure(clients, peers, departure).map(Gossip::Departure)
            }
        };
        if let Some(gossip) = about_unknown_groups.filter(|_| self.is_splitting()) {
            self.defer(clients, peers, from, wire_bytes(&gossip), Deferred::Gossip(gossip));
        }
    }

    fn relay_failure(&mut self, peers: &mut Peers, fault: &Fault) {
        if self.news.relays_failure() {
            peers.give_notice(Body::Gossip(Gossip::FailureReport {
                group: None,
                fault: fault.clone(),
            }));
        }
    }

    /// Fails a group in all of its pods, unless it has failed already.
    pub fn abort_group(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        id: GroupId,
        fault: Fault,
    ) {
        let Some(group) = self.groups.get(&id).filter(|group| group.fault().is_none()) else {
            return;
        };
        let neighbours = Overlay::of(&group.members).neighbours();
        let report = Gossip::FailureReport { group: Some(id), fault: fault.clone() };
        peers.send_to_all(neighbours, &Body::Gossip(report));
        self.act(clients, peers, id, |_, _, _| Err(GroupError::SeenByAll(fault)));
    }

    /// Fails every group in this pod, without telling the other pods.
    pub fn fail(&mut self, clients: &mut Clients, peers: &mut Peers, fault: &Fault) {
        let fault = self.fault.get_or_insert_with(|| fault.clone());
        for group in self.groups.values_mut() {
            group.fail(clients, peers, fault);
        }
        self.deferred.clear();
    }

    /// Fails the epoch in all pods, unless it has failed already.
    pub fn abort(&mut self, clients: &mut Clients, peers: &mut Peers, fault: Fault) {
        if self.fault.is_none() {
            self.relay_failure(peers, &fault);
            self.fail(clients, peers, &fault);
        }
    }

    pub fn report_violation(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        violation: Violation,
    ) {
        self.abort(clients, peers, wording::violated(&self.roster, violation));
    }

    /// Announces that a local rank will make no more calls in any group.
    pub fn leave(&mut self, clients: &mut Clients, peers: &mut Peers, rank: Rank, manner: Manner) {
        let tallies = self.groups().filter_map(|group| group.tally(rank)).collect();
        self.depart(clients, peers, rank, manner, tallies);
    }

    pub(super) fn depart(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        rank: Rank,
        manner: Manner,
        tallies: Vec<Tally>,
    ) {
        if self.fault.is_some() {
            return;
        }
        let cause = clients.rank(self.roster.local_rank(rank)).last_fault.clone();
        let departure = Arc::new(Departure { rank, manner, cause, tallies });
        if manner == Manner::Closed {
            self.news.note_close(departure.clone());
        }
        let gossip = Gossip::Departure(departure);
        if manner.is_final() {
            peers.give_notice(Body::Gossip(gossip.clone()));
        } else {
            peers.tell_contacts(&Body::Gossip(gossip.clone()));
        }
        self.apply(clients, peers, peers.pod(), gossip);
    }

    fn note_departure(&mut self, peers: &mut Peers, from: PodIndex, departure: &Arc<Departure>) {
        if departure.manner.is_final()
            && let Some(pod) = self.news.note_exit(&self.roster, departure.rank)
        {
            peers.set_left(pod);
        }
        if self.news.floods(&self.roster, departure) && from != peers.pod() {
            let neighbours = peers.contacts().those(|contact| contact.is_neighbour);
            let others = neighbours.into_iter().filter(|pod| *pod != from);
            peers.send_to_all(others, &Body::Gossip(Gossip::Departure(departure.clone())));
        }
    }

    /// Returns the departure again if it is also about groups which this pod does not have.
    fn apply_departure(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        departure: Arc<Departure>,
    ) -> Option<Arc<Departure>> {
        let is_known = |tally: &&Tally| self.groups.contains_key(&tally.group.base());
        let mut known: Vec<_> = departure.tallies.iter().filter(is_known).cloned().collect();
        let has_unknown = known.len() < departure.tallies.len();
        // The rank's pod sends no tally for a group of a grouping that it never set up. The rank
        // has made no call in those, so they get an empty tally. Only a group's first tally counts.
        let families = known
            .iter()
            .filter(|tally| tally.group.part.is_none())
            .flat_map(|tally| self.family(tally.group));
        known.extend(families.map(Tally::empty).collect::<Vec<_>>());
        // Bases come last. A group that is set up after its base has seen the departure assumes
        // that the rank made no call in it.
        known.sort_by_key(|tally| tally.group.part.is_none());
        for tally in known {
            if self.group(tally.group).is_some() {
                self.act(clients, peers, tally.group, |group, clients, peers| {
                    group.depart(clients, peers, departure.clone(), tally);
                    Ok(())
                });
            }
        }
        has_unknown.then_some(departure)
    }

    /// Tells a pod that waits for this one in a group why it may be waiting in vain.
    pub(super) fn answer_waiter(&mut self, peers: &mut Peers, waiter: PodIndex, id: GroupId) {
        self.group(id);
        let answers = match self.groups.get(&id).map(|group| (group, group.fault())) {
            _ if self.fault.is_some() => Vec::new(),
            Some((_, Some(fault))) => {
                vec![Gossip::FailureReport { group: Some(id), fault: fault.clone() }]
            }
            Some((group, None)) => {
                group.local_departures().cloned().map(Gossip::Departure).collect()
            }
            None => self.news.closes_of(id).cloned().map(Gossip::Departure).collect(),
        };
        answers.into_iter().for_each(|gossip| peers.send(waiter, Body::Gossip(gossip)));
    }
}
