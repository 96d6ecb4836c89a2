//! Everything that two Paceline processes say to each other.
//!
//! | Module | Between | Encoding |
//! |---|---|---|
//! | [`session`] | a client library and its sidecar | postcard, in shared memory |
//! | [`peer`] | two sidecars | postcard, in frames |
//! | [`roster`] | a sidecar and the coordinator | JSON lines |
//! | [`launch`] | a sidecar and its launcher | JSON lines |
//! | [`insight`] | sidecars and the tools | JSON |
//!
//! Each has a `VERSION`. Postcard writes fields and variants by position, so within a version
//! their order is fixed. `fixtures` holds each version's messages, which later releases must read.

mod arguments;
mod bounded;
mod call;
mod cpu;
mod fault;
pub mod insight;
pub mod launch;
pub mod limits;
#[cfg(feature = "lines")]
pub mod lines;
mod movement;
mod operation;
pub mod peer;
pub mod roster;
pub mod session;

pub use arguments::rank_argument;
pub use call::{
    Agreement, Epoch, GroupId, GroupInfo, Handover, LocalRank, Remarks, Reply, Seq, Subgroup,
    ranks_per_pod, timeout_from_seconds,
};
pub use cpu::CpuQuota;
pub use fault::{Fault, FaultKind};
pub use movement::{Misfit, Movement, Resolved, Shard};
pub use operation::{Operation, Target};

/// Bytes from another process that do not follow the protocol.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl From<postcard::Error> for Malformed {
    fn from(error: postcard::Error) -> Self {
        Self(format!("a message that does not decode ({error})"))
    }
}

/// Says which of two parties to upgrade. Each comes with the version that it speaks.
pub fn version_mismatch(protocol: &str, parties: [(&str, u32); 2]) -> String {
    let [(one, ones), (other, others)] = parties;
    let older = if ones < others { one } else { other };
    format!(
        "{one} speaks version {ones} of the {protocol} protocol, and {other} version {others}; \
         upgrade {older}"
    )
}

/// Appends a message to `buffer`.
fn encode(message: &impl serde::Serialize, buffer: &mut Vec<u8>) {
    postcard::to_io(message, buffer).expect("our messages all encode, and a Vec takes any write");
}
