//! One epoch: its groups, and the verdicts and departures that reach them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use paceline_core::{PodIndex, Rank, RankSet};
use paceline_protocol::{
    Fault, GroupId, Operation, Seq, limits,
    peer::{Body, Departure, Fact, GroupBody, Manner, Tally, Testimony, wire_bytes},
    roster::Roster,
};

use crate::{
    budget::Held,
    call::Open,
    context::{Breach, Context, Trouble},
    group::{Group, Members},
    inquiry::{Inquiry, testify},
    overlay::Overlay,
};

/// Word of a group that may be about to exist here: a split ends at different times in each pod.
enum Deferred {
    Frame(GroupId, GroupBody),
    Fact(Fact),
}

pub struct World {
    pub roster: Arc<Roster>,
    pub groups: BTreeMap<GroupId, Group>,
    /// The groups that have transfers running.
    moving: BTreeSet<GroupId>,
    pub overlay: Overlay,
    inquiries: BTreeMap<GroupId, Inquiry>,
    deferred: Vec<(PodIndex, Deferred, Held)>,
    /// The verdict that ended the epoch.
    pub fault: Option<Fault>,
}

impl World {
    pub fn new(cx: &mut Context, roster: Arc<Roster>) -> Self {
        let ranks = (0..roster.size()).map(Rank).collect();
        let world = Group::new(Members::new(GroupId::WORLD, roster.clone(), ranks, cx.pod), cx.pod);
        let (groups, overlay) =
            ([(GroupId::WORLD, world)].into(), Overlay::new(cx, roster.clone()));
        let (moving, inquiries, deferred, fault) = Default::default();
        Self { roster, groups, moving, overlay, inquiries, deferred, fault }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Open> {
        self.groups.values().flat_map(Group::calls)
    }

    /// The verdict on the epoch, or else those on its groups.
    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        let groups = self.groups.values().take(if self.fault.is_some() { 0 } else { usize::MAX });
        self.fault.iter().chain(groups.filter_map(|group| group.fault.as_ref()))
    }

    /// Finds a group, or sets up one of a grouping that has ranks in this pod.
    pub fn group(&mut self, cx: &mut Context, id: GroupId) -> Option<&mut Group> {
        if let Some(part) = id.part.filter(|_| !self.groups.contains_key(&id)) {
            let room =
                self.family(id).len() <= limits::OPEN_GROUPS * self.roster.ranks_per_pod as usize;
            let mut group =
                self.groups.get(&id.base()).filter(|_| room)?.subgroup(cx, id, part.ranks)?;
            self.fault.iter().for_each(|fault| group.fail(cx, fault));
            self.groups.insert(id, group);
        }
        self.groups.get_mut(&id)
    }

    /// A group's base, and then the groups of that one's groupings.
    fn family(&self, id: GroupId) -> Vec<GroupId> {
        self.groups
            .range(id.base()..)
            .map(|(id, _)| *id)
            .take_while(|other| other.base == id.base)
            .collect()
    }

    pub fn splits_held_by(&mut self, rank: Rank) -> usize {
        let splits =
            self.groups.iter_mut().filter(|(id, _)| **id != GroupId::WORLD && id.part.is_none());
        splits.filter_map(|(_, group)| group.seat(rank)).count()
    }

    /// Does something to a group, and then all that follows from it.
    pub fn act(
        &mut self,
        cx: &mut Context,
        id: GroupId,
        action: impl FnOnce(&mut Group, &mut Context) -> Result<(), Trouble>,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let result = action(group, cx);
        if let Err(Trouble::Common(fault)) = &result {
            group.fail(cx, fault);
        }
        if group.is_moving() {
            self.moving.insert(id)
        } else {
            self.moving.remove(&id)
        };
        let born = std::mem::take(&mut group.born);
        let any_born = !born.is_empty();
        for members in born {
            // Each of the pod's members forms a group by itself.
            self.groups.entry(members.id).or_insert_with(|| Group::new(members, cx.pod));
        }
        match result {
            Ok(()) | Err(Trouble::Common(_)) => {}
            Err(Trouble::News(fault)) => {
                self.announce(cx, Fact::Verdict { group: Some(id), fault })
            }
            Err(Trouble::Breach(breach)) => self.breach(cx, breach),
        }
        self.finish_closing(cx, id);
        if any_born || (!self.deferred.is_empty() && !self.is_splitting()) {
            for (from, deferred, _) in std::mem::take(&mut self.deferred) {
                match deferred {
                    Deferred::Frame(id, body) => self.group_frame(cx, from, id, body, Bytes::new()),
                    Deferred::Fact(fact) => self.apply(cx, from, fact),
                }
            }
        }
    }

    /// Announces ranks that have closed the group, and frees it after the last.
    fn finish_closing(&mut self, cx: &mut Context, id: GroupId) {
        while let Some(group) = self.groups.get_mut(&id)
            && let Some(rank) = (group.seats.iter())
                .find(|(rank, seat)| {
                    seat.closing && !seat.closed && group.calls().all(|open| open.rank != **rank)
                })
                .map(|(rank, _)| *rank)
        {
            group.seats.entry(rank).or_default().closed = true;
            let (world_rank, last) = (
                group.members.world_ranks[rank.index()],
                group.seats.values().all(|seat| seat.closed),
            );
            let family = self.family(id);
            let tallies =
                family.iter().filter_map(|id| self.groups[id].tally(world_rank)).collect();
            for mut group in family.iter().filter(|_| last).filter_map(|id| self.groups.remove(id))
            {
                group.fail(cx, &Fault::usage("the communicator is closed"));
            }
            self.depart(cx, world_rank, Manner::Closed, tallies);
        }
    }

    fn is_splitting(&self) -> bool {
        self.calls().any(|open| matches!(open.call.operation, Operation::Split { .. }))
    }

    fn defer(&mut self, cx: &mut Context, from: PodIndex, bytes: usize, deferred: Deferred) {
        match cx.hold(from, bytes) {
            Ok(held) => self.deferred.push((from, deferred, held)),
            Err(breach) => self.breach(cx, breach),
        }
    }

    /// Gives every transfer a turn. Returns true if any moved.
    pub fn work(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for id in self.moving.iter().copied().collect::<smallvec::SmallVec<[_; 4]>>() {
            self.moving.remove(&id);
            self.act(cx, id, |group, cx| group.work(cx).map(|any| moved |= any));
        }
        moved
    }

    pub fn receive(&mut self, cx: &mut Context, from: PodIndex, body: Body, payload: Bytes) {
        if !self.is_sound(&body) {
            return self.breach(cx, Breach(from, "ranks or pods that are not in the job"));
        }
        match body {
            Body::Heartbeat => {}
            Body::Probe(about) => self.answer_probe(cx, from, about),
            Body::Sighting(pod) => cx.contacts.sighted(pod),
            Body::Group(id, body) => self.group_frame(cx, from, id, body, payload),
            Body::Fact { origin, number, fact } => {
                if self.overlay.relay(cx, origin, number, &fact) {
                    self.apply(cx, from, fact);
                }
            }
            Body::Refund { bytes } => cx.budget.refunded(from, bytes),
            Body::Inquiry { group, seq } => {
                self.group(cx, group);
                let testimony = self.testimony(cx, group, seq);
                cx.send(from, Body::Testimony { group, seq, testimony });
            }
            Body::Testimony { group, seq, testimony } => {
                if let Some(inquiry) =
                    self.inquiries.get_mut(&group).filter(|inquiry| inquiry.seq == seq)
                {
                    inquiry.hear(from, testimony);
                    self.conclude(cx, group);
                }
            }
        }
    }

    fn is_sound(&self, body: &Body) -> bool {
        let fits = |ranks: &RankSet| ranks.fits(self.roster.size());
        match body {
            Body::Fact { origin, fact: Fact::Verdict { fault, .. }, .. } => {
                self.roster.member(*origin).is_some() && fits(&fault.ranks)
            }
            Body::Fact { origin, fact: Fact::Departure(departure), .. } => {
                self.roster.ranks_of(*origin).contains(departure.rank)
                    && departure.cause.iter().all(|cause| fits(&cause.ranks))
            }
            Body::Testimony { testimony, .. } => {
                fits(&testimony.absent) && fits(&testimony.stopped)
            }
            _ => true,
        }
    }

    fn group_frame(
        &mut self,
        cx: &mut Context,
        from: PodIndex,
        id: GroupId,
        body: GroupBody,
        payload: Bytes,
    ) {
        match self.group(cx, id).map(|group| group.fault.is_none()) {
            Some(true) => {
                self.act(cx, id, |group, cx| group.receive(cx, from, body, payload));
            }
            None if self.is_splitting() => {
                self.defer(cx, from, body.held_bytes(), Deferred::Frame(id, body))
            }
            _ => {
                if let GroupBody::Offer(offer) = body {
                    offer.data.iter().for_each(|data| cx.refund(from, data));
                }
            }
        }
    }

    fn announce(&mut self, cx: &mut Context, fact: Fact) {
        self.overlay.announce(cx, &fact);
        self.apply(cx, cx.pod, fact);
    }

    fn apply(&mut self, cx: &mut Context, from: PodIndex, fact: Fact) {
        let mut unknown = None;
        match fact {
            Fact::Verdict { group: None, fault } => self.fail(cx, &fault),
            Fact::Verdict { group: Some(id), ref fault } if self.group(cx, id).is_some() => {
                self.act(cx, id, |_, _| Err(Trouble::Common(fault.clone())));
            }
            Fact::Verdict { .. } => unknown = Some(fact),
            Fact::Departure(Departure { rank, manner, cause, tallies }) => {
                let (mut known, tallies): (Vec<_>, _) = tallies
                    .into_iter()
                    .partition(|tally| self.groups.contains_key(&tally.group.base()));
                // It made no call in those groups of a grouping that its own pod never set up.
                let families = known
                    .iter()
                    .filter(|tally| tally.group.part.is_none())
                    .flat_map(|tally| self.family(tally.group));
                known.extend(families.map(Tally::empty).collect::<Vec<_>>());
                // A base comes last, or its new groups would take the rank to have made no call.
                known.sort_by_key(|tally| tally.group.part.is_none());
                for tally in known {
                    if self.group(cx, tally.group).is_some() {
                        self.act(cx, tally.group, |group, cx| {
                            group.depart(cx, rank, manner, cause.clone(), tally);
                            Ok(())
                        });
                    }
                }
                unknown = (!tallies.is_empty()).then_some(Fact::Departure(Departure {
                    rank,
                    manner,
                    cause,
                    tallies,
                }));
            }
        }
        if let Some(fact) = unknown.filter(|_| self.is_splitting()) {
            self.defer(cx, from, wire_bytes(&fact), Deferred::Fact(fact));
        }
    }

    /// Fails every group, here alone.
    pub fn fail(&mut self, cx: &mut Context, fault: &Fault) {
        let fault = self.fault.get_or_insert_with(|| fault.clone());
        self.groups.values_mut().for_each(|group| group.fail(cx, fault));
        self.deferred.clear();
    }

    /// Fails the epoch everywhere.
    pub fn condemn(&mut self, cx: &mut Context, fault: Fault) {
        if self.fault.is_none() {
            self.announce(cx, Fact::Verdict { group: None, fault });
        }
    }

    /// Announces that a local rank will make no more calls in any group.
    pub fn leave(&mut self, cx: &mut Context, rank: Rank, manner: Manner) {
        let tallies = self.groups.values().filter_map(|group| group.tally(rank)).collect();
        self.depart(cx, rank, manner, tallies);
    }

    fn depart(&mut self, cx: &mut Context, rank: Rank, manner: Manner, tallies: Vec<Tally>) {
        if self.fault.is_none() {
            let cause = cx.ranks[self.roster.local_rank(rank).index()].last_fault.clone();
            self.announce(cx, Fact::Departure(Departure { rank, manner, cause, tallies }));
        }
    }

    /// Looks into the calls whose time is up.
    pub fn expire(&mut self, cx: &mut Context) {
        self.inquiries.retain(|id, _| self.groups.contains_key(id));
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.act(cx, id, |group, cx| {
                group
                    .mailbox
                    .stall(cx, &group.members, cx.now)
                    .map_or(Ok(()), |fault| Err(Trouble::News(fault)))
            });
            if !self.inquiries.contains_key(&id)
                && let Some(group) = self.groups.get(&id)
                && let Some(mut inquiry) =
                    Inquiry::open(cx, group, |pod| self.overlay.has_left(pod))
            {
                inquiry.hear(cx.pod, self.testimony(cx, id, inquiry.seq));
                self.inquiries.insert(id, inquiry);
            }
            self.conclude(cx, id);
        }
    }

    fn testimony(&self, cx: &Context, id: GroupId, seq: Seq) -> Testimony {
        self.groups
            .get(&id)
            .map(|group| testify(cx, group, seq, self.groups.values()))
            .unwrap_or_default()
    }

    fn conclude(&mut self, cx: &mut Context, id: GroupId) {
        let (Some(inquiry), Some(group)) = (self.inquiries.get(&id), self.groups.get_mut(&id))
        else {
            return;
        };
        if group.collective_calls().all(|(seq, _)| seq != inquiry.seq) {
            self.inquiries.remove(&id);
        } else if let Some(fault) = inquiry.verdict(cx.now, group) {
            self.inquiries.remove(&id);
            self.announce(cx, Fact::Verdict { group: Some(id), fault });
        }
    }
}
