//! Turns a passed check into what is left to do.

use std::collections::BTreeMap;

use bytes::Bytes;
use paceline_core::{
    ArraySpec, PodIndex, Rank, Reduction,
    schedule::{self, Steps, TILE_BYTES},
};
use paceline_protocol::{
    Fault, FaultKind, Operation, Seq,
    peer::{Note, SharedArguments, Summary},
};

use super::{Members, check, mismatch};
use crate::context::{Breach, Trouble};

const TILE: u64 = TILE_BYTES as u64;

pub enum Plan {
    Nothing,
    /// The result came with the check.
    Whole(ArraySpec, Bytes),
    Run(ArraySpec, Reduction, Steps),
    /// The ranks of each color, in their new order.
    Split(BTreeMap<i64, Vec<Rank>>),
}

pub fn plan(members: &Members, pod: PodIndex, seq: Seq, summary: Summary) -> Result<Plan, Trouble> {
    let Summary { claims, mut notes, partial } = summary;
    notes.sort_unstable_by_key(|(rank, _)| *rank);
    // Which pod started the nonsense cannot be known, so the last to pass it on is named.
    let informant = members.check_pattern.last().and_then(|step| step.receive).unwrap_or(pod);
    let breach = || Trouble::Breach(Breach(informant, "a signature check that does not add up"));
    let one_each = notes.iter().map(|(rank, _)| rank.0).eq(0..members.size());
    let whole = |array: ArraySpec, data: Bytes| {
        (data.len() as u64 == array.bytes()).then_some(Plan::Whole(array, data)).ok_or_else(breach)
    };
    let placement = &members.placement;

    match mismatch::judge(members, seq, claims).map_err(Trouble::Common)? {
        SharedArguments::Barrier => Ok(Plan::Nothing),
        SharedArguments::Allreduce { array, op } => {
            let operation = Operation::Allreduce { array: array.clone(), op };
            match (check::reduction(&operation, members.size()), partial) {
                (Some(reduction), Some(partial))
                    if !partial.len().is_multiple_of(reduction.partial_bytes()) =>
                {
                    Err(breach())
                }
                (Some(reduction), Some(partial)) => {
                    whole(array, reduction.finish(partial.into()).into())
                }
                (Some(reduction), None) => {
                    let steps = schedule::allreduce(placement, pod, array.elements(), &reduction);
                    Ok(Plan::Run(array, reduction, steps))
                }
                (None, _) => {
                    let steps = schedule::local(placement, pod, array.bytes(), TILE);
                    Ok(Plan::Run(array, Reduction::BYTES, steps))
                }
            }
        }
        SharedArguments::Broadcast { root, array } => {
            let array = array.filter(|array| array.check().is_ok()).ok_or_else(breach)?;
            if let Some((_, Note::Root(data))) = notes.pop() {
                return whole(array, data);
            }
            let steps = schedule::broadcast(placement, pod, root, array.bytes(), TILE);
            Ok(Plan::Run(array, Reduction::BYTES, steps))
        }
        SharedArguments::Allgather { row } => {
            let block = |(_, note)| match note {
                Note::Rows { rows, out_rows, data } => Some(Block { rows, out_rows, data }),
                _ => None,
            };
            let blocks: Option<Vec<_>> = notes.into_iter().map(block).collect();
            let blocks = blocks.filter(|_| one_each).ok_or_else(breach)?;
            let array = joined(members, seq, &row, &blocks).map_err(Trouble::Common)?;
            if let Some(parts) =
                blocks.iter().map(|block| block.data.as_deref()).collect::<Option<Vec<_>>>()
            {
                return whole(array, parts.concat().into());
            }
            let lengths: Vec<u64> = blocks.iter().map(|block| block.rows * row.bytes()).collect();
            Ok(Plan::Run(
                array,
                Reduction::BYTES,
                schedule::allgather(placement, pod, &lengths, TILE),
            ))
        }
        SharedArguments::Split if one_each => Ok(Plan::Split(by_color(&notes))),
        SharedArguments::Split => Err(breach()),
    }
}

struct Block {
    rows: u64,
    out_rows: Option<u64>,
    data: Option<Bytes>,
}

/// The result of an allgather, which must fit every output that already exists.
fn joined(
    members: &Members,
    seq: Seq,
    row: &ArraySpec,
    blocks: &[Block],
) -> Result<ArraySpec, Fault> {
    let rows = blocks.iter().map(|block| block.rows).fold(0, u64::saturating_add);
    let array = row.stacked(rows);
    let misfits = || {
        (0..)
            .map(Rank)
            .zip(blocks)
            .filter(|(_, block)| block.out_rows.is_some_and(|out| out != rows))
    };
    let (at_fault, cause) = match (array.check(), misfits().next()) {
        (Ok(()), None) => return Ok(array),
        (Err(invalid), _) => (members.to_world((0..members.size()).map(Rank)), invalid.0),
        (Ok(()), Some((_, block))) => {
            let out = row.stacked(block.out_rows.unwrap_or_default());
            (members.to_world(misfits().map(|(rank, _)| rank)), format!("out is {out}"))
        }
    };
    let (call, who) = (members.name_call(seq), members.roster.describe(&at_fault));
    let detail = format!("allgather, {call}, gives {array}, but on {who} {cause}");
    Err(Fault::new(FaultKind::Mismatch, at_fault, detail))
}

fn by_color(notes: &[(Rank, Note)]) -> BTreeMap<i64, Vec<Rank>> {
    let colored = |(rank, note): &(Rank, Note)| match *note {
        Note::Color { color, key } => Some((key.unwrap_or(rank.0.into()), *rank, color?)),
        _ => None,
    };
    let mut ranks: Vec<_> = notes.iter().filter_map(colored).collect();
    ranks.sort_unstable();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    ranks.into_iter().for_each(|(_, rank, color)| groups.entry(color).or_default().push(rank));
    groups
}
