//! What the loss of a pod costs, and when the job has ended.

use std::{collections::BTreeSet, time::Instant};

use paceline_core::PodIndex;
use paceline_protocol::roster::{PublicKey, Standing};

use super::{
    Membership,
    pod::{Out, Pod},
};
use crate::Spares;

/// Pods that have left and are still remembered, so that their owner can end them.
const REMEMBERED: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Complete,
    /// Names who failed first.
    Failed(String),
}

impl Membership {
    pub(super) fn go_out(&mut self, key: PublicKey, out: Out) {
        let Some(pod) = self.pods.get_mut(&key).filter(|pod| pod.out.is_none()) else { return };
        pod.out = Some(out.clone());
        let (index, name, node) = (pod.member.index, &pod.member.name, &pod.member.node);
        let cause = match &out {
            Out::Finished => return self.finished.extend([index]),
            Out::Failed(reason) => reason.clone(),
            _ => format!("lost pod {name} on {node}: {}", out.reason()),
        };
        let in_epoch = self.roster.as_ref().filter(|_| pod.seated);
        // Members that are lost in one epoch use one restart together.
        let restarts =
            pod.report.restarts.max(in_epoch.map_or(self.restarts, |roster| roster.restarts));
        let was_warm = pod.is_warm();
        let first = self.first_loss.get_or_insert(cause).clone();
        let survivors = self.pods.values().any(|pod| pod.is_warm() && pod.is_active());
        let is_free = match self.shape.spares {
            Spares::Never => false,
            Spares::WhileAnySurvives => survivors || !was_warm || !self.finished.is_empty(),
            Spares::Always => true,
        };
        if is_free {
            return;
        }
        if restarts < self.shape.max_restarts && self.impasse().is_none() {
            self.restarts = self.restarts.max(restarts + 1);
        } else if self.shape.spares == Spares::WhileAnySurvives {
            self.fail(format!("{first}; no pod that holds the job's state is left"));
        } else {
            self.vacate(index, out.reason());
            self.judge();
        }
    }

    /// Lets go of drained pods that no call needs any more, and gives up on silent ones.
    pub(super) fn dismiss(&mut self, now: Instant) {
        let current = self.epoch();
        let at_rest = self.seated().filter(|pod| pod.is_active()).all(|pod| pod.is_ready(current));
        let fate = |pod: &Pod| match pod.give_up_at() {
            _ if pod.report.leaving && (at_rest || !pod.seated) => Some(Out::Drained),
            Some(at) if at <= now => Some(Out::GivenUp),
            _ => None,
        };
        let fates: Vec<_> =
            self.pods.iter().filter_map(|(key, pod)| Some((*key, fate(pod)?))).collect();
        fates.into_iter().for_each(|(key, out)| self.go_out(key, out));

        let is_past = |pod: &Pod| pod.out.is_some() && !pod.seated && pod.streams == 0;
        let mut past: Vec<_> = self
            .pods
            .values()
            .filter(|pod| is_past(pod))
            .map(|pod| (pod.since, pod.member.key))
            .collect();
        past.sort_unstable();
        past.iter().rev().skip(REMEMBERED).for_each(|(_, key)| drop(self.pods.remove(key)));
    }

    pub(super) fn judge(&mut self) {
        let running = |pod: &Pod| pod.out.is_none() && pod.report.standing != Standing::Ready;
        // A Job that is resumed has finished pods before its first epoch.
        let ended = self.roster.is_some()
            && !self.finished.is_empty()
            && self.seated().all(|pod| pod.out.is_some());
        let possible = self.shape.indexes().filter(|index| !self.vacant.contains_key(index));
        // Pods that left earlier epochs do not show that the work got done.
        let saw_it_through = self.seated().any(|pod| pod.out == Some(Out::Finished));
        if ended && saw_it_through && self.finished.len() >= self.shape.min_pods as usize {
            self.outcome.get_or_insert(Outcome::Complete);
        } else if !self.shape.is_enough(possible)
            || (ended && !self.pods.values().any(|pod| running(pod) && !pod.report.awaits_start))
        {
            let (finished, needed) = (self.finished.len(), self.shape.min_pods);
            let cause = self.first_loss.clone().or(self.vacant.values().next().cloned());
            self.fail(cause.unwrap_or(format!("only {finished} of {needed} pods finished")));
        }
    }

    fn fail(&mut self, cause: String) {
        self.outcome.get_or_insert(Outcome::Failed(match self.restarts {
            0 => cause,
            1 => format!("{cause} (after 1 restart)"),
            restarts => format!("{cause} (after {restarts} restarts)"),
        }));
    }

    /// Why there can be no next epoch.
    pub(super) fn impasse(&self) -> Option<String> {
        let finishing = self.pods.values().filter_map(|pod| match &pod.report.standing {
            Standing::Finishing { reason } if pod.out.is_none() => {
                Some((pod.member.index, reason.as_str()))
            }
            _ => None,
        });
        let closed: Vec<(PodIndex, &str)> = (self.vacant.iter())
            .map(|(index, reason)| (*index, reason.as_str()))
            .chain(self.finished.iter().map(|index| (*index, Out::Finished.reason())))
            .chain(finishing)
            .collect();
        let (index, reason) = closed.first()?;
        let taken: BTreeSet<_> = closed.iter().map(|(index, _)| *index).collect();
        let open = self.shape.indexes().filter(|index| !taken.contains(index));
        let (needed, left) = (self.shape.min_pods, self.shape.whole_units(open).len());
        (left < needed as usize).then(|| {
            let loss = self.first_loss.clone().filter(|_| !self.vacant.is_empty());
            let cause = loss.unwrap_or_else(|| format!("in pod {index}, {reason}"));
            format!("the job needs {needed} pods and has {left} left; {cause}")
        })
    }
}
