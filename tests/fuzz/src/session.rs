//! A pod's two clients send any requests, and write anywhere in their shared memory.
#![allow(unsafe_code)]

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{PodIndex, Rank};
use paceline_engine::{ClientId, Engine, Event};
use paceline_io::{Channel, Shared, socket};
use paceline_protocol::{
    Epoch, GroupId, LocalRank, Operation, Remarks, limits,
    session::{CallRequest, Place, Request, SESSION_BYTES, STAGING_OFFSET, Side},
};
use paceline_sidecar::parsers::Session;
use rustix::fs::{self, MemfdFlags, SealFlags};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::{Target, job, script};

const BUFFER_BYTES: u32 = 1 << 17;
/// A client stops after this many copies, or a valid call on a huge array would take seconds.
const COPIES: u32 = 20;

pub const TARGET: Target = Target { name: "session", run, seeds };

/// Each step comes with a mask of the clients that take it.
#[derive(PartialEq, Serialize, Deserialize)]
enum Step {
    Send(Request),
    Memfd { bytes: u32 },
    Scribble { at: u32, bytes: Vec<u8> },
    Milliseconds(u16),
}

struct Client {
    socket: UnixStream,
    /// A second mapping of the channel's memory, for writing over it.
    memory: Shared,
    channel: Channel,
    copies: u32,
    /// The sidecar's side, until it closes that.
    session: Option<Session>,
}

/// Unlike `Shared::create`, it takes no pages, which would be most of a run's time.
fn share(socket: &UnixStream, bytes: usize) -> io::Result<OwnedFd> {
    let memfd = fs::memfd_create("fuzz", MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&memfd, bytes as u64)?;
    fs::fcntl_add_seals(&memfd, SealFlags::SHRINK)?;
    socket::pass(socket, memfd.as_fd())?;
    Ok(memfd)
}

fn connect(rank: u32) -> io::Result<Client> {
    let (socket, theirs) = UnixStream::pair()?;
    let memfd = share(&socket, SESSION_BYTES)?;
    // SAFETY: the clients and the sidecar take turns on one thread.
    let (memory, mut rings) = unsafe { (Shared::open(&memfd)?, Shared::open(&memfd)?) };
    drop(rings.split_off(STAGING_OFFSET));
    let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().map_err(io::Error::other)?;
    let mut session =
        Session::new(ClientId(rank.into()), LocalRank(rank), theirs, None, Arc::new(permit));
    session.listen();
    let channel = Channel::new(rings, Side::Client);
    Ok(Client { socket, memory, channel, copies: 0, session: Some(session) })
}

fn run(data: &[u8]) -> bool {
    let mut now = Instant::now();
    let mut engine = job::engine(now);
    let mut results = 0;
    engine.set_roster(job::roster(1), Some(PodIndex(0)));
    let mut clients = [0, 1].map(|rank| connect(rank).expect("the system has sockets and memory"));
    for (chosen, step) in crate::steps::<(u8, Step)>(data) {
        for (_, client) in (0..).zip(&mut clients).filter(|(rank, _)| chosen >> rank & 1 == 1) {
            match &step {
                Step::Send(request) => client.channel.send(request),
                Step::Memfd { bytes } => drop(share(&client.socket, *bytes as usize % (1 << 20))),
                Step::Scribble { at, bytes } => {
                    client.memory.write(*at as usize % STAGING_OFFSET, bytes)
                }
                Step::Milliseconds(count) => now += Duration::from_millis((*count).into()),
            }
        }
        engine.tick(now);
        results += (0..6).map(|_| turn(&mut engine, &mut clients)).sum::<usize>();
    }
    drop((engine.state(), engine.trace(0, 4)));
    results >= clients.len()
}

/// Returns how many calls succeeded.
fn turn(engine: &mut Engine, clients: &mut [Client; 2]) -> usize {
    for (id, client) in (0..).map(ClientId).zip(&mut *clients) {
        let _ = client.channel.flush();
        if client.session.take_if(|session| session.serve(engine).is_err()).is_some() {
            engine.close_client(id);
        }
    }
    engine.work();
    let mut results = 0;
    while let Some(event) = engine.poll() {
        match event {
            Event::Copy(id, _) => {
                let client = &mut clients[id.client.0 as usize];
                client.copies += 1;
                client.channel.send(&Request::Copied((client.copies <= COPIES).into()));
            }
            Event::Compute(_, task) => {
                task.run();
                engine.work();
            }
            Event::Finished(_, result) => results += usize::from(result.is_ok()),
            _ => {}
        }
    }
    results
}

fn request(call: u64, rank: u32, operation: &Operation, shared: bool) -> (u8, Step) {
    let buffer = Place::Shared { buffer: 1, offset_bytes: 64 };
    let input = match operation.input(Rank(rank)).map(|array| array.bytes()) {
        None => Place::Nowhere,
        Some(_) if shared => buffer.clone(),
        Some(bytes @ ..=limits::INLINE_BYTES) => Place::Inline(vec![0; bytes as usize].into()),
        Some(_) => Place::Private,
    };
    let output = match operation {
        _ if job::has_no_output(operation) => Place::Nowhere,
        _ if shared && operation.output(Rank(rank), 2).is_some() => buffer,
        _ => Place::Private,
    };
    let request = CallRequest {
        call,
        epoch: Epoch(1),
        group: GroupId::WORLD,
        operation: operation.clone(),
        remarks: Remarks::default(),
        timeout: None,
        input,
        output,
        awaits_device: false,
        offers: false,
        not_finite: false,
    };
    (1 << rank, Step::Send(Request::Call(request.into())))
}

fn checkpoint(offset: u64, bytes: u64) -> Vec<u8> {
    let calls = (0..).zip(job::checkpoint(Rank(0), offset, bytes));
    script(&Vec::from_iter(calls.map(|(call, operation)| request(call, 0, &operation, false))))
}

fn seeds() -> Vec<Vec<u8>> {
    let seed = |operation: &Operation, shared| {
        let map = [Step::Memfd { bytes: BUFFER_BYTES }, Step::Send(Request::Map { buffer: 1 })];
        let mut steps = Vec::from(map.map(|step| (3, step)));
        steps.extend([0, 1].map(|rank| request(0, rank, operation, shared)));
        // A change to a call that both make is a change on both sides, so it passes the check.
        if steps[2].1 == steps[3].1 {
            steps.pop();
            steps[2].0 = 3;
        }
        steps.extend(job::counterpart(operation).map(|second| request(1, 0, &second, false)));
        script(&steps)
    };
    let calls = job::operations();
    let calls = calls.iter().flat_map(|call| [seed(call, false), seed(call, true)]);
    calls.chain([checkpoint(16, 8), checkpoint(16, 40_000)]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_range_of_an_area_causes_a_panic() {
        let numbers = [0, 1, 1 << 17, (1 << 17) + 1, 1 << 20, 1 << 63, u64::MAX - 1, u64::MAX];
        for (offset, bytes) in numbers.iter().flat_map(|a| numbers.map(|b| (*a, b))) {
            assert!(super::run(&super::checkpoint(offset, bytes)), "{offset}, {bytes}");
        }
    }
}
