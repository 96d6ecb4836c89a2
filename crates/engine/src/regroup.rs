//! Local ranks that wait for a newer epoch, and what the coordinator is told about them.

use std::collections::BTreeSet;

use paceline_core::RankSet;
use paceline_protocol::{
    Fault, FaultKind, LocalRank, Operation,
    roster::{Progress, Roster, Standing},
};

use crate::{Event, call::Open, context::Context, world::World};

#[derive(Default)]
pub struct Regrouping {
    /// Calls to `regroup`, and before the first epoch all calls.
    pub waiting: Vec<Open>,
    pub progress: Progress,
    /// Why this pod will be in no later epoch.
    pub retired: Option<Fault>,
    standing: Standing,
}

impl Regrouping {
    fn waits(&self, rank: LocalRank) -> bool {
        self.waiting
            .iter()
            .any(|open| open.call.local_rank == rank && open.call.operation == Operation::Regroup)
    }

    /// Fails calls that wait in vain, and reports any change in the pod's standing.
    pub fn update(&mut self, cx: &mut Context, world: Option<&World>) {
        if let Some(fault) = self.retired.clone().or_else(|| self.impasse(world)) {
            let fault =
                Fault { detail: format!("cannot join a new epoch: {}", fault.detail), ..fault };
            self.waiting.drain(..).for_each(|open| cx.finish(open, Err(fault.clone())));
        }
        let standing = match (&self.retired, world) {
            (Some(fault), _) => Standing::Retired { reason: fault.detail.clone() },
            (None, Some(world))
                if (0..world.roster.ranks_per_pod).all(|rank| self.waits(LocalRank(rank))) =>
            {
                let faults = cx.ranks.iter().filter_map(|rank| rank.last_fault.as_ref());
                let suspects: BTreeSet<_> = (faults
                    .filter(|fault| fault.kind != FaultKind::Mismatch))
                .flat_map(|fault| fault.ranks.iter().map(|rank| world.roster.home(rank).index))
                .collect();
                Standing::Regrouping {
                    epoch: world.roster.epoch,
                    suspects: suspects.into_iter().collect(),
                }
            }
            _ => Standing::Working,
        };
        if standing != self.standing {
            self.standing = standing.clone();
            cx.events.push_back(Event::Standing(standing));
        }
    }

    fn impasse(&self, world: Option<&World>) -> Option<Fault> {
        let reason = self.progress.impasse.as_ref()?;
        let at_fault = world.map(|world| match &world.fault {
            Some(fault) => fault.ranks.clone(),
            None => ranks_of(&world.roster, &self.progress.retired),
        });
        Some(Fault::new(FaultKind::PeerLost, at_fault.unwrap_or_default(), reason))
    }

    pub fn expire(&mut self, cx: &mut Context, world: Option<&World>) {
        let now = cx.now;
        let at_fault = world.map(|world| {
            let mut ranks = ranks_of(
                &world.roster,
                self.progress.waiting_for.iter().filter(|pod| **pod != cx.pod),
            );
            let locals =
                (0..world.roster.ranks_per_pod).map(LocalRank).filter(|rank| !self.waits(*rank));
            ranks.add(&locals.filter_map(|local| world.roster.rank(cx.pod, local)).collect());
            ranks
        });
        for open in self.waiting.extract_if(.., |open| open.deadline <= now) {
            let cause = match (world, &at_fault) {
                (Some(world), Some(ranks)) if !ranks.is_empty() => {
                    format!("{} never called regroup()", world.roster.describe(ranks))
                }
                (None, _) if !self.progress.waiting_for.is_empty() => {
                    format!(
                        "these pods have not started: {}",
                        paceline_core::list(&self.progress.waiting_for)
                    )
                }
                _ => "the coordinator has not answered".into(),
            };
            let detail =
                format!("{} timed out after {:?}: {cause}", open.call.operation, open.timeout);
            cx.finish(
                open,
                Err(Fault::new(FaultKind::Stall, at_fault.clone().unwrap_or_default(), detail)),
            );
        }
        self.update(cx, world);
    }
}

fn ranks_of<'a>(
    roster: &Roster,
    pods: impl IntoIterator<Item = &'a paceline_core::PodIndex>,
) -> RankSet {
    let mut ranks = RankSet::default();
    pods.into_iter().for_each(|pod| ranks.add(&roster.ranks_of(*pod)));
    ranks
}
