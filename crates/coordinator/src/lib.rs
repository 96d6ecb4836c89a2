//! The coordinator alone decides which pods are in a job.
//!
//! [`Membership`] makes the decisions, without I/O. A [`Job`] shares one among connections, and
//! [`serve`] authenticates sidecars and streams their job's roster to them. Calls never pass
//! through here: without a coordinator a job keeps working, and only joining and regrouping wait.

mod membership;
mod service;

pub use membership::{Membership, Shape};
pub use service::{Admission, Authenticator, Job, serve};
