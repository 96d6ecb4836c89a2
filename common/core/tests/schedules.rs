//! Proves each schedule by running it on symbols. An element is the list of inputs that went
//! into it, so one that is lost, counted twice or out of place shows in the result.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter::Peekable,
    sync::Arc,
    time::Duration,
};

use paceline_core::{
    PodIndex, Rank, Reduction,
    schedule::{
        self, CREDIT_CHUNKS, Part, Placement, Rounding, Routes, Schedule, Shards, Span, Step,
        Steps, Strand, Window, end_to_end,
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

/// A chunk, and the hops that led up to it.
type Sent = (Vec<Symbol>, u32);

/// One strand of a pod.
struct Pod {
    line: u8,
    steps: Peekable<Steps>,
    last: Vec<Symbol>,
    /// A computed step whose link is full.
    blocked: Option<Step>,
    /// Each kept result, and how many of its elements are still to be recalled.
    kept: Vec<(Vec<Symbol>, u64)>,
    /// The most hops that any chunk has made to get here.
    hops: u32,
}

#[derive(Default)]
struct Run {
    links: BTreeMap<(PodIndex, PodIndex, u8), VecDeque<Sent>>,
    /// The elements that went from one zone to another.
    crossings: u64,
    outputs: BTreeMap<u32, BTreeMap<u64, Symbol>>,
    sent_elements: BTreeMap<PodIndex, u64>,
    /// The longest chain of chunks, each of which was sent after the one before had arrived.
    hops: u32,
    /// Whether a step took an unfinished chunk for a finished one, which may be narrower.
    passed_partials: bool,
}

impl Run {
    fn new<S: Into<Schedule>>(placement: &Placement, make: impl Fn(PodIndex) -> S) -> Self {
        let mut run = Self::default();
        let start = |&index| {
            make(index).into().0.into_iter().map(move |Strand { line, steps }| {
                let steps = steps.peekable();
                (index, Pod { line, steps, last: vec![], blocked: None, kept: vec![], hops: 0 })
            })
        };
        let mut pods: Vec<_> = placement.pods().iter().flat_map(start).collect();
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
        let mut kept = pods.iter().flat_map(|(_, pod)| &pod.kept);
        assert!(kept.all(|(_, wanted)| *wanted == 0), "a kept chunk was never dropped");
        run
    }

    fn advance(&mut self, placement: &Placement, me: PodIndex, pod: &mut Pod) -> bool {
        if let Some(step) = &pod.blocked {
            if let Some(to) = step.send {
                let link = self.links.entry((me, to, pod.line)).or_default();
                if link.len() as u64 > placement.window().chunks() - CREDIT_CHUNKS {
                    return false;
                }
                assert_ne!(to, me);
                link.push_back((pod.last.clone(), pod.hops + 1));
                *self.sent_elements.entry(me).or_default() += step.elements;
                self.crossings += step.elements * u64::from(me.0 / ZONE != to.0 / ZONE);
            }
            pod.blocked = None;
            return true;
        }
        let Some(step) = pod.steps.peek() else { return false };
        let mut sources = Vec::new();
        if let Some(from) = step.receive {
            let Some((chunk, hops)) =
                self.links.entry((from, me, pod.line)).or_default().pop_front()
            else {
                return false;
            };
            let is_finished = |symbol: &Symbol| symbol.finished > 0;
            self.passed_partials |= !step.combines() && !chunk.iter().all(is_finished);
            pod.hops = pod.hops.max(hops);
            self.hops = self.hops.max(hops);
            sources.push(chunk);
        }
        if !step.recall.is_empty() {
            let recall = |span: &Span| {
                let Some((symbols, wanted)) = span.chunk.map(|chunk| &mut pod.kept[chunk]) else {
                    return vec![Symbol::default(); span.elements as usize];
                };
                *wanted = wanted.checked_sub(span.elements).expect("a dropped chunk was recalled");
                symbols[span.start as usize..][..span.elements as usize].to_vec()
            };
            sources.push(step.recall.iter().flat_map(recall).collect());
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
        pod.kept.extend(step.keep.map(|wanted| (pod.last.clone(), wanted)));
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

    /// Checks that pods talked only to those whose positions differ from theirs in one bit. If each
    /// message was one chunk, the longest path may cross the cube `passes` times.
    fn assert_logarithmic(&self, placement: &Placement, chunk: u64, passes: u32) {
        let position = |pod: &PodIndex| placement.position(*pod);
        for (from, to, _) in self.links.keys() {
            assert!((position(from) ^ position(to)).is_power_of_two(), "{from} sent to {to}");
        }
        let pods = placement.pods().len();
        let most = passes * pods.ilog2() + if pods.is_power_of_two() { 0 } else { 2 };
        assert!(chunk < WHOLE || self.hops <= most, "{} hops among {pods} pods", self.hops);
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
        let window = Window::covering(Duration::from_millis([0, 0, 3, 99][ranks as usize % 4]));
        // In every fifth size, the order of the ring is not that of the indexes.
        let place = move |pod_of: fn(u32) -> u32| {
            let zone_of = |rank: Rank| if ranks % 5 == 0 { pod_of(rank.0) % 2 } else { 0 };
            Placement::in_zones((0..ranks).map(pod_of).map(PodIndex).collect(), zone_of)
        };
        ways.map(|pod_of| Arc::new(place(pod_of).with_lanes(lanes).with_window(window)))
    })
}

/// In the tests of zones, a pod's zone is its index divided by this.
const ZONE: u32 = 1000;

/// A chunk that holds any message.
const WHOLE: u64 = 1 << 20;

/// The placements of several pods, each with a tiny chunk and with one that cuts nothing.
fn cubes() -> impl Iterator<Item = (Arc<Placement>, u64)> {
    let several = placements().filter(|placement| placement.pods().len() > 1);
    several.flat_map(|placement| [2, WHOLE].map(|chunk| (placement.clone(), chunk)))
}

fn sums(ranks: u32, range: std::ops::Range<u64>) -> Vec<Symbol> {
    range
        .map(|i| Symbol { terms: (0..ranks).map(|rank| (rank, i)).collect(), finished: 1 })
        .collect()
}

fn assert_reduced(run: &Run, ranks: u32, elements: u64) {
    assert!(!run.passed_partials);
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
                Box::new(steps.into_iter()) as Steps
            })
            .sorted();
            assert_reduced(&run, placement.size(), elements);
        }
    }
}

#[test]
fn halving_and_the_tree_reduce_every_input_once_with_the_bytes_of_the_ring() {
    for (placement, chunk) in cubes() {
        let pods = placement.pods().len() as u64;
        for elements in [0, 1, pods - 1, pods + 1, 131] {
            let halving = Run::new(&placement, |pod| {
                schedule::halving_allreduce(&placement, pod, elements, 40 * chunk, chunk)
            });
            let tree = Run::new(&placement, |pod| {
                schedule::tree_allreduce(&placement, pod, elements, chunk)
            });
            for run in [halving.sorted(), tree.sorted()] {
                assert_reduced(&run, placement.size(), elements);
                run.assert_logarithmic(&placement, chunk, 2);
                assert_eq!(run.sent_elements.values().sum::<u64>(), 2 * (pods - 1) * elements);
            }
        }
    }
}

#[test]
fn halving_scatters_and_doubling_gathers_uneven_and_empty_blocks() {
    for (placement, chunk) in cubes() {
        for length_of in LENGTHS {
            let ranks = placement.size();
            let blocks = end_to_end((0..ranks.into()).map(length_of));
            let scattered = Run::new(&placement, |pod| {
                schedule::halving_reduce_scatter(&placement, pod, &blocks, chunk)
            })
            .sorted();
            let gathered = Run::new(&placement, |pod| {
                schedule::doubling_allgather(&placement, pod, &blocks, chunk)
            });
            let joined: Vec<_> = (0..ranks)
                .flat_map(|rank| (0..length_of(rank.into())).map(move |i| input(rank, i)))
                .collect();
            for (rank, block) in (0..).zip(&blocks) {
                scattered.assert_output(rank, &sums(ranks, block.clone()));
                gathered.assert_output(rank, &joined);
            }
            assert!(!scattered.passed_partials);
            scattered.assert_logarithmic(&placement, chunk, 1);
            gathered.assert_logarithmic(&placement, chunk, 1);
        }
    }
}

#[test]
fn trees_broadcast_from_and_reduce_to_any_root() {
    for (placement, chunk) in cubes() {
        let (ranks, edges) = (placement.size(), placement.pods().len() as u64 - 1);
        for (root, elements) in [(0, 0), (0, 41), (ranks / 3, 1), (ranks / 2, 5), (ranks - 1, 41)] {
            let [down, up] = [schedule::tree_broadcast, schedule::tree_reduce].map(|tree| {
                Run::new(&placement, |pod| tree(&placement, pod, Rank(root), elements, chunk))
                    .sorted()
            });
            for rank in 0..ranks {
                down.assert_output(rank, &Vec::from_iter((0..elements).map(|i| input(root, i))));
                up.assert_output(rank, &sums(ranks, 0..if rank == root { elements } else { 0 }));
            }
            assert!(!up.passed_partials);
            for run in [down, up] {
                run.assert_logarithmic(&placement, chunk, 1);
                assert_eq!(run.sent_elements.values().sum::<u64>(), edges * elements);
            }
        }
    }
}

#[test]
fn allgather_joins_uneven_and_empty_blocks_in_rank_order() {
    for placement in placements() {
        for length_of in LENGTHS {
            let lengths: Vec<u64> = (0..placement.size().into()).map(length_of).collect();
            let run = Run::new(&placement, |pod| {
                schedule::ring_allgather(&placement, pod, &end_to_end(lengths.clone()), 2)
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
                schedule::chain_broadcast(&placement, pod, Rank(src), elements, 2)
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
            Run::new(&placement, |pod| schedule::ring_reduce_scatter(&placement, pod, &blocks, 2))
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

/// Checks each rank's output, directly and by the relay. The direct exchange must send nothing twice
/// or without need.
fn assert_exchange(
    placement: &Arc<Placement>,
    routes: impl Fn(PodIndex) -> Routes,
    expected: impl Fn(u32) -> Vec<Symbol>,
) {
    let run = Run::new(placement, |pod| schedule::exchange(placement, pod, &routes(pod), 2));
    let relayed = [2, WHOLE].map(|chunk| {
        let run = Run::new(placement, |pod| schedule::relay(placement, pod, &routes(pod), chunk));
        run.assert_logarithmic(placement, chunk, 1);
        run
    });
    let mut crossing = 0;
    for rank in 0..placement.size() {
        let expected = expected(rank);
        relayed.iter().chain([&run]).for_each(|run| run.assert_output(rank, &expected));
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
        let expected = |dst: u32| {
            (0..)
                .zip(&runs)
                .flat_map(|(src, runs)| runs[dst as usize].clone().map(move |at| input(src, at)))
                .collect()
        };
        assert_exchange(&placement, |_| routes.clone(), expected);

        // The same, with each pod knowing only the counts of its own ranks.
        let own_parts = |pod| {
            let locals = || placement.ranks_in(pod).iter().copied();
            let to = |dst: Rank| (0..ranks).map(move |src| length_of(2 * src + u64::from(dst.0)));
            Routes::Parts {
                largest_bytes: (0..3 * ranks).map(length_of).max().unwrap_or(0),
                sent: locals().map(|src| (src, runs[src.index()].clone())).collect(),
                expected: locals().map(|dst| (dst, end_to_end(to(dst)))).collect(),
            }
        };
        if ranks % 4 == 1 || ranks < 9 {
            assert_exchange(&placement, own_parts, expected);
        }
    }
}

/// The rows of all ranks go to `root`, or those of `root` to all ranks.
fn star(lengths: &[u64], root: u32, gathers: bool) -> Routes {
    let spread = Shards { axis: 0, ranges: end_to_end(lengths.iter().copied()) };
    let total = lengths.iter().sum();
    let ranges = (0..lengths.len() as u32).map(|rank| 0..if rank == root { total } else { 0 });
    let whole = Shards { axis: 0, ranges: ranges.collect() };
    let (from, to) = if gathers { (spread, whole) } else { (whole, spread) };
    Routes::Slabs { shape: vec![total], element_bytes: 1, from, to }
}

#[test]
fn gather_and_scatter_serve_any_root() {
    for (placement, length_of) in placements().zip(LENGTHS[1..].iter().cycle()) {
        let ranks = placement.size();
        let lengths: Vec<u64> = (0..ranks.into()).map(length_of).collect();
        let blocks = end_to_end(lengths.clone());
        for root in [0, ranks / 2, ranks - 1] {
            assert_exchange(
                &placement,
                |_| star(&lengths, root, true),
                |dst| {
                    let givers = (0..).zip(&lengths).filter(|_| dst == root);
                    givers.flat_map(|(src, len)| (0..*len).map(move |at| input(src, at))).collect()
                },
            );
            assert_exchange(
                &placement,
                |_| star(&lengths, root, false),
                |dst| blocks[dst as usize].clone().map(|at| input(root, at)).collect(),
            );
        }
    }
}

/// How many chunks the first pod sends and receives, and with how many pods, in each collective in
/// which every pod has `part_bytes` for each other pod, or has an array of `bytes`.
fn traffic(pods: u32, bytes: u64, part_bytes: u64) -> [(usize, usize); 8] {
    let placement = Arc::new(Placement::new((0..pods).map(PodIndex).collect()));
    let (pod, parts) = (PodIndex(0), vec![part_bytes; pods as usize]);
    let even =
        Vec::from_iter((0..pods).map(|rank| schedule::block(bytes, pods.into(), rank.into())));
    let rooted = Vec::from_iter((0..pods).map(|rank| 0..if rank == 0 { bytes } else { 0 }));
    let rows = vec![pods.into(); parts.len()];
    let equal = Routes::Rows { row_bytes: part_bytes, rows, cuts: vec![None; parts.len()] };
    let reduce = |blocks| {
        schedule::reduce(&placement, pod, bytes, blocks, &Reduction::BYTES, Rounding::Freely)
    };
    let rearrange = |routes| schedule::rearrange(&placement, pod, &routes);
    [
        reduce(None),
        reduce(Some(&even)),
        reduce(Some(&rooted)),
        schedule::broadcast(&placement, PodIndex(pods - 1), Rank(pods - 1), bytes),
        schedule::allgather(&placement, pod, &even),
        rearrange(star(&parts, 0, true)),
        rearrange(star(&parts, 0, false)),
        rearrange(equal),
    ]
    .map(|Schedule(strands)| {
        let steps = strands.into_iter().flat_map(|strand| strand.steps);
        let peers: Vec<_> = steps.flat_map(|step| [step.send, step.receive]).flatten().collect();
        (peers.len(), BTreeSet::from_iter(peers).len())
    })
}

#[test]
fn mid_sized_calls_among_many_pods_need_few_chunks_and_peers() {
    for pods in [33, 64, 100, 128, 1000, 1024, 3000, 4096u32] {
        let log = pods.next_power_of_two().ilog2() as usize;
        for (call, (chunks, _)) in traffic(pods, 128 << 10, 8).into_iter().enumerate() {
            assert!(chunks <= 4 * log, "call {call} of {pods} pods has {chunks} chunks");
        }
        for (call, (_, peers)) in traffic(pods, 128 << 10, 4 << 10).into_iter().enumerate() {
            assert!(peers <= log, "call {call} of {pods} pods has {peers} peers");
        }
    }
}

#[test]
fn large_calls_take_the_ring_or_go_directly() {
    let peers = traffic(32, 64 << 20, 1 << 20).map(|(_, peers)| peers);
    assert_eq!(peers, [2, 2, 1, 1, 2, 31, 31, 31]);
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
            assert_exchange(
                &placement,
                |_| routes.clone(),
                |dst| {
                    all()
                        .filter(|index| want[dst as usize].contains(&index[to]))
                        .map(|index| source[&index].clone())
                        .collect()
                },
            );
        }
    }
}

#[test]
fn the_window_does_not_change_the_order_of_additions() {
    for placement in placements().step_by(7) {
        let outputs = [Window::LEAST, Window::LARGEST].map(|window| {
            let placement = Placement::clone(&placement).with_window(window);
            Run::new(&placement, |pod| schedule::ring(&placement, pod, 997, 2)).outputs
        });
        assert!(outputs[0] == outputs[1], "{placement:?}");
    }
}

/// Even and uneven zones, with ranks that are dealt out over them. Each has its number of zones.
fn zoned() -> impl Iterator<Item = (Arc<Placement>, u64)> {
    let sizes: [&[u32]; 6] = [&[4, 4], &[1, 2], &[9, 1], &[1, 5, 1], &[3, 2, 4], &[2; 8]];
    sizes.into_iter().flat_map(|sizes| {
        [1, 2].map(|ranks_per_pod| {
            let in_zone = |(zone, size): (u32, &u32)| (0..*size).map(move |at| zone * ZONE + at);
            let mut pods: Vec<_> = (0..).zip(sizes).flat_map(in_zone).map(PodIndex).collect();
            pods.sort_by_key(|pod| pod.0 % ZONE);
            let pods: Vec<_> = pods.iter().flat_map(|pod| vec![*pod; ranks_per_pod]).collect();
            let placement = Placement::in_zones(pods.clone(), |rank| pods[rank.index()].0 / ZONE);
            (Arc::new(placement), sizes.len() as u64)
        })
    })
}

#[test]
fn a_line_takes_one_copy_into_each_zone() {
    for (placement, zones) in zoned() {
        let ranks = placement.size();
        for elements in [0, 1, 301] {
            let run =
                Run::new(&placement, |pod| schedule::line_allreduce(&placement, pod, elements, 2));
            assert_eq!(run.crossings, 2 * (zones - 1) * elements);
            assert_reduced(&run.sorted(), ranks, elements);
        }
        for length_of in LENGTHS {
            let blocks = end_to_end((0..ranks.into()).map(length_of));
            let [scattered, gathered] = [schedule::line_reduce_scatter, schedule::line_allgather]
                .map(|line| Run::new(&placement, |pod| line(&placement, pod, &blocks, 2)).sorted());
            let joined: Vec<_> = (0..ranks)
                .flat_map(|rank| (0..length_of(rank.into())).map(move |i| input(rank, i)))
                .collect();
            for (rank, block) in (0..).zip(&blocks) {
                scattered.assert_output(rank, &sums(ranks, block.clone()));
                gathered.assert_output(rank, &joined);
            }
            assert!(!scattered.passed_partials);
            let least = (zones - 1) * joined.len() as u64;
            assert_eq!([scattered.crossings, gathered.crossings], [least; 2]);
        }
    }
}
