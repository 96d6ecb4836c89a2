//! Frames for one peer that its connection has not taken yet. They outlast failed attempts to
//! connect.

use std::{collections::VecDeque, iter};

use bytes::Bytes;
use paceline_protocol::peer::Frame;
use smallvec::SmallVec;

type Pieces = SmallVec<[Bytes; 2]>;

/// Counted for each frame, besides its bytes.
const FRAME_OVERHEAD_BYTES: usize = 128;

/// Control frames are sent before chunks.
#[derive(Clone, Copy)]
pub enum Channel {
    Control,
    Chunks,
}

pub const CHANNELS: [Channel; 2] = [Channel::Control, Channel::Chunks];

#[derive(Default)]
pub struct Outbox {
    /// Each frame's head and payload, and what it adds to `control_bytes`.
    channels: [VecDeque<(Pieces, usize)>; 2],
    /// Chunks are left out, since credit bounds them.
    pub control_bytes: usize,
}

impl Outbox {
    pub fn push(&mut self, frame: Frame) {
        let mut head = Vec::with_capacity(128);
        frame.encode_head(&mut head);
        let (channel, cost) = match frame.lane(1) {
            Some(_) => (Channel::Chunks, 0),
            None => (Channel::Control, head.len() + FRAME_OVERHEAD_BYTES),
        };
        self.control_bytes += cost;
        let pieces = iter::once(head.into()).chain(frame.payload.into_pieces()).collect();
        self.channels[channel as usize].push_back((pieces, cost));
    }

    pub fn is_empty(&self) -> bool {
        self.channels.iter().all(VecDeque::is_empty)
    }

    pub fn front(&mut self, channel: Channel) -> Option<&mut Pieces> {
        self.channels[channel as usize].front_mut().map(|(pieces, _)| pieces)
    }

    pub fn pop(&mut self, channel: Channel) -> Option<Pieces> {
        let (pieces, cost) = self.channels[channel as usize].pop_front()?;
        self.control_bytes -= cost;
        Some(pieces)
    }
}
