//! The limits that both sides of a protocol know. `docs/limits.md` lists them for users.

use std::time::Duration;

pub const RANKS: u32 = 16_384;
pub const RANKS_PER_POD: u32 = 256;
/// Every pod learns every rank's counts, so their size grows with the square of the group's.
pub const RANKS_WITH_COUNTS: u32 = 2048;
pub const LANES: usize = 16;
pub const LABEL_BYTES: usize = 1024;
/// The name of a zone. A Kubernetes label has the same limit.
pub const ZONE_BYTES: usize = 63;
/// A key of `save`.
pub const KEY_BYTES: usize = 1024;
/// What a pod's ranks may save in all, unless the job sets another limit.
pub const SAVED_BYTES: u64 = 4 << 30;
/// How often in a row a job that resumes from checkpoints may start again without a new one.
pub const FRUITLESS_RESTARTS: u32 = 20;
/// Unfinished calls of one rank.
pub const OPEN_CALLS: usize = 4096;
/// Communicators of one rank that are not closed.
pub const OPEN_GROUPS: usize = 4096;
/// Live arrays from `empty()` in one session.
pub const SHARED_BUFFERS: usize = 4096;
/// Arrays up to this size travel inside the message that announces them.
pub const INLINE_BYTES: u64 = 32 << 10;
/// The array in an HTTP request or reply. Larger ones need a client library, which streams them.
pub const BODY_BYTES: u64 = 1 << 30;
/// All of a pod's unfinished HTTP requests and replies.
pub const ALL_BODIES_BYTES: u64 = 4 << 30;
/// The timeout of a call, if neither the call nor the job sets one.
pub const USUAL_TIMEOUT_SECONDS: u64 = 1800;
/// How long a sidecar may be silent, unless the job sets a time. The long one is for a job that can
/// neither shrink nor restart. It outlasts a pause of 30 s, after which TCP resends at 51 s.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(5);
pub const LONG_PEER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a stopping sidecar keeps sending.
pub const LINGER: Duration = Duration::from_secs(5);
/// The longest timeout. Longer ones, including infinity, are reduced to this.
pub const TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// One line from a sidecar to the coordinator: room for a token, or for a report that names every
/// pod several times.
pub const REPORT_BYTES: usize = 512 << 10;
/// One line from the coordinator to a sidecar, or from that to its launcher.
pub const LINE_BYTES: usize = 32 << 20;
