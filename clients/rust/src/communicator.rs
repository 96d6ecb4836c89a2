//! Communicators: a rank's place in a group. Their calls are in `start` and `typed`.

use std::{
    any::Any,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use paceline_core::{Grouping, Scalar, Shape};
use paceline_protocol::{GroupId, GroupInfo, session};
use rustc_hash::FxHashMap;

use crate::{Error, Result, backend::Backend, shared_array::SharedArray};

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

    pub(crate) fn backend(&self) -> &Backend {
        &self.group.backend
    }

    pub fn info(&self) -> &GroupInfo {
        &self.group.info
    }

    /// The timeout of calls that set none.
    pub fn default_timeout(&self) -> Duration {
        self.group.backend.timeout()
    }

    /// Returns a second group of the same ranks, whose calls are numbered separately. It does not
    /// keep this group open.
    pub fn twin(&self) -> Self {
        Self::new(self.group.backend.clone(), self.group.info.twin(), None)
    }

    /// The same twin, in a second session. Its calls go on even while the first session is held up
    /// in a device's driver.
    pub fn twin_aside(&self) -> Result<Self> {
        let backend = match &self.group.backend {
            Backend::Sidecar(session) => Backend::Sidecar(session.second()?),
            alone @ Backend::Alone(_) => alone.clone(),
        };
        Ok(Self::new(backend, self.group.info.twin(), None))
    }

    /// Returns the value that a library keeps with this group, and makes it on first use. It lasts
    /// as long as the group, also across calls of `group`.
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

    /// Makes the calls of all ranks fail, and blames this rank. The text completes "rank 2 ...".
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
