//! Keeps two processes from making one group's collectives as the same rank.
//!
//! Collectives are matched by their order, so the calls of two such processes would be paired with
//! the wrong calls of other ranks. One process may follow another, as in a shell script.
//!
//! A client library says which process it is. For an HTTP caller the kernel does, but only if the
//! sidecar can see its process, which it cannot from another container.

use std::{
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use paceline_io::process::{running, uptime};
use paceline_protocol::{GroupId, limits, session::Process};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Completes "rank 2 ...".
pub const TWO_PROCESSES: &str = "is used by two processes at once, whose collectives would be \
    mixed up. Let Paceline start each process as a rank of its own, with --ranks-per-pod or \
    ranksPerPod, in place of torchrun or multiprocessing";

/// For each group, the last process that made its collectives as one rank.
#[derive(Default)]
pub struct Callers {
    libraries: Mutex<FxHashMap<GroupId, LibraryClaim>>,
    requests: Mutex<FxHashMap<GroupId, RequestClaim>>,
}

struct LibraryClaim {
    process: Process,
    made_at_us: u64,
    sessions: Vec<Weak<UnixStream>>,
}

impl LibraryClaim {
    fn excludes(&self, other: Process) -> bool {
        // Workers that were started together are two at once, even if the first has since ended.
        let is_fellow =
            other.parent == self.process.parent && other.started_by_us < self.made_at_us;
        other.id != self.process.id && (is_fellow || self.sessions.iter().any(is_open))
    }
}

/// Asks the socket, since the sidecar may not have read its end yet.
fn is_open(session: &Weak<UnixStream>) -> bool {
    session.upgrade().is_some_and(|socket| {
        let mut hang_up = [PollFd::new(&socket, PollFlags::RDHUP)];
        poll(&mut hang_up, Some(&Timespec::default())) != Ok(1)
    })
}

struct RequestClaim {
    process: Option<Process>,
    call: Weak<()>,
}

impl RequestClaim {
    fn excludes(&self, other: Option<Process>) -> bool {
        let is_open = self.call.strong_count() > 0;
        match self.process.zip(other) {
            Some((own, other)) if own.id == other.id => false,
            Some((own, other)) => {
                is_open || (own.parent == other.parent && running(own.id) == Some(own))
            }
            None => is_open,
        }
    }
}

/// An HTTP request's collective, for as long as that runs.
pub struct OpenRequest {
    _call: Arc<()>,
}

impl Callers {
    /// `None` if another process is making this group's collectives.
    pub fn admit_request(&self, group: GroupId, process: Option<Process>) -> Option<OpenRequest> {
        let mut claims = self.requests.lock().unwrap_or_else(PoisonError::into_inner);
        if claims.get(&group).is_some_and(|claim| claim.excludes(process)) {
            return None;
        }
        if claims.len() >= limits::OPEN_GROUPS {
            claims.retain(|_, claim| claim.call.strong_count() > 0);
        }
        let call = Arc::new(());
        claims.insert(group, RequestClaim { process, call: Arc::downgrade(&call) });
        Some(OpenRequest { _call: call })
    }
}

/// The process behind one session.
pub struct Library {
    callers: Arc<Callers>,
    process: Process,
    /// No other process can take these while the session is open.
    claimed: FxHashSet<GroupId>,
}

impl Library {
    pub fn new(callers: Arc<Callers>, process: Process) -> Self {
        Self { callers, process, claimed: FxHashSet::default() }
    }

    /// Returns false if another process is making this group's collectives.
    pub fn admit(&mut self, group: GroupId, session: &Arc<UnixStream>) -> bool {
        // A group from `split` is known only to the process that made it.
        if group.base != GroupId::WORLD.base || self.claimed.contains(&group) {
            return true;
        }
        let mut claims = self.callers.libraries.lock().unwrap_or_else(PoisonError::into_inner);
        let mut sessions = match claims.get(&group) {
            Some(claim) if claim.excludes(self.process) => return false,
            Some(claim) => claim.sessions.clone(),
            // The engine refuses more groups than this.
            None if claims.len() > limits::OPEN_GROUPS => return true,
            None => Vec::new(),
        };
        sessions.retain(is_open);
        sessions.push(Arc::downgrade(session));
        let made_at_us = uptime().as_micros() as u64;
        claims.insert(group, LibraryClaim { process: self.process, made_at_us, sessions });
        self.claimed.insert(group);
        true
    }
}
