//! One QUIC connection, as two channels of frames each way: control, which goes first, and chunks.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use paceline_core::PodIndex;
use paceline_protocol::{
    Malformed,
    insight::LinkState,
    peer::{Decoder, Frame, PREAMBLE},
    roster::PublicKey,
};
use quinn_proto::{ConnectionEvent, Dir, ReadError, StreamId};
use rustls::pki_types::CertificateDer;

use super::{
    congestion::{self, Congestion},
    gaps::Gaps,
    numbering::Number,
    pacer::Pacer,
    path::{Note, Path},
    resequencer::Resequencer,
    settings,
};
use crate::link::outbox::{CHANNELS, Channel, Outbox};

/// In a blackout QUIC doubles the pause between its probes, and with a full window it sends nothing
/// else. Unless that pause has a limit, 3 s of blackout can look like 6 s of a silent pod.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_HANDSHAKE_PAUSE: Duration = Duration::from_secs(1);
/// The streams are read after so many held packets, which stays well below quinn's limit on gaps.
const RELEASED_PACKETS: usize = 256;

pub struct Connection {
    pub quic: quinn_proto::Connection,
    pub path: Path,
    /// Known from the start if we dialled, and otherwise after the handshake.
    pub pod: Option<PodIndex>,
    /// Both sides have accepted each other, so frames may flow.
    pub open: bool,
    /// It may have something to send or to report.
    pub dirty: bool,
    /// Datagrams have arrived since its streams were last read.
    pub unread: bool,
    pub timer: Option<Instant>,
    /// When its handshake is given up.
    pub deadline: Instant,
    /// It has been declared idle, and closes once both sides have all frames.
    pub is_retiring: bool,
    /// This side has ended its channels.
    has_finished: bool,
    /// Which of the other side's channels have been read to their end.
    has_read_all: [bool; 2],
    pub last_sent: Instant,
    pub last_chunk: Option<Instant>,
    /// quinn counts packets to decide when to acknowledge, but one packet can be a whole window. So
    /// we set a time too.
    pub acknowledge_by: Option<Instant>,
    pub pacer: Pacer,
    pub resequencer: Resequencer<ConnectionEvent>,
    gaps: [Gaps; 2],
    decoders: [Decoder; 2],
}

impl Connection {
    pub fn new(
        quic: quinn_proto::Connection,
        congestion: Arc<Congestion>,
        pod: Option<PodIndex>,
        started: Instant,
        handshake_time: Duration,
    ) -> Self {
        Self {
            quic,
            path: Path::new(congestion, started),
            pod,
            open: false,
            dirty: true,
            unread: false,
            timer: None,
            deadline: started + handshake_time,
            is_retiring: false,
            has_finished: false,
            has_read_all: [false; 2],
            last_sent: started,
            last_chunk: None,
            acknowledge_by: None,
            pacer: Pacer::new(started),
            resequencer: Resequencer::default(),
            gaps: Default::default(),
            decoders: Default::default(),
        }
    }

    /// Gives quinn a packet that has arrived, unless it has to wait for earlier ones.
    pub fn take_packet(&mut self, number: Option<Number>, packet: ConnectionEvent, now: Instant) {
        let due = match number {
            Some(number) => self.resequencer.push(number, packet, now),
            None => Some(packet),
        };
        due.into_iter().for_each(|packet| self.quic.handle_event(packet));
        if self.resequencer.take_error() {
            Note::Reordered.send(&mut self.quic);
        }
    }

    /// Gives quinn the packets that have waited and are now due.
    pub fn release_packets(&mut self, now: Instant) {
        for packet in std::iter::from_fn(|| self.resequencer.pop(now)).take(RELEASED_PACKETS) {
            self.quic.handle_event(packet);
            self.unread = true;
        }
    }

    pub fn peer_key(&self) -> Option<PublicKey> {
        let presented = self.quic.crypto_session().peer_identity()?;
        paceline_identity::peer_key(presented.downcast_ref::<Vec<CertificateDer<'static>>>()?)
    }

    pub fn state(&self, peer: SocketAddr) -> LinkState {
        let headers = settings::header_bytes(peer);
        let path_bytes = self.path.mtu.bytes();
        // Asking for the route takes a socket, and matters only if the path seems to be too narrow.
        let is_narrow = path_bytes < self.path.congestion.datagram_bytes;
        let interface_bytes = if is_narrow { settings::largest_payload(peer) } else { path_bytes };
        let mtus = [path_bytes, interface_bytes].map(|bytes| u32::from(bytes) + headers);
        // This includes busy cores, but has far more samples with which to miss our own queues.
        let acknowledged = congestion::rtt_bound(self.quic.congestion_state());
        let most_seconds = acknowledged.unwrap_or_else(|| self.quic.rtt()).as_secs_f64();
        let gauged_seconds = self.path.gauge.rtt_seconds();
        let (sent_packets, lost_packets) = self.path.gauge.counts();
        LinkState {
            rtt_seconds: gauged_seconds.unwrap_or(most_seconds).min(most_seconds),
            is_rtt_provisional: gauged_seconds.is_none(),
            sent_packets,
            lost_packets,
            mtus: self.path.mtu.has_searched().then_some(mtus.into()),
            ..LinkState::default()
        }
    }

    fn pause_ends(&self) -> Option<Instant> {
        let pause = if self.open { LONGEST_PAUSE } else { LONGEST_HANDSHAKE_PAUSE };
        (!self.quic.is_closed()).then(|| self.last_sent + pause.max(8 * self.quic.rtt()))
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        let due = self.quic.poll_timeout()?;
        Some(self.pause_ends().map_or(due, |end| end.min(due)))
    }

    pub fn handle_timeout(&mut self, mut now: Instant) {
        if self.pause_ends().is_some_and(|end| end <= now) {
            // quinn has no setting for this, so it is told that its next timer is due.
            self.last_sent = now;
            now = now.max(self.quic.poll_timeout().unwrap_or(now));
        }
        self.quic.handle_timeout(now);
    }

    /// Opens both channels, once the handshake is done.
    pub fn greet(&mut self) -> Result<(), Malformed> {
        for priority in [1, 0] {
            let id = self.quic.streams().open(Dir::Uni);
            let greeted = id.is_some_and(|id| {
                let mut stream = self.quic.send_stream(id);
                stream.set_priority(priority).is_ok()
                    && stream.write(&PREAMBLE) == Ok(PREAMBLE.len())
            });
            if !greeted {
                return Err(Malformed("settings that leave no room for two streams".into()));
            }
        }
        Ok(())
    }

    /// Hands on every frame that has arrived whole. Returns true if any part of a chunk had arrived.
    pub fn read(&mut self, mut deliver: impl FnMut(Frame)) -> Result<bool, Malformed> {
        let mut has_chunk = false;
        let side = !self.quic.side();
        for ((channel, decoder), gaps) in (0..).zip(&mut self.decoders).zip(&mut self.gaps) {
            let mut stream = self.quic.recv_stream(StreamId::new(side, Dir::Uni, channel));
            let Ok(mut reader) = stream.read(false) else { continue };
            let result = loop {
                match reader.next(usize::MAX) {
                    Ok(Some(piece)) => {
                        has_chunk |= channel == Channel::Chunks as u64 && decoder.greeted();
                        let decode = |bytes: &Bytes| decoder.feed_shared(bytes, &mut deliver);
                        if let Err(malformed) = gaps.add(piece.offset, piece.bytes, decode) {
                            break Err(malformed);
                        }
                    }
                    Ok(None) => {
                        self.has_read_all[channel as usize] = true;
                        break Ok(());
                    }
                    Err(ReadError::Blocked) => break Ok(()),
                    Err(ReadError::Reset(_)) => break Err(Malformed("a stream reset".into())),
                }
            };
            // The connection is marked dirty anyway, so any new flow-control credit goes out.
            let _ = reader.finalize();
            result?;
        }
        // In TLS 1.3 a client is done before the server has checked its key. The server's
        // preamble is what shows that frames will not be thrown away.
        if !self.open && self.decoders[Channel::Control as usize].greeted() {
            self.open = true;
            self.path.open(&self.quic);
            if self.quic.side().is_client() && !self.quic.is_closed() {
                self.greet()?;
            }
        }
        Ok(has_chunk)
    }

    /// Gives QUIC as much as its flow control, the window and the pacer allow, without copying.
    pub fn write(&mut self, outbox: &mut Outbox, now: Instant) {
        if self.has_finished {
            return;
        }
        let mut written = write_up_to(&mut self.quic, usize::MAX, Channel::Control, outbox);
        if outbox.front(Channel::Chunks).is_some() {
            let free_bytes =
                self.path.congestion.free_bytes(&mut self.quic).saturating_sub(written);
            let (rate, least_bytes) =
                (self.path.congestion.bytes_a_second(), self.path.mtu.bytes());
            let write = |bytes| write_up_to(&mut self.quic, bytes, Channel::Chunks, outbox);
            written += self.pacer.pace(now, rate, (least_bytes.into(), free_bytes), write);
        }
        self.path.congestion.note_written(written, !outbox.is_empty());
        if self.is_retiring && outbox.is_empty() {
            self.finish();
        }
    }

    /// Whether both sides have ended an idle connection's channels, and this one has all frames.
    pub fn has_retired(&self) -> bool {
        self.is_retiring && self.has_finished && self.has_read_all == [true; 2]
    }

    /// Ends both channels. Returns true once the peer has acknowledged all of them.
    pub fn finish(&mut self) -> bool {
        self.has_finished = true;
        for channel in CHANNELS {
            let id = outgoing(&self.quic, channel);
            self.dirty |= self.quic.send_stream(id).finish().is_ok();
        }
        self.quic.streams().send_streams() == 0
    }

    pub fn close(&mut self, now: Instant, reason: &str) {
        self.quic.close(now, 0u8.into(), Bytes::copy_from_slice(reason.as_bytes()));
        self.pod = None;
        self.open = false;
        self.path.close();
        self.dirty = true;
    }
}

fn outgoing(quic: &quinn_proto::Connection, channel: Channel) -> StreamId {
    StreamId::new(quic.side(), Dir::Uni, channel as u64)
}

fn write_up_to(
    quic: &mut quinn_proto::Connection,
    most_bytes: usize,
    channel: Channel,
    outbox: &mut Outbox,
) -> usize {
    let id = outgoing(quic, channel);
    let mut total = 0;
    while let Some(pieces) = outbox.front(channel) {
        for piece in pieces.iter_mut().filter(|piece| !piece.is_empty()) {
            let mut part = [piece.slice(..piece.len().min(most_bytes - total))];
            let written = quic.send_stream(id).write_chunks(&mut part).map_or(0, |w| w.bytes);
            piece.advance(written);
            total += written;
            if !piece.is_empty() {
                return total;
            }
        }
        outbox.pop(channel);
    }
    total
}
