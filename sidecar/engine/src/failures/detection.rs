//! Detecting lost pods and broken links, and describing them for the user.

use std::time::Duration;

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{Epoch, Fault, FaultKind, peer::Body, roster::Roster};

use crate::peers::{Peers, Violation, contacts::Silence};

/// What a silence means for the epoch.
pub enum Loss {
    /// These pods are lost, for this cause.
    Pods(Vec<PodIndex>, String),
    /// The link between two running pods is broken.
    Link(Fault),
    /// This pod hears nobody. Its own ranks are told that the other pods are lost. Any pod that
    /// still gets a report from here is alive, so the report blames this pod instead.
    Isolated { here: Fault, elsewhere: Fault },
}

/// Counts a beat, and sends a heartbeat to each pod that this one has exchanged frames with and
/// still watches.
pub fn send_heartbeats(peers: &mut Peers, is_watched: impl Fn(PodIndex) -> bool) {
    peers.contacts_mut().beat(is_watched);
    for pod in peers.contacts().pods() {
        peers.send(pod, Body::Heartbeat);
    }
}

/// Asks other pods whether they hear the pods that have fallen silent here.
pub fn send_probes(peers: &mut Peers) {
    for (prober, silent) in peers.contacts().probes() {
        peers.send(prober, Body::Probe(silent));
    }
}

/// If this pod does not hear the pod in question, it sends that one a heartbeat. That puts the two
/// in contact, so that the next probe can be answered.
pub fn answer_probe(peers: &mut Peers, roster: &Roster, from: PodIndex, about: PodIndex) {
    if peers.contacts().hears(about) {
        peers.send(from, Body::ProbeAck(about));
    } else if about != peers.pod() && roster.member(about).is_some() {
        peers.send(about, Body::Heartbeat);
    }
}

/// Says what is lost, once a pod has been silent for the peer timeout `time`.
pub fn find_loss(peers: &Peers, roster: &Roster, time: Duration) -> Option<Loss> {
    let silence = peers.contacts().silence()?;
    let here = peers.pod();
    let observer = roster.member(here).map_or("", |pod| &pod.name);
    let advice = if peers.epoch() == Epoch(1) && !peers.contacts().has_heard_anyone() {
        "; it has never heard another pod, though it reaches the coordinator, so a NetworkPolicy, \
         a service mesh or a firewall may block them: allow all ports, or if only UDP is blocked, \
         choose the transport tcp"
    } else {
        ""
    };
    let unheard = format!("pod {observer} has heard nothing from there for {time:?}{advice}");
    Some(match silence {
        Silence::Pods(pods) => {
            let cause = format!(
                "{unheard}; check that the pod and its node run, and that other pods can reach it"
            );
            Loss::Pods(pods, cause)
        }
        Silence::Link(other) => {
            let ends = [here.min(other), here.max(other)];
            let [first, second] = ends.map(|pod| roster.describe(&roster.ranks_of(pod)));
            let detail = format!(
                "the link between {first} and {second} is broken: it has been silent for {time:?}, \
                 though other pods hear both; check the network and its policies between the two"
            );
            Loss::Link(Fault::new(FaultKind::PeerLost, roster.ranks_of_all(&ends), detail))
        }
        Silence::Everyone(pods) => {
            let their_cause = format!(
                "{unheard}, nor from any other pod; check their nodes, and this pod's own network"
            );
            let own_cause =
                format!("it has heard no other pod for {time:?}; check that they can reach it");
            Loss::Isolated {
                here: lost(roster, roster.ranks_of_all(&pods), &their_cause),
                elsewhere: lost(roster, roster.ranks_of(here), &own_cause),
            }
        }
    })
}

pub fn lost(roster: &Roster, ranks: RankSet, cause: &str) -> Fault {
    let detail = format!("lost {}: {cause}", roster.describe(&ranks));
    Fault::new(FaultKind::PeerLost, ranks, detail)
}

pub fn violated(roster: &Roster, Violation(pod, what): Violation) -> Fault {
    let ranks = roster.ranks_of(pod);
    let detail = format!("the sidecar of {} sent {what}", roster.describe(&ranks));
    Fault::new(FaultKind::PeerLost, ranks, detail)
}
