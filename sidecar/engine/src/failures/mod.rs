//! Finding out what has failed, and which pods must be told.

pub mod detection;
pub mod news;
mod overlay;
mod patience;
pub mod status_query;
pub mod wording;

pub use self::overlay::Overlay;
