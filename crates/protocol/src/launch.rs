//! What a sidecar and the launcher of its pod tell each other, and where they meet.
//!
//! The launcher says [`Hello`], and gets the pod's [`Assignment`] once the job has a roster. It
//! then reports each rank's [`Exit`], which no socket can show: a rank may open any number of
//! connections, or none.

use std::{
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
};

use paceline_core::Rank;
use serde::{Deserialize, Serialize};

use crate::{Fault, LocalRank};

pub const VERSION: u32 = 1;

pub fn launcher_socket(folder: &Path) -> PathBuf {
    folder.join("launcher.sock")
}

pub fn rank_socket(folder: &Path, rank: LocalRank) -> PathBuf {
    folder.join(format!("rank-{rank}.sock"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub version: u32,
    pub first_rank: Rank,
    pub ranks_per_pod: u32,
    pub world_size: u32,
    /// The address of rank 0's pod.
    pub master_address: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Status(i32),
    Signal(i32),
    /// It never started, or its end was not seen. The text completes "rank 2 ...".
    Other(String),
}

impl Ending {
    pub fn is_clean(&self) -> bool {
        *self == Self::Status(0)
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
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub local_rank: LocalRank,
    pub ending: Ending,
}

/// The sidecar's answer to each [`Exit`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witness {
    pub local_rank: LocalRank,
    /// The error that the rank's last call ended with.
    pub last_fault: Option<Fault>,
}
