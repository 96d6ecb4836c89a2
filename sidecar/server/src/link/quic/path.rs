//! The layer between one QUIC connection and the socket. It cuts large packets into datagrams, and
//! keeps packets, datagrams and the data in flight at sizes that the path and the peer can take.
//!
//! The two ends tell each other what they see in [`Note`]s, which travel in QUIC's DATAGRAM frames
//! and so are authenticated. A lost note is made up for by a later one.

use std::{sync::Arc, time::Instant};

use quinn_proto::{Connection, Transmit};
use serde::{Deserialize, Serialize};

use super::{
    congestion::Congestion,
    fragments::{self, Run, Token},
    gauge::{Arrival, Gauge, Reading},
    numbering::Number,
    packet_size::PacketSize,
    path_mtu::PathMtu,
    socket::{Socket, wall_clock_us},
};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Note {
    /// A probe of this size has arrived.
    Probed(u16),
    /// The receiver of the note may fill this many bytes of the sender's socket buffer.
    Room(u32),
    Reading(Reading),
    /// Packets that were taken for lost have come late, and such ones will now be waited for.
    Reordered,
}

impl Note {
    pub fn send(self, quic: &mut Connection) {
        let mut bytes = Vec::new();
        paceline_protocol::encode(&self, &mut bytes);
        // This fails only for a peer of another release, which its preamble will show.
        let _ = quic.datagrams().send(bytes.into(), true);
    }
}

/// Derives the token of the datagrams that `sender` sends, once the handshake is done.
pub fn token(quic: &Connection, sender: quinn_proto::Side) -> Option<Token> {
    let mut token = Token::default();
    let label = b"EXPORTER-paceline-fragments";
    quic.crypto_session().export_keying_material(&mut token, label, &[sender as u8]).ok()?;
    Some(token)
}

pub struct Path {
    /// Set once the peer is known to accept it.
    token: Option<Token>,
    pub mtu: PathMtu,
    size: PacketSize,
    pub congestion: Arc<Congestion>,
    runs: u16,
    next_number: Number,
    lost_packets: u64,
    pub gauge: Gauge,
}

impl Path {
    pub fn new(congestion: Arc<Congestion>, now: Instant) -> Self {
        Self {
            token: None,
            mtu: PathMtu::new(congestion.datagram_bytes, now),
            size: PacketSize::new(congestion.datagram_bytes),
            congestion,
            runs: 0,
            next_number: Number::default(),
            lost_packets: 0,
            gauge: Gauge::default(),
        }
    }

    pub fn open(&mut self, quic: &Connection) {
        self.token = token(quic, quic.side());
    }

    pub fn close(&mut self) {
        self.token = None;
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.token.and(self.mtu.next_timer())
    }

    /// Takes the peer's notes and quinn's losses, after packets have arrived or a timer has run.
    pub fn observe(&mut self, quic: &mut Connection, socket: &Socket, now: Instant) {
        while let Some(bytes) = quic.datagrams().recv() {
            match paceline_protocol::decode(&bytes) {
                Ok(Note::Probed(bytes)) => self.mtu.arrived(bytes, now),
                Ok(Note::Room(bytes)) => self.congestion.set_room(bytes),
                Ok(Note::Reading(reading)) => {
                    let (at_us, socket_drops) = (socket.last_arrival_us(), socket.drops());
                    let packets = quic.stats().udp_rx.datagrams;
                    self.gauge.hear(reading, Arrival { at_us, packets, socket_drops });
                }
                Ok(Note::Reordered) => self.congestion.note_reordering(),
                Err(_) => {}
            }
        }
        let lost_packets = quic.stats().path.lost_packets;
        if std::mem::replace(&mut self.lost_packets, lost_packets) < lost_packets {
            self.size.lost();
            self.mtu.suspect(now);
        }
        if self.size.review(quic.current_mtu(), self.congestion.packet_bytes()) {
            let (to, bytes) = (quic.remote_address(), self.size.limit_bytes());
            tracing::debug!(%to, bytes, "packets have a new limit");
            self.congestion.carry_over(quic.congestion_state());
            quic.path_changed(now);
        }
    }

    /// Sends one batch. Returns false if there was nothing to send. The socket must be ready.
    pub fn transmit(&mut self, quic: &mut Connection, socket: &mut Socket, now: Instant) -> bool {
        if let Some(token) = self.token
            && let Some(bytes) = self.mtu.poll_probe(now, quic.rtt())
        {
            return socket.send(|buffer| {
                fragments::probe(token, bytes, buffer);
                let destination = quic.remote_address();
                let size = buffer.len();
                Some(Transmit { destination, size, ecn: None, segment_size: None, src_ip: None })
            });
        }
        // A reading shares a packet with data, so that it keeps no idle connection awake.
        if self.token.is_some()
            && self.congestion.has_unsent()
            && let Some(reading) = self.gauge.poll(wall_clock_us())
        {
            Note::Reading(reading).send(quic);
        }
        let packet_bytes = quic.current_mtu();
        let packets = if packet_bytes > self.mtu.bytes() { 1 } else { socket.batch(packet_bytes) };
        socket.send(|buffer| {
            loop {
                let transmit = quic.poll_transmit(now, packets, buffer)?;
                let is_probe =
                    transmit.segment_size.is_none() && transmit.size > packet_bytes.into();
                if !is_probe || transmit.size <= self.size.limit_bytes().into() {
                    return Some(self.fit(transmit, buffer));
                }
                buffer.clear();
            }
        })
    }

    /// Numbers the packets, and cuts one that is too large for one datagram.
    fn fit(&mut self, mut transmit: Transmit, buffer: &mut Vec<u8>) -> Transmit {
        let count = |batch: &Transmit| batch.segment_size.map_or(1, |n| batch.size.div_ceil(n));
        let (stride, packets) = (self.mtu.bytes(), count(&transmit));
        self.size.sent(transmit.size);
        self.congestion.note_sent(transmit.size);
        if self.token.is_some() {
            let packets = buffer.chunks_mut(transmit.segment_size.unwrap_or(transmit.size));
            packets.for_each(|packet| self.next_number.stamp(packet));
        }
        if let Some(token) = self.token
            && transmit.segment_size.is_none()
            && transmit.size > stride.into()
        {
            self.runs = self.runs.wrapping_add(1);
            let packet_bytes = transmit.size as u16;
            Run { token, number: self.runs, stride, packet_bytes }.cut(buffer);
            (transmit.size, transmit.segment_size) = (buffer.len(), Some(stride.into()));
        }
        self.gauge.count_sent(packets, count(&transmit));
        transmit
    }
}
