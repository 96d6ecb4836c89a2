//! Gather, scatter and all-to-all through the [cube](super::cube), with no other connection.
//!
//! In round k, a pod passes on all that it has for corners that differ from its own in bit k, as one
//! message. With one receiver or one sender, the paths make a binomial tree. No two ranks may want
//! the same byte.

use std::{collections::BTreeMap, mem};

use super::{
    cube::Cube,
    placement::Placement,
    routes::Routes,
    script::{Held, Incoming, Script},
    step::{Part, Steps},
};
use crate::{PodIndex, Rank};

struct Relay<'a> {
    placement: &'a Placement,
    routes: &'a Routes,
    script: Script,
    /// What this pod has for each rank, from the ranks of other pods than that rank's. The pieces are
    /// in the order of [`Cube::ranks_met`].
    in_transit: Vec<Held>,
    /// The pieces that have reached their pod, by receiver and sender.
    arrived: BTreeMap<(Rank, Rank), Held>,
}

pub fn relay(placement: &Placement, pod: PodIndex, routes: &Routes, chunk: u64) -> Steps {
    let cube = Cube::new(placement, pod);
    let locals = placement.ranks_in(pod);
    let mut relay = Relay {
        placement,
        routes,
        script: Script::new(placement, chunk),
        in_transit: vec![Held::default(); placement.size() as usize],
        arrived: BTreeMap::new(),
    };
    let mut takers: Vec<Rank> = placement.ranks().filter(|rank| routes.takes(*rank)).collect();
    // In this order, the parts of a chunk leave in the same round, and the chunk can be dropped.
    takers.sort_by_cached_key(|rank| cube.corner_of(*rank).reverse_bits());
    let everyone = || cube.ranks_met(cube.corner, cube.dimensions);

    locals.iter().for_each(|src| relay.read(*src));
    if let Some(proxy) = cube.proxy {
        relay.swap(proxy, &takers, [].into_iter(), &[]);
        relay.swap(proxy, &[], everyone(), locals);
    } else {
        if let Some(extra) = cube.extra {
            relay.swap(extra, &[], placement.ranks_in(extra).iter().copied(), &takers);
        }
        for bit in 0..cube.dimensions {
            let stays = |rank: &Rank| (cube.corner_of(*rank) ^ cube.corner) >> bit & 1 == 0;
            let leaving: Vec<Rank>;
            (takers, leaving) = takers.into_iter().partition(stays);
            let givers = cube.ranks_met(cube.corner ^ (1 << bit), bit);
            relay.swap(cube.partner(bit), &leaving, givers, &takers);
        }
        if let Some(extra) = cube.extra {
            relay.swap(extra, placement.ranks_in(extra), [].into_iter(), &[]);
        }
    }
    locals.iter().filter(|dst| routes.takes(**dst)).for_each(|dst| relay.write(*dst, everyone()));
    relay.script.into_steps()
}

impl Relay<'_> {
    fn crosses(&self, src: Rank, dst: Rank) -> bool {
        self.placement.pod_of(src) != self.placement.pod_of(dst)
    }

    fn transit_bytes(&self, src: Rank, dst: Rank) -> u64 {
        if self.crosses(src, dst) { self.routes.relayed_bytes(src, dst) } else { 0 }
    }

    fn read(&mut self, src: Rank) {
        let (routes, part) = (self.routes, Part::of(src, 0));
        if !routes.gives(src) {
            return;
        }
        let pieces: Vec<_> =
            self.placement.ranks().map(|dst| (dst, routes.piece(src, dst, &mut 0))).collect();
        let bytes = pieces.iter().map(|(_, piece)| piece.bytes).sum();
        let mut whole = routes.cuts_rows().then(|| self.script.read(part, bytes, None));
        for (dst, piece) in pieces {
            let mut held = match &mut whole {
                Some(whole) => whole.take(piece.bytes),
                None => self.script.read(part.within(piece.from), piece.bytes, None),
            };
            if self.crosses(src, dst) {
                held.pad(self.transit_bytes(src, dst) - piece.bytes);
                self.in_transit[dst.index()].append(held);
            } else {
                self.arrived.insert((dst, src), held);
            }
        }
    }

    /// Sends all that this pod has for `leaving`, and receives what `givers` have for `takers`.
    fn swap(
        &mut self,
        partner: PodIndex,
        leaving: &[Rank],
        givers: impl Iterator<Item = Rank>,
        takers: &[Rank],
    ) {
        let outgoing = leaving.iter().map(|dst| mem::take(&mut self.in_transit[dst.index()]));
        let outgoing = outgoing.collect();
        let givers: Vec<Rank> = givers.filter(|src| self.routes.gives(*src)).collect();
        let bytes_for = |dst: &Rank| givers.iter().map(|src| self.transit_bytes(*src, *dst)).sum();
        let sizes: Vec<u64> = takers.iter().map(bytes_for).collect();
        let mut received = self.script.swap(partner, outgoing, Incoming::Keep(sizes.iter().sum()));
        for (dst, bytes) in takers.iter().zip(sizes) {
            self.in_transit[dst.index()].append(received.take(bytes));
        }
    }

    /// `givers` are all ranks, in the order in which their pieces lie in transit.
    fn write(&mut self, dst: Rank, givers: impl Iterator<Item = Rank>) {
        let mut received = mem::take(&mut self.in_transit[dst.index()]);
        let mut by_rank = vec![Held::default(); self.placement.size() as usize];
        for src in givers {
            let local = self.arrived.remove(&(dst, src));
            by_rank[src.index()] =
                local.unwrap_or_else(|| received.take(self.transit_bytes(src, dst)));
        }
        let (part, mut whole) = (Part::of(dst, 0), Held::default());
        for (piece, mut padded) in self.routes.pieces_for(dst, self.placement.size()).zip(by_rank) {
            let held = padded.take(piece.bytes);
            if self.routes.cuts_rows() {
                whole.append(held);
            } else {
                self.script.write(part.within(piece.to), held);
            }
        }
        self.script.write(part, whole);
    }
}
