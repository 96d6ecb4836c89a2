//! The counts of an all-to-all in which the receivers know what to expect.
//!
//! No pod learns the counts of another. Each sender adds a hash of each of its parts to a sum, and
//! each receiver subtracts a hash of each part that it expects. If all agree, the sum is zero.

use paceline_core::Rank;
use serde::{Deserialize, Serialize};

/// One rank's rows for each rank, and from each.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub sent: Vec<u64>,
    pub expected: Vec<u64>,
}

/// What all pods learn of the counts of some ranks.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CountsDigest {
    /// The wrapping sum of their [terms](Counts::terms).
    pub balance: u64,
    pub most_rows: u64,
}

impl Counts {
    /// The sender, the receiver and the term of each part that `rank` sends or expects.
    pub fn terms(&self, rank: Rank) -> impl Iterator<Item = (Rank, Rank, u64)> {
        let others = || (0..).map(Rank);
        let sent =
            others().zip(&self.sent).map(move |(dst, rows)| (rank, dst, hash(rank, dst, *rows)));
        let expected = (others().zip(&self.expected))
            .map(move |(src, rows)| (src, rank, hash(src, rank, *rows).wrapping_neg()));
        sent.chain(expected)
    }

    pub fn digest(&self, rank: Rank) -> CountsDigest {
        CountsDigest {
            balance: self.terms(rank).fold(0, |sum, (.., term)| sum.wrapping_add(term)),
            most_rows: self.sent.iter().chain(&self.expected).copied().max().unwrap_or(0),
        }
    }
}

impl CountsDigest {
    pub fn add(&mut self, other: Self) {
        self.balance = self.balance.wrapping_add(other.balance);
        self.most_rows = self.most_rows.max(other.most_rows);
    }
}

/// For one pair of ranks, no two counts have the same hash. So a single wrong count always shows,
/// and several cancel with a chance of 2^-64. It is part of the peer protocol.
fn hash(src: Rank, dst: Rank, rows: u64) -> u64 {
    // MurmurHash3's finalizer, which is a bijection.
    let mix = |mut z: u64| {
        z = (z ^ (z >> 33)).wrapping_mul(0xff51_afd7_ed55_8ccd);
        z = (z ^ (z >> 33)).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
        z ^ (z >> 33)
    };
    mix(mix(u64::from(src.0) << 32 | u64::from(dst.0)) ^ rows)
}
