//! `save` and `load`: arrays that outlive a rank's process.
//!
//! A save is copied into new memory, and replaces the old array only once it is whole. Each rank's
//! saves and loads run one at a time, in order.
//!
//! The limit on what a pod may save covers its [`Areas`] too.
//!
//! One key is special: it holds the job's [`Milestone`], which all of the pod's ranks share.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use paceline_core::{
    ArraySpec, DType, PodIndex, Rank, Reduction,
    schedule::{self, CHUNK_BYTES, Placement},
};
use paceline_protocol::{
    Fault, GroupId, LocalRank, Operation, Reply, Seq, peer::Flow, roster::Milestone,
};

use super::{
    areas::Areas,
    clients::Clients,
    links::Links,
    open::Open,
    transfer::{Advance, Transfer},
};
use crate::{
    interface::{CallId, Input},
    peers::Peers,
};

/// Counted for each key besides its bytes, so that empty arrays are bounded too.
const ENTRY_BYTES: u64 = 1024;
/// What a memory limit must leave for calls, or half of a limit that is less than twice as much.
const WORKING_BYTES: u64 = 256 << 20;

struct Moving {
    open: Open,
    array: ArraySpec,
    transfer: Transfer,
    /// What the save adds to the pod's total.
    growth_bytes: u64,
}

#[derive(Default)]
struct Queue {
    moving: Option<Moving>,
    waiting: VecDeque<Open>,
}

pub struct Saved {
    limit_bytes: u64,
    /// The memory limit of the process.
    memory_bytes: u64,
    held_bytes: u64,
    arrays: BTreeMap<(LocalRank, String), (ArraySpec, Bytes)>,
    areas: Areas,
    queues: BTreeMap<LocalRank, Queue>,
    milestone: Option<(ArraySpec, Bytes)>,
    /// One that a rank has saved, until the engine takes it.
    new_milestone: Option<Milestone>,
}

fn milestone_array() -> ArraySpec {
    ArraySpec::new(DType::Int64, &[2])
}

fn cost(key: &str, array: &ArraySpec) -> u64 {
    ENTRY_BYTES + (key.len() + paceline_protocol::peer::wire_bytes(array)) as u64 + array.bytes()
}

impl Saved {
    pub fn new(limit_bytes: u64) -> Self {
        Self {
            limit_bytes,
            memory_bytes: u64::MAX,
            held_bytes: 0,
            arrays: BTreeMap::new(),
            areas: Areas::default(),
            queues: BTreeMap::new(),
            milestone: None,
            new_milestone: None,
        }
    }

    pub fn limit_memory(&mut self, bytes: u64) {
        self.memory_bytes = bytes;
    }

    /// What saves and areas may take of the memory.
    fn room_bytes(&self) -> u64 {
        self.memory_bytes - WORKING_BYTES.min(self.memory_bytes / 2)
    }

    /// What the saves really take. An array that is being replaced counts beside the new one.
    fn resident_bytes(&self) -> u64 {
        let moving = self.queues.values().filter_map(|queue| queue.moving.as_ref());
        let saving = moving.filter(|it| matches!(it.open.call.operation, Operation::Save { .. }));
        self.held_bytes + saving.map(|moving| moving.array.bytes()).sum::<u64>()
    }

    fn lack_of_memory(&self, needed_bytes: u64) -> String {
        format!(
            "the pod's saves would take {needed_bytes} bytes, and the sidecar's memory limit of {} \
             leaves them {}; raise maxSavedBytes, or the limit in sidecarResources if that is set",
            self.memory_bytes,
            self.room_bytes()
        )
    }

    pub fn set_milestone(&mut self, Milestone { training, steps }: Milestone) {
        let data = [training.to_ne_bytes(), steps.to_ne_bytes()].concat();
        self.milestone = Some((milestone_array(), data.into()));
    }

    pub fn take_new_milestone(&mut self) -> Option<Milestone> {
        self.new_milestone.take()
    }

    pub fn areas(&self) -> &Areas {
        &self.areas
    }

    /// What the saves take, with those that are being made.
    fn saves_bytes(&self) -> u64 {
        let moving = self.queues.values().filter_map(|queue| queue.moving.as_ref());
        self.held_bytes + moving.map(|moving| moving.growth_bytes).sum::<u64>()
    }

    pub fn reserve(&mut self, rank: LocalRank, key: &str, bytes: u64) -> Result<(), Fault> {
        let (limit, saves) = (self.limit_bytes, self.saves_bytes());
        let (allowed, resident) = (limit.saturating_sub(saves), self.resident_bytes());
        let room = self.room_bytes().saturating_sub(resident);
        self.areas.reserve(rank, key, bytes, allowed.min(room)).map_err(|needed| {
            if needed <= allowed {
                return Fault::limit(self.lack_of_memory(needed.saturating_add(resident)));
            }
            Fault::limit(format!(
                "the pod's ranks may save {limit} bytes, and need at least {}; raise \
                 --max-saved-bytes or maxSavedBytes",
                needed.saturating_add(saves)
            ))
        })
    }

    pub fn submit(&mut self, open: Open) {
        self.queues.entry(open.call.local_rank).or_default().waiting.push_back(open);
    }

    /// Gives each rank's oldest call a turn. Returns true if any moved.
    pub fn work(&mut self, clients: &mut Clients, peers: &mut Peers) -> bool {
        let (mut moved, mut next) = (false, LocalRank(0));
        while let Some((&rank, queue)) = self.queues.range_mut(next..).next() {
            next = LocalRank(rank.0 + 1);
            let Some(mut moving) = queue.moving.take() else {
                match queue.waiting.pop_front() {
                    Some(open) => self.begin(clients, peers.pod(), open),
                    None => drop(self.queues.remove(&rank)),
                }
                moved = true;
                continue;
            };
            let calls = std::slice::from_mut(&mut moving.open);
            let advance =
                moving.transfer.advance(clients, peers, calls).expect("no peer has a part in it");
            moved |= advance != Advance::Blocked;
            match advance {
                Advance::Done => self.end(clients, moving),
                _ => queue.moving = Some(moving),
            }
        }
        moved
    }

    fn begin(&mut self, clients: &mut Clients, pod: PodIndex, mut open: Open) {
        let (array, growth_bytes) = match self.prepare(clients, &mut open) {
            Ok(Some(prepared)) => prepared,
            Ok(None) => return clients.finish(open, Ok(Reply::Nothing)),
            Err(fault) => return clients.finish(open, Err(fault)),
        };
        let (here, ends) = (Placement::new(vec![pod]), (Rank(0), Rank(0)));
        let steps = schedule::message(&here, pod, ends, array.bytes(), CHUNK_BYTES as u64);
        let flow = Flow::Collective(Seq(0));
        let transfer = Transfer::new(
            GroupId::WORLD,
            flow,
            Reduction::BYTES,
            steps.into(),
            1,
            Links::default(),
        );
        let queue = self.queues.entry(open.call.local_rank).or_default();
        queue.moving = Some(Moving { open, array, transfer, growth_bytes });
    }

    /// Points the call's transfer at the array's memory. `None` is a load that finds nothing.
    fn prepare(
        &self,
        clients: &mut Clients,
        open: &mut Open,
    ) -> Result<Option<(ArraySpec, u64)>, Fault> {
        let find = |key: &String| match key.as_str() {
            Milestone::KEY => self.milestone.as_ref(),
            _ => self.arrays.get(&(open.call.local_rank, key.clone())),
        };
        match open.call.operation.clone() {
            Operation::Save { key, array } if key == Milestone::KEY => {
                if array != milestone_array() {
                    return Err(Fault::usage(format!("{key:?} takes {}", milestone_array())));
                }
                open.gathered = Some(vec![0; array.bytes() as usize]);
                Ok(Some((array, 0)))
            }
            Operation::Save { key, array } => {
                let old_bytes = find(&key).map_or(0, |(old, _)| cost(&key, old));
                let growth_bytes = cost(&key, &array).saturating_sub(old_bytes);
                let taken = self.saves_bytes() + self.areas.held_bytes();
                if taken + growth_bytes > self.limit_bytes {
                    return Err(Fault::limit(format!(
                        "cannot save {array} as {key:?}: the pod's ranks may save {} bytes, and have \
                         saved {taken}; raise --max-saved-bytes or maxSavedBytes",
                        self.limit_bytes
                    )));
                }
                let peak = self.resident_bytes() + self.areas.held_bytes() + array.bytes();
                if peak > self.room_bytes() {
                    let cause = self.lack_of_memory(peak);
                    return Err(Fault::limit(format!("cannot save {array} as {key:?}: {cause}")));
                }
                open.gathered = Some(vec![0; array.bytes() as usize]);
                Ok(Some((array, growth_bytes)))
            }
            Operation::Load { key, array: out } => {
                let Some((array, data)) = find(&key) else { return Ok(None) };
                if let Some(out) = out.filter(|out| out != array) {
                    return Err(Fault::usage(format!("out is {out}, but {key:?} holds {array}")));
                }
                open.call.input = Input::Owned(data.clone());
                clients.expect_output(open, array);
                Ok(Some((array.clone(), 0)))
            }
            other => unreachable!("{other} is neither a save nor a load"),
        }
    }

    fn end(&mut self, clients: &mut Clients, Moving { mut open, array, .. }: Moving) {
        let Operation::Save { key, .. } = &open.call.operation else {
            return clients.finish_written(open, &array, None);
        };
        let data = Bytes::from(open.gathered.take().unwrap_or_default());
        if let (Milestone::KEY, &[training, steps]) = (key.as_str(), data.as_chunks().0) {
            let (training, steps) = (u64::from_ne_bytes(training), u64::from_ne_bytes(steps));
            self.new_milestone = Some(Milestone { training, steps });
            self.milestone = Some((array, data));
            return clients.finish(open, Ok(Reply::Nothing));
        }
        self.held_bytes += cost(key, &array);
        if let Some((old, _)) =
            self.arrays.insert((open.call.local_rank, key.clone()), (array, data))
        {
            self.held_bytes -= cost(key, &old);
        }
        clients.finish(open, Ok(Reply::Nothing));
    }

    /// Gives up these calls. What was saved before stays.
    pub fn abandon(&mut self, clients: &mut Clients, chosen: impl Fn(CallId) -> bool) {
        for queue in self.queues.values_mut() {
            let moving = queue
                .moving
                .take_if(|moving| chosen(moving.open.call.id))
                .map(|moving| moving.open);
            let (given_up, kept): (VecDeque<_>, _) =
                queue.waiting.drain(..).partition(|open| chosen(open.call.id));
            queue.waiting = kept;
            for open in moving.into_iter().chain(given_up) {
                clients.finish(open, Err(Fault::usage("the call was cancelled")));
            }
        }
    }
}
