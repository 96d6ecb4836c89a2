//! Reads how long the calling thread has been ready to run without getting a core.

use std::{
    cell::Cell,
    fs,
    time::{Duration, Instant},
};

/// Asking the kernel takes about 10 µs, so a thread does it no more often than this.
const PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    /// When the kernel was last asked, and its answer.
    static LAST: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// Returns the waiting that no earlier call on this thread has returned. It is counted from the
/// thread's first call, and is always zero if the kernel does not keep the count.
pub fn newly_starved(now: Instant) -> Duration {
    let last = LAST.get();
    if last.is_some_and(|(at, _)| now < at + PAUSE) {
        return Duration::ZERO;
    }
    let before = last.map(|(_, total)| total);
    let total = read().or(before).unwrap_or_default();
    LAST.set(Some((now, total)));
    // The count of a forked child starts again.
    total.saturating_sub(before.unwrap_or(total))
}

fn read() -> Option<Duration> {
    let text = fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(Duration::from_nanos(text.split(' ').nth(1)?.parse().ok()?))
}
