//! Numbers a connection's packets in the clear, so that the receiver can put them in order before
//! quinn sees them.
//!
//! QUIC's own packet numbers are encrypted. Ours go in two bytes of the connection ID, which are
//! zero in every ID that we issue. The receiver clears them again, and the packet is authenticated
//! as it was built. A forged number can only make packets wait.

use std::time::Duration;

use quinn_proto::{ConnectionId, ConnectionIdGenerator, HashedConnectionIdGenerator, InvalidCid};

/// The bit that marks the packets of a handshake.
pub const LONG_HEADER: u8 = 0x80;
/// The length of quinn's own IDs, which ours begin with.
const HASHED_BYTES: usize = 8;

#[derive(Default)]
pub struct Ids(HashedConnectionIdGenerator);

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&[&self.0.generate_cid()[..], &[0; 2]].concat())
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        self.0.validate(&ConnectionId::new(id.get(..HASHED_BYTES).ok_or(InvalidCid)?))
    }

    fn cid_len(&self) -> usize {
        HASHED_BYTES + 2
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// A packet's number, modulo 2¹⁵.
#[derive(Debug, Default, Clone, Copy)]
pub struct Number(pub u16);

fn place(packet: &mut [u8]) -> Option<&mut [u8; 2]> {
    let (first, rest) = packet.split_first_mut()?;
    rest.get_mut(HASHED_BYTES..)?.first_chunk_mut().filter(|_| *first & LONG_HEADER == 0)
}

impl Number {
    /// Writes this number into a packet, and becomes the next.
    pub fn stamp(&mut self, packet: &mut [u8]) {
        if let Some(place) = place(packet) {
            *place = (self.0 << 1 | 1).to_le_bytes();
            self.0 = self.0.wrapping_add(1);
        }
    }

    /// Removes a packet's number, if it has one.
    pub fn take(packet: &mut [u8]) -> Option<Self> {
        let stamp = u16::from_le_bytes(std::mem::take(place(packet)?));
        (stamp & 1 == 1).then_some(Self(stamp >> 1))
    }

    /// The whole number that is closest to `near`.
    pub fn unwrap(self, near: i64) -> i64 {
        near + i64::from((self.0.wrapping_sub(near as u16) << 1).cast_signed() >> 1)
    }
}
