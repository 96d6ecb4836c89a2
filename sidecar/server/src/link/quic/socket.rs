//! A lane's UDP socket, which sends and receives in batches (GSO and GRO).
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    time::UNIX_EPOCH,
};

use bytes::BytesMut;
use quinn_proto::Transmit;
use quinn_udp::{RecvMeta, UdpSocketState};
use rustix::{
    event::{PollFd, PollFlags},
    net::sockopt,
};

/// The most that the kernel takes in one send. It drops a larger batch.
const SEND_BYTES: usize = 65_507;
const RECEIVE_BYTES: usize = 1 << 16;
/// The most receive buffers that are kept for reuse. They take 8 MiB.
const SPARE_BUFFERS: usize = 64;
/// Asks when the last datagram that was read had arrived, as two `long`s: seconds and microseconds.
const SIOCGSTAMP: libc::Ioctl = 0x8906;

/// The clock of [`Socket::last_arrival_us`].
pub fn wall_clock_us() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

pub struct Route {
    pub source: IpAddr,
    /// The largest UDP payload that the route's interface takes, or less if ICMP has said so.
    /// An emulator or a sandbox may not tell.
    pub payload_bytes: Option<u32>,
}

/// Asks the kernel how it would reach an address. Nothing is sent.
pub fn route(to: SocketAddr) -> io::Result<Route> {
    let any: IpAddr = if to.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(to)?;
    let payload_bytes = match to {
        SocketAddr::V4(_) => sockopt::ip_mtu(&probe).map(|mtu| mtu.saturating_sub(20 + 8)),
        SocketAddr::V6(_) => sockopt::ipv6_mtu(&probe).map(|mtu| mtu.saturating_sub(40 + 8)),
    };
    Ok(Route { source: probe.local_addr()?.ip(), payload_bytes: payload_bytes.ok() })
}

/// quinn turns receive timestamps on, but its buffer for control messages has no room for a
/// timestamp, a batch's stride and its ECN mark together. This fails only where there are none.
fn stop_timestamps(socket: &UdpSocket) {
    let (off, fd): (libc::c_int, _) = (0, socket.as_raw_fd());
    let value = (&raw const off).cast();
    let len = size_of_val(&off) as libc::socklen_t;
    // SAFETY: the descriptor is open, and the value is an `int` of the given length.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, value, len) };
}

pub struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    pub port: u16,
    /// Granted, and asked for.
    pub buffer_bytes: (usize, usize),
    incoming: BytesMut,
    /// Buffers that chunks may still point into, the newest last.
    spare: VecDeque<BytesMut>,
    outgoing: Vec<u8>,
    /// The end of `outgoing`, which the kernel had no room for.
    blocked: Option<Transmit>,
}

impl Socket {
    pub fn bind(address: IpAddr, buffer_bytes: usize) -> io::Result<Self> {
        let socket = UdpSocket::bind((address, 0))?;
        let state = UdpSocketState::new((&socket).into())?;
        stop_timestamps(&socket);
        sockopt::set_socket_recv_buffer_size(&socket, buffer_bytes)?;
        sockopt::set_socket_send_buffer_size(&socket, buffer_bytes)?;
        // The kernel reports twice what it granted.
        let granted_bytes = sockopt::socket_recv_buffer_size(&socket)? / 2;
        let port = socket.local_addr()?.port();
        Ok(Self {
            socket,
            state,
            port,
            buffer_bytes: (granted_bytes, buffer_bytes),
            incoming: BytesMut::new(),
            spare: VecDeque::new(),
            outgoing: Vec::new(),
            blocked: None,
        })
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        let write = if self.blocked.is_some() { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::new(&self.socket, PollFlags::IN | write)
    }

    /// One batch of datagrams from one sender, `stride` bytes each. QUIC decrypts them in place.
    pub fn receive(&mut self) -> Option<(RecvMeta, BytesMut)> {
        // Take the same, cached memory again whenever QUIC has let go of the last batches.
        if !self.incoming.try_reclaim(2 * RECEIVE_BYTES) && self.incoming.capacity() < RECEIVE_BYTES
        {
            self.change_buffer();
        }
        // SAFETY: the capacity was checked above, and all of the allocation began as zeros.
        unsafe { self.incoming.set_len(RECEIVE_BYTES) };
        let mut meta = [RecvMeta::default()];
        let result = self.state.recv(
            (&self.socket).into(),
            &mut [IoSliceMut::new(&mut self.incoming)],
            &mut meta,
        );
        self.incoming.truncate(if result.is_ok() { meta[0].len } else { 0 });
        result.ok().map(|_| (meta[0], self.incoming.split()))
    }

    /// When the kernel got the last batch that was received, or the present if it does not say.
    pub fn last_arrival_us(&self) -> u64 {
        let mut time: [libc::c_long; 2] = [0; 2];
        // SAFETY: the descriptor is open, and the kernel writes two `long`s.
        let result = unsafe { libc::ioctl(self.socket.as_raw_fd(), SIOCGSTAMP, &raw mut time) };
        if result == 0 { time[0] as u64 * 1_000_000 + time[1] as u64 } else { wall_clock_us() }
    }

    /// How often the kernel has dropped what arrived for this socket, as it does when that is full.
    pub fn drops(&self) -> u32 {
        let mut counts = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
        let mut len = size_of_val(&counts) as libc::socklen_t;
        let (fd, target) = (self.socket.as_raw_fd(), counts.as_mut_ptr().cast());
        // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, target, &mut len) };
        counts[libc::SK_MEMINFO_DROPS as usize]
    }

    fn change_buffer(&mut self) {
        let free = self.spare.iter_mut().rposition(|spare| spare.try_reclaim(2 * RECEIVE_BYTES));
        let next = free.and_then(|at| self.spare.remove(at));
        if self.spare.len() == SPARE_BUFFERS {
            self.spare.pop_front();
        }
        let next = next.unwrap_or_else(|| BytesMut::zeroed(2 * RECEIVE_BYTES));
        self.spare.push_back(std::mem::replace(&mut self.incoming, next));
    }

    /// Returns false while the kernel has no room for the last batch.
    pub fn is_ready(&mut self) -> bool {
        if let Some(transmit) = self.blocked.take() {
            self.send_outgoing(transmit);
        }
        self.blocked.is_none()
    }

    /// How many datagrams of this size fit in a batch.
    pub fn batch(&self, datagram_bytes: u16) -> usize {
        SEND_BYTES / usize::from(datagram_bytes)
    }

    pub fn has_offload(&self) -> bool {
        self.state.max_gso_segments() > 1
    }

    /// Sends the batch that `fill` makes, if it makes one. The socket must be ready.
    pub fn send(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> Option<Transmit>) -> bool {
        self.outgoing.clear();
        fill(&mut self.outgoing).map(|transmit| self.send_outgoing(transmit)).is_some()
    }

    /// Sends the last `rest.size` bytes of `outgoing`. Without offload that takes a call for each
    /// datagram.
    fn send_outgoing(&mut self, mut rest: Transmit) {
        while rest.size > 0 {
            let segments = self.state.max_gso_segments();
            let size = rest.size.min(rest.segment_size.map_or(rest.size, |n| n * segments));
            let segment_size = rest.segment_size.filter(|bytes| *bytes < size);
            let part = Transmit { size, segment_size, ..rest };
            match self.try_send(&part, &self.outgoing[self.outgoing.len() - rest.size..]) {
                Ok(()) => rest.size -= size,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.blocked = Some(rest);
                    return;
                }
                // To QUIC this is one more lost batch, and it sends the contents again.
                Err(error) => return tracing::debug!(%error, to = %rest.destination, "cannot send"),
            }
        }
    }

    pub fn try_send(&self, transmit: &Transmit, buffer: &[u8]) -> io::Result<()> {
        let batch = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &buffer[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: None,
        };
        self.state.try_send((&self.socket).into(), &batch)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_kernel_says_when_a_datagram_arrived_and_how_many_it_dropped() {
        let mut socket = Socket::bind(Ipv4Addr::LOCALHOST.into(), 4096).unwrap();
        let sender = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        sender.connect((Ipv4Addr::LOCALHOST, socket.port)).unwrap();
        // The kernel begins to take timestamps a moment after the first socket has asked for them.
        let began = std::time::Instant::now();
        loop {
            let sent_us = wall_clock_us();
            sender.send(&[7]).unwrap();
            rustix::event::poll(&mut [socket.descriptor()], None).unwrap();
            let readable_us = wall_clock_us();
            socket.receive().unwrap();
            if (sent_us..readable_us).contains(&socket.last_arrival_us()) {
                break;
            }
            assert!(began.elapsed().as_secs() < 20, "arrivals have no timestamps");
        }
        assert_eq!(socket.drops(), 0);
        (0..100).for_each(|_| drop(sender.send(&[7; 1200])));
        assert!((1..100).contains(&socket.drops()));
    }

    #[test]
    fn a_batch_keeps_its_ecn_mark() {
        let mut socket = Socket::bind(Ipv4Addr::LOCALHOST.into(), 1 << 20).unwrap();
        let segments = if socket.has_offload() { 4 } else { 1 };
        let transmit = Transmit {
            destination: (Ipv4Addr::LOCALHOST, socket.port).into(),
            ecn: Some(quinn_proto::EcnCodepoint::Ect0),
            size: 1200 * segments,
            segment_size: Some(1200),
            src_ip: None,
        };
        socket.try_send(&transmit, &[7; 4800]).unwrap();
        rustix::event::poll(&mut [socket.descriptor()], None).unwrap();
        assert_eq!(socket.receive().unwrap().0.ecn, Some(quinn_udp::EcnCodepoint::Ect0));
    }
}
