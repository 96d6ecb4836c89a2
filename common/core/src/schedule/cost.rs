//! The cost model, which picks an algorithm from facts that all ranks share.
//!
//! A cost is the time of a call, given as the bytes that a link would carry meanwhile. It counts the
//! hops and the bytes on the longest path. The arithmetic is in integers, so all pods agree.
//! `docs/algorithms.md` has the formulas, and the sizes at which the choice changes.

use super::cutting::{CHUNK_BYTES, PIPELINE_CHUNK_BYTES};

/// One hop takes about as long as encrypting, sending and receiving this much.
const HOP_BYTES: u64 = 32 << 10;
/// A hop that waits for a rank to copy a chunk.
const COPYING_HOP_BYTES: u64 = 2 * HOP_BYTES;
/// Each peer beyond so many adds [`CONNECTION_BYTES`], for its handshake, memory and heartbeats.
const FREE_PEERS: u64 = 16;
const CONNECTION_BYTES: u64 = 3 * HOP_BYTES;
/// So many pods on one node take turns at its cores. Their time then depends on the messages that all
/// of them send together, and not on the longest path.
pub(super) const CROWD_PODS: usize = 12;
/// The most of an array that a sidecar keeps at a time.
pub(super) const KEPT_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    /// The ring, the chain or the direct exchange, which move the fewest bytes.
    Linear,
    /// Halving and doubling, a tree or the relay.
    Logarithmic,
    /// Recursive doubling of the whole array.
    Doubling,
}

/// The costs in a group of so many pods.
#[derive(Debug, Clone, Copy)]
pub struct Costs {
    pods: u64,
    dimensions: u64,
    /// 1 if there are extra pods beside the cube, and otherwise 0.
    folds: u64,
}

impl Costs {
    pub fn new(pods: usize) -> Self {
        let folds = u64::from(!pods.is_power_of_two());
        Self { pods: pods as u64, dimensions: pods.ilog2().into(), folds }
    }

    /// The hops of one pass through the cube, there and back for an extra pod.
    fn pass(self) -> u64 {
        self.dimensions + 2 * self.folds
    }

    /// Rounds do not overlap their computing with their sending, so their bytes count a quarter more.
    fn rounds(hops: u64, bytes: u64) -> u64 {
        hops * HOP_BYTES + bytes + bytes / 4
    }

    /// One lap of the ring.
    fn lap(self, bytes: u64) -> u64 {
        (self.pods - 1) * (COPYING_HOP_BYTES + bytes / self.pods)
    }

    /// The bytes that a corner sends in halving, or receives in doubling.
    fn halved(self, bytes: u64) -> u64 {
        bytes - (bytes >> self.dimensions)
    }

    /// Between two pods, the linear algorithms make no more hops than the others.
    fn cheaper(self, linear: u64, logarithmic: u64) -> Algorithm {
        if self.pods > 2 && logarithmic < linear {
            Algorithm::Logarithmic
        } else {
            Algorithm::Linear
        }
    }

    pub fn allreduce(self, bytes: u64) -> Algorithm {
        let segments = bytes.div_ceil(KEPT_BYTES).max(1);
        let ring = 2 * self.lap(bytes);
        let halving = Self::rounds(
            segments * (self.pass() + self.dimensions),
            2 * (self.halved(bytes) + self.folds * bytes),
        );
        let doubling = Self::rounds(self.pass(), self.pass() * bytes);
        if bytes <= CHUNK_BYTES as u64 && doubling <= ring.min(halving) {
            return Algorithm::Doubling;
        }
        self.cheaper(ring, halving)
    }

    /// An allgather or a reduce-scatter, in which no pod's blocks exceed `block_bytes`.
    pub fn blocks(self, block_bytes: u64) -> Algorithm {
        let Some(bytes) = self.kept(block_bytes) else { return Algorithm::Linear };
        let rounds = Self::rounds(self.pass(), self.halved(bytes) + self.folds * bytes);
        self.cheaper(self.lap(bytes), rounds)
    }

    /// A broadcast, or a reduction to a root. Neither algorithm keeps the whole array.
    pub fn rooted(self, bytes: u64) -> Algorithm {
        if self.pods <= 3 {
            return Algorithm::Linear;
        }
        let first = bytes.min(PIPELINE_CHUNK_BYTES);
        let chain = (self.pods - 1) * (HOP_BYTES + first) + (bytes - first);
        self.cheaper(chain, (self.dimensions + self.folds).saturating_mul(HOP_BYTES + bytes))
    }

    /// A gather or a scatter, in which no pod's part exceeds `part_bytes`.
    pub fn star(self, part_bytes: u64) -> Algorithm {
        let Some(bytes) = self.kept(part_bytes) else { return Algorithm::Linear };
        let tree = Self::rounds(self.dimensions + self.folds, (1 + self.folds) * bytes);
        self.cheaper(self.direct(part_bytes), tree)
    }

    /// An all-to-all in which no pod has more than `part_bytes` for another.
    pub fn alltoall(self, part_bytes: u64) -> Algorithm {
        let Some(bytes) = self.kept(part_bytes) else { return Algorithm::Linear };
        let each_round = (bytes * self.pods) >> (self.dimensions + 1);
        let relayed = self.dimensions * each_round + 2 * self.folds * bytes;
        self.cheaper(self.direct(part_bytes), Self::rounds(self.pass(), relayed))
    }

    fn direct(self, part_bytes: u64) -> u64 {
        let peers = self.pods - 1;
        peers * (HOP_BYTES + part_bytes) + peers.saturating_sub(FREE_PEERS) * CONNECTION_BYTES
    }

    /// The size of one such part for each pod, if a sidecar may keep that much.
    fn kept(self, part_bytes: u64) -> Option<u64> {
        part_bytes.checked_mul(self.pods).filter(|bytes| *bytes <= KEPT_BYTES)
    }
}
