//! Which pods go on when some cannot reach each other.
//!
//! Each pod reports only on the pods that it has links to. So pods are first grouped by who hears
//! whom, which separates the sides of a partition. Then pods are removed from each side until it
//! has no broken link. Finding the largest such set is hard in general, but this does find it for a
//! partition and for a single broken link.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use paceline_core::PodIndex;
use paceline_protocol::roster::Report;

type Graph = BTreeMap<PodIndex, BTreeSet<PodIndex>>;

/// The pods to leave out. `worth` says how many of a set could form an epoch.
pub fn cut_off(
    reports: &BTreeMap<PodIndex, &Report>,
    worth: impl Fn(&BTreeSet<PodIndex>) -> usize,
) -> BTreeSet<PodIndex> {
    let broken = graph(reports, |report| &report.silent);
    if broken.is_empty() {
        return BTreeSet::new();
    }
    let working = graph(reports, |report| &report.heard);
    let all: BTreeSet<_> = reports.keys().copied().collect();
    let mut unseen = all.clone();
    let mut sets = Vec::new();
    while let Some(first) = unseen.pop_first() {
        let mut side = BTreeSet::from([first]);
        let mut frontier = vec![first];
        while let Some(pod) = frontier.pop() {
            let next = working.get(&pod).into_iter().flatten();
            frontier.extend(next.filter(|pod| unseen.remove(pod) && side.insert(**pod)));
        }
        sets.push(without_broken_links(side, &broken));
    }
    let best = sets.into_iter().max_by_key(|set| (worth(set), Reverse(set.first().copied())));
    &all - &best.unwrap_or_default()
}

fn graph(
    reports: &BTreeMap<PodIndex, &Report>,
    edges: impl Fn(&Report) -> &Vec<PodIndex>,
) -> Graph {
    let mut graph = Graph::new();
    for (&pod, report) in reports {
        for &other in edges(report).iter().filter(|other| reports.contains_key(other)) {
            graph.entry(pod).or_default().insert(other);
            graph.entry(other).or_default().insert(pod);
        }
    }
    graph
}

/// Removes the pod with the most broken links, and on a tie the highest, until there are none.
fn without_broken_links(mut pods: BTreeSet<PodIndex>, broken: &Graph) -> BTreeSet<PodIndex> {
    loop {
        let inside = broken.iter().filter(|(pod, _)| pods.contains(pod));
        match inside.map(|(pod, others)| (others.intersection(&pods).count(), *pod)).max() {
            Some((1.., worst)) => pods.remove(&worst),
            _ => return pods,
        };
    }
}
