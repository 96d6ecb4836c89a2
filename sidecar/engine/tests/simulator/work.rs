//! Random calls, and their results as a plain loop gives them.

use std::time::Duration;

use paceline_core::{ArraySpec, DType, Grouping, Op, Rank, schedule::block};
use paceline_protocol::{Counts, Fault, GroupId, Movement, Operation, Reply, Subgroup, Target};
use rand::{
    RngExt,
    seq::{IndexedRandom, SliceRandom},
};

use crate::cluster::{Cluster, Ticket};

/// On both sides of each change of algorithm, in elements of four bytes.
const LENGTHS: [usize; 9] = [0, 1, 7, 300, 8192, 8193, 16_385, 70_001, 300_007];

#[derive(Clone)]
pub struct Group {
    pub id: GroupId,
    pub members: Vec<usize>,
}

/// One rank's call, and what it must give if it succeeds.
pub struct Expected {
    pub rank: usize,
    pub ticket: Ticket,
    values: Option<Vec<u32>>,
}

impl Expected {
    pub fn settle(self, cluster: &mut Cluster) -> Result<(), Fault> {
        let data = match cluster.wait(self.ticket)? {
            Reply::Array { data, .. } => data,
            _ => None,
        };
        assert!(
            data.as_deref() == self.values.as_deref().map(bytes).as_deref(),
            "rank {} got wrong data",
            self.rank
        );
        Ok(())
    }
}

fn bytes(values: &[u32]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}

fn values(salt: u32, rank: usize, len: usize) -> Vec<u32> {
    (0..len as u32)
        .map(|index| (index ^ salt).wrapping_mul(2 * rank as u32 + 0x9e37_79b1))
        .collect()
}

fn spec(len: usize) -> ArraySpec {
    ArraySpec::new(DType::UInt32, &[len as u64])
}

impl Group {
    pub fn world(cluster: &Cluster) -> Self {
        Self { id: GroupId::WORLD, members: (0..cluster.size()).collect() }
    }

    pub fn without(&self, rank: usize) -> Vec<usize> {
        self.members.iter().copied().filter(|member| *member != rank).collect()
    }

    /// An allreduce by some of the members, whose result counts all of them.
    pub fn allreduce(
        &self,
        cluster: &mut Cluster,
        callers: &[usize],
        len: usize,
        timeout: Option<Duration>,
    ) -> Vec<Expected> {
        let salt = cluster.rng.random();
        let mut sum = vec![0u32; len];
        for &rank in &self.members {
            sum.iter_mut()
                .zip(values(salt, rank, len))
                .for_each(|(total, value)| *total = total.wrapping_add(value));
        }
        let call = |&rank: &usize| {
            let operation =
                Operation::Reduce { array: spec(len), method: Op::Sum.into(), to: Target::All };
            let ticket = cluster.call(
                rank,
                self.id,
                operation,
                Some(bytes(&values(salt, rank, len))),
                timeout,
            );
            Expected { rank, ticket, values: Some(sum.clone()) }
        };
        callers.iter().map(call).collect()
    }

    pub fn broadcast(&self, cluster: &mut Cluster, root: usize, len: usize) -> Vec<Expected> {
        let data = values(cluster.rng.random(), root, len);
        let call = |(at, &rank): (usize, &usize)| {
            let array = (at == root || cluster.rng.random()).then(|| spec(len));
            let operation = Operation::Broadcast { root: Rank(root as u32), array };
            let input = (at == root).then(|| bytes(&data));
            let ticket = cluster.call(rank, self.id, operation, input, None);
            Expected { rank, ticket, values: Some(data.clone()) }
        };
        self.members.iter().enumerate().map(call).collect()
    }

    /// Starts one collective, or one message, of any kind and size.
    pub fn anything(&self, cluster: &mut Cluster) -> Vec<Expected> {
        let length = |cluster: &mut Cluster| *LENGTHS.choose(&mut cluster.rng).expect("lengths");
        let len = length(cluster);
        let salt = cluster.rng.random();
        let [first, second] = [(); 2].map(|()| cluster.rng.random_range(0..self.members.len()));
        let source = Rank(first as u32);
        let data = values(salt, first, len);
        let call = |cluster: &mut Cluster, at: usize, operation, input: Option<&[u32]>, values| {
            let rank = self.members[at];
            Expected {
                rank,
                ticket: cluster.call(rank, self.id, operation, input.map(bytes), None),
                values,
            }
        };
        let everyone = 0..self.members.len();
        match cluster.rng.random_range(0..11) {
            0 => everyone.map(|at| call(cluster, at, Operation::Barrier, None, None)).collect(),
            1 => self.broadcast(cluster, first, len),
            2 => {
                let blocks: Vec<_> = everyone
                    .clone()
                    .map(|at| values(salt, at, length(cluster).min(len) / 2))
                    .collect();
                let joined = blocks.concat();
                everyone
                    .map(|at| {
                        let out = cluster.rng.random::<bool>().then(|| spec(joined.len()));
                        let operation = Operation::Move {
                            how: Movement::Allgather,
                            array: Some(spec(blocks[at].len())),
                            out,
                        };
                        call(cluster, at, operation, Some(&blocks[at]), Some(joined.clone()))
                    })
                    .collect()
            }
            3 => {
                let tag = cluster.rng.random_range(0..2);
                let out = cluster.rng.random::<bool>().then(|| spec(len));
                vec![
                    call(
                        cluster,
                        first,
                        Operation::Send { array: spec(len), dst: Rank(second as u32), tag },
                        Some(&data),
                        None,
                    ),
                    call(
                        cluster,
                        second,
                        Operation::Recv { src: Some(source), tag, array: out },
                        None,
                        Some(data.clone()),
                    ),
                ]
            }
            4 => {
                let inputs: Vec<_> = everyone.clone().map(|at| values(salt, at, len)).collect();
                let sum = |index: u64| {
                    inputs
                        .iter()
                        .fold(0u32, |total, input| total.wrapping_add(input[index as usize]))
                };
                everyone
                    .map(|at| {
                        let operation = Operation::Reduce {
                            array: spec(len),
                            method: Op::Sum.into(),
                            to: Target::Blocks,
                        };
                        let mine =
                            block(len as u64, inputs.len() as u64, at as u64).map(sum).collect();
                        call(cluster, at, operation, Some(&inputs[at]), Some(mine))
                    })
                    .collect()
            }
            5 => {
                let mut run = |src: usize, dst: usize| {
                    values(salt, 100 * src + dst, length(cluster).min(len) / self.members.len())
                };
                let runs: Vec<Vec<_>> = everyone
                    .clone()
                    .map(|src| everyone.clone().map(|dst| run(src, dst)).collect())
                    .collect();
                let receivers_know = cluster.rng.random();
                everyone
                    .map(|at| {
                        let counts = runs[at].iter().map(|run| run.len() as u64).collect();
                        let input = runs[at].concat();
                        let received: Vec<_> =
                            runs.iter().flat_map(|runs| runs[at].clone()).collect();
                        let (how, out) = if receivers_know {
                            let expected = runs.iter().map(|runs| runs[at].len() as u64).collect();
                            let how = Movement::Exchange(Counts { sent: counts, expected });
                            (how, Some(spec(received.len())))
                        } else {
                            (Movement::Alltoall { counts: Some(counts) }, None)
                        };
                        let operation =
                            Operation::Move { how, array: Some(spec(input.len())), out };
                        call(cluster, at, operation, Some(&input), Some(received))
                    })
                    .collect()
            }
            6 => {
                let inputs: Vec<_> = everyone.clone().map(|at| values(salt, at, len)).collect();
                let sum =
                    |i| inputs.iter().map(|input: &Vec<u32>| input[i]).fold(0, u32::wrapping_add);
                everyone
                    .map(|at| {
                        let (method, to) = (Op::Sum.into(), Target::Root(source));
                        let operation = Operation::Reduce { array: spec(len), method, to };
                        let total = (at == first).then(|| (0..len).map(sum).collect());
                        call(cluster, at, operation, Some(&inputs[at]), total)
                    })
                    .collect()
            }
            kind @ (7 | 8) => {
                let size = self.members.len() as u64;
                everyone
                    .map(|at| {
                        let own = block(len as u64, size, at as u64);
                        let part = Some(&data[own.start as usize..own.end as usize]);
                        let whole = (at == first).then_some(&data[..]);
                        let (how, input, output) = match kind {
                            7 => (Movement::Gather { root: source }, part, whole),
                            _ => (Movement::Scatter { root: source }, whole, part),
                        };
                        let array = input.map(|input| spec(input.len()));
                        let operation = Operation::Move { how, array, out: None };
                        call(cluster, at, operation, input, output.map(Vec::from))
                    })
                    .collect()
            }
            _ => self.allreduce(cluster, &self.members, len, None),
        }
    }

    /// The groups of a random grouping. They need no call to make them.
    pub fn divide(&self, cluster: &mut Cluster) -> Vec<Self> {
        let size = self.members.len() as u32;
        let groupings: Vec<_> = (1..=size)
            .flat_map(|n| [Grouping::consecutive(size, n), Grouping::orthogonal(size, n)])
            .flatten()
            .collect();
        let groups =
            groupings.choose(&mut cluster.rng).expect("a grouping").groups().map(|inner| {
                let ranks = self.id.part.map_or(inner, |outer| outer.ranks.then(inner));
                let id = GroupId { part: Some(Subgroup { ranks, name: 0 }), ..self.id };
                Self { id, members: inner.ranks().map(|rank| self.members[rank.index()]).collect() }
            });
        groups.collect()
    }

    /// Some of the members, in a random order, each of which makes the group by itself.
    pub fn form(&self, cluster: &mut Cluster) -> Self {
        let mut ranks: Vec<_> = (0..self.members.len() as u32).map(Rank).collect();
        ranks.shuffle(&mut cluster.rng);
        ranks.truncate(cluster.rng.random_range(1..=ranks.len()));
        let members: Vec<_> = ranks.iter().map(|rank| self.members[rank.index()]).collect();
        let form = Operation::Form { ranks, token: cluster.rng.random() };
        let mut id = None;
        for (position, &rank) in members.iter().enumerate() {
            let ticket = cluster.call(rank, self.id, form.clone(), None, None);
            let Ok(Reply::Group(info)) = cluster.wait(ticket) else { panic!("no group formed") };
            assert_eq!((info.rank.index(), *id.get_or_insert(info.id)), (position, info.id));
        }
        Self { id: id.expect("a member"), members }
    }

    /// Splits into up to three groups in a random order. Each rank sends itself on its way as soon
    /// as its own split is done, which may be before the others' are.
    pub fn split(&self, cluster: &mut Cluster) -> Vec<Self> {
        let mut choices: Vec<_> = (self.members.iter().enumerate())
            .map(|(at, &rank)| {
                let color = cluster.rng.random_range(0..3);
                let key = cluster.rng.random_range(0..4);
                (
                    color,
                    key,
                    at,
                    rank,
                    cluster.call(
                        rank,
                        self.id,
                        Operation::Split { color: Some(color), key: Some(key) },
                        None,
                        None,
                    ),
                )
            })
            .collect();
        choices.sort();
        let mut barriers = Vec::new();
        let groups = choices.chunk_by(|a, b| a.0 == b.0).map(|same| {
            let mut id = None;
            for (position, &(.., rank, ticket)) in same.iter().enumerate() {
                let Ok(Reply::Group(info)) = cluster.wait(ticket) else {
                    panic!("the split failed")
                };
                assert_eq!(
                    (info.rank.index(), info.size as usize, *id.get_or_insert(info.id)),
                    (position, same.len(), info.id)
                );
                barriers.push(cluster.call(rank, info.id, Operation::Barrier, None, None));
            }
            Self {
                id: id.expect("a member"),
                members: same.iter().map(|choice| choice.3).collect(),
            }
        });
        let groups = groups.collect();
        barriers
            .into_iter()
            .for_each(|ticket| assert_eq!(cluster.wait(ticket), Ok(Reply::Nothing)));
        groups
    }
}
