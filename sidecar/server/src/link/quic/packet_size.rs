//! Chooses the size of a connection's packets.
//!
//! Large packets cost less CPU time, but one lost datagram loses a whole packet. So the size follows
//! the rate of loss. Congestion control also sets a limit, which keeps bursts short.
//!
//! quinn has no setter for the size. A connection starts with packets of one datagram, and quinn
//! probes for larger ones. We send only the probes up to a limit, and have quinn start over when
//! the limit changes. Its binary search then ends near a quarter, a half, three quarters or all of
//! the largest size.

use super::fragments::MAX_PACKET_BYTES;

/// The least step of quinn's search, which makes it stop at quarters.
pub const SEARCH_STEP_BYTES: u16 = 11_000;
/// Packets grow to a size at which one in so many would be lost. They shrink at twice that rate.
const PACKETS_A_LOSS: u64 = 32;
/// Long enough to measure the rate of loss that the largest packets can bear, and to be worth the
/// 150 KB of probes that growing takes.
const PERIOD_BYTES: u64 = 4 << 20;
/// On a long path, a search can take many periods. One that has not reached the limit after so many
/// has lost its probes.
const SEARCH_PERIODS: u32 = 16;
/// This many losses are enough to shrink packets before a period has ended.
const EARLY_LOSSES: u64 = 4;

#[derive(Debug)]
pub struct PacketSize {
    /// The size that a connection starts with.
    least_bytes: u16,
    limit_bytes: u16,
    sent_bytes: u64,
    losses: u64,
    /// Since the search began.
    periods: u32,
}

impl PacketSize {
    pub fn new(least_bytes: u16) -> Self {
        Self { least_bytes, limit_bytes: least_bytes, sent_bytes: 0, losses: 0, periods: 0 }
    }

    /// No larger probe may be sent.
    pub fn limit_bytes(&self) -> u16 {
        self.limit_bytes
    }

    pub fn sent(&mut self, bytes: usize) {
        self.sent_bytes += bytes as u64;
    }

    /// Packets that are lost together count once, since smaller ones would have been lost too.
    pub fn lost(&mut self) {
        self.losses += 1;
    }

    /// Takes the size that quinn uses now. Returns true if its search must start over.
    pub fn review(&mut self, current_bytes: u16, most_bytes: u64) -> bool {
        let narrow = |bytes: u64| bytes.try_into().unwrap_or(u16::MAX);
        let by_loss =
            self.sent_bytes.checked_div(self.losses * PACKETS_A_LOSS).map_or(u16::MAX, narrow);
        let by_speed = narrow(most_bytes);
        let bearable = by_loss.min(by_speed);
        let target = bearable.clamp(self.least_bytes, MAX_PACKET_BYTES);
        let is_lossy = self.losses >= EARLY_LOSSES && by_loss < current_bytes / 2;
        let is_slow = self.losses > 0 && by_speed < current_bytes / 2;
        let shrinks = current_bytes > self.least_bytes && (is_lossy || is_slow);
        if !shrinks && self.sent_bytes < PERIOD_BYTES {
            return false;
        }
        let quarter = (MAX_PACKET_BYTES - self.least_bytes).div_ceil(4);
        let worthwhile = current_bytes.saturating_mul(2).max(self.least_bytes + quarter);
        self.periods = self.periods.saturating_add(1);
        let is_searching =
            self.limit_bytes >= worthwhile.min(MAX_PACKET_BYTES) && self.periods < SEARCH_PERIODS;
        let grows =
            !is_searching && current_bytes < target && target >= worthwhile.min(MAX_PACKET_BYTES);
        // quinn takes heavy loss for a path that has shrunk, and falls below the starting size.
        let restarts = shrinks || grows || current_bytes < self.least_bytes;
        if restarts {
            (self.limit_bytes, self.periods) = (target, 0);
        }
        (self.sent_bytes, self.losses) = (0, 0);
        restarts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Link {
        size: PacketSize,
        packet_bytes: u16,
        restarts: usize,
        most_bytes: u64,
    }

    impl Link {
        fn new() -> Self {
            Self {
                size: PacketSize::new(1472),
                packet_bytes: 1472,
                restarts: 0,
                most_bytes: u64::MAX,
            }
        }

        /// Sends so many datagrams, and loses one in every `period`. Returns the size of packets.
        fn send(&mut self, datagrams: u64, period: u64) -> u16 {
            let mut sent = 0;
            while sent < datagrams {
                let before = sent;
                sent += u64::from(self.packet_bytes.div_ceil(1472));
                self.size.sent(self.packet_bytes.into());
                if before / period != sent / period {
                    self.size.lost();
                }
                if self.size.review(self.packet_bytes, self.most_bytes) {
                    let mut found = [64_000, 48_368, 32_736, 17_103].into_iter();
                    let allowed = found.find(|bytes| *bytes <= self.size.limit_bytes());
                    self.packet_bytes = allowed.unwrap_or(1472);
                    self.restarts += 1;
                }
            }
            self.packet_bytes
        }
    }

    #[test]
    fn packets_grow_once_a_link_is_used_shrink_under_loss_and_grow_again() {
        let mut link = Link::new();
        assert_eq!([link.send(1500, u64::MAX), link.send(1500, u64::MAX)], [1472, 64_000]);
        assert_eq!(link.send(1500, 100), 1472);
        assert_eq!(link.send(6000, u64::MAX), 64_000);
    }

    #[test]
    fn a_slow_path_gets_small_packets() {
        for (most_bytes, bytes) in [(2500, 1472), (25_000, 17_103)] {
            assert_eq!(Link { most_bytes, ..Link::new() }.send(9000, u64::MAX), bytes);
        }
    }

    #[test]
    fn a_steady_rate_of_loss_gives_a_steady_size() {
        for (period, bytes) in [(10, 1472), (100, 1472), (500, 17_103), (5000, 64_000)] {
            let mut link = Link::new();
            assert_eq!(link.send(500_000, period), bytes, "one in {period}");
            assert!(link.restarts <= 3, "one in {period}: {} restarts", link.restarts);
        }
    }
}
