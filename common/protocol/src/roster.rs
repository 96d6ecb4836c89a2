//! Membership: what a sidecar and the coordinator tell each other.
//!
//! A sidecar registers, then repeats its [`Report`] whenever that changes or the stream is made
//! anew. The coordinator's [`Progress`] holds a whole state too, so none is ever missed. A roster
//! comes whole, or as a [`RosterChange`] if the sidecar has the one before it.

use std::{fmt, net::IpAddr, str::FromStr};

use paceline_core::{PodIndex, Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::{Epoch, LocalRank, Malformed, checkpoint::Resumption, insight::Finding, limits};

pub const VERSION: u32 = 3;
/// About the most pods that a list in [`Progress`] names, whatever the job's size.
pub const LISTED_PODS: usize = 16;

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
    /// Empty if it is not known. All such pods count as one zone.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub zone: String,
    pub address: IpAddr,
    /// One for each lane, of the job's transport.
    pub ports: Vec<u16>,
    pub key: PublicKey,
}

/// The members of one epoch, in index order. Rank = position × `ranks_per_pod` + local rank.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub epoch: Epoch,
    pub ranks_per_pod: u32,
    /// How many restarts the job had used when this epoch began.
    pub restarts: u32,
    pub members: Vec<Member>,
    /// The last that any earlier epoch reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub milestone: Option<Milestone>,
    /// Kept for the next coordinator, since all the pods that could tell it may be lost meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumption: Option<Resumption>,
}

/// How far a job's training has come. It outlives all pods, so that a job which has lost its state
/// can tell that from a first start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Milestone {
    /// Tells the program's trainings apart.
    pub training: u64,
    pub steps: u64,
}

impl Milestone {
    /// A rank reports one with `save`, as an `int64[2]` under this key, and `load` gives the last.
    pub const KEY: &str = "paceline.milestone/1";
}

impl Roster {
    /// Refuses a roster that no coordinator would announce. The other methods assume a valid one.
    pub fn check(&self) -> Result<(), Malformed> {
        let size = self.members.len() as u64 * u64::from(self.ranks_per_pod);
        let is_sound = (1..=limits::RANKS.into()).contains(&size)
            && self.members.is_sorted_by(|a, b| a.index < b.index);
        if !is_sound {
            return Err(Malformed(
                "a roster with no ranks, too many ranks or pods out of order".into(),
            ));
        }
        Ok(())
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32 * self.ranks_per_pod
    }

    /// Such as "2 ranks in 1 pod".
    pub fn extent(&self) -> String {
        let count = |n: usize, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        format!("{} in {}", count(self.size() as usize, "rank"), count(self.members.len(), "pod"))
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
        self.ranks_of_all([&pod])
    }

    pub fn ranks_of_all<'a>(&self, pods: impl IntoIterator<Item = &'a PodIndex>) -> RankSet {
        let locals = || (0..self.ranks_per_pod).map(LocalRank);
        pods.into_iter()
            .flat_map(|pod| locals().filter_map(|local| self.rank(*pod, local)))
            .collect()
    }

    pub fn home(&self, rank: Rank) -> &Member {
        &self.members[(rank.0 / self.ranks_per_pod) as usize]
    }

    pub fn local_rank(&self, rank: Rank) -> LocalRank {
        LocalRank(rank.0 % self.ranks_per_pod)
    }

    /// Names ranks with their pods and nodes, as in "rank 2 (pod digits-1 on node a)".
    pub fn describe(&self, ranks: &RankSet) -> String {
        const SHOWN: usize = 4;
        let mut homes: Vec<&Member> = ranks.iter().map(|rank| self.home(rank)).collect();
        homes.dedup_by_key(|member| member.index);
        let shown = homes.iter().take(SHOWN).map(|pod| format!("pod {} on {}", pod.name, pod.node));
        let more = (homes.len() > SHOWN).then(|| format!("{} more pods", homes.len() - SHOWN));
        format!("{ranks} ({})", paceline_core::list(shown.chain(more)))
    }
}

/// A roster, given by how it differs from an earlier one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RosterChange {
    /// The epoch of the earlier roster.
    pub base: Epoch,
    /// The indexes whose members have left or been replaced, in order.
    pub left: Vec<PodIndex>,
    /// The new roster, without the members that stay.
    pub next: Roster,
}

impl RosterChange {
    pub fn between(base: &Roster, next: &Roster) -> Self {
        let lacks = |roster: &Roster, member: &Member| roster.member(member.index) != Some(member);
        let left = base.members.iter().filter(|member| lacks(next, member));
        let joined = next.members.iter().filter(|member| lacks(base, member));
        Self {
            base: base.epoch,
            left: left.map(|member| member.index).collect(),
            next: Roster { members: joined.cloned().collect(), ..*next },
        }
    }

    /// `held` is the last roster that the sidecar was given.
    pub fn apply(self, held: Option<&Roster>) -> Result<Roster, Malformed> {
        let Self { base, left, mut next } = self;
        let held = held.filter(|held| held.epoch == base).ok_or_else(|| {
            Malformed(format!("a change to the roster of epoch {base}, which is not the last"))
        })?;
        let stays = |member: &&Member| left.binary_search(&member.index).is_err();
        next.members.extend(held.members.iter().filter(stays).cloned());
        next.members.sort_by_key(|member| member.index);
        next.check().map(|()| next)
    }
}

/// A sidecar's first line. Its key is the one that it used in the TLS handshake.
#[derive(Clone, Serialize, Deserialize)]
pub struct Registration {
    pub version: u32,
    /// Proof of which pod this is.
    pub token: String,
    pub ports: Vec<u16>,
    /// Where its links are, if that is not the pod's usual address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// It understands a [`RosterChange`], and lists in [`Progress`] that have been cut short.
    #[serde(default)]
    pub compact: bool,
    /// The epoch of the last roster that it was given, which it need not be sent again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roster_epoch: Option<Epoch>,
    /// The zone that it was told it is in, which counts instead of its node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
}

/// Where a pod stands on the next epoch.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Working,
    /// Some of its ranks are new processes, and not all ranks are ready yet.
    Starting,
    /// All of its ranks wait for the next epoch.
    Ready,
    /// One of its ranks has exited with status 0, so it can be in no later epoch.
    Finishing { reason: String },
    /// All of its ranks have exited with status 0.
    Finished,
    /// One of its ranks has failed, and does not start again. The reason names who was first.
    Failed { reason: String },
}

/// All that a sidecar knows which the coordinator needs.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The epoch of the newest roster that it has seen, whether it is on that or not.
    pub epoch: Epoch,
    pub standing: Standing,
    /// Its launcher waits for an [`Assignment`].
    pub awaits_start: bool,
    /// The highest restart count of its ranks.
    pub restarts: u32,
    /// It has been in an epoch, so it may hold the job's state.
    pub warm: bool,
    /// Its ranks call `agree`, so they notice pods that join late.
    pub agrees: bool,
    /// It is being drained.
    pub leaving: bool,
    /// The first error of this epoch.
    #[serde(rename = "verdict")]
    pub failure_report: Option<String>,
    /// Pods that a failure report named.
    pub suspects: Vec<PodIndex>,
    /// A regroup has timed out while [`Progress::waits_for_many`] was set. So it suspects all the
    /// pods that the next epoch waits for, without knowing which they are.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub suspects_awaited: bool,
    /// After a failure report, the pods in contact that it does not hear, and those that it does.
    pub silent: Vec<PodIndex>,
    pub heard: Vec<PodIndex>,
    pub wait: Option<Wait>,
    /// The last that its ranks have saved in this epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub milestone: Option<Milestone>,
    /// The job resumes from checkpoints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumption: Option<Resumption>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
}

/// Some pods do not answer a sidecar, which asks whether they have finished. Any answer also shows
/// it that the network is not down altogether.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    /// Counts the sidecar's questions.
    pub number: u64,
    pub pods: Vec<PodIndex>,
}

/// What a sidecar says after it has registered.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    Report(Box<Report>),
    /// A question for all other pods. It goes through the coordinator, so it works even if the
    /// links between pods are broken.
    Ask {
        id: u64,
        topic: Topic,
    },
    Answer {
        question: Question,
        json: String,
    },
    /// The first pod sends these after each of its surveys.
    Findings {
        findings: Vec<Finding>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pace: Option<Pace>,
    },
    /// A `PodTrace`, ahead of the report of a failure report.
    LastCalls {
        json: String,
    },
}

/// How many calls the first pod's ranks have made between two of its surveys, in one epoch.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub epoch: Epoch,
    pub calls: u32,
    pub ms: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    State,
    Trace,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub asker: PublicKey,
    pub id: u64,
    pub topic: Topic,
}

/// The calls of one pod that have been open for a while.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// The ranks that are in them.
    pub ranks: RankSet,
    /// The ranks that take part in them.
    pub awaited: RankSet,
    /// Whether any has begun to move its data.
    pub moving: bool,
    /// One that has been open for so long that the job counts as stalled.
    pub overlong: Option<String>,
}

/// Why a pod has no more to do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Closing {
    /// The job has succeeded.
    Finished,
    /// The others no longer need this pod, which asked to leave.
    Drained,
    /// The job has failed, or has given this pod up.
    Failed(String),
}

/// A pod's place in the epoch that it is in, or is expected to be in next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub first_rank: Rank,
    pub ranks_per_pod: u32,
    pub world_size: u32,
    /// The restarts that the job has used, and those that it may.
    pub restarts: u32,
    pub max_restarts: u32,
    /// The address of rank 0's pod.
    pub master_address: IpAddr,
}

impl Assignment {
    /// The same, with the place that a pod has on this roster.
    pub fn on(self, roster: &Roster, pod: PodIndex) -> Option<Self> {
        Some(Self {
            first_rank: roster.rank(pod, LocalRank(0))?,
            world_size: roster.size(),
            master_address: roster.members[0].address,
            ..self
        })
    }
}

/// What one pod needs to know of the current epoch, and of what the next one waits for.
///
/// Every pod is sent one at each change, so for a `compact` sidecar neither the size nor the number
/// of changes may grow with the job. Up to [`LISTED_PODS`], all lists and counts are exact.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub epoch: Epoch,
    /// Members whose sidecar is known to be gone, and why. Of many, it lists the first that were lost.
    pub gone: Vec<(PodIndex, String)>,
    /// Members that will be in no later epoch, gone or not. Of many, it lists the first to retire,
    /// and any that are in `waiting_for`.
    pub retired: Vec<PodIndex>,
    /// Pods that the next epoch waits for, in order. Of many, it lists those that have never been
    /// ready in this epoch, if those are few. It always includes this pod, if that is waited for.
    pub waiting_for: Vec<PodIndex>,
    /// The next epoch waits for too many pods to list any.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_many: bool,
    /// Why there will be no next epoch.
    pub impasse: Option<String>,
    /// How many pods wait to join, which `agree` tells the ranks. Only members are told. A large
    /// number is rounded down to a power of two.
    pub joiners: u32,
    /// This pod, if it is a member that the job no longer wants because it has been scaled down.
    pub surplus: Vec<PodIndex>,
    /// How many consecutive pods the job goes on without if it loses one of them.
    pub unit_pods: u32,
    /// Set once any pod has reported it.
    pub resumption: Option<Resumption>,
    /// Whether the job can go on after a pod has left.
    pub drains: bool,
    /// A member is being stopped from outside, so ranks that fail with this epoch use no restart.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_evicting: bool,
    /// The job can neither shrink nor restart, so it gains nothing from a quick verdict on silence.
    pub is_rigid: bool,
    /// The number of this pod's last [`Doubt`], and those of its pods that have finished.
    pub answers_doubt: Option<u64>,
    pub finished: Vec<PodIndex>,
    /// A call is overlong, so every pod is to report its [`Wait`].
    pub asks_waits: bool,
    /// This is set only for a pod whose launcher waits to start its ranks.
    pub start: Option<Assignment>,
    /// This is set only for a pod that has no more to do.
    pub closing: Option<Closing>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Announcement {
    Roster(std::sync::Arc<Roster>),
    RosterChange(RosterChange),
    Progress(Progress),
    Question(Question),
    Answer {
        id: u64,
        json: String,
    },
    /// The job ended before this registration.
    Over {
        closing: Closing,
    },
    /// The registration was turned down.
    Refused {
        reason: String,
    },
}
