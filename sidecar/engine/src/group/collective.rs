//! One collective in one pod, from its first local call to its last tile.

use std::mem;

use bytes::Bytes;
use paceline_core::{ArraySpec, PodIndex};
use paceline_protocol::{
    Fault, Operation, Reply, Seq, limits,
    peer::{Flow, Summary},
};

use super::{
    Members,
    check::{self, Check, Early},
    plan::{Plan, Results, plan},
};
use crate::{
    call::Open,
    context::{Breach, Context, Trouble},
    transfer::{Advance, Inbox, Transfer},
};

#[derive(Default)]
enum Phase {
    /// Waiting for this pod's ranks, or for its turn.
    #[default]
    Gathering,
    Checking(Check, Inbox),
    Moving(Results<ArraySpec>, Box<Transfer>),
}

#[derive(Default)]
pub struct Collective {
    /// In rank order.
    pub calls: Vec<Open>,
    early: Early,
    phase: Phase,
}

impl Collective {
    pub fn add(&mut self, open: Open) {
        let at = self.calls.partition_point(|other| other.rank < open.rank);
        self.calls.insert(at, open);
    }

    /// Whether it may move tiles, and so hold buffers.
    pub fn is_large(&self) -> bool {
        self.calls.iter().any(|open| match &open.call.operation {
            Operation::Broadcast { array: None, .. } | Operation::Move { .. } => true,
            operation => {
                operation.array().is_some_and(|array| array.bytes() > limits::INLINE_BYTES)
            }
        })
    }

    pub fn is_moving(&self) -> bool {
        matches!(self.phase, Phase::Moving(..))
    }

    pub fn begin(&mut self, cx: &mut Context, members: &Members) {
        self.phase = Phase::Checking(Check::new(cx, members, &self.calls), Inbox::default());
    }

    pub fn put_summary(
        &mut self,
        cx: &Context,
        members: &Members,
        from: PodIndex,
        summary: Summary,
    ) -> Result<(), Breach> {
        check::vet(members, from, &summary)?;
        let held = cx.hold(from, summary.held_bytes())?;
        self.early.push((from, summary, held));
        Ok(())
    }

    pub fn put_tile(&mut self, from: PodIndex, index: u64, tile: Bytes) -> Result<(), Breach> {
        match &mut self.phase {
            Phase::Gathering => Err(Breach(from, "a tile before the signature check")),
            Phase::Checking(_, inbox) => inbox.put(from, index, tile),
            Phase::Moving(_, transfer) => transfer.inbox.put(from, index, tile),
        }
    }

    pub fn credit(&mut self, from: PodIndex, read: u64) {
        if let Phase::Moving(_, transfer) = &mut self.phase {
            transfer.credit(from, read);
        }
    }

    pub fn waits_for(&mut self, members: &Members) -> Option<PodIndex> {
        match &mut self.phase {
            Phase::Gathering => None,
            Phase::Checking(check, _) => check.waits_for(members),
            Phase::Moving(_, transfer) => transfer.waits_for(),
        }
    }

    /// Does what it can. The groups that a split makes go to `born`.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        members: &Members,
        seq: Seq,
        born: &mut Vec<Members>,
    ) -> Result<Advance, Trouble> {
        match &mut self.phase {
            Phase::Gathering => Ok(Advance::Blocked),
            Phase::Checking(check, _) => {
                if !check.advance(cx, members, seq, &mut self.early)? {
                    return Ok(Advance::Blocked);
                }
                let Phase::Checking(check, inbox) = mem::take(&mut self.phase) else {
                    unreachable!()
                };
                let plan = plan(members, cx.pod, seq, check.end(cx))?;
                Ok(self.follow(cx, members, seq, (plan, inbox), born))
            }
            Phase::Moving(outputs, transfer) => {
                let advance = transfer.advance(cx, &mut self.calls)?;
                if advance == Advance::Done {
                    for (open, output) in self.calls.drain(..).zip(outputs) {
                        match output {
                            Some(array) => cx.finish_written(open, array, None),
                            None => cx.finish(open, Ok(Reply::Nothing)),
                        }
                    }
                }
                Ok(advance)
            }
        }
    }

    fn follow(
        &mut self,
        cx: &mut Context,
        members: &Members,
        seq: Seq,
        (plan, inbox): (Plan, Inbox),
        born: &mut Vec<Members>,
    ) -> Advance {
        match plan {
            Plan::Whole(results) => {
                for (open, result) in self.calls.drain(..).zip(results) {
                    match result {
                        Some((array, data)) => cx.finish_whole(open, &array, None, &data),
                        None => cx.finish(open, Ok(Reply::Nothing)),
                    }
                }
            }
            Plan::Run(outputs, reduction, steps) => {
                for (open, output) in self.calls.iter_mut().zip(&outputs) {
                    output.iter().for_each(|array| cx.expect_output(open, array));
                }
                let transfer =
                    Transfer::new(members.id, Flow::Collective(seq), reduction, steps, inbox);
                self.phase = Phase::Moving(outputs, Box::new(transfer));
                return Advance::Moved;
            }
            Plan::Agreed(agreement) => {
                self.calls.drain(..).for_each(|open| cx.finish(open, Ok(Reply::Agreed(agreement))));
            }
            Plan::Refused(fault) => {
                self.calls.drain(..).for_each(|open| cx.finish(open, Err(fault.clone())))
            }
            Plan::Handed(handover) => {
                let reply = || Ok(Reply::Handed(handover.clone().into()));
                self.calls.drain(..).for_each(|open| cx.finish(open, reply()));
            }
            Plan::Split(colors) => {
                let here = |rank: &_| members.placement.pod_of(*rank) == cx.pod;
                let children: Vec<Members> = (colors
                    .iter()
                    .filter(|(_, ranks)| ranks.iter().any(here)))
                .map(|(color, ranks)| {
                    let ranks =
                        ranks.iter().map(|rank| members.world_ranks[rank.index()]).collect();
                    Members::new(
                        members.child_id(seq, *color),
                        members.roster.clone(),
                        ranks,
                        cx.pod,
                    )
                })
                .collect();
                for open in self.calls.drain(..) {
                    let world_rank = members.world_ranks[open.rank.index()];
                    let info = children
                        .iter()
                        .find_map(|child| Some(child.info(child.rank_of(world_rank)?)));
                    cx.finish(open, Ok(info.map_or(Reply::Nothing, Reply::Group)));
                }
                born.extend(children);
            }
        }
        Advance::Done
    }

    pub fn fail(self, cx: &mut Context, fault: &Fault) {
        if let Phase::Checking(check, _) = self.phase {
            check.end(cx);
        }
        self.calls.into_iter().for_each(|open| cx.finish(open, Err(fault.clone())));
    }
}
