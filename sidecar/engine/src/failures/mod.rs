//! Finding out what has failed, and telling every pod. None of this needs the coordinator.

pub mod detection;
mod overlay;
pub mod status_query;

pub use self::overlay::Overlay;
