//! One collective in one pod, from its first local call to its last chunk.

use std::mem;

use paceline_core::{ArraySpec, PodIndex};
use paceline_protocol::{
    Fault, Movement, Operation, Reply, Seq, limits,
    peer::{Flow, Payload, Summary},
};

use super::{
    check::{self, Check, Early},
    error::GroupError,
    members::Members,
    plan::{Plan, Results, plan},
};
use crate::{
    calls::{
        Clients, Open,
        links::{Link, Links},
        transfer::{Advance, Transfer},
    },
    peers::{Peers, Violation},
};

#[derive(Default)]
enum Phase {
    /// Waiting for this pod's ranks, or for its turn.
    #[default]
    Gathering,
    Checking(Check, Links),
    Moving(Results<ArraySpec>, Box<Transfer>),
}

#[derive(Default)]
pub struct Collective {
    /// The calls of this pod's ranks, in rank order.
    pub calls: Vec<Open>,
    early: Early,
    phase: Phase,
}

impl Collective {
    pub fn add(&mut self, open: Open) {
        let at = self.calls.partition_point(|other| other.rank < open.rank);
        self.calls.insert(at, open);
    }

    /// Whether it may move chunks, and so need buffers.
    pub fn is_large(&self) -> bool {
        self.calls.iter().any(|open| match &open.call.operation {
            Operation::Broadcast { array: None, .. } | Operation::Move { .. } => true,
            operation => {
                operation.array().is_some_and(|array| array.bytes() > limits::INLINE_BYTES)
            }
        })
    }

    /// Whether every other pod may send it chunks, which can take much memory.
    pub fn may_fan_in(&self) -> bool {
        self.calls.iter().any(|open| {
            matches!(&open.call.operation, Operation::Move { how, .. } if *how != Movement::Allgather)
        })
    }

    pub fn is_moving(&self) -> bool {
        matches!(self.phase, Phase::Moving(..))
    }

    pub fn begin(&mut self, peers: &mut Peers, members: &Members, joiners: u32) {
        self.phase =
            Phase::Checking(Check::new(peers, members, &self.calls, joiners), Links::default());
    }

    pub fn put_summary(
        &mut self,
        peers: &Peers,
        members: &Members,
        from: PodIndex,
        summary: Summary,
    ) -> Result<(), Violation> {
        check::validate(members, from, &summary)?;
        let reservation = peers.reserve(from, summary.buffered_bytes())?;
        self.early.push((from, summary, reservation));
        Ok(())
    }

    pub fn put_chunk(&mut self, from: Link, index: u64, chunk: Payload) -> Result<(), Violation> {
        match &mut self.phase {
            Phase::Gathering => Err(Violation(from.pod, "a chunk before the signature check")),
            Phase::Checking(_, links) => links.put(from, index, chunk),
            Phase::Moving(_, transfer) => transfer.links.put(from, index, chunk),
        }
    }

    pub fn credit(&mut self, from: Link, read: u64) {
        if let Phase::Moving(_, transfer) = &mut self.phase {
            transfer.links.credit(from, read);
        }
    }

    pub fn waits_for(&mut self, members: &Members) -> Option<PodIndex> {
        match &mut self.phase {
            Phase::Gathering => None,
            Phase::Checking(check, _) => check.waits_for(members),
            Phase::Moving(_, transfer) => transfer.waits_for(),
        }
    }

    /// Makes as much progress as it can. The groups that a split makes are added to `new_groups`.
    pub fn advance(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        seq: Seq,
        new_groups: &mut Vec<Members>,
    ) -> Result<Advance, GroupError> {
        match &mut self.phase {
            Phase::Gathering => Ok(Advance::Blocked),
            Phase::Checking(check, _) => {
                if !check.advance(peers, members, seq, &mut self.early)? {
                    return Ok(Advance::Blocked);
                }
                let Phase::Checking(check, links) = mem::take(&mut self.phase) else {
                    unreachable!()
                };
                let summary = check.end(peers);
                let links = links.with_window(summary.window);
                match plan(members, seq, &self.calls, summary)? {
                    Some(plan) => Ok(self.follow(clients, members, seq, plan, links, new_groups)),
                    None => {
                        let check = Check::recount(peers, members, &self.calls);
                        self.phase = Phase::Checking(check, links);
                        self.advance(clients, peers, members, seq, new_groups)
                    }
                }
            }
            Phase::Moving(outputs, transfer) => {
                let advance = transfer.advance(clients, peers, &mut self.calls)?;
                if advance == Advance::Done {
                    for (open, output) in self.calls.drain(..).zip(outputs) {
                        match output {
                            Some(array) => clients.finish_written(open, array, None),
                            None => clients.finish(open, Ok(Reply::Nothing)),
                        }
                    }
                }
                Ok(advance)
            }
        }
    }

    fn follow(
        &mut self,
        clients: &mut Clients,
        members: &Members,
        seq: Seq,
        plan: Plan,
        links: Links,
        new_groups: &mut Vec<Members>,
    ) -> Advance {
        match plan {
            Plan::Whole(results) => {
                for (open, result) in self.calls.drain(..).zip(results) {
                    match result {
                        Some((array, data)) => clients.finish_whole(open, &array, None, &data),
                        None => clients.finish(open, Ok(Reply::Nothing)),
                    }
                }
            }
            Plan::Run(outputs, reduction, steps) => {
                for (open, output) in self.calls.iter_mut().zip(&outputs) {
                    if let Some(array) = output {
                        clients.expect_output(open, array);
                    }
                }
                let (flow, lanes) = (Flow::Collective(seq), members.placement.lanes());
                let transfer = Transfer::new(members.id, flow, reduction, steps, lanes, links);
                self.phase = Phase::Moving(outputs, Box::new(transfer));
                return Advance::Moved;
            }
            Plan::Agreed(agreement) => {
                self.calls
                    .drain(..)
                    .for_each(|open| clients.finish(open, Ok(Reply::Agreed(agreement))));
            }
            Plan::Refused(fault) => clients.fail_all(self.calls.drain(..), &fault),
            Plan::Handed(handover) => {
                let reply = || Ok(Reply::Handed(handover.clone().into()));
                self.calls.drain(..).for_each(|open| clients.finish(open, reply()));
            }
            Plan::Split(colors) => {
                let children: Vec<Members> = colors
                    .into_iter()
                    .filter(|(_, ranks)| ranks.iter().any(|rank| members.is_local(*rank)))
                    .map(|(color, ranks)| members.subset(members.child_id(seq, color), ranks))
                    .collect();
                for open in self.calls.drain(..) {
                    let world_rank = members.world_ranks[open.rank.index()];
                    let info = children
                        .iter()
                        .find_map(|child| Some(child.info(child.rank_of(world_rank)?)));
                    clients.finish(open, Ok(info.map_or(Reply::Nothing, Reply::Group)));
                }
                new_groups.extend(children);
            }
        }
        Advance::Done
    }

    pub fn fail(self, clients: &mut Clients, peers: &mut Peers, fault: &Fault) {
        if let Phase::Checking(check, _) = self.phase {
            check.end(peers);
        }
        clients.fail_all(self.calls, fault);
    }
}
