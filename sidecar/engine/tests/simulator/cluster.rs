//! A whole job in one thread: real engines and the real coordinator's decisions, with made-up links,
//! clients and time. Frames pass through the real codec.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_coordinator::{Shape, Spares};
use paceline_core::PodIndex;
use paceline_engine::{ClientId, Config, Engine, Event};
use paceline_protocol::{
    Epoch, Fault, LocalRank, Reply,
    launch::{Direction, Ending},
    peer::{Decoder, Frame, PREAMBLE},
    roster::{Member, PublicKey, Roster},
};
use rand::{SeedableRng, rngs::StdRng};

use crate::{
    calls::{Block, Made, Ticket},
    control::{Control, Message, Stream},
    network::{Channel, Host, Network, delay},
};

const LANES: usize = 3;
/// More than any scenario needs at one instant, so that a livelock fails instead of hanging.
const STEPS_AN_INSTANT: u64 = 2_000_000;

pub enum Happening {
    /// On the connection with this number. Without bytes, it says that the connection was closed.
    Frame {
        from: Host,
        to: Host,
        connection: u64,
        bytes: Option<Vec<u8>>,
    },
    Act(Host, Box<dyn FnOnce(&mut Engine)>),
    /// A rank acts on one of the engine's events.
    Notice(usize, Event),
    Tick(Host),
    Control(Message),
}

pub struct Pod {
    pub member: Member,
    pub engine: Engine,
    /// The roster that its links follow, if it is on it.
    pub peers: Option<Arc<Roster>>,
    pub stream: Stream,
    pub is_paused: bool,
    pub is_dead: bool,
    next_tick: Option<Instant>,
}

pub struct Cluster {
    pub rng: StdRng,
    pub ranks_per_pod: usize,
    pub pods: Vec<Pod>,
    pub control: Control,
    pub network: Network<Happening>,
    /// These ranks have stopped acting on notices.
    pub frozen: BTreeSet<usize>,
    pub now: Instant,
    pub tile_bytes_sent: usize,
    /// What the launchers have been told.
    pub directions: VecDeque<(Host, Direction)>,
    /// The epoch that a rank's calls name, if any.
    pub epochs: BTreeMap<usize, Epoch>,
    pub windows: BTreeMap<usize, Block>,
    pub calls: BTreeMap<Ticket, Made>,
    pub results: BTreeMap<Ticket, (usize, Result<Reply, Fault>)>,
    pub tickets: u64,
    connections: BTreeMap<(Host, Host), u64>,
    steps_this_instant: u64,
}

pub fn host_of(member: &Member) -> Host {
    member.name.parse().expect("a pod's name is its number")
}

impl Cluster {
    pub fn new(seed: u64, pods: usize, ranks_per_pod: usize) -> Self {
        let (pods, ranks_per_pod) = (pods as u32, ranks_per_pod as u32);
        Self::of(
            seed,
            Shape {
                pods,
                ranks_per_pod,
                min_pods: 1,
                unit_pods: 1,
                max_restarts: 0,
                spares: Spares::Never,
            },
        )
    }

    pub fn of(seed: u64, shape: Shape) -> Self {
        let (pods, frozen, tile_bytes_sent, directions, epochs, windows) = Default::default();
        let (calls, results, tickets, connections, steps_this_instant) = Default::default();
        let (rng, now, ranks_per_pod) =
            (StdRng::seed_from_u64(seed), Instant::now(), shape.ranks_per_pod as usize);
        let (control, network) = (Control::new(shape), Network::new());
        let mut cluster = Self {
            rng,
            ranks_per_pod,
            pods,
            control,
            network,
            frozen,
            now,
            tile_bytes_sent,
            directions,
            epochs,
            windows,
            calls,
            results,
            tickets,
            connections,
            steps_this_instant,
        };
        (0..shape.pods).for_each(|index| _ = cluster.add_pod(PodIndex(index)));
        cluster.network.push(now, None, Happening::Control(Message::Connect));
        cluster
    }

    pub fn add_pod(&mut self, index: PodIndex) -> Host {
        let (host, mut key) = (self.pods.len(), [0; 32]);
        key[..8].copy_from_slice(&(host as u64).to_be_bytes());
        let (name, node, address) = (host.to_string(), "simulator".into(), [127, 0, 0, 1].into());
        let member = Member { index, name, node, address, ports: vec![], key: PublicKey(key) };
        let (timeout, peer_timeout) = (Duration::from_secs(600), Duration::from_secs(5));
        let config = Config {
            ranks_per_pod: self.ranks_per_pod as u32,
            timeout,
            peer_timeout,
            max_saved_bytes: 0,
            records: true,
        };
        let (peers, stream, is_paused, is_dead, next_tick) = Default::default();
        self.pods.push(Pod {
            member,
            engine: Engine::new(config, self.now),
            peers,
            stream,
            is_paused,
            is_dead,
            next_tick,
        });
        self.act(host, Engine::attach_launcher);
        host
    }

    pub fn size(&self) -> usize {
        self.pods.len() * self.ranks_per_pod
    }

    pub fn later(&mut self, channel: Channel, happening: Happening) {
        let at = self.now + delay(&mut self.rng);
        self.network.push(at, Some(channel), happening);
    }

    pub fn exit(&mut self, rank: usize, ending: Ending) {
        self.calls.retain(|_, made| made.rank != rank);
        self.results.retain(|_, (other, _)| *other != rank);
        self.windows.remove(&rank);
        self.epochs.remove(&rank);
        let local = LocalRank((rank % self.ranks_per_pod) as u32);
        let end = move |engine: &mut Engine| {
            engine.end_rank(local, &ending);
            engine.close_client(ClientId(rank as u64));
        };
        self.later(
            Channel::ToSidecar(rank),
            Happening::Act(rank / self.ranks_per_pod, Box::new(end)),
        );
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.step(end) {}
    }

    /// Lets whatever waited for a fault to end go on.
    pub fn resume(&mut self) {
        self.network.retry(|_| true);
        (0..self.pods.len()).for_each(|host| self.act(host, |_| ()));
    }

    /// Returns false, with the clock at `end`, if nothing happens before then.
    pub fn step(&mut self, end: Instant) -> bool {
        let (pods, frozen, ranks_per_pod) = (&self.pods, &self.frozen, self.ranks_per_pod);
        let connections = &self.connections;
        let takes = |happening: &Happening| match happening {
            Happening::Frame { from, to, connection, .. } => {
                let is_lost = pods[*to].is_dead || *connection != connections[&pair(*from, *to)];
                is_lost || (!pods[*to].is_paused && pods[*to].trusts(&pods[*from].member))
            }
            Happening::Notice(rank, _) => {
                !frozen.contains(rank) && !pods[rank / ranks_per_pod].is_paused
            }
            Happening::Act(host, _) | Happening::Control(Message::Down(host, ..)) => {
                !pods[*host].is_paused
            }
            Happening::Tick(_) | Happening::Control(_) => true,
        };
        let Some((at, happening)) = self.network.pop(end, takes) else {
            self.now = self.now.max(end);
            return false;
        };
        self.steps_this_instant = if at > self.now { 0 } else { self.steps_this_instant + 1 };
        assert!(self.steps_this_instant < STEPS_AN_INSTANT, "time stands still");
        self.now = self.now.max(at);
        match happening {
            Happening::Frame { from, to, connection, .. }
                if connection != self.connections[&pair(from, to)] => {}
            Happening::Frame { from, to, bytes: Some(bytes), .. } => {
                let frame =
                    Decoder::default().next(&mut &bytes[..]).ok().flatten().expect("a whole frame");
                self.inject(from, to, frame);
            }
            Happening::Frame { from, to, bytes: None, .. } => {
                let index = self.pods[from].member.index;
                self.act(to, |engine| engine.lose_pod(index, "its connection ended"));
            }
            Happening::Act(host, action) => self.act(host, action),
            Happening::Notice(_, event) => self.notice(event),
            Happening::Tick(host) if self.pods[host].next_tick == Some(at) => {
                self.pods[host].next_tick = None;
                self.act(host, |_| ());
            }
            Happening::Tick(_) => {}
            Happening::Control(message) => self.control(message),
        }
        true
    }

    pub fn inject(&mut self, from: Host, to: Host, frame: Frame) {
        let index = self.pods[from].member.index;
        self.act(to, |engine| engine.receive(index, frame));
    }

    /// As in the sidecar, a pod closes its connections to pods that are not its peers any more.
    pub fn set_roster(&mut self, host: Host, roster: Arc<Roster>) {
        let pod = &mut self.pods[host];
        let index =
            Some(pod.member.index).filter(|index| roster.member(*index) == Some(&pod.member));
        let before = std::mem::replace(&mut pod.peers, index.map(|_| roster.clone()));
        for member in before.iter().flat_map(|roster| &roster.members) {
            let other = host_of(member);
            if !self.pods[host].trusts(member)
                && let Some(connection) = self.connections.get_mut(&pair(host, other))
            {
                *connection += 1;
                if self.pods[other].trusts(&self.pods[host].member) {
                    self.send(host, other, None, None);
                }
            }
        }
        self.network.retry(|channel| matches!(channel, Channel::Link(_, to, _) if *to == host));
        self.act(host, |engine| engine.set_roster(roster, index));
    }

    fn send(&mut self, from: Host, to: Host, lane: Option<usize>, bytes: Option<Vec<u8>>) {
        let connection = *self.connections.entry(pair(from, to)).or_default();
        self.later(Channel::Link(from, to, lane), Happening::Frame { from, to, connection, bytes });
    }

    pub fn act(&mut self, host: Host, action: impl FnOnce(&mut Engine)) {
        let pod = &mut self.pods[host];
        if pod.is_dead || pod.is_paused {
            return;
        }
        pod.engine.tick(self.now);
        action(&mut pod.engine);
        let soon = pod.engine.work().then(|| self.now + delay(&mut self.rng));
        let tick = soon.unwrap_or(pod.engine.next_tick());
        if pod.next_tick.is_none_or(|planned| tick < planned) {
            pod.next_tick = Some(tick);
            self.network.push(tick, None, Happening::Tick(host));
        }
        while let Some(event) = self.pods[host].engine.poll() {
            match event {
                Event::Send(to, frame) => {
                    let Some(to) = self.pods[host]
                        .peers
                        .as_ref()
                        .and_then(|roster| roster.member(to))
                        .map(host_of)
                    else {
                        continue;
                    };
                    let mut bytes = PREAMBLE.to_vec();
                    frame.encode_head(&mut bytes);
                    bytes.extend_from_slice(&frame.payload);
                    self.tile_bytes_sent += frame.payload.len();
                    self.send(host, to, frame.lane(LANES), Some(bytes));
                }
                Event::Output(id, _) | Event::Copy(id, _) | Event::Finished(id, _) => {
                    let rank = id.client.0 as usize;
                    self.later(Channel::ToClient(rank), Happening::Notice(rank, event));
                }
                Event::Report(report) => self.report(host, *report),
                Event::Direct(direction) => self.directions.push_back((host, direction)),
            }
        }
    }
}

impl Pod {
    fn trusts(&self, other: &Member) -> bool {
        self.peers
            .as_ref()
            .and_then(|roster| roster.member(other.index))
            .is_some_and(|member| member.key == other.key)
    }
}

fn pair(a: Host, b: Host) -> (Host, Host) {
    (a.min(b), a.max(b))
}
