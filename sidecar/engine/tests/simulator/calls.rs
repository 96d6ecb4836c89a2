//! The ranks' side of a call: its arrays, and the copies that the engine asks for.

use std::time::Duration;

use paceline_engine::{Call, CallId, ClientId, Event, Input, Memory, Output, Region};
use paceline_protocol::{
    GroupId, LocalRank, Operation, Reply, Target, checkpoint,
    limits::INLINE_BYTES,
    session::{ChunkCopy, Direction},
};
use rand::RngExt;

use crate::{
    cluster::{Cluster, Happening, Made, Ticket},
    network::Channel,
    staging::Slots,
};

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
            other => !(self.may_be_large)(other),
        };
        let has_no_output = match &operation {
            Operation::Checkpoint(call) => *call != checkpoint::Call::Locate,
            other => matches!(other, Operation::Send { .. } | Operation::Save { .. }),
        };
        let shared = self.rng.random_ratio(1, if is_small { 20 } else { 3 });
        let client = ClientId(rank as u64);
        let pod = rank / self.ranks_per_pod;
        if !is_small && !self.staging_buffers.contains_key(&rank) {
            let slots = Slots::default();
            self.staging_buffers.insert(rank, slots.clone());
            self.later(
                Channel::ToSidecar(rank),
                Happening::Act(pod, Box::new(move |engine| engine.open_client(client, slots))),
            );
        }
        let shared_output = known_output
            .filter(|_| shared)
            .map(|array| Region::new(vec![0; array.bytes() as usize]));
        self.tickets += 1;
        let call = Call {
            id: CallId { client, number: self.tickets },
            local_rank: LocalRank((rank % self.ranks_per_pod) as u32),
            epoch: self.epochs.get(&rank).copied(),
            group,
            remarks: Default::default(),
            offers: false,
            not_finite: false,
            residual: None,
            timeout,
            input: match &input {
                None => Input::Nothing,
                Some(data) if shared => {
                    let in_place = shared_output.clone().filter(|_| operation.works_in_place());
                    let block = in_place.unwrap_or_else(|| Region::new(vec![0; data.len()]));
                    block.lock().write(0, data);
                    Input::Shared(block)
                }
                Some(data) if data.len() as u64 <= INLINE_BYTES => {
                    Input::Owned(data.clone().into())
                }
                Some(_) => Input::Streamed,
            },
            output: match &shared_output {
                Some(block) => Output::Shared(block.clone()),
                None if has_no_output => Output::Nothing,
                None => Output::Streamed,
            },
            operation,
        };
        let ticket = Ticket(self.tickets);
        let input = input.unwrap_or_default();
        self.calls.insert(ticket, Made { rank, input, output: vec![], shared_output });
        self.later(
            Channel::ToSidecar(rank),
            Happening::Act(pod, Box::new(|engine| engine.submit(call))),
        );
        ticket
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
            Event::Copy(_, ChunkCopy { direction, stripes, offset_bytes, len_bytes, slot }) => {
                let staging =
                    &mut self.staging_buffers.get_mut(&rank).expect("a staging buffer")[slot];
                let mut at = 0;
                for run in stripes.runs(offset_bytes, len_bytes as u64) {
                    match direction {
                        Direction::FromInput => {
                            staging.modify(at, run.len()).copy_from_slice(&made.input[run.clone()])
                        }
                        Direction::ToOutput => {
                            made.output[run.clone()].copy_from_slice(staging.read(at, run.len()))
                        }
                    }
                    at += run.len();
                }
                self.act(rank / self.ranks_per_pod, |engine| engine.copied(id.client, 1));
            }
            Event::Finished(_, mut result) => {
                if let Ok(Reply::Array { array, data: data @ None, .. }) = &mut result {
                    let shared = (made.shared_output.take())
                        .map(|block| block.lock().read(0, array.bytes() as usize).to_vec());
                    *data = Some(shared.unwrap_or(std::mem::take(&mut made.output)).into());
                }
                self.calls.remove(&ticket);
                self.results.insert(ticket, (rank, result));
            }
            _ => unreachable!(),
        }
    }
}
