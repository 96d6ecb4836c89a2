//! Acts on the passing of time: on pods that are silent, and on calls that wait or have timed out.

use std::{collections::BTreeSet, time::Duration};

use paceline_core::PodIndex;
use paceline_protocol::{
    GroupId, Seq,
    peer::{Body, Gossip, StatusMessage},
};

use super::World;
use crate::{
    calls::Clients,
    failures::{
        detection::Detector,
        status_query::{Overdue, StatusQuery, overdue, status_of},
        wording::{self, Loss},
    },
    peers::{Peers, contacts::BEAT},
};

/// The most status queries of other pods that this one takes part in at a time.
const QUERIES: usize = 1024;

impl World {
    /// Aborts the epoch because these pods are lost. That is skipped if all of their ranks, or all
    /// of this pod's, have already exited cleanly.
    pub fn lose_pods(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        pods: &[PodIndex],
        cause: &str,
    ) {
        let ranks = self.roster.ranks_of_all(pods.iter().filter(|pod| !peers.has_left(**pod)));
        if !ranks.is_empty() && !peers.has_left(peers.pod()) {
            self.abort(clients, peers, wording::lost(&self.roster, ranks, cause));
        }
    }

    /// Notes that the coordinator knows a silent pod to have finished. That pod has delivered all
    /// that it sent, so a call that still waits for it cannot end.
    pub fn finish_pod(&mut self, peers: &mut Peers, pod: PodIndex) {
        if !peers.has_left(pod) && pod != peers.pod() && self.roster.member(pod).is_some() {
            self.roster.ranks_of(pod).iter().for_each(|rank| {
                self.news.note_exit(&self.roster, rank);
            });
            self.finished_unseen.insert(pod);
            peers.set_left(pod);
        }
    }

    /// Sends heartbeats and acts on silence. `retired` are pods that the coordinator knows to be
    /// out of the job.
    ///
    /// Heartbeats go on after the epoch has failed, so that a second loss is noticed and does not
    /// delay the next epoch.
    pub fn beat(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        detector: &mut Detector,
        retired: &[PodIndex],
    ) {
        let has_failed = self.fault.is_some();
        let is_done = peers.has_left(peers.pod());
        let is_out = |pod: &PodIndex| {
            is_done || peers.has_left(*pod) || (has_failed && retired.contains(pod))
        };
        let out: BTreeSet<_> =
            peers.contacts().those(|_| true).into_iter().filter(is_out).collect();
        detector.beat(peers, |pod| out.contains(&pod));
        self.run_queries(clients, peers, detector);
        if self.fault.is_some() {
            return;
        }
        let Some(silence) = detector.silence(peers.contacts()) else {
            detector.send_probes(peers);
            return self.ping_awaited(clients, peers);
        };
        match wording::loss(&self.roster, peers.pod(), silence) {
            Loss::Pods(pods, cause) => self.lose_pods(clients, peers, &pods, &cause),
            Loss::Link(fault) => self.abort(clients, peers, fault),
            Loss::Isolated { here, elsewhere } => {
                // Pods that it has not tried may be reachable, and are not told to blame it.
                let report = Gossip::FailureReport { group: None, fault: elsewhere };
                peers.tell_contacts(&Body::Gossip(report));
                self.fail(clients, peers, &here);
            }
        }
    }

    /// Pings the pods that calls have been waiting for, which may know that they wait in vain.
    fn ping_awaited(&mut self, clients: &mut Clients, peers: &mut Peers) {
        let mut doomed = Vec::new();
        for (id, group) in &mut self.groups {
            for pod in group.awaited_pods(|open| clients.now() >= open.began() + BEAT) {
                peers.send(pod, Body::Ping(Some(*id)));
                if self.finished_unseen.contains(&pod) {
                    doomed.push((*id, pod));
                }
            }
        }
        for (id, pod) in doomed {
            self.act(clients, peers, id, |group, clients, _| group.stop_waiting_for(clients, pod));
        }
        for ((id, _), query) in &self.queries {
            let awaited = self.groups.get(id).map(|group| query.awaited(group));
            peers.send_to_all(awaited.unwrap_or_default(), &Body::Ping(None));
        }
    }

    /// Acts on calls that have timed out. A send or a receive fails its group at once. A collective
    /// first starts a status query, to find out which ranks are to blame.
    pub fn expire(&mut self, clients: &mut Clients, peers: &mut Peers, detector: &Detector) {
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            let Some(group) = self.groups.get(&id) else { continue };
            if let Some(fault) = group.stalled_message(clients) {
                self.abort_group(clients, peers, id, fault);
            } else if let Some(Overdue { seq, timeout, .. }) = overdue(group, clients.now()) {
                self.join_query(clients, peers, detector, (id, seq), timeout);
            }
        }
        self.run_queries(clients, peers, detector);
    }

    fn join_query(
        &mut self,
        clients: &Clients,
        peers: &mut Peers,
        detector: &Detector,
        key @ (id, seq): (GroupId, Seq),
        waited: Duration,
    ) {
        if let Some(group) = self.groups.get(&id).filter(|_| !self.queries.contains_key(&key)) {
            let reply = status_of(clients, group, (seq, waited), self.groups());
            let query = StatusQuery::join(
                peers,
                group,
                (seq, waited),
                reply,
                (clients.now(), detector.answer_time()),
            );
            self.queries.insert(key, query);
        }
    }

    pub(super) fn status_message(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        detector: &Detector,
        (from, message): (PodIndex, StatusMessage),
        key @ (id, _): (GroupId, Seq),
    ) {
        // If no local rank has used the group yet, this sets it up to report them as absent.
        let is_usable = self.group(id).is_some_and(|group| group.fault().is_none());
        if let StatusMessage::Query(waited) = message
            && is_usable
            && self.queries.len() < QUERIES
        {
            self.join_query(clients, peers, detector, key, waited);
        }
        if let Some((query, group)) = self.queries.get_mut(&key).zip(self.groups.get(&id)) {
            query.receive(peers, group, from, message);
            self.conclude_query(clients, peers, key);
        }
    }

    fn run_queries(&mut self, clients: &mut Clients, peers: &mut Peers, detector: &Detector) {
        let now = clients.now();
        for key in self.queries.keys().copied().collect::<Vec<_>>() {
            if let Some((query, group)) = self.queries.get_mut(&key).zip(self.groups.get(&key.0)) {
                let mut mute = query.awaited(group);
                mute.retain(|pod| detector.is_mute(peers.contacts(), *pod));
                query.tick(peers, group, now, &mute);
                self.conclude_query(clients, peers, key);
            }
        }
        let is_usable = |id| self.groups.get(id).is_some_and(|group| group.fault().is_none());
        let ended =
            self.queries.iter().filter(|((id, _), query)| query.is_over(now) || !is_usable(id));
        for key in ended.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.queries.remove(&key);
        }
    }

    /// Only a pod whose own call has timed out, and still waits, fails the group.
    fn conclude_query(&mut self, clients: &mut Clients, peers: &mut Peers, key: (GroupId, Seq)) {
        if let Some((query, group)) = self.queries.get(&key).zip(self.groups.get(&key.0))
            && let Some(fault) = query.failure_report(clients.now(), group)
        {
            self.abort_group(clients, peers, key.0, fault);
        }
    }
}
