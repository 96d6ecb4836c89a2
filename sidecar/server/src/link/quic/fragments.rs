//! Carries one large QUIC packet as a run of datagrams that each fit the path.
//!
//! Every datagram of a run starts with a [`Header`]. Making room for the headers would move the
//! whole packet. Instead each header overwrites some of the packet, and the bytes that it displaces
//! are appended to the run. So a run that arrives in one batch is cut and joined in place.
//!
//! Nothing here is authenticated. QUIC checks the joined packet, and sends its contents again if a
//! datagram was lost or forged. The token in the header only keeps out senders that cannot see the
//! connection's traffic.

use std::{collections::VecDeque, ops::Range};

use bytes::BytesMut;

pub const HEADER_BYTES: usize = 12;
/// With its headers, such a packet fits into one of the kernel's batches.
pub const MAX_PACKET_BYTES: u16 = 64_000;
/// Every path carries this (RFC 9000, section 14). It keeps a run below 64 datagrams.
pub const MIN_DATAGRAM_BYTES: u16 = 1200;
/// The most unfinished packets of all senders together. They take up to 16 MiB.
const UNFINISHED: usize = 256;
/// An unfinished packet is given up once its sender has begun this many later ones.
const REORDERED_PACKETS: i16 = 128;

/// First bytes. Neither has the bit 0x40, which is set in every QUIC packet.
const FRAGMENT: u8 = 1;
const PROBE: u8 = 2;

/// Identifies one direction of one connection.
pub type Token = [u8; 4];

/// What the datagrams of one packet have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub token: Token,
    /// Counts the sender's runs.
    pub number: u16,
    /// The size of every datagram but the last.
    pub stride: u16,
    pub packet_bytes: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub run: Run,
    index: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Datagram {
    Packet,
    Fragment(Header),
    /// Padding that tests whether the path carries this size.
    Probe(Token),
    Invalid,
}

impl Datagram {
    pub fn classify(datagram: &[u8]) -> Self {
        match *datagram {
            [first, ..] if first & 0x40 != 0 => Self::Packet,
            [PROBE, a, b, c, d, ..] => Self::Probe([a, b, c, d]),
            [FRAGMENT, a, b, c, d, index, n0, n1, s0, s1, p0, p1, ..] => {
                let [number, stride, packet_bytes] =
                    [[n0, n1], [s0, s1], [p0, p1]].map(u16::from_le_bytes);
                let run = Run { token: [a, b, c, d], number, stride, packet_bytes };
                let is_sound = stride >= MIN_DATAGRAM_BYTES
                    && packet_bytes <= MAX_PACKET_BYTES
                    && usize::from(index) < run.datagrams()
                    && run.place(index.into()).len() == datagram.len();
                if is_sound { Self::Fragment(Header { run, index }) } else { Self::Invalid }
            }
            _ => Self::Invalid,
        }
    }
}

pub fn probe(token: Token, bytes: u16, buffer: &mut Vec<u8>) {
    buffer.push(PROBE);
    buffer.extend(token);
    buffer.resize(bytes.into(), 0);
}

impl Run {
    fn datagrams(self) -> usize {
        usize::from(self.packet_bytes).div_ceil(usize::from(self.stride) - HEADER_BYTES)
    }

    fn wire_bytes(self) -> usize {
        usize::from(self.packet_bytes) + self.datagrams() * HEADER_BYTES
    }

    /// Where a datagram lies in the run.
    fn place(self, index: usize) -> Range<usize> {
        let start = index * usize::from(self.stride);
        start..self.wire_bytes().min(start + usize::from(self.stride))
    }

    fn header(self, index: usize) -> [u8; HEADER_BYTES] {
        let [a, b, c, d] = self.token;
        let [[n0, n1], [s0, s1], [p0, p1]] =
            [self.number, self.stride, self.packet_bytes].map(u16::to_le_bytes);
        [FRAGMENT, a, b, c, d, index as u8, n0, n1, s0, s1, p0, p1]
    }

    /// Returns the bytes that a datagram's header displaces, and the offset that they move to.
    fn displaced(self, index: usize) -> (Range<usize>, usize) {
        let start = self.place(index).start;
        // The run so far is the packet and the bytes that earlier headers have displaced. The last
        // header may reach beyond that.
        let end = usize::from(self.packet_bytes) + index * HEADER_BYTES;
        (start..end.min(start + HEADER_BYTES), end.max(start + HEADER_BYTES))
    }

    /// Turns a packet into this run's datagrams, laid end to end.
    pub fn cut(self, packet: &mut Vec<u8>) {
        packet.resize(self.wire_bytes(), 0);
        for index in 0..self.datagrams() {
            let (from, to) = self.displaced(index);
            packet.copy_within(from.clone(), to);
            packet[from.start..][..HEADER_BYTES].copy_from_slice(&self.header(index));
        }
    }

    /// The reverse of [`cut`](Self::cut).
    fn join(self, mut wire: BytesMut) -> BytesMut {
        for index in (0..self.datagrams()).rev() {
            let (home, at) = self.displaced(index);
            wire.copy_within(at..at + home.len(), home.start);
        }
        wire.truncate(self.packet_bytes.into());
        wire
    }

    /// Takes the packet from the front of a batch, if all of its datagrams are there in order.
    pub fn take_whole(self, batch: &mut BytesMut) -> Option<BytesMut> {
        let is_in_place = |index| batch[self.place(index)].starts_with(&self.header(index));
        let is_whole = batch.len() >= self.wire_bytes() && (0..self.datagrams()).all(is_in_place);
        is_whole.then(|| self.join(batch.split_to(self.wire_bytes())))
    }
}

struct Unfinished<S> {
    sender: S,
    run: Run,
    /// A bit for each datagram that has not arrived.
    missing: u64,
    is_marked: bool,
    wire: BytesMut,
}

/// Joins the packets whose datagrams arrive apart. `S` identifies a sender.
pub struct Reassembly<S> {
    unfinished: VecDeque<Unfinished<S>>,
}

impl<S> Default for Reassembly<S> {
    fn default() -> Self {
        Self { unfinished: VecDeque::new() }
    }
}

impl<S: Copy + Eq> Reassembly<S> {
    /// Takes a datagram that [`Datagram::classify`] found this header in. Returns the packet if that
    /// is now whole, and whether the network marked any of its datagrams as congested.
    pub fn add(
        &mut self,
        sender: S,
        Header { run, index }: Header,
        datagram: &[u8],
        is_marked: bool,
    ) -> Option<(BytesMut, bool)> {
        let known =
            self.unfinished.iter().rposition(|other| (other.sender, other.run) == (sender, run));
        let at = known.unwrap_or_else(|| self.begin(sender, run));
        let packet = &mut self.unfinished[at];
        packet.wire[run.place(index.into())].copy_from_slice(datagram);
        packet.missing &= !(1 << index);
        packet.is_marked |= is_marked;
        if packet.missing != 0 {
            return None;
        }
        self.unfinished.remove(at).map(|packet| (run.join(packet.wire), packet.is_marked))
    }

    fn begin(&mut self, sender: S, run: Run) -> usize {
        self.unfinished.retain(|other| {
            let age = run.number.wrapping_sub(other.run.number).cast_signed();
            other.sender != sender || age < REORDERED_PACKETS
        });
        if self.unfinished.len() == UNFINISHED {
            self.unfinished.pop_front();
        }
        let missing = (1 << run.datagrams()) - 1;
        let wire = BytesMut::zeroed(run.wire_bytes());
        self.unfinished.push_back(Unfinished { sender, run, missing, is_marked: false, wire });
        self.unfinished.len() - 1
    }

    pub fn held_bytes(&self) -> usize {
        self.unfinished.iter().map(|packet| packet.wire.capacity()).sum()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

    use super::*;

    fn sample(number: u16, stride: u16, packet_bytes: u16) -> (Run, Vec<u8>, Vec<u8>) {
        let run = Run { token: *b"abcd", number, stride, packet_bytes };
        let packet: Vec<u8> = (0..packet_bytes).map(|at| (at % 251) as u8 ^ number as u8).collect();
        let mut wire = packet.clone();
        run.cut(&mut wire);
        (run, packet, wire)
    }

    fn add(
        to: &mut Reassembly<u16>,
        sender: u16,
        datagram: &[u8],
        is_marked: bool,
    ) -> Option<(BytesMut, bool)> {
        let Datagram::Fragment(header) = Datagram::classify(datagram) else { panic!() };
        to.add(sender, header, datagram, is_marked)
    }

    #[test]
    fn a_packet_of_any_size_fits_one_batch_and_is_joined_in_place() {
        for stride in [1200, 1201, 1472, 8972] {
            // These include every remainder in the last datagram.
            for packet_bytes in (1..3700).chain(62_700..=MAX_PACKET_BYTES) {
                let (run, packet, wire) = sample(7, stride, packet_bytes);
                assert!(wire.len() <= 65_507 && run.datagrams() < 64);
                let mut batch = BytesMut::from(&[&wire[..], b"next"].concat()[..]);
                assert!(run.take_whole(&mut batch).unwrap() == packet, "{run:?}");
                assert_eq!(batch, b"next"[..]);
            }
        }
    }

    #[test]
    fn a_batch_that_is_short_or_out_of_order_is_left_alone() {
        let (run, _, wire) = sample(7, 1200, 5000);
        let swapped = [&wire[..1200], &wire[2400..3600], &wire[1200..2400], &wire[3600..]].concat();
        for bytes in [&wire[..4800], &swapped] {
            let mut batch = BytesMut::from(bytes);
            assert_eq!((run.take_whole(&mut batch), &batch[..]), (None, bytes));
        }
    }

    #[test]
    fn datagrams_may_be_shuffled_doubled_and_mixed_with_those_of_other_senders() {
        for seed in 0..30 {
            let mut random = StdRng::seed_from_u64(seed);
            let mut datagrams = Vec::new();
            let mut expected = Vec::new();
            // The numbers wrap around, and the senders use the same ones.
            for (sender, number) in (0..3).flat_map(|s| (-5..5).map(move |n| (s, n as u16))) {
                let stride = random.random_range(1200..9000);
                let bytes = random.random_range(9000..=MAX_PACKET_BYTES);
                let (_, packet, wire) = sample(number, stride, bytes);
                for (index, datagram) in wire.chunks(stride.into()).enumerate() {
                    let copies = if index == 0 { 1 } else { random.random_range(1..3) };
                    let is_marked = sender == 1 && index == 1;
                    datagrams.extend(vec![(sender, datagram.to_vec(), is_marked); copies]);
                }
                expected.push((BytesMut::from(&packet[..]), sender == 1));
            }
            datagrams.shuffle(&mut random);
            let mut reassembly = Reassembly::default();
            let mut joined: Vec<_> = (datagrams.iter())
                .filter_map(|(sender, bytes, marked)| add(&mut reassembly, *sender, bytes, *marked))
                .collect();
            joined.sort();
            expected.sort();
            assert!(joined == expected, "seed {seed}");
        }
    }

    #[test]
    fn packets_that_are_never_finished_take_bounded_memory() {
        for (senders, most_bytes) in [(1, 8 << 20), (1000, 16 << 20)] {
            let mut reassembly = Reassembly::default();
            for number in 0..1000 {
                let run = Run { token: [0; 4], number, stride: 1200, packet_bytes: 64_000 };
                let datagram = [&run.header(0)[..], &[0; 1188]].concat();
                add(&mut reassembly, number % senders, &datagram, false);
            }
            assert!((most_bytes / 2..=most_bytes).contains(&reassembly.held_bytes()));
        }
    }

    #[test]
    fn a_header_that_contradicts_its_datagram_is_invalid() {
        let classify = |stride, packet_bytes, index, len| {
            let run = Run { token: [0; 4], number: 0, stride, packet_bytes };
            let mut datagram = run.header(index).to_vec();
            datagram.resize(len, 0);
            Datagram::classify(&datagram)
        };
        assert!(matches!(classify(1200, 2000, 1, 824), Datagram::Fragment(_)));
        for (stride, packet_bytes, index, len) in [
            (1200, 2000, 1, 825),
            (1200, 2000, 2, 12),
            (1200, 0, 0, 12),
            (1200, 64_001, 0, 1200),
            (12, 2000, 0, 12),
            (1200, 2000, 0, 11),
        ] {
            assert_eq!(classify(stride, packet_bytes, index, len), Datagram::Invalid);
        }
    }
}
