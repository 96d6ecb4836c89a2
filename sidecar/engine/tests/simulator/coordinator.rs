//! The state of the simulated coordinator, its store, and the roster streams.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_coordinator::{Membership, Shape, Summary};
use paceline_protocol::{
    Epoch,
    roster::{Announcement, Progress, Report, Roster},
};

use crate::network::Host;

/// `Up` and `Down` carry the number of their stream.
pub enum Message {
    Up(Host, u64, Box<Report>),
    Down(Host, u64, Box<Announcement>),
    Connect,
    Decide,
}

#[derive(Default)]
pub struct Stream {
    pub number: u64,
    pub is_open: bool,
    pub blocked_since: Option<Instant>,
    pub report: Report,
    pub told: (Option<Epoch>, Option<Progress>),
    /// Announcements take this much longer.
    pub lag: Duration,
}

pub struct Control {
    pub shape: Shape,
    /// `None` while the operator is down.
    pub membership: Option<Membership>,
    pub summary: Summary,
    /// The operator dies right after it has stored its next roster.
    pub dies_storing: bool,
    pub stored: Option<Arc<Roster>>,
    pub next_round: Option<Instant>,
}

impl Control {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            membership: Some(Membership::new(shape, Epoch(0))),
            summary: Summary::default(),
            dies_storing: false,
            stored: None,
            next_round: None,
        }
    }
}
