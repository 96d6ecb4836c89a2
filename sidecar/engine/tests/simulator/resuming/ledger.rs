//! What has really been written and where it is. Each restore is checked against that.

use std::collections::{BTreeMap, BTreeSet};

use paceline_protocol::{
    Epoch, GroupInfo,
    checkpoint::{Id, Label},
};

use crate::network::Host;

/// No two parts have a word in common, and no two places in a part do.
pub fn contents(id: Id, part: u64, bytes: u64) -> Vec<u8> {
    let name = id.epoch << 52 | id.serial << 36 | part << 28;
    let word = |at: u64| (name | at).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let words: Vec<u64> = (0..bytes.div_ceil(8)).map(word).collect();
    bytemuck::cast_slice(&words)[..bytes as usize].to_vec()
}

#[derive(Default)]
struct Part {
    bytes: u64,
    /// The pods that have listed it.
    holders: BTreeSet<Host>,
    /// Its own rank has listed it as safe.
    is_confirmed: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// The pod of each rank that has joined an epoch.
    pub homes: BTreeMap<Epoch, BTreeMap<u32, Host>>,
    /// The epoch in which the coordinator first stored a milestone.
    pub first_milestone: Option<Epoch>,
    /// The last step that was finished, its epoch, and the ranks in that.
    pub latest: (Epoch, u64, u32),
    /// The last checkpoint that all of its ranks have confirmed.
    pub safe: Option<Id>,
    pub steps_made_twice: u64,
    /// The epochs in which a part of `base` was out of reach, and those in which the ranks said so.
    pub gaps: u64,
    pub losses: u64,
    /// The checkpoint that the ranks must not overwrite: `safe`, or one that they restored since.
    base: Option<Id>,
    parts: BTreeMap<(Id, u64), Part>,
    restores: BTreeMap<Epoch, Option<Id>>,
}

impl Ledger {
    pub fn write(&mut self, id: Id, part: u64, bytes: u64) {
        let old = self.parts.insert((id, part), Part { bytes, ..Part::default() });
        assert!(old.is_none(), "two checkpoints are called {id:?}");
    }

    pub fn parts_begun(&self) -> usize {
        self.parts.len()
    }

    pub fn bytes(&self, id: Id, part: u64) -> u64 {
        self.parts[&(id, part)].bytes
    }

    fn all_parts(&self, id: Id, test: impl Fn(&Part) -> bool) -> bool {
        (0..id.parts).all(|part| self.parts.get(&(id, part)).is_some_and(&test))
    }

    /// A pod that has been cut off may still act in an epoch that the job has left.
    fn is_past(&self, epoch: Epoch) -> bool {
        self.restores.last_key_value().is_some_and(|(last, _)| *last > epoch)
    }

    pub fn list(&mut self, place: GroupInfo, Label { id, part, is_safe }: Label) {
        let listed = self.parts.get_mut(&(id, part)).expect("the part has been written");
        listed.holders.insert(self.homes[&place.epoch][&place.rank.0]);
        listed.is_confirmed |= is_safe && part == u64::from(place.rank.0);
        if !self.is_past(place.epoch) && self.all_parts(id, |part| part.is_confirmed) {
            (self.safe, self.base) = (Some(id), Some(id));
        }
    }

    pub fn finish_step(&mut self, place: GroupInfo, step: u64) {
        self.latest = self.latest.max((place.epoch, step, place.size));
    }

    /// The ranks have `found` this, and know that the job had `reached` this step.
    pub fn restore(&mut self, place: GroupInfo, found: Option<Id>, reached: u64) {
        let epoch = place.epoch;
        if let Some(others) = self.restores.insert(epoch, found) {
            return assert_eq!(found, others, "the ranks restore different checkpoints");
        }
        println!("epoch {epoch}: {:?} restore {found:?}, of {:?}", self.homes[&epoch], self.safe);
        if self.is_past(epoch) {
            return;
        }
        let is_here =
            |part: &Part| self.homes[&epoch].values().any(|pod| part.holders.contains(pod));
        let is_in_reach = |id: Option<Id>| id.is_none_or(|id| self.all_parts(id, is_here));
        let (has_base, has_safe) = (is_in_reach(self.base), is_in_reach(self.safe));
        if has_base {
            assert!(found.is_some() || self.base.is_none(), "{:?} was not found", self.base);
            assert!(found >= self.safe || !has_safe, "{found:?} is older than {:?}", self.safe);
        } else {
            self.gaps += 1;
        }
        if found.is_none() && reached > 0 {
            self.losses += 1;
            return;
        }
        // Until a milestone has reached the coordinator, all knowledge of it can go with the pods.
        let knows_better = self.first_milestone.is_some_and(|first| first < epoch);
        assert!(found.is_some() || !knows_better, "the job begins again silently");
        self.steps_made_twice += self.latest.1.saturating_sub(found.map_or(0, |id| id.step));
        (self.base, self.safe) = (found, self.safe.filter(|safe| found >= Some(*safe)));
    }
}
