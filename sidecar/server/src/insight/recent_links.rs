//! What each of a pod's links has done lately, from counts that run since its connection began.

use std::collections::{BTreeMap, VecDeque};

use paceline_core::PodIndex;
use paceline_protocol::insight::LinkState;

use super::links;

/// Each lasts a second.
const PERIODS: usize = 20;
/// An outage's losses are noticed together when it ends, which may be across two periods.
const OUTAGE_PERIODS: usize = 2;
/// How many of the other periods must have a loss.
const LOSSY_PERIODS: usize = 3;
/// How many of its links a pod reports, worst first.
const SHOWN: usize = 32;

#[derive(Debug, Default, Clone, Copy)]
struct Counts {
    sent: u64,
    lost: u64,
}

#[derive(Default)]
struct History {
    total: Counts,
    periods: VecDeque<Counts>,
}

impl History {
    fn add(&mut self, link: &LinkState) {
        // Lower counts are those of a new connection.
        let before =
            if link.sent_packets < self.total.sent { Counts::default() } else { self.total };
        // TCP takes a loss back when it learns that the packet did arrive.
        self.total = Counts { sent: link.sent_packets, lost: link.lost_packets.max(before.lost) };
        if self.periods.len() == PERIODS {
            self.periods.pop_front();
        }
        let (sent, lost) = (self.total.sent - before.sent, self.total.lost - before.lost);
        self.periods.push_back(Counts { sent, lost });
    }

    /// Leaves out the worst periods, and any loss that does not persist.
    fn steady(&self) -> Counts {
        let mut periods = Vec::from(self.periods.clone());
        periods.sort_by_key(|period| period.lost);
        let lossy = periods.iter().filter(|period| period.lost > 0).count();
        periods.truncate(periods.len() - lossy.min(OUTAGE_PERIODS));
        let sum = |of: fn(&Counts) -> u64| periods.iter().map(of).fold(0, u64::saturating_add);
        let persists = lossy >= OUTAGE_PERIODS + LOSSY_PERIODS;
        Counts { sent: sum(|of| of.sent), lost: if persists { sum(|of| of.lost) } else { 0 } }
    }
}

#[derive(Default)]
pub struct RecentLinks(BTreeMap<PodIndex, History>);

impl RecentLinks {
    pub fn end_period(&mut self, links: &[LinkState]) {
        let mut before = std::mem::take(&mut self.0);
        for link in links {
            let mut history = before.remove(&link.to).unwrap_or_default();
            history.add(link);
            self.0.insert(link.to, history);
        }
    }

    /// The worst come first.
    pub fn recent(&self, from: PodIndex, mut links: Vec<LinkState>) -> Vec<LinkState> {
        for link in &mut links {
            let Counts { sent, lost } =
                self.0.get(&link.to).map(History::steady).unwrap_or_default();
            (link.from, link.sent_packets, link.lost_packets) = (from, sent, lost);
        }
        let badness = |link: &LinkState| {
            let rtt_us = links::rtt_seconds(link).map(|seconds| (seconds * 1e6) as u64);
            (link.failure.is_some(), links::is_lossy(link), rtt_us)
        };
        links.sort_by_key(|link| std::cmp::Reverse(badness(link)));
        links.truncate(SHOWN);
        links
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share that is reported as lost after each period, if the link counts as lossy then.
    fn reported(sent: u64, losses: &[i64]) -> Vec<Option<f64>> {
        let (mut recent, mut link) = (RecentLinks::default(), LinkState::default());
        let after = |lost: &i64| {
            link.sent_packets += sent;
            link.lost_packets = link.lost_packets.strict_add_signed(*lost);
            recent.end_period(&[link.clone()]);
            let shown = recent.recent(PodIndex(1), vec![link.clone()]).remove(0);
            links::is_lossy(&shown).then(|| links::loss(&shown))
        };
        losses.iter().map(after).collect()
    }

    #[test]
    fn steady_loss_is_reported_after_five_periods_and_until_it_has_passed() {
        let shares = reported(1000, &[[30; PERIODS], [0; PERIODS]].concat());
        assert_eq!(shares[..4], [None; 4]);
        assert_eq!(shares[4..PERIODS], [Some(0.03); PERIODS - 4]);
        assert_eq!(shares.last(), Some(&None));
        assert_eq!(reported(20, &[1; PERIODS]).last(), Some(&Some(0.05)));
    }

    #[test]
    fn outages_and_losses_that_are_taken_back_make_no_lossy_link() {
        let two_outages = [0, 60, 40, 0, 0, 50, 50, 0];
        let tcps_timeouts = [3, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 1, 80, 20];
        let beside_rare_losses = [1, 0, 1, 90, 0, 1, 1, 0, 1];
        let taken_back = [20, -20].repeat(10);
        for losses in [&two_outages[..], &tcps_timeouts, &beside_rare_losses, &taken_back] {
            assert!(reported(100, losses).iter().all(Option::is_none), "{losses:?}");
        }
    }

    #[test]
    fn a_new_connection_counts_from_its_own_start() {
        let mut history = History::default();
        for (sent_packets, lost_packets) in [(1000, 500), (100, 0), (200, 3)] {
            history.add(&LinkState { sent_packets, lost_packets, ..LinkState::default() });
        }
        let periods: Vec<_> = history.periods.iter().map(|of| (of.sent, of.lost)).collect();
        assert_eq!(periods, [(1000, 500), (100, 0), (100, 3)]);
    }
}
