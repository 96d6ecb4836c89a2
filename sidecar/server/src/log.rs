//! The job, ranks and epoch that every line of a sidecar's log carries.

use std::sync::{PoisonError, RwLock};

static FIELDS: RwLock<String> = RwLock::new(String::new());

/// As `key=value` pairs, each with a space before it.
pub fn log_fields() -> String {
    FIELDS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// `place` is the epoch, the pod's first rank and its number of ranks.
pub fn set(job: Option<&str>, place: Option<(u64, u32, u32)>) {
    let job = job.map(|name| format!(" job={name:?}"));
    let place = place.map(|(epoch, first, count)| match count {
        1 => format!(" rank={first} epoch={epoch}"),
        _ => format!(" rank={first}-{} epoch={epoch}", first + count - 1),
    });
    *FIELDS.write().unwrap_or_else(PoisonError::into_inner) =
        job.into_iter().chain(place).collect();
}
