//! The decisions of one sidecar, without I/O.
//!
//! A host hands the [`Engine`] its ranks' calls, its peers' frames, rosters and the time, and
//! carries out the [`Event`]s that come back. The real host is the sidecar; the tests' host is a
//! simulator.
//!
//! ```text
//! Engine           admits calls, and keeps the timers
//! ├ Lifecycle      ranks that start, end and wait for an epoch; reports to the coordinator
//! ├ Recorder       the last calls, and counts of all
//! ├ Saved          arrays that outlive a rank
//! └ World          one epoch: the overlay, verdicts, inquiries into timeouts
//!   └ Group        one communicator: numbering, departures
//!     ├ Collective the signature check, then a plan, then a Transfer
//!     └ Mailbox    send and recv, then a Transfer
//! ```

mod admission;
mod budget;
mod call;
mod contacts;
mod context;
mod engine;
mod group;
mod inquiry;
mod inspection;
mod lifecycle;
mod losses;
mod overlay;
mod recorder;
mod saved;
mod transfer;
mod waits;
mod window;
mod world;

pub use call::{Call, CallId, ClientId, Event, Input, Memory, Output};
pub use engine::{Config, Engine};
pub use recorder::Totals;
