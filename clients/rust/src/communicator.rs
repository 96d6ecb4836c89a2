//! Communicators, and the one way in that every call takes.
#![allow(unsafe_code)]

use std::{
    env, fmt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{Rank, Scalar, Shape};
use paceline_protocol::{
    GroupId, GroupInfo, Operation, limits,
    session::{self, CallRequest, Place},
};

use crate::{
    Error, Result, SharedArray,
    alone::{self, Alone},
    buffer::OwnedArray,
    entry::Entry,
    pending::Pending,
    session::Session,
    view::View,
};

#[derive(Debug, Clone)]
pub enum Destination {
    Nowhere,
    View(View),
    /// An array that the library makes once it knows the size.
    New,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub operation: Operation,
    pub label: Option<String>,
    pub timeout: Option<Duration>,
    pub input: Option<View>,
    pub output: Destination,
    /// Whether the call must make progress while nobody waits for it.
    pub background: bool,
}

impl Request {
    pub fn new(operation: Operation) -> Self {
        Self {
            operation,
            label: None,
            timeout: None,
            input: None,
            output: Destination::Nowhere,
            background: false,
        }
    }

    fn check(&self, group: &GroupInfo) -> Result<()> {
        let operation = &self.operation;
        operation.check(group.rank, group.size, self.label.as_deref())?;
        let bytes = |view: &View| view.layout().bytes() as u64;
        if self.input.as_ref().map(bytes) != operation.input(group.rank).map(|array| array.bytes())
        {
            return Err(Error::usage(format!("the input does not fit {operation}")));
        }
        match &self.output {
            Destination::View(view) if view.layout().repeats() => {
                Err(Error::usage("the output is a broadcast view, in which elements share memory"))
            }
            Destination::View(view)
                if Some(bytes(view)) != operation.output().map(|array| array.bytes()) =>
            {
                Err(Error::usage(format!("the output does not fit {operation}")))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Backend {
    Sidecar(Arc<Session>),
    Alone(Arc<Alone>),
}

impl Backend {
    fn start(
        &self,
        group: &GroupInfo,
        request: Request,
        communicator: Option<Communicator>,
    ) -> Result<Pending> {
        let Request { operation, label, timeout, mut input, output, background } = request;
        // Tiles are written while others are still to be read, which is safe only exactly in place.
        let mut snapshot = None;
        if let (Some(from), Destination::View(to), Some(array)) =
            (&mut input, &output, operation.array())
            && from.may_overlap(to)
            && from != to
        {
            let copy = snapshot.insert(OwnedArray::zeroed(array.clone())?);
            // SAFETY: the copy is new and as large as the input, and the entry keeps it alive.
            *from = unsafe {
                from.read(0..from.layout().bytes(), copy.bytes_mut().as_mut_ptr());
                copy.view()
            };
        }
        let entry =
            Entry { input, _snapshot: snapshot, output, made: None, result: None, background };
        let (number, job_timeout) = match self {
            Self::Alone(alone) => (alone.submit(group, operation, entry)?, alone::TIMEOUT),
            Self::Sidecar(session) => {
                let (input, output) = (Place::Nowhere, Place::Nowhere);
                let request = CallRequest {
                    call: 0,
                    epoch: group.epoch,
                    group: group.id,
                    operation,
                    label,
                    timeout,
                    input,
                    output,
                };
                (session.submit(request, entry)?, session.timeout)
            }
        };
        let deadline = Instant::now() + timeout.unwrap_or(job_timeout).min(limits::TIMEOUT);
        Ok(Pending { backend: self.clone(), number, deadline, _group: communicator })
    }
}

struct Group {
    backend: Backend,
    info: GroupInfo,
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Backend::Sidecar(session) = &self.backend
            && self.info.id != GroupId::WORLD
        {
            session.tell(&session::Request::Close(self.info.epoch, self.info.id));
        }
    }
}

/// This rank's place in a group of ranks. It closes when its last clone is dropped.
///
/// All ranks must make a group's collectives in the same order. Different groups are independent,
/// and may be used from different threads.
#[derive(Clone)]
pub struct Communicator {
    group: Arc<Group>,
    pub(crate) label: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) shape: Option<Shape>,
}

/// Joins the job that `PACELINE_SOCKET` leads to. Outside a job, gives a world of one.
pub fn connect() -> Result<Communicator> {
    start_connect(None)?
        .wait()
        .map(|outcome| outcome.communicator.expect("a join gives a communicator"))
}

/// As [`connect`], for a caller that waits in its own way.
pub fn start_connect(timeout: Option<Duration>) -> Result<Pending> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let backend = match variable("PACELINE_SOCKET") {
        Some(path) => Backend::Sidecar(Session::open(Path::new(&path))?),
        None => {
            let many =
                |size: &std::ffi::OsString| size.to_str().is_none_or(|size| size.trim() != "1");
            let hint = (variable("WORLD_SIZE").filter(many).map(|size| ("WORLD_SIZE", size)))
                .or_else(|| Some(("JOB_COMPLETION_INDEX", variable("JOB_COMPLETION_INDEX")?)));
            if let Some((name, value)) = hint {
                return Err(Error::usage(format!(
                    "{name} is {value:?} but PACELINE_SOCKET is not set, so this process would train \
                     alone; start it with `paceline run`"
                )));
            }
            Backend::Alone(Arc::default())
        }
    };
    let (epoch, rank, pod, local_rank) = Default::default();
    let nowhere = GroupInfo { epoch, id: GroupId::WORLD, rank, size: 1, pod, local_rank };
    backend.start(&nowhere, Request { timeout, ..Request::new(Operation::Join) }, None)
}

impl Communicator {
    pub(crate) fn new(backend: Backend, info: GroupInfo) -> Self {
        Self { group: Arc::new(Group { backend, info }), label: None, timeout: None, shape: None }
    }

    pub fn rank(&self) -> u32 {
        self.group.info.rank.0
    }

    pub fn size(&self) -> u32 {
        self.group.info.size
    }

    /// This rank's position in its pod.
    pub fn local_rank(&self) -> u32 {
        self.group.info.local_rank.0
    }

    pub fn epoch(&self) -> u64 {
        self.group.info.epoch.0
    }

    /// The same communicator, with a label on its collectives that all ranks must share.
    pub fn with_label(&self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self.clone() }
    }

    /// The same communicator, with another timeout than the job's.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// The same communicator, which takes slices for arrays of this shape, in C order.
    pub fn with_shape(&self, shape: &[u64]) -> Self {
        Self { shape: Some(shape.into()), ..self.clone() }
    }

    /// Zeroed elements in shared memory.
    pub fn empty<T: Scalar>(&self, len: usize) -> Result<SharedArray<T>> {
        match &self.group.backend {
            Backend::Sidecar(session) => SharedArray::new(Some(session), len),
            Backend::Alone(_) => SharedArray::new(None, len),
        }
    }

    /// Starts any call. See [`raw`](crate::raw).
    pub fn start(&self, request: Request) -> Result<Pending> {
        let Group { backend, info } = &*self.group;
        (request.check(info).and_then(|()| backend.start(info, request, Some(self.clone()))))
            .inspect_err(|_| self.refuse())
    }

    /// Counts a call that a binding refused before [`start`](Self::start). Unless all ranks had as
    /// many refused, the next collective is a mismatch instead of pairing with the wrong call.
    pub fn refuse(&self) {
        if let Group { backend: Backend::Sidecar(session), info } = &*self.group {
            session.tell(&session::Request::Refused(info.epoch, info.id));
        }
    }

    pub(crate) fn is(&self, rank: Rank) -> bool {
        self.group.info.rank == rank
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Communicator").field(&self.group.info).finish()
    }
}
