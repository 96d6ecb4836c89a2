//! Starting the ranks again when the world of a job that resumes from checkpoints changes.
//!
//! The launcher stops all of the pod's ranks. The pod is then ready for the next epoch, and its
//! ranks start only once that has begun, so their variables are exact. Such a *renewal* uses none
//! of the job's restarts, except for the rank whose failure caused it.

use paceline_protocol::{
    FaultKind, LocalRank,
    checkpoint::{Resumption, Whereabouts},
    launch::Direction,
    limits,
    roster::Milestone,
};

use super::{Life, Lifecycle};
use crate::{calls::Clients, world::World};

#[derive(Default)]
pub struct Renewal {
    resumption: Option<Resumption>,
    told_launcher: bool,
    /// The launcher can start ranks quickly, so a running job may stop to let this pod in.
    pub is_prepared: bool,
    /// The ranks know that the pod leaves, so their next checkpoint puts nothing only here.
    told_ranks: bool,
    /// They have made that checkpoint.
    has_handed_over: bool,
    /// How many epochs in a row began with this milestone.
    fruitless: (Option<Milestone>, u32),
}

impl Renewal {
    pub fn resumption(&self) -> Option<Resumption> {
        self.resumption
    }

    pub fn begin_epoch(&mut self, milestone: Option<Milestone>) {
        let (last, epochs) = self.fruitless;
        self.fruitless = (milestone, if last == milestone { epochs + 1 } else { 0 });
        self.told_ranks = false;
    }

    pub fn is_exhausted(&self) -> bool {
        self.resumption.is_some() && self.fruitless.1 > limits::FRUITLESS_RESTARTS
    }
}

impl Lifecycle {
    pub fn resume(&mut self, resumption: Resumption) {
        self.renewal.resumption.get_or_insert(resumption);
    }

    pub fn set_prepared(&mut self) {
        self.renewal.is_prepared = true;
    }

    pub(super) fn resumes(&self) -> bool {
        self.has_launcher && self.renewal.resumption.is_some()
    }

    /// Whether the pod is being stopped, but may hold the only copy of a part of a checkpoint.
    pub(super) fn must_hand_over(&self) -> bool {
        self.leaving && self.resumes() && self.is_watched() && !self.renewal.has_handed_over
    }

    pub fn locate(&mut self, world: &World) -> Whereabouts {
        let members = &world.roster().members;
        let position = world.roster().position(self.pod).unwrap_or(0);
        // The pods of a unit leave together, so they count as one if the job has another unit.
        let unit_pods = Some(self.progress.unit_pods as usize).filter(|pods| *pods < members.len());
        let pod = position - unit_pods.and_then(|pods| position.checked_rem(pods)).unwrap_or(0);
        let node = members.iter().position(|member| member.node == members[pod].node);
        self.renewal.told_ranks |= self.leaving;
        Whereabouts {
            pod: pod as u64,
            node: node.unwrap_or(pod) as u64,
            is_leaving: self.leaving || self.progress.surplus.contains(&self.pod),
        }
    }

    /// Notes that the rank has aborted the epoch through a fault of its own.
    pub fn blame(&mut self, local: LocalRank) {
        let process = &mut self.processes[local.index()];
        process.is_at_fault |= process.life == Life::Running;
    }

    /// Whether the launcher has been told to end the rank's process, so that another can start.
    pub fn is_stopping(&self, local: LocalRank) -> bool {
        self.processes[local.index()].life == Life::Stopping
    }

    /// Once a rank has finished, the others are left to finish too.
    pub(super) fn may_renew(&self, world: Option<&World>) -> bool {
        self.resumes() && self.obstacle(None).is_none() && !world.is_some_and(World::has_exits)
    }

    /// Has the launcher stop the ranks whose world has ended.
    pub(super) fn renew(&mut self, clients: &mut Clients, world: Option<&World>) {
        if !self.may_renew(world) {
            return;
        }
        if let Some(resumption) = self.renewal.resumption.filter(|_| !self.renewal.told_launcher) {
            self.renewal.told_launcher = true;
            self.direct(Direction::Resume(resumption, self.processes.len() as u32));
        }
        let fault = world.and_then(World::fault);
        let regroups = self.local_ranks().all(|rank| self.waits(rank));
        self.renewal.has_handed_over |= regroups && self.renewal.told_ranks;
        let mut stopped = Vec::new();
        for local in self.local_ranks() {
            let rank = world.and_then(|world| world.roster().rank(self.pod, local));
            let stall = fault.filter(|fault| {
                fault.kind == FaultKind::Stall && rank.is_some_and(|r| fault.ranks.contains(r))
            });
            let process = &mut self.processes[local.index()];
            match process.life {
                Life::Due => process.is_new |= fault.is_some(),
                // It is on its way out, and may have an error to print.
                Life::Running if process.is_at_fault && stall.is_none() => {}
                Life::Running if fault.is_some() || regroups || process.is_new => {
                    if let Some(stall) = stall.filter(|_| !process.is_new) {
                        process.is_at_fault = true;
                        clients.set_last_fault(local, stall.clone());
                    }
                    process.life = Life::Stopping;
                    stopped.push(local);
                }
                _ => {}
            }
        }
        if !stopped.is_empty() {
            let reason = fault.map_or("pods join or leave the job", |fault| &fault.detail).into();
            self.direct(Direction::Stop { ranks: stopped, reason });
        }
    }
}
