//! Checkpoints in the sidecars' memory: the calls that make them, and the rules that ranks share.
//!
//! Each rank writes its *part* of a checkpoint into an *area* of its sidecar, and has it copied to
//! the sidecar of its *keeper*. A rank has two *slots* of areas, and a checkpoint goes through
//! these steps:
//!
//! 1. The ranks gather their [`Whereabouts`] and choose [`keepers`]. Each has confirmed by then
//!    that its earlier collectives succeeded, so nothing is written unless all have.
//! 2. Each rank empties the list of [`Label`]s of the slot that the last safe checkpoint is not in.
//! 3. It fills the slot's areas, and lists the label of each only once that area is full.
//! 4. The ranks agree that all areas are full. The checkpoint is now *safe*, each rank says so in
//!    its labels, and the other slot is free.
//!
//! After a failure the ranks gather their labels, and [`newest_whole`] says what to restore.

use std::collections::BTreeMap;

use paceline_core::{ArraySpec, DType, Rank};
use serde::{Deserialize, Serialize};

/// Areas are bytes under a key, for one pod and local rank. Unlike saves they change in place, and
/// move between sidecars without any work by the ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Makes an area of this size, whose contents are unspecified. A size of 0 frees it.
    Reserve { key: String, bytes: u64 },
    /// A `Send` of some of an area's bytes.
    Send { key: String, offset: u64, bytes: u64, dst: Rank, tag: i64 },
    /// A `Recv` into the start of an area.
    Recv { key: String, bytes: u64, src: Rank, tag: i64 },
    /// From now on the job's ranks start again whenever its world changes.
    Resume(Resumption),
    /// Gives this pod's [`Whereabouts`], as an array.
    Locate,
    /// Gives the name of this pod's zone, as an array of bytes.
    Zone,
}

impl Call {
    pub fn key(&self) -> Option<&String> {
        match self {
            Self::Reserve { key, .. } | Self::Send { key, .. } | Self::Recv { key, .. } => {
                Some(key)
            }
            Self::Resume(_) | Self::Locate | Self::Zone => None,
        }
    }
}

/// How the ranks of a job that resumes from checkpoints are started again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resumption {
    Cold,
    /// From a process that has imported torch.
    Warm,
}

/// Where a rank runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Whereabouts {
    /// The position in the roster of its pod, or of the first of the pods that leave with it.
    pub pod: u64,
    /// The position of the first pod on the same node.
    pub node: u64,
    pub is_leaving: bool,
}

impl Whereabouts {
    pub fn array() -> ArraySpec {
        ArraySpec::new(DType::Int64, &[3])
    }

    pub fn to_words(self) -> [u64; 3] {
        [self.pod, self.node, self.is_leaving.into()]
    }

    pub fn from_words([pod, node, is_leaving]: [u64; 3]) -> Self {
        Self { pod, node, is_leaving: is_leaving != 0 }
    }
}

/// For each rank of the world, the rank that keeps the copy of its part.
///
/// That is the same local rank of another pod that stays, on another node if there is such a pod.
/// Unless one node has more than half of the pods, or some leave, each rank keeps one copy.
pub fn keepers(ranks: &[Whereabouts]) -> Vec<Option<Rank>> {
    // A pod's ranks may learn at different times that it leaves.
    let pod = |(at, ranks): (usize, &[Whereabouts])| Whereabouts {
        pod: at as u64,
        node: ranks[0].node,
        is_leaving: ranks.iter().any(|rank| rank.is_leaving),
    };
    let pods: Vec<_> = ranks.chunk_by(|a, b| a.pod == b.pod).enumerate().map(pod).collect();
    let mut staying: Vec<_> = pods.iter().filter(|pod| !pod.is_leaving).collect();
    staying.sort_by_key(|pod| (pod.node, pod.pod));
    let crowd = staying.chunk_by(|a, b| a.node == b.node).map(<[_]>::len).max().unwrap_or(0);
    let keeper = |own: &Whereabouts| {
        let place = staying.binary_search_by_key(&(own.node, own.pod), |pod| (pod.node, pod.pod));
        let shift = if crowd < staying.len() { crowd } else { 1 };
        let next = place.ok().map(|place| staying[(place + shift) % staying.len()]);
        if let Some(next) = next.filter(|next| next.node != own.node) {
            return Some(next.pod);
        }
        let turn = |pods: &[&Whereabouts]| {
            (place.unwrap_or(own.pod as usize).checked_rem(pods.len())).map(|at| pods[at].pod)
        };
        let elsewhere: Vec<_> =
            staying.iter().copied().filter(|pod| pod.node != own.node).collect();
        let nearby = next.map(|next| next.pod).or_else(|| turn(&staying));
        turn(&elsewhere).or(nearby).filter(|pod| *pod != own.pod)
    };
    let per_pod = ranks.len().checked_div(pods.len()).unwrap_or(0) as u64;
    let of_pod = |pod: Option<u64>| {
        (0..per_pod).map(move |local| pod.map(|pod| Rank((pod * per_pod + local) as u32)))
    };
    pods.iter().map(keeper).flat_map(of_pod).collect()
}

/// Tells checkpoints apart, and orders them by age. Only one world makes progress in an epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub epoch: u64,
    /// It is higher than that of any checkpoint that the ranks knew of.
    pub serial: u64,
    pub step: u64,
    pub parts: u64,
}

/// Says what a full area holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub id: Id,
    /// The rank that wrote it, as its epoch numbered them.
    pub part: u64,
    pub is_safe: bool,
}

impl Label {
    pub fn to_words(self) -> [u64; 6] {
        let Id { epoch, serial, step, parts } = self.id;
        [epoch, serial, step, parts, self.part, self.is_safe.into()]
    }

    pub fn from_words([epoch, serial, step, parts, part, is_safe]: [u64; 6]) -> Self {
        Self { id: Id { epoch, serial, step, parts }, part, is_safe: is_safe != 0 }
    }
}

/// For each part of the newest checkpoint that lacks none, the positions of its labels.
///
/// One that was safe comes first. Otherwise the next checkpoint would overwrite it, and leave the
/// job with one that has no copies.
pub fn newest_whole(labels: &[Label]) -> Option<Vec<Vec<usize>>> {
    let mut found: BTreeMap<Id, BTreeMap<u64, Vec<usize>>> = BTreeMap::new();
    for (at, label) in labels.iter().enumerate().filter(|(_, label)| label.part < label.id.parts) {
        found.entry(label.id).or_default().entry(label.part).or_default().push(at);
    }
    let whole = found.into_iter().filter(|(id, parts)| parts.len() as u64 == id.parts);
    let (_, parts) = whole
        .max_by_key(|(id, parts)| (parts.values().flatten().any(|at| labels[*at].is_safe), *id))?;
    Some(parts.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All worlds of up to 6 pods on up to 3 nodes, with any pods leaving.
    fn worlds() -> impl Iterator<Item = Vec<Whereabouts>> {
        (1..=6u32).flat_map(|pods| {
            (0..6u64.pow(pods)).map(move |code| {
                let pod = |pod: u32| {
                    let digit = code / 6u64.pow(pod) % 6;
                    Whereabouts { pod: pod.into(), node: digit / 2, is_leaving: digit % 2 == 1 }
                };
                (0..pods).map(pod).collect()
            })
        })
    }

    #[test]
    fn a_keeper_stays_and_is_as_far_away_as_any() {
        for pods in worlds() {
            let ranks: Vec<_> = pods.iter().flat_map(|pod| [*pod; 2]).collect();
            let keepers = keepers(&ranks);
            for (rank, own) in ranks.iter().enumerate() {
                let others = || pods.iter().filter(|pod| pod.pod != own.pod && !pod.is_leaving);
                let Some(keeper) = keepers[rank] else {
                    assert_eq!(others().count(), 0, "{pods:?}");
                    continue;
                };
                let chosen = ranks[keeper.index()];
                assert!(others().any(|pod| *pod == chosen), "{pods:?}");
                assert_eq!(keeper.index() % 2, rank % 2);
                assert_eq!(chosen.node != own.node, others().any(|pod| pod.node != own.node));
            }
        }
    }

    #[test]
    fn each_rank_keeps_one_copy_unless_a_node_has_most_pods() {
        for pods in worlds().filter(|pods| pods.len() > 1 && !pods.iter().any(|pod| pod.is_leaving))
        {
            let on = |node| pods.iter().filter(|pod| pod.node == node).count();
            let crowd = (0..3).map(on).max().unwrap();
            if crowd == pods.len() || 2 * crowd <= pods.len() {
                let mut keepers = keepers(&pods);
                keepers.sort();
                assert!(keepers.into_iter().eq((0..pods.len() as u32).map(|at| Some(Rank(at)))));
            }
        }
    }

    #[test]
    fn parts_of_different_checkpoints_never_make_a_whole() {
        let labels = [
            [1, 1, 5, 2, 1, 0],
            [1, 2, 9, 2, 0, 0],
            [2, 2, 9, 2, 1, 0],
            [1, 1, 5, 2, 0, 0],
            [1, 1, 5, 2, 1, 0],
            [1, 2, 9, 2, 2, 0],
        ]
        .map(Label::from_words);
        assert_eq!(newest_whole(&labels), Some(vec![vec![3], vec![0, 4]]));
        assert_eq!(newest_whole(&labels[..3]), None);
    }

    #[test]
    fn a_safe_checkpoint_comes_before_a_newer_one_that_is_not() {
        let labels = [[1, 1, 5, 1, 0, 1], [1, 2, 9, 1, 0, 0], [1, 2, 9, 1, 0, 1]];
        let labels = labels.map(Label::from_words);
        assert_eq!(newest_whole(&labels[..2]), Some(vec![vec![0]]));
        assert_eq!(newest_whole(&labels), Some(vec![vec![1, 2]]));
    }
}
