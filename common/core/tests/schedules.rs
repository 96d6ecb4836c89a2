//! Proves each schedule by running it on symbols. An element is the list of inputs that went
//! into it, so one that is lost, counted twice or out of place shows in the result.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
    sync::Arc,
};

use paceline_core::{
    PodIndex, Rank,
    schedule::{
        self, CREDIT_CHUNKS, LINK_CHUNKS, Part, Placement, Routes, Shards, Step, Steps, end_to_end,
    },
};

#[derive(Debug, Default, Clone, PartialEq)]
struct Symbol {
    /// (rank, index in that rank's input), in the order in which they were combined.
    terms: Vec<(u32, u64)>,
    finished: u32,
}

fn input(rank: u32, index: u64) -> Symbol {
    Symbol { terms: vec![(rank, index)], finished: 0 }
}

fn places(part: Part, elements: u64) -> impl Iterator<Item = u64> {
    part.stripes.runs(part.offset_elements, elements).flatten().map(|at| at as u64)
}

struct Pod {
    steps: Peekable<Steps>,
    last: Vec<Symbol>,
    /// A computed step whose link is full.
    blocked: Option<Step>,
}

#[derive(Default)]
struct Run {
    links: BTreeMap<(PodIndex, PodIndex), VecDeque<Vec<Symbol>>>,
    outputs: BTreeMap<u32, BTreeMap<u64, Symbol>>,
    sent_elements: BTreeMap<PodIndex, u64>,
}

impl Run {
    fn new(placement: &Placement, make: impl Fn(PodIndex) -> Steps) -> Self {
        let mut run = Self::default();
        let start =
            |&index| (index, Pod { steps: make(index).peekable(), last: vec![], blocked: None });
        let mut pods: Vec<_> = placement.pods().iter().map(start).collect();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (index, pod) in &mut pods {
                while run.advance(placement, *index, pod) {
                    moved = true;
                }
            }
        }
        let done =
            pods.iter_mut().all(|(_, pod)| pod.blocked.is_none() && pod.steps.peek().is_none());
        assert!(done, "deadlock in {placement:?}");
        assert!(run.links.values().all(VecDeque::is_empty), "a chunk was never received");
        run
    }

    fn advance(&mut self, placement: &Placement, me: PodIndex, pod: &mut Pod) -> bool {
        if let Some(step) = pod.blocked {
            if let Some(to) = step.send {
                let link = self.links.entry((me, to)).or_default();
                if link.len() as u64 > LINK_CHUNKS - CREDIT_CHUNKS {
                    return false;
                }
                assert_ne!(to, me);
                link.push_back(pod.last.clone());
                *self.sent_elements.entry(me).or_default() += step.elements;
            }
            pod.blocked = None;
            return true;
        }
        let Some(&step) = pod.steps.peek() else { return false };
        let mut sources = Vec::new();
        if let Some(from) = step.receive {
            let Some(chunk) = self.links.entry((from, me)).or_default().pop_front() else {
                return false;
            };
            sources.push(chunk);
        }
        if step.carry {
            sources.push(pod.last.clone());
        }
        for rank in placement.ranks_in(me) {
            if let Some(part) = step.read.filter(|part| part.includes(*rank)) {
                sources.push(places(part, step.elements).map(|at| input(rank.0, at)).collect());
            }
        }
        assert!(sources.iter().all(|chunk| chunk.len() as u64 == step.elements));
        let combine = |i: usize| {
            let terms: Vec<_> = sources.iter().flat_map(|chunk| chunk[i].terms.clone()).collect();

            let finished: u32 = sources.iter().map(|chunk| chunk[i].finished).sum();
            assert!(finished == 0 || !step.combines(), "a finished chunk was combined");
            Symbol { terms, finished: finished + u32::from(step.finish) }
        };
        pod.last = (0..step.elements as usize).map(combine).collect();
        for rank in placement.ranks_in(me) {
            if let Some(part) = step.write.filter(|part| part.includes(*rank)) {
                for (at, symbol) in places(part, step.elements).zip(&pod.last) {
                    let before = self.outputs.entry(rank.0).or_default().insert(at, symbol.clone());
                    assert_eq!(before, None, "an element was written twice");
                }
            }
        }
        pod.blocked = pod.steps.next();
        true
    }

    /// Forgets the order in which terms were combined.
    fn sorted(mut self) -> Self {
        self.outputs
            .values_mut()
            .flat_map(BTreeMap::values_mut)
            .for_each(|symbol| symbol.terms.sort_unstable());
        self
    }

    fn assert_output(&self, rank: u32, expected: &[Symbol]) {
        let expected: BTreeMap<_, _> = (0..).zip(expected.iter().cloned()).collect();
        assert_eq!(self.outputs.get(&rank).unwrap_or(&BTreeMap::new()), &expected, "rank {rank}");
    }
}

/// 1 to 33 ranks: one, two and five a pod (the last pod short), and dealt out over three pods.
fn placements() -> impl Iterator<Item = Arc<Placement>> {
    let ways: [fn(u32) -> u32; 4] = [|r| r, |r| r / 2 * 3, |r| r / 5, |r| 2 - r % 3];
    (1..=33).flat_map(move |ranks| {
        let lanes = [1, 3, 16][ranks as usize % 3];
        let place = |pod_of| Placement::new((0..ranks).map(pod_of).map(PodIndex).collect());
        ways.map(|pod_of| Arc::new(place(pod_of).with_lanes(lanes)))
    })
}

fn sums(ranks: u32, range: std::ops::Range<u64>) -> Vec<Symbol> {
    range
        .map(|i| Symbol { terms: (0..ranks).map(|rank| (rank, i)).collect(), finished: 1 })
        .collect()
}

fn assert_reduced(run: &Run, ranks: u32, elements: u64) {
    let expected = sums(ranks, 0..elements);
    (0..ranks).for_each(|rank| run.assert_output(rank, &expected));
}

/// Lengths of blocks: all empty, even, uneven, and a few long ones.
const LENGTHS: [fn(u64) -> u64; 4] =
    [|_| 0, |_| 3, |r| r * 7 % 5, |r| if r % 9 == 1 { 75 } else { 0 }];

#[test]
fn the_ring_reduces_every_input_once_and_sends_one_copy_a_pod() {
    for placement in placements() {
        let pods = placement.pods().len() as u64;
        for elements in [0, 1, pods - 1, pods + 1, 16 * pods, 16 * pods + 1, 35 * pods + 3] {
            let run =
                Run::new(&placement, |pod| schedule::ring(&placement, pod, elements, 2)).sorted();
            assert_reduced(&run, placement.size(), elements);
            assert_eq!(run.sent_elements.values().sum::<u64>(), 2 * (pods - 1) * elements);
        }
    }
}

#[test]
fn doubling_reduces_every_input_once_in_logarithmic_steps() {
    for placement in placements() {
        for elements in [0, 1, 3] {
            let run = Run::new(&placement, |pod| {
                let steps = schedule::doubling(&placement, pod, elements);
                assert!(steps.len() as u32 <= placement.pods().len().ilog2() + 1);
                Box::new(steps.into_iter())
            })
            .sorted();
            assert_reduced(&run, placement.size(), elements);
        }
    }
}

#[test]
fn allgather_joins_uneven_and_empty_blocks_in_rank_order() {
    for placement in placements() {
        for length_of in LENGTHS {
            let lengths: Vec<u64> = (0..placement.size().into()).map(length_of).collect();
            let run = Run::new(&placement, |pod| {
                schedule::allgather(&placement, pod, &end_to_end(lengths.clone()), 2)
            });
            let expected: Vec<_> = ((0..).zip(&lengths))
                .flat_map(|(rank, &len)| (0..len).map(move |i| input(rank, i)))
                .collect();
            (0..placement.size()).for_each(|rank| run.assert_output(rank, &expected));
            let hops = placement.pods().len() as u64 - 1;
            assert_eq!(run.sent_elements.values().sum::<u64>(), hops * expected.len() as u64);
        }
    }
}

#[test]
fn broadcast_message_and_local_copy_the_right_input() {
    let array = |rank, elements| (0..elements).map(|i| input(rank, i)).collect::<Vec<_>>();
    for placement in placements() {
        let ranks = placement.size();
        for (src, elements) in [(0, 0), (0, 41), (ranks / 2, 1), (ranks - 1, 41)] {
            let run = Run::new(&placement, |pod| {
                schedule::broadcast(&placement, pod, Rank(src), elements, 2)
            });
            (0..ranks).for_each(|rank| run.assert_output(rank, &array(src, elements)));

            let run =
                Run::new(&placement, |pod| schedule::local(&placement, pod, |_| 0..elements, 2));
            (0..ranks).for_each(|rank| run.assert_output(rank, &array(rank, elements)));

            let ends = (Rank(src), Rank((src + 1) % ranks));
            let run = Run::new(&placement, |pod| {
                let involved = [ends.0, ends.1].iter().any(|end| placement.pod_of(*end) == pod);
                schedule::message(&placement, pod, ends, if involved { elements } else { 0 }, 2)
            });
            for rank in 0..ranks {
                run.assert_output(rank, &array(src, if rank == ends.1.0 { elements } else { 0 }));
            }
        }
    }
}

#[test]
fn blocks_are_reduced_in_any_order_or_in_rank_order() {
    for (placement, length_of) in
        placements().flat_map(|placement| LENGTHS.map(|way| (placement.clone(), way)))
    {
        let ranks = placement.size();
        let hops = placement.pods().len() as u64 - 1;
        let blocks = end_to_end((0..ranks.into()).map(length_of));
        let elements = blocks[blocks.len() - 1].end;
        let ring =
            Run::new(&placement, |pod| schedule::reduce_scatter(&placement, pod, &blocks, 2))
                .sorted();
        assert_eq!(ring.sent_elements.values().sum::<u64>(), hops * elements);
        let ordered = Run::new(&placement, |pod| {
            schedule::ordered(&placement, pod, elements, Some(&blocks), 2)
        });
        for (rank, block) in (0..).zip(&blocks) {
            ring.assert_output(rank, &sums(ranks, block.clone()));
            ordered.assert_output(rank, &sums(ranks, block.clone()));
        }
        assert_reduced(
            &Run::new(&placement, |pod| schedule::ordered(&placement, pod, elements, None, 2)),
            ranks,
            elements,
        );
    }
}

/// Checks each rank's output, and that nothing crossed the network twice or without need.
fn assert_exchange(
    placement: &Arc<Placement>,
    routes: &Routes,
    expected: impl Fn(u32) -> Vec<Symbol>,
) {
    let run = Run::new(placement, |pod| schedule::exchange(placement, pod, routes, 2));
    let mut crossing = 0;
    for rank in 0..placement.size() {
        let expected = expected(rank);
        run.assert_output(rank, &expected);
        let is_remote = |symbol: &&Symbol| {
            placement.pod_of(Rank(symbol.terms[0].0)) != placement.pod_of(Rank(rank))
        };
        crossing += expected.iter().filter(is_remote).count() as u64;
    }
    assert_eq!(run.sent_elements.values().sum::<u64>(), crossing);
}

#[test]
fn alltoall_delivers_uneven_runs_in_rank_order() {
    for (placement, length_of) in
        placements().flat_map(|placement| LENGTHS.map(|way| (placement.clone(), way)))
    {
        let ranks = u64::from(placement.size());
        let runs: Vec<_> = (0..ranks)
            .map(|src| end_to_end((0..ranks).map(|dst| length_of(2 * src + dst))))
            .collect();
        let cuts = runs
            .iter()
            .map(|runs| Some([0].into_iter().chain(runs.iter().map(|run| run.end)).collect()));
        let routes = Routes::Rows { row_bytes: 1, rows: vec![0; runs.len()], cuts: cuts.collect() };
        assert_exchange(&placement, &routes, |dst| {
            (0..)
                .zip(&runs)
                .flat_map(|(src, runs)| runs[dst as usize].clone().map(move |at| input(src, at)))
                .collect()
        });
    }
}

#[test]
fn slabs_move_between_any_two_axes() {
    for placement in placements().step_by(5) {
        let ranks = u64::from(placement.size());
        for (from, to) in [0, 1, 2].into_iter().flat_map(|from| [0, 1, 2].map(|to| (from, to))) {
            let have = end_to_end((0..ranks).map(|rank| (rank * 7 + 4) % 5));
            let mut shape = vec![3, 11, 4];
            shape[from] = have[have.len() - 1].end;
            let want: Vec<_> =
                (0..ranks).map(|rank| schedule::block(shape[to], ranks, rank)).collect();
            let all = || {
                (0..shape.iter().product()).map(|i: u64| {
                    [i / (shape[1] * shape[2]), i / shape[2] % shape[1], i % shape[2]]
                })
            };
            let mut source = BTreeMap::new();
            for (rank, range) in (0..).zip(&have) {
                source.extend(
                    all()
                        .filter(|index| range.contains(&index[from]))
                        .zip((0..).map(|at| input(rank, at))),
                );
            }
            let from_shards = Shards { axis: from, ranges: have };
            let to_shards = Shards { axis: to, ranges: want.clone() };
            let routes = Routes::Slabs {
                shape: shape.clone(),
                element_bytes: 1,
                from: from_shards,
                to: to_shards,
            };
            assert_exchange(&placement, &routes, |dst| {
                all()
                    .filter(|index| want[dst as usize].contains(&index[to]))
                    .map(|index| source[&index].clone())
                    .collect()
            });
        }
    }
}
