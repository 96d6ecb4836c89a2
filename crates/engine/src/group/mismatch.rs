//! Judges the signatures of one collective. Every pod holds the same ones, and so gives the same
//! verdict in the same words.

use std::cmp::Reverse;

use paceline_core::{RankSet, list};
use paceline_protocol::{
    Fault, FaultKind, Operation, Seq,
    peer::{SharedArguments, Signature},
};

use super::{Members, check::claim};

const SIDES_SHOWN: usize = 8;

/// The call that all ranks made, or the verdict on those that made another.
pub fn judge(
    members: &Members,
    seq: Seq,
    mut claims: Vec<(Signature, RankSet)>,
) -> Result<SharedArguments, Fault> {
    if claims.len() > 1 {
        claims = with_roots_arrays(claims);
    }
    if claims.len() == 1 {
        return Ok(claims.remove(0).0.call);
    }
    claims.sort_by_cached_key(|(_, ranks)| (Reverse(ranks.len()), ranks.iter().next()));
    let tie = matches!(&claims[..], [(_, first), (_, second), ..] if first.len() == second.len());
    let at_fault =
        members.to_world(claims.iter().skip(usize::from(!tie)).flat_map(|(_, ranks)| ranks.iter()));

    let mut detail = format!("the ranks' calls differ at {}; ", members.name_call(seq));
    detail += if tie { "no call has a majority among " } else { "at fault: " };
    detail += &members.roster.describe(&at_fault);
    let refusals_differ =
        claims.iter().any(|(signature, _)| signature.refused != claims[0].0.refused);
    for (signature, ranks) in claims.iter().take(SIDES_SHOWN) {
        detail += &format!("\n  {}: {}", members.to_world(ranks.iter()), show(signature));
        if refusals_differ {
            detail += &format!(", after {} calls refused as usage errors", signature.refused);
        }
    }
    if claims.len() > SIDES_SHOWN {
        detail += &format!("\n  and {} other calls", claims.len() - SIDES_SHOWN);
    }
    Err(Fault::new(FaultKind::Mismatch, at_fault, detail))
}

/// A rank that gives a broadcast no array agrees to whatever its root has.
fn with_roots_arrays(claims: Vec<(Signature, RankSet)>) -> Vec<(Signature, RankSet)> {
    let array_of = |wanted| {
        claims.iter().find_map(|(signature, ranks)| match &signature.call {
            SharedArguments::Broadcast { root, array }
                if *root == wanted && ranks.contains(wanted) =>
            {
                array.clone()
            }
            _ => None,
        })
    };
    let mut merged = Vec::new();
    for (mut signature, ranks) in claims.iter().cloned() {
        if let SharedArguments::Broadcast { root, array: array @ None } = &mut signature.call {
            *array = array_of(*root);
        }
        claim(&mut merged, signature, &ranks);
    }
    merged
}

fn show(signature: &Signature) -> String {
    let call = match signature.call.clone() {
        SharedArguments::Barrier => Operation::Barrier.to_string(),
        SharedArguments::Allreduce { array, op } => Operation::Allreduce { array, op }.to_string(),
        SharedArguments::Broadcast { root, array } => {
            Operation::Broadcast { root, array }.to_string()
        }
        SharedArguments::Allgather { row } => {
            let axes = ["any".into()].into_iter().chain(row.shape.iter().map(u64::to_string));
            format!("allgather({}[{}])", row.element, list(axes))
        }
        SharedArguments::Split => "split()".into(),
    };
    match &signature.label {
        Some(label) => format!("{call} with label {label:?}"),
        None => call,
    }
}
