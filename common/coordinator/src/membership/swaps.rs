//! Exchanges a pod that holds the job back for a spare, and checks that this helped.
//!
//! The first pod's surveys say which ranks are stragglers, and how fast the job makes its calls. A
//! pod that all surveys name for a while is swapped. If the job is no faster afterwards, the cause
//! was the rank's work and not its pod, and that seat is left alone. Time is what the surveys say.

use std::collections::{BTreeMap, BTreeSet};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    insight::FindingKind,
    roster::{Pace, PublicKey},
};

use super::{pod::Pod, state::Membership};

/// How long a pod must hold the job back, and in how many surveys at least.
const PATIENCE_MS: u64 = 25_000;
const SURVEYS: u32 = 3;
/// The job must become this much faster. A straggler costs at least twice as much.
const GAIN: f64 = 1.05;
/// A program may warm up for long after a restart. So its speed is measured up to this many times,
/// unless the successor is a straggler too.
const MEASUREMENTS: u32 = 4;
/// After this many swaps that did not help, the job makes no more.
const FRUITLESS_SWAPS: usize = 2;
/// A swap that has not given the seat another pod after this long is forgotten.
const LONGEST_SWAP_MS: u64 = 300_000;
const KEPT_DECISIONS: usize = 8;
const KEPT_NODES: usize = 64;

/// What a job's swaps have shown, which its owner keeps for the next coordinator.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Lessons {
    /// Spares on these nodes are used last. The oldest comes first.
    pub slow_nodes: Vec<String>,
    /// The seats that another pod did not make faster.
    pub busy_seats: BTreeSet<PodIndex>,
}

/// Something for people to read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    /// Counts the decisions of this coordinator, from 1.
    pub number: u64,
    pub reason: &'static str,
    pub note: String,
}

/// The sum of consecutive surveys.
#[derive(Debug, Default, Clone, Copy)]
struct Window {
    calls: u64,
    ms: u64,
    /// Those in which calls were made.
    surveys: u32,
}

impl Window {
    fn add(&mut self, pace: Pace) {
        self.calls = self.calls.saturating_add(pace.calls.into());
        self.ms = self.ms.saturating_add(pace.ms.into());
        self.surveys = self.surveys.saturating_add((pace.calls > 0).into());
    }

    fn is_long(&self) -> bool {
        self.ms >= PATIENCE_MS && self.surveys >= SURVEYS
    }

    fn rate(&self) -> f64 {
        self.calls as f64 / self.ms.max(1) as f64
    }
}

/// A swap whose result is not yet known.
#[derive(Debug)]
struct Trial {
    key: PublicKey,
    seat: PodIndex,
    name: String,
    node: String,
    /// The other seats that were stragglers too.
    others: BTreeSet<PodIndex>,
    before: Window,
    waited: Window,
    /// It begins after the first survey with calls in an epoch, which includes the ranks' start.
    after: Option<Window>,
    measurements: u32,
}

#[derive(Debug, Default)]
pub struct Swaps {
    pub lessons: Lessons,
    pub decisions: Vec<Decision>,
    epoch: Epoch,
    /// The seats that the last surveys have all named.
    streaks: BTreeMap<PodIndex, Window>,
    /// The pod of which people were last told that it stays.
    kept: Option<PublicKey>,
    trial: Option<Trial>,
}

impl Swaps {
    fn tell(&mut self, reason: &'static str, note: String) {
        let number = self.decisions.last().map_or(1, |last| last.number + 1);
        if self.decisions.len() == KEPT_DECISIONS {
            self.decisions.remove(0);
        }
        self.decisions.push(Decision { number, reason, note });
    }

    fn conclude(&mut self, trial: Trial, after: Window, named: &BTreeSet<PodIndex>) {
        let Trial { seat, name, node, others, before, .. } = trial;
        let gain = after.rate() / before.rate();
        let result = format!("without pod {name}, the job runs at {gain:.2} times its speed");
        if gain >= GAIN {
            let note = format!("{result}; check node {node}, and cordon it if it is at fault");
            return self.tell("SwapHelped", note);
        }
        if !named.contains(&seat) && !named.is_disjoint(&others) {
            return self.tell("SwapHelped", format!("{result}, as another pod is just as slow"));
        }
        self.lessons.slow_nodes.retain(|other| *other != node);
        self.lessons.busy_seats.insert(seat);
        let sequel = if self.lessons.busy_seats.len() >= FRUITLESS_SWAPS {
            "no more pods of this job are swapped".into()
        } else {
            format!("the ranks at index {seat} may have more work, and are not moved again")
        };
        self.tell("SwapDidNotHelp", format!("{result}; {sequel}"));
    }
}

impl Membership {
    /// Has stragglers exchanged for spares.
    pub fn with_swaps(self, lessons: Lessons) -> Self {
        Self { swaps: Some(Swaps { lessons, ..Swaps::default() }), ..self }
    }

    pub(super) fn is_slow(&self, node: &str) -> bool {
        self.swaps.iter().flat_map(|swaps| &swaps.lessons.slow_nodes).any(|slow| slow == node)
    }

    pub(super) fn to_swap(&self) -> Option<&Pod> {
        let trial = self.swaps.as_ref()?.trial.as_ref()?;
        let can_leave = self.is_whole() && self.dispensable() > 0;
        self.pods.get(&trial.key).filter(|pod| pod.is_member && can_leave)
    }

    /// Takes one survey, whose findings have been noted.
    pub(super) fn judge_stragglers(&mut self, pace: Pace) {
        let Some(roster) = self.roster.clone().filter(|roster| roster.epoch == pace.epoch) else {
            return;
        };
        let Some(mut swaps) = self.swaps.take() else { return };
        if std::mem::replace(&mut swaps.epoch, pace.epoch) != pace.epoch {
            swaps.streaks.clear();
            swaps.trial.iter_mut().for_each(|trial| trial.after = None);
        }
        let stragglers = self.findings.1.iter().filter(|it| it.kind == FindingKind::Straggler);
        let ranks = stragglers.flat_map(|it| &it.ranks).filter(|rank| rank.0 < roster.size());
        let named: BTreeSet<_> = ranks.map(|rank| roster.home(*rank).index).collect();
        // A survey in the middle of a long step has found nothing either way.
        if pace.calls > 0 {
            swaps.streaks.retain(|seat, _| named.contains(seat));
        }
        named.iter().for_each(|seat| _ = swaps.streaks.entry(*seat).or_default());
        swaps.streaks.values_mut().for_each(|streak| streak.add(pace));
        match swaps.trial.take() {
            Some(trial) => self.follow_trial(&mut swaps, trial, pace, &named),
            None => self.choose_straggler(&mut swaps, &named),
        }
        self.swaps = Some(swaps);
    }

    fn follow_trial(
        &self,
        swaps: &mut Swaps,
        mut trial: Trial,
        pace: Pace,
        named: &BTreeSet<PodIndex>,
    ) {
        let has_left = self.pods.get(&trial.key).is_none_or(|pod| !pod.is_member);
        if !(has_left && self.is_whole()) {
            trial.waited.add(pace);
            if trial.waited.ms >= LONGEST_SWAP_MS {
                let note = format!("no spare has taken the place of pod {} in time", trial.name);
                return swaps.tell("SwapAbandoned", note);
            }
        } else if let Some(after) = &mut trial.after {
            after.add(pace);
        } else if pace.calls > 0 {
            trial.after = Some(Window::default());
        }
        match trial.after.filter(Window::is_long) {
            Some(after)
                if after.rate() < GAIN * trial.before.rate()
                    && named.is_empty()
                    && trial.measurements < MEASUREMENTS =>
            {
                let (after, measurements) = (Some(Window::default()), trial.measurements + 1);
                swaps.trial = Some(Trial { after, measurements, ..trial });
            }
            Some(after) => swaps.conclude(trial, after, named),
            None => swaps.trial = Some(trial),
        }
    }

    fn choose_straggler(&self, swaps: &mut Swaps, named: &BTreeSet<PodIndex>) {
        let Lessons { slow_nodes, busy_seats } = &swaps.lessons;
        if busy_seats.len() >= FRUITLESS_SWAPS || !self.is_whole() {
            return;
        }
        let due = self.members().filter_map(|pod| {
            let streak = swaps.streaks.get(&pod.member.index).filter(|streak| streak.is_long())?;
            (!busy_seats.contains(&pod.member.index)).then_some((pod, *streak))
        });
        let Some((pod, before)) = due.max_by_key(|(pod, streak)| (streak.ms, pod.member.index))
        else {
            return;
        };
        let (name, node) = (pod.member.name.clone(), pod.member.node.clone());
        let (key, seat) = (pod.member.key, pod.member.index);
        let is_fit = |spare: &Pod| {
            let other = &spare.member.node;
            *other != node && !slow_nodes.contains(other) && !spare.has_started
        };
        let obstacle = if !self.members().all(|pod| pod.report.agrees) {
            Some("the program has no elastic loop that it could leave between two steps")
        } else if self.dispensable() == 0 {
            Some("no other pod has a copy of its state")
        } else if !self.spares().any(is_fit) {
            Some("no spare is ready on another node that is not known to be slow")
        } else {
            None
        };
        let charge =
            format!("pod {name} on {node} has held the job back for {} s", before.ms / 1000);
        if let Some(obstacle) = obstacle {
            if swaps.kept.replace(key) != Some(key) {
                swaps.tell("StragglerKept", format!("{charge}, but {obstacle}"));
            }
            return;
        }
        swaps.tell("StragglerSwapped", format!("{charge}, so a spare takes its place"));
        let slow_nodes = &mut swaps.lessons.slow_nodes;
        slow_nodes.retain(|other| *other != node);
        slow_nodes.push(node.clone());
        slow_nodes.drain(..slow_nodes.len().saturating_sub(KEPT_NODES));
        let others = named.iter().copied().filter(|other| *other != seat).collect();
        let (waited, after) = (Window::default(), None);
        swaps.trial =
            Some(Trial { key, seat, name, node, others, before, waited, after, measurements: 1 });
    }
}
