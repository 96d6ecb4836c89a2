//! The gossip overlay: which pods pass failure reports to each other, and exchange heartbeats.
//!
//! A pod's *neighbours* are those whose position differs from its own in one bit, and the two on
//! either side of it in the ring. Collectives use the same pairs, so the overlay needs few
//! connections of its own. Each pod is a neighbour of its neighbours, and in a small group, of all.

use paceline_core::PodIndex;

use crate::groups::Members;

const RING_REACH: usize = 2;
const SMALL_GROUP_PODS: usize = 8;

/// The place of one pod among those of a group.
pub struct Overlay<'a> {
    pods: &'a [PodIndex],
    here: usize,
}

impl<'a> Overlay<'a> {
    pub fn of(members: &'a Members) -> Self {
        let placement = &members.placement;
        Self { pods: placement.pods(), here: placement.position(members.pod) as usize }
    }

    fn bits(&self) -> impl Iterator<Item = usize> {
        (0..).map(|bit| 1 << bit).take_while(|bit| *bit < self.pods.len())
    }

    pub fn neighbours(&self) -> Vec<PodIndex> {
        let (here, len) = (self.here, self.pods.len());
        let reach = if len <= SMALL_GROUP_PODS { len / 2 } else { RING_REACH };
        let ring = (1..=reach).flat_map(|step| [here + step, here + len - step]);
        let places = self.bits().map(|bit| here ^ bit).chain(ring.map(|place| place % len));
        let others = places.filter(|place| *place != here);
        let mut pods: Vec<_> = others.filter_map(|place| self.pods.get(place).copied()).collect();
        pods.sort_unstable();
        pods.dedup();
        pods
    }

    /// In a binomial tree of neighbours. The pods of a subtree are consecutive.
    pub fn parent(&self) -> Option<PodIndex> {
        Some(self.pods[self.here & self.here.checked_sub(1)?])
    }

    pub fn children(&self) -> Vec<PodIndex> {
        let below = self.bits().take_while(|bit| self.here & bit == 0);
        below.filter_map(|bit| self.pods.get(self.here + bit).copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_mutual_and_the_tree_reaches_every_pod_through_them() {
        for len in 1..70 {
            let pods: Vec<_> = (0..len).map(|place| PodIndex(3 * place + 1)).collect();
            let at =
                |pod: PodIndex| Overlay { pods: &pods, here: pods.binary_search(&pod).unwrap() };
            let mut reached = vec![pods[0]];
            for &pod in &pods {
                let neighbours = at(pod).neighbours();
                assert!(neighbours.len() >= 4.min(pods.len() - 1) && !neighbours.contains(&pod));
                assert!(neighbours.iter().all(|other| at(*other).neighbours().contains(&pod)));
                for child in at(pod).children() {
                    assert!(neighbours.contains(&child) && at(child).parent() == Some(pod));
                    reached.push(child);
                }
            }
            reached.sort_unstable();
            assert_eq!((&reached, at(pods[0]).parent()), (&pods, None));
        }
    }
}
