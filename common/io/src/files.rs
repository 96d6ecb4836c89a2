//! The limit on a process's open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit to `count`, or as far as the hard limit allows. Children inherit it.
pub fn allow_open_files(count: u64) {
    let limit = getrlimit(Resource::Nofile);
    let wanted = count.min(limit.maximum.unwrap_or(count));
    if limit.current.is_some_and(|current| current < wanted) {
        // If this is refused, the call that runs out of descriptors reports it.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}
