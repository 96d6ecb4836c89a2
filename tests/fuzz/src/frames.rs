//! Three engines make real calls, and the frames between them are changed on the way.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, Rank};
use paceline_engine::{Engine, Event};
use paceline_protocol::{
    GroupId, LocalRank, Operation,
    launch::Ending,
    peer::{Decoder, Frame, PREAMBLE},
};
use serde::{Deserialize, Serialize};

use crate::{Target, job, script};

const PODS: usize = 3;
const PREFIX_BYTES: usize = 8;

pub const TARGET: Target = Target { name: "frames", run, seeds };

#[derive(Serialize, Deserialize)]
enum Step {
    /// Each rank whose bit is set makes the call.
    Call(u8, GroupId, Box<Operation>),
    Rounds(u8),
    /// Replaces part of the header of one of the frames that are on their way.
    Splice {
        frame: u8,
        at: u8,
        cut: u8,
        bytes: Vec<u8>,
    },
    Resize {
        frame: u8,
        payload_bytes: u16,
    },
    Repeat {
        frame: u8,
    },
    /// Puts these bytes on the channel from one pod to another.
    Bytes(u8, u8, Vec<u8>),
    Exit {
        rank: u8,
        status: u8,
    },
    Milliseconds(u16),
}

#[derive(Clone)]
struct Parcel {
    from: usize,
    to: usize,
    header: Vec<u8>,
    payload: Vec<u8>,
}

struct Job {
    now: Instant,
    engines: [Engine; PODS],
    decoders: [[Decoder; PODS]; PODS],
    parcels: VecDeque<Parcel>,
    calls: u64,
    /// How many calls have succeeded.
    results: u64,
}

fn run(data: &[u8]) -> bool {
    let now = Instant::now();
    let engines = std::array::from_fn(|pod| {
        let mut engine = job::engine(now);
        engine.set_roster(job::roster(PODS as u32), Some(PodIndex(pod as u32)));
        engine
    });
    let mut job = Job {
        now,
        engines,
        decoders: Default::default(),
        parcels: VecDeque::new(),
        calls: 0,
        results: 0,
    };
    (0..PODS * PODS).for_each(|pair| job.feed(pair / PODS, pair % PODS, &PREAMBLE));
    for step in crate::steps(data) {
        job.take(step);
        job.collect();
    }
    job.take(Step::Rounds(15));
    job.engines.iter().for_each(|engine| drop((engine.state(), engine.trace(0, 4))));
    job.results >= 2
}

impl Job {
    fn take(&mut self, step: Step) -> Option<()> {
        let ranks_per_pod = job::RANKS_PER_POD as usize;
        match step {
            Step::Call(ranks, group, operation) => {
                for rank in (0..PODS * ranks_per_pod).filter(|rank| ranks >> rank & 1 == 1) {
                    self.calls += 1;
                    let call = job::call(self.calls, Rank(rank as u32), group, &operation);
                    self.engines[rank / ranks_per_pod].submit(call);
                }
            }
            Step::Rounds(count) => (0..count % 16).for_each(|_| self.round()),
            Step::Splice { frame, at, cut, bytes } => {
                let header = &mut self.parcels.get_mut(frame.into())?.header;
                let start = header.len().min(at.into());
                header.splice(start..header.len().min(start + usize::from(cut)), bytes);
            }
            Step::Resize { frame, payload_bytes } => {
                self.parcels.get_mut(frame.into())?.payload.resize(payload_bytes.into(), 0);
            }
            Step::Repeat { frame } => {
                self.parcels.push_back(self.parcels.get(frame.into())?.clone())
            }
            Step::Bytes(from, to, bytes) => {
                self.feed(usize::from(from) % PODS, usize::from(to) % PODS, &bytes);
            }
            Step::Exit { rank, status } => {
                let local = LocalRank(u32::from(rank) % job::RANKS_PER_POD);
                let engine = self.engines.get_mut(usize::from(rank) / ranks_per_pod)?;
                engine.end_rank(local, &Ending::Status(status.into()));
            }
            Step::Milliseconds(count) => {
                self.now += Duration::from_millis(count.into());
                self.engines.iter_mut().for_each(|engine| engine.tick(self.now));
            }
        }
        Some(())
    }

    fn round(&mut self) {
        for Parcel { from, to, header, payload } in std::mem::take(&mut self.parcels) {
            let prefix = [header.len(), payload.len()].map(|len| (len as u32).to_le_bytes());
            for bytes in [prefix.as_flattened(), &header, &payload] {
                self.feed(from, to, bytes);
            }
        }
        self.engines.iter_mut().for_each(|engine| _ = engine.work());
        self.collect();
    }

    fn feed(&mut self, from: usize, to: usize, bytes: &[u8]) {
        let engine = &mut self.engines[to];
        let decoder = &mut self.decoders[from][to];
        let sender = PodIndex(from as u32);
        if from != to
            && let Err(malformed) = decoder.feed(bytes, &mut |frame| engine.receive(sender, frame))
        {
            engine.lose_pod(sender, &malformed.0);
            *decoder = Decoder::default();
        }
    }

    fn collect(&mut self) {
        for (from, engine) in self.engines.iter_mut().enumerate() {
            while let Some(event) = engine.poll() {
                match event {
                    Event::Send(to, frame) => self.parcels.extend(parcel(from, to, &frame)),
                    Event::Compute(_, task) => {
                        task.run();
                        engine.work();
                    }
                    Event::Finished(_, result) => self.results += u64::from(result.is_ok()),
                    _ => {}
                }
            }
        }
    }
}

/// As on a real link, a frame to no other pod of the roster is dropped.
fn parcel(from: usize, to: PodIndex, frame: &Frame) -> Option<Parcel> {
    let to = Some(to.0 as usize).filter(|to| *to < PODS)?;
    let mut head = Vec::new();
    frame.encode_head(&mut head);
    Some(Parcel { from, to, header: head.split_off(PREFIX_BYTES), payload: frame.payload.to_vec() })
}

fn seeds() -> Vec<Vec<u8>> {
    let by_all = |operation| Step::Call(0xff, GroupId::WORLD, Box::new(operation));
    let nothing = || Step::Splice { frame: 0, at: 4, cut: 0, bytes: Vec::new() };
    let seed = |operation| {
        let second = job::counterpart(&operation).map_or_else(nothing, by_all);
        script(&[
            by_all(operation),
            nothing(),
            second,
            Step::Rounds(2),
            nothing(),
            Step::Rounds(1),
            nothing(),
        ])
    };
    // Failure reports, departures and status queries, and the regroup in which a pod reports what
    // they said.
    let failure = |cause| {
        let some = Step::Call(0b1111, GroupId::WORLD, Operation::Barrier.into());
        let regroup = by_all(Operation::Regroup);
        let later = Step::Milliseconds(2500);
        let start = by_all(Operation::Barrier);
        let round = || Step::Rounds(1);
        script(&[
            start,
            Step::Rounds(4),
            some,
            Step::Rounds(4),
            cause,
            nothing(),
            round(),
            nothing(),
            round(),
            regroup,
            later,
        ])
    };
    let exit = |status| Step::Exit { rank: 5, status };
    let failures = [exit(0), exit(1), Step::Milliseconds(2500)].map(failure);
    let checkpoints = [8, 40_000].map(|bytes| {
        let calls = job::checkpoint(Rank(2), 16, bytes).map(by_all);
        script(&Vec::from_iter(calls.into_iter().chain([nothing(), Step::Rounds(1), nothing()])))
    });
    job::operations().into_iter().map(seed).chain(failures).chain(checkpoints).collect()
}
