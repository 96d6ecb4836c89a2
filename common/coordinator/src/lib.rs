//! The coordinator alone decides which pods are in a job, and when the job has ended.
//!
//! [`Membership`] makes the decisions, without I/O. A [`Job`] shares one among connections and
//! stores each roster before it is announced. [`serve`] authenticates sidecars and streams their
//! job's roster to them. Calls never pass through here: without a coordinator a job keeps working,
//! and only joining and regrouping wait.

mod job;
mod membership;
mod relay;
mod service;
mod shape;

pub use job::Job;
pub use membership::{Membership, Outcome, Summary, View};
pub use service::{Admission, Authenticator, Denial, serve};
pub use shape::{Shape, Spares};
