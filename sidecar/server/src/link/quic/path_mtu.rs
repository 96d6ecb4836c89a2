//! Finds the largest datagram that a path carries, as in RFC 8899.
//!
//! quinn's own probes cannot, since they are cut into datagrams like any other packet. Ours are
//! single datagrams, and the peer reports the size of each one that it gets.

use std::time::{Duration, Instant};

use super::fragments::MIN_DATAGRAM_BYTES;

/// A size is too large once this many probes of it have gone unanswered.
const TRIES: u8 = 3;
/// A search ends when it is this close to the answer.
const PRECISION_BYTES: u16 = 16;
/// The least time for an answer, which may wait for the peer's scheduler.
const LEAST_PATIENCE: Duration = Duration::from_millis(10);
/// Losses cause a check of the size in use at most this often.
const CHECK_PAUSE: Duration = Duration::from_millis(50);
/// The first and the longest pause before a path that takes less than its interface is tried again.
const SEARCH_PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(64));

#[derive(Debug, Clone, Copy)]
struct Trial {
    bytes: u16,
    /// No larger size is left to try in this search.
    most_bytes: u16,
    tries: u8,
    due: Instant,
}

#[derive(Debug)]
pub struct PathMtu {
    /// The largest size that is known to arrive.
    bytes: u16,
    interface_bytes: u16,
    trial: Option<Trial>,
    checked: Instant,
    next_search: Option<Instant>,
    search_pause: Duration,
    has_searched: bool,
}

impl PathMtu {
    pub fn new(interface_bytes: u16, now: Instant) -> Self {
        let mut path = Self {
            bytes: MIN_DATAGRAM_BYTES,
            interface_bytes,
            trial: None,
            checked: now,
            next_search: None,
            search_pause: SEARCH_PAUSE.0,
            has_searched: false,
        };
        path.try_size(interface_bytes, interface_bytes, now);
        path
    }

    pub fn bytes(&self) -> u16 {
        self.bytes
    }

    /// Whether a search has ended since the path last shrank.
    pub fn has_searched(&self) -> bool {
        self.has_searched
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.trial.map(|trial| trial.due).or(self.next_search)
    }

    /// Returns the size of a probe to send now.
    pub fn poll_probe(&mut self, now: Instant, rtt: Duration) -> Option<u16> {
        let is_probing = self.trial.is_some_and(|trial| trial.tries > 0);
        if self.next_search.take_if(|at| *at <= now && !is_probing).is_some() {
            self.try_size(self.interface_bytes, self.interface_bytes, now);
        }
        let failed = self.trial.take_if(|trial| trial.due <= now && trial.tries == TRIES);
        if let Some(Trial { bytes, .. }) = failed {
            if bytes <= self.bytes {
                self.bytes = MIN_DATAGRAM_BYTES;
                (self.next_search, self.search_pause) = (None, SEARCH_PAUSE.0);
                self.has_searched = false;
            }
            self.search_up_to(bytes - 1, now);
        }
        let trial = self.trial.as_mut().filter(|trial| trial.due <= now)?;
        trial.tries += 1;
        trial.due = now + LEAST_PATIENCE.max(2 * rtt);
        Some(trial.bytes)
    }

    /// The peer got a probe of this size. A late answer counts too.
    pub fn arrived(&mut self, bytes: u16, now: Instant) {
        self.bytes = self.bytes.max(bytes.min(self.interface_bytes));
        if let Some(trial) = self.trial.take_if(|trial| trial.bytes <= bytes) {
            self.search_up_to(trial.most_bytes, now);
        }
    }

    /// Packets were lost, which may be because the path has shrunk.
    pub fn suspect(&mut self, now: Instant) {
        if self.trial.is_none() && self.bytes > MIN_DATAGRAM_BYTES {
            self.checked = now.max(self.checked + CHECK_PAUSE);
            self.try_size(self.bytes, self.bytes, self.checked);
        }
    }

    fn search_up_to(&mut self, most_bytes: u16, now: Instant) {
        if most_bytes >= self.bytes + PRECISION_BYTES {
            return self.try_size(self.bytes.midpoint(most_bytes), most_bytes, now);
        }
        self.has_searched = true;
        if self.bytes < self.interface_bytes && self.next_search.is_none() {
            self.next_search = Some(now + self.search_pause);
            self.search_pause = SEARCH_PAUSE.1.min(2 * self.search_pause);
        }
    }

    fn try_size(&mut self, bytes: u16, most_bytes: u16, due: Instant) {
        self.trial = Some(Trial { bytes, most_bytes, tries: 0, due });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs for so many milliseconds on a path that delivers the probes that `passes` accepts.
    /// Returns how many were sent.
    fn run(
        path: &mut PathMtu,
        now: &mut Instant,
        milliseconds: u64,
        mut passes: impl FnMut(u16) -> bool,
    ) -> usize {
        let end = *now + Duration::from_millis(milliseconds);
        let mut probes = 0;
        while let Some(due) = path.next_timer().filter(|due| *due <= end) {
            *now = due.max(*now);
            if let Some(bytes) = path.poll_probe(*now, Duration::ZERO) {
                probes += 1;
                if passes(bytes) {
                    path.arrived(bytes, *now);
                }
            }
        }
        *now = end;
        probes
    }

    #[test]
    fn a_path_that_takes_what_the_interface_takes_needs_one_probe() {
        let mut now = Instant::now();
        let mut path = PathMtu::new(1472, now);
        assert_eq!(run(&mut path, &mut now, 1_000_000, |_| true), 1);
        assert_eq!((path.bytes(), path.has_searched()), (1472, true));
    }

    #[test]
    fn a_path_is_followed_as_it_shrinks_and_grows() {
        let mut now = Instant::now();
        let mut path = PathMtu::new(8972, now);
        run(&mut path, &mut now, 100, |_| true);
        for limit in [8971, 4000, 1372, 1200] {
            path.suspect(now);
            run(&mut path, &mut now, 500, |bytes| bytes <= limit);
            assert!((limit - PRECISION_BYTES..=limit).contains(&path.bytes()), "{path:?}");
        }
        path.arrived(1372, now);
        // Losses go on, but must not put off the next search.
        for _ in 0..500 {
            path.suspect(now);
            run(&mut path, &mut now, 10, |_| true);
        }
        assert_eq!(path.bytes(), 8972);
    }

    #[test]
    fn steady_loss_costs_few_probes_and_does_not_shrink_the_path() {
        let mut now = Instant::now();
        let mut path = PathMtu::new(1472, now);
        let mut passes = [false, false, true].into_iter().cycle();
        let mut probes = run(&mut path, &mut now, 100, |_| passes.next().unwrap());
        for _ in 0..1000 {
            path.suspect(now);
            probes += run(&mut path, &mut now, 1, |_| passes.next().unwrap());
            assert_eq!(path.bytes(), 1472);
        }
        assert!((30..70).contains(&probes), "{probes}");
    }
}
