//! Acts as the coordinator of every Indexed Job that has the sidecar.
//!
//! `runs` keeps the coordinator's state for each running Job, and `store` saves its rosters.
//! `authenticate` assigns a connecting sidecar to its run, and `supervise` tells a run what
//! Kubernetes reports about its pods. `upkeep` keeps the job's disruption budget and what its pods
//! know of the coordinator up to date, and `lessons` stores what its stragglers have shown.

pub mod authenticate;
mod lessons;
pub mod runs;
mod store;
pub mod supervise;
pub mod upkeep;
