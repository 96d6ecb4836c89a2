//! When to dial which pod. Only a few handshakes run at a time, so that a call which needs many new
//! connections does not starve those that are open, here or in the other pods.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use rustc_hash::FxHashSet;

const AT_A_TIME: usize = 8;
/// A handshake that takes longer gives up its turn, so that dead pods do not hold up the rest.
const TURN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Dials {
    queue: BTreeSet<(Instant, PodIndex)>,
    queued: FxHashSet<PodIndex>,
    /// The handshakes that have a turn, and when that ends.
    turns: Vec<(Instant, PodIndex)>,
}

impl Dials {
    pub fn plan(&mut self, pod: PodIndex, at: Instant) {
        if self.queued.insert(pod) {
            self.queue.insert((at, pod));
        }
    }

    pub fn next_at(&self) -> Option<Instant> {
        let (due, _) = *self.queue.first()?;
        let free = self.turns.first().filter(|_| self.turns.len() >= AT_A_TIME);
        Some(free.map_or(due, |(end, _)| due.max(*end)))
    }

    /// Returns a pod that is due and has a turn.
    pub fn begin_next(&mut self, now: Instant) -> Option<PodIndex> {
        self.next_at().filter(|at| *at <= now)?;
        let (_, pod) = self.queue.pop_first()?;
        self.queued.remove(&pod);
        self.turns.retain(|(end, _)| *end > now);
        self.turns.push((now + TURN, pod));
        Some(pod)
    }

    /// The handshake with this pod has succeeded or failed.
    pub fn end(&mut self, pod: PodIndex) {
        self.turns.retain(|(_, other)| *other != pod);
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_dialled_a_few_at_a_time_and_dead_ones_hold_up_the_rest_for_one_turn() {
        let (mut dials, start) = (Dials::default(), Instant::now());
        (0..20).for_each(|pod| dials.plan(PodIndex(pod), start));
        let begin = |dials: &mut Dials, now| {
            Vec::from_iter(std::iter::from_fn(|| dials.begin_next(now)).map(|pod| pod.0))
        };
        assert_eq!(begin(&mut dials, start), Vec::from_iter(0..8));
        dials.end(PodIndex(3));
        assert_eq!(begin(&mut dials, start), [8]);
        assert_eq!(dials.next_at(), Some(start + TURN));
        assert_eq!(begin(&mut dials, start + TURN), Vec::from_iter(9..17));
    }
}
