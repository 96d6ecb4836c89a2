//! What the sidecar's tasks ask of the event loop.

use std::{
    os::unix::net::UnixStream,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use paceline_core::PodIndex;
use paceline_engine::{Call, ClientId, Totals};
use paceline_protocol::{
    Fault, GroupId, LocalRank, Reply,
    insight::{PodState, PodTrace},
    launch::{Direction, News},
    roster::{Closing, Progress, Roster},
};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use crate::callers::Library;

pub enum Command {
    /// With this pod's index, if it is on the roster.
    Roster(Arc<Roster>, Option<PodIndex>),
    Progress(Progress),
    Over(Closing),
    CoordinatorLost,
    Call(Box<Call>, oneshot::Sender<Result<Reply, Fault>>),
    /// An HTTP caller has hung up.
    HangUp(ClientId),
    Refuse(LocalRank, GroupId),
    Close(LocalRank, GroupId),
    /// The rank cannot go on. The text completes "rank 2 ...".
    GiveUp(LocalRank, &'static str),
    Session(LocalRank, UnixStream, Option<Library>, Arc<OwnedSemaphorePermit>),
    Attach(mpsc::UnboundedSender<Direction>),
    News(News),
    Detach,
    /// Answered, to show that the event loop is alive.
    Probe(oneshot::Sender<()>),
    Inspect(oneshot::Sender<Snapshot>),
    /// At most so many calls of each rank.
    Trace(usize, oneshot::Sender<PodTrace>),
    Stop,
}

pub fn new_client() -> ClientId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    ClientId(NEXT.fetch_add(1, Relaxed))
}

/// What the event loop says of its pod.
#[derive(Default)]
pub struct Snapshot {
    pub state: PodState,
    pub roster: Option<Arc<Roster>>,
    pub totals: Vec<Totals>,
    /// Epochs that it was in, and those of them that had a failure report.
    pub epochs: (u64, u64),
}
