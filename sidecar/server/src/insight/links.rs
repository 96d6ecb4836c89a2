//! Links that are slow, lossy or blocked.

use std::collections::BTreeMap;

use paceline_core::PodIndex;
use paceline_protocol::{
    insight::{Finding, FindingKind, LinkState},
    roster::Roster,
};

/// The most findings of one kind.
const NAMED: usize = 8;
const SLOW_RTT_SECONDS: f64 = 0.01;
/// How many times the usual round trip a slow one takes.
const SLOWER: f64 = 4.0;
/// Congestion control alone loses about 0.6% on a full link with a short queue.
const LOSSY: f64 = 0.008;
const FEWEST_LOSSES: u64 = 10;
/// The search for an MTU stops within this of the true one.
const MTU_SLACK_BYTES: u32 = 40;

/// `None` if it is not known yet.
pub fn rtt_seconds(link: &LinkState) -> Option<f64> {
    (link.failure.is_none() && !link.is_rtt_provisional).then_some(link.rtt_seconds)
}

pub fn loss(link: &LinkState) -> f64 {
    link.lost_packets as f64 / link.sent_packets.max(1) as f64
}

pub fn is_lossy(link: &LinkState) -> bool {
    link.lost_packets >= FEWEST_LOSSES && loss(link) >= LOSSY
}

/// One finding for each pair of pods of which `fault` says something. That completes "the link ...".
fn name(
    roster: &Roster,
    links: &[LinkState],
    kind: FindingKind,
    fault: impl Fn(&LinkState) -> Option<String>,
) -> Vec<Finding> {
    let pairs = links.iter().filter_map(|link| {
        Some(([link.from.min(link.to), link.from.max(link.to)], (link, fault(link)?)))
    });
    let describe = |(ends, (link, fault)): ([PodIndex; 2], (&LinkState, String))| {
        let [from, to] = [link.from, link.to].map(|pod| roster.describe(&roster.ranks_of(pod)));
        Finding::new(
            kind,
            &roster.ranks_of_all(&ends),
            format!("the link from {from} to {to} {fault}"),
        )
    };
    pairs.collect::<BTreeMap<_, _>>().into_iter().take(NAMED).map(describe).collect()
}

pub fn judge(roster: &Roster, links: &[LinkState]) -> Vec<Finding> {
    let mut rtts: Vec<f64> = links.iter().filter_map(rtt_seconds).collect();
    rtts.sort_by(f64::total_cmp);
    // If all links are equally slow, none is reported. Two pods have no other link to compare with.
    let usual =
        rtts.get(rtts.len() / 4).filter(|_| roster.members.len() > 2).copied().unwrap_or(0.0);
    let blocked = name(roster, links, FindingKind::Unreachable, |link| {
        Some(format!(
            "cannot connect ({}). Both pods reach the coordinator, so a NetworkPolicy, a service mesh or a \
             firewall may block it: allow all ports between the job's pods, or if only UDP is blocked, \
             set the transport to tcp",
            link.failure.as_ref()?
        ))
    });
    let slow = name(roster, links, FindingKind::SlowLink, |link| {
        let ms = rtt_seconds(link)? * 1e3;
        let is_slow = link.rtt_seconds > SLOW_RTT_SECONDS.max(SLOWER * usual);
        is_slow.then(|| format!("has a round trip of {ms:.0} ms, and every call is delayed by at least half of that; place the pods closer together"))
    });
    let lossy = name(roster, links, FindingKind::LossyLink, |link| {
        let percent = loss(link) * 100.0;
        is_lossy(link).then(|| format!("loses {percent:.1}% of its packets; check the nodes' network interfaces, and look for other traffic on the same path"))
    });
    [blocked, slow, lossy].concat()
}

pub fn advise(roster: &Roster, links: &[LinkState]) -> Vec<Finding> {
    name(roster, links, FindingKind::PathMtu, |link| {
        let (path, interface) = link
            .mtus
            .filter(|(path, interface)| path.saturating_add(MTU_SLACK_BYTES) < *interface)?;
        Some(format!(
            "carries packets of only about {path} bytes, but the interface's MTU is {interface}; raise the MTU \
             of the network between the nodes, or lower the interface's MTU in the network plugin"
        ))
    })
}
