//! This process, as the sidecar is told of it, and the forks that led to it.
#![allow(unsafe_code)]

use std::sync::{
    Once,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use paceline_io::process::{running, uptime};
use paceline_protocol::session::Process;

/// How many forks lie between this process and the one that began to watch for them.
static FORKS: AtomicU32 = AtomicU32::new(0);
static LAST_FORK_US: AtomicU64 = AtomicU64::new(0);
/// When this process was forked. The kernel gives that only to a hundredth of a second.
static FORKED_US: AtomicU64 = AtomicU64::new(u64::MAX);
/// When this process began to run its program, if it stood by for a while before that.
static BEGAN_US: AtomicU64 = AtomicU64::new(0);

/// Says that this process takes over a rank now. Otherwise it would count as having been started
/// together with the one that it follows.
pub fn begin_program() {
    BEGAN_US.store(uptime().as_micros() as u64, Relaxed);
}

/// Notes all later forks. Opening a session does so too.
pub fn watch_forks() {
    extern "C" fn before() {
        LAST_FORK_US.store(uptime().as_micros() as u64, Relaxed);
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        FORKED_US.store(LAST_FORK_US.load(Relaxed), Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the child's handler only changes atomics, which a forked child may do.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) });
}

/// Changes in a forked child. Comparing process ids would cost each call three system calls.
pub fn forks() -> u32 {
    FORKS.load(Relaxed)
}

pub fn describe() -> Process {
    let id = std::process::id();
    let started_by_us = running(id).map_or(u64::MAX, |own| own.started_by_us);
    Process {
        id,
        parent: std::os::unix::process::parent_id(),
        started_by_us: started_by_us.min(FORKED_US.load(Relaxed)).max(BEGAN_US.load(Relaxed)),
    }
}
