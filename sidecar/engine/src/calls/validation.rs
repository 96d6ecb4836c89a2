//! Refuses a call that is wrong whatever the other ranks do.

use paceline_core::{ArraySpec, Rank};
use paceline_protocol::{Fault, Operation};

use crate::interface::{Call, Input, Output};

/// Once a call has passed this, no schedule can reach outside its memory.
pub fn check(call: &Call, rank: Rank, size: u32) -> Result<(), Fault> {
    call.remarks.check()?;
    call.operation.check(rank, size)?;
    let holds = |bytes: usize, array: &ArraySpec| bytes as u64 >= array.bytes();
    let input_fits = match (&call.input, call.operation.input(rank)) {
        (Input::Nothing, None) | (Input::Streamed, Some(_)) => true,
        (Input::Owned(data), Some(array)) => data.len() as u64 == array.bytes(),
        (Input::Shared(region), Some(array)) => holds(region.bytes(), array),
        _ => false,
    };
    let output_fits = match &call.output {
        Output::Shared(region) => {
            call.operation.output(rank, size).is_some_and(|array| holds(region.bytes(), &array))
        }
        Output::Nothing => true,
        _ => !matches!(call.operation, Operation::Send { .. } | Operation::Save { .. }),
    };
    let residual_fits = match &call.residual {
        Some(region) => holds(region.bytes(), &call.operation.residual()?),
        None => true,
    };
    if !input_fits || !output_fits || !residual_fits {
        return Err(Fault::usage(format!("the memory given does not fit {}", call.operation)));
    }
    Ok(())
}
