//! The signature check: an exchange on the pattern of an allreduce, after which every pod knows what
//! all ranks called.
//!
//! A pod's partners do not depend on the call, because ranks that disagree might pick different
//! schedules and never meet. The data of a small call travels with the check, so such a call needs
//! nothing else. For a large call, a passed check shows that every pod is ready for chunks.

use bytes::Bytes;
use paceline_core::{ArraySpec, DType, Method, Op, PodIndex, RankSet, Reduction};
use paceline_protocol::{
    Agreement, Movement, Operation, Seq, limits,
    peer::{GroupBody, Note, SharedArguments, Signature, Summary},
};

use super::{counts, members::Members, notes};
use crate::{
    calls::Open,
    peers::{
        Peers, Violation,
        budget::{self, Reservation},
    },
};

/// The check gives every pod every input. In larger groups, only an allgather gains from that.
const ENCLOSING_PODS: usize = 32;

/// Summaries from partners that this pod is not ready for yet.
pub type Early = Vec<(PodIndex, Summary, Reservation)>;

pub struct Check {
    step: usize,
    summary: Summary,
    reduction: Option<Reduction>,
    /// The budget for early data that the check has used, and returns when it ends.
    spent: u64,
}

impl Check {
    /// `joiners` is the number of waiting pods that this pod reports, if the call is `agree`.
    pub fn new(peers: &mut Peers, members: &Members, calls: &[Open], joiners: u32) -> Self {
        let size = members.size();
        let reduction = match &calls[0].call.operation {
            Operation::Reduce { array, method, .. } => reduction(array, *method, size),
            _ => None,
        };
        let ordered = reduction.is_some_and(|reduction| reduction.is_ordered());
        let mut check = Self {
            step: 0,
            summary: Summary::default(),
            reduction: reduction.filter(|_| !ordered),
            spent: 0,
        };
        for open in calls {
            let (call, note) = match open.call.operation.clone() {
                Operation::Barrier => (SharedArguments::Barrier, None),
                Operation::Reduce { array, method, to } => {
                    if ordered {
                        check.enclose(peers, open, size);
                    }
                    (SharedArguments::Reduce { array, method, to }, None)
                }
                Operation::Broadcast { root, array } => {
                    check.enclose(peers, open, 1);
                    (SharedArguments::Broadcast { root, array }, None)
                }
                Operation::Move { how, array, out } => {
                    match &how {
                        Movement::Exchange(counts) => {
                            check.summary.counts.add(counts.digest(open.rank));
                            if needs_shards(members, &how) {
                                check.enclose(peers, open, size);
                            }
                        }
                        Movement::Allgather => check.enclose(peers, open, size),
                        _ if members.placement.pods().len() > ENCLOSING_PODS => {}
                        Movement::Scatter { .. } => check.enclose(peers, open, 1),
                        _ => check.enclose(peers, open, size),
                    }
                    let (how, template, shard) = how.divide(array.as_ref(), out.as_ref());
                    let note = needs_shards(members, &how).then_some(Note::Shard(shard));
                    (SharedArguments::Move { how, template }, note)
                }
                Operation::Split { color, key } => {
                    (SharedArguments::Split, Some(Note::Color { color, key }))
                }
                Operation::Agree { flag } => {
                    let joiners = if open.rank == calls[0].rank { joiners } else { 0 };
                    let vote = Agreement { agreed: flag, joiners };
                    (
                        SharedArguments::Agree,
                        (vote != Agreement::UNANIMOUS).then_some(Note::Vote(vote)),
                    )
                }
                other => unreachable!("{other} is no collective"),
            };
            let signature =
                Signature { call, remarks: open.call.remarks.clone(), refused: open.refused };
            claim(&mut check.summary.claims, signature, &RankSet::of(open.rank));
            if open.call.not_finite {
                check.summary.not_finite.add(&RankSet::of(open.rank));
            }
            check.summary.has_residual |= open.call.residual.is_some();
            check.summary.offers += u32::from(open.call.offers);
            check.summary.notes.extend(note.map(|note| (open.rank.0..open.rank.0 + 1, note)));
        }
        notes::join(&mut check.summary.notes);
        check.summary.window = peers.windows.within(&members.placement);
        if check.summary.claims.len() == 1 {
            check.summary.partial = check.reduce_in_pod(peers, calls);
        }
        check
    }

    /// Repeats the check of an all-to-all whose counts do not agree, to find out whose they are.
    pub fn recount(peers: &mut Peers, members: &Members, calls: &[Open]) -> Self {
        let mut check = Self::new(peers, members, calls, 0);
        check.reduction =
            Reduction::new(DType::UInt64, Op::Sum.into(), members.size()).ok().flatten();
        check.summary.partial = Some(counts::recount(calls, members.size()).into());
        check
    }

    fn spend(&mut self, peers: &mut Peers, data_bytes: usize) -> bool {
        let cost = budget::cost(data_bytes);
        let fits = peers.budget_mut().spend_on_collective(cost);
        if fits {
            self.spent += cost;
        }
        fits
    }

    /// Adds a rank's input to the check, if as much from each of `senders` ranks would
    /// still be small and the budget allows it.
    fn enclose(&mut self, peers: &mut Peers, open: &Open, senders: u32) {
        let input = open.with_small_input(|input| {
            let total_bytes = input.len() * senders as usize;
            let fits = total_bytes as u64 <= limits::INLINE_BYTES && self.spend(peers, total_bytes);
            fits.then(|| Bytes::copy_from_slice(input))
        });
        self.summary.inputs.extend(input.flatten().map(|input| (open.rank, input)));
    }

    fn reduce_in_pod(&mut self, peers: &mut Peers, calls: &[Open]) -> Option<Bytes> {
        let reduction = self.reduction?;
        let mut partial = calls[0].with_small_input(|input| reduction.lift(input))?;
        for open in &calls[1..] {
            open.with_small_input(|input| reduction.fold(&mut partial, input))?;
        }
        self.spend(peers, partial.len()).then(|| partial.into())
    }

    /// Returns true once the summary covers the whole group.
    pub fn advance(
        &mut self,
        peers: &mut Peers,
        members: &Members,
        seq: Seq,
        early: &mut Early,
    ) -> Result<bool, Violation> {
        while let Some(step) = members.check_pattern.get(self.step) {
            if let Some(from) = step.receive {
                let Some(at) = early.iter().position(|(pod, ..)| *pod == from) else {
                    return Ok(false);
                };
                let (_, theirs, _) = early.remove(at);
                if step.combines() {
                    self.merge(theirs);
                } else if self.is_part_of(&theirs) {
                    self.summary = theirs;
                } else {
                    return Err(Violation(
                        from,
                        "a signature check that leaves out this pod's calls",
                    ));
                }
            }
            if let Some(to) = step.send {
                peers.send_in(
                    members.id,
                    to,
                    GroupBody::Check { seq, summary: self.summary.clone().into() },
                );
            }
            self.step += 1;
        }
        Ok(true)
    }

    fn is_part_of(&self, whole: &Summary) -> bool {
        let claimed = |signature| whole.claims.iter().any(|(other, _)| other == signature);
        self.summary.claims.iter().all(|(signature, _)| claimed(signature))
            && notes::includes(&whole.notes, &self.summary.notes)
            && self.summary.inputs.iter().all(|input| whole.inputs.contains(input))
    }

    fn merge(&mut self, theirs: Summary) {
        let ours = &mut self.summary;
        for (signature, ranks) in theirs.claims {
            claim(&mut ours.claims, signature, &ranks);
        }
        ours.notes.extend(theirs.notes);
        notes::join(&mut ours.notes);
        ours.inputs.extend(theirs.inputs);
        ours.counts.add(theirs.counts);
        ours.not_finite.add(&theirs.not_finite);
        ours.window = ours.window.max(theirs.window);
        ours.has_residual |= theirs.has_residual;
        ours.offers = ours.offers.saturating_add(theirs.offers);
        ours.partial = match (self.reduction, ours.partial.take(), theirs.partial) {
            (Some(reduction), Some(a), Some(b)) if ours.claims.len() == 1 && a.len() == b.len() => {
                let mut partial = Vec::from(b);
                reduction.merge(&mut partial, &a);
                Some(partial.into())
            }
            _ => None,
        };
    }

    pub fn waits_for(&self, members: &Members) -> Option<PodIndex> {
        members.check_pattern.get(self.step)?.receive
    }

    /// Ends the check, passed or not.
    pub fn end(self, peers: &mut Peers) -> Summary {
        peers.budget_mut().collective_checked(self.spent);
        self.summary
    }
}

/// Refuses a summary that could not come from a pod that follows the protocol.
pub fn validate(members: &Members, from: PodIndex, summary: &Summary) -> Result<(), Violation> {
    let size = members.size();
    let sound = members.check_pattern.iter().any(|step| step.receive == Some(from))
        && summary.claims.len().max(summary.notes.len()).max(summary.inputs.len()) <= size as usize
        && summary.claims.iter().all(|(_, ranks)| ranks.fits(size))
        && summary.not_finite.fits(size)
        && summary.notes.iter().all(|(ranks, _)| !ranks.is_empty() && ranks.end <= size)
        && summary.inputs.iter().all(|(rank, _)| rank.0 < size);
    if sound { Ok(()) } else { Err(Violation(from, "an invalid signature check")) }
}

/// Whether the ranks tell each other their shards. Inside one pod, that sends nothing.
pub fn needs_shards(members: &Members, how: &Movement) -> bool {
    !matches!(how, Movement::Exchange(_)) || members.placement.pods().len() == 1
}

/// The call has been validated, so `None` means that its operator is `local`.
pub fn reduction(array: &ArraySpec, method: Method, ranks: u32) -> Option<Reduction> {
    Reduction::new(array.element.number().ok()?, method, ranks).ok()?
}

pub fn claim(claims: &mut Vec<(Signature, RankSet)>, signature: Signature, ranks: &RankSet) {
    match claims.iter_mut().find(|(known, _)| *known == signature) {
        Some((_, known)) => known.add(ranks),
        None => claims.push((signature, ranks.clone())),
    }
}
