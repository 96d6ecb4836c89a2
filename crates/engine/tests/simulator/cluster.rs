//! A whole job in one thread: real engines, with made-up links, clients and time.
//!
//! Everything that happens later is an entry in one queue, with a delay drawn from the seed. Each
//! channel of each link keeps its order, and nothing else does. Frames pass through the real codec.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, schedule::TILE_BYTES};
use paceline_engine::{Call, CallId, ClientId, Config, Engine, Event, Input, Memory, Output};
use paceline_protocol::{
    Epoch, Fault, GroupId, LocalRank, Operation, Reply, Target,
    launch::Ending,
    limits::INLINE_BYTES,
    peer::{Decoder, Frame, PREAMBLE},
    roster::{Member, PublicKey, Roster},
    session::{Direction, Shared, TileCopy, WINDOW_BYTES},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const LANES: usize = 3;
/// More than any scenario needs, so that a livelock fails instead of hanging.
const STEP_LIMIT: u64 = 2_000_000;

#[derive(Clone)]
struct Block(Arc<Shared>);

impl Block {
    fn new(bytes: usize) -> Self {
        Self(Arc::new(Shared::create(bytes).expect("memory").0))
    }
}

impl Memory for Block {
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn read(&self, offset: usize, len: usize) -> &[u8] {
        self.0.read(offset, len)
    }

    fn write(&mut self, offset: usize, data: &[u8]) {
        self.0.write(offset, data);
    }
}

/// A call that a rank has made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Made {
    rank: usize,
    input: Vec<u8>,
    output: Vec<u8>,
    shared_output: Option<Block>,
    result: Option<Result<Reply, Fault>>,
}

enum Happening {
    Roster(usize, Arc<Roster>),
    Frame(usize, usize, Vec<u8>),
    Submit(usize, Box<Call>),
    /// The client acts on one of the engine's events.
    Notice(usize, Event),
    Exit(usize, Ending),
    Work(usize),
}

/// What keeps its order: a link's channel, or one direction between a rank and its sidecar.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Channel {
    Link(usize, usize, Option<usize>),
    ToSidecar(usize),
    ToClient(usize),
}

pub struct Cluster {
    pub rng: StdRng,
    pub ranks_per_pod: usize,
    pub engines: Vec<Engine>,
    /// These ranks have stopped acting on notices.
    pub frozen: BTreeSet<usize>,
    /// Frames to and from these pods vanish.
    pub cut_off: BTreeSet<usize>,
    pub now: Instant,
    pub tile_bytes_sent: usize,
    queue: BTreeMap<(Instant, u64), Happening>,
    channel_ends: BTreeMap<Channel, Instant>,
    windows: Vec<Block>,
    calls: Vec<Made>,
    counter: u64,
}

impl Cluster {
    pub fn new(seed: u64, pods: usize, ranks_per_pod: usize) -> Self {
        let now = Instant::now();
        let (timeout, peer_timeout) = (Duration::from_secs(600), Duration::from_secs(5));
        let config = Config { ranks_per_pod: ranks_per_pod as u32, timeout, peer_timeout };
        let mut engines: Vec<_> = (0..pods).map(|_| Engine::new(config.clone(), now)).collect();
        let windows: Vec<_> = (0..pods * ranks_per_pod).map(|_| Block::new(WINDOW_BYTES)).collect();
        for (rank, window) in windows.iter().enumerate() {
            engines[rank / ranks_per_pod]
                .open_client(ClientId(rank as u64), Box::new(window.clone()));
        }
        let (frozen, cut_off, queue, channel_ends, calls) = Default::default();
        let rng = StdRng::seed_from_u64(seed);
        let mut cluster = Self {
            rng,
            ranks_per_pod,
            engines,
            frozen,
            cut_off,
            now,
            tile_bytes_sent: 0,
            queue,
            channel_ends,
            windows,
            calls,
            counter: 0,
        };
        cluster.announce(1, &(0..pods).collect::<Vec<_>>());
        cluster
    }

    pub fn size(&self) -> usize {
        self.windows.len()
    }

    /// Plays the coordinator. Each pod gets the roster at another time.
    pub fn announce(&mut self, epoch: u64, pods: &[usize]) {
        let member = |&pod: &usize| Member {
            index: PodIndex(pod as u32),
            name: pod.to_string(),
            node: "simulator".into(),
            address: [127, 0, 0, 1].into(),
            ports: vec![],
            key: PublicKey([0; 32]),
        };
        let members = pods.iter().map(member).collect();
        let roster = Arc::new(Roster {
            epoch: Epoch(epoch),
            ranks_per_pod: self.ranks_per_pod as u32,
            members,
        });
        pods.iter().for_each(|pod| self.later(None, Happening::Roster(*pod, roster.clone())));
    }

    /// Mostly microseconds, and now and then up to 50 ms.
    fn later(&mut self, channel: Option<Channel>, happening: Happening) {
        let most_us = if self.rng.random_ratio(1, 20) { 50_000 } else { 300 };
        let mut at = self.now + Duration::from_micros(self.rng.random_range(0..most_us));
        if let Some(end) = channel.map(|channel| self.channel_ends.entry(channel).or_insert(at)) {
            at = at.max(*end);
            *end = at;
        }
        self.counter += 1;
        self.queue.insert((at, self.counter), happening);
    }

    /// Ranks are numbered as in the first epoch. Arrays travel in any of the ways that they can.
    pub fn call(
        &mut self,
        rank: usize,
        group: GroupId,
        operation: Operation,
        input: Option<Vec<u8>>,
        timeout: Option<Duration>,
    ) -> Ticket {
        let shared = self.rng.random_ratio(1, 3);
        let known_output = match &operation {
            Operation::Reduce { to: Target::All, .. }
            | Operation::Broadcast { .. }
            | Operation::Recv { .. } => operation.array(),
            Operation::Move { out, .. } => out.as_ref(),
            _ => None,
        };
        let shared_output =
            known_output.filter(|_| shared).map(|array| Block::new(array.bytes() as usize));
        let call = Call {
            id: CallId { client: ClientId(rank as u64), number: self.calls.len() as u64 },
            local_rank: LocalRank((rank % self.ranks_per_pod) as u32),
            epoch: None,
            group,
            remarks: Default::default(),
            timeout,
            input: match &input {
                None => Input::Nothing,
                Some(data) if shared => {
                    let in_place = shared_output.clone().filter(|_| operation.works_in_place());
                    let mut block = in_place.unwrap_or_else(|| Block::new(data.len()));
                    block.write(0, data);
                    Input::Shared(Box::new(block))
                }
                Some(data) if data.len() as u64 <= INLINE_BYTES => {
                    Input::Owned(data.clone().into())
                }
                Some(_) => Input::Streamed,
            },
            output: match &shared_output {
                Some(block) => Output::Shared(Box::new(block.clone())),
                None if matches!(operation, Operation::Send { .. }) => Output::Nothing,
                None => Output::Streamed,
            },
            operation,
        };
        self.calls.push(Made {
            rank,
            input: input.unwrap_or_default(),
            output: vec![],
            shared_output,
            result: None,
        });
        self.later(Some(Channel::ToSidecar(rank)), Happening::Submit(rank, Box::new(call)));
        Ticket(self.calls.len() as u64 - 1)
    }

    pub fn exit(&mut self, rank: usize, ending: Ending) {
        self.frozen.insert(rank);
        self.later(Some(Channel::ToSidecar(rank)), Happening::Exit(rank, ending));
    }

    /// Runs the job until this call has finished. An array's bytes are always in the reply.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Reply, Fault> {
        assert!(
            !self.frozen.contains(&self.calls[ticket.0 as usize].rank),
            "a frozen rank hears nothing"
        );
        for _ in 0..STEP_LIMIT {
            if let Some(result) = self.calls[ticket.0 as usize].result.take() {
                return result;
            }
            self.step();
        }
        panic!("the job makes no progress");
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    fn step(&mut self) {
        let (tick, pod) = self.engines.iter().map(Engine::next_tick).zip(0..).min().expect("a pod");
        let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= tick) else {
            self.now = self.now.max(tick);
            return self.act(pod, |_| ());
        };
        let ((at, _), happening) = entry.remove_entry();
        self.now = self.now.max(at);
        let local = |rank: usize| {
            (rank / self.ranks_per_pod, LocalRank((rank % self.ranks_per_pod) as u32))
        };
        match happening {
            Happening::Roster(pod, roster) => {
                self.act(pod, |engine| engine.set_roster(roster, PodIndex(pod as u32)))
            }
            Happening::Frame(from, to, _)
                if self.cut_off.contains(&from) || self.cut_off.contains(&to) => {}
            Happening::Frame(from, to, bytes) => {
                let frame =
                    Decoder::default().next(&mut &bytes[..]).ok().flatten().expect("a whole frame");
                self.inject(from, to, frame);
            }
            Happening::Submit(rank, call) => self.act(local(rank).0, |engine| engine.submit(*call)),
            Happening::Notice(rank, _) if self.frozen.contains(&rank) => {}
            Happening::Notice(rank, event) => self.notice(rank, event),
            Happening::Exit(rank, ending) => {
                let (pod, local) = local(rank);
                self.act(pod, |engine| drop(engine.end_rank(local, &ending)));
            }
            Happening::Work(pod) => self.act(pod, |_| ()),
        }
    }

    pub fn inject(&mut self, from: usize, to: usize, frame: Frame) {
        self.act(to, |engine| engine.receive(PodIndex(from as u32), frame));
    }

    pub fn act(&mut self, pod: usize, action: impl FnOnce(&mut Engine)) {
        self.engines[pod].tick(self.now);
        action(&mut self.engines[pod]);
        if self.engines[pod].work() {
            self.later(None, Happening::Work(pod));
        }
        while let Some(event) = self.engines[pod].poll() {
            match event {
                Event::Send(PodIndex(to), frame) => {
                    let mut bytes = PREAMBLE.to_vec();
                    frame.encode_head(&mut bytes);
                    bytes.extend_from_slice(&frame.payload);
                    self.tile_bytes_sent += frame.payload.len();
                    let channel = Channel::Link(pod, to as usize, frame.lane(LANES));
                    self.later(Some(channel), Happening::Frame(pod, to as usize, bytes));
                }
                Event::Output(id, _) | Event::Copy(id, _) | Event::Finished(id, _) => {
                    let rank = id.client.0 as usize;
                    self.later(Some(Channel::ToClient(rank)), Happening::Notice(rank, event));
                }
                Event::Standing(_) => {}
            }
        }
    }

    fn notice(&mut self, rank: usize, event: Event) {
        match event {
            Event::Output(id, array) => {
                self.calls[id.number as usize].output = vec![0xee; array.bytes() as usize]
            }
            Event::Copy(id, TileCopy { direction, stripes, offset_bytes, len_bytes, slot }) => {
                let (made, window) = (&mut self.calls[id.number as usize], &mut self.windows[rank]);
                let mut at = slot * TILE_BYTES;
                for run in stripes.runs(offset_bytes, len_bytes as u64) {
                    match direction {
                        Direction::FromInput => window.write(at, &made.input[run.clone()]),
                        Direction::ToOutput => {
                            made.output[run.clone()].copy_from_slice(window.read(at, run.len()))
                        }
                    }
                    at += run.len();
                }
                self.act(rank / self.ranks_per_pod, |engine| engine.copied(id.client, 1));
            }
            Event::Finished(id, mut result) => {
                let made = &mut self.calls[id.number as usize];
                if let Ok(Reply::Array { array, data: data @ None, .. }) = &mut result {
                    let shared = made
                        .shared_output
                        .take()
                        .map(|block| block.read(0, array.bytes() as usize).to_vec());
                    *data = Some(shared.unwrap_or(std::mem::take(&mut made.output)).into());
                }
                made.input = Vec::new();
                assert!(made.result.replace(result).is_none(), "a call finished twice");
            }
            Event::Send(..) | Event::Standing(_) => unreachable!(),
        }
    }
}
