//! Adds the sidecar and the launcher to a job's pods.
//!
//! `template` changes a pod template. `webhook` applies that change to the Indexed Jobs that users
//! and other controllers create, and the reconciler applies it to those of `CollectiveJob`s.
//! `resources` sizes the sidecar, and `jobset` finds a Job's place among those of its JobSet.

mod jobset;
mod resources;
pub mod template;
pub mod webhook;
