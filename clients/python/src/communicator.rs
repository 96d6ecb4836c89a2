//! Starting calls, and waiting for them.
#![allow(unsafe_code)]

use std::{
    mem,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use numpy::{PyArray1, ndarray::ArrayView1};
use paceline::{
    SharedArray,
    raw::{self, ArraySpec, Element, Operation},
};
use paceline_gpu::{Alarm, Stream};
use pyo3::prelude::*;

use crate::{
    alarm,
    arrays::{Arrays, DeviceResult},
    errors::raise,
    grouping::Grouping,
    request::Request,
};

/// How often a wait gives Python's signal handlers a turn.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

#[pyfunction]
pub fn connect(py: Python<'_>, timeout: Option<f64>, socket: Option<PathBuf>) -> PyResult<Pending> {
    let timeout = timeout.map(raw::timeout_from_seconds).transpose().map_err(raise)?;
    let raw = py.detach(|| raw::start_connect(timeout, socket)).map_err(raise)?.into();
    Ok(Pending { raw, arrays: Mutex::default() })
}

#[pyclass(frozen, module = "paceline._native")]
pub struct Communicator(paceline::Communicator);

/// The owner of an array from `empty`.
#[pyclass(frozen, module = "paceline._native")]
struct SharedMemory {
    _bytes: SharedArray<u8>,
}

#[pymethods]
impl Communicator {
    /// Rank, size, local rank and epoch.
    fn place(&self) -> (u32, u32, u32, u64) {
        (self.0.rank(), self.0.size(), self.0.local_rank(), self.0.epoch())
    }

    /// Takes the contents out of `request`, so it can be started only once.
    fn start(&self, py: Python<'_>, request: &mut Request) -> PyResult<Pending> {
        let spent = raw::Request::new(Operation::Barrier);
        let raw = mem::replace(&mut request.raw, spent);
        let arrays = mem::take(&mut request.arrays);
        let alarm = request.runs_ahead.then_some(alarm::raise as Alarm);
        let raw = match arrays.access.clone() {
            // This may wait for the driver, or for a thread that is in torch's allocator.
            Some(access) => py.detach(|| paceline_gpu::start(&self.0, raw, access, alarm)),
            None => self.0.start(raw).map(Into::into),
        };
        Ok(Pending { raw: raw.map_err(raise)?, arrays: arrays.into() })
    }

    fn group(&self, grouping: &Grouping) -> PyResult<Self> {
        self.0.group(grouping.0).map(Self).map_err(raise)
    }

    fn named_group(&self, name: &str) -> PyResult<Self> {
        self.0.named_group(name).map(Self).map_err(raise)
    }

    /// The job's timeout, in seconds.
    fn timeout(&self) -> f64 {
        self.0.default_timeout().as_secs_f64()
    }

    fn give_up(&self, what_it_did: String) {
        self.0.give_up(what_it_did);
    }

    fn refuse(&self) {
        self.0.refuse();
    }

    fn empty<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyArray1<u8>>> {
        let mut bytes = py.detach(|| self.0.empty::<u8>(len)).map_err(raise)?;
        let first = bytes.as_mut_ptr();
        let owner = Bound::new(py, SharedMemory { _bytes: bytes })?.into_any();
        // SAFETY: the mapping does not move with its owner, which the new array keeps alive.
        Ok(unsafe {
            PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, first.cast_const()), owner)
        })
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub struct Pending {
    // Declared first, so that the call ends before its arrays can be freed.
    raw: paceline_gpu::Pending,
    arrays: Mutex<Arrays>,
}

impl Pending {
    fn arrays(&self) -> MutexGuard<'_, Arrays> {
        self.arrays.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If a signal handler raises, as Ctrl-C's does, the call is cancelled.
    fn wait_until(
        &self,
        py: Python<'_>,
        has_come: fn(&paceline_gpu::Pending, Duration) -> bool,
    ) -> PyResult<()> {
        while !py.detach(|| has_come(&self.raw, SIGNAL_CHECK)) {
            py.check_signals().inspect_err(|_| py.detach(|| self.raw.cancel()))?;
        }
        Ok(())
    }
}

/// New arrays, each as its memory, type and shape; the sender; a new communicator; what was
/// agreed, with the number of joiners; and whether there was an array.
type Outcome<'py> = (
    Vec<(Bound<'py, PyAny>, String, Vec<u64>)>,
    Option<u32>,
    Option<Communicator>,
    Option<(bool, u32)>,
    bool,
);

#[pymethods]
impl Pending {
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.raw.wait_for(Duration::ZERO))
    }

    fn is_on_gpu(&self) -> bool {
        self.arrays().access.is_some()
    }

    fn is_offered(&self) -> bool {
        self.raw.is_offered()
    }

    fn may_use_nccl(&self) -> bool {
        self.raw.may_use_nccl()
    }

    fn wait_for_launch(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_until(py, paceline_gpu::Pending::wait_for_launch)
    }

    /// Tries to make a CUDA stream wait for a launched call.
    fn precede(&self, py: Python<'_>, stream: usize) -> bool {
        py.detach(|| self.raw.precede(Stream(stream)))
    }

    /// Gives up the owners of the call's memory. The call must have ended, or else only a stream
    /// that it precedes may use that memory again.
    fn take_owners(&self) -> Vec<Py<PyAny>> {
        mem::take(&mut *self.arrays()).into_owners()
    }

    /// The error of a call that `precede` has been used on, if it has failed by now.
    fn late_error(&self) -> Option<PyErr> {
        self.raw.late_error().map(raise)
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Outcome<'py>> {
        self.wait_until(py, paceline_gpu::Pending::wait_for)?;
        let paceline_gpu::Outcome { host: outcome, made } = self.raw.wait().map_err(raise)?;
        let describe = |memory, spec: ArraySpec| {
            let name = match spec.element {
                Element::Number(dtype) => dtype.to_string(),
                Element::Opaque { description, .. } => description,
            };
            (memory, name, spec.shape.to_vec())
        };
        let on_host = |array: raw::OwnedArray| {
            describe(PyArray1::from_vec(py, array.words).into_any(), array.spec)
        };
        let mut arrays: Vec<_> = outcome.arrays.into_iter().map(on_host).collect();
        if let Some((spec, memory)) = made {
            arrays.push(describe(Bound::new(py, DeviceResult(memory))?.into_any(), spec));
        }
        Ok((
            arrays,
            outcome.sender.map(|rank| rank.0),
            outcome.communicator.map(Communicator),
            outcome.agreement.map(|agreement| (agreement.agreed, agreement.joiners)),
            outcome.has_array,
        ))
    }
}
