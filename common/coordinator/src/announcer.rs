//! Decides what one stream has yet to be told. It does no I/O.

use std::sync::Arc;

use paceline_protocol::{
    Epoch,
    roster::{Announcement, Progress, PublicKey},
};

use crate::{line::Line, membership::View};

pub struct Announcer {
    key: PublicKey,
    compact: bool,
    roster_epoch: Option<Epoch>,
    told: Option<Progress>,
}

impl Announcer {
    /// For a new stream. `compact` and `roster_epoch` are those of its registration.
    pub fn new(key: PublicKey, compact: bool, roster_epoch: Option<Epoch>) -> Self {
        Self { key, compact, roster_epoch, told: None }
    }

    /// The lines that bring the stream up to date, in order. They then count as sent. A slow stream
    /// may skip any number of views.
    pub fn catch_up(&mut self, view: &View) -> impl Iterator<Item = Arc<Line>> + use<> {
        [self.roster(view), self.progress(view)].into_iter().flatten()
    }

    fn roster(&mut self, view: &View) -> Option<Arc<Line>> {
        let lines = view.roster_lines.as_ref()?;
        let held = self.roster_epoch.replace(lines.epoch);
        (held != Some(lines.epoch)).then(|| lines.after(held.filter(|_| self.compact)))
    }

    fn progress(&mut self, view: &View) -> Option<Arc<Line>> {
        let mut progress = view.progress(self.key, self.compact);
        if let Some(told) = self.told.as_ref().filter(|told| told.epoch == progress.epoch) {
            // A pod that resumes takes its place from the roster. So it need not hear how the place
            // that it is expected to have moves with each pod that comes or goes.
            if let Some((old, new)) = told.start.zip(progress.start)
                && (progress.resumption.is_some() && old.restarts == new.restarts)
            {
                progress.start = told.start;
            }
            if *told == progress {
                return None;
            }
        }
        self.told = Some(progress.clone());
        Some(Line::new(Announcement::Progress(progress)))
    }
}
