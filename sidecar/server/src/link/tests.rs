//! Real links on loopback.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
};

use paceline_protocol::{
    Epoch, GroupId, Seq,
    peer::{Body, Flow, GroupBody},
    roster::Member,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{quic::fragments::Datagram, *};

struct Pod {
    links: Links,
    member: Member,
    frames: Vec<(PodIndex, Frame)>,
    broken: Vec<(PodIndex, String)>,
    /// What its clock is ahead by.
    slept: Duration,
}

impl Pod {
    fn turn(&mut self) {
        self.links.receive(Instant::now() + self.slept);
        self.links.transmit(Instant::now() + self.slept);
        while let Some(event) = self.links.next_event() {
            match event {
                LinkEvent::Frame(from, frame) => self.frames.push((from, frame)),
                LinkEvent::Computed | LinkEvent::Opened(..) => {}
                LinkEvent::Broken { pod: from, cause, .. } => self.broken.push((from, cause)),
            }
        }
    }
}

fn pod(index: u32, lanes: usize, transport: Transport) -> Pod {
    let identity = Identity::generate().unwrap();
    let handshake_time = Duration::from_secs(2);
    let config = LinkConfig { transport, lanes, socket_buffer_bytes: 208 << 10, handshake_time };
    let links = Links::bind(Ipv4Addr::LOCALHOST.into(), config, &identity).unwrap();
    let name = index.to_string();
    let node = "here".into();
    let address = Ipv4Addr::LOCALHOST.into();
    let member = Member {
        index: PodIndex(index),
        name,
        node,
        zone: String::new(),
        address,
        ports: links.ports(),
        key: identity.public_key(),
    };
    Pod { links, member, frames: vec![], broken: vec![], slept: Duration::ZERO }
}

fn roster(pods: &[&Pod]) -> Arc<Roster> {
    let members = pods.iter().map(|pod| pod.member.clone()).collect();
    Arc::new(Roster {
        epoch: Epoch(1),
        ranks_per_pod: 1,
        restarts: 0,
        members,
        milestone: None,
        resumption: None,
    })
}

fn heartbeat() -> Frame {
    Frame { epoch: Epoch(1), body: Body::Heartbeat, payload: Default::default() }
}

fn chunk(index: u64) -> Frame {
    let body = Body::Group(
        GroupId::WORLD,
        GroupBody::Chunk { flow: Flow::Collective(Seq(0)), line: 0, index },
    );
    Frame { epoch: Epoch(1), body, payload: vec![index as u8; 200_001].into() }
}

fn drive_until(pods: &mut [&mut Pod], done: impl Fn(&mut [&mut Pod]) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done(pods) {
        assert!(Instant::now() < deadline, "the links made no progress");
        pods.iter_mut().for_each(|pod| pod.turn());
        thread::yield_now();
    }
}

fn chunks_cross_all_shared_lanes_whichever_side_dials(transport: Transport) {
    let mut a = pod(0, 3, transport);
    let mut b = pod(1, 2, transport);
    let roster = roster(&[&a, &b]);
    for (pod, other) in [(&mut a, PodIndex(1)), (&mut b, PodIndex(0))] {
        pod.links.set_roster(&roster);
        (0..30).for_each(|index| pod.links.send(other, chunk(index)));
    }
    drive_until(&mut [&mut a, &mut b], |pods| pods.iter().all(|pod| pod.frames.len() == 30));
    for (pod, other) in [(a, PodIndex(1)), (b, PodIndex(0))] {
        assert!((0..30).all(|index| pod.frames.contains(&(other, chunk(index)))));
        assert_eq!(pod.broken, []);
    }
}

fn a_key_cannot_connect_until_the_roster_names_it_and_then_loses_no_frame(transport: Transport) {
    // Whether the outsider dials or knocks depends on the keys, so both orders are tried.
    for outsider_is_lower in [true, false] {
        let mut pair = [pod(0, 1, transport), pod(1, 1, transport)];
        pair.sort_by_key(|pod| pod.member.key);
        pair.rotate_left(usize::from(!outsider_is_lower));
        let both = roster(&if pair[0].member.index.0 == 0 {
            [&pair[0], &pair[1]]
        } else {
            [&pair[1], &pair[0]]
        });
        let [mut outsider, mut member] = pair;
        member.links.set_roster(&roster(&[&member]));
        outsider.links.set_roster(&both);
        outsider.links.send(member.member.index, heartbeat());

        let target = member.member.index;
        drive_until(&mut [&mut outsider, &mut member], |pods| {
            pods[0].links.first.failed_attempts(target) >= Some(3)
        });
        assert_eq!(member.frames, []);

        member.links.set_roster(&both);
        drive_until(&mut [&mut outsider, &mut member], |pods| !pods[1].frames.is_empty());
        assert_eq!(member.frames, [(outsider.member.index, heartbeat())]);
    }
}

fn a_pause_at_any_point_of_a_handshake_breaks_no_link(transport: Transport) {
    for (turns, case) in (0..16).flat_map(|turns| (0..4).map(move |case| (turns, case))) {
        let sender = case % 2;
        let sleeper = case / 2;
        let [mut a, mut b] = [pod(0, 1, transport), pod(1, 1, transport)];
        let roster = roster(&[&a, &b]);
        let mut pods = [&mut a, &mut b];
        pods.sort_by_key(|pod| pod.member.key);
        pods.iter_mut().for_each(|pod| pod.links.set_roster(&roster));
        let receiver = pods[1 - sender].member.index;
        pods[sender].links.send(receiver, heartbeat());
        (0..turns).for_each(|turn| pods[turn % 2].turn());
        pods[sleeper].slept = Duration::from_secs(3);
        pods[sleeper].links.transmit(Instant::now() + Duration::from_secs(3));
        drive_until(&mut pods, |pods| !pods[1 - sender].frames.is_empty());
        assert!(pods.iter().all(|pod| pod.broken.is_empty()), "case {case} after {turns} turns");
    }
}

fn nothing_is_sent_to_an_address_that_answers_with_another_key(transport: Transport) {
    let mut a = pod(0, 1, transport);
    let b = pod(1, 1, transport);
    let mut impostor = pod(1, 1, transport);
    let mut misled = (*roster(&[&a, &b])).clone();
    misled.members[1].ports = impostor.member.ports.clone();
    a.links.set_roster(&Arc::new(misled));
    impostor.links.set_roster(&roster(&[&a, &impostor]));
    a.links.send(PodIndex(1), heartbeat());
    drive_until(&mut [&mut a, &mut impostor], |pods| {
        pods[0].links.first.failed_attempts(PodIndex(1)) >= Some(3)
    });
    assert_eq!(impostor.frames, []);
}

fn garbage_disturbs_no_link_and_a_close_delivers_everything_first(transport: Transport) {
    let mut a = pod(0, 1, transport);
    let mut b = pod(1, 1, transport);
    let roster = roster(&[&a, &b]);
    [&mut a, &mut b].into_iter().for_each(|pod| pod.links.set_roster(&roster));
    let noise = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    for first in 0..=255u8 {
        let datagram: Vec<u8> =
            [first, 0, 0, 0, 1, 8].into_iter().cycle().take(usize::from(first) * 6).collect();
        let target = (Ipv4Addr::LOCALHOST, b.member.ports[0]);
        match transport {
            Transport::Quic => drop(noise.send_to(&datagram, target).unwrap()),
            _ => TcpStream::connect(target).unwrap().write_all(&datagram).unwrap(),
        }
    }
    (0..20).for_each(|index| a.links.send(PodIndex(1), chunk(index)));
    let closing = thread::spawn(move || a.links.close(Instant::now() + Duration::from_secs(60)));
    drive_until(&mut [&mut b], |pods| !pods[0].broken.is_empty());
    closing.join().unwrap();
    assert_eq!(b.frames, (0..20).map(|index| (PodIndex(0), chunk(index))).collect::<Vec<_>>());
    assert!(b.broken[0].1.contains("its sidecar stopped"), "{:?}", b.broken);
}

fn an_idle_connection_closes_and_loses_no_frame_that_crosses_its_end(transport: Transport) {
    let [mut a, mut b] = [pod(0, 2, transport), pod(1, 2, transport)];
    let roster = roster(&[&a, &b]);
    let mut pods = [&mut a, &mut b];
    pods.iter_mut().for_each(|pod| pod.links.set_roster(&roster));
    let idle = lane::idle_frame;
    let mut sent = 0;
    let mut exchange = |pods: &mut [&mut Pod]| {
        for (from, lane) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            pods[from].links.send(PodIndex(1 - from as u32), chunk(sent as u64 + lane));
        }
        sent += 2;
        drive_until(pods, |pods| pods.iter().all(|pod| pod.frames.len() == sent));
    };
    exchange(&mut pods);
    for (turns, closer) in (0..12).flat_map(|turns| [(turns, 0), (turns, 1)]) {
        pods[closer].links.send(PodIndex(1 - closer as u32), idle());
        (0..turns).for_each(|turn| pods[turn % 2].turn());
        pods[closer].links.send(PodIndex(1 - closer as u32), idle());
        exchange(&mut pods);
    }
    pods[0].links.send(PodIndex(1), idle());
    let deadline = Instant::now() + Duration::from_secs(60);
    while pods.iter_mut().any(|pod| !pod.links.states().is_empty()) {
        assert!(Instant::now() < deadline, "a connection stays open");
        pods[0].links.send(PodIndex(1), idle());
        pods.iter_mut().for_each(|pod| pod.turn());
    }
    assert!(pods.iter().all(|pod| pod.broken.is_empty()));
}

macro_rules! on_every_transport {
    ($($test:ident),+) => {$(
        mod $test {
            use super::Transport;

            #[test]
            fn quic() { super::$test(Transport::Quic) }
            #[test]
            fn tcp() { super::$test(Transport::Tcp) }
            #[test]
            fn tcp_plain() { super::$test(Transport::TcpPlain) }
        }
    )+};
}

on_every_transport!(
    chunks_cross_all_shared_lanes_whichever_side_dials,
    a_key_cannot_connect_until_the_roster_names_it_and_then_loses_no_frame,
    a_pause_at_any_point_of_a_handshake_breaks_no_link,
    nothing_is_sent_to_an_address_that_answers_with_another_key,
    an_idle_connection_closes_and_loses_no_frame_that_crosses_its_end,
    garbage_disturbs_no_link_and_a_close_delivers_everything_first
);

#[test]
fn only_plain_tcp_shows_its_chunks_on_the_wire() {
    for transport in [Transport::Tcp, Transport::TcpPlain] {
        let mut a = pod(0, 1, transport);
        let mut b = pod(1, 1, transport);
        let tap = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let target = b.member.ports[0];
        b.member.ports = vec![tap.local_addr().unwrap().port()];
        let roster = roster(&[&a, &b]);
        [&mut a, &mut b].into_iter().for_each(|pod| pod.links.set_roster(&roster));
        let (seen, pieces) = std::sync::mpsc::channel();
        let relay = move |mut from: TcpStream, mut to: TcpStream| {
            let mut piece = [0; 4096];
            while let Ok(len @ 1..) = from.read(&mut piece) {
                let _ = (seen.send(piece[..len].to_vec()), to.write_all(&piece[..len]));
            }
        };
        // A slow machine may make the dialler try again.
        thread::spawn(move || {
            for near in tap.incoming().flatten() {
                let far = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).unwrap();
                for (from, to) in
                    [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
                {
                    let relay = relay.clone();
                    thread::spawn(move || relay(from, to));
                }
            }
        });
        a.links.send(PodIndex(1), chunk(7));
        drive_until(&mut [&mut a, &mut b], |pods| !pods[1].frames.is_empty());
        let shown = pieces.try_iter().any(|piece| piece.windows(32).any(|run| run == [7; 32]));
        assert_eq!(shown, transport == Transport::TcpPlain);
    }
}

#[test]
fn a_sidecar_that_encrypts_takes_no_plain_connection() {
    let mut a = pod(0, 1, Transport::TcpPlain);
    let mut b = pod(1, 1, Transport::Tcp);
    let roster = roster(&[&a, &b]);
    [&mut a, &mut b].into_iter().for_each(|pod| pod.links.set_roster(&roster));
    a.links.send(PodIndex(1), heartbeat());
    drive_until(&mut [&mut a, &mut b], |pods| {
        pods[0].links.first.failed_attempts(PodIndex(1)) >= Some(3)
    });
    assert_eq!(b.frames, []);
}

/// Carries datagrams between two pods one by one, and loses, repeats and reorders some of them.
struct Relay {
    /// Each socket stands in for the pod with the same index.
    sockets: [UdpSocket; 2],
    ports: [u16; 2],
    random: StdRng,
    loss: f64,
    /// The most datagrams that a packet has had lately.
    longest_run: usize,
}

impl Relay {
    fn turn(&mut self) {
        for to in 0..2 {
            let mut buffer = [0; 1 << 16];
            let mut datagrams = Vec::new();
            while let Ok(len) = self.sockets[to].recv(&mut buffer) {
                let copies = 1 + usize::from(self.random.random_bool(0.02));
                // This path has an MTU of 1500, and says nothing about larger datagrams.
                if len <= 1472 && !self.random.random_bool(self.loss) {
                    datagrams.extend(vec![buffer[..len].to_vec(); copies]);
                }
            }
            datagrams.chunks_mut(3).for_each(|near| near.shuffle(&mut self.random));
            for datagram in datagrams {
                if let Datagram::Fragment(header) = Datagram::classify(&datagram) {
                    let run = usize::from(header.run.packet_bytes / header.run.stride);
                    self.longest_run = self.longest_run.max(run);
                }
                let target = (Ipv4Addr::LOCALHOST, self.ports[to]);
                self.sockets[1 - to].send_to(&datagram, target).unwrap();
            }
        }
    }
}

#[test]
fn packets_grow_on_a_disorderly_path_shrink_under_loss_and_grow_again() {
    let mut pods = [pod(0, 1, Transport::Quic), pod(1, 1, Transport::Quic)];
    let sockets = [(); 2].map(|()| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let ports = [0, 1].map(|index| pods[index].member.ports[0]);
    for (pod, socket) in pods.iter_mut().zip(&sockets) {
        socket.set_nonblocking(true).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size(socket, 4 << 20).unwrap();
        pod.member.ports = vec![socket.local_addr().unwrap().port()];
        // A slow path keeps packets small. With its clock ahead, a pod finds a bound of 0 for the
        // round trip, however slow this machine is.
        pod.slept = Duration::from_secs(3600);
    }
    let roster = roster(&[&pods[0], &pods[1]]);
    pods.iter_mut().for_each(|pod| pod.links.set_roster(&roster));
    let random = StdRng::seed_from_u64(1);
    let mut relay = Relay { sockets, ports, random, loss: 0.0, longest_run: 0 };
    let deadline = Instant::now() + Duration::from_secs(120);
    let mut chunks = (0..).map(chunk);
    // The least size is that of loopback's datagrams, which this path takes in 14 parts.
    for (loss, runs) in [(0.0, 40..64), (0.03, 1..14), (0.0, 40..64)] {
        (relay.loss, relay.longest_run) = (loss, 0);
        while !runs.contains(&std::mem::take(&mut relay.longest_run)) {
            let frame = chunks.next().unwrap();
            pods[0].links.send(PodIndex(1), frame.clone());
            while pods[1].frames.is_empty() {
                assert!(Instant::now() < deadline, "no runs of {runs:?} at a loss of {loss}");
                pods.iter_mut().for_each(Pod::turn);
                relay.turn();
            }
            assert!(std::mem::take(&mut pods[1].frames) == [(PodIndex(0), frame)]);
        }
    }
}
