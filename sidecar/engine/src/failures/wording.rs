//! Describes lost pods and broken links for the user, and says which ranks are to blame.

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{Fault, FaultKind, roster::Roster};

use super::detection::{Extent, Silence};
use crate::peers::Violation;

/// What a silence means for the epoch.
pub enum Loss {
    /// These pods are lost, for this cause.
    Pods(Vec<PodIndex>, String),
    /// The link between two running pods is broken.
    Link(Fault),
    /// This pod hears nobody. Any pod that still gets a report from here is alive, so the report
    /// for the others blames this pod.
    Isolated { here: Fault, elsewhere: Fault },
}

pub fn loss(roster: &Roster, here: PodIndex, silence: Silence) -> Loss {
    let Silence { extent, time, had_worked } = silence;
    let observer = roster.member(here).map_or("", |pod| &pod.name);
    let advice = if had_worked {
        ""
    } else {
        "; no connection has opened, so a NetworkPolicy, a service mesh or a firewall may \
         block it: allow all ports, or if only UDP is blocked, choose the transport tcp"
    };
    let unheard = format!("pod {observer} has heard nothing from there for {time:?}{advice}");
    match extent {
        Extent::Pods(pods) => {
            let cause = format!(
                "{unheard}; check that the pod and its node run, and that other pods can reach it"
            );
            Loss::Pods(pods, cause)
        }
        Extent::Link(other) => {
            let ends = [here.min(other), here.max(other)];
            let [first, second] = ends.map(|pod| roster.describe(&roster.ranks_of(pod)));
            let detail = format!(
                "the link between {first} and {second} is broken: it has been silent for {time:?}, \
                 though other pods hear both; check the network and its policies between the two"
            );
            Loss::Link(Fault::new(FaultKind::PeerLost, roster.ranks_of_all(&ends), detail))
        }
        Extent::Everyone { pods, hears_coordinator } => {
            let own_cause = format!(
                "it has heard no other pod for {time:?}{advice}; check that they can reach it"
            );
            let elsewhere = lost(roster, roster.ranks_of(here), &own_cause);
            // Unless all others are silent and the coordinator is not, nobody is known to be lost.
            let here = if !hears_coordinator || pods.len() + 1 < roster.members.len() {
                let nor = if hears_coordinator { "" } else { ", nor the coordinator" };
                let detail = format!(
                    "pod {observer} has heard none of its neighbours for {time:?}{nor}{advice}; check \
                     its own network, and then the other pods' nodes"
                );
                Fault::new(FaultKind::PeerLost, RankSet::default(), detail)
            } else {
                let cause = format!(
                    "{unheard}, nor from any other pod; check their nodes, and this pod's own network"
                );
                lost(roster, roster.ranks_of_all(&pods), &cause)
            };
            Loss::Isolated { here, elsewhere }
        }
    }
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
