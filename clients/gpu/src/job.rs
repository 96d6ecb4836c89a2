//! A call that has been offered to a team, as its caller and the team's threads share it.

use std::{
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use paceline::{
    Communicator, Error, Result,
    raw::{self, ArraySpec},
};

use crate::{
    access::Access,
    driver::{Event, Memory},
    lock,
    turns::Turn,
};

/// Tells a caller that has run ahead that its call has failed. It is called before the caller's
/// stream goes on, and must neither block nor call the driver.
pub type Alarm = fn();

#[derive(Default)]
pub struct Outcome {
    pub host: raw::Outcome,
    /// A new array that was made on the GPU.
    pub made: Option<(ArraySpec, Memory)>,
}

/// What the caller decides about a job.
pub struct Terms {
    pub name: &'static str,
    pub access: Arc<Access>,
    pub timeout: Duration,
    /// Set if the job may use NCCL.
    pub turn: Option<Turn>,
    /// Set if the caller wants to run ahead of the GPU.
    pub alarm: Option<Alarm>,
    /// The address and size of memory for each part of the call that needs some.
    pub scratch: Vec<(usize, usize)>,
}

#[derive(Default)]
struct State {
    /// The call to the sidecar. It holds the communicator, so it is taken out when it has ended.
    check: Option<Arc<raw::Pending>>,
    /// The event after all the work that the job has enqueued.
    end: Option<Arc<Event>>,
    /// A stream that waits for `end` goes on only after the verdict.
    is_gated: bool,
    /// The feeder is done with the job. Unless the job has an `end`, so is the GPU.
    is_let_go: bool,
    outcome: Option<Outcome>,
    verdict: Option<Result<()>>,
}

pub struct Job {
    pub terms: Terms,
    pub began: Instant,
    cancelled: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    process: u32,
}

impl Job {
    pub fn new(terms: Terms, check: raw::Pending) -> Self {
        Self {
            terms,
            began: Instant::now(),
            cancelled: AtomicBool::new(false),
            state: Mutex::new(State { check: Some(check.into()), ..State::default() }),
            changed: Condvar::new(),
            process: std::process::id(),
        }
    }

    /// Calls `meanwhile` each time that it has waited for `period`.
    pub fn checked(&self, period: Duration, mut meanwhile: impl FnMut()) -> Result<raw::Outcome> {
        let check = lock(&self.state).check.clone().expect("a job runs once");
        while !check.wait_for(period) {
            meanwhile();
        }
        lock(&self.state).check = None;
        check.wait()
    }

    pub fn check_not_cancelled(&self) -> Result<()> {
        if self.cancelled.load(SeqCst) {
            Err(Error::usage("the call was cancelled"))
        } else {
            Ok(())
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// The job will enqueue nothing after `end`.
    pub fn note_launch(&self, end: Arc<Event>, is_gated: bool) {
        self.change(|state| (state.end, state.is_gated) = (Some(end.clone()), is_gated));
        self.terms.turn.inspect(|turn| turn.note_launch(&end));
    }

    pub fn let_go(&self, outcome: Outcome) {
        self.change(|state| (state.outcome, state.is_let_go) = (Some(outcome), true));
    }

    /// This makes no call to the driver.
    pub fn decide(&self, verdict: Result<()>) {
        self.terms.turn.inspect(|turn| turn.end());
        let alarm = self.terms.alarm.filter(|_| verdict.is_err());
        self.change(|state| state.verdict = Some(verdict));
        alarm.inspect(|alarm| alarm());
    }

    /// Ends a job that has put nothing on the GPU.
    pub fn end(&self, result: Result<Outcome>) {
        let (outcome, verdict) = match result {
            Ok(outcome) => (outcome, Ok(())),
            Err(error) => (Outcome::default(), Err(error)),
        };
        self.terms.turn.inspect(|turn| turn.end());
        self.change(|state| {
            let (outcome, verdict) = (Some(outcome), Some(verdict));
            *state = State { is_let_go: true, outcome, verdict, ..State::default() };
        });
    }

    /// Returns the state if it came to hold.
    fn wait_until(
        &self,
        patience: Duration,
        holds: fn(&State) -> bool,
    ) -> Option<MutexGuard<'_, State>> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), patience, |state| !holds(state));
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|state| holds(state))
    }

    /// A forked child has no thread that could end the job.
    fn is_orphan(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn wait_for_verdict(&self, patience: Duration) -> bool {
        self.wait_until(patience, |state| state.verdict.is_some()).is_some()
    }

    pub fn wait_for_launch(&self, patience: Duration) -> bool {
        let is_launched = |state: &State| state.end.is_some() || state.is_let_go;
        self.is_orphan() || self.wait_until(patience, is_launched).is_some()
    }

    pub fn wait_for(&self, patience: Duration) -> bool {
        let has_ended = |state: &State| state.is_let_go && state.verdict.is_some();
        self.is_orphan() || self.wait_until(patience, has_ended).is_some()
    }

    /// The event that a stream can wait for in the caller's place, if the job is still running.
    pub fn gated_end(&self) -> Option<Arc<Event>> {
        let state = (!self.is_orphan()).then(|| lock(&self.state))?;
        state.end.clone().filter(|_| state.is_gated && state.verdict.is_none())
    }

    pub fn error(&self) -> Option<Error> {
        (!self.is_orphan()).then(|| lock(&self.state).verdict.clone())??.err()
    }

    pub fn take(&self) -> Result<Outcome> {
        while !self.wait_for(Duration::from_secs(1)) {}
        self.error().map_or(Ok(()), Err).inspect_err(|_| self.protect_arrays())?;
        let outcome = (!self.is_orphan()).then(|| lock(&self.state).outcome.take()).flatten();
        outcome.ok_or_else(|| Error::usage("the call's result has already been taken"))
    }

    /// A call that runs ahead fails without waiting for its work, which may lie behind a stream
    /// that is stuck. So the stream on which its arrays will be used again must wait instead.
    fn protect_arrays(&self) {
        let end = lock(&self.state).end.clone().filter(|_| self.terms.alarm.is_some());
        // If this fails, the GPU has failed and does no more work.
        let _ = end.map(|end| end.precede(self.terms.access.stream()));
    }

    pub fn cancel(&self, comm: &Communicator) {
        if self.wait_for(Duration::ZERO) {
            return;
        }
        // That fails the epoch, and with it the jobs before this one.
        comm.give_up(format!("was interrupted in {}", self.terms.name));
        self.cancelled.store(true, SeqCst);
        let check = lock(&self.state).check.clone();
        if let Some(check) = check {
            check.cancel();
        }
        while !self.wait_for(Duration::from_secs(1)) {}
        self.protect_arrays();
    }
}
