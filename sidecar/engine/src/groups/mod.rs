//! Communicators: matching the calls of a group's ranks, and turning them into transfers.
//!
//! A [`Group`] numbers its collectives. Each `Collective` first runs the signature `check`, then
//! gets a `plan`, and then runs that as a transfer. `send` and `recv` meet in the `mailbox`
//! instead.

mod check;
mod collective;
mod counts;
mod departures;
mod error;
mod group;
mod mailbox;
mod members;
mod mismatch;
mod notes;
mod plan;

pub use self::{error::GroupError, group::Group, members::Members};
