//! The progress loop, which reads the sidecar's notices and makes the copies that they ask for.
//!
//! A thread that waits for a call runs the loop for all calls, while other waiting threads sleep. A
//! blocking call therefore needs no second thread. A background thread runs the loop for calls that
//! nobody is waiting for.
#![allow(unsafe_code)]

use std::{
    any::Any,
    collections::BTreeMap,
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use paceline_core::{RankSet, schedule::CHUNK_BYTES};
use paceline_io::{
    Channel, Shared, Spin,
    socket::{self, Heard},
};
use paceline_protocol::{
    GroupInfo, Reply, limits,
    session::{ChunkCopy, Direction, Notice, Request, STAGING_BYTES, STAGING_OFFSET, Side},
};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, ErrorKind, Result, entry::Entry, view::Device};

/// How often a device that is not ready is asked again.
const DEVICE_POLL: Duration = Duration::from_micros(100);

pub struct State {
    /// Keeps the staging buffer pinned. It must be dropped before the channel, which keeps the
    /// memory mapped, so it is declared first.
    pin: Option<Box<dyn Any + Send>>,
    pub channel: Channel,
    pub calls: FxHashMap<u64, Entry>,
    next_number: u64,
    /// By address: the buffer's number and its length.
    pub buffers: BTreeMap<usize, (u64, usize)>,
    /// Calls whose device is not ready, each with its reply if that has come and must be written.
    pub awaiting_device: BTreeMap<u64, Option<Reply>>,
    /// The calls with copies that a device has been told to make.
    copying: Vec<(u64, Arc<dyn Device>)>,
    /// How many copies have been started and not yet reported to the sidecar.
    unreported_copies: u64,
    /// A thread is running the loop.
    is_running: bool,
    sleepers: usize,
    background_calls: usize,
    has_thread: bool,
    /// This rank, in the newest world that the session has seen.
    world_rank: RankSet,
    spin: Spin,
    pub last_notice: Instant,
    pub broken: Option<Error>,
}

pub struct ProgressLoop {
    pub socket: UnixStream,
    /// The staging buffer. It is only accessed while `state` is locked.
    staging: Shared,
    state: Mutex<State>,
    /// A call has finished, or the progress loop is free.
    changed: Condvar,
    /// The background thread has work, or should end.
    demand: Condvar,
}

impl State {
    /// Forgets a call, finished or not.
    pub fn remove(&mut self, number: u64) -> Option<Entry> {
        let entry = self.calls.remove(&number)?;
        self.background_calls -= usize::from(entry.background && entry.result.is_none());
        Some(entry)
    }

    pub fn new_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    pub fn finish(&mut self, number: u64, result: Result<Reply>) {
        if let Some(kept) = self.awaiting_device.get_mut(&number)
            && let Ok(reply @ Reply::Array { data: Some(_), .. }) = result
        {
            *kept = Some(reply);
            return;
        }
        self.awaiting_device.remove(&number);
        if let Ok(Reply::Group(GroupInfo { world_rank, .. })) = result {
            self.world_rank = RankSet::of(world_rank);
        }
        if let Some(entry) = self.calls.get_mut(&number).filter(|entry| entry.result.is_none()) {
            self.background_calls -= usize::from(entry.background);
            entry.finish(result);
        }
    }
}

impl ProgressLoop {
    pub fn new(socket: UnixStream, mut memory: Shared) -> Self {
        let staging = memory.split_off(STAGING_OFFSET);
        let state = Mutex::new(State {
            pin: None,
            channel: Channel::new(memory, Side::Client),
            calls: FxHashMap::default(),
            next_number: 0,
            buffers: BTreeMap::new(),
            awaiting_device: BTreeMap::new(),
            copying: Vec::new(),
            unreported_copies: 0,
            is_running: false,
            sleepers: 0,
            background_calls: 0,
            has_thread: false,
            world_rank: RankSet::default(),
            spin: Spin::new(Side::Client, Instant::now()),
            last_notice: Instant::now(),
            broken: None,
        });
        Self { socket, staging, state, changed: Condvar::new(), demand: Condvar::new() }
    }

    /// Counts one more call that must move while nobody waits for it.
    pub fn add_background_call(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if !state.has_thread {
            let progress_loop = self.clone();
            let thread = thread::Builder::new().name("paceline".into());
            let spawned = thread.spawn(move || progress_loop.serve_background());
            spawned.map_err(|error| Error::limit(format!("cannot start a thread: {error}")))?;
            state.has_thread = true;
        }
        state.background_calls += 1;
        self.demand.notify_one();
        Ok(())
    }

    pub fn pin_staging(&self, state: &mut State, device: &dyn Device) {
        let staging = self.staging.pointer(0, STAGING_BYTES);
        // SAFETY: the state drops the pin before its channel, which holds the mapping.
        state.pin.get_or_insert_with(|| unsafe { device.pin(staging, STAGING_BYTES) });
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, state: &mut State, request: &Request) {
        if state.broken.is_none() {
            state.channel.send(request);
            self.flush(state);
        }
    }

    fn flush(&self, state: &mut State) {
        if state.channel.flush() {
            socket::wake(&self.socket);
        }
    }

    /// Ends the session and all of its calls. `what` completes "the sidecar ...".
    pub fn fail(&self, state: &mut State, kind: ErrorKind, what: &str) -> Error {
        state.copying.drain(..).for_each(|(_, device)| drop(device.settle()));
        let ranks = state.world_rank.clone();
        let whose =
            if ranks.is_empty() { "this pod".into() } else { format!("this pod ({ranks})") };
        let fault = state
            .broken
            .get_or_insert(Error::new(kind, ranks, format!("the sidecar of {whose} {what}")))
            .clone();
        for number in state.calls.keys().copied().collect::<Vec<_>>() {
            state.finish(number, Err(fault.clone()));
        }
        // Unlike a close, this also ends the copies of the socket that forked children hold.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.changed.notify_all();
        self.demand.notify_all();
        fault
    }

    /// Returns once `done` holds, or at `until`.
    pub fn wait<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        until: Instant,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        while state.is_running {
            let Some(left) = until.checked_duration_since(Instant::now()).filter(|_| !done(&state))
            else {
                return state;
            };
            state.sleepers += 1;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
        state.is_running = true;
        let mut last_busy = Instant::now();
        while !done(&state) {
            let busy = self.take_notice(&mut state) | self.release(&mut state);
            let now = Instant::now();
            if busy {
                last_busy = now;
                state.last_notice = now;
            }
            if now >= until {
                break;
            }
            let sleep =
                !busy && state.spin.is_over(last_busy, 1, now) && state.channel.prepare_to_sleep();
            let at_most =
                if state.awaiting_device.is_empty() { Duration::MAX } else { DEVICE_POLL };
            drop(state);
            let closed = sleep && self.sleep(at_most.min(until - now));
            let yielded = (!busy && !sleep).then(|| {
                thread::yield_now();
                Instant::now()
            });
            state = self.lock();
            if let Some(ended) = yielded {
                state.spin.note_yield(now, ended);
            }
            if sleep {
                state.channel.woke();
            }
            if closed {
                while self.take_notice(&mut state) {}
                self.fail(&mut state, ErrorKind::PeerLost, "is gone");
            }
        }
        self.settle(&mut state);
        state.is_running = false;
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
        state
    }

    /// Returns true if the sidecar has hung up.
    fn sleep(&self, at_most: Duration) -> bool {
        let timeout = Timespec::try_from(at_most).ok();
        let ready =
            rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref());
        ready == Ok(1) && matches!(socket::listen(&self.socket), Heard::Closed)
    }

    /// Acts on one notice. Returns false if there was none.
    fn take_notice(&self, state: &mut State) -> bool {
        let notice = match state.channel.receive() {
            _ if state.broken.is_some() => return false,
            Ok(notice) => notice,
            Err(malformed) => {
                self.fail(state, ErrorKind::PeerLost, &format!("sent {malformed}"));
                return false;
            }
        };
        if !matches!(notice, Some(Notice::Copy { .. })) {
            self.settle(state);
        }
        let any = notice.is_some();
        match notice {
            None | Some(Notice::AwaitsDevice) => {}
            Some(Notice::Output { call, array }) => {
                if let Some(entry) = state.calls.get_mut(&call) {
                    entry.describe(&array);
                }
            }
            Some(Notice::Copy { call, copy }) => {
                // A cancelled call copies nothing. That is safe, because the sidecar reads the
                // cancel before the report of this copy.
                if let Some(entry) = state.calls.get_mut(&call) {
                    self.copy(entry, copy);
                    state.copying.extend(entry.device().map(|device| (call, device.clone())));
                }
                state.unreported_copies += 1;
                // A device is given all the copies that are waiting, so that it never idles.
                if state.copying.is_empty() {
                    self.settle(state);
                }
            }
            Some(Notice::Finished { call, result }) => {
                state.finish(call, result);
                if state.sleepers > 0 {
                    self.changed.notify_all();
                }
            }
        }
        self.flush(state);
        any
    }

    /// Waits for the copies that have been begun, and reports them.
    pub fn settle(&self, state: &mut State) {
        while let Some((call, device)) = state.copying.pop() {
            if let Err(error) = device.settle() {
                // These go before the report of the copy, so the sidecar never uses its bytes.
                state.channel.send(&Request::GiveUp(format!("failed: {error}")));
                state.channel.send(&Request::Cancel { call });
                if let Some(entry) = state.calls.get_mut(&call) {
                    entry.let_go();
                }
                state.finish(call, Err(Error { ranks: state.world_rank.clone(), ..error }));
                self.changed.notify_all();
            }
        }
        if state.unreported_copies > 0 {
            let copied = Request::Copied(std::mem::take(&mut state.unreported_copies));
            self.send(state, &copied);
        }
    }

    /// Resumes one call whose device has become ready. Returns false if there is none.
    fn release(&self, state: &mut State) -> bool {
        let device = |call| state.calls.get(call)?.device();
        let ready = state
            .awaiting_device
            .keys()
            .find(|call| device(*call).is_none_or(|device| device.is_ready()));
        let Some(&call) = ready else { return false };
        match state.awaiting_device.remove(&call).flatten() {
            None => self.send(state, &Request::Release { call }),
            Some(reply) => {
                state.finish(call, Ok(reply));
                self.changed.notify_all();
            }
        }
        true
    }

    fn copy(
        &self,
        entry: &mut Entry,
        ChunkCopy { direction, stripes, offset_bytes, len_bytes, slot }: ChunkCopy,
    ) {
        let mut in_staging = slot * CHUNK_BYTES;
        for run in stripes.runs(offset_bytes, len_bytes as u64) {
            let len = run.len();
            match (direction, &entry.input) {
                // SAFETY: the sidecar leaves the slot alone until the copy is reported.
                (Direction::ToOutput, _) => unsafe {
                    entry.write(run, self.staging.read(in_staging, len))
                },
                // SAFETY: `pointer` checks that the bytes are in the staging buffer, which is not
                // part of any array. The sidecar leaves them alone, and `state` is locked.
                (Direction::FromInput, Some(view)) => unsafe {
                    view.read(run, self.staging.pointer(in_staging, len))
                },
                (Direction::FromInput, None) => {}
            }
            in_staging += len;
        }
    }

    fn serve_background(&self) {
        let mut state = self.lock();
        while state.broken.is_none() {
            state = if state.background_calls == 0 {
                self.demand.wait(state).unwrap_or_else(PoisonError::into_inner)
            } else {
                self.wait(state, Instant::now() + limits::TIMEOUT, |state| {
                    state.background_calls == 0
                })
            };
        }
    }
}
