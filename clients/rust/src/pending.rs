//! A call that has been started.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use paceline_core::Rank;
use paceline_protocol::{Agreement, Reply, session::Request};

use crate::{
    Communicator, Error, ErrorKind, Result, buffer::OwnedArray, communicator::Backend,
    entry::Entry, fused::Unpack, pump::State, request::Handed, session::Session,
};

/// The sidecar keeps the timeouts. If it says nothing for this long past one, it has stopped.
const SIDECAR_SILENCE: Duration = Duration::from_secs(10);
/// How long a cancel waits for the sidecar to let go of shared memory.
const CANCEL_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcome {
    /// The arrays that the library made.
    pub arrays: Vec<OwnedArray>,
    /// Whether the call gave an array, new or not. A `load` may find none.
    pub has_array: bool,
    /// Set by `recv`.
    pub sender: Option<Rank>,
    /// Set by `connect`, `split` and `regroup`.
    pub communicator: Option<Communicator>,
    /// Set by `agree`.
    pub agreement: Option<Agreement>,
    /// Collectives that the caller is to carry out itself, as it offered.
    pub handed: Vec<Handed>,
}

/// Dropping it before it has finished cancels the call, and the other ranks see this one as lost.
pub struct Pending {
    pub(crate) calls: Vec<Started>,
    pub(crate) unpack: Mutex<Option<Unpack>>,
    /// Keeps the call's communicator open.
    pub(crate) _group: Option<Communicator>,
}

impl Pending {
    /// Waits for at most `patience` on each of its parts, and returns whether it has finished.
    pub fn wait_for(&self, patience: Duration) -> bool {
        self.calls.iter().all(|call| call.wait_for(patience))
    }

    pub fn wait(&self) -> Result<Outcome> {
        while !self.wait_for(Duration::from_secs(1)) {}
        let mut outcome = Outcome::default();
        self.calls.iter().try_for_each(|call| call.collect(&mut outcome))?;
        if let Some(unpack) = self.unpack.lock().ok().and_then(|mut unpack| unpack.take())
            && let Some(mut gathered) = outcome.arrays.pop()
        {
            outcome.arrays = unpack.unpack(gathered.bytes_mut())?;
        }
        Ok(outcome)
    }

    /// Gives the call up, if it has not finished. Its arrays are not touched after this.
    pub fn cancel(&self) {
        self.calls.iter().for_each(Started::cancel);
    }
}

/// One call to the sidecar.
pub(crate) struct Started {
    pub backend: Backend,
    pub number: u64,
    pub deadline: Instant,
}

impl Started {
    fn wait_for(&self, patience: Duration) -> bool {
        let session = match &self.backend {
            Backend::Alone(alone) => return alone.wait_for(self.number, patience, self.deadline),
            Backend::Sidecar(session) => session,
        };
        let Ok(state) = session.lock() else { return true };
        let mut state =
            session.pump.wait(state, Instant::now() + patience, |state| self.is_done(state));
        if !self.is_done(&state)
            && Instant::now() > self.deadline.max(state.last_notice) + SIDECAR_SILENCE
        {
            session.pump.fail(&mut state, ErrorKind::Stall, "has stopped answering");
        }
        self.is_done(&state)
    }

    fn is_done(&self, state: &State) -> bool {
        state.calls.get(&self.number).is_none_or(|entry| entry.result.is_some())
    }

    fn collect(&self, outcome: &mut Outcome) -> Result<()> {
        let entry = match &self.backend {
            Backend::Alone(alone) => alone.remove(self.number),
            Backend::Sidecar(session) => session.lock()?.remove(self.number),
        };
        let Some(Entry { result: Some(result), made, offered, input, output, .. }) = entry else {
            return Err(Error::usage("the call's result has already been taken"));
        };
        match result? {
            Reply::Nothing => {}
            Reply::Handed(handover) => {
                let operation =
                    *offered.ok_or_else(|| Error::usage("the sidecar handed back a call"))?;
                outcome.handed.push(Handed { handover: *handover, operation, input, output });
            }
            Reply::Agreed(agreement) => outcome.agreement = Some(agreement),
            Reply::Array { sender, .. } => {
                outcome.arrays.extend(made.transpose()?);
                (outcome.has_array, outcome.sender) = (true, sender);
            }
            Reply::Group(info) => {
                outcome.communicator = Some(Communicator::new(self.backend.clone(), info, None))
            }
        }
        Ok(())
    }

    fn cancel(&self) {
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
        session.pump.settle(&mut state);
        session.pump.send(&mut state, &Request::Cancel { call: self.number });
        let mut state =
            session.pump.wait(state, Instant::now() + CANCEL_TIME, |state| self.is_done(state));
        // It may have finished first, but without the copies that were skipped above.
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
