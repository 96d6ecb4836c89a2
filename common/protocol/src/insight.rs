//! The state that a sidecar reports for its pod, and the status and trace that are built from all
//! pods' reports. Times are durations or points on one pod's own clock, since clocks may differ.

use paceline_core::{PodIndex, Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::{Epoch, GroupId, Seq};

/// The version of [`Status`] and [`Trace`], which users keep.
pub const VERSION: u32 = 1;
/// A container that is stopped in a larger share of its scheduler periods counts as throttled.
pub const THROTTLED: f64 = 0.05;
/// Lateness must show in this many periods in a row, of one of these lengths.
pub const PERIODS: usize = 4;
pub const PERIOD_SECONDS: [u64; 3] = [1, 8, 64];

/// The milliseconds for which a thread was ready to run and had no core: for each length of period,
/// in the last whole periods.
pub type Starvation = [[u32; PERIODS]; PERIOD_SECONDS.len()];

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct PodState {
    /// Set while it is on the roster.
    pub pod: Option<PodIndex>,
    pub epoch: Epoch,
    #[serde(rename = "verdict")]
    pub failure_report: Option<String>,
    pub ranks: Vec<RankState>,
    pub links: Vec<LinkState>,
    pub setup: Setup,
    /// Of the sidecar's event loop.
    #[serde(default)]
    pub starved_ms: Starvation,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct RankState {
    pub rank: Rank,
    pub has_ended: bool,
    /// The oldest of its unfinished calls in each group.
    pub open: Vec<OpenCall>,
    /// The first collective that it has not made, in each group where it has made one.
    pub made: Vec<(GroupId, Seq)>,
    /// For each length, the last whole periods.
    pub periods: [[Period; PERIODS]; PERIOD_SECONDS.len()],
    /// Of the threads that make its calls through a client library.
    #[serde(default)]
    pub starved_ms: Starvation,
}

/// One rank's calls that ended in a period.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Period {
    pub calls: u64,
    pub bytes: u64,
    /// How many of them blocked the rank for a noticeable time, and for how long in all.
    pub long_calls: u64,
    #[serde(rename = "held_seconds")]
    pub blocked_seconds: f64,
    /// How long the other calls blocked it in all.
    #[serde(default)]
    pub brief_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenCall {
    pub call: String,
    pub group: GroupId,
    /// Set for a collective.
    pub seq: Option<Seq>,
    /// The group's ranks, or a message's other end.
    pub partners: RankSet,
    pub seconds: f64,
    pub is_moving: bool,
    /// Its caller has been asked for copies, and has stopped making them.
    pub has_stopped: bool,
}

/// One pod's view of its first lane to another, over the last 20 seconds.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct LinkState {
    pub from: PodIndex,
    pub to: PodIndex,
    /// Why the last attempt to connect failed, while there is no connection.
    pub failure: Option<String>,
    /// The least round-trip time of the last seconds, which excludes queues and busy cores.
    pub rtt_seconds: f64,
    /// The connection is too new for that, and `rtt_seconds` is only an upper bound.
    #[serde(default)]
    pub is_rtt_provisional: bool,
    /// These leave out the two seconds with the most losses, and losses that do not persist.
    pub sent_packets: u64,
    pub lost_packets: u64,
    /// The largest IP packet that arrives, once that has been searched for, and the interface's.
    pub mtus: Option<(u32, u32)>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Setup {
    /// For QUIC: whether the kernel has GSO, and the socket buffer that was granted and asked for.
    pub udp: Option<(bool, usize, usize)>,
    /// The share of scheduler periods in which the sidecar's CPU limit stopped it.
    pub throttled: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Failed,
    Silent,
    Absent,
    Deadlock,
    Straggler,
    SlowLink,
    LossyLink,
    Unreachable,
    PathMtu,
    NoOffload,
    SmallBuffer,
    Throttled,
    Nccl,
    /// Sidecars do not send this to the coordinator, since an older operator could not read it.
    Starved,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub ranks: Vec<Rank>,
    /// With what to do about it.
    pub detail: String,
}

impl Finding {
    pub fn new(kind: FindingKind, ranks: &RankSet, detail: String) -> Self {
        Self { kind, ranks: ranks.iter().collect(), detail }
    }

    /// Whether the two differ at most in their figures.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.kind, &self.ranks) == (other.kind, &other.ranks)
    }
}

/// The reply of `GET /v1/status`.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub epoch: Epoch,
    pub size: u32,
    /// Ranks that an open call waits for.
    pub waiting_for: Vec<Rank>,
    /// Ranks that keep arriving late, and would also with enough cores.
    pub stragglers: Vec<Rank>,
    /// Ranks that are late only because they or their sidecars wait for a core.
    #[serde(default)]
    pub starved: Vec<Rank>,
    pub waits: Vec<Waiting>,
    pub ranks: Vec<RankRow>,
    pub links: Vec<LinkState>,
    /// What is wrong with the job now.
    pub findings: Vec<Finding>,
    /// What is wrong with its nodes' settings.
    pub advice: Vec<Finding>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Waiting {
    pub ranks: Vec<Rank>,
    pub waiting_for: Vec<Rank>,
    pub call: String,
    pub seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RankRow {
    pub rank: Rank,
    pub pod: String,
    pub has_ended: bool,
    /// Its oldest unfinished call, and that one's age in seconds.
    pub call: Option<(String, f64)>,
    pub calls_per_second: f64,
    pub bytes_per_second: f64,
    /// The share of the job's time that others spend waiting for it.
    pub lateness: f64,
}

/// The reply of `GET /v1/trace`, and what is kept of a failure.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Trace {
    pub version: u32,
    pub pods: Vec<PodTrace>,
    /// How many pods were asked and did not answer.
    #[serde(default)]
    pub silent_pods: usize,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct PodTrace {
    pub name: String,
    pub calls: Vec<TracedCall>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TracedCall {
    pub rank: Rank,
    pub epoch: Epoch,
    /// Names the group alike on all pods.
    pub group: String,
    pub seq: Option<Seq>,
    pub name: String,
    pub array: Option<String>,
    pub label: Option<String>,
    /// In microseconds since 1970 by the pod's clock: its start, the end of its wait for the other
    /// ranks, and its end or else the present.
    pub times_us: [u64; 3],
    /// "ok", "open", or the kind of its error.
    pub outcome: String,
}
