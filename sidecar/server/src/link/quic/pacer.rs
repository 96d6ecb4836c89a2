//! Spreads a window's data over its round trip.
//!
//! quinn's pacer sends a quarter faster than that. At the start of each call on a long path, that
//! would overflow any queue which holds less than a fifth of the window.

use std::time::{Duration, Instant};

/// The most that goes out at once, as the time that it takes at the full rate. So a path with a
/// shorter round trip is not paced at all.
const BURST: Duration = Duration::from_millis(2);
/// The sender is woken when it may send this much.
const STEP: Duration = Duration::from_micros(500);

pub struct Pacer {
    /// When all that has been sent would have gone out at the full rate.
    caught_up: Instant,
    /// When data that is held back can go on.
    resumes: Option<Instant>,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { caught_up: now, resumes: None }
    }

    /// Lets `write` have up to `free_bytes`. It returns how many it has taken.
    pub fn pace(
        &mut self,
        now: Instant,
        bytes_a_second: u64,
        (least_bytes, free_bytes): (usize, usize),
        write: impl FnOnce(usize) -> usize,
    ) -> usize {
        let time_of =
            |bytes: usize| Duration::from_secs_f64(bytes as f64 / bytes_a_second.max(1) as f64);
        let step = STEP.max(time_of(least_bytes));
        let idle = now.saturating_duration_since(self.caught_up).min(BURST.max(2 * step));
        let allowed =
            if idle < step { 0 } else { (idle.as_secs_f64() * bytes_a_second as f64) as usize };
        let written = write(allowed.min(free_bytes));
        self.caught_up = now - idle.saturating_sub(time_of(written));
        self.resumes = (written == allowed && allowed < free_bytes).then(|| self.caught_up + step);
        written
    }

    /// Returns the time once.
    pub fn take_timer(&mut self) -> Option<Instant> {
        self.resumes.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_goes_out_in_small_bursts_at_the_rate() {
        let start = Instant::now();
        let (mut pacer, mut now, mut left) = (Pacer::new(start), start + BURST, 10_000_000);
        loop {
            let burst = pacer.pace(now, 125_000_000, (1500, left), |bytes| bytes);
            assert!(burst <= 250_000);
            left -= burst;
            let Some(next) = pacer.take_timer() else { break };
            now = next;
        }
        assert_eq!((left, (now - start).as_millis()), (0, 80));
    }
}
