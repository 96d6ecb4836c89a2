//! Proves each schedule by running it on symbols. An element is the list of inputs that went
//! into it, so one that is lost, counted twice or out of place shows in the result.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::Peekable,
    sync::Arc,
};

use paceline_core::{
    PodIndex, Rank,
    schedule::{self, LINK_TILES, Placement, Step, Steps},
};

#[derive(Debug, Default, Clone, PartialEq)]
struct Symbol {
    /// (rank, index in that rank's input), sorted.
    terms: Vec<(u32, u64)>,
    finished: u32,
}

fn input(rank: u32, index: u64) -> Symbol {
    Symbol { terms: vec![(rank, index)], finished: 0 }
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
        assert!(run.links.values().all(VecDeque::is_empty), "a tile was never received");
        run
    }

    fn advance(&mut self, placement: &Placement, me: PodIndex, pod: &mut Pod) -> bool {
        if let Some(step) = pod.blocked {
            if let Some(to) = step.send {
                let link = self.links.entry((me, to)).or_default();
                if link.len() as u64 == LINK_TILES {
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
            let Some(tile) = self.links.entry((from, me)).or_default().pop_front() else {
                return false;
            };
            sources.push(tile);
        }
        if step.carry {
            sources.push(pod.last.clone());
        }
        for rank in placement.ranks_in(me) {
            if let Some(part) = step.read.filter(|part| part.includes(*rank)) {
                sources.push(
                    (0..step.elements).map(|i| input(rank.0, part.offset_elements + i)).collect(),
                );
            }
        }
        assert!(sources.iter().all(|tile| tile.len() as u64 == step.elements));
        let combine = |i: usize| {
            let mut terms: Vec<_> = sources.iter().flat_map(|tile| tile[i].terms.clone()).collect();
            terms.sort_unstable();
            let finished: u32 = sources.iter().map(|tile| tile[i].finished).sum();
            assert!(finished == 0 || !step.combines(), "a finished tile was combined");
            Symbol { terms, finished: finished + u32::from(step.finish) }
        };
        pod.last = (0..step.elements as usize).map(combine).collect();
        for rank in placement.ranks_in(me) {
            if let Some(part) = step.write.filter(|part| part.includes(*rank)) {
                for (at, symbol) in (part.offset_elements..).zip(&pod.last) {
                    let before = self.outputs.entry(rank.0).or_default().insert(at, symbol.clone());
                    assert_eq!(before, None, "an element was written twice");
                }
            }
        }
        pod.blocked = pod.steps.next();
        true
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
        ways.map(|pod_of| Arc::new(Placement::new((0..ranks).map(pod_of).map(PodIndex).collect())))
    })
}

fn assert_reduced(run: &Run, ranks: u32, elements: u64) {
    let sum = |i| Symbol { terms: (0..ranks).map(|rank| (rank, i)).collect(), finished: 1 };
    let expected: Vec<_> = (0..elements).map(sum).collect();
    (0..ranks).for_each(|rank| run.assert_output(rank, &expected));
}

#[test]
fn the_ring_reduces_every_input_once_and_sends_one_copy_a_pod() {
    for placement in placements() {
        let pods = placement.pods().len() as u64;
        for elements in [0, 1, pods - 1, pods + 1, 16 * pods, 16 * pods + 1, 35 * pods + 3] {
            let run = Run::new(&placement, |pod| schedule::ring(&placement, pod, elements, 2));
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
            });
            assert_reduced(&run, placement.size(), elements);
        }
    }
}

#[test]
fn allgather_joins_uneven_and_empty_blocks_in_rank_order() {
    let ways: [fn(u64) -> u64; 4] =
        [|_| 0, |_| 3, |r| r * 7 % 5, |r| if r % 4 == 1 { 75 } else { 0 }];
    for placement in placements() {
        for length_of in ways {
            let lengths: Vec<u64> = (0..placement.size().into()).map(length_of).collect();
            let run = Run::new(&placement, |pod| schedule::allgather(&placement, pod, &lengths, 2));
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

            let run = Run::new(&placement, |pod| schedule::local(&placement, pod, elements, 2));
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
