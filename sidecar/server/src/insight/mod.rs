//! Explains why a job is slow, stuck or failing.
//!
//! Each sidecar can describe its own pod. `survey` asks all the other pods through the coordinator,
//! and `diagnosis` draws conclusions from their answers. The first pod also surveys the job
//! periodically, so that stragglers show up in metrics and Events without anybody asking.

mod diagnosis;
mod links;
pub mod metrics;
mod recent_links;
mod starvation;
mod stragglers;
mod survey;
mod waits;

pub use self::diagnosis::diagnose;
pub use self::{recent_links::RecentLinks, starvation::RecentStarvation, survey::Insight};
