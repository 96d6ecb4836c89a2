//! How many members can be stopped from outside without losing the job's state.

use super::state::Membership;

impl Membership {
    /// Whether a checkpoint of the current epoch is safe, so that each of its parts has a copy.
    fn has_checkpoint(&self) -> bool {
        let current = self.epoch();
        let mut reports = self.members().filter_map(|pod| pod.current_report(current));
        reports.any(|report| report.milestone.is_some())
    }

    fn has_steps(&self) -> bool {
        self.members().any(|pod| pod.report.agrees)
    }

    /// Notes which members could hand the job's state on. A joiner can once the first checkpoint of
    /// its epoch is safe or, in a job without checkpoints, once it takes part in the steps.
    pub(super) fn track_state(&mut self) {
        let (current, resumes) = (self.epoch(), self.resumption.is_some());
        let (has_checkpoint, has_steps) = (self.has_checkpoint(), self.has_steps());
        for pod in self.pods.values_mut() {
            let Some(report) = pod.current_report(current) else { continue };
            pod.holds_state |= if resumes { has_checkpoint } else { report.agrees || !has_steps };
        }
    }

    /// How many of the current members may be stopped at the same time.
    pub(super) fn dispensable(&self) -> u32 {
        let members = self.members().count() as u32;
        let (minimum, unit_pods) = (self.shape.min_pods, self.shape.unit_pods);
        // In the worst case each pod that leaves takes another unit with it. A job that has all its
        // pods and is at its minimum waits for the replacement.
        let surplus = members.saturating_sub(minimum) / unit_pods;
        let surplus = surplus.max((members >= self.shape.pods).into());
        let allowed = if self.resumption.is_some() {
            // A part has only one copy, and a second pod that leaves may have no time to pass it on.
            surplus.min(self.has_checkpoint().into())
        } else if self.has_steps() {
            // Each pod of a unit has a shard of its own.
            surplus.min((members / unit_pods).saturating_sub(1))
        } else if self.shape.max_restarts > 0 {
            surplus
        } else {
            0
        };
        allowed.min(members.saturating_sub(1))
    }
}
