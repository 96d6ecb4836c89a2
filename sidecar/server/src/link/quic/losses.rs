//! Tells losses that mean congestion from those of a link that drops packets at random.
//!
//! A loss means congestion, as it does to TCP. But if packets keep being lost while little is sent
//! and little is queued, the path counts as *lossy* for a while, and the window may grow in spite of
//! light loss. If it was a short queue after all, the loss soon becomes heavy, which ends the trial.

use std::time::{Duration, Instant};

/// On a longer path, this and a 64th of the round trip may be only the time that the sidecars take.
const DOUBTFUL_QUEUE: Duration = Duration::from_millis(1);
/// A loss is only suspected of being random while the window is this small, or the sending this slow.
const SMALL_WINDOW_BYTES: u64 = 64 << 10;
const SLOW_BYTES_A_MICROSECOND: u64 = 300;
/// So many of the last eight losses must have been suspect.
const SUSPECT_LOSSES: u32 = 3;
/// How long the path then counts as lossy, and how long the next trial waits after one has failed.
const LOSSY_TIME: Duration = Duration::from_secs(2);
/// Less delay than this may come from the peer's scheduler.
const QUEUE_DELAY: Duration = Duration::from_millis(2);
/// A window up to this builds no long queue, so the delay is then not of our making.
const HARMLESS_WINDOW_BYTES: u64 = 128 << 10;
/// One lost byte in so many is heavy loss.
const HEAVY_LOSS: u64 = 32;
/// Packets that may be lost together before the rate of loss counts.
const BURST_PACKETS: u64 = 8;

/// The least of the values in the last one or two periods, since routes change.
#[derive(Clone)]
pub struct Least {
    period: Duration,
    began: Instant,
    /// In this period, and in the one before.
    values: [Duration; 2],
}

impl Least {
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { period, began: now, values: [Duration::MAX; 2] }
    }

    pub fn add(&mut self, value: Duration, now: Instant) {
        if now > self.began + self.period {
            (self.began, self.values) = (now, [value, self.values[0]]);
        }
        self.values[0] = self.values[0].min(value);
    }

    pub fn get(&self) -> Option<Duration> {
        self.values.into_iter().min().filter(|value| *value < Duration::MAX)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Cause {
    Congestion,
    Random,
    /// The path has just turned out to be lossy, so the last few losses were random too.
    RandomAllAlong,
}

#[derive(Clone)]
pub struct Losses {
    pub mtu: u16,
    /// Those of the last two acknowledgements, which lie around any loss that the second shows.
    rtts: [Duration; 2],
    /// Its period is long, because other flows may keep a queue from ever draining.
    least_rtt: Least,
    /// Lost bytes, less the share of later acknowledged ones that may be lost.
    excess_bytes: u64,
    /// A bit for each of the last losses, which is set if it was suspect.
    history: u8,
    lossy_until: Instant,
    next_trial: Instant,
}

impl Losses {
    pub fn new(mtu: u16, now: Instant) -> Self {
        Self {
            mtu,
            rtts: [Duration::ZERO; 2],
            least_rtt: Least::new(Duration::from_secs(30), now),
            excess_bytes: 0,
            history: 0,
            lossy_until: now,
            next_trial: now,
        }
    }

    /// Takes an acknowledgement, with the round trip of its newest packet.
    pub fn acknowledged(&mut self, bytes: u64, rtt: Duration, now: Instant) {
        self.excess_bytes = self.excess_bytes.saturating_sub(bytes / HEAVY_LOSS);
        self.rtts = [rtt, self.rtts[0]];
        self.least_rtt.add(rtt, now);
    }

    /// A loss of no bytes is an ECN mark.
    pub fn judge(&mut self, bytes: u64, window_bytes: u64, now: Instant) -> Cause {
        let (excess_bytes, allowed) =
            (self.excess_bytes + bytes, BURST_PACKETS * u64::from(self.mtu));
        self.excess_bytes = excess_bytes.min(allowed);
        let is_clear = bytes == 0 || excess_bytes > allowed;

        let least = self.least_rtt.get().unwrap_or_default();
        let queue = self.rtts[0].max(self.rtts[1]).saturating_sub(least);
        let is_long = queue > QUEUE_DELAY.max(least / 2);
        let is_small = window_bytes <= SMALL_WINDOW_BYTES;
        let is_slow = window_bytes <= least.as_micros() as u64 * SLOW_BYTES_A_MICROSECOND;
        let is_empty = is_slow && least > DOUBTFUL_QUEUE && queue <= DOUBTFUL_QUEUE + least / 64;
        let is_suspect = !is_clear && (is_empty || (is_small && !is_long));
        self.history = self.history << 1 | u8::from(is_suspect);

        let was_lossy = now < self.lossy_until;
        if is_clear {
            if was_lossy {
                (self.lossy_until, self.next_trial) = (now, now + LOSSY_TIME);
            }
            return Cause::Congestion;
        }
        // An empty queue on a long path shows that a trial is not in vain.
        let may_try = is_empty || now >= self.next_trial;
        if is_suspect && may_try && self.history.count_ones() >= SUSPECT_LOSSES {
            self.lossy_until = now + LOSSY_TIME;
            return if was_lossy && !is_small { Cause::Random } else { Cause::RandomAllAlong };
        }
        let has_queue = is_long && window_bytes > HARMLESS_WINDOW_BYTES;
        if was_lossy && !has_queue { Cause::Random } else { Cause::Congestion }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: u64 = 30_000;
    const LARGE: u64 = 1 << 20;

    struct Path(Losses, Instant);

    impl Path {
        fn new(least_rtt_us: u64) -> Self {
            let now = Instant::now();
            let mut losses = Losses::new(1500, now);
            losses.acknowledged(0, Duration::from_micros(least_rtt_us), now);
            Self(losses, now)
        }

        fn lossy(least_rtt_us: u64) -> Self {
            let mut path = Self::new(least_rtt_us);
            assert_eq!(path.counted(100, least_rtt_us, SMALL), 2);
            path
        }

        /// How many of a hundred losses mean congestion, with one in every `period` packets.
        fn counted(&mut self, period: u64, rtt_us: u64, window_bytes: u64) -> usize {
            let Self(losses, now) = self;
            let counts = |_: &u32| {
                (1..period)
                    .for_each(|_| losses.acknowledged(1500, Duration::from_micros(rtt_us), *now));
                losses.judge(1500, window_bytes, *now) == Cause::Congestion
            };
            (0..100).filter(counts).count()
        }
    }

    #[test]
    fn a_loss_on_a_short_queue_is_congestion() {
        assert_eq!(Path::new(100).counted(1000, 2400, SMALL), 100);
        assert_eq!(Path::new(80_000).counted(1000, 83_000, LARGE), 100);
        // This queue is too short to be seen.
        assert_eq!(Path::new(100).counted(1000, 150, LARGE), 100);
    }

    #[test]
    fn on_a_lossy_path_light_loss_counts_only_with_a_long_queue_of_our_own() {
        let light = |least, rtt, window| Path::lossy(least).counted(100, rtt, window);
        assert_eq!([light(100, 1000, LARGE), light(40_000, 55_000, LARGE)], [0, 0]);
        assert_eq!([light(100, 5000, LARGE), light(40_000, 65_000, LARGE)], [100, 100]);
        assert_eq!(light(100, 5000, SMALL), 0);
    }

    #[test]
    fn a_path_must_keep_showing_that_it_is_lossy() {
        let mut path = Path::lossy(100);
        path.1 += LOSSY_TIME;
        assert_eq!(path.counted(100, 1000, LARGE), 100);
        assert_eq!(path.counted(100, 500, SMALL), 2);
        assert_eq!(path.counted(100, 1000, LARGE), 0);
    }

    #[test]
    fn heavy_loss_ends_a_trial_and_the_next_one_waits() {
        let mut path = Path::lossy(100);
        assert_eq!(path.0.judge(64_000, LARGE, path.1), Cause::Congestion);
        assert_eq!(path.counted(100, 100, SMALL), 100);
        path.1 += LOSSY_TIME;
        assert_eq!(path.counted(100, 100, SMALL), 0);
    }

    #[test]
    fn heavy_loss_a_lost_batch_and_a_mark_always_count() {
        assert!(Path::lossy(100).counted(20, 100, SMALL) > 75);
        for bytes in [64_000, 0] {
            let Path(mut losses, now) = Path::lossy(100);
            assert_eq!(losses.judge(bytes, SMALL, now), Cause::Congestion);
        }
    }
}
