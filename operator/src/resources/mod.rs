//! The Kubernetes objects that the operator works with, and how to read them. Nothing here does
//! I/O.
//!
//! `job`, `roster` and `trace` define the three custom resources. `settings` and `names` define the
//! annotations and labels that Paceline puts on Jobs and pods, and `observe` reads the state that
//! Kubernetes reports for them. `backoff` reads when a pod is replaced, `world` joins the Jobs of a
//! JobSet, and `quantity` reads amounts.

pub mod backoff;
#[cfg(test)]
mod formats;
pub mod job;
pub mod lenient;
pub mod names;
pub mod observe;
mod packed;
pub mod quantity;
pub mod roster;
pub mod settings;
pub mod trace;
pub mod world;
