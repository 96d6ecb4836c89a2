//! The state of the simulated coordinator, its store, and the roster streams.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_coordinator::{Announcer, Line, Membership, Shape, Summary};
use paceline_protocol::{
    Epoch,
    roster::{Announcement, Report, Roster, RosterChange},
};

use crate::network::Host;

/// `Up` and `Down` carry the number of their stream.
pub enum Message {
    Up(Host, u64, Box<Report>),
    Down(Host, u64, Arc<Line>),
    Connect,
    Decide,
}

#[derive(Default)]
pub struct Stream {
    pub number: u64,
    pub is_open: bool,
    pub blocked_since: Option<Instant>,
    pub report: Report,
    /// Each connection has a new one.
    pub announcer: Option<Announcer>,
    /// The epoch of the last roster that has arrived.
    pub roster_epoch: Option<Epoch>,
    pub sent: Sent,
    /// Announcements take this much longer.
    pub lag: Duration,
}

/// What the coordinator has sent to one pod, on all its connections.
#[derive(Debug, Default, Clone, Copy)]
pub struct Sent {
    /// Everything but whole rosters.
    pub announcements: usize,
    pub bytes: usize,
    pub whole_rosters: usize,
    pub whole_roster_bytes: usize,
}

impl Sent {
    pub fn count(&mut self, line: &Line) {
        let (count, bytes) = match line.announcement() {
            Announcement::Roster(_) => (&mut self.whole_rosters, &mut self.whole_roster_bytes),
            _ => (&mut self.announcements, &mut self.bytes),
        };
        *count += 1;
        *bytes += line.bytes().len();
    }
}

pub struct Control {
    pub shape: Shape,
    /// `None` while the operator is down.
    pub membership: Option<Membership>,
    pub summary: Summary,
    /// The operator dies right after it has stored its next roster.
    pub dies_storing: bool,
    pub stored: Option<Arc<Roster>>,
    /// The roster of each epoch. All pods share these, so that a large job fits into memory.
    pub rosters: BTreeMap<Epoch, Arc<Roster>>,
    pub next_round: Option<Instant>,
    /// No round begins before this.
    pub paused_until: Option<Instant>,
}

impl Control {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            membership: Some(Membership::new(shape, Epoch(0))),
            summary: Summary::default(),
            dies_storing: false,
            stored: None,
            rosters: BTreeMap::new(),
            next_round: None,
            paused_until: None,
        }
    }

    /// Keeps a new roster. The change that announces it must give the same, and is checked here
    /// once for all pods.
    pub fn keep(&mut self, roster: &Arc<Roster>) {
        if let Some((_, last)) = self.rosters.last_key_value() {
            let changed = RosterChange::between(last, roster).apply(Some(last));
            assert_eq!(changed.as_ref(), Ok(&**roster));
        }
        self.rosters.insert(roster.epoch, roster.clone());
    }
}
