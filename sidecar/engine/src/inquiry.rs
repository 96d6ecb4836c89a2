//! Finds who holds up a collective that has timed out.
//!
//! The pod that a call waits for is usually waiting too, so it must not simply be blamed. Instead
//! every pod of the group is asked about its own ranks.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{
    Fault, FaultKind, Seq,
    peer::{Body, Testimony},
};

use crate::{context::Context, group::Group};

/// How long a sidecar has to answer before its own ranks are named.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Inquiry {
    pub seq: Seq,
    /// "allreduce(...), collective 4 of the world, timed out after 30s"
    subject: String,
    unanswered: BTreeSet<PodIndex>,
    testimony: Testimony,
    deadline: Instant,
}

impl Inquiry {
    /// Opens an inquiry if a collective's time is up. It asks about the oldest unfinished one,
    /// since that is the one that any later call is waiting behind.
    pub fn open(
        cx: &mut Context,
        group: &Group,
        has_left: impl Fn(PodIndex) -> bool,
    ) -> Option<Self> {
        let (_, late) = group.collective_calls().find(|(_, open)| open.deadline <= cx.now)?;
        let (seq, oldest) = group.collective_calls().next()?;
        let (operation, call) = (&oldest.call.operation, group.members.name_call(seq));
        let subject = format!(
            "{operation}{}, {call}, timed out after {:?}",
            oldest.call.remarks, late.timeout
        );
        let pods = group.members.placement.pods().iter().copied();
        let unanswered: BTreeSet<_> =
            pods.filter(|pod| *pod != cx.pod && !has_left(*pod)).collect();
        unanswered
            .iter()
            .for_each(|pod| cx.send(*pod, Body::Inquiry { group: group.members.id, seq }));
        Some(Self {
            seq,
            subject,
            unanswered,
            testimony: Testimony::default(),
            deadline: cx.now + PATIENCE,
        })
    }

    pub fn hear(&mut self, from: PodIndex, testimony: Testimony) {
        self.unanswered.remove(&from);
        self.testimony.absent.add(&testimony.absent);
        self.testimony.stopped.add(&testimony.stopped);
        self.testimony.elsewhere = self.testimony.elsewhere.take().or(testimony.elsewhere);
    }

    /// The verdict, once all have answered and someone is at fault, or patience has run out.
    pub fn verdict(&self, now: Instant, group: &mut Group) -> Option<Fault> {
        let Testimony { absent, stopped, elsewhere } = &self.testimony;
        let found = !absent.is_empty() || !stopped.is_empty();
        if now < self.deadline && !(found && self.unanswered.is_empty()) {
            return None;
        }
        let slow = group.waits_for(self.seq).filter(|_| !found && self.unanswered.is_empty());
        let members = &group.members;
        let ranks_of = |pods: &mut dyn Iterator<Item = &PodIndex>| {
            members.to_world(pods.flat_map(|pod| members.placement.ranks_in(*pod)).copied())
        };
        let findings = [
            (absent.clone(), "never made the call"),
            (stopped.clone(), "stopped in the middle of the call"),
            (
                ranks_of(&mut self.unanswered.iter()),
                "cannot be asked, as the sidecar does not answer",
            ),
            (
                ranks_of(&mut slow.iter()),
                "made the call like all others, but its data is still on the way",
            ),
        ];
        let (mut at_fault, mut causes) = (RankSet::default(), Vec::new());
        for (ranks, cause) in findings.iter().filter(|(ranks, _)| !ranks.is_empty()) {
            at_fault.add(ranks);
            causes.push(format!("{} {cause}", members.roster.describe(ranks)));
        }
        causes.extend(elsewhere.iter().map(|(rank, call)| format!("rank {rank} is in {call}")));
        causes.push(
            match (found, causes.is_empty()) {
                (true, _) => "look at the log there, or at its stack with py-spy or gdb",
                (false, false) => "check that pod's load and network, or raise the timeout",
                (false, true) => "every rank made the call, but it needs more time",
            }
            .into(),
        );
        Some(Fault::new(
            FaultKind::Stall,
            at_fault,
            format!("{}: {}", self.subject, causes.join("; ")),
        ))
    }
}

/// What this pod knows of its own ranks' part in one collective.
pub fn testify<'a>(
    cx: &Context,
    group: &Group,
    seq: Seq,
    all: impl Iterator<Item = &'a Group>,
) -> Testimony {
    let absent = group.seats.iter().filter(|(_, seat)| seat.next <= seq).map(|(rank, _)| *rank);
    let absent = group.members.to_world(absent);
    let stopped = group.calls().filter(|open| cx.has_stopped(open)).map(|open| open.rank);
    let elsewhere = all.flat_map(|other| other.calls().map(move |open| (other, open))).find_map(
        |(other, open)| {
            let rank = other.members.world_ranks[open.rank.index()];
            absent
                .contains(rank)
                .then(|| (rank, format!("{} in {}", open.call.operation, other.members.name())))
        },
    );
    Testimony { absent, stopped: group.members.to_world(stopped), elsewhere }
}
