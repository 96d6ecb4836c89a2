//! Limits on early data, which a sidecar buffers for calls that its ranks have not made yet.
//!
//! A sender keeps to its [`Budget`]. A receiver does not rely on that, and limits its [`Backlog`].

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
/// The most that a sidecar buffers. Peers that follow the protocol stay far below it.
const BACKLOG_BYTES: usize = 512 << 20;

pub fn cost(data_bytes: usize) -> u64 {
    data_bytes as u64 + OVERHEAD_BYTES
}

/// Each pod may use an equal share of every receiver's budget. Data that does not fit waits until
/// the receiver has made its call, which delays only the sender.
#[derive(Debug, Default)]
pub struct Budget {
    share: u64,
    /// Spent on collectives, which may reach any pod.
    collectives: u64,
    messages: FxHashMap<PodIndex, u64>,
    /// Budget that has been freed here, and not yet returned to its sender.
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

    /// Notes that a message has been received. Returns a refund once it is large enough to send.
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

/// Counts all the early data that this sidecar has buffered.
#[derive(Debug, Default)]
pub struct Backlog(Arc<AtomicUsize>);

/// Its bytes count towards the backlog until it is dropped.
#[derive(Debug)]
pub struct Reservation(Arc<AtomicUsize>, usize);

impl Backlog {
    /// Reserves room for a frame of `bytes`. Returns `None` if that would pass the limit.
    pub fn reserve(&self, bytes: usize) -> Option<Reservation> {
        let bytes = cost(bytes) as usize;
        let reservation = Reservation(self.0.clone(), bytes);
        (self.0.fetch_add(bytes, Relaxed) + bytes <= BACKLOG_BYTES).then_some(reservation)
    }

    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
