//! Acts as the coordinator of every Indexed Job that has the sidecar.
//!
//! `runs` keeps the coordinator's state for each running Job, and `store` saves its rosters.
//! `authenticate` assigns a connecting sidecar to its run, and `supervise` tells a run what
//! Kubernetes reports about its pods. All of it works alike for `CollectiveJob`s and injected Jobs.

pub mod authenticate;
pub mod runs;
mod store;
pub mod supervise;
