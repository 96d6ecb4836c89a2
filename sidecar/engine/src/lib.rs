//! The decisions of one sidecar, without I/O.
//!
//! The sidecar's event loop gives the [`Engine`] its ranks' calls, its peers' frames, the rosters
//! and the time, and carries out the [`Event`]s that come back. In the tests a simulator takes the
//! event loop's place.
//!
//! Each module imports only from those below it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | The public methods, the timers, and the change from one epoch to the next |
//! | `observation` | Read-only views for the status, traces and the detection of stalls |
//! | `lifecycle` | The ranks' processes, and what the launcher and the coordinator are told |
//! | `world` | One membership epoch: its groups, and the failures and departures that reach them |
//! | `failures` | The gossip overlay, the detection of silent pods, and status queries |
//! | `groups` | One communicator: matching collectives and messages, and planning them |
//! | `calls` | One call: validating it, moving its chunks, and answering its client |
//! | `peers` | Frames for other pods, and the limits on what they may send early |
//! | `interface`, `memory` | The types that the event loop and the engine exchange |
//!
//! The engine acts on the outside through three parts, and each keeps its own state and queue of
//! events: `Peers` for other pods, `Clients` for this pod's ranks, and `Lifecycle` for the launcher
//! and the coordinator. A function's parameters show which of them it can affect.

mod calls;
mod engine;
mod failures;
mod groups;
mod interface;
mod lifecycle;
mod memory;
mod observation;
mod peers;
mod world;

pub use calls::{recorder::Totals, task::Task};
pub use engine::{Config, Engine};
pub use interface::{Call, CallId, ClientId, Event, Input, Output};
pub use memory::{Memory, Region, RegionGuard};
