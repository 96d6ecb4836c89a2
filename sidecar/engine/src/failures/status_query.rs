//! Finds the ranks that are to blame when a collective times out.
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
    peer::{Body, StatusReply},
};

use crate::{calls::Clients, groups::Group, peers::Peers};

/// How long a sidecar has to answer before its own ranks are named.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct StatusQuery {
    pub seq: Seq,
    /// The start of the error message, such as
    /// "allreduce(...), collective 4 of the world, timed out after 30s"
    subject: String,
    unanswered: BTreeSet<PodIndex>,
    /// The replies so far, merged into one.
    reply: StatusReply,
    deadline: Instant,
}

impl StatusQuery {
    /// Opens a status query if a collective's time is up. It asks about the oldest unfinished one,
    /// since that is the one that any later call is waiting behind.
    pub fn open(
        peers: &mut Peers,
        now: Instant,
        group: &Group,
        has_left: impl Fn(PodIndex) -> bool,
    ) -> Option<Self> {
        let (_, late) = group.collective_calls().find(|(_, open)| open.deadline <= now)?;
        let (seq, oldest) = group.collective_calls().next()?;
        let operation = &oldest.call.operation;
        let call = group.members.name_call(seq);
        let subject = format!(
            "{operation}{}, {call}, timed out after {:?}",
            oldest.call.remarks, late.timeout
        );
        let pods = group.members.placement.pods().iter().copied();
        let unanswered: BTreeSet<_> =
            pods.filter(|pod| *pod != peers.pod() && !has_left(*pod)).collect();
        for pod in &unanswered {
            peers.send(*pod, Body::StatusQuery { group: group.members.id, seq });
        }
        Some(Self {
            seq,
            subject,
            unanswered,
            reply: StatusReply::default(),
            deadline: now + PATIENCE,
        })
    }

    pub fn add_reply(&mut self, from: PodIndex, reply: StatusReply) {
        self.unanswered.remove(&from);
        self.reply.absent.add(&reply.absent);
        self.reply.stopped.add(&reply.stopped);
        self.reply.elsewhere = self.reply.elsewhere.take().or(reply.elsewhere);
    }

    /// Returns the error once all pods have answered and someone is at fault, or at the deadline.
    pub fn failure_report(&self, now: Instant, group: &mut Group) -> Option<Fault> {
        let StatusReply { absent, stopped, elsewhere } = &self.reply;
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
        let mut at_fault = RankSet::default();
        let mut causes = Vec::new();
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

/// Answers a status query: which of this pod's ranks have not done their part in a collective.
pub fn status_of<'a>(
    clients: &Clients,
    group: &Group,
    seq: Seq,
    all_groups: impl Iterator<Item = &'a Group>,
) -> StatusReply {
    let absent = group.absent_from(seq);
    let stopped = group.calls().filter(|open| clients.has_stopped(open)).map(|open| open.rank);
    let mut calls = all_groups.flat_map(|other| other.calls().map(move |open| (other, open)));
    let elsewhere = calls.find_map(|(other, open)| {
        let rank = other.members.world_ranks[open.rank.index()];
        let call = || format!("{} in {}", open.call.operation, other.members.name());
        absent.contains(rank).then(|| (rank, call()))
    });
    StatusReply { absent, stopped: group.members.to_world(stopped), elsewhere }
}
