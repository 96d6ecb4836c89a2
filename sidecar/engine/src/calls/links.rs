//! The chunks that one call has received from each pod, and its credit for sending to each.

use std::collections::BTreeMap;

use paceline_core::{
    PodIndex,
    schedule::{LINES, Window},
};
use paceline_protocol::peer::Payload;

use crate::peers::Violation;

/// Names the sequences of chunks to and from a pod, on one of a schedule's lines.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub pod: PodIndex,
    pub line: u8,
}

/// Chunks may come before the call's plan is known, and lanes may bring them out of order.
#[derive(Default)]
pub struct Links {
    window: Window,
    arrivals: BTreeMap<Link, Arrivals>,
    credit: BTreeMap<Link, Credit>,
}

#[derive(Default)]
struct Arrivals {
    read: u64,
    chunks: BTreeMap<u64, Payload>,
}

#[derive(Default)]
struct Credit {
    /// The chunks of steps that have started.
    planned: u64,
    sent: u64,
    read: u64,
}

impl Links {
    /// Sets the window for sending. A sender may know of a longer path than its receiver does, so
    /// arrivals are only held to the largest.
    #[must_use]
    pub fn with_window(self, window: Window) -> Self {
        Self { window, ..self }
    }

    pub fn put(&mut self, from: Link, index: u64, chunk: Payload) -> Result<(), Violation> {
        let arrivals = self.arrivals.entry(from).or_default();
        let credited = (arrivals.read..arrivals.read + Window::LARGEST.chunks()).contains(&index);
        if from.line >= LINES || !credited || arrivals.chunks.insert(index, chunk).is_some() {
            return Err(Violation(from.pod, "a chunk that it had no credit for"));
        }
        Ok(())
    }

    pub(super) fn has_next(&self, from: Link) -> bool {
        self.arrivals
            .get(&from)
            .is_some_and(|arrivals| arrivals.chunks.contains_key(&arrivals.read))
    }

    /// Returns the next chunk, and how many have been read including this one.
    pub(super) fn take(&mut self, from: Link) -> Option<(Payload, u64)> {
        let arrivals = self.arrivals.get_mut(&from)?;
        let chunk = arrivals.chunks.remove(&arrivals.read)?;
        arrivals.read += 1;
        Some((chunk, arrivals.read))
    }

    pub fn credit(&mut self, from: Link, read: u64) {
        if let Some(credit) = self.credit.get_mut(&from) {
            credit.read = read.clamp(credit.read, credit.sent);
        }
    }

    /// Returns the index that a chunk will have, whose step has just started.
    pub(super) fn plan(&mut self, to: Link) -> u64 {
        let credit = self.credit.entry(to).or_default();
        credit.planned += 1;
        credit.planned - 1
    }

    /// Returns the index of the next chunk, if there is credit for it.
    pub(super) fn spend(&mut self, to: Link) -> Option<u64> {
        let credit = self.credit.entry(to).or_default();
        (credit.sent < credit.read + self.window.chunks()).then(|| {
            credit.sent += 1;
            credit.sent - 1
        })
    }
}
