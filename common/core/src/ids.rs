//! The numbers that name ranks and pods.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

/// Defines a number that cannot be mixed up with other numbers.
#[macro_export]
macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A position in a group. Faults use positions in the world.
    Rank(u32)
}

number! {
    /// A pod's number in its job. Unlike its ranks, it is the same in every epoch.
    PodIndex(u32)
}

impl Rank {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A set of ranks as sorted, inclusive runs, so that "everyone" is small in a job of any size.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSet(SmallVec<[(u32, u32); 2]>);

impl RankSet {
    pub fn of(rank: Rank) -> Self {
        Self(smallvec![(rank.0, rank.0)])
    }

    pub fn add(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
        self.normalize();
    }

    pub fn without(&self, other: &Self) -> Self {
        self.iter().filter(|rank| !other.contains(*rank)).collect()
    }

    fn normalize(&mut self) {
        self.0.sort_unstable();
        self.0.dedup_by(|next, run| {
            let touches = next.0 <= run.1.saturating_add(1);
            if touches {
                run.1 = run.1.max(next.1);
            }
            touches
        });
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&rank.0))
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|&(first, last)| (first..=last).map(Rank))
    }

    pub fn len(&self) -> usize {
        self.iter().count()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a set from a peer is well formed, and holds only ranks below `size`.
    pub fn fits(&self, size: u32) -> bool {
        self.0.iter().all(|&(first, last)| first <= last && last < size)
            && self.0.windows(2).all(|pair| pair[0].1 < pair[1].0)
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut set = Self(ranks.into_iter().map(|rank| (rank.0, rank.0)).collect());
        set.normalize();
        set
    }
}

/// "rank 2", or "ranks 0, 1, 3-7".
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.iter().map(|&(first, last)| match last - first {
            0 => format!("{first}"),
            1 => format!("{first}, {last}"),
            _ => format!("{first}-{last}"),
        });
        let noun = if self.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", crate::list(runs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_merge_into_runs_and_read_well() {
        let mut set: RankSet = [7, 0, 4, 5, 1].map(Rank).into_iter().collect();
        set.add(&[6, 5, 9].map(Rank).into_iter().collect());
        assert_eq!(set.to_string(), "ranks 0, 1, 4-7, 9");
        assert_eq!(set.len(), 7);
        assert!(set.fits(10) && !set.fits(9));
        assert_eq!(RankSet::of(Rank(2)).to_string(), "rank 2");
    }
}
