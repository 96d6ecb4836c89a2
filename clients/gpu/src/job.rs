//! A call that has been offered for NCCL, as its caller and its team's thread share it.

use std::{
    collections::BTreeSet,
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

use crate::{access::Access, driver::Memory};

/// The numbers of the process's unfinished jobs. NCCL demands that communicators which share GPUs
/// launch in the same order on all ranks, so jobs run in the order of their calls.
static UNFINISHED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

#[derive(Default)]
pub struct Outcome {
    pub host: raw::Outcome,
    /// A new array that was made on the GPU.
    pub made: Option<(ArraySpec, Memory)>,
}

pub struct Job {
    number: u64,
    pub name: &'static str,
    pub access: Arc<Access>,
    pub timeout: Duration,
    pub began: Instant,
    /// The call to the sidecar. It holds the communicator, so it is taken out when it has ended.
    check: Mutex<Option<Arc<raw::Pending>>>,
    cancelled: AtomicBool,
    result: Mutex<Option<Result<Outcome>>>,
    ended: Condvar,
    process: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Job {
    pub fn new(
        name: &'static str,
        check: raw::Pending,
        access: Arc<Access>,
        timeout: Duration,
    ) -> Self {
        let mut unfinished = lock(&UNFINISHED);
        let number = unfinished.last().map_or(0, |last| last + 1);
        unfinished.insert(number);
        Self {
            number,
            name,
            access,
            timeout,
            began: Instant::now(),
            check: Mutex::new(Some(check.into())),
            cancelled: AtomicBool::new(false),
            result: Mutex::new(None),
            ended: Condvar::new(),
            process: std::process::id(),
        }
    }

    pub fn checked(&self) -> Result<raw::Outcome> {
        let check = lock(&self.check).clone();
        check.expect("a job runs once").wait()
    }

    pub fn is_first(&self) -> bool {
        lock(&UNFINISHED).first() == Some(&self.number)
    }

    pub fn check_not_cancelled(&self) -> Result<()> {
        if self.cancelled.load(SeqCst) {
            Err(Error::usage("the call was cancelled"))
        } else {
            Ok(())
        }
    }

    pub fn end(&self, result: Result<Outcome>) {
        lock(&UNFINISHED).remove(&self.number);
        lock(&self.check).take();
        *lock(&self.result) = Some(result);
        self.ended.notify_all();
    }

    /// A forked child has no thread that could end the job.
    fn is_orphan(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn wait_for(&self, patience: Duration) -> bool {
        self.is_orphan() || {
            let waited = self
                .ended
                .wait_timeout_while(lock(&self.result), patience, |result| result.is_none());
            waited.unwrap_or_else(PoisonError::into_inner).0.is_some()
        }
    }

    pub fn take(&self) -> Result<Outcome> {
        while !self.wait_for(Duration::from_secs(1)) {}
        let taken = || Err(Error::usage("the call's result has already been taken"));
        (!self.is_orphan())
            .then(|| lock(&self.result).replace(taken()))
            .flatten()
            .unwrap_or_else(taken)
    }

    pub fn cancel(&self, comm: &Communicator) {
        if self.wait_for(Duration::ZERO) {
            return;
        }
        // That fails the epoch, and with it the jobs before this one.
        comm.give_up(format!("was interrupted in {}", self.name));
        self.cancelled.store(true, SeqCst);
        let check = lock(&self.check).clone();
        if let Some(check) = check {
            check.cancel();
        }
        while !self.wait_for(Duration::from_secs(1)) {}
    }
}
