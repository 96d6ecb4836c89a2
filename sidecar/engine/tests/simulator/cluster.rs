//! A whole job in one thread: real engines and the real coordinator's decisions, with made-up
//! links, clients and time. Frames pass through the real codec.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_coordinator::{Replacement, Shape};
use paceline_core::PodIndex;
use paceline_engine::{ClientId, Config, Engine, Event, Region};
use paceline_protocol::{
    Epoch, Fault, LocalRank, Operation, Reply,
    launch::{Direction, Ending},
    peer::{Body, Frame, PREAMBLE},
    roster::{Member, PublicKey, Report, Roster},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    coordinator::{Control, Message, Stream},
    network::{COORDINATOR, Channel, Host, Network, delay},
    staging::Slots,
    traffic::Traffic,
};

const LANES: usize = 3;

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
    Notice(usize, Box<Event>),
    /// A lane finishes a task, even if its pod has just been paused.
    Compute(Host, Box<dyn FnOnce()>),
    Tick(Host),
    Control(Message),
}

pub struct Pod {
    pub member: Member,
    pub engine: Engine,
    /// The roster that its links follow, if it is on it.
    pub peers: Option<Arc<Roster>>,
    pub stream: Stream,
    pub traffic: Traffic,
    pub is_paused: bool,
    pub is_dead: bool,
    pub next_tick: Option<Instant>,
}

/// A call that a rank has made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

pub struct Made {
    pub rank: usize,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub shared_output: Option<Region>,
}

pub struct Cluster {
    pub rng: StdRng,
    pub ranks_per_pod: usize,
    pub pods: Vec<Pod>,
    /// Pods are put on this many nodes in turn.
    nodes: usize,
    /// Likewise for zones.
    zones: usize,
    pub control: Control,
    pub network: Network<Happening>,
    /// These ranks have stopped acting on notices.
    pub frozen: BTreeSet<usize>,
    pub now: Instant,
    pub chunk_bytes_sent: usize,
    /// What the launchers have been told.
    pub directions: VecDeque<(Host, Direction)>,
    /// The epoch that a rank's calls name, if any.
    pub epochs: BTreeMap<usize, Epoch>,
    /// Calls for which this is false need no staging buffer.
    pub may_be_large: fn(&Operation) -> bool,
    pub staging_buffers: BTreeMap<usize, Slots>,
    pub calls: BTreeMap<Ticket, Made>,
    pub results: BTreeMap<Ticket, (usize, Result<Reply, Fault>)>,
    pub tickets: u64,
    pub connections: BTreeMap<(Host, Host), u64>,
    /// A new connection takes up to this long to open. These are the times at which they do.
    pub longest_handshake: Duration,
    handshakes: BTreeMap<(Host, Host), Instant>,
    pub steps_this_instant: u64,
}

pub fn host_of(member: &Member) -> Host {
    member.name.parse().expect("a pod's name is its number")
}

impl Cluster {
    pub fn new(seed: u64, pods: usize, ranks_per_pod: usize) -> Self {
        let pods = pods as u32;
        let ranks_per_pod = ranks_per_pod as u32;
        Self::of(
            seed,
            Shape {
                pods,
                ranks_per_pod,
                min_pods: 1,
                unit_pods: 1,
                max_restarts: 0,
                replacement: Replacement::Never,
            },
        )
    }

    pub fn of(seed: u64, shape: Shape) -> Self {
        let rng = StdRng::seed_from_u64(seed);
        let now = Instant::now();
        let ranks_per_pod = shape.ranks_per_pod as usize;
        let control = Control::new(shape);
        let network = Network::new();
        let mut cluster = Self {
            rng,
            ranks_per_pod,
            pods: Vec::new(),
            nodes: 1 + seed as usize % 5,
            zones: [1, 1, 2, 3][seed as usize % 4],
            control,
            network,
            frozen: BTreeSet::new(),
            now,
            chunk_bytes_sent: 0,
            directions: VecDeque::new(),
            epochs: BTreeMap::new(),
            may_be_large: |_| true,
            staging_buffers: BTreeMap::new(),
            calls: BTreeMap::new(),
            results: BTreeMap::new(),
            tickets: 0,
            connections: BTreeMap::new(),
            longest_handshake: Duration::ZERO,
            handshakes: BTreeMap::new(),
            steps_this_instant: 0,
        };
        (0..shape.pods).for_each(|index| _ = cluster.add_pod(PodIndex(index)));
        cluster.network.push(now, None, Happening::Control(Message::Connect));
        cluster
    }

    pub fn add_pod(&mut self, index: PodIndex) -> Host {
        let host = self.pods.len();
        let mut key = [0; 32];
        key[..8].copy_from_slice(&(host as u64).to_be_bytes());
        let name = host.to_string();
        let node = format!("node-{}", host % self.nodes);
        let zone = format!("zone-{}", host % self.zones);
        let address = [127, 0, 0, 1].into();
        // Groups then differ in how many chunks they keep moving.
        let ports = vec![0; [8, 3, 1][host / 2 % 3]];
        let member = Member { index, name, node, zone, address, ports, key: PublicKey(key) };
        let timeout = Duration::from_secs(600);
        let config = Config {
            ranks_per_pod: self.ranks_per_pod as u32,
            timeout,
            peer_timeout: None,
            max_saved_bytes: 1 << 30,
            records: true,
        };
        self.pods.push(Pod {
            member,
            engine: Engine::new(config, self.now),
            peers: None,
            stream: Stream::default(),
            traffic: Traffic::default(),
            is_paused: false,
            is_dead: false,
            next_tick: None,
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
        self.staging_buffers.remove(&rank);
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

    pub fn thaw(&mut self, rank: usize) {
        self.frozen.remove(&rank);
        self.network.retry(|channel| *channel == Channel::ToClient(rank));
    }

    /// Tells a sidecar that its pod is being stopped.
    pub fn drain(&mut self, host: Host) {
        self.tell(host, Engine::drain);
    }

    /// News that waits for a frozen sidecar.
    pub fn tell(&mut self, host: Host, news: fn(&mut Engine)) {
        self.later(Channel::Link(COORDINATOR, host, Some(0)), Happening::Act(host, Box::new(news)));
    }

    /// Lets whatever waited for a fault to end go on.
    pub fn resume(&mut self) {
        self.network.retry(|_| true);
        (0..self.pods.len()).for_each(|host| self.act(host, |_| ()));
    }

    pub fn report(&mut self, host: Host, report: Report) {
        let stream = &mut self.pods[host].stream;
        stream.report = report.clone();
        let is_open = stream.is_open;
        let message = Message::Up(host, stream.number, report.into());
        if is_open {
            self.later(Channel::Link(host, COORDINATOR, None), Happening::Control(message));
        }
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
        if let Some(bytes) = &bytes {
            let traffic = &mut self.pods[from].traffic;
            (traffic.frames, traffic.bytes) = (traffic.frames + 1, traffic.bytes + bytes.len());
            if traffic.connect(to)
                && !self.pods[to].is_dead
                && self.pods[to].traffic.connect(from)
                && !self.longest_handshake.is_zero()
            {
                let time = self.rng.random_range(Duration::ZERO..self.longest_handshake);
                self.handshakes.insert(pair(from, to), self.now + time);
            }
        }
        let opens = self.handshakes.get(&pair(from, to)).map_or(self.now, |at| self.now.max(*at));
        let frame = Happening::Frame { from, to, connection, bytes };
        self.network.push(opens + delay(&mut self.rng), Some(Channel::Link(from, to, lane)), frame);
    }

    /// Ends a sidecar, which closes its connections.
    pub fn stop(&mut self, host: Host) {
        for other in std::mem::take(&mut self.pods[host].traffic.peers) {
            self.send(host, other, None, None);
        }
        self.pods[host].is_dead = true;
        self.hang_up(host);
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
                    if frame.body == Body::Idle {
                        self.pods[host].traffic.peers.remove(&to);
                        self.pods[to].traffic.peers.remove(&host);
                        continue;
                    }
                    let mut bytes = PREAMBLE.to_vec();
                    frame.encode_head(&mut bytes);
                    bytes.extend(frame.payload.to_vec());
                    self.chunk_bytes_sent += frame.payload.len();
                    self.send(host, to, frame.lane(LANES), Some(bytes));
                }
                Event::Output(id, _) | Event::Copy(id, _) | Event::Finished(id, _) => {
                    let rank = id.client.0 as usize;
                    self.later(Channel::ToClient(rank), Happening::Notice(rank, event.into()));
                }
                Event::Compute(_, task) => {
                    // Lanes finish their tasks in any order.
                    let at = self.now + delay(&mut self.rng);
                    self.network.push(at, None, Happening::Compute(host, Box::new(|| task.run())));
                }
                Event::Report(report) => self.report(host, *report),
                Event::Direct(direction) => self.directions.push_back((host, direction)),
            }
        }
    }
}

impl Pod {
    pub fn trusts(&self, other: &Member) -> bool {
        self.peers
            .as_ref()
            .and_then(|roster| roster.member(other.index))
            .is_some_and(|member| member.key == other.key)
    }
}

pub fn pair(a: Host, b: Host) -> (Host, Host) {
    (a.min(b), a.max(b))
}
