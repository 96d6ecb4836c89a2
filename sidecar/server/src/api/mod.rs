//! The HTTP API on one rank's Unix socket. `docs/http.md` describes it.

mod calls;
mod catalogue;
mod format;
mod json;
mod npy;
mod openapi;
mod parameters;
mod problem;
mod room;
mod routes;
mod upgrade;
mod upload;

use std::{sync::Arc, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use paceline_core::{NamedGrouping, is_finite};
use paceline_engine::{Call, CallId, ClientId, Input, Output};
use paceline_protocol::{
    Fault, FaultKind, GroupId, LocalRank, Operation, Remarks, Reply, session::Process,
};
use tokio::{
    io::AsyncWriteExt,
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    task::JoinSet,
};

pub use self::format::Format;
use self::problem::Problem;
pub use self::room::Room;
use crate::{
    Socket,
    callers::Callers,
    command::{Command, new_client},
    insight::Insight,
    queue::Sender,
};

/// Open connections of one rank, sessions included.
const CONNECTIONS: usize = 256;

/// What a handler knows: whose socket this is, and the way to the event loop.
#[derive(Clone)]
pub struct Frontend {
    pub rank: LocalRank,
    pub event_loop: Sender<Command>,
    pub room: Room,
    pub callers: Arc<Callers>,
    pub timeout: Duration,
    pub groups: Arc<[NamedGrouping]>,
    pub check_finite: bool,
    pub insight: Arc<Insight>,
}

#[derive(Clone)]
struct Connection {
    /// Counts it against the limit, also once it has become a session.
    permit: Arc<OwnedSemaphorePermit>,
    /// The caller, if the sidecar can see that process.
    process: Option<Process>,
}

pub async fn serve(socket: Socket, frontend: Frontend) {
    let router = routes::router(frontend);
    let (connections, mut tasks) = (Arc::new(Semaphore::new(CONNECTIONS)), JoinSet::new());
    loop {
        let mut stream = socket.accept().await;
        while tasks.try_join_next().is_some() {}
        let Ok(permit) = connections.clone().try_acquire_owned() else {
            let refusal = Problem::from(Fault::limit(format!(
                "a rank may have {CONNECTIONS} open connections"
            )));
            // A new socket's buffer has room for this, so the write does not wait.
            let _ = stream.write_all(refusal.to_http().as_bytes()).await;
            continue;
        };
        let id = stream.peer_cred().ok().and_then(|peer| peer.pid()?.try_into().ok());
        let process = id.and_then(paceline_io::process::running);
        let connection = Connection { permit: Arc::new(permit), process };
        let service = TowerToHyperService::new(router.clone().layer(axum::Extension(connection)));
        tasks.spawn(
            http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades(),
        );
    }
}

/// A call apart from who makes it.
struct Request {
    operation: Operation,
    remarks: Remarks,
    timeout: Option<Duration>,
    input: Input,
}

impl From<Operation> for Request {
    fn from(operation: Operation) -> Self {
        Self { operation, remarks: Remarks::default(), timeout: None, input: Input::Nothing }
    }
}

impl Frontend {
    async fn submit(&self, group: GroupId, request: Request) -> Result<Reply, Fault> {
        let Request { operation, remarks, timeout, input } = request;
        let (returned, share) = self.room.for_reply();
        let output = match operation {
            Operation::Send { .. } | Operation::Save { .. } => Output::Nothing,
            _ => returned,
        };
        let floats = operation.reduced_floats().filter(|_| self.check_finite);
        let not_finite = matches!((floats, &input), (Some(dtype), Input::Owned(data)) if !is_finite(dtype, data));
        let id = CallId { client: new_client(), number: 0 };
        let call = Call {
            id,
            local_rank: self.rank,
            epoch: None,
            group,
            operation,
            remarks,
            timeout,
            input,
            output,
            offers: false,
            not_finite,
            residual: None,
        };
        let (sender, reply) = oneshot::channel();
        self.event_loop.send(Command::Call(Box::new(call), sender));
        // If the caller hangs up, hyper drops this future, and with it the guard.
        let mut guard = HangUpGuard(&self.event_loop, Some(id.client));
        let result = reply.await;
        guard.1 = None;
        let stopping =
            || Fault::new(FaultKind::PeerLost, Default::default(), "the sidecar is stopping");
        result.map_err(|_| stopping())?.map(|reply| share.attach(reply))
    }
}

struct HangUpGuard<'a>(&'a Sender<Command>, Option<ClientId>);

impl Drop for HangUpGuard<'_> {
    fn drop(&mut self) {
        if let Some(client) = self.1 {
            self.0.send(Command::HangUp(client));
        }
    }
}
