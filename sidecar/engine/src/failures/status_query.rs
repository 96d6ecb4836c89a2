//! Finds the ranks that are to blame when a collective times out.
//!
//! The pod that a call waits for is usually waiting too, so it must not simply be blamed. Instead
//! every pod of the group answers for its own ranks. The query is flooded, so that all pods which
//! time out share one. Replies are merged up a tree, and its root floods the result.
//!
//! A slow sidecar can hold the tree up. After a while, any pod that knows of a late rank floods
//! that. If none does, a pod names a sidecar that has stopped, and failing that, nobody is named.

use std::time::{Duration, Instant};

use paceline_core::{PodIndex, RankSet};
use paceline_protocol::{
    Fault, FaultKind, Seq, limits,
    peer::{Body, StatusMessage, StatusReply},
};

use super::Overlay;
use crate::{
    calls::{Clients, Open},
    groups::Group,
    peers::Peers,
};

/// A client gives up on its sidecar 10 s after a call's deadline, so a query must end before that.
const LONGEST_PATIENCE: Duration = Duration::from_secs(6);
/// How long the last flood has to arrive.
const FLOOD_TIME: Duration = Duration::from_secs(2);

pub struct StatusQuery {
    seq: Seq,
    began: Instant,
    /// How long a sidecar has to answer before its own ranks may be named.
    patience: Duration,
    /// The children in the tree that have not replied.
    unanswered: Vec<PodIndex>,
    /// The replies of this pod's subtree so far, merged into one.
    reply: StatusReply,
    result: Option<StatusReply>,
}

fn has_findings(reply: &StatusReply) -> bool {
    !reply.absent.is_empty() || !reply.stopped.is_empty()
}

impl StatusQuery {
    /// Joins the query about a collective, with this pod's own reply.
    pub fn join(
        peers: &mut Peers,
        group: &Group,
        (seq, waited): (Seq, Duration),
        reply: StatusReply,
        (began, patience): (Instant, Duration),
    ) -> Self {
        let (patience, unanswered) =
            (patience.min(LONGEST_PATIENCE), Overlay::of(&group.members).children());
        let mut query = Self { seq, began, patience, unanswered, reply, result: None };
        query.send(
            peers,
            group,
            Overlay::of(&group.members).neighbours(),
            &StatusMessage::Query(waited),
        );
        query.pass_up(peers, group);
        query
    }

    fn send(&self, peers: &mut Peers, group: &Group, pods: Vec<PodIndex>, message: &StatusMessage) {
        let (group, seq) = (group.members.id, self.seq);
        peers.send_to_all(pods, &Body::Status { group, seq, message: message.clone() });
    }

    fn pass_up(&mut self, peers: &mut Peers, group: &Group) {
        if !self.unanswered.is_empty() {
            return;
        }
        match Overlay::of(&group.members).parent() {
            Some(pod) => {
                self.send(peers, group, vec![pod], &StatusMessage::Reply(self.reply.clone()))
            }
            None => self.end(peers, group, self.reply.clone()),
        }
    }

    fn end(&mut self, peers: &mut Peers, group: &Group, result: StatusReply) {
        if self.result.is_none() {
            let message = StatusMessage::Result(result.clone());
            self.send(peers, group, Overlay::of(&group.members).neighbours(), &message);
            self.result = Some(result);
        }
    }

    pub fn receive(
        &mut self,
        peers: &mut Peers,
        group: &Group,
        from: PodIndex,
        mut message: StatusMessage,
    ) {
        if let StatusMessage::Reply(reply) | StatusMessage::Result(reply) = &mut message
            && let Some((_, call)) = &mut reply.elsewhere
        {
            *call = call[..call.floor_char_boundary(limits::LABEL_BYTES)].into();
        }
        match message {
            StatusMessage::Reply(reply) if self.unanswered.contains(&from) => {
                self.unanswered.retain(|pod| *pod != from);
                self.reply.absent.add(&reply.absent);
                self.reply.stopped.add(&reply.stopped);
                self.reply.is_whole &= reply.is_whole;
                self.reply.elsewhere = self.reply.elsewhere.take().or(reply.elsewhere);
                self.pass_up(peers, group);
            }
            StatusMessage::Result(result) => self.end(peers, group, result),
            StatusMessage::Query(_) | StatusMessage::Reply(_) => {}
        }
    }

    /// The pods that this one needs to hear from.
    pub fn awaited(&self, group: &Group) -> Vec<PodIndex> {
        let pods = self.unanswered.iter().copied().chain(Overlay::of(&group.members).parent());
        pods.filter(|_| self.result.is_none()).collect()
    }

    /// Floods what this pod knows, once the tree has had its time. `mute` are those of the awaited
    /// pods that are known to have stopped.
    pub fn tick(&mut self, peers: &mut Peers, group: &Group, now: Instant, mute: &[PodIndex]) {
        if has_findings(&self.reply) && now >= self.began + self.patience / 2 {
            self.end(peers, group, StatusReply { is_whole: false, ..self.reply.clone() });
        } else if !mute.is_empty() && now >= self.began + self.patience {
            let ranks = mute.iter().flat_map(|pod| group.members.placement.ranks_in(*pod));
            let mute = group.members.to_world(ranks.copied());
            self.end(peers, group, StatusReply { mute, ..StatusReply::default() });
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.began + self.patience + FLOOD_TIME
    }

    /// Returns the error of a call that has timed out, once that is known. If no rank is at
    /// fault, the call gets a little longer to finish.
    pub fn failure_report(&self, now: Instant, group: &Group) -> Option<Fault> {
        let Overdue { seq, oldest, timeout } =
            overdue(group, now).filter(|call| call.seq == self.seq)?;
        let unknown = StatusReply::default();
        let result = self.result.as_ref().or(self.is_over(now).then_some(&unknown))?;
        let StatusReply { absent, stopped, mute, elsewhere, is_whole } = result;
        let found = has_findings(result);
        if !found && mute.is_empty() && now < self.began + self.patience / 2 {
            return None;
        }
        let findings = [
            (absent, "never made the call"),
            (stopped, "stopped in the middle of the call"),
            (mute, "cannot be asked, as the sidecar does not answer"),
        ];
        let mut at_fault = RankSet::default();
        let mut causes = Vec::new();
        for (ranks, cause) in findings.iter().filter(|(ranks, _)| !ranks.is_empty()) {
            at_fault.add(ranks);
            causes.push(format!("{} {cause}", group.members.roster.describe(ranks)));
        }
        causes.extend(elsewhere.iter().map(|(rank, call)| format!("rank {rank} is in {call}")));
        let advice = match (found, mute.is_empty(), is_whole) {
            (true, ..) => "look at the log there, or at its stack with py-spy or gdb",
            (false, false, _) => "check that pod's load and network, or raise the timeout",
            (false, true, true) => "every rank made the call, but it needs more time",
            (false, true, false) => {
                "no rank is known to be late, but some pods were held up; check their load and the network, or raise the timeout"
            }
        };
        causes.push(advice.into());
        let (operation, remarks) = (&oldest.call.operation, &oldest.call.remarks);
        let (call, causes) = (group.members.name_call(seq), causes.join("; "));
        let detail = format!("{operation}{remarks}, {call}, timed out after {timeout:?}: {causes}");
        Some(Fault::new(FaultKind::Stall, at_fault, detail))
    }
}

/// A collective whose time is up.
pub struct Overdue<'a> {
    /// The oldest unfinished one, since any later call waits behind that.
    pub seq: Seq,
    oldest: &'a Open,
    pub timeout: Duration,
}

pub fn overdue(group: &Group, now: Instant) -> Option<Overdue<'_>> {
    let (_, late) = group.collective_calls().find(|(_, open)| open.deadline <= now)?;
    let (seq, oldest) = group.collective_calls().next()?;
    Some(Overdue { seq, oldest, timeout: late.timeout })
}

/// Answers a status query: which of this pod's ranks have not done their part in a collective.
pub fn status_of<'a>(
    clients: &Clients,
    group: &Group,
    (seq, waited): (Seq, Duration),
    all_groups: impl Iterator<Item = &'a Group>,
) -> StatusReply {
    let mut absent = group.absent_from(seq);
    // A rank is not late if an earlier collective has kept it for most of the time that others waited.
    let since = clients.now().checked_sub(waited / 2);
    let is_excused = !absent.is_empty() && since.is_some_and(|since| group.was_held_up(seq, since));
    if is_excused {
        absent = RankSet::default();
    }
    let stopped = group.calls().filter(|open| clients.has_stopped(open)).map(|open| open.rank);
    let mut calls = all_groups.flat_map(|other| other.calls().map(move |open| (other, open)));
    let elsewhere = calls.find_map(|(other, open)| {
        let rank = other.members.world_ranks[open.rank.index()];
        let call = || format!("{} in {}", open.call.operation, other.members.name());
        absent.contains(rank).then(|| (rank, call()))
    });
    let stopped = group.members.to_world(stopped);
    StatusReply { absent, stopped, elsewhere, mute: RankSet::default(), is_whole: !is_excused }
}
