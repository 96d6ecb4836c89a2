//! The coordinator alone decides which pods are in a job, and when the job has ended.
//!
//! [`Membership`] makes the decisions, and an [`Announcer`] picks what one sidecar is told of them.
//! Neither does I/O. A [`Job`] shares a membership among connections and stores each roster before
//! it is announced. [`serve`] authenticates sidecars and streams their job's roster to them. Calls
//! never pass through here: without a coordinator a job keeps working, and only joining and
//! regrouping wait.

mod announcer;
mod job;
mod line;
mod membership;
mod relay;
mod service;
mod shape;
mod stream;

pub use announcer::Announcer;
pub use job::{Job, StoreError, pause_after};
pub use line::Line;
pub use membership::{Decision, Lessons, Membership, Outcome, Summary, View};
pub use service::{Admission, Authenticator, Denial, listen, serve};
pub use shape::{Replacement, Shape};
