//! Watching the other ranks while a call runs on the GPUs, which would wait for ever.
//!
//! Whenever a rank has waited for a while, and when it is done, it joins a small allreduce that
//! says how far the slowest rank is. That is an ordinary call, so the sidecars fail it for a rank
//! that is lost or frozen, and name that rank. No result counts before all ranks are done: the
//! kernels of an aborted rank run to their end, and pass on whatever they hold.

use std::{
    thread,
    time::{Duration, Instant},
};

use paceline::{Communicator, Error, ErrorKind, Handle, Op, Rank, RankSet, Result};

use crate::job::Job;

pub const PERIOD: Duration = Duration::from_millis(100);
/// The least timeout of a roll call, even if the call's own time is nearly up.
const LEAST_TIME: Duration = Duration::from_secs(2);
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// How far a rank has come. At a timeout, the rank with the last variant is blamed.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Done,
    Running,
    SettingUp,
    BehindAnotherGroup,
    BehindItsStream,
}

const HOLD_UPS: [&str; 5] = [
    "",
    "has not finished its part, though it has begun; run with NCCL_DEBUG=INFO",
    "has not finished setting NCCL up; run with NCCL_DEBUG=INFO",
    "waits for an earlier call of another group; ranks must make calls on GPUs in the same order",
    "has a CUDA stream that has not reached the call",
];

/// Why a job has failed.
pub enum Failure {
    /// The other ranks do not know yet.
    Own(Error),
    /// All ranks have the same error.
    Common(Error),
}

pub type Attempt<T = ()> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

pub struct RollCall<'a> {
    twin: Communicator,
    job: &'a Job,
    open: Option<Handle<Vec<u64>>>,
    last: Instant,
}

impl<'a> RollCall<'a> {
    pub fn new(twin: &Communicator, job: &'a Job, seq: u64) -> Self {
        let twin = twin.with_label(format!(
            "the GPUs' part in {}, collective {}",
            job.terms.name,
            seq + 1
        ));
        Self { twin, job, open: None, last: Instant::now() }
    }

    /// The twin, for a call that may take the rest of the job's time.
    pub fn twin(&self) -> Communicator {
        self.twin.with_timeout(self.time_left())
    }

    pub fn time_left(&self) -> Duration {
        self.job.terms.timeout.saturating_sub(self.job.began.elapsed()).max(LEAST_TIME)
    }

    /// Returns once every rank's `is_done` has held, with no roll call left open.
    pub fn meet(&mut self, standing: Standing, is_done: impl FnMut() -> Result<bool>) -> Attempt {
        self.until(standing, is_done).and_then(|()| self.finish())
    }

    /// Waits for a call of the twin, between roll calls.
    pub fn outside(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let began = Instant::now();
        while !is_done() {
            self.job.check_not_cancelled()?;
            pause(began);
        }
        Ok(())
    }

    pub fn until(
        &mut self,
        standing: Standing,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Attempt {
        let began = Instant::now();
        while !is_done()? {
            self.tend(standing)?;
            pause(began);
        }
        Ok(())
    }

    /// Returns once every rank is done.
    pub fn finish(&mut self) -> Attempt {
        let began = Instant::now();
        while !self.tend(Standing::Done)? {
            pause(began);
        }
        Ok(())
    }

    /// Returns true once every rank is done.
    fn tend(&mut self, standing: Standing) -> Attempt<bool> {
        self.job.check_not_cancelled()?;
        if self.open.is_none() && (standing == Standing::Done || self.last.elapsed() > PERIOD) {
            let key = (standing as u64) << 32 | u64::from(self.twin.info().world_rank.0);
            let is_overdue = self.job.began.elapsed() > self.job.terms.timeout;
            self.open = Some(self.twin().start_allreduce(vec![key, is_overdue.into()], Op::Max)?);
        }
        let Some(answer) = self.open.take_if(|answer| answer.done()) else { return Ok(false) };
        let answer = answer.wait().map_err(|error| self.explain(error))?;
        let worst = answer[0] >> 32;
        let rank = Rank(answer[0] as u32);
        let is_overdue = answer[1] != 0;
        self.last = Instant::now();
        match HOLD_UPS.get(worst as usize) {
            _ if worst == Standing::Done as u64 => Ok(true),
            Some(hold_up) if is_overdue => {
                let cause = format!("it timed out, as rank {rank} {hold_up}");
                Err(self.explain(Error::new(ErrorKind::Stall, RankSet::of(rank), cause)))
            }
            _ => Ok(false),
        }
    }

    /// Looks for the real cause of a failure. NCCL may report another rank's abort as an error of
    /// this rank, and then the open roll call ends with the cause.
    pub fn trace_back(&mut self, failure: Failure) -> Failure {
        let began = Instant::now();
        while self.open.is_some() && began.elapsed() < LEAST_TIME {
            match self.tend(Standing::Running) {
                Ok(_) => pause(began),
                Err(cause @ Failure::Common(_)) => return cause,
                Err(Failure::Own(_)) => break,
            }
        }
        failure
    }

    pub fn explain(&self, error: Error) -> Failure {
        let mut error = Error { detail: error.cause().into(), ..error };
        error.name_call(format_args!("{} on the GPUs", self.job.terms.name));
        Failure::Common(error)
    }
}

pub fn pause(began: Instant) {
    match began.elapsed() {
        waited if waited < SPIN => thread::yield_now(),
        waited => thread::sleep((waited / 20).min(LONGEST_PAUSE)),
    }
}
