//! The binary encoding of sessions and frames, which is postcard.

use serde::{Deserialize, Serialize};

use crate::malformed::Malformed;

/// Appends a message to `buffer`.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    postcard::to_io(message, buffer).expect("our messages all encode, and a Vec takes any write");
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Malformed> {
    postcard::from_bytes(bytes)
        .map_err(|error| Malformed(format!("a message that does not decode ({error})")))
}

/// Returns the encoded size of a message, or of a part of one.
pub fn wire_bytes(part: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(part, postcard::ser_flavors::Size::default()).unwrap_or(0)
}
