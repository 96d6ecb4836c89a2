//! An all-to-all whose counts stay in their pods.
//!
//! The signature check only shows whether all senders and receivers agree. If they do not, the pods
//! repeat it as a *recount*, with a sum for each sender and one for each receiver, to name the ranks.

use std::collections::BTreeMap;

use paceline_core::{
    Rank,
    schedule::{Routes, end_to_end},
};
use paceline_protocol::{Counts, Misfit, Movement, Operation};

use crate::calls::Open;

fn of_each(calls: &[Open]) -> impl Iterator<Item = (Rank, &Counts)> {
    calls.iter().filter_map(|open| match &open.call.operation {
        Operation::Move { how: Movement::Exchange(counts), .. } => Some((open.rank, counts)),
        _ => None,
    })
}

/// Returns `None` if the pod's own counts contradict a check that has passed.
pub fn routes(calls: &[Open], row_bytes: u64, most_rows: u64) -> Option<Routes> {
    let (mut sent, mut expected) = (BTreeMap::new(), BTreeMap::new());
    for (rank, counts) in of_each(calls) {
        let agrees = |(src, theirs): (Rank, &Counts)| {
            theirs.sent[rank.index()] == counts.expected[src.index()]
        };
        let mut all = counts.sent.iter().chain(&counts.expected);
        if all.any(|rows| *rows > most_rows) || !of_each(calls).all(agrees) {
            return None;
        }
        let parts = |rows: &[u64]| end_to_end(rows.iter().map(|rows| rows * row_bytes));
        sent.insert(rank, parts(&counts.sent));
        expected.insert(rank, parts(&counts.expected));
    }
    Some(Routes::Parts { largest_bytes: most_rows.saturating_mul(row_bytes), sent, expected })
}

/// This pod's terms, summed by sender and then by receiver, as an array of `uint64`.
pub fn recount(calls: &[Open], size: u32) -> Vec<u8> {
    let mut sums = vec![0u64; 2 * size as usize];
    for (src, dst, term) in of_each(calls).flat_map(|(rank, counts)| counts.terms(rank)) {
        for at in [src.index(), size as usize + dst.index()] {
            sums[at] = sums[at].wrapping_add(term);
        }
    }
    sums.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// Reads the sum of all pods' recounts. `name` words a list of ranks.
pub fn misfit(sums: &[u8], size: u32, name: impl Fn(&[Rank]) -> String) -> Option<Misfit> {
    let (sums, _) = sums.as_chunks::<8>();
    let (senders, receivers) = sums.split_at_checked(size as usize)?;
    let [senders, receivers] = [senders, receivers].map(|sums| {
        let wrong = (0..size).zip(sums).filter(|(_, sum)| **sum != [0; 8]);
        wrong.map(|(rank, _)| Rank(rank)).collect::<Vec<_>>()
    });
    let cause = format!(
        "the input split sizes of {} differ from the output split sizes of {}",
        name(&senders),
        name(&receivers)
    );
    (!senders.is_empty() && !receivers.is_empty())
        .then(|| Misfit([senders, receivers].concat(), cause))
}
