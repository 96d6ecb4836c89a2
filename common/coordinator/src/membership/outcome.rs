//! Whether a lost pod is replaced, whether that uses a restart, and when the job has ended.

use std::{collections::BTreeSet, time::Instant};

use paceline_core::PodIndex;
use paceline_protocol::{
    limits::FRUITLESS_RESTARTS,
    roster::{LISTED_PODS, Member, PublicKey, Roster, Standing},
};

use super::{
    pod::{Departure, Pod},
    spares::NO_SEAT,
    state::{Membership, Outcome},
};
use crate::shape::Replacement;

/// How many pods that have left are remembered, so that their owner can still end them.
const REMEMBERED: usize = 256;

impl Membership {
    pub(super) fn depart(&mut self, key: PublicKey, departure: Departure) {
        let Some(pod) = self.pods.get_mut(&key).filter(|pod| pod.departure.is_none()) else {
            return;
        };
        pod.departure = Some(departure.clone());
        self.note_activity(key);
        let pod = &self.pods[&key];
        let Member { index, ref name, ref node, .. } = pod.member;
        if index == NO_SEAT {
            return;
        }
        let cause = match &departure {
            Departure::Finished => {
                self.finished.insert(index);
                return;
            }
            Departure::Failed(reason) => reason.clone(),
            _ => format!("lost pod {name} on {node}: {}", departure.reason()),
        };
        let in_epoch = self.roster.as_ref().filter(|_| pod.is_member);
        // Members that are lost in one epoch use one restart together.
        let restarts =
            pod.report.restarts.max(in_epoch.map_or(self.restarts, |roster| roster.restarts));
        let had_job_state = pod.has_job_state();
        // Ranks begin again only in a job whose owner has said that they can.
        let can_restart = self.shape.max_restarts > 0 || self.resumption.is_some();
        let is_excused = pod.report.leaving && can_restart;
        let first = self.first_loss.get_or_insert(cause).clone();
        let survivors = || self.pods.values().any(|pod| pod.has_job_state() && pod.is_active());
        let is_free = match self.shape.replacement {
            Replacement::Never => false,
            Replacement::AfterEviction => is_excused,
            Replacement::WhileAnySurvives => {
                is_excused || !had_job_state || !self.finished.is_empty() || survivors()
            }
            Replacement::Always => true,
        };
        if is_free {
            return;
        }
        if restarts < self.shape.max_restarts && self.outcome.is_none() && self.has_quorum() {
            self.restarts = self.restarts.max(restarts + 1);
        } else if self.shape.replacement == Replacement::WhileAnySurvives {
            self.fail(format!("{first}; no pod that holds the job's state is left"));
        } else {
            self.vacate(index, departure.reason());
            if !self.shape.can_surely_lose(self.vacant.len()) {
                self.decide_outcome();
            }
        }
    }

    /// Lets go of drained pods that no call needs any more, and gives up on silent ones.
    pub(super) fn remove_leavers(&mut self, now: Instant) {
        let current = self.epoch();
        let at_rest = self.members().filter(|pod| pod.is_active()).all(|pod| pod.is_ready(current));
        let give_up_time = self.give_up_time();
        let fate = |pod: &Pod| match pod.give_up_at(give_up_time) {
            _ if pod.report.leaving && (at_rest || !pod.is_member) => Some(Departure::Drained),
            Some(at) if at <= now => Some(Departure::GivenUp),
            _ => None,
        };
        let fates: Vec<_> =
            self.pods.iter().filter_map(|(key, pod)| Some((*key, fate(pod)?))).collect();
        for (key, departure) in fates {
            self.depart(key, departure);
        }

        let is_past = |pod: &Pod| pod.departure.is_some() && !pod.is_member && pod.streams == 0;
        let mut past: Vec<_> = self
            .pods
            .values()
            .filter(|pod| is_past(pod))
            .map(|pod| (pod.since, pod.member.key))
            .collect();
        past.sort_unstable();
        for (_, key) in past.iter().rev().skip(REMEMBERED) {
            self.forget_pod(*key);
        }
    }

    pub(super) fn decide_outcome(&mut self) {
        if self.outcome.is_some() {
            return;
        }
        let running = |pod: &Pod| pod.departure.is_none() && pod.report.standing != Standing::Ready;
        // A Job that is resumed has finished pods before its first epoch.
        let ended = self.roster.is_some()
            && !self.finished.is_empty()
            && self.members().all(|pod| pod.departure.is_some());
        let possible = self.shape.indexes().filter(|index| !self.vacant.contains_key(index));
        // Pods that left earlier epochs do not show that the work got done.
        let has_finished = |pod: &Pod| pod.departure == Some(Departure::Finished);
        let is_done = match self.resumption {
            // Any of its ranks may have had more to do after the loop, such as saving the model.
            Some(_) => self.members().all(has_finished),
            None => self.members().any(has_finished),
        };
        if ended && is_done && self.finished.len() >= self.shape.min_pods as usize {
            self.outcome = Some(Outcome::Complete);
        } else if !self.shape.is_enough(possible)
            || (ended && !self.pods.values().any(|pod| running(pod) && !pod.report.awaits_start))
        {
            let finished = self.finished.len();
            let needed = self.shape.min_pods;
            let cause = self.first_loss.clone().or(self.vacant.values().next().cloned());
            self.fail(cause.unwrap_or(format!("only {finished} of {needed} pods finished")));
        }
    }

    /// What `fruitless_epochs` is once this roster's epoch has begun.
    pub(super) fn fruitless_epochs_with(&self, next: &Roster) -> u32 {
        let Some(last) = self.roster.as_ref().filter(|last| last.milestone == next.milestone)
        else {
            return 0;
        };
        // Only an elastic loop has milestones. In any other program, nothing shows progress.
        let has_failed = |pod: &Pod| matches!(pod.departure, Some(Departure::Failed(_)));
        let counts = self.resumption.is_some()
            || (last.milestone.is_some() && self.members().any(has_failed));
        self.fruitless_epochs + u32::from(counts && last.restarts == next.restarts)
    }

    /// Ends a job that begins epoch after epoch and gets no further. If it resumes from checkpoints,
    /// its sidecars count too and act one epoch sooner, unless its pods keep being replaced.
    pub(super) fn fail_if_fruitless(&mut self, next: &Roster) {
        if self.fruitless_epochs_with(next) > FRUITLESS_RESTARTS + 1 {
            let report = self.failure_report.as_ref().map(|(_, report)| report);
            let last = self.first_loss.as_ref().or(report);
            let last = last.map_or("pods joined or left", String::as_str);
            let fruit = if self.resumption.is_some() { "checkpoint" } else { "progress" };
            self.fail(format!(
                "{FRUITLESS_RESTARTS} restarts in a row made no {fruit}; then {last}"
            ));
        }
    }

    /// Ends the job, unless it has ended.
    pub fn fail(&mut self, cause: String) {
        self.outcome.get_or_insert(Outcome::Failed(match self.restarts {
            0 => cause,
            1 => format!("{cause} (after 1 restart)"),
            restarts => format!("{cause} (after {restarts} restarts)"),
        }));
    }

    fn has_quorum(&self) -> bool {
        let closed = self.vacant.len() + self.finished.len() + self.finishing.len();
        self.shape.can_surely_lose(closed) || self.no_quorum().is_none()
    }

    /// If too few pods remain for any further epoch, a message that says why.
    pub(super) fn no_quorum(&self) -> Option<String> {
        let finishing = self.finishing.iter().filter_map(|key| self.pods.get(key));
        let finishing = finishing.filter_map(|pod| match &pod.report.standing {
            Standing::Finishing { reason } => Some((pod.member.index, reason.as_str())),
            _ => None,
        });
        let closed: Vec<(PodIndex, &str)> = (self.vacant.iter())
            .map(|(index, reason)| (*index, reason.as_str()))
            .chain(self.finished.iter().map(|index| (*index, Departure::Finished.reason())))
            .chain(finishing)
            .collect();
        let mut example = closed.first()?;
        let taken: BTreeSet<_> = closed.iter().map(|(index, _)| *index).collect();
        let open = self.shape.indexes().filter(|index| !taken.contains(index));
        let needed = self.shape.min_pods;
        let left = self.shape.whole_units(open).len();
        if left >= needed as usize {
            return None;
        }
        let mut left = left.to_string();
        // Every pod is told this text, so it must stop changing while the pods end one by one.
        if taken.len() > LISTED_PODS {
            left = "fewer".into();
            let retired = self.members().filter(|pod| taken.contains(&pod.member.index));
            let first =
                retired.filter_map(|pod| Some((pod.retired_after?, pod.member.index))).min();
            let is_first = |(index, _): &&(PodIndex, _)| first.is_some_and(|(_, it)| it == *index);
            example = closed.iter().find(is_first).unwrap_or(example);
        }
        let (index, reason) = example;
        let loss = self.first_loss.clone().filter(|_| !self.vacant.is_empty());
        let cause = loss.unwrap_or_else(|| format!("in pod {index}, {reason}"));
        Some(format!("the job needs {needed} pods and has {left} left; {cause}"))
    }
}
