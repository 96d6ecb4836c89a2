//! Checks of arguments that several calls share.

use std::fmt;

use paceline_core::Rank;

use crate::Fault;

/// Refuses counts that do not cut `rows` rows into one run for each rank.
pub(crate) fn check_counts(counts: &[u64], rows: u64, size: u32) -> Result<(), Fault> {
    let total: u128 = counts.iter().map(|count| u128::from(*count)).sum();
    if counts.len() != size as usize {
        Err(Fault::usage(format!(
            "counts has {} entries, but there are {size} ranks",
            counts.len()
        )))
    } else if total != rows.into() {
        Err(Fault::usage(format!("counts add up to {total}, but x has {rows} rows")))
    } else {
        Ok(())
    }
}

/// Reads the argument `name` as a rank of a group of `size`.
pub fn rank_argument<T>(name: &str, value: T, size: u32) -> Result<Rank, Fault>
where
    T: TryInto<u32> + fmt::Display + Copy,
{
    value.try_into().ok().filter(|rank| *rank < size).map(Rank).ok_or_else(|| {
        Fault::usage(format!("{name} must be a rank from 0 to {}, not {value}", size - 1))
    })
}
