//! The ranks' side of a call: its arrays, and the copies that the engine asks for.

use std::{sync::Arc, time::Duration};

use paceline_core::schedule::TILE_BYTES;
use paceline_engine::{Call, CallId, ClientId, Event, Input, Memory, Output};
use paceline_protocol::{
    Fault, GroupId, LocalRank, Operation, Reply, Target,
    limits::INLINE_BYTES,
    session::{Direction, Shared, TileCopy, WINDOW_BYTES},
};
use rand::RngExt;

use crate::{
    cluster::{Cluster, Happening},
    network::Channel,
};

#[derive(Clone)]
pub struct Block(Arc<Shared>);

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

    fn modify(&self, offset: usize, len: usize, change: &mut dyn FnMut(&mut [u8])) {
        self.0.modify(offset, len, change);
    }
}

/// A call that a rank has made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

pub struct Made {
    pub rank: usize,
    input: Vec<u8>,
    output: Vec<u8>,
    shared_output: Option<Block>,
}

impl Cluster {
    /// Ranks are numbered by pod, in the order in which pods were made. Arrays travel in any of the
    /// ways that they can.
    pub fn call(
        &mut self,
        rank: usize,
        group: GroupId,
        operation: Operation,
        input: Option<Vec<u8>>,
        timeout: Option<Duration>,
    ) -> Ticket {
        let known_output = match &operation {
            Operation::Reduce { to: Target::All, .. }
            | Operation::Broadcast { .. }
            | Operation::Recv { .. } => operation.array(),
            Operation::Move { out, .. } => out.as_ref(),
            _ => None,
        };
        let is_small = match &operation {
            Operation::Join | Operation::Regroup | Operation::Agree { .. } => true,
            Operation::Reduce { array, .. } => array.bytes() <= INLINE_BYTES,
            _ => false,
        };
        // Mapping memory takes most of a short run's time.
        let shared = self.rng.random_ratio(1, if is_small { 20 } else { 3 });
        let (client, pod) = (ClientId(rank as u64), rank / self.ranks_per_pod);
        let new_window =
            (!is_small && !self.windows.contains_key(&rank)).then(|| Block::new(WINDOW_BYTES));
        if let Some(window) = new_window {
            self.windows.insert(rank, window.clone());
            self.later(
                Channel::ToSidecar(rank),
                Happening::Act(
                    pod,
                    Box::new(move |engine| engine.open_client(client, Box::new(window))),
                ),
            );
        }
        let shared_output =
            known_output.filter(|_| shared).map(|array| Block::new(array.bytes() as usize));
        self.tickets += 1;
        let call = Call {
            id: CallId { client, number: self.tickets },
            local_rank: LocalRank((rank % self.ranks_per_pod) as u32),
            epoch: self.epochs.get(&rank).copied(),
            group,
            remarks: Default::default(),
            offers: false,
            not_finite: false,
            timeout,
            input: match &input {
                None => Input::Nothing,
                Some(data) if shared => {
                    let in_place = shared_output.clone().filter(|_| operation.works_in_place());
                    let block = in_place.unwrap_or_else(|| Block::new(data.len()));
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
        let (ticket, input) = (Ticket(self.tickets), input.unwrap_or_default());
        self.calls.insert(ticket, Made { rank, input, output: vec![], shared_output });
        self.later(
            Channel::ToSidecar(rank),
            Happening::Act(pod, Box::new(|engine| engine.submit(call))),
        );
        ticket
    }

    /// Runs the job until this call has finished. An array's bytes are always in the reply.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Reply, Fault> {
        let end = self.now + Duration::from_secs(1000);
        loop {
            if let Some((_, result)) = self.results.remove(&ticket) {
                return result;
            }
            assert!(self.step(end), "the job makes no progress");
        }
    }

    pub fn notice(&mut self, event: Event) {
        let (Event::Output(id, _) | Event::Copy(id, _) | Event::Finished(id, _)) = event else {
            unreachable!()
        };
        let ticket = Ticket(id.number);
        assert!(!self.results.contains_key(&ticket), "a call went on after it had finished");
        // The process that made it may have ended.
        let Some(made) = self.calls.get_mut(&ticket) else { return };
        let rank = made.rank;
        match event {
            Event::Output(_, array) => made.output = vec![0xee; array.bytes() as usize],
            Event::Copy(_, TileCopy { direction, stripes, offset_bytes, len_bytes, slot }) => {
                let (window, mut at) =
                    (self.windows.get_mut(&rank).expect("a window"), slot * TILE_BYTES);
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
            Event::Finished(_, mut result) => {
                if let Ok(Reply::Array { array, data: data @ None, .. }) = &mut result {
                    let shared = (made.shared_output.take())
                        .map(|block| block.read(0, array.bytes() as usize).to_vec());
                    *data = Some(shared.unwrap_or(std::mem::take(&mut made.output)).into());
                }
                self.calls.remove(&ticket);
                self.results.insert(ticket, (rank, result));
            }
            _ => unreachable!(),
        }
    }
}
