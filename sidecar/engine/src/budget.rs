//! The two bounds on what a sidecar holds for calls that its ranks have not made yet.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use paceline_core::PodIndex;
use rustc_hash::FxHashMap;

/// What all peers together may send a sidecar ahead of its ranks.
const EARLY_BYTES: u64 = 64 << 20;
/// Counted for each early message besides its data, so that empty ones are bounded too.
const OVERHEAD_BYTES: u64 = 256;
/// What a sidecar will hold at all. Peers that follow the protocol stay far below it.
const HELD_BYTES: usize = 512 << 20;

pub fn cost(data_bytes: usize) -> u64 {
    data_bytes as u64 + OVERHEAD_BYTES
}

/// The sender's side: each pod may use an equal share of every receiver's budget. What does not
/// fit waits for its receive, which holds back the sender and nobody else.
#[derive(Debug, Default)]
pub struct Budget {
    share: u64,
    /// Spent on collectives, which may reach any pod.
    collectives: u64,
    messages: FxHashMap<PodIndex, u64>,
    /// Freed here, and not yet returned to the sender.
    owed: FxHashMap<PodIndex, u64>,
}

impl Budget {
    pub fn new(pods: usize) -> Self {
        // Half for collectives and half for messages, so that neither starves the other.
        Self { share: EARLY_BYTES / 2 / pods as u64, ..Self::default() }
    }

    pub fn spend_on_collective(&mut self, cost: u64) -> bool {
        spend(&mut self.collectives, cost, self.share)
    }

    pub fn collective_checked(&mut self, cost: u64) {
        self.collectives -= cost;
    }

    pub fn spend_on_message(&mut self, to: PodIndex, cost: u64) -> bool {
        spend(self.messages.entry(to).or_default(), cost, self.share)
    }

    pub fn refunded(&mut self, by: PodIndex, bytes: u64) {
        let spent = self.messages.entry(by).or_default();
        *spent = spent.saturating_sub(bytes);
    }

    /// Notes that a message has been taken, and returns a refund once one is worth a frame.
    pub fn owe(&mut self, to: PodIndex, cost: u64) -> Option<u64> {
        let owed = self.owed.entry(to).or_default();
        *owed += cost;
        (*owed >= self.share / 16).then(|| std::mem::take(owed))
    }
}

fn spend(spent: &mut u64, cost: u64, limit: u64) -> bool {
    let fits = *spent + cost <= limit;
    if fits {
        *spent += cost;
    }
    fits
}

/// The receiver's side: a count of all that is held, which no peer can push past the limit.
#[derive(Debug, Default)]
pub struct Holdings(Arc<AtomicUsize>);

/// Counts as held until it is dropped.
#[derive(Debug)]
pub struct Held(Arc<AtomicUsize>, usize);

impl Holdings {
    /// Counts a frame of `bytes` on the wire.
    pub fn hold(&self, bytes: usize) -> Option<Held> {
        let bytes = cost(bytes) as usize;
        let held = Held(self.0.clone(), bytes);
        (self.0.fetch_add(bytes, Relaxed) + bytes <= HELD_BYTES).then_some(held)
    }

    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
