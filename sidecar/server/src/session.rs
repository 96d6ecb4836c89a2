//! The sidecar's side of one client's session. Nothing that the client writes is trusted.

use std::{
    collections::VecDeque,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::Duration,
};

use paceline_engine::{Call, CallId, ClientId, Engine, Input, Memory, Output, Region};
use paceline_io::{
    Channel, Shared,
    socket::{self, Heard},
};
use paceline_protocol::{
    Fault, LocalRank, Malformed, limits,
    session::{CallRequest, Notice, Place, Request, SESSION_BYTES, STAGING_OFFSET, Side},
};
use rustc_hash::FxHashMap;
use tokio::sync::OwnedSemaphorePermit;

use crate::callers::{Library, TWO_PROCESSES};

/// Requests read in one turn, so that one client cannot hold up the event loop.
const REQUESTS_A_TURN: usize = 64;
/// A client with this much unread gets no more requests served.
const BACKLOG_BYTES: usize = 16 << 20;
/// Memfds that may arrive ahead of their request.
const EARLY_MEMFDS: usize = 64;

/// A client's memory, in the form that the engine takes.
struct Mapped(Shared);

impl Memory for Mapped {
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn read(&self, offset: usize, len: usize) -> &[u8] {
        self.0.read(offset, len)
    }

    fn modify(&mut self, offset: usize, len: usize) -> &mut [u8] {
        self.0.modify(offset, len)
    }
}

/// The session is over: the client hung up, or broke the protocol as described.
pub struct Ended(pub Option<Malformed>);

impl From<Malformed> for Ended {
    fn from(malformed: Malformed) -> Self {
        Self(Some(malformed))
    }
}

fn malformed(what: impl Into<String>) -> Ended {
    Malformed(what.into()).into()
}

pub struct Session {
    id: ClientId,
    pub rank: LocalRank,
    socket: Arc<UnixStream>,
    /// `None` if nothing shows which process the client is.
    library: Option<Library>,
    /// Set once the first memfd has come.
    channel: Option<Channel>,
    memfds: VecDeque<OwnedFd>,
    buffers: FxHashMap<u64, Region>,
    /// The client is gone, but what it wrote before that still counts.
    hung_up: bool,
    _connection: Arc<OwnedSemaphorePermit>,
}

impl Session {
    pub fn new(
        id: ClientId,
        rank: LocalRank,
        socket: UnixStream,
        library: Option<Library>,
        connection: Arc<OwnedSemaphorePermit>,
    ) -> Self {
        Self {
            id,
            rank,
            socket: Arc::new(socket),
            library,
            channel: None,
            memfds: VecDeque::new(),
            buffers: FxHashMap::default(),
            hung_up: false,
            _connection: connection,
        }
    }

    /// Reads the socket once. Returns false if it had nothing.
    pub fn listen(&mut self) -> bool {
        match socket::listen(&self.socket) {
            Heard::Nothing => return false,
            Heard::Wake => {}
            Heard::Memfd(fd) if self.memfds.len() < EARLY_MEMFDS => self.memfds.push_back(fd),
            Heard::Memfd(_) | Heard::Closed => self.hung_up = true,
        }
        !self.hung_up
    }

    /// Serves the requests that have come. Returns true if there were any.
    pub fn serve(&mut self, engine: &mut Engine) -> Result<bool, Ended> {
        if self.channel.is_none() && !self.memfds.is_empty() {
            let mut memory = self.next_mapping()?;
            if memory.bytes() != SESSION_BYTES {
                return Err(malformed("a first memfd of the wrong size"));
            }
            let slots = memory.split_off(STAGING_OFFSET).split_evenly();
            engine.open_client(self.id, slots.map(Mapped));
            self.channel = Some(Channel::new(memory, Side::Sidecar));
        }
        let mut served = 0;
        while served < REQUESTS_A_TURN
            && let Some(channel) =
                self.channel.as_mut().filter(|channel| channel.backlog_bytes() < BACKLOG_BYTES)
            && let Some(request) = channel.receive()?
        {
            self.handle(engine, request)?;
            served += 1;
        }
        if served == 0 && self.hung_up { Err(Ended(None)) } else { Ok(served > 0) }
    }

    fn handle(&mut self, engine: &mut Engine, request: Request) -> Result<(), Ended> {
        match request {
            Request::Call(call) => self.submit(engine, *call, None)?,
            Request::CallWithResidual { call, buffer, offset_bytes } => {
                self.submit(engine, *call, Some(self.region(buffer, offset_bytes)?))?
            }
            Request::Release { call } => {
                engine.set_awaits_device(CallId { client: self.id, number: call }, false)
            }
            Request::GiveUp(what) => engine.give_up(self.rank, &what),
            Request::Stalled(epoch, group, late, detail) => {
                engine.declare_stall(self.rank, epoch, group, late, &detail)
            }
            Request::Copied(count) => engine.copied(self.id, count),
            Request::Cancel { call } => engine.cancel(CallId { client: self.id, number: call }),
            Request::Refused(epoch, group) => engine.refuse(self.rank, Some(epoch), group),
            Request::Close(epoch, group) => engine.close_group(self.rank, Some(epoch), group),
            Request::Map { .. } if self.buffers.len() >= limits::SHARED_BUFFERS => {
                return Err(malformed("more shared buffers than the limit"));
            }
            Request::Map { buffer } => {
                let memory = self.next_mapping()?;
                self.buffers.insert(buffer, Region::new(Mapped(memory)));
            }
            Request::Unmap { buffer } => drop(self.buffers.remove(&buffer)),
        }
        Ok(())
    }

    fn submit(
        &mut self,
        engine: &mut Engine,
        request: CallRequest,
        residual: Option<Region>,
    ) -> Result<(), Ended> {
        let (awaits_device, call) = (request.awaits_device, self.call(request, residual)?);
        if awaits_device {
            engine.set_awaits_device(call.id, true);
            self.notify(&Notice::AwaitsDevice);
        }
        if self.may_make(&call) {
            engine.submit(call);
        } else {
            engine.give_up(self.rank, TWO_PROCESSES);
            let result = Err(Fault::usage(format!("this rank {TWO_PROCESSES}")));
            self.notify(&Notice::Finished { call: call.id.number, result });
        }
        Ok(())
    }

    fn may_make(&mut self, call: &Call) -> bool {
        let library = self.library.as_mut().filter(|_| call.operation.is_collective());
        library.is_none_or(|library| library.admit(call.group, &self.socket))
    }

    #[allow(unsafe_code)]
    fn next_mapping(&mut self) -> Result<Shared, Ended> {
        // The memfd was sent before its request, so it lies in the socket, behind at most a
        // socket's worth of wake-up bytes.
        for _ in 0..4096 {
            if !self.memfds.is_empty() || !self.listen() {
                break;
            }
        }
        let fd = self.memfds.pop_front().ok_or_else(|| malformed("a buffer without its memfd"))?;
        // SAFETY: the protocol has a client leave bytes alone while it is the sidecar's turn. That
        // cannot be enforced, so the sidecar treats borrowed bytes only as array values: it copies
        // out whatever it parses, and takes no length or index from them.
        unsafe { Shared::open(fd) }
            .map_err(|error| malformed(format!("a memfd that cannot be mapped: {error}")))
    }

    fn call(&self, request: CallRequest, residual: Option<Region>) -> Result<Call, Ended> {
        let CallRequest {
            call,
            epoch,
            group,
            operation,
            remarks,
            timeout,
            input,
            output,
            offers,
            not_finite,
            ..
        } = request;
        let input = match input {
            Place::Nowhere => Input::Nothing,
            Place::Inline(data) if data.len() as u64 <= limits::INLINE_BYTES => Input::Owned(data),
            Place::Inline(_) => return Err(malformed("too large an input for a request")),
            Place::Private => Input::Streamed,
            Place::Shared { buffer, offset_bytes } => {
                Input::Shared(self.region(buffer, offset_bytes)?)
            }
        };
        let output = match output {
            Place::Nowhere | Place::Inline(_) => Output::Nothing,
            Place::Private => Output::Streamed,
            Place::Shared { buffer, offset_bytes } => {
                Output::Shared(self.region(buffer, offset_bytes)?)
            }
        };
        let id = CallId { client: self.id, number: call };
        Ok(Call {
            id,
            local_rank: self.rank,
            epoch: Some(epoch),
            group,
            operation,
            remarks,
            timeout,
            input,
            output,
            offers,
            not_finite,
            residual,
        })
    }

    /// The rest of a buffer. The engine checks that the call's array fits there.
    fn region(&self, buffer: u64, offset_bytes: u64) -> Result<Region, Ended> {
        let region = self.buffers.get(&buffer).and_then(|whole| whole.skip(offset_bytes));
        region.ok_or_else(|| malformed("an array outside its shared buffer"))
    }

    pub fn notify(&mut self, notice: &Notice) {
        self.channel.iter_mut().for_each(|channel| channel.send(notice));
    }

    pub fn flush(&mut self) {
        if self.channel.as_mut().is_some_and(Channel::flush) {
            socket::wake(&self.socket);
        }
    }

    /// Returns false if there is work to do instead.
    pub fn prepare_to_sleep(&self) -> bool {
        self.channel.as_ref().is_none_or(|channel| {
            channel.prepare_to_sleep() || channel.backlog_bytes() >= BACKLOG_BYTES
        })
    }

    /// How long the client says that it has waited for a core, since the last call of this.
    pub fn take_starved(&self) -> Duration {
        self.channel.as_ref().map(Channel::take_starved).unwrap_or_default()
    }

    pub fn woke(&self) {
        self.channel.iter().for_each(Channel::woke);
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
