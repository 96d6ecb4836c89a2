//! One communicator, as one pod sees it.
//!
//! Each rank numbers its collectives, and those with one number belong together. A collective
//! begins once all of the pod's ranks have made it and few enough earlier ones are running.

mod check;
mod collective;
mod departures;
mod mailbox;
mod members;
mod mismatch;
mod plan;

use std::collections::BTreeMap;

use bytes::Bytes;
use paceline_core::{PodIndex, Progression, Rank};
use paceline_protocol::{
    Fault, GroupId, Operation, Reply, Seq,
    peer::{Flow, GroupBody, Manner, Tally},
};

pub use self::members::Members;
use self::{collective::Collective, departures::Departures, mailbox::Mailbox};
use crate::{
    call::Open,
    context::{Breach, Context, Trouble},
    transfer::Advance,
};

/// Collectives of one group that run at a time. Later ones wait, and hold no buffers.
const RUNNING: usize = 64;
/// Two, so that one fills the links while the other starts or ends.
const RUNNING_LARGE: usize = 2;

/// One of this pod's ranks.
#[derive(Default)]
pub struct Seat {
    pub next: Seq,
    pub refused: u64,
    /// It has asked to close the group, which happens once its calls are done.
    pub closing: bool,
    pub closed: bool,
}

pub struct Group {
    pub members: Members,
    pub seats: BTreeMap<Rank, Seat>,
    collectives: BTreeMap<Seq, Collective>,
    /// The first collective that has not begun.
    waiting: Seq,
    pub mailbox: Mailbox,
    departures: Departures,
    pub fault: Option<Fault>,
    /// Made by its calls, for the world to take.
    pub born: Vec<Members>,
}

impl Group {
    pub fn new(members: Members, pod: PodIndex) -> Self {
        let seats =
            members.placement.ranks_in(pod).iter().map(|rank| (*rank, Seat::default())).collect();
        let (collectives, waiting, mailbox, departures, fault, born) = Default::default();
        Self { members, seats, collectives, waiting, mailbox, departures, fault, born }
    }

    /// The group of these of its ranks, if they are such and some are in this pod.
    pub fn subgroup(&self, cx: &mut Context, id: GroupId, ranks: Progression) -> Option<Self> {
        let here = |rank| self.members.placement.pod_of(rank) == cx.pod;
        (ranks.fits(self.members.size()) && ranks.ranks().any(here)).then_some(())?;
        let world_ranks =
            ranks.ranks().map(|rank| self.members.world_ranks[rank.index()]).collect();
        let mut group =
            Self::new(Members::new(id, self.members.roster.clone(), world_ranks, cx.pod), cx.pod);
        for (rank, manner, cause) in self.departures.iter() {
            group.depart(
                cx,
                self.members.world_ranks[rank.index()],
                manner,
                cause.clone(),
                Tally::empty(id),
            );
        }
        Some(group)
    }

    /// The group's rank for a local world rank, unless that has closed the group.
    pub fn seat(&mut self, world_rank: Rank) -> Option<(Rank, &mut Seat)> {
        let world_ranks = &self.members.world_ranks;
        let (rank, seat) =
            self.seats.iter_mut().find(|(rank, _)| world_ranks[rank.index()] == world_rank)?;
        (!seat.closing).then_some((*rank, seat))
    }

    pub fn submit(&mut self, cx: &mut Context, mut open: Open) -> Result<(), Trouble> {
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
            cx.finish(open, Err(fault));
            return Ok(());
        }
        match open.call.operation {
            Operation::Send { .. } => self.mailbox.send(cx, &self.members, open)?,
            Operation::Recv { .. } => self.mailbox.receive(cx, &self.members, open)?,
            Operation::Form { ref ranks, token } => {
                let members = self.members.form(ranks, token, cx.pod);
                let rank = members.rank_of(self.members.world_ranks[open.rank.index()]);
                let info = members.info(rank.expect("the call was checked"));
                self.born.push(members);
                cx.finish(open, Ok(Reply::Group(info)));
            }
            _ => {
                let seat = self.seats.entry(open.rank).or_default();
                open.seq = Some(seat.next);
                self.collectives.entry(seat.next).or_default().add(open);
                seat.next = seat.next.next();
            }
        }
        self.review(cx);
        self.begin_next(cx)
    }

    pub fn receive(
        &mut self,
        cx: &mut Context,
        from: PodIndex,
        body: GroupBody,
        payload: Bytes,
    ) -> Result<(), Trouble> {
        if self.members.placement.ranks_in(from).is_empty() {
            return Err(Breach(from, "a frame for a group that it is not in").into());
        }
        // A frame for a call that is not here was overtaken by that call's failure or its end.
        match body {
            GroupBody::Check { seq, summary } => {
                let doomed = self.departures.end.is_some_and(|end| seq >= end);
                if !doomed && (seq >= self.waiting || self.collectives.contains_key(&seq)) {
                    self.collectives.entry(seq).or_default().put_summary(
                        cx,
                        &self.members,
                        from,
                        summary,
                    )?;
                    self.advance(cx, seq)?;
                    self.begin_next(cx)?;
                }
            }
            GroupBody::Tile { flow: Flow::Collective(seq), index } => {
                if let Some(collective) = self.collectives.get_mut(&seq) {
                    collective.put_tile(from, index, payload)?;
                }
            }
            GroupBody::Credit { flow: Flow::Collective(seq), read } => {
                if let Some(collective) = self.collectives.get_mut(&seq) {
                    collective.credit(from, read);
                }
            }
            GroupBody::Tile { flow, index } => {
                if let Some(transfer) = self.mailbox.transfer(flow) {
                    transfer.inbox.put(from, index, payload)?;
                }
            }
            GroupBody::Credit { flow, read } => {
                if let Some(transfer) = self.mailbox.transfer(flow) {
                    transfer.credit(from, read);
                }
            }
            GroupBody::Offer(offer) => {
                self.mailbox.offered(cx, &self.members, from, offer)?;
                self.review(cx);
            }
            GroupBody::Accept(id) => self.mailbox.accepted(cx, &self.members, from, id)?,
        }
        Ok(())
    }

    fn running(&self) -> impl Iterator<Item = (&Seq, &Collective)> {
        self.collectives.range(..self.waiting)
    }

    fn begin_next(&mut self, cx: &mut Context) -> Result<(), Trouble> {
        while let Some(next) = self.collectives.get(&self.waiting)
            && next.calls.len() == self.seats.len()
            && self.running().count() < RUNNING
            && (!next.is_large()
                || self.running().filter(|(_, other)| other.is_large()).count() < RUNNING_LARGE)
        {
            let seq = self.waiting;
            self.waiting = seq.next();
            self.collectives.entry(seq).or_default().begin(cx, &self.members);
            self.advance(cx, seq)?;
        }
        Ok(())
    }

    fn advance(&mut self, cx: &mut Context, seq: Seq) -> Result<bool, Trouble> {
        let Some(collective) = self.collectives.get_mut(&seq) else { return Ok(false) };
        let advance = collective.advance(cx, &self.members, seq, &mut self.born)?;
        if advance == Advance::Done {
            self.collectives.remove(&seq);
        }
        Ok(advance != Advance::Blocked)
    }

    pub fn is_moving(&self) -> bool {
        self.mailbox.is_moving() || self.running().any(|(_, collective)| collective.is_moving())
    }

    /// Gives each transfer a turn. Returns true if any of them moved.
    pub fn work(&mut self, cx: &mut Context) -> Result<bool, Trouble> {
        let mut moved = self.mailbox.advance(cx, &self.members)?;
        let moving = self.running().filter(|(_, collective)| collective.is_moving());
        for seq in moving.map(|(seq, _)| *seq).collect::<smallvec::SmallVec<[_; 4]>>() {
            moved |= self.advance(cx, seq)?;
        }
        self.begin_next(cx)?;
        Ok(moved)
    }

    /// What a local world rank has done here, if it is a member.
    pub fn tally(&self, world_rank: Rank) -> Option<Tally> {
        let (rank, seat) = self
            .seats
            .iter()
            .find(|(rank, _)| self.members.world_ranks[rank.index()] == world_rank)?;
        Some(Tally { group: self.members.id, next: seat.next, sent: self.mailbox.sent_by(*rank) })
    }

    /// Only the first word of a member's departure counts.
    pub fn depart(
        &mut self,
        cx: &mut Context,
        world_rank: Rank,
        manner: Manner,
        cause: Option<Fault>,
        tally: Tally,
    ) {
        if let Some(rank) =
            self.members.rank_of(world_rank).filter(|rank| !self.departures.contains(*rank))
        {
            self.departures.add(rank, manner, cause, tally);
            self.review(cx);
        }
    }

    /// Fails the calls that a departed rank will never make.
    fn review(&mut self, cx: &mut Context) {
        if self.departures.is_empty() {
            return;
        }
        self.mailbox.review(cx, &self.members, &self.departures);
        let doomed =
            self.departures.end.map(|end| self.collectives.split_off(&end)).unwrap_or_default();
        if !doomed.is_empty()
            && let Some(fault) = self.departures.collective_fault(&self.members)
        {
            doomed.into_values().for_each(|collective| collective.fail(cx, &fault));
        }
    }

    /// Ends all unfinished calls. The first fault stays, and answers every later call.
    pub fn fail(&mut self, cx: &mut Context, fault: &Fault) {
        let fault = self.fault.get_or_insert_with(|| fault.clone());
        std::mem::take(&mut self.collectives)
            .into_values()
            .for_each(|collective| collective.fail(cx, fault));
        self.mailbox.fail(cx, &self.members, fault);
    }

    pub fn calls(&self) -> impl Iterator<Item = &Open> {
        self.collective_calls().map(|(_, open)| open).chain(self.mailbox.calls())
    }

    /// Oldest first.
    pub fn collective_calls(&self) -> impl Iterator<Item = (Seq, &Open)> {
        self.collectives
            .iter()
            .flat_map(|(seq, collective)| collective.calls.iter().map(|open| (*seq, open)))
    }

    pub fn waits_for(&mut self, seq: Seq) -> Option<PodIndex> {
        self.collectives.get_mut(&seq)?.waits_for(&self.members)
    }
}
