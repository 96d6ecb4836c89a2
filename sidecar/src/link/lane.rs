//! One lane: quinn's state machines, driven directly over one socket by one thread.
//!
//! A connection opens on first use. Two pods share one, so that acknowledgements ride on data,
//! and it is the one that the lower key dialled. When the higher key dials, that is only a knock:
//! the other side hangs up and dials back.
//!
//! After TLS the side that accepted greets, and the dialler answers. Only the dialler may give up in
//! between, so neither can drop an attempt that the other already takes for an open link.

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_identity::{Identity, SERVER_NAME};
use paceline_protocol::{
    peer::Frame,
    roster::{PublicKey, Roster},
};
use quinn_proto::{ConnectionHandle, DatagramEvent, EcnCodepoint, Endpoint, Event, Incoming};
use rustc_hash::FxHashMap;
use rustix::event::PollFd;

use super::{
    LinkEvent,
    connection::{Connection, Outbox},
    quic::Settings,
    socket::Socket,
};

/// Batches read, and batches sent on each connection, before the caller gets a turn.
const BURST: usize = 4;
/// An attempt to connect is given up after this, and made again if there is something to send.
const HANDSHAKE_TIME: Duration = Duration::from_secs(2);
/// Between attempts. A peer refuses us until it has the roster that names our key.
const REDIAL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// Connections whose peer is not known yet.
const STRANGERS: usize = 1024;
/// Control frames stay far below this, unless the peer has stopped reading.
const OUTBOX_BYTES: usize = 1 << 30;

struct Peer {
    address: SocketAddr,
    key: PublicKey,
    outbox: Outbox,
    /// The connection in use, or our attempt at one.
    connection: Option<ConnectionHandle>,
    failed_attempts: u32,
}

impl Peer {
    fn broken(&self, pod: PodIndex, cause: &str) -> LinkEvent {
        LinkEvent::Broken { pod, key: self.key, cause: cause.into() }
    }
}

pub struct Lane {
    index: usize,
    socket: Socket,
    settings: Settings,
    endpoint: Endpoint,
    peers: FxHashMap<PodIndex, Peer>,
    connections: FxHashMap<ConnectionHandle, Connection>,
    dials: FxHashMap<PodIndex, Instant>,
    events: VecDeque<LinkEvent>,
    /// Connections to look at, kept here so that a turn allocates nothing.
    due: Vec<ConnectionHandle>,
}

impl Lane {
    pub fn bind(address: IpAddr, index: usize, identity: Identity) -> io::Result<Self> {
        let settings = Settings::new(identity);
        let (socket, endpoint) = (Socket::bind(address)?, settings.endpoint());
        let (peers, connections, dials, events, due) = Default::default();
        Ok(Self { index, socket, settings, endpoint, peers, connections, dials, events, due })
    }

    pub fn port(&self) -> u16 {
        self.socket.port
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        self.socket.descriptor()
    }

    #[cfg(test)]
    pub fn failed_attempts(&self, pod: PodIndex) -> u32 {
        self.peers[&pod].failed_attempts
    }

    pub fn next_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.connections
            .values()
            .filter_map(|connection| connection.timer)
            .chain(self.dials.values().copied())
            .min()
    }

    /// A key that has left the roster loses its connection, and cannot make another.
    pub fn set_roster(&mut self, roster: &Roster) {
        let own = self.settings.own_key();
        let members = || roster.members.iter().filter(|member| member.key != own);
        self.settings.trust(members().map(|member| member.key));
        self.peers
            .retain(|pod, peer| roster.member(*pod).is_some_and(|member| member.key == peer.key));
        for connection in self.connections.values_mut() {
            if connection.pod.is_some_and(|pod| !self.peers.contains_key(&pod)) {
                connection.close(Instant::now(), "the job went on without you");
            }
        }
        for (member, port) in
            members().filter_map(|member| Some((member, *member.ports.get(self.index)?)))
        {
            let (address, key) = ((member.address, port).into(), member.key);
            let peer = || Peer {
                address,
                key,
                outbox: Outbox::default(),
                connection: None,
                failed_attempts: 0,
            };
            self.peers.entry(member.index).or_insert_with(peer);
        }
    }

    pub fn send(&mut self, to: PodIndex, frame: Frame) {
        let Some(peer) = self.peers.get_mut(&to) else { return };
        peer.outbox.push(frame);
        if peer.outbox.control_bytes() > OUTBOX_BYTES {
            peer.outbox = Outbox::default();
            let cause = "its sidecar has stopped reading";
            let handle = peer.connection.take();
            handle
                .and_then(|handle| self.connections.get_mut(&handle))
                .into_iter()
                .for_each(|c| c.close(Instant::now(), cause));
            return self.events.push_back(peer.broken(to, cause));
        }
        match peer.connection.and_then(|handle| self.connections.get_mut(&handle)) {
            Some(connection) => connection.dirty = true,
            None => drop(self.dials.entry(to).or_insert_with(Instant::now)),
        }
    }

    pub fn receive(&mut self, now: Instant) -> bool {
        let mut batches = 0;
        // A whole frame is worth more than one more look at the socket.
        while batches < BURST
            && self.events.is_empty()
            && let Some((meta, mut batch)) = self.socket.receive()
        {
            batches += 1;
            let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
            let mut reply = Vec::new();
            while !batch.is_empty() {
                let datagram = batch.split_to(meta.stride.clamp(1, batch.len()));
                reply.clear();
                match self.endpoint.handle(now, meta.addr, meta.dst_ip, ecn, datagram, &mut reply) {
                    Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                        if let Some(connection) = self.connections.get_mut(&handle) {
                            connection.quic.handle_event(event);
                            if !std::mem::replace(&mut connection.unread, true) {
                                self.due.push(handle);
                            }
                        }
                    }
                    Some(DatagramEvent::NewConnection(incoming)) => self.accept(now, incoming),
                    Some(DatagramEvent::Response(transmit)) => {
                        drop(self.socket.try_send(&transmit, &reply))
                    }
                    None => {}
                }
            }
            while let Some(handle) = self.due.pop() {
                self.attend(now, handle);
            }
        }
        batches > 0
    }

    fn accept(&mut self, now: Instant, incoming: Incoming) {
        let from = incoming.remote_address();
        if self.connections.values().filter(|connection| connection.pod.is_none()).count()
            >= STRANGERS
        {
            return self.endpoint.ignore(incoming);
        }
        let mut reply = Vec::new();
        match self.endpoint.accept(incoming, now, &mut reply, Some(self.settings.server(from))) {
            Ok((handle, quic)) => {
                drop(self.connections.insert(handle, Connection::new(quic, None, now)))
            }
            Err(error) => {
                tracing::debug!(%from, cause = %error.cause, "refused a connection");
                error
                    .response
                    .iter()
                    .for_each(|transmit| drop(self.socket.try_send(transmit, &reply)));
            }
        }
    }

    fn dial(&mut self, now: Instant, pod: PodIndex) {
        let Some(peer) = self.peers.get_mut(&pod).filter(|peer| peer.connection.is_none()) else {
            return;
        };
        match self.endpoint.connect(
            now,
            self.settings.client(peer.address, peer.key),
            peer.address,
            SERVER_NAME,
        ) {
            Ok((handle, quic)) => {
                peer.connection = Some(handle);
                self.connections.insert(handle, Connection::new(quic, Some(pod), now));
            }
            Err(error) => {
                peer.outbox = Outbox::default();
                self.events
                    .push_back(peer.broken(pod, &format!("cannot dial {}: {error}", peer.address)));
            }
        }
    }

    /// Takes a connection's events and frames.
    fn attend(&mut self, now: Instant, handle: ConnectionHandle) {
        let mut lost = None;
        while let Some(event) =
            self.connections.get_mut(&handle).and_then(|connection| connection.quic.poll())
        {
            match event {
                Event::Connected => self.connected(now, handle),
                Event::ConnectionLost { reason } => {
                    lost = Some(format!("its connection ended ({reason})"))
                }
                _ => {}
            }
        }
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        connection.dirty = true;
        // Frames that came before a close still count.
        if std::mem::take(&mut connection.unread)
            && let Some(pod) = connection.pod
            && let Err(malformed) =
                connection.read(|frame| self.events.push_back(LinkEvent::Frame(pod, frame)))
        {
            // Even if the preamble was at fault, trying again would not help.
            connection.open = true;
            lost = Some(format!("its sidecar sent {malformed}"));
        }
        if let Some(cause) = lost {
            self.hang_up(now, handle, &cause);
        }
    }

    fn connected(&mut self, now: Instant, handle: ConnectionHandle) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        let (own, key) = (self.settings.own_key(), connection.peer_key());
        let Some((&pod, peer)) = self.peers.iter_mut().find(|(_, peer)| Some(peer.key) == key)
        else {
            return self.hang_up(now, handle, "unknown key");
        };
        if connection.quic.side().is_client() {
            // The other side will greet, or hang up if this is a knock.
            return;
        }
        if own < peer.key {
            connection.close(now, "dialling back");
            return self.dial(now, pod);
        }
        if let Err(malformed) = connection.greet() {
            return self.hang_up(now, handle, &malformed.0);
        }
        connection.pod = Some(pod);
        if let Some(old) = peer.connection {
            self.hang_up(now, old, "it made a new connection");
        }
        self.peers.entry(pod).and_modify(|peer| peer.connection = Some(handle));
    }

    fn hang_up(&mut self, now: Instant, handle: ConnectionHandle, cause: &str) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        let (pod, was_open) = (connection.pod, connection.open);
        connection.close(now, cause);
        let Some((pod, peer)) = pod.and_then(|pod| Some((pod, self.peers.get_mut(&pod)?))) else {
            return;
        };
        tracing::debug!(%pod, lane = self.index, cause, "a connection ended");
        peer.connection = None;
        if was_open {
            // The outbox may start in the middle of a frame.
            (peer.outbox, peer.failed_attempts) = (Outbox::default(), 0);
            self.events.push_back(peer.broken(pod, cause));
        } else if !peer.outbox.is_empty() {
            self.dials
                .insert(pod, now + (REDIAL.0 * (1 << peer.failed_attempts.min(16))).min(REDIAL.1));
            peer.failed_attempts = peer.failed_attempts.saturating_add(1);
        }
    }

    pub fn transmit(&mut self, now: Instant) -> bool {
        while let Some(pod) = self.dials.iter().find(|(_, at)| **at <= now).map(|(pod, _)| *pod) {
            self.dials.remove(&pod);
            self.dial(now, pod);
        }
        let is_due = |connection: &Connection| {
            connection.dirty || connection.timer.is_some_and(|at| at <= now)
        };
        self.due
            .extend(self.connections.iter().filter(|(_, c)| is_due(c)).map(|(handle, _)| *handle));
        self.socket.is_ready();
        let mut sent = false;
        while let Some(handle) = self.due.pop() {
            self.run_timers(now, handle);
            sent |= self.flush(now, handle);
        }
        sent || !self.events.is_empty()
    }

    fn run_timers(&mut self, now: Instant, handle: ConnectionHandle) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        if connection.timer.is_some_and(|at| at <= now) {
            connection.quic.handle_timeout(now);
            if handshake_deadline(connection).is_some_and(|at| at <= now) {
                self.hang_up(now, handle, "the handshake took too long");
            }
            self.attend(now, handle);
        }
    }

    fn flush(&mut self, now: Instant, handle: ConnectionHandle) -> bool {
        let Some(connection) = self.connections.get_mut(&handle) else { return false };
        while let Some(event) = connection.quic.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(handle, event) {
                connection.quic.handle_event(answer);
            }
        }
        if connection.quic.is_drained() {
            self.connections.remove(&handle);
            return false;
        }
        if let Some(peer) =
            connection.pod.filter(|_| connection.open).and_then(|pod| self.peers.get_mut(&pod))
        {
            connection.write(&mut peer.outbox);
        }
        let mut batches = 0;
        connection.dirty = true;
        while connection.dirty && batches < BURST && self.socket.is_ready() {
            let datagrams = self.socket.batch(connection.quic.current_mtu());
            connection.dirty =
                self.socket.send(|buffer| connection.quic.poll_transmit(now, datagrams, buffer));
            batches += usize::from(connection.dirty);
        }
        connection.timer =
            connection.quic.poll_timeout().into_iter().chain(handshake_deadline(connection)).min();
        batches > 0
    }

    /// Waits until every peer has what was sent to it, or until the deadline, and hangs up.
    pub fn close(mut self, deadline: Instant) {
        while Instant::now() < deadline && !self.is_delivered() {
            let busy = self.receive(Instant::now()) | self.transmit(Instant::now());
            self.events.clear();
            if !busy {
                let timer = self.next_timer().map_or(deadline, |at| at.min(deadline));
                crate::queue::wait(&mut [self.descriptor()], Some(timer));
            }
        }
        let now = Instant::now();
        self.dials.clear();
        self.connections
            .values_mut()
            .for_each(|connection| connection.close(now, "its sidecar stopped"));
        self.transmit(now);
    }

    fn is_delivered(&mut self) -> bool {
        let mut delivered = true;
        for peer in self.peers.values() {
            let connection = peer.connection.and_then(|handle| self.connections.get_mut(&handle));
            delivered &= peer.outbox.is_empty()
                && connection.filter(|c| c.open).is_none_or(Connection::finish);
        }
        delivered
    }
}

fn handshake_deadline(connection: &Connection) -> Option<Instant> {
    let has_greeted = connection.quic.side().is_server() && connection.pod.is_some();
    let may_give_up = !connection.open && !has_greeted && !connection.quic.is_closed();
    may_give_up.then(|| connection.started + HANDSHAKE_TIME)
}
