//! The tools that look into a running job: `status`, `top`, `trace` and `doctor`.
//!
//! Each asks one sidecar, which asks the others. From outside a cluster, the same command is run in
//! one of the job's pods through kubectl.

pub mod doctor;
mod http;
mod print;
pub mod status;
mod target;
pub mod top;
pub mod trace;
