//! Where calls go: to the sidecar, or outside a job to the world of one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_protocol::{
    GroupInfo, Operation, Remarks, limits,
    session::{CallRequest, Place, Request},
};

use crate::{
    Error, ErrorKind, Result, alone::Alone, entry::Entry, progress_loop::State, session::Session,
};

/// The sidecar enforces timeouts. If it stays silent for this long after one, it has stopped.
const SIDECAR_SILENCE: Duration = Duration::from_secs(10);
/// How long a cancel waits for the sidecar to stop using the call's shared memory.
const CANCEL_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Backend {
    Sidecar(Arc<Session>),
    Alone(Arc<Alone>),
}

impl Backend {
    /// The timeout of calls that set none.
    pub fn timeout(&self) -> Duration {
        match self {
            Self::Sidecar(session) => session.job.timeout,
            Self::Alone(_) => Duration::from_secs(limits::USUAL_TIMEOUT_SECONDS),
        }
    }

    /// Starts one call, and returns its number.
    pub fn submit(
        &self,
        group: &GroupInfo,
        operation: Operation,
        remarks: &Remarks,
        timeout: Option<Duration>,
        entry: Entry,
    ) -> Result<u64> {
        let session = match self {
            Self::Alone(alone) => return alone.submit(group, operation, entry),
            Self::Sidecar(session) => session,
        };
        let request = CallRequest {
            epoch: group.epoch,
            group: group.id,
            operation,
            remarks: remarks.clone(),
            timeout,
            offers: entry.offered.is_some(),
            // The session fills in the rest.
            call: 0,
            input: Place::Nowhere,
            output: Place::Nowhere,
            awaits_device: false,
            not_finite: false,
        };
        session.submit(request, entry)
    }
}

/// One call that a backend has been given. Dropping it cancels the call.
pub(crate) struct Started {
    pub backend: Backend,
    pub number: u64,
    pub deadline: Instant,
}

impl Started {
    pub fn wait_for(&self, patience: Duration) -> bool {
        let session = match &self.backend {
            Backend::Alone(alone) => return alone.wait_for(self.number, patience, self.deadline),
            Backend::Sidecar(session) => session,
        };
        let Ok(state) = session.lock() else { return true };
        let mut state = session
            .progress_loop
            .wait(state, Instant::now() + patience, |state| self.is_done(state));
        if !self.is_done(&state)
            && Instant::now() > self.deadline.max(state.last_notice) + SIDECAR_SILENCE
        {
            session.progress_loop.fail(&mut state, ErrorKind::Stall, "has stopped answering");
        }
        self.is_done(&state)
    }

    fn is_done(&self, state: &State) -> bool {
        state.calls.get(&self.number).is_none_or(|entry| entry.result.is_some())
    }

    /// Takes the call's arrays and result. Returns `None` if they have been taken before.
    pub fn take(&self) -> Result<Option<Entry>> {
        Ok(match &self.backend {
            Backend::Alone(alone) => alone.remove(self.number),
            Backend::Sidecar(session) => session.lock()?.remove(self.number),
        })
    }

    pub fn cancel(&self) {
        match &self.backend {
            Backend::Alone(alone) => alone.cancel(self.number),
            Backend::Sidecar(session) => self.cancel_in(session),
        }
    }

    fn cancel_in(&self, session: &Arc<Session>) {
        let Ok(mut state) = session.lock() else { return };
        let Some(entry) = state.calls.get_mut(&self.number).filter(|entry| entry.result.is_none())
        else {
            return;
        };
        entry.let_go();
        session.progress_loop.settle(&mut state);
        session.progress_loop.send(&mut state, &Request::Cancel { call: self.number });
        let mut state = session
            .progress_loop
            .wait(state, Instant::now() + CANCEL_TIME, |state| self.is_done(state));
        // The call may have succeeded before the cancel arrived. Its result is still invalid,
        // because its last copies were skipped.
        let cancelled = || Err(Error::usage("the call was cancelled"));
        state.finish(self.number, cancelled());
        if let Some(result @ Ok(_)) =
            state.calls.get_mut(&self.number).and_then(|entry| entry.result.as_mut())
        {
            *result = cancelled();
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.cancel();
        match &self.backend {
            Backend::Alone(alone) => drop(alone.remove(self.number)),
            Backend::Sidecar(session) => {
                drop(session.lock().map(|mut state| state.remove(self.number)))
            }
        }
    }
}
