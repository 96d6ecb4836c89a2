//! One TCP connection. With `tcp-plain`, it stops using TLS after the accepting side's preamble,
//! at which point neither side has sent anything else.

use std::{
    collections::VecDeque,
    io::{self, BufRead, IoSlice, Write},
    net::{Shutdown, TcpStream},
};

use bytes::{Buf, Bytes};
use paceline_core::PodIndex;
use paceline_protocol::{
    Malformed,
    peer::{Decoder, Frame, PREAMBLE},
    roster::PublicKey,
};
use rustix::{buffer::spare_capacity, io::Errno, net::RecvFlags};

use crate::link::outbox::{Channel, Outbox};

/// How many reads or writes a connection makes before the others get a turn.
const BURST: usize = 4;
/// Most of a plain chunk is read straight into its own buffer, so this is small.
const PLAIN_READ_BYTES: usize = 8 << 10;
const TLS_READ_BYTES: usize = 64 << 10;
const PIECES_A_WRITE: usize = 64;

/// The cause, as it completes "pod 2 is lost: ...".
pub struct Ended(pub String);

impl From<io::Error> for Ended {
    fn from(error: io::Error) -> Self {
        Self(format!("its connection ended ({error})"))
    }
}

pub struct Connection {
    pub stream: TcpStream,
    tls: Option<rustls::Connection>,
    plain: bool,
    pub dialled: bool,
    /// Known from the start if we dialled, and otherwise after the handshake.
    pub pod: Option<PodIndex>,
    /// The other side's preamble has come, so frames may flow.
    pub open: bool,
    /// It has been declared idle, so its end is no failure.
    pub is_retiring: bool,
    /// The side that dialled has sent its last frame.
    pub has_retired: bool,
    pub awaits_room: bool,
    decoder: Decoder,
    /// The rest of the frames that have been begun.
    unsent: VecDeque<Bytes>,
}

impl Connection {
    pub fn new(
        stream: TcpStream,
        tls: rustls::Connection,
        plain: bool,
        pod: Option<PodIndex>,
    ) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            tls: Some(tls),
            plain,
            dialled: pod.is_some(),
            pod,
            open: false,
            is_retiring: false,
            has_retired: false,
            awaits_room: false,
            decoder: Decoder::default(),
            unsent: VecDeque::new(),
        })
    }

    pub fn proven_key(&self) -> Option<PublicKey> {
        let tls = self.tls.as_ref().filter(|tls| !tls.is_handshaking())?;
        paceline_identity::peer_key(tls.peer_certificates()?)
    }

    /// Tells the dialler that its key is accepted.
    pub fn greet(&mut self, pod: PodIndex) -> io::Result<()> {
        self.pod = Some(pod);
        let Some(tls) = &mut self.tls else { return Ok(()) };
        tls.writer().write_all(&PREAMBLE)?;
        if let Some(mut tls) = self.tls.take_if(|_| self.plain) {
            let mut record = Vec::new();
            while tls.write_tls(&mut record)? > 0 {}
            self.unsent.push_back(record.into());
        }
        Ok(())
    }

    /// Hands on every frame that has arrived whole.
    pub fn read(
        &mut self,
        scratch: &mut Vec<u8>,
        deliver: &mut impl FnMut(Frame),
    ) -> Result<(), Ended> {
        let result = self.read_some(scratch, deliver);
        if !self.open && self.pod.is_some() && self.decoder.greeted() {
            self.open = true;
            if self.dialled {
                self.tls.take_if(|_| self.plain);
                self.unsent.push_back(Bytes::from_static(&PREAMBLE));
            }
        }
        result
    }

    fn read_some(
        &mut self,
        scratch: &mut Vec<u8>,
        deliver: &mut impl FnMut(Frame),
    ) -> Result<(), Ended> {
        scratch.resize(TLS_READ_BYTES, 0);
        for _ in 0..BURST {
            let is_plain = self.tls.is_none();
            let (wanted, result) = match self.decoder.unfinished_payload().filter(|_| is_plain) {
                Some(payload) => {
                    let wanted = payload.capacity() - payload.len();
                    let result = rustix::net::recv(
                        &self.stream,
                        spare_capacity(payload),
                        RecvFlags::empty(),
                    );
                    (wanted, result.map(|(len, _)| (len, 0)))
                }
                None => {
                    let wanted = if is_plain { PLAIN_READ_BYTES } else { TLS_READ_BYTES };
                    let result =
                        rustix::net::recv(&self.stream, &mut scratch[..wanted], RecvFlags::empty());
                    (wanted, result.map(|(len, _)| (len, len)))
                }
            };
            match result {
                Ok((0, _)) => {
                    return Err(Ended(
                        "its connection ended (its sidecar stopped or hung up)".into(),
                    ));
                }
                Ok((len, in_scratch)) => {
                    self.decode(&scratch[..in_scratch], deliver)?;
                    if len < wanted {
                        break;
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
        Ok(())
    }

    fn decode(&mut self, mut bytes: &[u8], deliver: &mut impl FnMut(Frame)) -> Result<(), Ended> {
        let mut refuse = |malformed: Malformed| {
            // Even if the preamble was at fault, trying again would not help.
            self.open = true;
            Ended(format!("its sidecar sent {malformed}"))
        };
        let Some(tls) = &mut self.tls else {
            return self.decoder.feed(bytes, deliver).map_err(refuse);
        };
        while !bytes.is_empty() {
            if tls.read_tls(&mut bytes)? == 0 {
                return Err(Ended("it closed its connection".into()));
            }
            tls.process_new_packets().map_err(io::Error::other)?;
            let mut reader = tls.reader();
            while let Ok(piece @ [_, ..]) = reader.fill_buf() {
                if self.pod.is_none() {
                    return Err(Ended("it spoke before it was greeted".into()));
                }
                let len = piece.len();
                self.decoder.feed(piece, deliver).map_err(&mut refuse)?;
                reader.consume(len);
            }
        }
        Ok(())
    }

    /// Returns true if there is more to write.
    pub fn write(&mut self, mut outbox: Option<&mut Outbox>) -> io::Result<bool> {
        let mut chunks = 0;
        loop {
            // Control frames pass all chunks but the one that is on its way.
            if let Some(outbox) =
                outbox.as_mut().filter(|_| self.unsent.is_empty() && chunks < BURST)
            {
                let control = std::iter::from_fn(|| outbox.pop(Channel::Control));
                self.unsent.extend(control.take(PIECES_A_WRITE).flatten());
                self.unsent.extend(outbox.pop(Channel::Chunks).into_iter().flatten());
                self.unsent.retain(|piece| !piece.is_empty());
                chunks += 1;
            }
            if self.is_flushed() {
                return Ok(outbox.is_some_and(|outbox| !outbox.is_empty()));
            }
            match self.write_once() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(true),
                result => result?,
            }
        }
    }

    fn write_once(&mut self) -> io::Result<()> {
        let mut slices = [IoSlice::new(&[]); PIECES_A_WRITE];
        let pairs = slices.iter_mut().zip(&self.unsent);
        let count = pairs.map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
        let mut written = match &mut self.tls {
            None => self.stream.write_vectored(&slices[..count])?,
            Some(tls) if tls.wants_write() => tls.write_tls(&mut self.stream).map(|_| 0)?,
            Some(tls) => tls.writer().write_vectored(&slices[..count])?,
        };
        while let Some(piece) = self.unsent.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        if let Some(piece) = self.unsent.front_mut() {
            piece.advance(written);
        }
        Ok(())
    }

    fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && self.tls.as_ref().is_none_or(|tls| !tls.wants_write())
    }

    /// Ends the stream, once all of it is written.
    pub fn finish(&self) {
        if self.is_flushed() {
            // A connection that has failed shows that when it is next read.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }
}
