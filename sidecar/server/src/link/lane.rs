//! What a transport must implement, and the events that it reports.

use std::time::{Duration, Instant};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    insight::LinkState,
    peer::{Body, Frame, Payload},
    roster::{PublicKey, Roster},
};
use rustix::event::PollFd;

#[derive(Debug)]
pub enum LinkEvent {
    Frame(PodIndex, Frame),
    /// A connection has opened, with about this round trip.
    Opened(PodIndex, Duration),
    /// A task has been run.
    Computed,
    /// Frames to or from this pod may have been lost.
    Broken {
        pod: PodIndex,
        key: PublicKey,
        cause: String,
    },
}

/// The frame after which a connection closes. No engine sees it, so its epoch does not matter.
pub fn idle_frame() -> Frame {
    Frame { epoch: Epoch::default(), body: Body::Idle, payload: Payload::default() }
}

/// A socket with a connection to each peer. No method blocks.
pub trait Lane: Send {
    fn port(&self) -> u16;
    /// A key that has left the roster loses its connection, and cannot make another.
    fn set_roster(&mut self, roster: &Roster);
    fn send(&mut self, to: PodIndex, frame: Frame);
    /// Has both sides close their open connections to each other, without losing a frame.
    fn retire(&mut self, to: PodIndex);
    /// Reads what has arrived. Returns true if anything had.
    fn receive(&mut self, now: Instant) -> bool;
    fn next_event(&mut self) -> Option<LinkEvent>;
    /// Sends what is due. Returns true if anything was.
    fn transmit(&mut self, now: Instant) -> bool;
    fn next_timer(&self) -> Option<Instant>;
    fn descriptor(&self) -> PollFd<'_>;
    /// Closes the sending side of its connections. Returns true once every peer has all of it.
    fn finish(&mut self) -> bool;
    fn hang_up_all(&mut self);
    /// Describes the link to each peer that it has dialled. Packets count from the connection's
    /// start.
    fn states(&mut self) -> Vec<LinkState>;
    /// Returns the value for `Setup::udp`.
    fn udp(&self) -> Option<(bool, usize, usize)> {
        None
    }
    #[cfg(test)]
    fn failed_attempts(&mut self, pod: PodIndex) -> Option<u32>;
}
