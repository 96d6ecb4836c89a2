//! Ranks that have left a group cleanly. Only the calls that they never made fail because of that.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::{Rank, RankSet};
use paceline_protocol::{
    Fault, FaultKind, Seq,
    peer::{Departure, Manner, Tally},
};

use super::members::Members;

/// How many of the ranks that never made a collective are named to other pods.
const PASSED_ON: usize = 8;

struct Departed {
    whole: Arc<Departure>,
    /// What the rank has done in this group.
    tally: Tally,
}

#[derive(Default)]
pub struct Departures {
    ranks: BTreeMap<Rank, Departed>,
    /// The first collective that some rank will never make.
    pub end: Option<Seq>,
    /// The last `end` that other pods have been told of.
    told_end: Option<Seq>,
}

impl Departures {
    pub fn add(&mut self, rank: Rank, whole: Arc<Departure>, tally: Tally) {
        self.end = Some(self.end.map_or(tally.next, |end| end.min(tally.next)));
        self.ranks.insert(rank, Departed { whole, tally });
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Arc<Departure>)> {
        self.ranks.iter().map(|(rank, gone)| (*rank, &gone.whole))
    }

    /// Returns some of the departures that `end` follows from, unless it has done so before.
    pub fn take_untold(&mut self) -> impl Iterator<Item = &Arc<Departure>> {
        let is_new = std::mem::replace(&mut self.told_end, self.end) != self.end;
        let end = self.end.filter(|_| is_new);
        let missing = self.ranks.values().filter(move |gone| Some(gone.tally.next) == end);
        missing.take(PASSED_ON).map(|gone| &gone.whole)
    }

    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty()
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.ranks.contains_key(&rank)
    }

    /// How many messages `src` sent to `dst`, if it will send no more.
    pub fn total_sent(&self, src: Rank, dst: Rank) -> Option<u64> {
        let sent = &self.ranks.get(&src)?.tally.sent;
        Some(sent.iter().find(|(to, _)| *to == dst).map_or(0, |(_, count)| *count))
    }

    /// Why the collective at `end`, and so every later one, cannot finish.
    pub fn collective_fault(&self, members: &Members) -> Option<Fault> {
        let end = self.end?;
        let missing = self.ranks.iter().filter(|(_, gone)| gone.tally.next == end);
        Some(self.fault(members, missing.map(|(rank, _)| *rank), &members.name_call(end)))
    }

    /// The error of a call that needs these departed ranks for `what`.
    pub fn fault(&self, members: &Members, ranks: impl Iterator<Item = Rank>, what: &str) -> Fault {
        let departed: Vec<_> =
            ranks.filter_map(|rank| Some((rank, self.ranks.get(&rank)?))).collect();
        // A rank that left because of an error is not to blame, and its error is passed on instead.
        let unprovoked: Vec<_> =
            departed.iter().filter(|(_, gone)| gone.whole.cause.is_none()).collect();
        if unprovoked.is_empty()
            && let Some(cause) = departed.iter().find_map(|(_, gone)| gone.whole.cause.clone())
        {
            return cause;
        }
        let at_fault: RankSet = members.to_world(unprovoked.iter().map(|(rank, _)| *rank));
        let how = match unprovoked.first().map(|(_, gone)| gone.whole.manner) {
            Some(Manner::Regrouped) => "called regroup()",
            Some(Manner::Closed) => "closed the communicator",
            Some(Manner::Detached) => "ended or destroyed its process group",
            Some(Manner::Exited) | None => "exited with status 0",
        };
        let detail = format!("{} {how} without making {what}", members.roster.describe(&at_fault));
        Fault::new(FaultKind::PeerLost, at_fault, detail)
    }
}
