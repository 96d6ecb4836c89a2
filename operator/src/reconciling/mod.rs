//! Turns a `CollectiveJob` into an Indexed Job, and reports its progress.
//!
//! `indexed_job` and `status` compute what should exist, without I/O. `reconcile` writes it.

mod indexed_job;
pub mod reconcile;
mod status;
