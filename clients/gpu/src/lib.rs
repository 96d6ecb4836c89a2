//! Calls on CUDA arrays. The driver and NCCL are loaded on first use.
//!
//! Every call is first an ordinary call to the sidecar, which checks it. From there it takes one of
//! two paths, and the sidecar makes sure that all ranks take the same.
//!
//! - *The streaming path* serves any call. The arrays stream through the session's staging buffer,
//!   which is pinned, and the GPU's copy engine makes the copies ([`Access`]).
//! - *The planned path* is taken if every rank has offered to use it (`plan::suits`). The sidecar
//!   hands the call back to the client. The group's `team` then runs a `plan` of NCCL operations
//!   inside the pod and `crossing`s between pods, while a `roll_call` checks that the other ranks
//!   are alive.
//!
//! A call begins once the caller's stream has reached it, and is done only when all of its work on
//! the GPU is. On the planned path, a caller may let a stream wait in its place, and run ahead
//! ([`Pending::precede`]). That stream goes on only once the call is known to have succeeded on all
//! ranks, or the caller's [`Alarm`] has been raised.

mod access;
mod crossing;
mod driver;
mod feeder;
mod job;
mod nccl;
mod plan;
mod roll_call;
mod runner;
mod setup;
mod team;
mod turns;
mod watcher;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use paceline::{
    Communicator, Error, Result,
    raw::{self, Request, Work},
};

pub use self::{
    access::{Access, Allocator},
    driver::{Gpu, Memory, Stream},
    job::{Alarm, Outcome},
    nccl::version as nccl_version,
};
use self::{
    job::{Job, Terms},
    plan::Place,
    team::Team,
    turns::Turn,
};

/// Dropping it before it has finished cancels the call, and the other ranks see this one as lost.
pub struct Pending(Path);

enum Path {
    Streaming(raw::Pending),
    /// The communicator keeps the team alive.
    Offered(Arc<Job>, Communicator),
}

/// Starts a call that has arrays on a GPU. With an `alarm` the caller may run ahead. Then its stream
/// must outlive the call, and all its arrays must be on the GPU.
pub fn start(
    comm: &Communicator,
    request: Request,
    access: Arc<Access>,
    alarm: Option<Alarm>,
) -> Result<Pending> {
    // A fused allgather is taken apart on the host.
    let may_offer = comm.size() > 1 && !matches!(request.work, Work::AllgatherMany { .. });
    let team = may_offer.then(|| comm.attachment(|| Team::new(comm, access.gpu()))).flatten();
    let Some(queue) = team.as_ref().and_then(|team| team.queue(access.gpu())) else {
        return comm.start(request).map(Pending::from);
    };
    let timeout = request.timeout.unwrap_or(comm.default_timeout());
    let group = comm.info();
    let may_have_nccl = queue.may_have_nccl();
    let mut offered = None;
    let mut uses_nccl = false;
    let mut scratch = Vec::new();
    let check = comm.start_offering(request, &mut |operation, input, output| {
        if !plan::suits(group, operation, input, output, may_have_nccl, alarm.is_some()) {
            return false;
        }
        if may_have_nccl && plan::suits_nccl(group, operation) {
            let bytes = Place::new(group).scratch(operation, input, output).bytes();
            if bytes > 0 {
                // A rank that is out of memory makes the call stream, which needs none.
                let Ok(address) = access.allocate(bytes) else { return false };
                scratch.push((address, bytes));
            }
            uses_nccl = true;
        }
        offered = Some(operation.name());
        true
    })?;
    let Some(name) = offered else { return Ok(check.into()) };
    let turn = uses_nccl.then(Turn::take);
    let job = Arc::new(Job::new(Terms { name, access, timeout, turn, alarm, scratch }, check));
    queue.push(&job);
    Ok(Pending(Path::Offered(job, comm.clone())))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl From<raw::Pending> for Pending {
    fn from(pending: raw::Pending) -> Self {
        Self(Path::Streaming(pending))
    }
}

impl Pending {
    fn job(&self) -> Option<&Job> {
        if let Path::Offered(job, _) = &self.0 { Some(job) } else { None }
    }

    /// Returns whether it has finished.
    pub fn wait_for(&self, patience: Duration) -> bool {
        match &self.0 {
            Path::Streaming(pending) => pending.wait_for(patience),
            Path::Offered(job, _) => job.wait_for(patience),
        }
    }

    /// Whether this rank has offered the call to its team.
    pub fn is_offered(&self) -> bool {
        self.job().is_some()
    }

    pub fn may_use_nccl(&self) -> bool {
        self.job().is_some_and(|job| job.terms.turn.is_some())
    }

    /// Returns whether all its work has been given to the GPU.
    pub fn wait_for_launch(&self, patience: Duration) -> bool {
        self.job().map_or_else(|| self.wait_for(patience), |job| job.wait_for_launch(patience))
    }

    /// Tries to make a stream wait for a call that has been launched. If this returns true, work
    /// on that stream may use or reuse the call's arrays. Otherwise the caller must wait itself.
    pub fn precede(&self, stream: Stream) -> bool {
        self.job().and_then(Job::gated_end).is_some_and(|end| end.precede(stream).is_ok())
    }

    /// The error of a call that the caller has run ahead of, from the moment of its alarm.
    pub fn late_error(&self) -> Option<Error> {
        self.job()?.error()
    }

    pub fn wait(&self) -> Result<Outcome> {
        match &self.0 {
            Path::Streaming(pending) => pending.wait().map(|host| Outcome { host, made: None }),
            Path::Offered(job, _) => job.take(),
        }
    }

    /// Gives the call up, if it has not finished. After this its arrays are not touched, or for a
    /// caller with an alarm, not after the work that is now on its stream.
    pub fn cancel(&self) {
        match &self.0 {
            Path::Streaming(pending) => pending.cancel(),
            Path::Offered(job, comm) => job.cancel(comm),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Path::Offered(job, comm) = &self.0 {
            job.cancel(comm);
        }
    }
}
