//! One QUIC connection, as two channels of frames each way: control, which goes first, and tiles.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;
use paceline_core::PodIndex;
use paceline_protocol::{
    Malformed,
    peer::{Decoder, Frame, PREAMBLE},
    roster::PublicKey,
};
use quinn_proto::{Dir, ReadError, StreamId};
use rustls::pki_types::CertificateDer;

const CONTROL: usize = 0;
const TILES: usize = 1;
/// Counted for each chunk in an outbox, besides its bytes.
const CHUNK_OVERHEAD_BYTES: usize = 64;

/// Frames for one peer that QUIC has not taken yet. They outlast failed attempts to connect.
#[derive(Default)]
pub struct Outbox {
    channels: [VecDeque<Bytes>; 2],
    bytes: [usize; 2],
}

impl Outbox {
    pub fn push(&mut self, frame: Frame) {
        let mut head = Vec::with_capacity(128);
        frame.encode_head(&mut head);
        let channel = if frame.lane(1).is_some() { TILES } else { CONTROL };
        for chunk in [head.into(), frame.payload].into_iter().filter(|chunk| !chunk.is_empty()) {
            self.bytes[channel] += chunk.len() + CHUNK_OVERHEAD_BYTES;
            self.channels[channel].push_back(chunk);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == [0, 0]
    }

    /// Tiles are left out, since credit bounds them.
    pub fn control_bytes(&self) -> usize {
        self.bytes[CONTROL]
    }
}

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
            decoders: Default::default(),
        }
    }

    pub fn peer_key(&self) -> Option<PublicKey> {
        let presented = self.quic.crypto_session().peer_identity()?;
        paceline_identity::peer_key(presented.downcast_ref::<Vec<CertificateDer<'static>>>()?)
    }

    fn outgoing(&self, channel: usize) -> StreamId {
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
            let Ok(mut chunks) = stream.read(true) else { continue };
            let result = loop {
                match chunks.next(usize::MAX) {
                    Ok(Some(chunk)) => {
                        if let Err(malformed) = decode(decoder, &chunk.bytes, &mut deliver) {
                            break Err(malformed);
                        }
                    }
                    Ok(None) | Err(ReadError::Blocked) => break Ok(()),
                    Err(ReadError::Reset(_)) => break Err(Malformed("a stream reset".into())),
                }
            };
            // The connection is marked dirty anyway, so any new flow-control credit goes out.
            let _ = chunks.finalize();
            result?;
        }
        // In TLS 1.3 a client is done before the server has checked its key. The server's
        // preamble is what shows that frames will not be thrown away.
        if !self.open && self.decoders[CONTROL].greeted() {
            self.open = true;
            if self.quic.side().is_client() && !self.quic.is_closed() {
                self.greet()?;
            }
        }
        Ok(())
    }

    /// Gives QUIC as much as its flow control allows, without copying.
    pub fn write(&mut self, outbox: &mut Outbox) {
        for (channel, chunks) in outbox.channels.iter_mut().enumerate() {
            let id = self.outgoing(channel);
            while let Some(chunk) = chunks.front_mut()
                && let Ok(written) =
                    self.quic.send_stream(id).write_chunks(std::slice::from_mut(chunk))
            {
                outbox.bytes[channel] -= written.bytes + written.chunks * CHUNK_OVERHEAD_BYTES;
                if written.chunks == 0 {
                    break;
                }
                chunks.pop_front();
            }
        }
    }

    /// Ends both channels. Returns true once the peer has acknowledged all of them.
    pub fn finish(&mut self) -> bool {
        for channel in [CONTROL, TILES] {
            let id = self.outgoing(channel);
            self.dirty |= self.quic.send_stream(id).finish().is_ok();
        }
        self.quic.streams().send_streams() == 0
    }

    pub fn close(&mut self, now: Instant, reason: &str) {
        self.quic.close(now, 0u8.into(), Bytes::copy_from_slice(reason.as_bytes()));
        (self.pod, self.open, self.dirty) = (None, false, true);
    }
}

fn decode(
    decoder: &mut Decoder,
    mut chunk: &[u8],
    deliver: &mut impl FnMut(Frame),
) -> Result<(), Malformed> {
    while let Some(frame) = decoder.next(&mut chunk)? {
        deliver(frame);
    }
    Ok(())
}
