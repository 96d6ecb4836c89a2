//! The windows that the paths to other pods need.

use std::{collections::BTreeMap, time::Duration};

use paceline_core::{
    PodIndex,
    schedule::{Placement, Window},
};

/// Only long paths have an entry.
#[derive(Default)]
pub struct Windows(BTreeMap<PodIndex, Window>);

impl Windows {
    pub fn set(&mut self, pod: PodIndex, round_trip: Duration) {
        match Window::covering(round_trip) {
            Window::LEAST => self.0.remove(&pod),
            window => self.0.insert(pod, window),
        };
    }

    pub fn to(&self, pod: PodIndex) -> Window {
        self.0.get(&pod).copied().unwrap_or_default()
    }

    /// The largest that a path to a pod of this group needs.
    pub fn within(&self, placement: &Placement) -> Window {
        let members = self.0.iter().filter(|(pod, _)| !placement.ranks_in(**pod).is_empty());
        members.map(|(_, window)| *window).max().unwrap_or_default()
    }

    pub fn retain(&mut self, stays: impl Fn(PodIndex) -> bool) {
        self.0.retain(|pod, _| stays(*pod));
    }
}
