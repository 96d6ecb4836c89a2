//! What a sidecar and the launcher of its pod tell each other, and where they meet.
//!
//! The launcher says [`Hello`], and so does the sidecar. From then on the sidecar gives each
//! [`Direction`], and the launcher reports each rank's [`Exit`], which no socket can show: a rank
//! may open any number of connections, or none.

use std::{
    fmt,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use paceline_core::Rank;
use serde::{Deserialize, Serialize};

use crate::{
    Fault, LocalRank,
    checkpoint::Resumption,
    roster::{Assignment, Closing, PublicKey},
};

pub const VERSION: u32 = 3;

/// In a launcher's termination message, this shows that its rank's failure followed from another.
pub const FOLLOW_ON: &str = ", after its last call ended with: ";
/// These words from the coordinator show the same.
pub const JOB_HAS_FAILED: &str = "the job has failed";
/// These show that a signal from outside has ended the pod. Its number follows.
pub const STOPPED: &str = "this pod was stopped by signal";
/// Where a training container on Kubernetes has the sockets and the launcher.
pub const POD_FOLDER: &str = "/run/paceline";

/// Where a sidecar finds its coordinator. On Kubernetes this is an annotation of the pod, which the
/// sidecar sees as a file, so the operator can change it while the pod runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Contact {
    pub address: SocketAddr,
    pub key: PublicKey,
}

impl Contact {
    pub fn parse(text: &str) -> Option<Self> {
        let (key, address) = text.trim().split_once('@')?;
        Some(Self { address: address.parse().ok()?, key: key.parse().ok()? })
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.key, self.address)
    }
}

pub fn launcher_socket(folder: &Path) -> PathBuf {
    folder.join("launcher.sock")
}

pub fn rank_socket(folder: &Path, rank: LocalRank) -> PathBuf {
    folder.join(format!("rank-{rank}.sock"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// The caller only checks that the sidecar is alive.
    #[serde(default)]
    pub probe: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Status(i32),
    Signal(i32),
    /// It never started, or its end was not seen. The text completes "rank 2 ...".
    Other(String),
    /// The rank has disconnected from a sidecar that did not start it. Only calls that need it
    /// fail.
    Detached,
}

impl Ending {
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Status(0) | Self::Detached)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => {
                let name = match signal {
                    2 => " (SIGINT)",
                    6 => " (SIGABRT)",
                    9 => " (SIGKILL, which the out-of-memory killer also sends)",
                    11 => " (SIGSEGV)",
                    15 => " (SIGTERM)",
                    _ => "",
                };
                write!(f, "was killed by signal {signal}{name}")
            }
            Self::Other(text) => f.write_str(text),
            Self::Detached => f.write_str("ended or destroyed its process group"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub local_rank: LocalRank,
    pub ending: Ending,
}

/// What the launcher tells the sidecar.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    Exit(Exit),
    /// The pod is being stopped. The launcher holds the signal until [`Direction::Release`].
    Drain,
    /// The answer to [`Direction::Resume`]: ranks can now start as quickly as they ever will.
    Prepared,
}

/// What the sidecar tells the launcher.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// Start these ranks, each with its restart count.
    Start(Assignment, Vec<(LocalRank, u32)>),
    /// The answer to an [`Exit`].
    #[serde(rename = "witness")]
    ExitAck {
        local_rank: LocalRank,
        /// Its rank in the last epoch that it was in.
        rank: Option<Rank>,
        /// The error that the rank's last call ended with.
        last_fault: Option<Fault>,
        /// A `Start` of this rank will follow, unless the job ends first.
        again: bool,
        /// That uses none of the job's restarts.
        #[serde(default)]
        is_free: bool,
    },
    /// The job resumes from checkpoints, so ranks may start again while the pod is being stopped.
    /// The number is that of the pod's ranks.
    Resume(Resumption, u32),
    /// Kill these ranks at once, because their world has ended.
    Stop { ranks: Vec<LocalRank>, reason: String },
    /// The ranks that the job has given up on, to be ended unless they come back in time.
    Laggards(Vec<LocalRank>),
    /// The launcher may now pass on the signal that stops the pod.
    Release,
    /// No more ranks will be started.
    Close(Closing),
}
