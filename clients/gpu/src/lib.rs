//! Calls on CUDA arrays. The driver and NCCL are loaded on first use.
//!
//! Every call is first an ordinary call to the sidecar, which checks it. From there it takes one of
//! two paths, and the sidecar makes sure that all ranks take the same.
//!
//! - *The host path* serves any call. The arrays stream through the session's staging buffer, which
//!   is pinned, and the GPU's copy engine makes the copies ([`Access`]).
//! - *The NCCL path* is taken if every rank has offered to use it (`plan::suits`). The sidecar
//!   hands the call back to the client. The group's thread (`team`) then runs a `plan` of NCCL
//!   operations inside the pod and calls between pods, while a `roll_call` checks that the other
//!   ranks are alive.
//!
//! A call begins once the caller's stream has reached it, and is done only when all of its work on
//! the GPU is. So its result is valid on any stream, and no failure is noticed too late.

mod access;
mod driver;
mod job;
mod nccl;
mod plan;
mod roll_call;
mod runner;
mod setup;
mod team;

use std::{sync::Arc, time::Duration};

use paceline::{
    Communicator, Result,
    raw::{self, Request, Work},
};

pub use self::{
    access::Access,
    driver::{Gpu, Memory, Stream},
    job::Outcome,
    nccl::version as nccl_version,
};
use self::{job::Job, team::Team};

/// Dropping it before it has finished cancels the call, and the other ranks see this one as lost.
pub struct Pending(Path);

enum Path {
    Host(raw::Pending),
    /// The communicator keeps the team alive.
    Offered(Arc<Job>, Communicator),
}

/// Starts any call. `access` is the device of its views, if any are on one.
pub fn start(
    comm: &Communicator,
    request: Request,
    access: Option<Arc<Access>>,
) -> Result<Pending> {
    let shares_its_pod = comm.info().ranks_per_pod.is_some_and(|ranks| ranks > 1);
    // A fused allgather is taken apart on the host.
    let may_offer = shares_its_pod && !matches!(request.work, Work::AllgatherMany { .. });
    let team = access.filter(|_| may_offer).and_then(|access| {
        let team = comm.attachment(|| Team::new(comm, access.gpu()))?;
        team.serves(access.gpu()).then_some((team, access))
    });
    let Some((team, access)) = team else { return comm.start(request).map(Pending::from) };
    let timeout = request.timeout.unwrap_or(comm.default_timeout());
    // Calls from several threads must reach the team in the order in which the sidecar counts them.
    let queue = team.queue();
    let mut offered = None;
    let check = comm.start_offering(request, &mut |operation, input, output| {
        let suits = plan::suits(comm.info(), operation, input, output);
        offered = suits.then(|| operation.name()).or(offered);
        suits
    })?;
    let Some(name) = offered else { return Ok(check.into()) };
    let job = Arc::new(Job::new(name, check, access, timeout));
    queue.push(&job);
    Ok(Pending(Path::Offered(job, comm.clone())))
}

impl From<raw::Pending> for Pending {
    fn from(pending: raw::Pending) -> Self {
        Self(Path::Host(pending))
    }
}

impl Pending {
    /// Returns whether it has finished.
    pub fn wait_for(&self, patience: Duration) -> bool {
        match &self.0 {
            Path::Host(pending) => pending.wait_for(patience),
            Path::Offered(job, _) => job.wait_for(patience),
        }
    }

    pub fn wait(&self) -> Result<Outcome> {
        match &self.0 {
            Path::Host(pending) => pending.wait().map(|host| Outcome { host, made: None }),
            Path::Offered(job, _) => job.take(),
        }
    }

    /// Gives the call up, if it has not finished. Its arrays are not touched after this.
    pub fn cancel(&self) {
        match &self.0 {
            Path::Host(pending) => pending.cancel(),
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
