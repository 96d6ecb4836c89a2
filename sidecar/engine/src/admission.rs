//! Places a call in its group, or refuses it.

use paceline_core::{ArraySpec, Rank};
use paceline_protocol::{Fault, Operation, limits};

use crate::{Call, Input, Output, call::Open, context::Context, world::World};

pub fn admit(
    cx: &mut Context,
    world: &mut World,
    world_rank: Rank,
    open: &mut Open,
) -> Result<(), Fault> {
    let call = &open.call;
    let too_many = matches!(call.operation, Operation::Split { .. } | Operation::Form { .. })
        && world.splits_held_by(world_rank) >= limits::OPEN_GROUPS;
    let group = world.group(cx, call.group).ok_or_else(no_such_group)?;
    let size = group.members.size();
    let (rank, seat) = group.seat(world_rank).ok_or_else(no_such_group)?;
    let verdict = if too_many {
        Err(Fault::limit(format!(
            "a rank may have {} open communicators; close some",
            limits::OPEN_GROUPS
        )))
    } else {
        check(call, rank, size)
    };
    let state = &mut cx.ranks[call.local_rank.index()];
    state.last_fault.take_if(|_| verdict.is_ok());
    state.agrees |= matches!(call.operation, Operation::Agree { .. });
    seat.refused += u64::from(verdict.is_err());
    (open.rank, open.refused) = (rank, seat.refused);
    verdict
}

/// After this, no schedule can reach outside the call's memory.
pub fn check(call: &Call, rank: Rank, size: u32) -> Result<(), Fault> {
    call.remarks.check()?;
    call.operation.check(rank, size)?;
    let holds = |bytes: usize, array: &ArraySpec| bytes as u64 >= array.bytes();
    let input_fits = match (&call.input, call.operation.input(rank)) {
        (Input::Nothing, None) | (Input::Streamed, Some(_)) => true,
        (Input::Owned(data), Some(array)) => data.len() as u64 == array.bytes(),
        (Input::Shared(memory), Some(array)) => holds(memory.bytes(), array),
        _ => false,
    };
    let output_fits = match &call.output {
        Output::Shared(memory) => {
            call.operation.output(rank, size).is_some_and(|array| holds(memory.bytes(), &array))
        }
        Output::Nothing => true,
        _ => !matches!(call.operation, Operation::Send { .. } | Operation::Save { .. }),
    };
    (input_fits && output_fits)
        .then_some(())
        .ok_or_else(|| Fault::usage(format!("the memory given does not fit {}", call.operation)))
}

pub fn no_such_group() -> Fault {
    Fault::usage(
        "this rank has no such communicator: it was closed, ended by regroup(), or never made",
    )
}
