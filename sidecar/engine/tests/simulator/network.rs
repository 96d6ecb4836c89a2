//! Ordered, reliable channels between pods and to the coordinator, with delays drawn from the seed.
//!
//! As with QUIC and TCP, what cannot be delivered waits until the way is open again, and is lost
//! only with its connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::StdRng};

/// A pod, counted in the order in which pods were made, or the coordinator.
pub type Host = usize;
pub const COORDINATOR: Host = usize::MAX;

/// What keeps its order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    Link(Host, Host, Option<usize>),
    ToSidecar(usize),
    ToClient(usize),
}

/// Mostly microseconds, and now and then up to 50 ms.
pub fn delay(rng: &mut StdRng) -> Duration {
    let most_us = if rng.random_ratio(1, 20) { 50_000 } else { 300 };
    Duration::from_micros(rng.random_range(0..most_us))
}

/// The number keeps messages of one instant in order.
type Due = (Instant, u64);

pub struct Network<T> {
    /// Nothing gets from the first to the second.
    pub cuts: BTreeSet<(Host, Host)>,
    /// Nothing gets to or from these.
    pub isolated: BTreeSet<Host>,
    queue: BTreeMap<Due, (Option<Channel>, T)>,
    channel_ends: BTreeMap<Channel, Instant>,
    blocked: BTreeMap<Channel, Vec<(Due, T)>>,
    counter: u64,
}

impl<T> Network<T> {
    pub fn new() -> Self {
        Self {
            cuts: BTreeSet::new(),
            isolated: BTreeSet::new(),
            queue: BTreeMap::new(),
            channel_ends: BTreeMap::new(),
            blocked: BTreeMap::new(),
            counter: 0,
        }
    }

    pub fn is_open(&self, from: Host, to: Host) -> bool {
        !self.cuts.contains(&(from, to))
            && !self.isolated.contains(&from)
            && !self.isolated.contains(&to)
    }

    pub fn push(&mut self, mut at: Instant, channel: Option<Channel>, item: T) {
        if let Some(end) = channel.map(|channel| self.channel_ends.entry(channel).or_insert(at)) {
            at = at.max(*end);
            *end = at;
        }
        self.counter += 1;
        self.queue.insert((at, self.counter), (channel, item));
    }

    /// The next item that is due by `end` and that `takes` is ready for.
    pub fn pop(&mut self, end: Instant, takes: impl Fn(&T) -> bool) -> Option<(Instant, T)> {
        loop {
            let (key, (channel, item)) =
                self.queue.first_entry().filter(|entry| entry.key().0 <= end)?.remove_entry();
            let cut =
                matches!(channel, Some(Channel::Link(from, to, _)) if !self.is_open(from, to));
            match channel {
                Some(channel) if cut || self.blocked.contains_key(&channel) || !takes(&item) => {
                    self.blocked.entry(channel).or_default().push((key, item));
                }
                _ => return Some((key.0, item)),
            }
        }
    }

    /// Tries again with what waits in these channels.
    pub fn retry(&mut self, chosen: impl Fn(&Channel) -> bool) {
        for (channel, items) in self.blocked.extract_if(.., |channel, _| chosen(channel)) {
            self.queue.extend(items.into_iter().map(|(key, item)| (key, (Some(channel), item))));
        }
    }
}
