//! Regular ways to divide replicas into groups of one size.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Invalid, Rank};

/// Ranks at equal distances: `first`, `first + stride`, and so on, `size` of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Progression {
    pub first: u32,
    pub stride: u32,
    pub size: u32,
}

impl Progression {
    pub fn ranks(self) -> impl Iterator<Item = Rank> {
        (0..self.size).map(move |member| Rank(self.first + member * self.stride))
    }

    /// Whether these are different ranks, all below `replicas`.
    pub fn fits(self, replicas: u32) -> bool {
        let reach = u64::from(self.stride) * u64::from(self.size.saturating_sub(1));
        self.stride > 0 && self.size > 0 && u64::from(self.first) + reach < replicas.into()
    }

    /// The ranks that `inner` picks among these.
    pub fn then(self, inner: Self) -> Self {
        let stride = if inner.size == 1 { 1 } else { self.stride * inner.stride };
        Self { first: self.first + inner.first * self.stride, stride, size: inner.size }
    }
}

/// Replica r is member `r / stride % size` of group `r / (stride × size) × stride + r % stride`.
/// Groupings are equal if their groups are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Grouping {
    replicas: u32,
    stride: u32,
    size: u32,
}

impl Grouping {
    /// Without a size, groups are as large as the stride allows.
    pub fn new(replicas: u32, stride: u32, size: Option<u32>) -> Result<Self, Invalid> {
        if [replicas, stride, size.unwrap_or(1)].contains(&0) {
            return Err(Invalid("replicas, stride and size must be at least 1".into()));
        }
        let size = size.unwrap_or(replicas / stride).max(1);
        if !u64::from(replicas).is_multiple_of(u64::from(stride) * u64::from(size)) {
            return Err(Invalid(format!(
                "stride {stride} times size {size} does not divide {replicas} replicas"
            )));
        }
        // Groups of one are the same whatever the stride.
        Ok(Self { replicas, stride: if size == 1 { 1 } else { stride }, size })
    }

    /// One group of all replicas.
    pub fn all(replicas: u32) -> Result<Self, Invalid> {
        Self::new(replicas, 1, None)
    }

    /// Each replica by itself.
    pub fn none(replicas: u32) -> Result<Self, Invalid> {
        Self::consecutive(replicas, 1)
    }

    /// Groups of neighbours.
    pub fn consecutive(replicas: u32, size: u32) -> Result<Self, Invalid> {
        Self::new(replicas, 1, Some(size))
    }

    /// Groups whose members are as far apart as can be.
    pub fn orthogonal(replicas: u32, size: u32) -> Result<Self, Invalid> {
        Self::consecutive(replicas, size)?;
        Self::new(replicas, replicas / size, Some(size))
    }

    pub fn replicas(self) -> u32 {
        self.replicas
    }

    pub fn stride(self) -> u32 {
        self.stride
    }

    pub fn size(self) -> u32 {
        self.size
    }

    /// The distance from one group to the next that does not interleave with it.
    fn period(self) -> u32 {
        self.stride * self.size
    }

    /// The group of a replica, and its position there.
    pub fn locate(self, Rank(replica): Rank) -> (Progression, Rank) {
        let Self { stride, size, .. } = self;
        let member = replica / self.stride % self.size;
        (Progression { first: replica - member * stride, stride, size }, Rank(member))
    }

    pub fn groups(self) -> impl Iterator<Item = Progression> {
        let firsts =
            (0..self.replicas).filter(move |replica| replica % self.period() < self.stride);
        firsts.map(move |first| self.locate(Rank(first)).0)
    }

    /// Groups the replicas that hold the same position in their groups, inside each group of
    /// `within` (by default, among all replicas).
    pub fn transpose(self, within: Option<Self>) -> Result<Self, Invalid> {
        let within = within.map_or(Self::all(self.replicas), Ok)?;
        if within.replicas != self.replicas {
            return Err(Invalid(format!(
                "{self} and within={within} have different numbers of replicas"
            )));
        }
        if self.size == 1 {
            return Ok(within);
        }
        // A grouping is one digit of a replica's number, in a mixed radix. Taking this digit out
        // of the wider one leaves a part below it and a part above it.
        if !self.stride.is_multiple_of(within.stride)
            || !within.period().is_multiple_of(self.period())
        {
            return Err(Invalid(format!(
                "the groups of {self} do not lie inside those of within={within}"
            )));
        }
        match (self.stride / within.stride, within.period() / self.period()) {
            (below, 1) => Self::new(self.replicas, within.stride, Some(below)),
            (1, above) => Self::new(self.replicas, self.period(), Some(above)),
            _ => Err(Invalid(format!(
                "the transpose of {self} is no grouping: its groups would start {}, {}, ... and then \
                 jump to {}, so they have no one stride; choose a smaller within",
                0,
                within.stride,
                self.period()
            ))),
        }
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grouping({}, stride={}, size={})", self.replicas, self.stride, self.size)
    }
}

/// A job's named grouping, written `NAME=[SIZE][:STRIDE]`. It applies to each epoch's world anew.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedGrouping {
    pub name: String,
    pub size: Option<u32>,
    pub stride: u32,
}

impl NamedGrouping {
    /// How many a job may have.
    pub const LIMIT: usize = 64;

    pub fn over(&self, replicas: u32) -> Result<Grouping, Invalid> {
        Grouping::new(replicas, self.stride, self.size)
            .map_err(|cause| Invalid(format!("group {}: {cause}", self.name)))
    }
}

/// The fewest consecutive pods that keep every grouping whole.
pub fn unit_pods(groups: &[NamedGrouping], ranks_per_pod: u32) -> u32 {
    let gcd = |mut a: u64, mut b: u64| {
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    let ranks = groups.iter().fold(u64::from(ranks_per_pod), |ranks, group| {
        let period = (u64::from(group.stride) * u64::from(group.size.unwrap_or(1))).max(1);
        (ranks / gcd(ranks, period)).saturating_mul(period)
    });
    (ranks / u64::from(ranks_per_pod)).try_into().unwrap_or(u32::MAX)
}

/// Refuses a job's groupings unless they have different names and all divide its world.
pub fn check_groups(groups: &[NamedGrouping], world_size: u32) -> Result<(), Invalid> {
    check_group_names(groups)?;
    groups.iter().try_for_each(|group| group.over(world_size).map(drop))
}

pub fn check_group_names(groups: &[NamedGrouping]) -> Result<(), Invalid> {
    if groups.len() > NamedGrouping::LIMIT {
        return Err(Invalid(format!("a job has at most {} named groups", NamedGrouping::LIMIT)));
    }
    for (at, group) in groups.iter().enumerate() {
        if groups[..at].iter().any(|other| other.name.eq_ignore_ascii_case(&group.name)) {
            return Err(Invalid(format!("the group {} is defined twice", group.name)));
        }
    }
    Ok(())
}

impl FromStr for NamedGrouping {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let malformed = || {
            Invalid(format!(
                "a group is NAME=[SIZE][:STRIDE], such as tensor=2 or data=:2, not {text:?}"
            ))
        };
        let (name, numbers) = text.split_once('=').ok_or_else(malformed)?;
        let name = name.trim();
        let (size, stride) = numbers.split_once(':').unwrap_or((numbers, ""));
        let number = |text: &str| match text.trim() {
            "" => Ok(None),
            text => text.parse().map(Some).map_err(|_| malformed()),
        };
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !plain || !(1..=63).contains(&name.len()) || name.eq_ignore_ascii_case("world") {
            return Err(Invalid(format!(
                "a group's name has 1 to 63 letters, digits, - and _, and is not world; {name:?} will not do"
            )));
        }
        Ok(Self { name: name.into(), size: number(size)?, stride: number(stride)?.unwrap_or(1) })
    }
}

impl fmt::Display for NamedGrouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}:{}", self.name, crate::list(self.size), self.stride)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn listed(grouping: Grouping) -> Vec<Vec<u32>> {
        grouping.groups().map(|group| group.ranks().map(|rank| rank.0).collect()).collect()
    }

    #[test]
    fn a_unit_is_the_fewest_pods_over_which_every_grouping_fits() {
        for texts in [&[][..], &["a=2"], &["a=:3"], &["a=2", "b=:2"], &["a=4:2", "b=3"], &["a=6"]] {
            let groups: Vec<NamedGrouping> =
                texts.iter().map(|text| text.parse().unwrap()).collect();
            for per_pod in 1..=8 {
                let fewest = (1..).find(|pods| check_groups(&groups, pods * per_pod).is_ok());
                assert_eq!(Some(unit_pods(&groups, per_pod)), fewest, "{texts:?}, {per_pod}");
            }
        }
    }

    fn every(replicas: u32) -> Vec<Grouping> {
        let pairs =
            (1..=replicas).flat_map(|stride| (1..=replicas).map(move |size| (stride, size)));
        pairs
            .filter_map(|(stride, size)| Grouping::new(replicas, stride, Some(size)).ok())
            .collect()
    }

    #[test]
    fn groups_follow_the_formula() {
        for (stride, size) in [(1, 1), (3, 1), (1, 4), (2, 3), (3, 4), (6, 2)] {
            let mut expected = vec![vec![0; size as usize]; 12 / size as usize];
            for r in 0..12 {
                expected[(r / (stride * size) * stride + r % stride) as usize]
                    [(r / stride % size) as usize] = r;
            }
            assert_eq!(listed(Grouping::new(12, stride, Some(size)).unwrap()), expected);
        }
    }

    #[test]
    fn a_transpose_exists_exactly_when_its_groups_form_a_grouping() {
        for all in (1..=36).map(every) {
            for (&grouping, &within) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
                let outer = |replica: &u32| within.locate(Rank(*replica)).0;
                let nested = listed(grouping)
                    .iter()
                    .all(|group| group.iter().all(|r| outer(r) == outer(&group[0])));
                let mut groups = BTreeMap::<_, Vec<u32>>::new();
                for replica in 0..grouping.replicas {
                    groups
                        .entry((outer(&replica), grouping.locate(Rank(replica)).1))
                        .or_default()
                        .push(replica);
                }
                let mut groups: Vec<_> = groups.into_values().collect();
                groups.sort();
                let expected =
                    all.iter().copied().find(|candidate| nested && listed(*candidate) == groups);
                assert_eq!(
                    grouping.transpose(Some(within)).ok(),
                    expected,
                    "{grouping} within {within}"
                );
            }
        }
    }
}
