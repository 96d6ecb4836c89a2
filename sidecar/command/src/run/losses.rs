//! The ranks and pods that a local job has lost, and which of them made it fail.

use paceline_core::PodIndex;

use crate::failure::Failure;

pub enum Loss {
    Rank(Failure),
    /// A whole pod, with the message for the user.
    Pod(String),
}

/// In the order of their reports.
#[derive(Default)]
pub struct Losses(Vec<(PodIndex, Loss)>);

impl Losses {
    pub fn add(&mut self, pod: PodIndex, loss: Loss) {
        self.0.push((pod, loss));
    }

    /// The pod starts again, so its losses no longer count.
    pub fn forget(&mut self, pod: PodIndex) {
        self.0.retain(|(other, _)| *other != pod);
    }

    /// The loss that the others follow from. The job has outlived those of pods that are not on
    /// its last roster, though their reports can come after that roster.
    pub fn cause(self, is_member: impl Fn(PodIndex) -> bool) -> Option<Loss> {
        let mut failures = Vec::new();
        for (_, loss) in self.0.into_iter().filter(|(pod, _)| is_member(*pod)) {
            match loss {
                Loss::Pod(_) if failures.is_empty() => return Some(loss),
                Loss::Pod(_) => {}
                Loss::Rank(failure) => failures.push(failure),
            }
        }
        Failure::first(&failures).cloned().map(Loss::Rank)
    }
}

#[cfg(test)]
mod tests {
    use paceline_protocol::launch::Ending;

    use super::*;
    use crate::output::Tail;

    fn rank(rank: u32) -> (PodIndex, Loss) {
        let failure = Failure {
            rank,
            ending: Ending::Status(1),
            last_fault: None,
            terminated: false,
            errors: Tail::default(),
        };
        (PodIndex(rank), Loss::Rank(failure))
    }

    fn pod(index: u32) -> (PodIndex, Loss) {
        (PodIndex(index), Loss::Pod(format!("pod {index}")))
    }

    /// The job has gone on without pod 0.
    fn cause(losses: Losses) -> Option<String> {
        losses.cause(|pod| pod != PodIndex(0)).map(|loss| match loss {
            Loss::Rank(failure) => format!("rank {}", failure.rank),
            Loss::Pod(reason) => reason,
        })
    }

    #[test]
    fn an_outlived_loss_is_never_the_cause_whenever_it_is_reported() {
        for outlived in [rank, pod] {
            assert_eq!(cause(Losses(vec![outlived(0)])), None);
            for position in 0..3 {
                let cases = [(vec![rank(1), pod(2)], "rank 1"), (vec![pod(1), rank(2)], "pod 1")];
                for (mut reports, expected) in cases {
                    reports.insert(position, outlived(0));
                    assert_eq!(cause(Losses(reports)).as_deref(), Some(expected));
                }
            }
        }
    }

    #[test]
    fn a_pod_that_has_started_again_is_not_the_cause() {
        let mut losses = Losses(vec![rank(1), rank(2)]);
        losses.forget(PodIndex(1));
        assert_eq!(cause(losses).as_deref(), Some("rank 2"));
    }
}
