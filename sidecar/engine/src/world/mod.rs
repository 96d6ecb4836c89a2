//! One membership epoch: its groups, and the calls and frames that reach them.

mod gossip;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Fault, GroupId, GroupInfo, Operation, Seq, limits,
    peer::{Body, Gossip, GroupBody, Manner, Payload, StatusMessage},
    roster::Roster,
};
use smallvec::SmallVec;

use crate::{
    calls::{Clients, Open, validation},
    failures::{
        Overlay,
        detection::{self, Detector},
        news::News,
        status_query::StatusQuery,
    },
    groups::{Group, GroupError, Members},
    peers::{Peers, Violation, budget::Reservation},
};

/// A message about a group that this pod may be about to make. A split finishes at a different time
/// in each pod, so the others may use the new group first.
enum Deferred {
    Frame(GroupId, GroupBody),
    Gossip(Gossip),
}

pub struct World {
    roster: Arc<Roster>,
    groups: BTreeMap<GroupId, Group>,
    /// The groups that have transfers running.
    moving: BTreeSet<GroupId>,
    news: News,
    /// Pods that have finished, of which only the coordinator has told this one.
    finished_unseen: BTreeSet<PodIndex>,
    queries: BTreeMap<(GroupId, Seq), StatusQuery>,
    deferred: Vec<(PodIndex, Deferred, Reservation)>,
    fault: Option<Fault>,
}

impl World {
    pub fn new(peers: &mut Peers, roster: Arc<Roster>) -> Self {
        let ranks = (0..roster.size()).map(Rank).collect();
        let members = Members::new(GroupId::WORLD, roster.clone(), ranks, peers.pod());
        for pod in Overlay::of(&members).neighbours() {
            peers.contacts_mut().add_neighbour(pod);
            peers.send(pod, Body::Heartbeat);
        }
        Self {
            groups: [(GroupId::WORLD, Group::new(members))].into(),
            moving: BTreeSet::new(),
            news: News::default(),
            finished_unseen: BTreeSet::new(),
            queries: BTreeMap::new(),
            deferred: Vec::new(),
            fault: None,
            roster,
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.values()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Open> {
        self.groups().flat_map(Group::calls)
    }

    /// The error that aborted the epoch.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether any rank of the job has exited cleanly.
    pub fn has_exits(&self) -> bool {
        self.news.has_exits()
    }

    /// The error that aborted the epoch or, if there is none, the errors of the failed groups.
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        let groups = self.fault.is_none().then(|| self.groups().filter_map(Group::fault));
        self.fault.iter().chain(groups.into_iter().flatten())
    }

    /// Finds a group. A group of a grouping is set up on first use, if it has ranks in this pod.
    fn group(&mut self, id: GroupId) -> Option<&mut Group> {
        if let Some(part) = id.part.filter(|_| !self.groups.contains_key(&id)) {
            if self.family(id).len() > limits::OPEN_GROUPS * self.roster.ranks_per_pod as usize {
                return None;
            }
            let mut group = self.groups.get(&id.base())?.subgroup(id, part.ranks)?;
            if let Some(fault) = &self.fault {
                group.inherit_fault(fault);
            }
            self.groups.insert(id, group);
        }
        self.groups.get_mut(&id)
    }

    /// Lists a group's base, followed by the groups of that base's groupings.
    fn family(&self, id: GroupId) -> Vec<GroupId> {
        self.groups
            .range(id.base()..)
            .map(|(id, _)| *id)
            .take_while(|other| other.base == id.base)
            .collect()
    }

    fn open_splits_of(&mut self, rank: Rank) -> usize {
        let splits =
            self.groups.iter_mut().filter(|(id, _)| **id != GroupId::WORLD && id.part.is_none());
        splits.filter_map(|(_, group)| group.local_member(rank)).count()
    }

    /// Describes a group to one of its local members, which is given by its world rank.
    pub fn group_info(&mut self, id: GroupId, rank: Rank) -> Result<GroupInfo, Fault> {
        let group = self.group(id).ok_or_else(no_such_group)?;
        let (rank, _) = group.local_member(rank).ok_or_else(no_such_group)?;
        Ok(group.members.info(rank))
    }

    /// Starts a call of the local rank `world_rank` in its group, or refuses it.
    pub fn submit(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        world_rank: Rank,
        mut open: Open,
    ) {
        match self.admit(clients, world_rank, &mut open) {
            Ok(()) => self.act(clients, peers, open.call.group, |group, clients, peers| {
                group.submit(clients, peers, open)
            }),
            Err(fault) => clients.finish(open, Err(fault)),
        }
    }

    fn admit(
        &mut self,
        clients: &mut Clients,
        world_rank: Rank,
        open: &mut Open,
    ) -> Result<(), Fault> {
        let call = &open.call;
        let too_many = matches!(call.operation, Operation::Split { .. } | Operation::Form { .. })
            && self.open_splits_of(world_rank) >= limits::OPEN_GROUPS;
        let group = self.group(call.group).ok_or_else(no_such_group)?;
        let size = group.members.size();
        let (rank, member) = group.local_member(world_rank).ok_or_else(no_such_group)?;
        let result = if too_many {
            Err(Fault::limit(format!(
                "a rank may have {} open communicators; close some",
                limits::OPEN_GROUPS
            )))
        } else {
            validation::check(call, rank, size)
        };
        clients.note_admission(call, result.is_ok());
        member.refused += u64::from(result.is_err());
        open.rank = rank;
        open.refused = member.refused;
        result
    }

    /// Counts a call of a local rank that was refused before it reached its group.
    pub fn count_refusal(&mut self, id: GroupId, rank: Rank) {
        if let Some((_, member)) = self.group(id).and_then(|group| group.local_member(rank)) {
            member.refused += 1;
        }
    }

    /// Closes a group for one local rank, once that rank's calls in it have finished.
    pub fn close_group(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        id: GroupId,
        rank: Rank,
    ) {
        self.act(clients, peers, id, |group, _, _| {
            if let Some((_, member)) = group.local_member(rank) {
                member.closing = true;
            }
            Ok(())
        });
    }

    pub fn is_member(&mut self, id: GroupId, rank: Rank) -> bool {
        self.group(id).is_some_and(|group| group.local_member(rank).is_some())
    }

    /// Runs `action` on a group, and then deals with all that follows from it: a failure, new
    /// groups, members that can now close the group, and messages that no longer have to wait.
    fn act(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        id: GroupId,
        action: impl FnOnce(&mut Group, &mut Clients, &mut Peers) -> Result<(), GroupError>,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let result = action(group, clients, peers);
        if let Err(GroupError::SeenByAll(fault)) = &result {
            group.fail(clients, peers, fault);
        }
        if group.is_moving() {
            self.moving.insert(id);
        } else {
            self.moving.remove(&id);
        }
        let new_groups = group.take_new_groups();
        let has_new_groups = !new_groups.is_empty();
        for members in new_groups {
            // With `Form`, each local member makes the same group, so it may exist already.
            self.groups.entry(members.id).or_insert_with(|| Group::new(members));
        }
        match result {
            Ok(()) | Err(GroupError::SeenByAll(_)) => {}
            Err(GroupError::SeenHere(fault)) => self.abort_group(clients, peers, id, fault),
            Err(GroupError::Violation(violation)) => {
                self.report_violation(clients, peers, violation)
            }
        }
        self.finish_closing(clients, peers, id);
        if has_new_groups || (!self.deferred.is_empty() && !self.is_splitting()) {
            for (from, deferred, _) in std::mem::take(&mut self.deferred) {
                match deferred {
                    Deferred::Frame(id, body) => {
                        self.group_frame(clients, peers, from, id, body, Payload::default())
                    }
                    Deferred::Gossip(gossip) => self.apply(clients, peers, from, gossip),
                }
            }
        }
    }

    /// Announces the local ranks that have closed the group, and frees it after the last of them.
    fn finish_closing(&mut self, clients: &mut Clients, peers: &mut Peers, id: GroupId) {
        while let Some(group) = self.groups.get_mut(&id)
            && let Some(world_rank) = group.close_next_member()
        {
            let was_last = group.is_closed();
            let family = self.family(id);
            let tallies =
                family.iter().filter_map(|id| self.groups[id].tally(world_rank)).collect();
            if was_last {
                for mut group in family.iter().filter_map(|id| self.groups.remove(id)) {
                    group.fail(clients, peers, &Fault::usage("the communicator is closed"));
                }
            }
            self.depart(clients, peers, world_rank, Manner::Closed, tallies);
        }
    }

    fn is_splitting(&self) -> bool {
        self.calls().any(|open| matches!(open.call.operation, Operation::Split { .. }))
    }

    fn defer(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        from: PodIndex,
        bytes: usize,
        deferred: Deferred,
    ) {
        match peers.reserve(from, bytes) {
            Ok(reservation) => self.deferred.push((from, deferred, reservation)),
            Err(violation) => self.report_violation(clients, peers, violation),
        }
    }

    /// Gives every transfer a turn. Returns true if any moved.
    pub fn work(&mut self, clients: &mut Clients, peers: &mut Peers) -> bool {
        let mut moved = false;
        for id in self.moving.iter().copied().collect::<SmallVec<[_; 4]>>() {
            self.moving.remove(&id);
            self.act(clients, peers, id, |group, clients, peers| {
                moved |= group.work(clients, peers)?;
                Ok(())
            });
        }
        moved
    }

    pub fn receive(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        detector: &Detector,
        from: PodIndex,
        body: Body,
        payload: Payload,
    ) {
        if !self.fits_roster(&body) {
            let violation = Violation(from, "ranks or pods that are not in the job");
            return self.report_violation(clients, peers, violation);
        }
        match body {
            Body::Heartbeat | Body::Idle | Body::Ping(None) => {}
            Body::Ping(Some(id)) => self.answer_waiter(peers, from, id),
            Body::Probe(about) => detection::answer_probe(peers, &self.roster, from, about),
            Body::ProbeAck(pod) => peers.contacts_mut().probe_acked(pod),
            Body::Group(id, body) => self.group_frame(clients, peers, from, id, body, payload),
            Body::Gossip(gossip) => self.apply(clients, peers, from, gossip),
            Body::Refund { bytes } => peers.budget_mut().refunded(from, bytes),
            Body::Status { group, seq, message } => {
                self.status_message(clients, peers, detector, (from, message), (group, seq))
            }
        }
    }

    fn fits_roster(&self, body: &Body) -> bool {
        let fits = |ranks: &RankSet| ranks.fits(self.roster.size());
        match body {
            Body::Gossip(Gossip::FailureReport { fault, .. }) => fits(&fault.ranks),
            Body::Gossip(Gossip::Departure(departure)) => {
                departure.rank.0 < self.roster.size()
                    && departure.cause.iter().all(|cause| fits(&cause.ranks))
            }
            Body::Status {
                message: StatusMessage::Reply(of) | StatusMessage::Result(of), ..
            } => [&of.absent, &of.stopped, &of.mute].into_iter().all(fits),
            _ => true,
        }
    }

    fn group_frame(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        from: PodIndex,
        id: GroupId,
        body: GroupBody,
        payload: Payload,
    ) {
        let is_usable = self.group(id).map(|group| group.fault().is_none());
        match is_usable {
            Some(true) => self.act(clients, peers, id, |group, clients, peers| {
                group.receive(clients, peers, from, body, payload)
            }),
            None if self.is_splitting() => {
                self.defer(clients, peers, from, body.buffered_bytes(), Deferred::Frame(id, body))
            }
            _ => {
                if let GroupBody::Envelope(envelope) = body
                    && let Some(data) = &envelope.data
                {
                    peers.refund(from, data);
                }
            }
        }
    }
}

fn no_such_group() -> Fault {
    Fault::usage(
        "this rank has no such communicator: it was closed, ended by regroup(), or never made",
    )
}
