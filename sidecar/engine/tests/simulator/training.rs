//! An elastic job on the cluster: ranks that regroup and train on, and their launchers.
//!
//! Every result is checked as it comes: against a plain loop, and against what the other ranks of
//! its epoch saw.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use paceline_core::{ArraySpec, DType, Op};
use paceline_protocol::{
    Agreement, Epoch, Fault, FaultKind, GroupId, GroupInfo, LocalRank, Operation, Reply, Target,
    launch::{Direction, Ending},
};

use crate::{
    cluster::{Ticket, host_of},
    job::{CALL_TIMEOUT, GRACE, Job, Program},
    network::Host,
};

pub type Training = Job<Trainers>;

#[derive(Clone, Copy)]
enum Phase {
    Joining,
    /// Finds the step of the rank that is furthest on.
    Levelling,
    Summing {
        len: usize,
    },
    Agreeing,
}

struct Trainer {
    process: u64,
    phase: Phase,
    place: Option<GroupInfo>,
    step: u64,
}

#[derive(Default)]
pub struct Trainers {
    trainers: BTreeMap<usize, Trainer>,
    laggards: BTreeMap<Host, Vec<LocalRank>>,
    agreements: BTreeMap<(Epoch, u64), Agreement>,
    counter: u64,
    /// If set, an error may name only these pods.
    pub guilty: Option<BTreeSet<Host>>,
}

fn value(epoch: Epoch, step: u64, rank: u32, index: usize) -> u64 {
    (epoch.0 << 40 | step << 20 | index as u64)
        .wrapping_mul(2 * u64::from(rank) + 0x9e37_79b9_7f4a_7c15)
}

/// Now and then one rank votes against a step.
fn vote(step: u64, rank: u32) -> bool {
    step % 11 != u64::from(rank)
}

impl Program for Trainers {
    fn is_running(&self, rank: usize) -> bool {
        self.trainers.contains_key(&rank)
    }

    fn follow(training: &mut Training, host: Host, direction: Direction) {
        training.follow(host, direction);
    }

    fn go_on(training: &mut Training, rank: usize, _: Ticket, result: Result<Reply, Fault>) {
        training.go_on(rank, result);
    }

    fn end(training: &mut Training, rank: usize, ending: Ending) {
        if training.program.trainers.remove(&rank).is_some() {
            training.cluster.exit(rank, ending);
            training.cluster.thaw(rank);
        }
    }

    fn drain(training: &mut Training, host: Host) {
        training.cluster.drain(host);
    }
}

impl Training {
    /// Does something later, if the rank's process is still the same one.
    fn in_process(
        &mut self,
        rank: usize,
        time: Duration,
        action: impl FnOnce(&mut Self) + 'static,
    ) {
        let process = self.program.trainers[&rank].process;
        self.after(time, move |training| {
            if training
                .program
                .trainers
                .get(&rank)
                .is_some_and(|trainer| trainer.process == process)
            {
                action(training);
            }
        });
    }

    fn call(&mut self, rank: usize, phase: Phase, operation: Operation, input: Option<Vec<u64>>) {
        let timeout = (!matches!(phase, Phase::Joining)).then_some(CALL_TIMEOUT);
        self.program.trainers.entry(rank).and_modify(|trainer| trainer.phase = phase);
        let input = input.map(|values| bytemuck::cast_slice(&values).to_vec());
        self.cluster.call(rank, GroupId::WORLD, operation, input, timeout);
    }

    fn reduce(&mut self, rank: usize, phase: Phase, op: Op, values: Vec<u64>) {
        let array = ArraySpec::new(DType::UInt64, &[values.len() as u64]);
        self.call(
            rank,
            phase,
            Operation::Reduce { array, method: op.into(), to: Target::All },
            Some(values),
        );
    }

    fn regroup(&mut self, rank: usize) {
        self.call(rank, Phase::Joining, Operation::Regroup, None);
    }

    fn begin_step(&mut self, rank: usize) {
        let pause = Duration::from_millis(300) + self.up_to(200);
        self.in_process(rank, pause, move |training| {
            let Trainer { place: Some(place), step, .. } = training.program.trainers[&rank] else {
                unreachable!()
            };
            let len = if step % 40 == 7 && place.size < 100 { 20_000 } else { 3 };
            let values =
                (0..len).map(|index| value(place.epoch, step, place.rank.0, index)).collect();
            training.reduce(rank, Phase::Summing { len }, Op::Sum, values);
        });
    }

    fn go_on(&mut self, rank: usize, result: Result<Reply, Fault>) {
        let Some(trainer) = self.program.trainers.get_mut(&rank) else { return };
        let step = trainer.step;
        let values = |data: &[u8]| bytemuck::pod_collect_to_vec::<u8, u64>(data);
        match (trainer.phase, trainer.place, result) {
            (Phase::Joining, _, Err(fault)) => {
                self.end(rank, Ending::Status(i32::from(fault.kind != FaultKind::Dismissed)))
            }
            (_, place, Err(fault)) => {
                if let Some((guilty, place)) = self.program.guilty.as_ref().zip(place) {
                    let roster = &self.cluster.control.rosters[&place.epoch];
                    let mut named = fault.ranks.iter().map(|rank| host_of(roster.home(rank)));
                    assert!(named.all(|host| guilty.contains(&host)), "rank {rank}: {fault}");
                }
                assert!(matches!(fault.kind, FaultKind::PeerLost | FaultKind::Stall), "{fault}");
                self.errors += 1;
                self.regroup(rank);
            }
            (Phase::Joining, before, Ok(Reply::Group(place))) => {
                assert!(before.is_none_or(|before| before.epoch < place.epoch));
                trainer.place = Some(place);
                self.cluster.epochs.insert(rank, place.epoch);
                self.reduce(rank, Phase::Levelling, Op::Max, vec![step]);
            }
            (Phase::Levelling, Some(place), Ok(Reply::Array { data: Some(data), .. })) => {
                trainer.step = values(&data)[0];
                assert!(trainer.step >= step);
                self.check_world(rank, place);
                self.begin_step(rank);
            }
            (Phase::Summing { len }, Some(place), Ok(Reply::Array { data: Some(data), .. })) => {
                let sum = |index| {
                    (0..place.size).fold(0u64, |sum, rank| {
                        sum.wrapping_add(value(place.epoch, step, rank, index))
                    })
                };
                assert!(
                    values(&data).into_iter().eq((0..len).map(sum)),
                    "rank {rank} got wrong data"
                );
                self.call(
                    rank,
                    Phase::Agreeing,
                    Operation::Agree { flag: vote(step, place.rank.0) },
                    None,
                );
            }
            (Phase::Agreeing, Some(place), Ok(Reply::Agreed(agreement))) => {
                trainer.step += 1;
                assert_eq!(agreement.agreed, (0..place.size).all(|rank| vote(step, rank)));
                assert_eq!(
                    agreement,
                    *self.program.agreements.entry((place.epoch, step)).or_insert(agreement)
                );
                self.latest = self.latest.max((place.epoch, step, place.size));
                if agreement.joiners > 0 { self.regroup(rank) } else { self.begin_step(rank) }
            }
            (.., Ok(other)) => panic!("rank {rank} got {other:?}"),
        }
    }

    /// The launcher's part.
    fn follow(&mut self, host: Host, direction: Direction) {
        let first = host * self.cluster.ranks_per_pod;
        match direction {
            Direction::Start(_, ranks) => {
                for rank in ranks.into_iter().map(|(local, _)| first + local.index()) {
                    self.program.counter += 1;
                    let trainer = Trainer {
                        process: self.program.counter,
                        phase: Phase::Joining,
                        place: None,
                        step: 0,
                    };
                    assert!(
                        self.program.trainers.insert(rank, trainer).is_none(),
                        "rank {rank} was started twice"
                    );
                    let start = self.up_to(3000);
                    self.in_process(rank, start, move |training| {
                        training.call(rank, Phase::Joining, Operation::Join, None)
                    });
                }
            }
            Direction::ExitAck { again: true, .. }
            | Direction::Resume(..)
            | Direction::Stop { .. } => {}
            Direction::ExitAck { .. } | Direction::Close(_) | Direction::Release => {
                let time = self.up_to(GRACE.as_millis() as u64);
                self.after(time, move |training| {
                    training
                        .ranks_of(host)
                        .into_iter()
                        .for_each(|rank| training.end(rank, Ending::Signal(15)));
                    training.after(Duration::from_secs(1), move |training| {
                        training.kill_pod(host, true)
                    });
                });
            }
            Direction::Laggards(laggards) => {
                for local in laggards
                    .iter()
                    .copied()
                    .filter(|local| self.program.trainers.contains_key(&(first + local.index())))
                    .collect::<Vec<_>>()
                {
                    self.in_process(first + local.index(), GRACE, move |training| {
                        if training.program.laggards[&host].contains(&local) {
                            training.end(first + local.index(), Ending::Signal(9));
                        }
                    });
                }
                self.program.laggards.insert(host, laggards);
            }
        }
    }
}
