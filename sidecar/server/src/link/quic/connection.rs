//! One QUIC connection, as two channels of frames each way: control, which goes first, and chunks.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use paceline_core::PodIndex;
use paceline_protocol::{
    Malformed,
    insight::LinkState,
    peer::{Decoder, Frame, PREAMBLE},
    roster::PublicKey,
};
use quinn_proto::{Dir, ReadError, StreamId};
use rustls::pki_types::CertificateDer;

use super::{congestion, settings};
use crate::link::outbox::{CHANNELS, Channel, Outbox};

/// After this time, MTU discovery has reached the interface's MTU if the path allows that. A search
/// that fails goes on for longer.
const MTU_SEARCH: Duration = Duration::from_secs(2);
/// In a blackout QUIC doubles the pause between its probes, and with a full window it sends nothing
/// else. Unless that pause has a limit, 3 s of blackout can look like 6 s of a silent pod.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Connection {
    pub quic: quinn_proto::Connection,
    /// Known from the start if we dialled, and otherwise after the handshake.
    pub pod: Option<PodIndex>,
    /// Both sides have accepted each other, so frames may flow.
    pub open: bool,
    /// It may have something to send or to report.
    pub dirty: bool,
    /// Datagrams have arrived since its streams were last read.
    pub unread: bool,
    pub timer: Option<Instant>,
    pub started: Instant,
    pub last_sent: Instant,
    decoders: [Decoder; 2],
}

impl Connection {
    pub fn new(quic: quinn_proto::Connection, pod: Option<PodIndex>, started: Instant) -> Self {
        Self {
            quic,
            pod,
            open: false,
            dirty: true,
            unread: false,
            timer: None,
            started,
            last_sent: started,
            decoders: Default::default(),
        }
    }

    pub fn peer_key(&self) -> Option<PublicKey> {
        let presented = self.quic.crypto_session().peer_identity()?;
        paceline_identity::peer_key(presented.downcast_ref::<Vec<CertificateDer<'static>>>()?)
    }

    pub fn state(&self, now: Instant, peer: SocketAddr) -> LinkState {
        let path = self.quic.stats().path;
        let headers = if peer.is_ipv4() { 28 } else { 48 };
        let has_searched = now > self.started + MTU_SEARCH;
        let mtus = [path.current_mtu, settings::largest_payload(peer)]
            .map(|bytes| u32::from(bytes) + headers);
        LinkState {
            rtt_seconds: congestion::least_rtt(self.quic.congestion_state())
                .unwrap_or(path.rtt)
                .as_secs_f64(),
            sent_packets: path.sent_packets,
            lost_packets: path.lost_packets,
            mtus: has_searched.then_some(mtus.into()),
            ..LinkState::default()
        }
    }

    fn pause_ends(&self) -> Option<Instant> {
        self.open.then(|| self.last_sent + LONGEST_PAUSE.max(8 * self.quic.rtt()))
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

    fn outgoing(&self, channel: Channel) -> StreamId {
        StreamId::new(self.quic.side(), Dir::Uni, channel as u64)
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

    /// Hands on every frame that has arrived whole.
    pub fn read(&mut self, mut deliver: impl FnMut(Frame)) -> Result<(), Malformed> {
        let side = !self.quic.side();
        for (channel, decoder) in (0..).zip(&mut self.decoders) {
            let mut stream = self.quic.recv_stream(StreamId::new(side, Dir::Uni, channel));
            let Ok(mut reader) = stream.read(true) else { continue };
            let result = loop {
                match reader.next(usize::MAX) {
                    Ok(Some(piece)) => {
                        if let Err(malformed) = decoder.feed(&piece.bytes, &mut deliver) {
                            break Err(malformed);
                        }
                    }
                    Ok(None) | Err(ReadError::Blocked) => break Ok(()),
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
            if self.quic.side().is_client() && !self.quic.is_closed() {
                self.greet()?;
            }
        }
        Ok(())
    }

    /// Gives QUIC as much as its flow control allows, without copying.
    pub fn write(&mut self, outbox: &mut Outbox) {
        for channel in CHANNELS {
            let id = self.outgoing(channel);
            while let Some(pieces) = outbox.front(channel)
                && self.quic.send_stream(id).write_chunks(pieces).is_ok()
                && pieces.iter().all(Bytes::is_empty)
            {
                outbox.pop(channel);
            }
        }
    }

    /// Ends both channels. Returns true once the peer has acknowledged all of them.
    pub fn finish(&mut self) -> bool {
        for channel in CHANNELS {
            let id = self.outgoing(channel);
            self.dirty |= self.quic.send_stream(id).finish().is_ok();
        }
        self.quic.streams().send_streams() == 0
    }

    pub fn close(&mut self, now: Instant, reason: &str) {
        self.quic.close(now, 0u8.into(), Bytes::copy_from_slice(reason.as_bytes()));
        self.pod = None;
        self.open = false;
        self.dirty = true;
    }
}
