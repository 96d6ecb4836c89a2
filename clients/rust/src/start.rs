//! Starting requests. Every call of the library, including `connect`, goes through [`submit`].

use std::{
    env,
    ffi::OsString,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_protocol::{GroupInfo, Operation, Remarks, limits};

use crate::{
    Error, Result,
    backend::{Backend, Started},
    communicator::Communicator,
    entry::Entry,
    fused::Expanded,
    pending::Pending,
    piece::Piece,
    request::{Offer, Request, Work},
    session::Session,
};

/// Joins the job that `PACELINE_SOCKET` leads to. Outside a job, gives a world of one.
pub fn connect() -> Result<Communicator> {
    start_connect(None, None)?
        .wait()
        .map(|outcome| outcome.communicator.expect("a join gives a communicator"))
}

/// As [`connect`], for a caller that waits in its own way, or that knows another socket.
pub fn start_connect(timeout: Option<Duration>, socket: Option<PathBuf>) -> Result<Pending> {
    let backend = match socket.or_else(|| variable("PACELINE_SOCKET").map(PathBuf::from)) {
        Some(path) => Backend::Sidecar(Session::open(&path)?),
        None => {
            check_that_it_runs_alone()?;
            Backend::Alone(Arc::default())
        }
    };
    let request = Request { timeout, ..Request::new(Operation::Join) };
    submit(&backend, &GroupInfo::nowhere(), request, None, &mut |_, _, _| false)
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The variables in which launchers give the number of processes, most telling first in each row.
const SIZES: [&[&str]; 6] = [
    &["WORLD_SIZE"],
    &["OMPI_COMM_WORLD_SIZE"],
    &["PMI_SIZE"],
    &["MV2_COMM_WORLD_SIZE"],
    &["JSM_NAMESPACE_SIZE"],
    &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
];
/// Some launchers give only the rank. Refusing the others is enough to fail their job.
const RANKS: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];

/// Refuses a world of one if the environment shows that the process is part of a larger job.
fn check_that_it_runs_alone() -> Result<()> {
    let named = |name: &'static str| Some((name, variable(name)?));
    let differs = |value: &OsString, alone| value.to_str().is_none_or(|text| text.trim() != alone);
    let sizes = SIZES.iter().filter_map(|names| names.iter().copied().find_map(named));
    let mut signs = (sizes.filter(|(_, size)| differs(size, "1")))
        .chain(RANKS.into_iter().filter_map(named).filter(|(_, rank)| differs(rank, "0")))
        .chain(named("JOB_COMPLETION_INDEX"));
    let Some((name, value)) = signs.next() else { return Ok(()) };
    Err(Error::usage(format!(
        "{name} is {value:?} but PACELINE_SOCKET is not set, so this process would train alone; \
         start it with `paceline run`, or unset {name} if it is meant to"
    )))
}

impl Communicator {
    /// Starts any call. See [`raw`](crate::raw).
    pub fn start(&self, request: Request) -> Result<Pending> {
        self.start_offering(request, &mut |_, _, _| false)
    }

    /// Like [`start`](Self::start), but `offer` says for each collective whether the caller could
    /// move its data itself. If all ranks offer that, the collective ends after its signature check
    /// and is returned in the outcome's `handed`.
    pub fn start_offering(&self, request: Request, offer: Offer) -> Result<Pending> {
        let private =
            matches!(&request.work, Work::One { operation, .. } if operation.is_private());
        let started = submit(self.backend(), self.info(), request, Some(self.clone()), offer);
        if started.is_err() && !private {
            self.refuse();
        }
        started
    }
}

/// Checks a request and starts each of its pieces. `communicator` stays open while they run.
fn submit(
    backend: &Backend,
    group: &GroupInfo,
    request: Request,
    communicator: Option<Communicator>,
    offer: Offer,
) -> Result<Pending> {
    let Request { work, label, timeout, background, has_equal_parts, residual } = request;
    let Expanded { pieces, fused, unpack } = work.expand(group, has_equal_parts)?;
    if let Some(residual) = &residual {
        pieces.iter().try_for_each(|piece| piece.check_residual(residual))?;
    }
    let remarks = Remarks { label, fused };
    remarks.check()?;
    let deadline = Instant::now() + timeout.unwrap_or(backend.timeout()).min(limits::TIMEOUT);
    let start = |Piece { operation, input, owned, output }| {
        let offers = residual.is_none() && offer(&operation, input.as_ref(), &output);
        let entry = Entry {
            input,
            _owned: owned,
            output,
            residual: residual.as_ref().map(|residual| residual.view.clone()),
            made: None,
            result: None,
            // The thread that will wait for an offered call may be busy with an earlier one.
            background: background || offers,
            offered: offers.then(|| operation.clone().into()),
        };
        let number = backend.submit(group, operation, &remarks, timeout, entry)?;
        Ok(Started { backend: backend.clone(), number, deadline })
    };
    Ok(Pending {
        calls: pieces.into_iter().map(start).collect::<Result<_>>()?,
        unpack: unpack.into(),
        _group: communicator,
    })
}
