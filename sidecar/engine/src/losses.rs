//! Verdicts on other pods: heartbeats, probes, and connections that end.

use std::time::Duration;

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{
    Epoch, Fault, FaultKind,
    peer::{Body, Fact},
};

use crate::{
    contacts::Silence,
    context::{Breach, Context},
    world::World,
};

impl World {
    /// Heartbeats go on after a verdict, so that a second loss cannot hold up the regrouping.
    /// `retired` are the pods that the coordinator knows to be out.
    pub fn beat(&mut self, cx: &mut Context, peer_timeout: Duration, retired: &[PodIndex]) {
        let (overlay, has_verdict) = (&self.overlay, self.fault.is_some());
        let done = overlay.has_left(cx.pod);
        cx.contacts
            .beat(|pod| !(done || overlay.has_left(pod) || has_verdict && retired.contains(&pod)));
        cx.contacts.pods().into_iter().for_each(|pod| cx.send(pod, Body::Heartbeat));
        if has_verdict {
            return;
        }
        match cx.contacts.verdict() {
            Some(silence) => self.judge_silence(cx, silence, peer_timeout),
            None => {
                let probes = cx.contacts.probes();
                probes.into_iter().for_each(|(pod, about)| cx.send(pod, Body::Probe(about)));
            }
        }
    }

    /// A pod that is not in contact is greeted, so that the next probe can be answered.
    pub fn answer_probe(&self, cx: &mut Context, from: PodIndex, about: PodIndex) {
        if cx.contacts.hears(about) {
            cx.send(from, Body::Sighting(about));
        } else if about != cx.pod && self.roster.member(about).is_some() {
            cx.send(about, Body::Heartbeat);
        }
    }

    fn judge_silence(&mut self, cx: &mut Context, silence: Silence, time: Duration) {
        let roster = self.roster.clone();
        let (own, observer) =
            (roster.ranks_of(cx.pod), roster.member(cx.pod).map_or("", |pod| &pod.name));
        let unheard = format!("pod {observer} has heard nothing from there for {time:?}");
        let advice = if cx.epoch == Epoch(1) && !cx.contacts.has_heard_anyone() {
            "; it has never heard another pod, though it reaches the coordinator, so a NetworkPolicy, \
             a service mesh or a firewall may block them: allow all ports, or if only UDP is blocked, choose the transport tcp"
        } else {
            ""
        };
        let unheard = format!("{unheard}{advice}");
        match silence {
            Silence::Pods(pods) => {
                let cause = format!(
                    "{unheard}; check that the pod and its node run, and that other pods can reach it"
                );
                self.lose_pods(cx, &pods, &cause);
            }
            Silence::Link(other) => {
                let ends = [cx.pod.min(other), cx.pod.max(other)];
                let [first, second] = ends.map(|pod| roster.describe(&roster.ranks_of(pod)));
                let detail = format!(
                    "the link between {first} and {second} is broken: it has been silent for {time:?}, \
                     though other pods hear both; check the network and its policies between the two"
                );
                self.condemn(
                    cx,
                    Fault::new(FaultKind::PeerLost, roster.ranks_of_all(&ends), detail),
                );
            }
            Silence::Everyone(pods) => {
                // If the others get this, they are alive, and the fault is here.
                let detail = format!(
                    "lost {}: it has heard no other pod for {time:?}; check that they can reach it",
                    roster.describe(&own)
                );
                let fault = Fault::new(FaultKind::PeerLost, own, detail);
                self.overlay.announce(cx, &Fact::Verdict { group: None, fault });
                let cause = format!(
                    "{unheard}, nor from any other pod; check their nodes, and this pod's own network"
                );
                self.fail(cx, &self.loss(roster.ranks_of_all(&pods), &cause));
            }
        }
    }

    fn loss(&self, ranks: RankSet, cause: &str) -> Fault {
        let detail = format!("lost {}: {cause}", self.roster.describe(&ranks));
        Fault::new(FaultKind::PeerLost, ranks, detail)
    }

    /// Fails the epoch because of other pods, unless their ranks had all finished.
    pub fn lose_pods(&mut self, cx: &mut Context, pods: &[PodIndex], cause: &str) {
        let ranks =
            self.roster.ranks_of_all(pods.iter().filter(|pod| !self.overlay.has_left(**pod)));
        if !ranks.is_empty() && !self.overlay.has_left(cx.pod) {
            self.condemn(cx, self.loss(ranks, cause));
        }
    }

    pub fn breach(&mut self, cx: &mut Context, Breach(pod, what): Breach) {
        let ranks = self.roster.ranks_of(pod);
        let detail = format!("the sidecar of {} sent {what}", self.roster.describe(&ranks));
        self.condemn(cx, Fault::new(FaultKind::PeerLost, ranks, detail));
    }
}
