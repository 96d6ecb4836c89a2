//! An elastic job on the cluster: ranks that train, their launchers, and Kubernetes.
//!
//! Every result is checked as it comes: against a plain loop, and against what the other ranks of
//! its epoch saw.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{ArraySpec, DType, Op, PodIndex};
use paceline_engine::Engine;
use paceline_protocol::{
    Agreement, Epoch, Fault, FaultKind, GroupId, GroupInfo, LocalRank, Operation, Reply, Target,
    launch::{Direction, Ending},
    roster::Roster,
};
use rand::RngExt;

use crate::{
    cluster::{Cluster, Happening, host_of},
    network::{COORDINATOR, Channel, Host},
};

pub const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const GRACE: Duration = Duration::from_secs(10);
const RECONCILE: Duration = Duration::from_millis(700);

pub type Cue = Box<dyn FnOnce(&mut Training)>;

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

pub struct Training {
    pub cluster: Cluster,
    /// Calls that failed.
    pub errors: u64,
    /// The last step that was committed, its epoch, and the ranks in that.
    pub latest: (Epoch, u64, u32),
    /// Pods that Kubernetes has been told to remove, or has seen end.
    pub deleted: BTreeSet<Host>,
    trainers: BTreeMap<usize, Trainer>,
    laggards: BTreeMap<Host, Vec<LocalRank>>,
    worlds: BTreeMap<Epoch, Arc<Roster>>,
    agreements: BTreeMap<(Epoch, u64), Agreement>,
    cues: BTreeMap<(Instant, u64), Cue>,
    counter: u64,
}

fn value(epoch: Epoch, step: u64, rank: u32, index: usize) -> u64 {
    (epoch.0 << 40 | step << 20 | index as u64)
        .wrapping_mul(2 * u64::from(rank) + 0x9e37_79b9_7f4a_7c15)
}

/// Now and then one rank votes against a step.
fn vote(step: u64, rank: u32) -> bool {
    step % 11 != u64::from(rank)
}

impl Training {
    pub fn new(cluster: Cluster) -> Self {
        let mut training = Self {
            cluster,
            errors: 0,
            latest: (Epoch(0), 0, 0),
            deleted: BTreeSet::new(),
            trainers: BTreeMap::new(),
            laggards: BTreeMap::new(),
            worlds: BTreeMap::new(),
            agreements: BTreeMap::new(),
            cues: BTreeMap::new(),
            counter: 0,
        };
        training.reconcile();
        training
    }

    pub fn after(&mut self, time: Duration, cue: impl FnOnce(&mut Self) + 'static) {
        self.counter += 1;
        self.cues.insert((self.cluster.now + time, self.counter), Box::new(cue));
    }

    pub fn up_to(&mut self, most_ms: u64) -> Duration {
        Duration::from_millis(self.cluster.rng.random_range(0..most_ms))
    }

    /// Returns false if the time passed first.
    pub fn run_until(&mut self, time: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.cluster.now + time;
        while !done(self) {
            let next_cue =
                self.cues.first_key_value().map(|((at, _), _)| *at).filter(|at| *at <= end);
            if let Some((host, direction)) = self.cluster.directions.pop_front() {
                self.follow(host, direction);
            } else if let Some((_, (rank, result))) = self.cluster.results.pop_first() {
                self.go_on(rank, result);
            } else if !self.cluster.step(next_cue.unwrap_or(end)) {
                let Some((_, cue)) = next_cue.and_then(|_| self.cues.pop_first()) else {
                    return false;
                };
                cue(self);
            }
        }
        true
    }

    pub fn ranks_of(&self, host: Host) -> Vec<usize> {
        let per_pod = self.cluster.ranks_per_pod;
        self.trainers.range(host * per_pod..(host + 1) * per_pod).map(|(rank, _)| *rank).collect()
    }

    /// Does something later, if the rank's process is still the same one.
    fn in_process(
        &mut self,
        rank: usize,
        time: Duration,
        action: impl FnOnce(&mut Self) + 'static,
    ) {
        let process = self.trainers[&rank].process;
        self.after(time, move |training| {
            if training.trainers.get(&rank).is_some_and(|trainer| trainer.process == process) {
                action(training);
            }
        });
    }

    fn call(&mut self, rank: usize, phase: Phase, operation: Operation, input: Option<Vec<u64>>) {
        let timeout = (!matches!(phase, Phase::Joining)).then_some(CALL_TIMEOUT);
        self.trainers.entry(rank).and_modify(|trainer| trainer.phase = phase);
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
            let Trainer { place: Some(place), step, .. } = training.trainers[&rank] else {
                unreachable!()
            };
            let len = if step % 40 == 7 && place.size < 100 { 20_000 } else { 3 };
            let values =
                (0..len).map(|index| value(place.epoch, step, place.rank.0, index)).collect();
            training.reduce(rank, Phase::Summing { len }, Op::Sum, values);
        });
    }

    fn go_on(&mut self, rank: usize, result: Result<Reply, Fault>) {
        let Some(trainer) = self.trainers.get_mut(&rank) else { return };
        let step = trainer.step;
        let values = |data: &[u8]| bytemuck::pod_collect_to_vec::<u8, u64>(data);
        match (trainer.phase, trainer.place, result) {
            (Phase::Joining, _, Err(fault)) => {
                self.end(rank, Ending::Status(i32::from(fault.kind != FaultKind::Dismissed)))
            }
            (_, _, Err(fault)) => {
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
                    *self.agreements.entry((place.epoch, step)).or_insert(agreement)
                );
                self.latest = self.latest.max((place.epoch, step, place.size));
                if agreement.joiners > 0 { self.regroup(rank) } else { self.begin_step(rank) }
            }
            (.., Ok(other)) => panic!("rank {rank} got {other:?}"),
        }
    }

    /// At most one world makes progress in an epoch.
    fn check_world(&mut self, rank: usize, place: GroupInfo) {
        let host = rank / self.cluster.ranks_per_pod;
        if let Some(roster) =
            self.cluster.pods[host].peers.as_ref().filter(|roster| roster.epoch == place.epoch)
        {
            let known = self.worlds.entry(place.epoch).or_insert(roster.clone());
            assert!(
                Arc::ptr_eq(known, roster) || known == roster,
                "epoch {} has two worlds",
                place.epoch
            );
            assert_eq!((known.size(), host_of(known.home(place.rank))), (place.size, host));
        }
    }

    pub fn end(&mut self, rank: usize, ending: Ending) {
        if self.trainers.remove(&rank).is_some() {
            self.cluster.frozen.remove(&rank);
            self.cluster.exit(rank, ending);
            self.cluster.network.retry(|channel| *channel == Channel::ToClient(rank));
        }
    }

    /// The launcher's part.
    fn follow(&mut self, host: Host, direction: Direction) {
        let first = host * self.cluster.ranks_per_pod;
        match direction {
            _ if self.cluster.pods[host].is_dead => {}
            Direction::Start(_, ranks) => {
                for rank in ranks.into_iter().map(|(local, _)| first + local.index()) {
                    self.counter += 1;
                    let trainer = Trainer {
                        process: self.counter,
                        phase: Phase::Joining,
                        place: None,
                        step: 0,
                    };
                    assert!(
                        self.trainers.insert(rank, trainer).is_none(),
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
                    .filter(|local| self.trainers.contains_key(&(first + local.index())))
                    .collect::<Vec<_>>()
                {
                    self.in_process(first + local.index(), GRACE, move |training| {
                        if training.laggards[&host].contains(&local) {
                            training.end(first + local.index(), Ending::Signal(9));
                        }
                    });
                }
                self.laggards.insert(host, laggards);
            }
        }
    }

    /// If it is not `seen`, its node has vanished, and Kubernetes still shows it running.
    pub fn kill_pod(&mut self, host: Host, seen: bool) {
        self.ranks_of(host).into_iter().for_each(|rank| self.end(rank, Ending::Signal(9)));
        self.cluster.pods[host].is_dead = true;
        if seen {
            self.cluster.hang_up(host);
            self.deleted.insert(host);
        }
    }

    pub fn drain(&mut self, host: Host) {
        if self.deleted.insert(host) {
            self.cluster.later(
                Channel::Link(COORDINATOR, host, Some(0)),
                Happening::Act(host, Box::new(Engine::drain)),
            );
            // The pod's grace period. The API server forgets it even if its node does not answer.
            self.after(Duration::from_secs(30), move |training| training.kill_pod(host, true));
        }
    }

    /// The part of the operator and the Job controller.
    fn reconcile(&mut self) {
        let wanted = self.cluster.control.shape.pods;
        let given_up: Vec<_> = self.cluster.control.summary.given_up.iter().map(host_of).collect();
        let pods = || self.cluster.pods.iter().zip(0..);
        let surplus = pods().filter(|(pod, _)| pod.member.index.0 >= wanted).map(|(_, host)| host);
        surplus.chain(given_up).collect::<Vec<_>>().into_iter().for_each(|host| self.drain(host));

        let (gone, live): (Vec<_>, Vec<_>) =
            (0..self.cluster.pods.len()).partition(|host| self.deleted.contains(host));
        let gone: Vec<_> =
            gone.into_iter().filter(|host| self.cluster.pods[*host].is_dead).collect();
        self.cluster.change(|membership| {
            gone.iter().for_each(|host| _ = membership.lose(&host.to_string(), "it has ended"))
        });
        let taken: BTreeSet<_> =
            live.iter().map(|host| self.cluster.pods[*host].member.index).collect();
        for index in (0..wanted).map(PodIndex).filter(|index| !taken.contains(index)) {
            self.cluster.add_pod(index);
        }
        self.after(RECONCILE, Self::reconcile);
    }
}
