//! Announcements that are serialised once, however many streams send them.

use std::sync::{Arc, OnceLock};

use paceline_io::to_line;
use paceline_protocol::{
    Epoch,
    roster::{Announcement, Roster, RosterChange},
};

#[derive(Debug)]
pub struct Line {
    announcement: Announcement,
    bytes: OnceLock<Box<[u8]>>,
}

impl Line {
    pub(crate) fn new(announcement: Announcement) -> Arc<Self> {
        Arc::new(Self { announcement, bytes: OnceLock::new() })
    }

    pub fn announcement(&self) -> &Announcement {
        &self.announcement
    }

    /// What is written to the stream, with its newline.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get_or_init(|| serialise(&self.announcement).into())
    }
}

pub fn serialise(announcement: &Announcement) -> Vec<u8> {
    to_line(announcement).expect("an announcement has no maps, so JSON can hold it")
}

/// The two ways to announce one roster.
#[derive(Debug, Clone)]
pub struct RosterLines {
    pub epoch: Epoch,
    whole: Arc<Line>,
    /// With the epoch of the roster that it changes.
    change: Option<(Epoch, Arc<Line>)>,
}

impl RosterLines {
    pub fn new(previous: Option<&Roster>, roster: &Arc<Roster>) -> Self {
        let change = |previous: &Roster| {
            let change = RosterChange::between(previous, roster);
            (previous.epoch, Line::new(Announcement::RosterChange(change)))
        };
        let whole = Line::new(Announcement::Roster(roster.clone()));
        Self { epoch: roster.epoch, whole, change: previous.map(change) }
    }

    /// The line for a sidecar that can apply a change to the roster of `held`.
    pub fn after(&self, held: Option<Epoch>) -> Arc<Line> {
        let change = self.change.as_ref().filter(|(base, _)| Some(*base) == held);
        change.map_or(&self.whole, |(_, line)| line).clone()
    }
}

/// An epoch has only one roster.
impl PartialEq for RosterLines {
    fn eq(&self, other: &Self) -> bool {
        self.epoch == other.epoch
    }
}

impl Eq for RosterLines {}
