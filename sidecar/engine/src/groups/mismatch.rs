//! Compares the signatures of one collective. Every pod has the same signatures, so every pod
//! describes a mismatch in the same words.

use std::cmp::Reverse;

use paceline_core::{ArraySpec, Rank, RankSet, list};
use paceline_protocol::{
    Fault, FaultKind, Movement, Operation, Seq,
    peer::{SharedArguments, Signature},
};

use super::{check::claim, members::Members};

const SIDES_SHOWN: usize = 8;

/// Returns the call that all ranks made, or an error that names the ranks whose calls differ.
pub fn common_call(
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

/// The root and the array of a call in which other ranks need not know that array.
fn rooted(call: &mut SharedArguments) -> Option<(Rank, &mut Option<ArraySpec>)> {
    match call {
        SharedArguments::Broadcast { root, array }
        | SharedArguments::Move { how: Movement::Scatter { root }, template: array } => {
            Some((*root, array))
        }
        _ => None,
    }
}

/// Fills in the root's array for the ranks that gave none, since they accept any.
fn with_roots_arrays(mut claims: Vec<(Signature, RankSet)>) -> Vec<(Signature, RankSet)> {
    let roots: Vec<(Rank, Option<ArraySpec>)> = (claims.iter_mut())
        .filter_map(|(signature, ranks)| {
            rooted(&mut signature.call).filter(|(root, _)| ranks.contains(*root))
        })
        .map(|(root, array)| (root, array.clone()))
        .collect();
    let mut merged = Vec::new();
    for (mut signature, ranks) in claims {
        if let Some((root, array @ None)) = rooted(&mut signature.call) {
            *array =
                roots.iter().find(|(other, _)| *other == root).and_then(|(_, array)| array.clone());
        }
        claim(&mut merged, signature, &ranks);
    }
    merged
}

fn show(signature: &Signature) -> String {
    let call = match signature.call.clone() {
        SharedArguments::Barrier => Operation::Barrier.to_string(),
        SharedArguments::Reduce { array, method, to } => {
            Operation::Reduce { array, method, to }.to_string()
        }
        SharedArguments::Broadcast { root, array } => {
            Operation::Broadcast { root, array }.to_string()
        }
        SharedArguments::Move { how, template } => {
            let array = template.map(|template| {
                let length = |(axis, len): (usize, &u64)| {
                    if axis == how.sharded_axis() { "any".into() } else { len.to_string() }
                };
                format!(
                    "{}[{}]",
                    template.element,
                    list(template.shape.iter().enumerate().map(length))
                )
            });
            format!("{}({})", how.name(), list(array.into_iter().chain(how.arguments())))
        }
        SharedArguments::Split => "split()".into(),
        SharedArguments::Agree => "agree()".into(),
    };
    format!("{call}{}", signature.remarks)
}
