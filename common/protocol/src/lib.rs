//! The formats of everything that Paceline processes send to each other. This crate does no I/O.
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
//! their order is fixed. The folder `fixtures` holds sample messages of each version,
//! which later releases must read.

mod arguments;
mod bounded;
mod call;
pub mod checkpoint;
mod counts;
mod encoding;
mod fault;
pub mod insight;
pub mod launch;
pub mod limits;
mod malformed;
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
pub use counts::{Counts, CountsDigest};
pub use encoding::{decode, encode};
pub use fault::{Fault, FaultKind};
pub use malformed::{Malformed, version_mismatch};
pub use movement::{Misfit, Movement, Resolved, Shard};
pub use operation::{Operation, Target};
