//! The client's side of a session. It sends requests, and the [`ProgressLoop`] reads the answers.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Instant,
};

use paceline_core::RankSet;
use paceline_io::{Shared, newly_starved, socket};
use paceline_protocol::{
    limits,
    session::{CallRequest, Place, Request},
};

use crate::{
    Error, ErrorKind, Result,
    entry::Entry,
    handshake, process,
    progress_loop::{ProgressLoop, State},
    request::Destination,
    view::View,
};

const UNATTENDED_CALLS: usize = 2;

/// The background thread holds only the [`ProgressLoop`], so the session ends with its last user.
pub struct Session {
    pub progress_loop: Arc<ProgressLoop>,
    pub job: handshake::JobSettings,
    forks: u32,
    path: PathBuf,
    second: Mutex<Weak<Session>>,
}

impl Session {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        process::watch_forks();
        let handshake::Connected { socket, memory, job } =
            handshake::connect(path).map_err(|error| {
                let detail = format!(
                    "cannot open a session with the sidecar at {} (PACELINE_SOCKET): {error}",
                    path.display()
                );
                Error::new(ErrorKind::PeerLost, RankSet::default(), detail)
            })?;
        let progress_loop = Arc::new(ProgressLoop::new(socket, memory));
        let forks = process::forks();
        Ok(Arc::new(Self {
            progress_loop,
            job,
            forks,
            path: path.into(),
            second: Mutex::default(),
        }))
    }

    /// Another session of the same rank, which all who ask for it share.
    pub fn second(&self) -> Result<Arc<Self>> {
        drop(self.lock()?);
        let mut second = self.second.lock().unwrap_or_else(PoisonError::into_inner);
        let session = second.upgrade().map_or_else(|| Self::open(&self.path), Ok)?;
        *second = Arc::downgrade(&session);
        Ok(session)
    }

    /// A forked child shares the socket and the memory with its parent, so it must not touch them.
    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        if self.forks != process::forks() {
            return Err(Error::usage(
                "a communicator cannot be used after fork; call connect() in the child",
            ));
        }
        Ok(self.progress_loop.lock())
    }

    pub fn tell(&self, request: &Request) {
        if let Ok(mut state) = self.lock() {
            self.progress_loop.send(&mut state, request);
        }
    }

    /// Fills in the request's number and places, and sends it.
    pub fn submit(&self, mut request: CallRequest, mut entry: Entry) -> Result<u64> {
        let floats = request.operation.reduced_floats().filter(|_| self.job.check_finite);
        if let Some((dtype, input)) = floats.zip(entry.input.as_ref()) {
            request.not_finite = !input.is_finite(dtype)?;
        }
        let mut state = self.lock()?;
        if let Some(error) = &state.broken {
            return Err(error.clone());
        }
        request.input = match &entry.input {
            None => Place::Nowhere,
            Some(view) if view.is_inline() => Place::Inline(view.to_vec()?.into()),
            Some(view) => place(&state, view),
        };
        request.output = match &entry.output {
            Destination::Nowhere => Place::Nowhere,
            Destination::New => Place::Private,
            Destination::View(view) => place(&state, view),
        };
        let residual = match entry.residual.as_ref().filter(|view| view.bytes() > 0) {
            None => None,
            Some(view) => match place(&state, view) {
                Place::Shared { buffer, offset_bytes } => Some((buffer, offset_bytes)),
                _ => return Err(Error::usage("residual must be a contiguous array from empty()")),
            },
        };
        // A few calls that need no copies fit into the rings, so they finish without the
        // background thread.
        let is_in_reply = entry.output.view().is_some_and(View::is_inline);
        let streams =
            request.input == Place::Private || (request.output == Place::Private && !is_in_reply);
        entry.background &= streams || state.calls.len() >= UNATTENDED_CALLS;
        if entry.background {
            self.progress_loop.add_background_call(&mut state)?;
        }
        let number = state.new_number();
        request.call = number;
        if let Some(device) = entry.device() {
            self.progress_loop.pin_staging(&mut state, &**device);
            request.awaits_device = !device.is_ready();
            if request.awaits_device {
                state.awaiting_device.insert(number, None);
            }
        }
        state.calls.insert(number, entry);
        let call = Box::new(request);
        let request = match residual {
            None => Request::Call(call),
            Some((buffer, offset_bytes)) => {
                Request::CallWithResidual { call, buffer, offset_bytes }
            }
        };
        self.progress_loop.send(&mut state, &request);
        state.channel.add_starved(newly_starved(Instant::now()));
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
        if socket::pass(&self.progress_loop.socket, memfd.as_fd()).is_err() {
            return Err(self.progress_loop.fail(&mut state, ErrorKind::PeerLost, "is gone"));
        }
        let buffer = state.new_number();
        state.buffers.insert(memory.pointer(0, 0).addr(), (buffer, memory.bytes()));
        self.progress_loop.send(&mut state, &Request::Map { buffer });
        Ok(())
    }

    pub fn unshare(&self, memory: &Shared) {
        if let Ok(mut state) = self.lock()
            && let Some((buffer, _)) = state.buffers.remove(&memory.pointer(0, 0).addr())
        {
            self.progress_loop.send(&mut state, &Request::Unmap { buffer });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Ok(mut state) = self.lock() {
            self.progress_loop.fail(&mut state, ErrorKind::PeerLost, "was disconnected");
        }
    }
}

fn place(state: &State, view: &View) -> Place {
    let Some(span) = view.contiguous().filter(|_| view.device().is_none()) else {
        return Place::Private;
    };
    match state.buffers.range(..=span.start).next_back() {
        Some((start, &(buffer, len))) if span.end <= start + len => {
            Place::Shared { buffer, offset_bytes: (span.start - start) as u64 }
        }
        _ => Place::Private,
    }
}
