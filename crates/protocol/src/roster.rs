//! Membership: what a sidecar and the coordinator tell each other.
//!
//! A sidecar registers, then repeats its [`Standing`] whenever that changes or the stream is made
//! anew. The coordinator's messages each hold a whole state too, so none is ever missed.

use std::{fmt, net::IpAddr, str::FromStr};

use paceline_core::{PodIndex, Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::{Epoch, LocalRank};

pub const VERSION: u32 = 1;

/// An Ed25519 public key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(#[serde(with = "hex")] pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub index: PodIndex,
    pub name: String,
    pub node: String,
    pub address: IpAddr,
    /// One UDP port for each lane.
    pub ports: Vec<u16>,
    pub key: PublicKey,
}

/// The members of one epoch, in index order. Rank = position × `ranks_per_pod` + local rank.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub epoch: Epoch,
    pub ranks_per_pod: u32,
    pub members: Vec<Member>,
}

impl Roster {
    pub fn size(&self) -> u32 {
        self.members.len() as u32 * self.ranks_per_pod
    }

    pub fn position(&self, pod: PodIndex) -> Option<usize> {
        self.members.binary_search_by_key(&pod, |member| member.index).ok()
    }

    pub fn member(&self, pod: PodIndex) -> Option<&Member> {
        self.position(pod).map(|position| &self.members[position])
    }

    pub fn rank(&self, pod: PodIndex, local: LocalRank) -> Option<Rank> {
        self.position(pod).map(|position| Rank(position as u32 * self.ranks_per_pod + local.0))
    }

    pub fn ranks_of(&self, pod: PodIndex) -> RankSet {
        (0..self.ranks_per_pod).filter_map(|local| self.rank(pod, LocalRank(local))).collect()
    }

    pub fn home(&self, rank: Rank) -> &Member {
        &self.members[(rank.0 / self.ranks_per_pod) as usize]
    }

    pub fn local_rank(&self, rank: Rank) -> LocalRank {
        LocalRank(rank.0 % self.ranks_per_pod)
    }

    /// "rank 2 (pod digits-1 on node a)": where to look next.
    pub fn describe(&self, ranks: &RankSet) -> String {
        const SHOWN: usize = 4;
        let mut homes: Vec<&Member> = ranks.iter().map(|rank| self.home(rank)).collect();
        homes.dedup_by_key(|member| member.index);
        let shown = homes.iter().take(SHOWN).map(|pod| format!("pod {} on {}", pod.name, pod.node));
        let more = (homes.len() > SHOWN).then(|| format!("{} more pods", homes.len() - SHOWN));
        format!("{ranks} ({})", paceline_core::list(shown.chain(more)))
    }
}

/// A sidecar's first line. Its key is the one that it used in the TLS handshake.
#[derive(Clone, Serialize, Deserialize)]
pub struct Registration {
    pub version: u32,
    /// Proof of which pod this is.
    pub token: String,
    pub ports: Vec<u16>,
}

/// Where a pod stands on the next epoch.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Working,
    /// All of its ranks wait for an epoch after this one.
    Regrouping {
        epoch: Epoch,
        /// Pods that a verdict named.
        suspects: Vec<PodIndex>,
    },
    /// One of its ranks has ended, so it can be in no later epoch.
    Retired { reason: String },
}

/// What stands between an epoch and the next.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub epoch: Epoch,
    /// Members whose sidecar is known to be gone, and why.
    pub gone: Vec<(PodIndex, String)>,
    /// Members that will be in no later epoch, gone or not.
    pub retired: Vec<PodIndex>,
    /// Pods that the next epoch waits for.
    pub waiting_for: Vec<PodIndex>,
    /// Why there will be no next epoch.
    pub impasse: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Announcement {
    Roster(std::sync::Arc<Roster>),
    Progress(Progress),
    /// The registration was turned down, for good.
    Refused {
        reason: String,
    },
}
