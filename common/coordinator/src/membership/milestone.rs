//! How far the job's training has come. Each roster carries that to the pods.

use std::sync::Arc;

use paceline_protocol::roster::{Milestone, Roster};

use super::Membership;

impl Membership {
    /// For a job that is resumed after a suspension, and so has lost all its pods.
    pub fn with_milestone(self, milestone: Option<Milestone>) -> Self {
        Self { milestone, stored_milestone: milestone, ..self }
    }

    /// The current roster, if it is to be stored again because training has got much further.
    /// The steps must double for that, so a job makes a few dozen such writes in all.
    pub fn take_milestone_to_store(&mut self) -> Option<Arc<Roster>> {
        let (roster, latest) = (self.roster.as_ref()?, self.milestone?);
        let is_close = |stored: Milestone| {
            stored.training == latest.training && latest.steps / 2 < stored.steps.max(1)
        };
        if self.stored_milestone.is_some_and(is_close) {
            return None;
        }
        self.stored_milestone = Some(latest);
        Some(Arc::new(Roster {
            milestone: Some(latest),
            resumption: self.resumption,
            ..Roster::clone(roster)
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, time::Instant};

    use paceline_core::PodIndex;
    use paceline_protocol::{
        Epoch,
        roster::{Member, PublicKey, Report},
    };

    use super::*;
    use crate::{Replacement, Shape};

    fn start(membership: &mut Membership, key: PublicKey) -> Arc<Roster> {
        let member = Member {
            index: PodIndex(0),
            name: "a".into(),
            node: "n".into(),
            zone: String::new(),
            address: Ipv4Addr::LOCALHOST.into(),
            ports: vec![1],
            key,
        };
        let now = Instant::now();
        membership.register(member, now).unwrap();
        membership.report(key, Report { awaits_start: true, ..Report::default() }, now);
        let roster = membership.decide(now).unwrap();
        membership.commit(roster.clone(), now);
        roster
    }

    #[test]
    fn a_resumed_job_learns_of_at_least_half_the_steps_that_it_had_made() {
        let shape = Shape {
            pods: 1,
            ranks_per_pod: 1,
            min_pods: 1,
            unit_pods: 1,
            max_restarts: 0,
            replacement: Replacement::Never,
        };
        let (mut first, key) = (Membership::new(shape, Epoch(0)), PublicKey([1; 32]));
        let mut stored = vec![start(&mut first, key)];
        for steps in 1..=100 {
            let milestone = Some(Milestone { training: 1, steps });
            let report = Report { epoch: Epoch(1), milestone, ..Report::default() };
            first.report(key, report, Instant::now());
            stored.extend(first.take_milestone_to_store());
        }
        let steps = |roster: &Arc<Roster>| roster.milestone.map_or(0, |milestone| milestone.steps);
        assert_eq!(Vec::from_iter(stored.iter().map(steps)), [0, 1, 2, 4, 8, 16, 32, 64]);

        let last = stored.last().unwrap();
        let mut resumed = Membership::new(shape, last.epoch).with_milestone(last.milestone);
        assert_eq!(steps(&start(&mut resumed, PublicKey([2; 32]))), 64);
    }
}
