//! Turns a `CollectiveJob` into an Indexed Job, and reports its progress.
//!
//! `indexed_job`, `metadata` and `status` compute what should exist, without I/O. `reconcile` writes
//! it, and `validate` tries the same at `kubectl apply`.

mod indexed_job;
mod metadata;
pub mod reconcile;
mod status;
pub mod validate;
