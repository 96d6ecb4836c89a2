//! A QUIC lane: quinn's state machines, driven directly over one socket by one thread.
//!
//! A connection opens on first use. Two pods share one, so that acknowledgements ride on data,
//! and it is the one that the lower key dialled. When the higher key dials, the other side hangs up
//! and dials back.
//!
//! After the TLS handshake, the side that accepted sends its preamble, and the dialler answers with
//! its own. Only the dialler may give up between the two, so neither side can drop an attempt that
//! the other already treats as an open link.
//!
//! quinn's cost is for each packet, so it is made to build packets of up to 64 KB. `path` carries
//! them as datagrams that fit the network.

mod congestion;
mod connection;
pub mod fragments;
mod gaps;
mod gauge;
mod losses;
mod numbering;
mod pacer;
mod packet_size;
mod path;
mod path_mtu;
mod resequencer;
mod room;
mod settings;
mod socket;

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use bytes::BytesMut;
use paceline_core::PodIndex;
use paceline_identity::{Identity, SERVER_NAME};
use paceline_protocol::{insight::LinkState, peer::Frame, roster::Roster};
use quinn_proto::{ConnectionHandle, DatagramEvent, EcnCodepoint, Endpoint, Event, Incoming};
use quinn_udp::RecvMeta;
use rustc_hash::FxHashMap;
use rustix::event::PollFd;

pub use self::socket::route;
use self::{
    connection::Connection,
    fragments::{Datagram, MIN_DATAGRAM_BYTES, Reassembly, Token},
    numbering::{LONG_HEADER, Number},
    path::Note,
    room::Room,
    settings::Settings,
    socket::Socket,
};
use super::{
    lane::{Lane, LinkEvent, idle_frame},
    peers::{NOT_READING, Peers, Queued, TOO_LONG},
};

/// Batches sent on each connection before the caller gets a turn.
const BURST: usize = 8;
/// Small datagrams, or as many bytes, read before the caller gets a turn. Without GRO, a count of
/// batches would have us acknowledge every few packets.
const BURST_DATAGRAMS: usize = 200;

pub struct QuicLane {
    socket: Socket,
    settings: Settings,
    endpoint: Endpoint,
    peers: Peers<ConnectionHandle>,
    connections: FxHashMap<ConnectionHandle, Connection>,
    /// Finds the connection of a datagram that is not a whole packet.
    tokens: FxHashMap<(SocketAddr, Token), ConnectionHandle>,
    reassembly: Reassembly<ConnectionHandle>,
    room: Room,
    /// Attempts to connect that wait for their turn.
    incoming: VecDeque<Incoming>,
    /// Connections to look at, kept here so that a turn allocates nothing.
    due: Vec<ConnectionHandle>,
}

impl Lane for QuicLane {
    fn port(&self) -> u16 {
        self.socket.port
    }

    fn set_roster(&mut self, roster: &Roster) {
        let left = self.peers.set_roster(roster);
        for connection in self.connections.values_mut() {
            if connection.pod.is_some_and(|pod| left.contains(&pod)) {
                connection.close(Instant::now(), "the job went on without you");
            }
        }
    }

    fn send(&mut self, to: PodIndex, frame: Frame) {
        let Some(queued) = self.peers.queue(to, frame) else { return };
        let (Queued::Flush(handle) | Queued::Close(handle)) = queued;
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        match queued {
            Queued::Flush(_) => connection.dirty = true,
            Queued::Close(_) => connection.close(Instant::now(), NOT_READING),
        }
    }

    fn retire(&mut self, to: PodIndex) {
        let connection = self.peers.connection(to).and_then(|id| self.connections.get_mut(&id));
        if let Some(connection) = connection.filter(|c| c.open && !c.is_retiring) {
            connection.is_retiring = true;
            self.send(to, idle_frame());
        }
    }

    fn receive(&mut self, now: Instant) -> bool {
        let mut datagrams = 0;
        // Reading stops as soon as a frame is complete, so that the engine gets it without delay.
        while datagrams < BURST_DATAGRAMS
            && self.peers.events.is_empty()
            && let Some((meta, mut batch)) = self.socket.receive()
        {
            datagrams += 1.max(batch.len() / MIN_DATAGRAM_BYTES as usize);
            // A reply to port 0 fails with an error that quinn takes for the end of GSO.
            while !batch.is_empty() && meta.addr.port() != 0 {
                if let Some((packet, ecn)) = self.take_packet(&meta, &mut batch) {
                    self.handle_packet(now, &meta, packet, ecn);
                }
            }
            while let Some(handle) = self.due.pop() {
                self.attend(now, handle);
            }
        }
        self.room.share(self.connections.values_mut(), now);
        // A handshake takes as long as many packets do, so open connections are served in between.
        let incoming = self.incoming.pop_front();
        incoming.map(|incoming| self.accept(now, incoming)).is_some() || datagrams > 0
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        self.peers.events.pop_front()
    }

    fn transmit(&mut self, now: Instant) -> bool {
        while let Some(pod) = self.peers.begin_dial(now) {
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
        sent || !self.peers.events.is_empty()
    }

    fn next_timer(&self) -> Option<Instant> {
        let timers = self.connections.values().filter_map(|connection| connection.timer);
        timers.chain(self.peers.dials.next_at()).min()
    }

    fn descriptor(&self) -> PollFd<'_> {
        self.socket.descriptor()
    }

    fn finish(&mut self) -> bool {
        let mut delivered = true;
        for peer in self.peers.all() {
            let connection = peer.connection.and_then(|handle| self.connections.get_mut(&handle));
            delivered &= peer.outbox.is_empty()
                && connection.filter(|c| c.open).is_none_or(Connection::finish);
        }
        delivered
    }

    fn hang_up_all(&mut self) {
        let now = Instant::now();
        self.peers.dials.clear();
        self.connections
            .values_mut()
            .for_each(|connection| connection.close(now, "its sidecar stopped"));
        self.transmit(now);
    }

    fn states(&mut self) -> Vec<LinkState> {
        self.peers.states(|handle, address| {
            Some(self.connections.get(&handle).filter(|connection| connection.open)?.state(address))
        })
    }

    fn udp(&self) -> Option<(bool, usize, usize)> {
        Some((self.socket.has_offload(), self.socket.buffer_bytes.0, self.socket.buffer_bytes.1))
    }

    #[cfg(test)]
    fn failed_attempts(&mut self, pod: PodIndex) -> Option<u32> {
        self.peers.get(pod).map(|peer| peer.failed_attempts)
    }
}

impl QuicLane {
    pub fn bind(
        address: IpAddr,
        identity: &Identity,
        peers: Peers<ConnectionHandle>,
        buffer_bytes: usize,
    ) -> io::Result<Self> {
        let socket = Socket::bind(address, buffer_bytes)?;
        let settings = Settings::new(identity, peers.trust());
        let endpoint = settings.endpoint();
        Ok(Self {
            room: Room::new(socket.buffer_bytes.0),
            socket,
            settings,
            endpoint,
            peers,
            connections: FxHashMap::default(),
            tokens: FxHashMap::default(),
            reassembly: Reassembly::default(),
            incoming: VecDeque::new(),
            due: Vec::new(),
        })
    }

    /// Takes one datagram or a whole run from a batch. Returns the packet that this completes.
    fn take_packet(
        &mut self,
        meta: &RecvMeta,
        batch: &mut BytesMut,
    ) -> Option<(BytesMut, Option<EcnCodepoint>)> {
        let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        let len = meta.stride.clamp(1, batch.len());
        let kind = Datagram::classify(&batch[..len]);
        if let Datagram::Fragment(header) = &kind
            && let Some(packet) = header.run.take_whole(batch)
        {
            return Some((packet, ecn));
        }
        let datagram = batch.split_to(len);
        match kind {
            Datagram::Packet => Some((datagram, ecn)),
            Datagram::Fragment(header) => {
                let sender = *self.tokens.get(&(meta.addr, header.run.token))?;
                let congested = Some(EcnCodepoint::Ce);
                let (packet, is_marked) =
                    self.reassembly.add(sender, header, &datagram, ecn == congested)?;
                Some((packet, if is_marked { congested } else { ecn }))
            }
            Datagram::Probe(token) => {
                let connection = self.connections.get_mut(self.tokens.get(&(meta.addr, token))?)?;
                Note::Probed(len.try_into().ok()?).send(&mut connection.quic);
                connection.dirty = true;
                None
            }
            Datagram::Invalid => None,
        }
    }

    fn handle_packet(
        &mut self,
        now: Instant,
        meta: &RecvMeta,
        mut packet: BytesMut,
        ecn: Option<EcnCodepoint>,
    ) {
        // quinn keeps parts of an unauthenticated handshake. Without this copy, each part would
        // keep a whole batch's buffer alive.
        if packet[0] & LONG_HEADER != 0 {
            packet = packet[..].into();
        }
        let (number, mut reply) = (Number::take(&mut packet), Vec::new());
        match self.endpoint.handle(now, meta.addr, meta.dst_ip, ecn, packet, &mut reply) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if let Some(connection) = self.connections.get_mut(&handle) {
                    connection.take_packet(number, event, now);
                    if !std::mem::replace(&mut connection.unread, true) {
                        self.due.push(handle);
                    }
                }
            }
            Some(DatagramEvent::NewConnection(incoming)) => self.admit(incoming),
            Some(DatagramEvent::Response(transmit)) => {
                drop(self.socket.try_send(&transmit, &reply))
            }
            None => {}
        }
    }

    fn admit(&mut self, incoming: Incoming) {
        let accepted = self.connections.values().filter(|connection| connection.pod.is_none());
        if self
            .peers
            .has_room_for(incoming.remote_address(), accepted.count() + self.incoming.len())
        {
            self.incoming.push_back(incoming);
        } else {
            self.endpoint.ignore(incoming);
        }
    }

    fn accept(&mut self, now: Instant, incoming: Incoming) {
        let from = incoming.remote_address();
        let mut reply = Vec::new();
        let congestion = settings::congestion(from);
        let config = self.settings.server(&congestion);
        match self.endpoint.accept(incoming, now, &mut reply, Some(config)) {
            Ok((handle, quic)) => {
                let time = self.peers.time_to_accept(from);
                self.connections.insert(handle, Connection::new(quic, congestion, None, now, time));
            }
            Err(error) => {
                tracing::debug!(%from, cause = %error.cause, "refused a connection");
                if let Some(transmit) = &error.response {
                    let _ = self.socket.try_send(transmit, &reply);
                }
            }
        }
    }

    fn dial(&mut self, now: Instant, pod: PodIndex) {
        let Some(peer) = self.peers.get(pod).filter(|peer| peer.connection.is_none()) else {
            return;
        };
        if let Some(cause) = settings::why_too_narrow(peer.address) {
            return self.peers.lose_connection(now, pod, true, &cause);
        }
        let congestion = settings::congestion(peer.address);
        let config = self.settings.client(&congestion, peer.key);
        match self.endpoint.connect(now, config, peer.address, SERVER_NAME) {
            Ok((handle, quic)) => {
                peer.connection = Some(handle);
                let time = self.peers.handshake_time;
                let connection = Connection::new(quic, congestion, Some(pod), now, time);
                self.connections.insert(handle, connection);
            }
            Err(error) => {
                let cause = format!("cannot dial {}: {error}", peer.address);
                self.peers.lose_connection(now, pod, true, &cause);
            }
        }
    }

    /// Takes a connection's events and frames.
    fn attend(&mut self, now: Instant, handle: ConnectionHandle) {
        if let Some(connection) = self.connections.get_mut(&handle) {
            connection.release_packets(now);
        }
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
        connection.path.observe(&mut connection.quic, &self.socket, now);
        // Frames that came before a close still count.
        if std::mem::take(&mut connection.unread)
            && let Some(pod) = connection.pod
        {
            let (was_open, mut is_idle) = (connection.open, false);
            let result = connection.read(|frame| is_idle |= self.peers.deliver(pod, frame));
            connection.is_retiring |= is_idle;
            if connection.open && !was_open {
                self.peers.report_open(pod, connection.quic.rtt());
            }
            match result {
                Ok(true) => self.room.note_chunk(connection, now),
                Ok(false) => {}
                Err(malformed) => {
                    // Even if the preamble was at fault, trying again would not help.
                    connection.open = true;
                    lost = Some(format!("its sidecar sent {malformed}"));
                }
            }
        }
        if let Some(cause) = lost {
            self.hang_up(now, handle, &cause);
        }
    }

    fn connected(&mut self, now: Instant, handle: ConnectionHandle) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        let own = self.peers.own_key;
        let Some((pod, peer)) = self.peers.with_key(connection.peer_key()) else {
            return self.hang_up(now, handle, "unknown key");
        };
        let quic = &connection.quic;
        let token = path::token(quic, !quic.side());
        self.tokens.extend(token.map(|token| ((quic.remote_address(), token), handle)));
        if connection.quic.side().is_client() {
            // The other side will send its preamble, or hang up and dial back.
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
        if let Some(peer) = self.peers.get(pod) {
            peer.connection = Some(handle);
        }
    }

    fn hang_up(&mut self, now: Instant, handle: ConnectionHandle, cause: &str) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        match connection.pod {
            Some(pod) if connection.has_retired() => self.peers.retire_connection(now, pod),
            Some(pod) => self.peers.lose_connection(now, pod, connection.open, cause),
            None => {}
        }
        connection.close(now, cause);
    }

    fn run_timers(&mut self, now: Instant, handle: ConnectionHandle) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        if connection.timer.is_some_and(|at| at <= now) {
            connection.handle_timeout(now);
            if handshake_deadline(connection).is_some_and(|at| at <= now) {
                self.hang_up(now, handle, TOO_LONG);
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
            self.tokens.retain(|_, other| *other != handle);
            return false;
        }
        if let Some(peer) =
            connection.pod.filter(|_| connection.open).and_then(|pod| self.peers.get(pod))
        {
            connection.write(&mut peer.outbox, now);
        }
        if let Some(pod) = connection.pod.filter(|_| connection.has_retired())
            && connection.finish()
        {
            self.peers.retire_connection(now, pod);
            connection.close(now, "idle");
        }
        if connection.acknowledge_by.is_some_and(|at| at <= now) {
            // quinn adds an acknowledgement to whatever it sends.
            connection.quic.ping();
            connection.acknowledge_by = None;
        }
        let mut batches = 0;
        connection.dirty = true;
        while connection.dirty && batches < BURST && self.socket.is_ready() {
            connection.dirty =
                connection.path.transmit(&mut connection.quic, &mut self.socket, now);
            batches += usize::from(connection.dirty);
        }
        if batches > 0 {
            connection.last_sent = now;
            connection.acknowledge_by = None;
        }
        let timers = [
            connection.next_timeout(),
            // A probe that waits for the socket goes out once that has room.
            connection.path.next_timer().filter(|_| self.socket.is_ready()),
            connection.acknowledge_by,
            connection.resequencer.due(),
            connection.pacer.take_timer(),
            handshake_deadline(connection),
        ];
        connection.timer = timers.into_iter().flatten().min();
        batches > 0
    }
}

fn handshake_deadline(connection: &Connection) -> Option<Instant> {
    let has_greeted = connection.quic.side().is_server() && connection.pod.is_some();
    let may_give_up = !connection.open && !has_greeted && !connection.quic.is_closed();
    may_give_up.then_some(connection.deadline)
}
