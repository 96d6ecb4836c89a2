//! Congestion control: Cubic, told only of the [losses](super::losses) that mean congestion.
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

use super::losses::{Cause, Least, Losses};

/// A small call of any size goes out at once, also in jumbo frames.
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;
/// The bound on the round trip is the least of the last one or two such periods.
const RTT_PERIOD: Duration = Duration::from_secs(2);
/// More than this only waits in the receiver's buffer, unless it travels.
const AMPLE_BYTES: u64 = 2 << 20;
/// The most in flight on any path.
pub const LARGEST_WINDOW_BYTES: u32 = 64 << 20;
/// What travels takes no room in the receiver's buffer, so a long path may hold this much more.
const TRAVELLING_BYTES_A_MICROSECOND: u64 = 1000;
/// This much of a round trip may be spent in the receiver's buffer, and not in travelling.
const HOST_DELAY: Duration = Duration::from_micros(500);

/// quinn sends ten packets at once when it repeats lost ones. With at least so many packets in a
/// second, that burst takes 2 ms.
const PACKETS_A_SECOND: u64 = 5000;
/// A full queue is more likely to drop a packet of many datagrams, which would cost us our share.
const PACKETS_A_WINDOW: u64 = 8;
/// That holds for so long after a loss. A window that small calls never fill would not grow back.
const CONGESTED_TIME: Duration = Duration::from_secs(2);

/// A packet with only a heartbeat, a credit or an acknowledgement is smaller than this.
const HEARTBEAT_BYTES: u64 = 256;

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
    /// The receiver has found that packets which it gave up were only late.
    was_misled: AtomicBool,
    /// The window, over the least round trip.
    bytes_a_second: AtomicU64,
    packet_bytes: AtomicU64,
}

/// Builds the controllers of one connection, and tells them what quinn does not know.
pub struct Congestion {
    /// What the interface takes.
    pub datagram_bytes: u16,
    facts: Arc<Facts>,
    carried_over: Mutex<Option<Box<dyn Controller>>>,
}

impl Congestion {
    pub fn new(datagram_bytes: u16) -> Arc<Self> {
        // Until the receiver has said more, this is what the smallest usual buffer takes.
        let room_bytes = (208 << 10).into();
        let facts =
            Facts { room_bytes, bytes_a_second: u64::MAX.into(), ..Facts::default() }.into();
        Arc::new(Self { datagram_bytes, facts, carried_over: Mutex::default() })
    }

    pub fn set_room(&self, bytes: u32) {
        self.facts.room_bytes.store(bytes, Relaxed);
    }

    pub fn note_reordering(&self) {
        self.facts.was_misled.store(true, Relaxed);
    }

    /// The fastest that the window lets the connection send.
    pub fn bytes_a_second(&self) -> u64 {
        self.facts.bytes_a_second.load(Relaxed)
    }

    /// The largest packet that makes no burst too large for the path.
    pub fn packet_bytes(&self) -> u64 {
        self.facts.packet_bytes.load(Relaxed)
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
        Box::new(Tolerant {
            cubic: slow_start(INITIAL_WINDOW_BYTES, self.datagram_bytes, now),
            losses: Losses::new(mtu, now),
            rtt_bound: Least::new(RTT_PERIOD, now),
            newest: None,
            congested_until: now,
            datagram_bytes: self.datagram_bytes,
            facts: self.facts.clone(),
        })
    }
}

fn slow_start(window_bytes: u64, datagram_bytes: u16, now: Instant) -> Cubic {
    let mut config = CubicConfig::default();
    config.initial_window(window_bytes);
    Cubic::new(Arc::new(config), now, datagram_bytes)
}

/// Returns a time that the path's round trip has not exceeded in the last few seconds.
pub fn rtt_bound(controller: &dyn Controller) -> Option<Duration> {
    controller.clone_box().into_any().downcast::<Tolerant>().ok()?.rtt_bound.get()
}

#[derive(Clone)]
struct Tolerant {
    cubic: Cubic,
    losses: Losses,
    /// By the clock itself. The time that quinn is given is that of the turn's start, so its round
    /// trips are too short if the sidecar has lost its core since.
    rtt_bound: Least,
    /// Of the acknowledgement that is being handled: when its newest packet was sent, and its bytes.
    newest: Option<(Instant, u64)>,
    congested_until: Instant,
    datagram_bytes: u16,
    facts: Arc<Facts>,
}

impl Tolerant {
    fn least_rtt(&self) -> Duration {
        self.rtt_bound.get().unwrap_or_default()
    }

    /// The most that the receiver can take.
    fn allowed_bytes(&self) -> u64 {
        let travel = self.least_rtt().saturating_sub(HOST_DELAY);
        let travelling_bytes = travel.as_micros() as u64 * TRAVELLING_BYTES_A_MICROSECOND;
        let room_bytes = AMPLE_BYTES.min(self.facts.room_bytes.load(Relaxed).into());
        (room_bytes + travelling_bytes).min(LARGEST_WINDOW_BYTES.into())
    }

    fn is_in_slow_start(&self) -> bool {
        self.cubic.metrics().ssthresh == Some(u64::MAX)
    }

    /// Slow start has doubled the window since a lost packet was sent. Cubic would need several
    /// more losses to undo that, and on a long path many seconds to recover from the last of them.
    /// Returns the time until which further losses belong to this one.
    fn undo_overshoot(&mut self, now: Instant) -> Instant {
        let window = self.cubic.window();
        if !(self.is_in_slow_start() && (AMPLE_BYTES..self.allowed_bytes()).contains(&window)) {
            return now;
        }
        self.cubic = slow_start(window / 2, self.datagram_bytes, now);
        // quinn repeats the many lost packets faster than we pace, into a queue that is still full.
        now + 2 * self.least_rtt()
    }

    /// Cubic would take many seconds to win back on a long path what it gave up for nothing.
    fn start_over(&mut self, now: Instant) {
        self.cubic = slow_start(self.cubic.window(), self.datagram_bytes, now);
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
        self.newest = Some((sent, bytes + self.newest.map_or(0, |(_, bytes)| bytes)));
        // The receiver allows no more than this, and a loss must still be able to slow us down.
        let is_idle = app_limited && !self.facts.is_backlogged.load(Relaxed);
        if is_idle || self.cubic.window() > self.allowed_bytes() {
            return;
        }
        let datagrams = bytes.div_ceil(self.datagram_bytes.into());
        for _ in 0..datagrams {
            self.cubic.on_ack(now, sent, bytes / datagrams, false, rtt);
        }
    }

    fn on_end_acks(&mut self, now: Instant, in_flight_bytes: u64, _: bool, _: Option<u64>) {
        let committed_bytes = in_flight_bytes + self.facts.unsent_bytes.load(Relaxed);
        self.facts.committed_bytes.store(committed_bytes, Relaxed);
        if let Some((sent, bytes)) = self.newest.take() {
            self.losses.acknowledged(bytes, now.saturating_duration_since(sent), now);
            self.rtt_bound.add(sent.elapsed(), now);
        }
        if self.facts.was_misled.swap(false, Relaxed) {
            self.start_over(now);
        }
        let bytes_a_second = self.cubic.window() as f64 / self.least_rtt().as_secs_f64();
        self.facts.bytes_a_second.store(bytes_a_second as u64, Relaxed);
        let is_congested = now < self.congested_until
            && !self.is_in_slow_start()
            && self.cubic.window() < self.allowed_bytes();
        let by_window =
            if is_congested { self.cubic.window() / PACKETS_A_WINDOW } else { u64::MAX };
        self.facts
            .packet_bytes
            .store(by_window.min(bytes_a_second as u64 / PACKETS_A_SECOND), Relaxed);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, bytes: u64) {
        // A lost heartbeat says nothing of what the path would carry.
        let is_idle =
            !self.facts.is_backlogged.load(Relaxed) && (1..HEARTBEAT_BYTES).contains(&bytes);
        if is_idle && !persistent {
            return;
        }
        let window = self.cubic.window();
        let cause = self.losses.judge(bytes, window, now);
        match cause {
            Cause::Random if !persistent => {}
            Cause::RandomAllAlong if !persistent => self.start_over(now),
            _ => {
                self.congested_until = now + CONGESTED_TIME;
                let recovery_ends = self.undo_overshoot(now);
                self.cubic.on_congestion_event(recovery_ends, sent, persistent, bytes);
            }
        }
        if self.cubic.window() != window || cause == Cause::RandomAllAlong {
            let (to, age) = (self.cubic.window(), now - sent);
            tracing::debug!(
                ?cause,
                bytes,
                ?age,
                from = window,
                to,
                "a loss has changed the window"
            );
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.losses.mtu = mtu;
    }

    fn window(&self) -> u64 {
        let bytes =
            self.cubic.window().min(self.allowed_bytes()).max(2 * u64::from(self.datagram_bytes));
        bytes + bytes / HEADERS + 2 * u64::from(self.losses.mtu)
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
