//! How many chunks a call keeps under way on each link.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cutting::PIPELINE_CHUNK_BYTES;

/// A receiver gives new credit each time that it has read this many chunks.
pub const CREDIT_CHUNKS: u64 = 4;
/// The least window covers a round trip up to this.
const SHORT_ROUND_TRIP: Duration = Duration::from_millis(1);
/// On a longer path, the window is what a link of this speed would hold. The transport's congestion
/// control decides how much of it is in the network, and the rest waits in the sidecar.
const BYTES_A_MICROSECOND: u64 = 1000;

/// How many chunks of one call a pod may send to another before that one has read the first.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window {
    /// Beyond the least.
    extra_chunks: u8,
}

impl Window {
    /// More would push the chunks out of the cache.
    pub const LEAST: Self = Self { extra_chunks: 0 };
    /// It holds up to 68 MiB.
    pub const LARGEST: Self = Self { extra_chunks: u8::MAX };

    pub fn covering(round_trip: Duration) -> Self {
        let micros = round_trip.saturating_sub(SHORT_ROUND_TRIP).as_micros();
        let chunks = micros * u128::from(BYTES_A_MICROSECOND) / u128::from(PIPELINE_CHUNK_BYTES);
        Self { extra_chunks: chunks.try_into().unwrap_or(u8::MAX) }
    }

    pub const fn chunks(self) -> u64 {
        4 * CREDIT_CHUNKS + self.extra_chunks as u64
    }

    /// How many independent chunks a ring keeps moving, so that links stay busy while pods compute
    /// and each lane has work. A chunk is on its link for only half of a round trip.
    pub fn chains(self, lanes: usize) -> u64 {
        let for_lanes = (3 * lanes as u64).min(Self::LEAST.chunks() - CREDIT_CHUNKS);
        for_lanes.max(self.chunks() / 2 - CREDIT_CHUNKS)
    }
}
