//! One call at a time: validating it, moving its chunks, and answering its client.

mod areas;
mod clients;
mod kept;
pub mod links;
mod open;
pub mod recorder;
pub mod saved;
pub mod staging;
pub mod task;
pub mod transfer;
pub mod validation;

pub use self::{clients::Clients, open::Open};
