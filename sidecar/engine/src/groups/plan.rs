//! Decides how a collective goes on once its signature check has finished.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use paceline_core::{
    ArraySpec, Method, PodIndex, Rank, Reduction,
    schedule::{self, PIPELINE_CHUNK_BYTES as CHUNK, Placement, Rounding, Schedule, Window},
};
use paceline_protocol::{
    Agreement, CountsDigest, Fault, FaultKind, Handover, Misfit, Movement, Resolved, Seq, Target,
    peer::{Note, SharedArguments, Summary},
};
use smallvec::SmallVec;

use super::{check, counts, error::GroupError, members::Members, mismatch, notes};
use crate::{calls::Open, peers::Violation};

/// One for each of this pod's ranks. `None` is for a rank that gets no array.
pub type Results<T> = SmallVec<[Option<T>; 1]>;

pub enum Plan {
    /// All the data came with the check, so these are the final results.
    Whole(Results<(ArraySpec, Bytes)>),
    /// The outputs, and the schedule that produces them.
    Run(Results<ArraySpec>, Reduction, Schedule),
    /// The ranks of each color, in their new order.
    Split(BTreeMap<i64, Vec<Rank>>),
    Agreed(Agreement),
    /// The ranks move the data themselves.
    Handed(Handover),
    /// The call fails on all ranks, but the group stays usable.
    Refused(Fault),
}

struct Planner<'a> {
    members: &'a Members,
    pod: PodIndex,
    seq: Seq,
    calls: &'a [Open],
    notes: Vec<notes::Run>,
    /// The inputs that came with the check, in rank order.
    inputs: Vec<(Rank, Bytes)>,
    /// Whether all ranks have offered to move the data themselves.
    is_offered: bool,
    window: Window,
}

/// Returns `None` if the counts of an all-to-all do not agree, and a recount must show whose.
pub fn plan(
    members: &Members,
    seq: Seq,
    calls: &[Open],
    summary: Summary,
) -> Result<Option<Plan>, GroupError> {
    let pod = members.pod;
    let Summary {
        claims,
        notes,
        mut inputs,
        counts,
        partial,
        offers,
        not_finite,
        window,
        has_residual,
    } = summary;
    inputs.sort_unstable_by_key(|(rank, _)| *rank);
    let planner = Planner {
        members,
        pod,
        seq,
        calls,
        notes,
        inputs,
        is_offered: offers == members.size(),
        window,
    };
    let plan = match mismatch::common_call(members, seq, claims).map_err(GroupError::SeenByAll)? {
        SharedArguments::Barrier => Some(Plan::Whole(planner.each(|_| None))),
        SharedArguments::Reduce { array, .. } if !not_finite.is_empty() => {
            let ranks = members.to_world(not_finite.iter());
            let who = members.roster.describe(&ranks);
            let call = members.name_call(seq);
            let detail =
                format!("{who} gave a NaN or an infinity to the reduction of {array}, {call}");
            Some(Plan::Refused(Fault::new(FaultKind::NonFinite, ranks, detail)))
        }
        SharedArguments::Reduce { .. } | SharedArguments::Broadcast { .. }
            if planner.is_offered =>
        {
            Some(Plan::Handed(Handover { seq, shards: None }))
        }
        SharedArguments::Reduce { array, method, to } => {
            let rounding = if has_residual { Rounding::Once } else { Rounding::Freely };
            planner.reduce(&array, method, &to, partial, rounding)
        }
        SharedArguments::Broadcast { root, array } => {
            array.and_then(|array| planner.broadcast(root, &array))
        }
        SharedArguments::Move { how: how @ Movement::Exchange(_), .. } if counts.balance != 0 => {
            let Some(sums) = partial else { return Ok(None) };
            let name = |ranks: &[Rank]| members.to_world(ranks.iter().copied()).to_string();
            match counts::misfit(&sums, members.size(), name) {
                Some(misfit) => return Err(GroupError::SeenByAll(planner.misfit(&how, misfit))),
                None => None,
            }
        }
        SharedArguments::Move { how, template } if !check::needs_shards(members, &how) => {
            template.and_then(|template| planner.exchange(&template, counts))
        }
        SharedArguments::Move { how, template } => {
            planner.rearrange(&how, template).transpose().map_err(GroupError::SeenByAll)?
        }
        SharedArguments::Split => planner.split(),
        SharedArguments::Agree => planner.agree(),
    };
    // The pod that made the summary invalid is unknown, so the last one to pass it on is named.
    let informant = members.check_pattern.iter().rev().find_map(|step| step.receive).unwrap_or(pod);
    plan.map(Some).ok_or(GroupError::Violation(Violation(
        informant,
        "a signature check whose parts contradict each other",
    )))
}

/// Each method returns `None` for a summary that no pod following the protocol could have sent.
impl Planner<'_> {
    fn each<T>(&self, result: impl Fn(Rank) -> Option<T>) -> Results<T> {
        self.members.placement.ranks_in(self.pod).iter().copied().map(result).collect()
    }

    /// With the window that the pods have agreed on for this call.
    fn placement(&self) -> Arc<Placement> {
        let placement = &self.members.placement;
        if placement.window() == self.window {
            return placement.clone();
        }
        Arc::new(Placement::clone(placement).with_window(self.window))
    }

    fn input_of(&self, rank: Rank) -> Option<&Bytes> {
        let at = self.inputs.binary_search_by_key(&rank, |(rank, _)| *rank).ok()?;
        Some(&self.inputs[at].1)
    }

    fn reduce(
        &self,
        array: &ArraySpec,
        method: Method,
        to: &Target,
        partial: Option<Bytes>,
        rounding: Rounding,
    ) -> Option<Plan> {
        let size = self.members.size();
        let part = |rank, row: u64| {
            let rows = to.rows(array.rows(), rank, size);
            rows.start * row..rows.end * row
        };
        let outputs = self.each(|rank| to.output(array, rank, size));
        let row = array.row();
        let Some(reduction) = check::reduction(array, method, size) else {
            let steps = schedule::local(
                &self.members.placement,
                self.pod,
                |rank| part(rank, row.bytes()),
                CHUNK,
            );
            return Some(Plan::Run(outputs, Reduction::BYTES, steps.into()));
        };
        let partial = if reduction.is_ordered() {
            self.fold_in_order(array, &reduction)
        } else {
            partial.map(Vec::from)
        };
        if let Some(partial) = partial {
            if partial.len() as u64 != array.elements() * reduction.partial_bytes() as u64 {
                return None;
            }
            let result = Bytes::from(reduction.finish(partial));
            return Some(Plan::Whole(self.each(|rank| {
                let bytes = part(rank, row.bytes());
                Some((
                    to.output(array, rank, size)?,
                    result.slice(bytes.start as usize..bytes.end as usize),
                ))
            })));
        }
        let blocks: Option<Vec<_>> = match to {
            Target::All => None,
            Target::Rows(counts) => {
                Some(schedule::end_to_end(counts.iter().map(|rows| rows * row.elements())))
            }
            _ => Some((0..size).map(|rank| part(Rank(rank), row.elements())).collect()),
        };
        let steps = schedule::reduce(
            &self.placement(),
            self.pod,
            array.elements(),
            blocks.as_deref(),
            &reduction,
            rounding,
        );
        Some(Plan::Run(outputs, reduction, steps))
    }

    /// The partial result, if every rank enclosed its input.
    fn fold_in_order(&self, array: &ArraySpec, reduction: &Reduction) -> Option<Vec<u8>> {
        let input =
            |rank| self.input_of(Rank(rank)).filter(|data| data.len() as u64 == array.bytes());
        let mut inputs = (0..self.members.size()).map(input);
        let mut partial = reduction.lift(inputs.next()??);
        for input in inputs {
            reduction.fold(&mut partial, input?);
        }
        Some(partial)
    }

    fn broadcast(&self, root: Rank, array: &ArraySpec) -> Option<Plan> {
        array.check().ok()?;
        if let Some(data) = self.input_of(root) {
            return (data.len() as u64 == array.bytes())
                .then(|| Plan::Whole(self.each(|_| Some((array.clone(), data.clone())))));
        }
        let steps = schedule::broadcast(&self.placement(), self.pod, root, array.bytes());
        Some(Plan::Run(self.each(|_| Some(array.clone())), Reduction::BYTES, steps))
    }

    fn rearrange(
        &self,
        how: &Movement,
        template: Option<ArraySpec>,
    ) -> Option<Result<Plan, Fault>> {
        let placement = &self.members.placement;
        let size = self.members.size();
        let template = template.filter(|template| how.sharded_axis() < template.shape.len())?;
        let shard = |(_, note): (Rank, &Note)| match note {
            Note::Shard(shard) => Some(shard.clone()),
            _ => None,
        };
        let shards: Vec<_> =
            notes::of_each(&self.notes, size)?.map(shard).collect::<Option<_>>()?;
        let Resolved { routes, outputs } = match how.resolve(&template, &shards) {
            Ok(resolved) => resolved,
            Err(misfit) => return Some(Err(self.misfit(how, misfit))),
        };
        if self.is_offered {
            let shards = (placement.pods().len() == 1).then_some((template, shards));
            return Some(Ok(Plan::Handed(Handover { seq: self.seq, shards })));
        }
        let step_bytes = template.with_length(how.sharded_axis(), 1).bytes();
        let sizes = || shards.iter().map(|shard| shard.len * step_bytes);
        let enclosed = |(rank, bytes): (u32, u64)| {
            self.input_of(Rank(rank)).map_or(0, |data| data.len() as u64) == bytes
        };
        if !(0..).zip(sizes()).all(enclosed) {
            let steps = match how {
                Movement::Allgather => {
                    schedule::allgather(&self.placement(), self.pod, &schedule::end_to_end(sizes()))
                }
                _ => schedule::rearrange(&self.placement(), self.pod, &routes),
            };
            return Some(Ok(Plan::Run(
                self.each(|rank| outputs[rank.index()].clone()),
                Reduction::BYTES,
                steps,
            )));
        }
        Some(Ok(Plan::Whole(self.each(|rank| {
            let array = outputs[rank.index()].clone()?;
            let mut output = vec![0; array.bytes() as usize];
            let mut slab = Vec::new();
            for piece in routes.pieces_for(rank, size) {
                slab.clear();
                let input = self.input_of(piece.src).map_or(&[][..], |input| input);
                piece.from.runs(0, piece.bytes).for_each(|run| slab.extend_from_slice(&input[run]));
                piece.to.scatter(0, &slab, |at, bytes| {
                    output[at..][..bytes.len()].copy_from_slice(bytes)
                });
            }
            Some((array, output.into()))
        }))))
    }

    fn exchange(&self, template: &ArraySpec, digest: CountsDigest) -> Option<Plan> {
        let routes = counts::routes(self.calls, template.row().bytes(), digest.most_rows)?;
        let output = |open: &Open| open.call.operation.output(open.rank, self.members.size());
        let steps = schedule::rearrange(&self.placement(), self.pod, &routes);
        Some(Plan::Run(self.calls.iter().map(output).collect(), Reduction::BYTES, steps))
    }

    fn misfit(&self, how: &Movement, Misfit(ranks, cause): Misfit) -> Fault {
        let at_fault = self.members.to_world(ranks);
        let call = self.members.name_call(self.seq);
        let detail = format!(
            "sizes do not fit together in {}, {call}: on {}, {cause}",
            how.name(),
            self.members.roster.describe(&at_fault)
        );
        Fault::new(FaultKind::Mismatch, at_fault, detail)
    }

    fn agree(&self) -> Option<Plan> {
        let count = |all: Agreement, (_, note): &notes::Run| match note {
            Note::Vote(vote) => Some(all.and(*vote)),
            _ => None,
        };
        self.notes.iter().try_fold(Agreement::UNANIMOUS, count).map(Plan::Agreed)
    }

    fn split(&self) -> Option<Plan> {
        let colored = |(rank, note): (Rank, &Note)| match *note {
            Note::Color { color, key } => Some((key.unwrap_or(rank.0.into()), rank, color?)),
            _ => None,
        };
        let mut ranks: Vec<_> =
            notes::of_each(&self.notes, self.members.size())?.filter_map(colored).collect();
        ranks.sort_unstable();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (_, rank, color) in ranks {
            groups.entry(color).or_default().push(rank);
        }
        Some(Plan::Split(groups))
    }
}
