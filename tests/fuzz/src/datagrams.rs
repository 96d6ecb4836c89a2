//! Senders cut packets into datagrams, which a network reorders, repeats, batches and corrupts.

use bytes::BytesMut;
use paceline_sidecar::parsers::fragments::{
    Datagram, MAX_PACKET_BYTES, MIN_DATAGRAM_BYTES, Reassembly, Run,
};
use serde::{Deserialize, Serialize};

use crate::{Target, script, steps};

pub const TARGET: Target = Target { name: "datagrams", run, seeds };

#[derive(Serialize, Deserialize)]
enum Step {
    Send {
        sender: u8,
        number: u16,
        stride: u16,
        packet_bytes: u16,
    },
    /// So many of the datagrams that were sent arrive as one batch.
    Deliver {
        first: u8,
        count: u8,
    },
    Corrupt {
        datagram: u8,
        at: u8,
        byte: u8,
    },
    Resize {
        datagram: u8,
        bytes: u16,
    },
}

fn contents(sender: u8, run: Run) -> Vec<u8> {
    (0..run.packet_bytes).map(|at| (at.wrapping_add(run.number) % 251) as u8 ^ sender).collect()
}

fn run(data: &[u8]) -> bool {
    let mut sent: Vec<(u8, Vec<u8>)> = Vec::new();
    let mut reassembly = Reassembly::default();
    let (mut is_intact, mut has_joined) = (true, false);
    for step in steps(data) {
        match step {
            Step::Send { sender, number, stride, packet_bytes } => {
                let stride = stride.max(MIN_DATAGRAM_BYTES);
                let packet_bytes = packet_bytes.min(MAX_PACKET_BYTES);
                let run = Run { token: [sender; 4], number, stride, packet_bytes };
                let mut wire = contents(sender, run);
                run.cut(&mut wire);
                sent.extend(wire.chunks(stride.into()).map(|bytes| (sender, bytes.to_vec())));
            }
            Step::Deliver { first, count } => {
                let datagrams = sent.iter().skip(first.into()).take(count.into());
                let mut batch: BytesMut = datagrams.clone().flat_map(|(_, bytes)| bytes).collect();
                for (sender, bytes) in datagrams {
                    let whole = |run: Run| run.take_whole(&mut batch.clone());
                    if let Datagram::Fragment(header) = Datagram::classify(bytes) {
                        let joined = reassembly.add(*sender, header, bytes, false);
                        for packet in whole(header.run).into_iter().chain(joined.map(|j| j.0)) {
                            assert!(!is_intact || packet == contents(*sender, header.run));
                            has_joined = true;
                        }
                    }
                    drop(batch.split_to(bytes.len()));
                }
            }
            Step::Corrupt { datagram, at, byte } => {
                let bytes = sent.get_mut(usize::from(datagram)).map(|(_, bytes)| bytes);
                if let Some(old) = bytes.and_then(|bytes| bytes.get_mut(usize::from(at))) {
                    (*old, is_intact) = (byte, false);
                }
            }
            Step::Resize { datagram, bytes } => {
                if let Some((_, old)) = sent.get_mut(usize::from(datagram)) {
                    old.resize(bytes.into(), 0);
                    is_intact = false;
                }
            }
        }
        assert!(reassembly.held_bytes() <= 16 << 20);
    }
    has_joined
}

fn seeds() -> Vec<Vec<u8>> {
    let send = |sender| Step::Send { sender, number: 9, stride: 1472, packet_bytes: 5000 };
    let deliver = |first, count| Step::Deliver { first, count };
    vec![
        script(&[send(0), deliver(0, 4)]),
        script(&[send(0), send(1), deliver(2, 4), deliver(1, 2), deliver(6, 2), deliver(0, 1)]),
        script(&[send(0), Step::Corrupt { datagram: 1, at: 20, byte: 0 }, deliver(0, 4)]),
        script(&[send(0), send(1), Step::Resize { datagram: 0, bytes: 12 }, deliver(0, 8)]),
    ]
}
