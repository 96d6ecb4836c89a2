//! A bare `float32` sum between two processes, over UDP and sealed with AES-128-GCM. It has no
//! sidecar, no checks and no recovery from loss, so no transport with that cipher can do much better.
//!
//! Usage: `paceline-limit OWN_ADDRESS PEER_ADDRESS MTU`. It prints an empty line once it listens. For
//! each line `BYTES CALLS` that it reads, it prints the seconds that one call takes.

use std::{
    env,
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

const PACKET_FLOATS: usize = 16_000;
/// This many packets fit any usual socket buffer, together with the answers to the peer's.
const WINDOW: usize = 2;
/// The last element of a packet says what the others are.
const PARTIAL: f32 = 1.0;
const FINAL: f32 = 2.0;

struct Link {
    socket: UdpSocket,
    state: UdpSocketState,
    peer: SocketAddr,
    datagram_bytes: usize,
    key: LessSafeKey,
    packet: Vec<f32>,
}

/// The data is public, so the key and the nonce are too.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

impl Link {
    fn send(&mut self, values: &[f32], kind: f32) -> Result<()> {
        self.packet[..values.len()].copy_from_slice(values);
        self.packet[values.len()] = kind;
        let bytes = bytemuck::cast_slice_mut(&mut self.packet[..values.len() + 5]);
        let (text, tag) = bytes.split_at_mut(4 * (values.len() + 1));
        let sealed = self.key.seal_in_place_separate_tag(nonce(), Aad::empty(), text);
        tag.copy_from_slice(sealed.map_err(|_| anyhow!("cannot seal"))?.as_ref());
        let (destination, segment_size) = (self.peer, Some(self.datagram_bytes));
        let batch =
            Transmit { destination, ecn: None, contents: bytes, segment_size, src_ip: None };
        Ok(self.state.try_send((&self.socket).into(), &batch)?)
    }

    fn receive(&mut self) -> Result<(&[f32], f32)> {
        let bytes = bytemuck::cast_slice_mut(&mut self.packet);
        let mut meta = [RecvMeta::default()];
        let received =
            self.state.recv((&self.socket).into(), &mut [IoSliceMut::new(bytes)], &mut meta);
        received.context("a packet was lost")?;
        let opened = self.key.open_in_place(nonce(), Aad::empty(), &mut bytes[..meta[0].len]);
        let floats = opened.map_err(|_| anyhow!("a batch did not arrive whole"))?.len() / 4;
        Ok((&self.packet[..floats - 1], self.packet[floats - 1]))
    }

    /// This process sums `own`, and its peer sums `other`.
    fn allreduce(&mut self, own: &mut [f32], other: &mut [f32]) -> Result<()> {
        let packets = own.len().div_ceil(PACKET_FLOATS);
        let len = own.len();
        let place = |index: usize| index * PACKET_FLOATS..len.min((index + 1) * PACKET_FLOATS);
        let (mut sent, mut summed, mut gathered) = (0, 0, 0);
        while summed < packets || gathered < packets {
            while sent < packets.min(gathered + WINDOW) {
                self.send(&other[place(sent)], PARTIAL)?;
                sent += 1;
            }
            let (values, kind) = self.receive()?;
            if kind == PARTIAL {
                own[place(summed)].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                self.send(&own[place(summed)], FINAL)?;
                summed += 1;
            } else {
                other[place(gathered)].copy_from_slice(values);
                gathered += 1;
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let [_, own, peer, mtu] = <[String; 4]>::try_from(Vec::from_iter(env::args()))
        .map_err(|_| anyhow!("usage: paceline-limit OWN_ADDRESS PEER_ADDRESS MTU"))?;
    let socket = UdpSocket::bind(own)?;
    let state = UdpSocketState::new((&socket).into())?;
    state.set_recv_buffer_size((&socket).into(), 4 << 20)?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let key = UnboundKey::new(&AES_128_GCM, &[0; 16]).map_err(|_| anyhow!("cannot make a key"))?;
    let mut link = Link {
        socket,
        state,
        peer: peer.parse()?,
        datagram_bytes: mtu.parse::<usize>()? - 28,
        key: LessSafeKey::new(key),
        packet: vec![0.0; 1 << 14],
    };
    println!();
    for line in io::stdin().lines() {
        let line = line?;
        let (bytes, calls) = line.split_once(' ').context("expected BYTES CALLS")?;
        let (half, calls) = (bytes.parse::<usize>()? / 8, calls.parse::<u32>()?);
        let (mut own, mut other) = (vec![1.0; half], vec![1.0; half]);
        link.allreduce(&mut own, &mut other)?;
        ensure!(own.iter().chain(&other).all(|sum| *sum == 2.0), "the sums are wrong");
        let start = Instant::now();
        (0..calls).try_for_each(|_| link.allreduce(&mut own, &mut other))?;
        println!("{}", start.elapsed().as_secs_f64() / f64::from(calls));
    }
    Ok(())
}
