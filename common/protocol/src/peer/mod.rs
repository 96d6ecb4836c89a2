//! The protocol between two sidecars, and the settings that choose the network for it.

mod codec;
mod frame;
mod interface;
mod payload;
mod transport;

pub use self::{
    codec::{Decoder, PREAMBLE, VERSION},
    frame::{
        Body, Departure, Envelope, Flow, Frame, Gossip, GroupBody, Manner, MessageId, Note,
        SharedArguments, Signature, StatusMessage, StatusReply, Summary, Tally, chunk_lane,
    },
    interface::Interface,
    payload::Payload,
    transport::Transport,
};
pub use crate::encoding::wire_bytes;
