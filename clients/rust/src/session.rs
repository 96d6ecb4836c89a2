//! The client's side of a session.
//!
//! Someone must read the sidecar's notices and do the copies that they ask for. Whichever thread
//! waits for a call does that, for all calls, while other waiting threads sleep. So a plain call
//! crosses no thread. For calls that nobody waits for, a background thread does the waiting.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use paceline_core::{NamedGrouping, RankSet, schedule::TILE_BYTES};
use paceline_protocol::{
    GroupInfo, Reply, limits,
    session::{
        self, CallRequest, Channel, Direction, Heard, Notice, Place, Request, Shared, Side,
        TileCopy, WINDOW_OFFSET,
    },
};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, ErrorKind, Result, entry::Entry, handshake, request::Destination, view::View};

const UNATTENDED_CALLS: usize = 2;

pub struct State {
    channel: Channel,
    pub calls: FxHashMap<u64, Entry>,
    next_number: u64,
    /// By address: the buffer's number and its length.
    buffers: BTreeMap<usize, (u64, usize)>,
    pumping: bool,
    sleepers: usize,
    background_calls: usize,
    has_thread: bool,
    /// This rank, in the newest world that the session has seen.
    world_rank: RankSet,
    pub last_notice: Instant,
    broken: Option<Error>,
}

pub struct Pump {
    socket: UnixStream,
    memory: Arc<Shared>,
    spin: Duration,
    state: Mutex<State>,
    /// A call has finished, or the pump is free.
    progress: Condvar,
    /// The background thread has work, or should end.
    demand: Condvar,
}

/// The background thread holds only the [`Pump`], so the session ends with its last user.
pub struct Session {
    pub pump: Arc<Pump>,
    pub timeout: Duration,
    pub groups: Vec<NamedGrouping>,
    forks: u32,
}

/// How many forks lie between this process and the first that had a session.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Asking for the process id instead would cost each call three system calls.
fn count_forks() -> u32 {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which a forked child may do.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    FORKS.load(Relaxed)
}

impl Session {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let handshake::Connected { socket, memory, timeout, groups } = handshake::connect(path)
            .map_err(|error| {
                let detail = format!(
                    "cannot open a session with the sidecar at {} (PACELINE_SOCKET): {error}",
                    path.display()
                );
                Error::new(ErrorKind::PeerLost, RankSet::default(), detail)
            })?;
        let memory = Arc::new(memory);
        let state = Mutex::new(State {
            channel: Channel::new(memory.clone(), Side::Client),
            calls: FxHashMap::default(),
            next_number: 0,
            buffers: BTreeMap::new(),
            pumping: false,
            sleepers: 0,
            background_calls: 0,
            has_thread: false,
            world_rank: RankSet::default(),
            last_notice: Instant::now(),
            broken: None,
        });
        let pump = Arc::new(Pump {
            socket,
            memory,
            spin: session::spin_time(Side::Client),
            state,
            progress: Condvar::new(),
            demand: Condvar::new(),
        });
        Ok(Arc::new(Self { pump, timeout, groups, forks: count_forks() }))
    }

    /// A forked child shares the socket and the memory with its parent, so it must not touch them.
    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        if self.forks != FORKS.load(Relaxed) {
            return Err(Error::usage(
                "a communicator cannot be used after fork; call connect() in the child",
            ));
        }
        Ok(self.pump.lock())
    }

    pub fn tell(&self, request: &Request) {
        if let Ok(mut state) = self.lock() {
            self.pump.send(&mut state, request);
        }
    }

    /// Fills in the request's number and places, and sends it.
    pub fn submit(&self, mut request: CallRequest, mut entry: Entry) -> Result<u64> {
        let mut state = self.lock()?;
        state.broken.clone().map_or(Ok(()), Err)?;
        request.input = match &entry.input {
            None => Place::Nowhere,
            Some(view) if view.bytes() as u64 <= limits::INLINE_BYTES => {
                Place::Inline(view.to_vec().into())
            }
            Some(view) => state.place(view),
        };
        request.output = match &entry.output {
            Destination::Nowhere => Place::Nowhere,
            Destination::New => Place::Private,
            Destination::View(view) => state.place(view),
        };
        // A few calls that need no copies fit into the rings, and move with nobody's help.
        let streams = [&request.input, &request.output].contains(&&Place::Private);
        entry.background &= streams || state.calls.len() >= UNATTENDED_CALLS;
        if entry.background {
            if !state.has_thread {
                let pump = self.pump.clone();
                let spawned = thread::Builder::new()
                    .name("paceline".into())
                    .spawn(move || pump.serve_background());
                spawned.map_err(|error| Error::limit(format!("cannot start a thread: {error}")))?;
                state.has_thread = true;
            }
            state.background_calls += 1;
            self.pump.demand.notify_one();
        }
        let number = state.new_number();
        request.call = number;
        state.calls.insert(number, entry);
        self.pump.send(&mut state, &Request::Call(Box::new(request)));
        Ok(number)
    }

    pub fn share(&self, memory: &Shared, memfd: OwnedFd) -> Result<()> {
        let mut state = self.lock()?;
        if state.buffers.len() >= limits::SHARED_BUFFERS {
            let limit = limits::SHARED_BUFFERS;
            return Err(Error::limit(format!(
                "at most {limit} arrays from empty() may exist at a time; slice a larger one"
            )));
        }
        if session::pass(&self.pump.socket, memfd.as_fd()).is_err() {
            return Err(self.pump.fail(&mut state, ErrorKind::PeerLost, "is gone"));
        }
        let buffer = state.new_number();
        state.buffers.insert(memory.pointer(0, 0).addr(), (buffer, memory.bytes()));
        self.pump.send(&mut state, &Request::Map { buffer });
        Ok(())
    }

    pub fn unshare(&self, memory: &Shared) {
        if let Ok(mut state) = self.lock()
            && let Some((buffer, _)) = state.buffers.remove(&memory.pointer(0, 0).addr())
        {
            self.pump.send(&mut state, &Request::Unmap { buffer });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Ok(mut state) = self.lock() {
            self.pump.fail(&mut state, ErrorKind::PeerLost, "was disconnected");
        }
    }
}

impl State {
    /// Forgets a call, finished or not.
    pub fn remove(&mut self, number: u64) -> Option<Entry> {
        let entry = self.calls.remove(&number)?;
        self.background_calls -= usize::from(entry.background && entry.result.is_none());
        Some(entry)
    }

    fn new_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    fn place(&self, view: &View) -> Place {
        let Some(span) = view.contiguous() else { return Place::Private };
        match self.buffers.range(..=span.start).next_back() {
            Some((start, &(buffer, len))) if span.end <= start + len => {
                Place::Shared { buffer, offset_bytes: (span.start - start) as u64 }
            }
            _ => Place::Private,
        }
    }

    pub fn finish(&mut self, number: u64, result: Result<Reply>) {
        if let Ok(Reply::Group(GroupInfo { world_rank, .. })) = result {
            self.world_rank = RankSet::of(world_rank);
        }
        if let Some(entry) = self.calls.get_mut(&number).filter(|entry| entry.result.is_none()) {
            self.background_calls -= usize::from(entry.background);
            entry.finish(result);
        }
    }
}

impl Pump {
    fn lock(&self) -> MutexGuard<'_, State> {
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
            session::wake(&self.socket);
        }
    }

    /// Ends the session and all of its calls. `what` completes "the sidecar ...".
    pub fn fail(&self, state: &mut State, kind: ErrorKind, what: &str) -> Error {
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
        self.progress.notify_all();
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
        while state.pumping {
            let Some(left) = until.checked_duration_since(Instant::now()).filter(|_| !done(&state))
            else {
                return state;
            };
            state.sleepers += 1;
            state =
                self.progress.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
        state.pumping = true;
        let mut last_busy = Instant::now();
        while !done(&state) {
            let busy = self.take_notice(&mut state);
            let now = Instant::now();
            if busy {
                (last_busy, state.last_notice) = (now, now);
            }
            if now >= until {
                break;
            }
            let sleep = now > last_busy + self.spin && state.channel.prepare_to_sleep();
            drop(state);
            let closed = sleep && self.sleep(until - now);
            if !busy && !sleep {
                thread::yield_now();
            }
            state = self.lock();
            if sleep {
                state.channel.woke();
            }
            if closed {
                while self.take_notice(&mut state) {}
                self.fail(&mut state, ErrorKind::PeerLost, "is gone");
            }
        }
        state.pumping = false;
        if state.sleepers > 0 {
            self.progress.notify_all();
        }
        state
    }

    /// Returns true if the sidecar has hung up.
    fn sleep(&self, at_most: Duration) -> bool {
        let timeout = Timespec::try_from(at_most).ok();
        let ready =
            rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref());
        ready == Ok(1) && matches!(session::listen(&self.socket), Heard::Closed)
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
        let any = notice.is_some();
        match notice {
            None => {}
            Some(Notice::Output { call, array }) => {
                state.calls.get_mut(&call).into_iter().for_each(|entry| entry.describe(&array))
            }
            Some(Notice::Copy { call, copy }) => {
                // A cancelled call copies nothing. The sidecar reads of the cancel before this.
                state.calls.get_mut(&call).into_iter().for_each(|entry| self.copy(entry, copy));
                state.channel.send(&Request::Copied(1));
            }
            Some(Notice::Finished { call, result }) => {
                state.finish(call, result);
                if state.sleepers > 0 {
                    self.progress.notify_all();
                }
            }
        }
        self.flush(state);
        any
    }

    fn copy(
        &self,
        entry: &mut Entry,
        TileCopy { direction, stripes, offset_bytes, len_bytes, slot }: TileCopy,
    ) {
        let mut in_window = WINDOW_OFFSET + slot * TILE_BYTES;
        for run in stripes.runs(offset_bytes, len_bytes as u64) {
            let len = run.len();
            match (direction, &entry.input) {
                (Direction::ToOutput, _) => {
                    entry.write(run.start, self.memory.read(in_window, len))
                }
                // SAFETY: `pointer` checks that the bytes are in the window, which is no one's array.
                (Direction::FromInput, Some(view)) => unsafe {
                    view.read(run, self.memory.pointer(in_window, len))
                },
                (Direction::FromInput, None) => {}
            }
            in_window += len;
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
