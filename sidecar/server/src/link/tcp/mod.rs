//! A TCP lane, for networks that block UDP, and without encryption for speed.
//!
//! Frames flow only from the side that dialled, so two pods that dial at once need not agree on
//! anything. The side that accepted sends its preamble once TLS has proved the dialler's key, and
//! the dialler answers with its own. Only the dialler may give up between the two.

mod connection;
mod info;

use std::{
    io,
    mem::MaybeUninit,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_identity::{Identity, SERVER_NAME};
use paceline_protocol::{
    insight::LinkState,
    peer::Frame,
    roster::{PublicKey, Roster},
};
use rustc_hash::FxHashMap;
use rustix::{
    event::{
        PollFd, PollFlags, Timespec,
        epoll::{self, EventData, EventFlags},
    },
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType},
};
use rustls::{ClientConnection, ServerConfig, ServerConnection};

use self::connection::{Connection, Ended};
use super::{
    lane::{Lane, LinkEvent, idle_frame},
    peers::{NOT_READING, Peers, Queued, TOO_LONG, UNAUTHENTICATED},
};

const LISTENER: u64 = 0;
/// The listener is edge-triggered, so that it does not keep the thread awake when it cannot accept.
const LISTENING: EventFlags = EventFlags::IN.union(EventFlags::ET);
/// How many connections are read or accepted before the caller gets a turn.
const BURST: usize = 16;

pub struct TcpLane {
    identity: Identity,
    plain: bool,
    server: Arc<ServerConfig>,
    listener: TcpListener,
    port: u16,
    epoll: OwnedFd,
    peers: Peers<u64>,
    connections: FxHashMap<u64, Connection>,
    last_id: u64,
    /// Connections that may have something to write.
    due: Vec<u64>,
    /// The deadline of each handshake that this side may still give up.
    deadlines: FxHashMap<u64, Instant>,
    scratch: Vec<u8>,
}

/// Two sidecars with different transports refuse each other in the handshake.
fn alpn(plain: bool) -> Vec<Vec<u8>> {
    vec![if plain { "paceline-plain" } else { "paceline" }.into()]
}

impl Lane for TcpLane {
    fn port(&self) -> u16 {
        self.port
    }

    fn set_roster(&mut self, roster: &Roster) {
        let left = self.peers.set_roster(roster);
        self.connections
            .retain(|_, connection| connection.pod.is_none_or(|pod| !left.contains(&pod)));
    }

    fn send(&mut self, to: PodIndex, frame: Frame) {
        match self.peers.queue(to, frame) {
            Some(Queued::Flush(id)) if self.due.last() != Some(&id) => self.due.push(id),
            Some(Queued::Close(id)) => self.hang_up(Instant::now(), id, NOT_READING),
            _ => {}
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
        let mut space = [MaybeUninit::uninit(); BURST];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return false;
        };
        for &epoll::Event { flags, data } in &*ready {
            match data.u64() {
                LISTENER => self.accept(now),
                id if flags == EventFlags::OUT => self.due.push(id),
                id => {
                    self.due.push(id);
                    if let Err(Ended(cause)) = self.read(now, id) {
                        self.hang_up(now, id, &cause);
                    }
                }
            }
        }
        !ready.is_empty()
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        self.peers.events.pop_front()
    }

    fn transmit(&mut self, now: Instant) -> bool {
        while let Some((id, _)) = { self.deadlines.extract_if(|_, at| *at <= now).next() } {
            self.hang_up(now, id, TOO_LONG);
        }
        while let Some(pod) = self.peers.begin_dial(now) {
            self.dial(now, pod);
        }
        let any = !self.due.is_empty();
        while let Some(id) = self.due.pop() {
            if let Err(Ended(cause)) = self.write(id) {
                self.hang_up(now, id, &cause);
            }
        }
        any || !self.peers.events.is_empty()
    }

    fn next_timer(&self) -> Option<Instant> {
        self.deadlines.values().copied().chain(self.peers.dials.next_at()).min()
    }

    fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(&self.epoll, PollFlags::IN)
    }

    /// A peer hangs up when it has read to the end.
    fn finish(&mut self) -> bool {
        let mut delivered = true;
        for peer in self.peers.all() {
            let connection = peer.connection.and_then(|id| self.connections.get(&id));
            let connection = connection.filter(|connection| connection.open);
            if let Some(connection) = connection.filter(|_| peer.outbox.is_empty()) {
                connection.finish();
            }
            delivered &= peer.outbox.is_empty() && connection.is_none();
        }
        delivered
    }

    fn hang_up_all(&mut self) {
        self.connections.clear();
    }

    fn states(&mut self) -> Vec<LinkState> {
        self.peers.states(|id, _| info::read(&self.connections.get(&id).filter(|c| c.open)?.stream))
    }

    #[cfg(test)]
    fn failed_attempts(&mut self, pod: PodIndex) -> Option<u32> {
        self.peers.get(pod).map(|peer| peer.failed_attempts)
    }
}

impl TcpLane {
    pub fn bind(
        address: IpAddr,
        identity: &Identity,
        peers: Peers<u64>,
        plain: bool,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((address, 0))?;
        listener.set_nonblocking(true)?;
        net::listen(&listener, UNAUTHENTICATED as i32)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), LISTENING)?;
        let mut server = identity.server(peers.trust());
        server.alpn_protocols = alpn(plain);
        Ok(Self {
            identity: identity.clone(),
            plain,
            server: server.into(),
            port: listener.local_addr()?.port(),
            listener,
            epoll,
            peers,
            connections: FxHashMap::default(),
            last_id: LISTENER,
            due: Vec::new(),
            deadlines: FxHashMap::default(),
            scratch: Vec::new(),
        })
    }

    fn add(
        &mut self,
        deadline: Instant,
        stream: TcpStream,
        tls: rustls::Connection,
        pod: Option<PodIndex>,
    ) -> io::Result<u64> {
        self.last_id += 1;
        let id = self.last_id;
        epoll::add(&self.epoll, &stream, EventData::new_u64(id), EventFlags::IN)?;
        self.connections.insert(id, Connection::new(stream, tls, self.plain, pod)?);
        self.deadlines.insert(id, deadline);
        self.due.push(id);
        Ok(id)
    }

    fn accept(&mut self, now: Instant) {
        for _ in 0..BURST {
            let Ok((stream, from)) = self.listener.accept() else { return };
            let unauthenticated =
                self.connections.values().filter(|c| !c.open && !c.dialled).count();
            let deadline = now + self.peers.time_to_accept(from);
            if self.peers.has_room_for(from, unauthenticated)
                && let Err(error) = ServerConnection::new(self.server.clone())
                    .map_err(io::Error::other)
                    .and_then(|tls| self.add(deadline, stream, tls.into(), None))
            {
                tracing::warn!(%from, %error, "cannot accept a connection");
            }
        }
        // This makes a new edge if more are waiting.
        let _ = epoll::modify(&self.epoll, &self.listener, EventData::new_u64(LISTENER), LISTENING);
    }

    fn dial(&mut self, now: Instant, pod: PodIndex) {
        let Some(peer) = self.peers.get(pod) else { return };
        let (address, key) = (peer.address, peer.key);
        let deadline = now + self.peers.handshake_time;
        match self
            .connect(address, key)
            .and_then(|(to, tls)| self.add(deadline, to, tls, Some(pod)))
        {
            Ok(id) => {
                if let Some(peer) = self.peers.get(pod) {
                    peer.connection = Some(id);
                }
            }
            Err(error) => self.peers.lose_connection(
                now,
                pod,
                false,
                &format!("cannot dial {address}: {error}"),
            ),
        }
    }

    fn connect(
        &self,
        to: SocketAddr,
        key: PublicKey,
    ) -> io::Result<(TcpStream, rustls::Connection)> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        net::bind(&socket, &SocketAddr::new(self.listener.local_addr()?.ip(), 0))?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        let mut config = self.identity.client(key);
        config.alpn_protocols = alpn(self.plain);
        let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
        let tls = ClientConnection::new(config.into(), name).map_err(io::Error::other)?;
        Ok((socket.into(), tls.into()))
    }

    fn read(&mut self, now: Instant, id: u64) -> Result<(), Ended> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        let was_open = connection.open;
        let pod = connection.pod;
        let mut is_idle = false;
        let result = connection.read(&mut self.scratch, &mut |frame| {
            is_idle |= pod.is_some_and(|pod| self.peers.deliver(pod, frame));
        });
        connection.is_retiring |= is_idle;
        if connection.pod.is_none()
            && let Some(key) = connection.proven_key()
        {
            let (pod, _) = self.peers.with_key(Some(key)).ok_or(Ended("unknown key".into()))?;
            connection.greet(pod)?;
            self.deadlines.remove(&id);
        }
        if connection.open && !was_open {
            self.deadlines.remove(&id);
            let dialled = connection.dialled;
            if let Some(pod) = pod.filter(|_| dialled) {
                let seconds = info::read(&connection.stream).map_or(0.0, |link| link.rtt_seconds);
                self.peers.report_open(pod, Duration::from_secs_f64(seconds));
            }
            let is_older = |(other, c): &(&u64, &Connection)| {
                **other < id && c.pod == pod && c.dialled == dialled
            };
            let older: Vec<u64> =
                self.connections.iter().filter(is_older).map(|(id, _)| *id).collect();
            older.into_iter().for_each(|old| self.hang_up(now, old, "it made a new connection"));
        }
        if let Some(pod) = pod.filter(|_| is_idle) {
            self.retire(pod);
        }
        result
    }

    fn write(&mut self, id: u64) -> Result<(), Ended> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        let peer = connection.pod.filter(|_| connection.open && connection.dialled);
        let outbox = peer.and_then(|pod| self.peers.get(pod)).map(|peer| &mut peer.outbox);
        let has_more = connection.write(outbox.filter(|_| !connection.has_retired))?;
        if connection.is_retiring && connection.open && connection.dialled && !has_more {
            connection.has_retired = true;
            connection.finish();
        }
        if std::mem::replace(&mut connection.awaits_room, has_more) != has_more {
            let flags =
                EventFlags::IN | if has_more { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(&self.epoll, &connection.stream, EventData::new_u64(id), flags)
                .map_err(io::Error::from)?;
        }
        Ok(())
    }

    fn hang_up(&mut self, now: Instant, id: u64, cause: &str) {
        self.deadlines.remove(&id);
        match self.connections.remove(&id) {
            Some(Connection { pod: Some(pod), has_retired: true, .. }) => {
                self.peers.retire_connection(now, pod)
            }
            Some(Connection { dialled: false, is_retiring: true, .. }) => {}
            Some(Connection { pod: Some(pod), dialled: true, open, .. }) => {
                self.peers.lose_connection(now, pod, open, cause)
            }
            Some(Connection { pod: Some(pod), open: true, .. }) => {
                self.peers.report_broken(pod, cause)
            }
            _ => tracing::debug!(cause, "refused a connection"),
        }
    }
}
