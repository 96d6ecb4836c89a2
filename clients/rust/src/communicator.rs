//! Communicators, and the one way in that every call takes.

use std::{
    any::Any,
    env, fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use paceline_core::{Grouping, Scalar, Shape};
use paceline_protocol::{
    GroupId, GroupInfo, Operation, Remarks, limits,
    session::{self, CallRequest, Place},
};
use rustc_hash::FxHashMap;

use crate::{
    Error, Result, SharedArray,
    alone::Alone,
    entry::Entry,
    fused::Expanded,
    pending::{Pending, Started},
    piece::Piece,
    request::{Offer, Request, Work},
    session::Session,
};

#[derive(Clone)]
pub(crate) enum Backend {
    Sidecar(Arc<Session>),
    Alone(Arc<Alone>),
}

impl Backend {
    fn timeout(&self) -> Duration {
        match self {
            Self::Sidecar(session) => session.job.timeout,
            Self::Alone(_) => Duration::from_secs(limits::USUAL_TIMEOUT_SECONDS),
        }
    }

    fn start(
        &self,
        group: &GroupInfo,
        request: Request,
        communicator: Option<Communicator>,
        offer: Offer,
    ) -> Result<Pending> {
        let Request { work, label, timeout, background } = request;
        let Expanded { pieces, fused, unpack } = work.expand(group)?;
        let remarks = Remarks { label, fused };
        remarks.check()?;
        let deadline = Instant::now() + timeout.unwrap_or(self.timeout()).min(limits::TIMEOUT);
        let start = |Piece { operation, input, owned, output }| {
            let offers = offer(&operation, input.as_ref(), &output);
            let offered = offers.then(|| operation.clone().into());
            // Whoever waits for an offer may be busy with an earlier one.
            let (made, result, background) = (None, None, background || offers);
            let entry = Entry { input, _owned: owned, output, made, result, background, offered };
            let number = match self {
                Self::Alone(alone) => alone.submit(group, operation, entry)?,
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
                        held: false,
                        offers,
                        not_finite: false,
                    };
                    session.submit(request, entry)?
                }
            };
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
    parent: Option<Arc<Group>>,
    /// What other libraries keep for this group and those of its groupings.
    attachments: Mutex<FxHashMap<GroupId, Arc<dyn Any + Send + Sync>>>,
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
    backend.start(
        &GroupInfo::nowhere(),
        Request { timeout, ..Request::new(Operation::Join) },
        None,
        &mut |_, _, _| false,
    )
}

impl Communicator {
    pub(crate) fn new(backend: Backend, info: GroupInfo, parent: Option<&Self>) -> Self {
        let parent = parent.map(|parent| parent.group.clone());
        let group = Arc::new(Group { backend, info, parent, attachments: Mutex::default() });
        Self { group, label: None, timeout: None, shape: None }
    }

    /// This rank's communicator in a grouping of this one's ranks. It waits for nobody.
    pub fn group(&self, grouping: Grouping) -> Result<Self> {
        Ok(Self::new(self.group.backend.clone(), self.group.info.within(grouping)?, Some(self)))
    }

    /// This rank's communicator in one of the job's named groupings. It waits for nobody.
    pub fn named_group(&self, name: &str) -> Result<Self> {
        let known = match &self.group.backend {
            Backend::Sidecar(session) => &session.job.groups[..],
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
        self.start_offering(request, &mut |_, _, _| false)
    }

    /// As [`start`](Self::start). A collective that all ranks offer for ends after its check, and
    /// is among the outcome's `handed`.
    pub fn start_offering(&self, request: Request, offer: Offer) -> Result<Pending> {
        let private =
            matches!(&request.work, Work::One { operation, .. } if operation.is_private());
        let started =
            self.group.backend.start(&self.group.info, request, Some(self.clone()), offer);
        if started.is_err() && !private {
            self.refuse();
        }
        started
    }

    pub fn info(&self) -> &GroupInfo {
        &self.group.info
    }

    /// For calls that set none.
    pub fn default_timeout(&self) -> Duration {
        self.group.backend.timeout()
    }

    /// The same ranks, with calls of their own. It does not keep this group open.
    pub fn twin(&self) -> Self {
        Self::new(self.group.backend.clone(), self.group.info.twin(), None)
    }

    /// The group's one attachment. It lasts as long as the group, also across calls of `group`.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Option<Arc<T>> {
        let family = std::iter::successors(Some(&self.group), |group| group.parent.as_ref());
        let mut attachments = family.last()?.attachments.lock().ok()?;
        attachments
            .entry(self.group.info.id)
            .or_insert_with(|| Arc::new(make()))
            .clone()
            .downcast()
            .ok()
    }

    /// Makes this rank lost to all others. The text completes "rank 2 ...".
    pub fn give_up(&self, what_it_did: String) {
        if let Backend::Sidecar(session) = &self.group.backend {
            session.tell(&session::Request::GiveUp(what_it_did));
        }
    }

    /// Fails one of this rank's groups on all of its ranks, for a handed call that has timed out.
    pub fn declare_stall(&self, group: &GroupInfo, stall: &Error) {
        if let Backend::Sidecar(session) = &self.group.backend {
            let Error { ranks, detail, .. } = stall.clone();
            session.tell(&session::Request::Stalled(group.epoch, group.id, ranks, detail));
        }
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
