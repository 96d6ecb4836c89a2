//! Communicators, and the one way in that every call takes.

use std::{
    env, fmt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::{Grouping, Scalar, Shape};
use paceline_protocol::{
    GroupId, GroupInfo, Operation, Remarks, limits,
    session::{self, CallRequest, Place},
};

use crate::{
    Error, Result, SharedArray,
    alone::{self, Alone},
    entry::Entry,
    pending::{Pending, Started},
    request::{Expanded, Piece, Request, Work},
    session::Session,
};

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
        let Request { work, label, timeout, background } = request;
        let Expanded { pieces, fused, unpack } = work.expand(group)?;
        let remarks = Remarks { label, fused };
        remarks.check()?;
        let start = |Piece { operation, input, owned, output }| {
            let entry =
                Entry { input, _owned: owned, output, made: None, result: None, background };
            let (number, job_timeout) = match self {
                Self::Alone(alone) => (alone.submit(group, operation, entry)?, alone::TIMEOUT),
                Self::Sidecar(session) => {
                    let (remarks, input, output) =
                        (remarks.clone(), Place::Nowhere, Place::Nowhere);
                    let request = CallRequest {
                        call: 0,
                        epoch: group.epoch,
                        group: group.id,
                        operation,
                        remarks,
                        timeout,
                        input,
                        output,
                    };
                    (session.submit(request, entry)?, session.timeout)
                }
            };
            let deadline = Instant::now() + timeout.unwrap_or(job_timeout).min(limits::TIMEOUT);
            Ok(Started { backend: self.clone(), number, deadline })
        };
        Ok(Pending {
            calls: pieces.into_iter().map(start).collect::<Result<_>>()?,
            unpack: unpack.into(),
            _group: communicator,
        })
    }
}

struct Group {
    backend: Backend,
    info: GroupInfo,
    /// A group of a grouping lasts as long as the group that it divides.
    _parent: Option<Arc<Group>>,
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Backend::Sidecar(session) = &self.backend
            && self.info.id != GroupId::WORLD
            && self.info.id.part.is_none()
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
    start_connect(None, None)?
        .wait()
        .map(|outcome| outcome.communicator.expect("a join gives a communicator"))
}

/// As [`connect`], for a caller that waits in its own way, or that knows another socket.
pub fn start_connect(timeout: Option<Duration>, socket: Option<PathBuf>) -> Result<Pending> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let backend = match socket.or_else(|| variable("PACELINE_SOCKET").map(PathBuf::from)) {
        Some(path) => Backend::Sidecar(Session::open(&path)?),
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
    backend.start(&GroupInfo::nowhere(), Request { timeout, ..Request::new(Operation::Join) }, None)
}

impl Communicator {
    pub(crate) fn new(backend: Backend, info: GroupInfo, parent: Option<&Self>) -> Self {
        let group =
            Arc::new(Group { backend, info, _parent: parent.map(|parent| parent.group.clone()) });
        Self { group, label: None, timeout: None, shape: None }
    }

    /// This rank's communicator in a grouping of this one's ranks. It waits for nobody.
    pub fn group(&self, grouping: Grouping) -> Result<Self> {
        Ok(Self::new(self.group.backend.clone(), self.group.info.within(grouping)?, Some(self)))
    }

    /// This rank's communicator in one of the job's named groupings. It waits for nobody.
    pub fn named_group(&self, name: &str) -> Result<Self> {
        let known = match &self.group.backend {
            Backend::Sidecar(session) => &session.groups[..],
            // Any grouping of one rank is the same, so a job's program also runs by itself.
            Backend::Alone(_) => return self.group(Grouping::all(1)?),
        };
        Ok(Self::new(self.group.backend.clone(), self.group.info.named(name, known)?, Some(self)))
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
        let private =
            matches!(&request.work, Work::One { operation, .. } if operation.is_private());
        let started = self.group.backend.start(&self.group.info, request, Some(self.clone()));
        if started.is_err() && !private {
            self.refuse();
        }
        started
    }

    /// Counts a call that a binding refused before [`start`](Self::start). Unless all ranks had as
    /// many refused, the next collective is a mismatch instead of pairing with the wrong call.
    pub fn refuse(&self) {
        if let Group { backend: Backend::Sidecar(session), info, .. } = &*self.group {
            session.tell(&session::Request::Refused(info.epoch, info.id));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Communicator").field(&self.group.info).finish()
    }
}
