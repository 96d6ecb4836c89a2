//! Adds the sidecar and the launcher to a job's pods.
//!
//! `template` changes a pod template. `webhook` applies that change to the Indexed Jobs that users
//! and other controllers create, and the reconciler applies it to those of `CollectiveJob`s.

pub mod template;
pub mod webhook;
