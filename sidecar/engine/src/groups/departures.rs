//! Ranks that have left a group cleanly. Only the calls that they never made fail because of that.

use std::collections::BTreeMap;

use paceline_core::{Rank, RankSet};
use paceline_protocol::{
    Fault, FaultKind, Seq,
    peer::{Manner, Tally},
};

use super::members::Members;

struct Departed {
    manner: Manner,
    cause: Option<Fault>,
    tally: Tally,
}

#[derive(Default)]
pub struct Departures {
    ranks: BTreeMap<Rank, Departed>,
    /// The first collective that some rank will never make.
    pub end: Option<Seq>,
}

impl Departures {
    pub fn add(&mut self, rank: Rank, manner: Manner, cause: Option<Fault>, tally: Tally) {
        self.end = Some(self.end.map_or(tally.next, |end| end.min(tally.next)));
        self.ranks.insert(rank, Departed { manner, cause, tally });
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, Manner, &Option<Fault>)> {
        self.ranks.iter().map(|(rank, gone)| (*rank, gone.manner, &gone.cause))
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
        let unprovoked: Vec<_> = departed.iter().filter(|(_, gone)| gone.cause.is_none()).collect();
        if unprovoked.is_empty()
            && let Some(cause) = departed.iter().find_map(|(_, gone)| gone.cause.clone())
        {
            return cause;
        }
        let at_fault: RankSet = members.to_world(unprovoked.iter().map(|(rank, _)| *rank));
        let how = match unprovoked.first().map(|(_, gone)| gone.manner) {
            Some(Manner::Regrouped) => "called regroup()",
            Some(Manner::Closed) => "closed the communicator",
            Some(Manner::Detached) => "ended or destroyed its process group",
            Some(Manner::Exited) | None => "exited with status 0",
        };
        let detail = format!("{} {how} without making {what}", members.roster.describe(&at_fault));
        Fault::new(FaultKind::PeerLost, at_fault, detail)
    }
}
