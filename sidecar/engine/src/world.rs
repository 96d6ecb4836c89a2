//! One membership epoch: its groups, and the failure reports and departures that reach them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Fault, GroupId, GroupInfo, Operation, Seq, limits,
    peer::{Body, Departure, Gossip, GroupBody, Manner, Payload, StatusReply, Tally, wire_bytes},
    roster::Roster,
};
use smallvec::SmallVec;

use crate::{
    calls::{Clients, Open, validation},
    failures::{
        Overlay,
        detection::{self, Loss},
        status_query::{StatusQuery, status_of},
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
    overlay: Overlay,
    queries: BTreeMap<GroupId, StatusQuery>,
    deferred: Vec<(PodIndex, Deferred, Reservation)>,
    fault: Option<Fault>,
}

impl World {
    pub fn new(peers: &mut Peers, roster: Arc<Roster>) -> Self {
        let ranks = (0..roster.size()).map(Rank).collect();
        let members = Members::new(GroupId::WORLD, roster.clone(), ranks, peers.pod());
        Self {
            groups: [(GroupId::WORLD, Group::new(members))].into(),
            moving: BTreeSet::new(),
            overlay: Overlay::new(peers, roster.clone()),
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
        self.overlay.has_exits()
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

    /// Fails a group in all of its pods, unless it has failed already.
    pub fn abort_group(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        id: GroupId,
        fault: Fault,
    ) {
        if self.groups.get(&id).is_some_and(|group| group.fault().is_none()) {
            self.act(clients, peers, id, |_, _, _| Err(GroupError::SeenHere(fault)));
        }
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
            Err(GroupError::SeenHere(fault)) => {
                self.announce(clients, peers, Gossip::FailureReport { group: Some(id), fault })
            }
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
        from: PodIndex,
        body: Body,
        payload: Payload,
    ) {
        if !self.fits_roster(&body) {
            let violation = Violation(from, "ranks or pods that are not in the job");
            return self.report_violation(clients, peers, violation);
        }
        match body {
            Body::Heartbeat => {}
            Body::Probe(about) => detection::answer_probe(peers, &self.roster, from, about),
            Body::ProbeAck(pod) => peers.contacts_mut().probe_acked(pod),
            Body::Group(id, body) => self.group_frame(clients, peers, from, id, body, payload),
            Body::Gossip { origin, number, gossip } => {
                if self.overlay.relay(peers, origin, number, &gossip) {
                    self.apply(clients, peers, from, gossip);
                }
            }
            Body::Refund { bytes } => peers.budget_mut().refunded(from, bytes),
            Body::StatusQuery { group, seq } => {
                // If no local rank has used the group yet, this sets it up to report them as
                // absent.
                self.group(group);
                let reply = self.status_reply(clients, group, seq);
                peers.send(from, Body::StatusReply { group, seq, reply });
            }
            Body::StatusReply { group, seq, reply } => {
                if let Some(query) = self.queries.get_mut(&group).filter(|query| query.seq == seq) {
                    query.add_reply(from, reply);
                    self.conclude_query(clients, peers, group);
                }
            }
        }
    }

    fn fits_roster(&self, body: &Body) -> bool {
        let fits = |ranks: &RankSet| ranks.fits(self.roster.size());
        match body {
            Body::Gossip { origin, gossip: Gossip::FailureReport { fault, .. }, .. } => {
                self.roster.member(*origin).is_some() && fits(&fault.ranks)
            }
            Body::Gossip { origin, gossip: Gossip::Departure(departure), .. } => {
                self.roster.ranks_of(*origin).contains(departure.rank)
                    && departure.cause.iter().all(|cause| fits(&cause.ranks))
            }
            Body::StatusReply { reply, .. } => fits(&reply.absent) && fits(&reply.stopped),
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

    fn announce(&mut self, clients: &mut Clients, peers: &mut Peers, gossip: Gossip) {
        self.overlay.announce(peers, &gossip);
        let here = peers.pod();
        self.apply(clients, peers, here, gossip);
    }

    fn apply(&mut self, clients: &mut Clients, peers: &mut Peers, from: PodIndex, gossip: Gossip) {
        let about_unknown_groups = match gossip {
            Gossip::FailureReport { group: None, fault } => {
                return self.fail(clients, peers, &fault);
            }
            Gossip::FailureReport { group: Some(id), ref fault } if self.group(id).is_some() => {
                return self
                    .act(clients, peers, id, |_, _, _| Err(GroupError::SeenByAll(fault.clone())));
            }
            Gossip::FailureReport { .. } => Some(gossip),
            Gossip::Departure(departure) => {
                self.apply_departure(clients, peers, departure).map(Gossip::Departure)
            }
        };
        if let Some(gossip) = about_unknown_groups.filter(|_| self.is_splitting()) {
            self.defer(clients, peers, from, wire_bytes(&gossip), Deferred::Gossip(gossip));
        }
    }

    /// Returns the part of the departure that is about groups which this pod does not have.
    fn apply_departure(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        departure: Departure,
    ) -> Option<Departure> {
        let Departure { rank, manner, cause, tallies } = departure;
        let (mut known, unknown): (Vec<_>, Vec<_>) =
            tallies.into_iter().partition(|tally| self.groups.contains_key(&tally.group.base()));
        // The rank's pod sends no tally for a group of a grouping that it never set up. The rank
        // has made no call in those, so they get an empty tally. Only a group's first tally counts.
        let families = known
            .iter()
            .filter(|tally| tally.group.part.is_none())
            .flat_map(|tally| self.family(tally.group));
        known.extend(families.map(Tally::empty).collect::<Vec<_>>());
        // Bases come last. A group that is set up after its base has seen the departure assumes
        // that the rank made no call in it.
        known.sort_by_key(|tally| tally.group.part.is_none());
        for tally in known {
            if self.group(tally.group).is_some() {
                self.act(clients, peers, tally.group, |group, clients, peers| {
                    group.depart(clients, peers, rank, manner, cause.clone(), tally);
                    Ok(())
                });
            }
        }
        (!unknown.is_empty()).then_some(Departure { rank, manner, cause, tallies: unknown })
    }

    /// Fails every group in this pod, without telling the other pods.
    pub fn fail(&mut self, clients: &mut Clients, peers: &mut Peers, fault: &Fault) {
        let fault = self.fault.get_or_insert_with(|| fault.clone());
        for group in self.groups.values_mut() {
            group.fail(clients, peers, fault);
        }
        self.deferred.clear();
    }

    /// Fails the epoch in all pods, unless it has failed already.
    pub fn abort(&mut self, clients: &mut Clients, peers: &mut Peers, fault: Fault) {
        if self.fault.is_none() {
            self.announce(clients, peers, Gossip::FailureReport { group: None, fault });
        }
    }

    pub fn report_violation(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        violation: Violation,
    ) {
        self.abort(clients, peers, detection::violated(&self.roster, violation));
    }

    /// Aborts the epoch because these pods are lost. That is skipped if all of their ranks, or all
    /// of this pod's, have already exited cleanly.
    pub fn lose_pods(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        pods: &[PodIndex],
        cause: &str,
    ) {
        let ranks =
            self.roster.ranks_of_all(pods.iter().filter(|pod| !self.overlay.has_left(**pod)));
        if !ranks.is_empty() && !self.overlay.has_left(peers.pod()) {
            self.abort(clients, peers, detection::lost(&self.roster, ranks, cause));
        }
    }

    /// Sends heartbeats and acts on silence. `retired` are the pods that the coordinator knows to
    /// be out of the job.
    ///
    /// Heartbeats go on after the epoch has failed, so that a second loss is noticed and does not
    /// delay the next epoch.
    pub fn beat(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        peer_timeout: Duration,
        retired: &[PodIndex],
    ) {
        let has_failed = self.fault.is_some();
        let is_done = self.overlay.has_left(peers.pod());
        let is_out = |pod| self.overlay.has_left(pod) || (has_failed && retired.contains(&pod));
        detection::send_heartbeats(peers, |pod| !is_done && !is_out(pod));
        if has_failed {
            return;
        }
        match detection::find_loss(peers, &self.roster, peer_timeout) {
            None => detection::send_probes(peers),
            Some(Loss::Pods(pods, cause)) => self.lose_pods(clients, peers, &pods, &cause),
            Some(Loss::Link(fault)) => self.abort(clients, peers, fault),
            Some(Loss::Isolated { here, elsewhere }) => {
                let report = Gossip::FailureReport { group: None, fault: elsewhere };
                self.overlay.announce(peers, &report);
                self.fail(clients, peers, &here);
            }
        }
    }

    /// Announces that a local rank will make no more calls in any group.
    pub fn leave(&mut self, clients: &mut Clients, peers: &mut Peers, rank: Rank, manner: Manner) {
        let tallies = self.groups().filter_map(|group| group.tally(rank)).collect();
        self.depart(clients, peers, rank, manner, tallies);
    }

    fn depart(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        rank: Rank,
        manner: Manner,
        tallies: Vec<Tally>,
    ) {
        if self.fault.is_none() {
            let cause = clients.rank(self.roster.local_rank(rank)).last_fault.clone();
            let departure = Departure { rank, manner, cause, tallies };
            self.announce(clients, peers, Gossip::Departure(departure));
        }
    }

    /// Acts on calls that have timed out. A send or a receive fails its group at once. A collective
    /// first starts a status query, to find out which ranks are to blame.
    pub fn expire(&mut self, clients: &mut Clients, peers: &mut Peers) {
        self.queries.retain(|id, _| self.groups.contains_key(id));
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.act(clients, peers, id, |group, clients, _| {
                match group.stalled_message(clients) {
                    Some(fault) => Err(GroupError::SeenHere(fault)),
                    None => Ok(()),
                }
            });
            let has_left = |pod| self.overlay.has_left(pod);
            if !self.queries.contains_key(&id)
                && let Some(group) = self.groups.get(&id)
                && let Some(mut query) = StatusQuery::open(peers, clients.now(), group, has_left)
            {
                query.add_reply(peers.pod(), self.status_reply(clients, id, query.seq));
                self.queries.insert(id, query);
            }
            self.conclude_query(clients, peers, id);
        }
    }

    fn status_reply(&self, clients: &Clients, id: GroupId, seq: Seq) -> StatusReply {
        let reply = |group| status_of(clients, group, seq, self.groups());
        self.groups.get(&id).map(reply).unwrap_or_default()
    }

    fn conclude_query(&mut self, clients: &mut Clients, peers: &mut Peers, id: GroupId) {
        let Some(query) = self.queries.get(&id) else { return };
        let Some(group) = self.groups.get_mut(&id) else { return };
        let has_finished = group.collective_calls().all(|(seq, _)| seq != query.seq);
        if has_finished {
            self.queries.remove(&id);
        } else if let Some(fault) = query.failure_report(clients.now(), group) {
            self.queries.remove(&id);
            self.announce(clients, peers, Gossip::FailureReport { group: Some(id), fault });
        }
    }
}

fn no_such_group() -> Fault {
    Fault::usage(
        "this rank has no such communicator: it was closed, ended by regroup(), or never made",
    )
}
