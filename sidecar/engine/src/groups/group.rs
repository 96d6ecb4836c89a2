//! One communicator, as one pod sees it.
//!
//! Each rank numbers its collectives, and the calls with the same number belong together. A
//! collective begins once all of the pod's ranks have made it and few enough earlier ones are
//! running.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use paceline_core::{PodIndex, Progression, Rank, RankSet};
use paceline_protocol::{
    Fault, GroupId, Operation, Reply, Seq,
    peer::{Body, Departure, Flow, Gossip, GroupBody, Manner, Payload, Tally},
};

use super::{
    collective::Collective, departures::Departures, error::GroupError, mailbox::Mailbox,
    members::Members,
};
use crate::{
    calls::links::Link,
    calls::{Clients, Open, transfer::Advance},
    peers::{Peers, Violation},
};

/// How many collectives of one group run at a time. Later ones wait, and need no buffers.
const RUNNING: usize = 64;
/// How many of those may be large. Other pods may send the first chunks of each that has begun.
///
/// Collectives begin in order, even if they are small. Otherwise a rank that has skipped a call
/// could get the result of the wrong one before the mismatch is found.
const RUNNING_LARGE: usize = 16;
/// Two large collectives move at a time, so that one fills the links while the other starts or ends.
const MOVING_LARGE: usize = 2;

/// A member of the group that runs in this pod.
#[derive(Default)]
pub struct LocalMember {
    /// The number of its next collective.
    next: Seq,
    /// How many of its calls in this group were refused.
    pub refused: u64,
    /// It has asked to close the group, which happens once its calls have finished.
    pub closing: bool,
    closed: bool,
}

pub struct Group {
    pub members: Members,
    local_members: BTreeMap<Rank, LocalMember>,
    collectives: BTreeMap<Seq, Collective>,
    /// The first collective that has not begun.
    waiting: Seq,
    /// When a collective last finished.
    last_ended: Option<Instant>,
    mailbox: Mailbox,
    departures: Departures,
    fault: Option<Fault>,
    /// Groups that this one's calls have made, and that the world has not taken yet.
    new_groups: Vec<Members>,
}

impl Group {
    pub fn new(members: Members) -> Self {
        let local_ranks = members.placement.ranks_in(members.pod).iter();
        Self {
            local_members: local_ranks.map(|rank| (*rank, LocalMember::default())).collect(),
            members,
            collectives: BTreeMap::new(),
            waiting: Seq(0),
            last_ended: None,
            mailbox: Mailbox::default(),
            departures: Departures::default(),
            fault: None,
            new_groups: Vec::new(),
        }
    }

    /// Makes a group of these ranks. Returns `None` unless they are all ranks of this group and at
    /// least one of them is in this pod.
    pub fn subgroup(&self, id: GroupId, ranks: Progression) -> Option<Self> {
        if !ranks.fits(self.members.size())
            || !ranks.ranks().any(|rank| self.members.is_local(rank))
        {
            return None;
        }
        let mut group = Self::new(self.members.subset(id, ranks.ranks()));
        for (_, departure) in self.departures.iter() {
            if let Some(rank) = group.members.rank_of(departure.rank) {
                group.departures.add(rank, departure.clone(), Tally::empty(id));
            }
        }
        Some(group)
    }

    /// The error that the group has failed with.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Fails a group that has just been made in a failed epoch, and so has no calls to end.
    pub fn inherit_fault(&mut self, fault: &Fault) {
        self.fault = Some(fault.clone());
    }

    pub fn take_new_groups(&mut self) -> Vec<Members> {
        std::mem::take(&mut self.new_groups)
    }

    /// Finds a local member that is closing the group and has no call left, and marks it as closed.
    /// Returns its world rank.
    pub fn close_next_member(&mut self) -> Option<Rank> {
        let (&rank, _) = self.local_members.iter().find(|(rank, member)| {
            member.closing && !member.closed && self.calls().all(|open| open.rank != **rank)
        })?;
        self.local_members.get_mut(&rank)?.closed = true;
        Some(self.members.world_ranks[rank.index()])
    }

    /// Whether all local members have closed the group.
    pub fn is_closed(&self) -> bool {
        self.local_members.values().all(|member| member.closed)
    }

    /// Returns the world ranks of the local members that have not made the collective `seq`.
    pub fn absent_from(&self, seq: Seq) -> RankSet {
        let absent = self.local_members.iter().filter(|(_, member)| member.next <= seq);
        self.members.to_world(absent.map(|(rank, _)| *rank))
    }

    /// Whether a collective before `seq` still runs here, or did so after this time.
    pub fn was_held_up(&self, seq: Seq, since: Instant) -> bool {
        self.running().any(|(other, _)| *other < seq) || self.last_ended > Some(since)
    }

    /// Returns the error of a send or a receive that has timed out, if there is one.
    pub fn stalled_message(&self, clients: &Clients) -> Option<Fault> {
        self.mailbox.stall(clients, &self.members)
    }

    /// Finds a local member by its world rank, unless it is closing the group. Also returns its
    /// rank in the group.
    pub fn local_member(&mut self, world_rank: Rank) -> Option<(Rank, &mut LocalMember)> {
        let world_ranks = &self.members.world_ranks;
        let (rank, member) = self
            .local_members
            .iter_mut()
            .find(|(rank, _)| world_ranks[rank.index()] == world_rank)?;
        (!member.closing).then_some((*rank, member))
    }

    pub fn submit(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        mut open: Open,
    ) -> Result<(), GroupError> {
        let gone = |rank| {
            let what = format!("its part in {}", open.call.operation);
            self.departures.fault(&self.members, [rank].into_iter(), &what)
        };
        let fault = match open.call.operation {
            _ if self.fault.is_some() => self.fault.clone(),
            _ if self.departures.contains(open.rank) => Some(gone(open.rank)),
            Operation::Send { dst, .. } if self.departures.contains(dst) => Some(gone(dst)),
            _ => None,
        };
        if let Some(fault) = fault {
            clients.finish(open, Err(fault));
            return Ok(());
        }
        match open.call.operation {
            Operation::Send { .. } => self.mailbox.send(clients, peers, &self.members, open)?,
            Operation::Recv { .. } => self.mailbox.receive(clients, peers, &self.members, open)?,
            Operation::Form { ref ranks, token } => {
                let members = self.members.form(ranks, token);
                let rank = members.rank_of(self.members.world_ranks[open.rank.index()]);
                let info = members.info(rank.expect("the call was checked"));
                self.new_groups.push(members);
                clients.finish(open, Ok(Reply::Group(info)));
            }
            _ => {
                let member = self.local_members.entry(open.rank).or_default();
                open.seq = Some(member.next);
                self.collectives.entry(member.next).or_default().add(open);
                member.next = member.next.next();
            }
        }
        self.review(clients, peers);
        self.begin_next(clients, peers)
    }

    pub fn receive(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        from: PodIndex,
        body: GroupBody,
        payload: Payload,
    ) -> Result<(), GroupError> {
        if self.members.placement.ranks_in(from).is_empty() {
            return Err(Violation(from, "a frame for a group that it is not in").into());
        }
        // A frame for a call that is not here is dropped: that call has already failed or finished.
        match body {
            GroupBody::Check { seq, summary } => {
                let doomed = self.departures.end.is_some_and(|end| seq >= end);
                if !doomed && (seq >= self.waiting || self.collectives.contains_key(&seq)) {
                    self.collectives.entry(seq).or_default().put_summary(
                        peers,
                        &self.members,
                        from,
                        *summary,
                    )?;
                    self.advance(clients, peers, seq)?;
                    self.begin_next(clients, peers)?;
                }
            }
            GroupBody::Chunk { flow: Flow::Collective(seq), line, index } => {
                if let Some(collective) = self.collectives.get_mut(&seq) {
                    collective.put_chunk(Link { pod: from, line }, index, payload)?;
                }
            }
            GroupBody::Credit { flow: Flow::Collective(seq), line, read } => {
                if let Some(collective) = self.collectives.get_mut(&seq) {
                    collective.credit(Link { pod: from, line }, read);
                }
            }
            GroupBody::Chunk { flow, line, index } => {
                if let Some(transfer) = self.mailbox.transfer(flow) {
                    transfer.links.put(Link { pod: from, line }, index, payload)?;
                }
            }
            GroupBody::Credit { flow, line, read } => {
                if let Some(transfer) = self.mailbox.transfer(flow) {
                    transfer.links.credit(Link { pod: from, line }, read);
                }
            }
            GroupBody::Envelope(envelope) => {
                self.mailbox.take_envelope(clients, peers, &self.members, from, envelope)?;
                self.review(clients, peers);
            }
            GroupBody::Accept(id) => self.mailbox.accepted(peers, &self.members, from, id)?,
        }
        Ok(())
    }

    fn running(&self) -> impl Iterator<Item = (&Seq, &Collective)> {
        self.collectives.range(..self.waiting)
    }

    fn has_room_for(&self, next: &Collective, kind: fn(&Collective) -> bool, most: usize) -> bool {
        !kind(next) || self.running().filter(|(_, other)| kind(other)).count() < most
    }

    fn begin_next(&mut self, clients: &mut Clients, peers: &mut Peers) -> Result<(), GroupError> {
        while let Some(next) = self.collectives.get(&self.waiting)
            && next.calls.len() == self.local_members.len()
            && self.running().count() < RUNNING
            && self.has_room_for(next, Collective::is_large, RUNNING_LARGE)
            && self.has_room_for(next, Collective::may_fan_in, MOVING_LARGE)
        {
            let seq = self.waiting;
            self.waiting = seq.next();
            self.collectives.entry(seq).or_default().begin(peers, &self.members, clients.joiners());
            self.advance(clients, peers, seq)?;
        }
        Ok(())
    }

    fn advance(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        seq: Seq,
    ) -> Result<bool, GroupError> {
        let Some(collective) = self.collectives.get_mut(&seq) else { return Ok(false) };
        let advance =
            collective.advance(clients, peers, &self.members, seq, &mut self.new_groups)?;
        if advance == Advance::Done {
            self.collectives.remove(&seq);
            self.last_ended = Some(clients.now());
        }
        Ok(advance != Advance::Blocked)
    }

    pub fn is_moving(&self) -> bool {
        self.mailbox.is_moving() || self.running().any(|(_, collective)| collective.is_moving())
    }

    /// Gives each transfer a turn. Returns true if any of them moved.
    pub fn work(&mut self, clients: &mut Clients, peers: &mut Peers) -> Result<bool, GroupError> {
        let mut moved = self.mailbox.advance(clients, peers, &self.members)?;
        let mut large = 0;
        let moving = self.running().filter(|(_, collective)| {
            large += usize::from(collective.is_large());
            collective.is_moving() && (large <= MOVING_LARGE || !collective.is_large())
        });
        for seq in moving.map(|(seq, _)| *seq).collect::<smallvec::SmallVec<[_; 4]>>() {
            moved |= self.advance(clients, peers, seq)?;
        }
        self.begin_next(clients, peers)?;
        Ok(moved)
    }

    /// Counts the calls that a local rank has made in this group, if it is a member.
    pub fn tally(&self, world_rank: Rank) -> Option<Tally> {
        let (rank, member) = self
            .local_members
            .iter()
            .find(|(rank, _)| self.members.world_ranks[rank.index()] == world_rank)?;
        Some(Tally { group: self.members.id, next: member.next, sent: self.mailbox.sent_by(*rank) })
    }

    /// Notes that a member has left. If it is reported more than once, the first report counts.
    pub fn depart(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        departure: Arc<Departure>,
        tally: Tally,
    ) {
        if let Some(rank) =
            self.members.rank_of(departure.rank).filter(|rank| !self.departures.contains(*rank))
        {
            self.departures.add(rank, departure, tally);
            self.review(clients, peers);
        }
    }

    /// Ends the calls that wait for a pod which has finished, without knowing what calls it made.
    pub fn stop_waiting_for(
        &mut self,
        clients: &mut Clients,
        pod: PodIndex,
    ) -> Result<(), GroupError> {
        let (members, mut gone) = (&self.members, Departures::default());
        let ranks = members.placement.ranks_in(pod);
        for &rank in ranks {
            let (manner, world_rank) = (Manner::Exited, members.world_ranks[rank.index()]);
            let departure =
                Departure { rank: world_rank, manner, cause: None, tallies: Vec::new() };
            gone.add(rank, departure.into(), Tally::empty(members.id));
        }
        self.mailbox.review(clients, members, &gone);
        let mut running = self.collectives.range_mut(..self.waiting);
        match running.find_map(|(seq, call)| (call.waits_for(members) == Some(pod)).then_some(*seq))
        {
            Some(seq) => {
                let fault = gone.fault(members, ranks.iter().copied(), &members.name_call(seq));
                Err(GroupError::SeenHere(fault))
            }
            None => Ok(()),
        }
    }

    pub fn local_departures(&self) -> impl Iterator<Item = &Arc<Departure>> {
        let local = self.departures.iter().filter(|(rank, _)| self.members.is_local(*rank));
        local.map(|(_, departure)| departure)
    }

    /// Fails the calls that a departed rank will never make.
    fn review(&mut self, clients: &mut Clients, peers: &mut Peers) {
        if self.departures.is_empty() {
            return;
        }
        self.mailbox.review(clients, &self.members, &self.departures);
        let doomed =
            self.departures.end.map(|end| self.collectives.split_off(&end)).unwrap_or_default();
        if !doomed.is_empty()
            && let Some(fault) = self.departures.collective_fault(&self.members)
        {
            doomed.into_values().for_each(|collective| collective.fail(clients, peers, &fault));
            // This pod's partners in the check would wait for it, and may not know why.
            for departure in self.departures.take_untold() {
                let partners = self.members.check_pattern.iter().filter_map(|step| step.send);
                peers.send_to_all(partners, &Body::Gossip(Gossip::Departure(departure.clone())));
            }
        }
    }

    /// Ends all unfinished calls. The first fault is kept, and every later call fails with it.
    pub fn fail(&mut self, clients: &mut Clients, peers: &mut Peers, fault: &Fault) {
        let fault = self.fault.get_or_insert_with(|| fault.clone());
        std::mem::take(&mut self.collectives)
            .into_values()
            .for_each(|collective| collective.fail(clients, peers, fault));
        self.mailbox.fail(clients, peers, &self.members, fault);
    }

    pub fn calls(&self) -> impl Iterator<Item = &Open> {
        self.collective_calls().map(|(_, open)| open).chain(self.mailbox.calls())
    }

    /// Returns the local calls of all unfinished collectives, oldest first.
    pub fn collective_calls(&self) -> impl Iterator<Item = (Seq, &Open)> {
        self.collectives
            .iter()
            .flat_map(|(seq, collective)| collective.calls.iter().map(|open| (*seq, open)))
    }

    /// The other pods that the chosen calls need to hear from next.
    pub fn awaited_pods(&mut self, chosen: impl Fn(&Open) -> bool) -> BTreeSet<PodIndex> {
        let running = self.collectives.range_mut(..self.waiting).map(|(_, collective)| collective);
        let mut pods: BTreeSet<_> = running
            .filter(|collective| collective.calls.iter().any(&chosen))
            .filter_map(|collective| collective.waits_for(&self.members))
            .collect();
        let ranks = self.mailbox.calls().filter(|open| chosen(open)).filter_map(Open::other_end);
        pods.extend(ranks.map(|rank| self.members.placement.pod_of(rank)));
        pods.remove(&self.members.pod);
        pods
    }
}
