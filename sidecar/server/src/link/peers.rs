//! What a lane knows of the other pods, whatever its transport: their keys, the frames that wait
//! for them, and when to dial. `C` is the transport's name for a connection.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_identity::Identity;
use paceline_protocol::{
    insight::LinkState,
    peer::{Body, Frame},
    roster::{PublicKey, Roster},
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{dials::Dials, lane::LinkEvent, outbox::Outbox};

/// How long a handshake may take if it comes from an address that is not on the roster.
const STRANGERS_TIME: Duration = Duration::from_secs(2);
/// The limit on connections whose peer has not proved its key yet. The same number again is
/// reserved for addresses that are on the roster.
pub const UNAUTHENTICATED: usize = 1024;
/// The shortest and the longest pause between attempts. A peer refuses us until it has
/// the roster that names our key.
const REDIAL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// This many refusals go unreported. They take about five seconds, and a roster is rarely that late.
const QUIET_ATTEMPTS: u32 = 16;
/// Control frames stay far below this, unless the peer has stopped reading.
const OUTBOX_BYTES: usize = 1 << 30;
pub const TOO_LONG: &str = "the handshake took too long";
pub const NOT_READING: &str = "its sidecar has stopped reading";

pub struct Peer<C> {
    pub address: SocketAddr,
    pub key: PublicKey,
    pub outbox: Outbox,
    /// The connection that takes the outbox, or our attempt at one.
    pub connection: Option<C>,
    pub failed_attempts: u32,
    /// Why the last attempt failed.
    failure: Option<String>,
}

/// What to do with a peer's connection after a frame has been queued.
pub enum Queued<C> {
    Flush(C),
    /// Close it, for the reason [`NOT_READING`].
    Close(C),
}

pub struct Peers<C> {
    lane: usize,
    pub own_key: PublicKey,
    by_pod: FxHashMap<PodIndex, Peer<C>>,
    by_key: Arc<RwLock<FxHashMap<PublicKey, PodIndex>>>,
    addresses: FxHashSet<IpAddr>,
    pub dials: Dials,
    pub handshake_time: Duration,
    pub events: VecDeque<LinkEvent>,
}

impl<C: Copy> Peers<C> {
    pub fn new(lane: usize, identity: &Identity, handshake_time: Duration) -> Self {
        Self {
            lane,
            own_key: identity.public_key(),
            by_pod: FxHashMap::default(),
            by_key: Arc::default(),
            addresses: FxHashSet::default(),
            dials: Dials::default(),
            handshake_time,
            events: VecDeque::new(),
        }
    }

    /// Returns a function that says whether a key is on the latest roster.
    pub fn trust(&self) -> impl Fn(&PublicKey) -> bool + Send + Sync + use<C> {
        let keys = self.by_key.clone();
        move |key| keys.read().is_ok_and(|keys| keys.contains_key(key))
    }

    pub fn has_room_for(&self, from: SocketAddr, unauthenticated: usize) -> bool {
        unauthenticated < UNAUTHENTICATED * if self.is_listed(from) { 2 } else { 1 }
    }

    fn is_listed(&self, from: SocketAddr) -> bool {
        self.addresses.contains(&from.ip())
    }

    /// How long a handshake from there may take.
    pub fn time_to_accept(&self, from: SocketAddr) -> Duration {
        if self.is_listed(from) { self.handshake_time } else { STRANGERS_TIME }
    }

    /// Returns the pods whose keys have left. They must lose their connections.
    pub fn set_roster(&mut self, roster: &Roster) -> Vec<PodIndex> {
        let members = || roster.members.iter().filter(|member| member.key != self.own_key);
        *self.by_key.write().unwrap_or_else(PoisonError::into_inner) =
            members().map(|member| (member.key, member.index)).collect();
        self.addresses = members().map(|member| member.address).collect();
        let has_left = |pod: &PodIndex, peer: &mut Peer<C>| {
            roster.member(*pod).is_none_or(|member| member.key != peer.key)
        };
        let left = self.by_pod.extract_if(has_left).map(|(pod, _)| pod).collect();
        for member in members() {
            let Some(&port) = member.ports.get(self.lane) else { continue };
            self.by_pod.entry(member.index).or_insert_with(|| Peer {
                address: (member.address, port).into(),
                key: member.key,
                outbox: Outbox::default(),
                connection: None,
                failed_attempts: 0,
                failure: None,
            });
        }
        left
    }

    pub fn get(&mut self, pod: PodIndex) -> Option<&mut Peer<C>> {
        self.by_pod.get_mut(&pod)
    }

    pub fn with_key(&mut self, key: Option<PublicKey>) -> Option<(PodIndex, &mut Peer<C>)> {
        let pod = *self.by_key.read().ok()?.get(&key?)?;
        Some((pod, self.get(pod)?))
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer<C>> {
        self.by_pod.values()
    }

    /// `of_open` describes a connection, if it is open.
    pub fn states(
        &self,
        mut of_open: impl FnMut(C, SocketAddr) -> Option<LinkState>,
    ) -> Vec<LinkState> {
        let state = |(pod, peer): (&PodIndex, &Peer<C>)| {
            let failed =
                || Some(LinkState { failure: Some(peer.failure.clone()?), ..LinkState::default() });
            let open = peer.connection.and_then(|connection| of_open(connection, peer.address));
            Some(LinkState {
                to: *pod,
                ..open.or_else(|| failed().filter(|_| peer.failed_attempts > 0))?
            })
        };
        self.by_pod.iter().filter_map(state).collect()
    }

    pub fn queue(&mut self, to: PodIndex, frame: Frame) -> Option<Queued<C>> {
        let peer = self.by_pod.get_mut(&to)?;
        peer.outbox.push(frame);
        let connection = peer.connection;
        if peer.outbox.control_bytes > OUTBOX_BYTES {
            self.lose_connection(Instant::now(), to, true, NOT_READING);
            return connection.map(Queued::Close);
        }
        if connection.is_none() {
            self.dials.plan(to, Instant::now());
        }
        connection.map(Queued::Flush)
    }

    /// Hands a frame to the engine, or returns true if it says that its connection is to close.
    pub fn deliver(&mut self, from: PodIndex, frame: Frame) -> bool {
        let is_idle = frame.body == Body::Idle;
        if !is_idle {
            self.events.push_back(LinkEvent::Frame(from, frame));
        }
        is_idle
    }

    /// The connection that takes a pod's outbox, or the attempt at one.
    pub fn connection(&self, pod: PodIndex) -> Option<C> {
        self.by_pod.get(&pod)?.connection
    }

    /// Returns a pod whose turn it is to be dialled, and that still has no connection.
    pub fn begin_dial(&mut self, now: Instant) -> Option<PodIndex> {
        loop {
            let pod = self.dials.begin_next(now)?;
            if self.by_pod.get(&pod).is_some_and(|peer| peer.connection.is_none()) {
                return Some(pod);
            }
            self.dials.end(pod);
        }
    }

    /// An idle connection has closed, and has lost no frame. Later frames need a new one.
    pub fn retire_connection(&mut self, now: Instant, pod: PodIndex) {
        let Some(peer) = self.by_pod.get_mut(&pod) else { return };
        (peer.connection, peer.failed_attempts) = (None, 0);
        if !peer.outbox.is_empty() {
            self.dials.plan(pod, now);
        }
    }

    /// If the connection was open, frames may be lost. If not, it is tried again.
    pub fn lose_connection(&mut self, now: Instant, pod: PodIndex, was_open: bool, cause: &str) {
        let Some(peer) = self.by_pod.get_mut(&pod) else { return };
        tracing::debug!(%pod, lane = self.lane, cause, "a connection ended");
        peer.connection = None;
        self.dials.end(pod);
        if was_open {
            // The outbox may start in the middle of a frame.
            peer.outbox = Outbox::default();
            peer.failed_attempts = 0;
            self.report_broken(pod, cause);
        } else if !peer.outbox.is_empty() {
            let pause = REDIAL.0 * (1 << peer.failed_attempts.min(16));
            self.dials.plan(pod, now + pause.min(REDIAL.1));
            peer.failed_attempts = peer.failed_attempts.saturating_add(1);
            peer.failure = Some(cause.into())
                .filter(|_| cause == TOO_LONG || peer.failed_attempts >= QUIET_ATTEMPTS);
            if peer.failed_attempts == QUIET_ATTEMPTS {
                tracing::warn!(%pod, address = %peer.address, lane = self.lane, cause, "cannot connect");
            }
        }
    }

    pub fn report_open(&mut self, pod: PodIndex, round_trip: Duration) {
        self.dials.end(pod);
        if self.lane == 0 {
            self.events.push_back(LinkEvent::Opened(pod, round_trip));
        }
    }

    pub fn report_broken(&mut self, pod: PodIndex, cause: &str) {
        if let Some(&Peer { key, .. }) = self.by_pod.get(&pod) {
            self.events.push_back(LinkEvent::Broken { pod, key, cause: cause.into() });
        }
    }
}
