//! Congestion control: Cubic, told only of the losses that mean congestion.
//!
//! Cubic takes every loss for a full queue, so a link that drops one packet in a hundred keeps its
//! window at a dozen packets. A full queue shows in other ways too: a deep one as delay, a shallow
//! one as heavy loss, and either as an ECN mark. A loss with none of these signs is only repaired.
//!
//! Cubic counts in datagrams, so large packets take no more of a link than small ones. The window
//! is also kept within the room that the receiver has given us.
//!
//! quinn sends no acknowledgement while it has data that its window holds back, so two senders with
//! full windows would stall each other. It is therefore given only the data that fits the window,
//! and is told of a slightly larger one.

use std::{
    any::Any,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use quinn_proto::{
    Connection, RttEstimator,
    congestion::{Controller, ControllerFactory, Cubic, CubicConfig},
};

/// A small call of any size goes out at once, also in jumbo frames.
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;
/// Less delay than this may come from the peer's scheduler.
const QUEUE_DELAY: Duration = Duration::from_millis(2);
/// The least round trip is that of the last one or two such periods, since routes change.
const RTT_PERIOD: Duration = Duration::from_secs(2);
/// One lost byte in so many is heavy loss.
const HEAVY_LOSS: u64 = 32;
/// Packets that may be lost together before the rate of loss counts.
const BURST_PACKETS: u64 = 8;
/// What travels takes no room in the receiver's buffer, so a long path may hold this much more.
const TRAVELLING_BYTES_A_MICROSECOND: u64 = 1000;
/// This much of a round trip may be spent in the receiver's buffer, and not in travelling.
const HOST_DELAY: Duration = Duration::from_micros(500);

/// For the headers of packets, the window that quinn is told of is larger by one part in so many.
const HEADERS: u64 = 16;

#[derive(Default)]
struct Facts {
    room_bytes: AtomicU32,
    /// What quinn has been given and has not sent.
    unsent_bytes: AtomicU64,
    /// That, and what is in flight.
    committed_bytes: AtomicU64,
    /// Data waits for the window. quinn cannot know, since it has not been given that data.
    is_backlogged: AtomicBool,
}

/// Builds the controllers of one connection, and tells them what quinn does not know.
pub struct Congestion {
    /// The most that flow control allows in flight.
    ample_bytes: u64,
    /// What the interface takes.
    pub datagram_bytes: u16,
    facts: Arc<Facts>,
    carried_over: Mutex<Option<Box<dyn Controller>>>,
}

impl Congestion {
    pub fn new(ample_bytes: u64, datagram_bytes: u16) -> Arc<Self> {
        // Until the receiver has said more, this is what the smallest usual buffer takes.
        let facts = Facts { room_bytes: (208 << 10).into(), ..Facts::default() }.into();
        Arc::new(Self { ample_bytes, datagram_bytes, facts, carried_over: Mutex::default() })
    }

    pub fn set_room(&self, bytes: u32) {
        self.facts.room_bytes.store(bytes, Relaxed);
    }

    /// Returns how much more data fits the window.
    pub fn free_bytes(&self, quic: &mut Connection) -> usize {
        // Without a timer nothing is in flight, even if no acknowledgement has said so.
        if quic.poll_timeout().is_none() {
            self.facts.committed_bytes.store(self.facts.unsent_bytes.load(Relaxed), Relaxed);
        }
        let spare_bytes = 2 * u64::from(quic.current_mtu());
        let window =
            quic.congestion_state().window().saturating_sub(spare_bytes) * HEADERS / (HEADERS + 1);
        window.saturating_sub(self.facts.committed_bytes.load(Relaxed)) as usize
    }

    pub fn note_written(&self, bytes: usize, is_backlogged: bool) {
        self.facts.unsent_bytes.fetch_add(bytes as u64, Relaxed);
        self.facts.committed_bytes.fetch_add(bytes as u64, Relaxed);
        self.facts.is_backlogged.store(is_backlogged, Relaxed);
    }

    pub fn has_unsent(&self) -> bool {
        self.facts.unsent_bytes.load(Relaxed) > 0
    }

    pub fn note_sent(&self, bytes: usize) {
        let unsent_bytes = &self.facts.unsent_bytes;
        unsent_bytes.store(unsent_bytes.load(Relaxed).saturating_sub(bytes as u64), Relaxed);
    }

    /// Makes the next controller go on from this one. quinn builds one when its search starts over.
    pub fn carry_over(&self, controller: &dyn Controller) {
        *self.carried_over.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(controller.clone_box());
    }
}

impl ControllerFactory for Congestion {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let carried = self.carried_over.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(mut controller) = carried {
            controller.on_mtu_update(mtu);
            return controller;
        }
        let mut config = CubicConfig::default();
        config.initial_window(INITIAL_WINDOW_BYTES);
        Box::new(Tolerant {
            cubic: Cubic::new(Arc::new(config), now, self.datagram_bytes),
            signs: Signs::new(mtu, now),
            newest_sent: None,
            ample_bytes: self.ample_bytes,
            datagram_bytes: self.datagram_bytes.into(),
            facts: self.facts.clone(),
        })
    }
}

/// Returns a time that the path's round trip has not exceeded in the last few seconds.
pub fn rtt_bound(controller: &dyn Controller) -> Option<Duration> {
    let bounds = controller.clone_box().into_any().downcast::<Tolerant>().ok()?.signs.rtt_bounds;
    bounds.into_iter().min().filter(|rtt| *rtt < Duration::MAX)
}

#[derive(Clone)]
struct Signs {
    mtu: u16,
    rtt: Duration,
    /// In this period, and in the one before.
    least_rtts: [Duration; 2],
    /// The same by the clock itself. The time that quinn is given is that of the turn's start, so
    /// its round trips are too short if the sidecar has lost its core since.
    rtt_bounds: [Duration; 2],
    period_began: Instant,
    /// Lost bytes, less the share of later acknowledged ones that may be lost.
    excess_bytes: u64,
}

impl Signs {
    fn new(mtu: u16, now: Instant) -> Self {
        let rtt = Duration::ZERO;
        let least_rtts = [Duration::MAX; 2];
        Self { mtu, rtt, least_rtts, rtt_bounds: least_rtts, period_began: now, excess_bytes: 0 }
    }

    fn least_rtt(&self) -> Option<Duration> {
        self.least_rtts.into_iter().min().filter(|rtt| *rtt < Duration::MAX)
    }

    fn acknowledged(&mut self, bytes: u64, rtt: Duration) {
        self.excess_bytes = self.excess_bytes.saturating_sub(bytes / HEAVY_LOSS);
        self.rtt = rtt;
        self.least_rtts[0] = self.least_rtts[0].min(rtt);
    }

    /// Returns true if the least round trip has grown. That may be a queue which never drains, and
    /// only slowing down would show it.
    fn tick(&mut self, now: Instant) -> bool {
        let [recent, older] = self.least_rtts;
        let is_over = now > self.period_began + RTT_PERIOD;
        if is_over {
            self.period_began = now;
            self.least_rtts = [self.rtt, recent];
            self.rtt_bounds = [Duration::MAX, self.rtt_bounds[0]];
        }
        is_over && recent.saturating_sub(older) > QUEUE_DELAY.max(older / 2)
    }

    /// Returns true if this loss means congestion. One of no bytes is an ECN mark.
    fn lost(&mut self, bytes: u64, window_bytes: u64) -> bool {
        let least = self.least_rtts[0].min(self.least_rtts[1]).min(self.rtt);
        // A small window builds no deep queue, so the delay is then not of our making.
        let has_queue =
            self.rtt > least + QUEUE_DELAY.max(least / 2) && window_bytes > INITIAL_WINDOW_BYTES;
        let excess_bytes = self.excess_bytes + bytes;
        let allowed = BURST_PACKETS * u64::from(self.mtu);
        self.excess_bytes = excess_bytes.min(allowed);
        bytes == 0 || has_queue || excess_bytes > allowed
    }
}

#[derive(Clone)]
struct Tolerant {
    cubic: Cubic,
    signs: Signs,
    /// When the newest packet of the acknowledgement that is being handled was sent.
    newest_sent: Option<Instant>,
    ample_bytes: u64,
    datagram_bytes: u64,
    facts: Arc<Facts>,
}

impl Tolerant {
    /// The most that the receiver can take.
    fn allowed_bytes(&self) -> u64 {
        let travel = self.signs.least_rtt().unwrap_or_default().saturating_sub(HOST_DELAY);
        let travelling_bytes = travel.as_micros() as u64 * TRAVELLING_BYTES_A_MICROSECOND;
        u64::from(self.facts.room_bytes.load(Relaxed)) + travelling_bytes
    }
}

impl Controller for Tolerant {
    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        app_limited: bool,
        rtt: &RttEstimator,
    ) {
        self.signs.acknowledged(bytes, now - sent);
        self.newest_sent = Some(sent);
        // The receiver allows no more than this, and a loss must still be able to slow us down.
        let is_idle = app_limited && !self.facts.is_backlogged.load(Relaxed);
        if is_idle || self.cubic.window() > self.ample_bytes.min(self.allowed_bytes()) {
            return;
        }
        let datagrams = bytes.div_ceil(self.datagram_bytes);
        for _ in 0..datagrams {
            self.cubic.on_ack(now, sent, bytes / datagrams, false, rtt);
        }
    }

    fn on_end_acks(&mut self, now: Instant, in_flight_bytes: u64, _: bool, _: Option<u64>) {
        let committed_bytes = in_flight_bytes + self.facts.unsent_bytes.load(Relaxed);
        self.facts.committed_bytes.store(committed_bytes, Relaxed);
        if self.signs.tick(now) && self.cubic.window() > INITIAL_WINDOW_BYTES {
            self.cubic.on_congestion_event(now, now, false, 0);
        }
        if let Some(sent) = self.newest_sent.take() {
            self.signs.rtt_bounds[0] = self.signs.rtt_bounds[0].min(sent.elapsed());
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, bytes: u64) {
        if self.signs.lost(bytes, self.cubic.window()) || persistent {
            self.cubic.on_congestion_event(now, sent, persistent, bytes);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.signs.mtu = mtu;
    }

    fn window(&self) -> u64 {
        let bytes = self.cubic.window().min(self.allowed_bytes()).max(2 * self.datagram_bytes);
        bytes + bytes / HEADERS + 2 * u64::from(self.signs.mtu)
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE_WINDOW: u64 = 1 << 20;

    fn signs(least_rtt_ms: u64) -> Signs {
        let mut signs = Signs::new(1500, Instant::now());
        signs.acknowledged(0, Duration::from_millis(least_rtt_ms));
        signs
    }

    /// How many of a thousand losses count, with one in every `period` packets.
    fn counted(signs: &mut Signs, period: u64, rtt_ms: u64, window_bytes: u64) -> usize {
        let counts = |_: &u32| {
            (1..period).for_each(|_| signs.acknowledged(1500, Duration::from_millis(rtt_ms)));
            signs.lost(1500, window_bytes)
        };
        (0..1000).filter(counts).count()
    }

    #[test]
    fn light_loss_counts_only_with_a_queue_of_our_own() {
        let light = |least, rtt, window| counted(&mut signs(least), 100, rtt, window);
        assert_eq!([light(0, 1, LARGE_WINDOW), light(40, 55, LARGE_WINDOW)], [0, 0]);
        assert_eq!([light(0, 5, LARGE_WINDOW), light(40, 65, LARGE_WINDOW)], [1000, 1000]);
        assert_eq!(light(0, 5, 64_000), 0);
    }

    #[test]
    fn a_longer_route_slows_us_down_once_and_is_then_no_queue() {
        let mut signs = signs(0);
        let counts = [(); 3].map(|()| {
            let counted = counted(&mut signs, 100, 20, LARGE_WINDOW);
            (counted, signs.tick(signs.period_began + 2 * RTT_PERIOD))
        });
        assert_eq!(counts, [(1000, false), (1000, true), (0, false)]);
    }

    #[test]
    fn heavy_loss_a_lost_batch_and_a_mark_count_without_a_queue() {
        assert!(counted(&mut signs(0), 20, 0, 3000) > 950);
        assert!(signs(0).lost(64_000, 3000) && signs(0).lost(0, 3000));
    }
}
