//! Puts packets back in order on a path that reorders them.
//!
//! quinn takes a packet for lost once three later ones have arrived, and discards one that 128 have
//! overtaken. So a packet that follows a gap waits here, for as long as gaps have lately taken to
//! fill. On a path that keeps its order, nothing waits.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use super::numbering::Number;

/// A loss is noticed this much later at worst.
const LONGEST_PATIENCE: Duration = Duration::from_millis(25);
/// Less than this is not worth a timer.
const LEAST_PATIENCE: Duration = Duration::from_micros(100);
const HELD_PACKETS: usize = 4096;
/// How many gaps are remembered after they have been given up.
const REMEMBERED_GAPS: usize = 256;
/// The patience may halve after so many packets.
const PERIOD_PACKETS: u32 = 8192;

pub struct Resequencer<T> {
    /// The number that comes next in order.
    next: i64,
    held: BTreeMap<i64, T>,
    /// The held packets, and some that have gone, in the order of their arrival.
    arrivals: VecDeque<(i64, Instant)>,
    /// For each gap that was given up, the packet after it and when the gap first showed.
    gaps: VecDeque<(i64, Instant)>,
    patience: Duration,
    /// The longest that a gap has taken to fill in this period.
    longest: Duration,
    packets: u32,
    has_erred: bool,
}

impl<T> Default for Resequencer<T> {
    fn default() -> Self {
        Self {
            next: 0,
            held: BTreeMap::new(),
            arrivals: VecDeque::new(),
            gaps: VecDeque::new(),
            patience: Duration::ZERO,
            longest: Duration::ZERO,
            packets: 0,
            has_erred: false,
        }
    }
}

impl<T> Resequencer<T> {
    /// Gives the packet back unless it has to wait. Others may then be [due](Self::pop).
    pub fn push(&mut self, number: Number, packet: T, now: Instant) -> Option<T> {
        self.count_packet();
        let number = number.unwrap(self.next);
        if number < self.next {
            if let Some((_, since)) = self.gaps.iter().find(|(after, _)| *after > number) {
                let before = self.patience;
                self.note_filled(now.saturating_duration_since(*since));
                self.has_erred |= self.patience > before;
            }
            return Some(packet);
        }
        if number == self.next {
            if let Some((_, since)) = self.arrivals.front() {
                self.note_filled(now.saturating_duration_since(*since));
            }
            self.pass(number, now);
            return Some(packet);
        }
        self.arrivals.push_back((number, now));
        // A forged number must not displace the real packet, so both go on.
        self.held.insert(number, packet)
    }

    /// Returns the next held packet, if it is in order or has waited long enough.
    pub fn pop(&mut self, now: Instant) -> Option<T> {
        self.due().filter(|due| *due <= now)?;
        let (number, packet) = self.held.pop_first()?;
        self.pass(number, self.arrivals.front().map_or(now, |(_, since)| *since));
        Some(packet)
    }

    /// When [`pop`](Self::pop) next returns a packet.
    pub fn due(&self) -> Option<Instant> {
        let (first, (_, since)) = (self.held.first_key_value()?.0, self.arrivals.front()?);
        let waits = *first > self.next && self.arrivals.len() < HELD_PACKETS;
        Some(*since + if waits { self.patience } else { Duration::ZERO })
    }

    /// Whether gaps that were taken for losses have since raised the patience. Resets the answer.
    pub fn take_error(&mut self) -> bool {
        std::mem::take(&mut self.has_erred)
    }

    fn pass(&mut self, number: i64, gap_since: Instant) {
        if number > self.next {
            if self.gaps.len() == REMEMBERED_GAPS {
                self.gaps.pop_front();
            }
            self.gaps.push_back((number, gap_since));
        }
        self.next = self.next.max(number + 1);
        while self.arrivals.pop_front_if(|(number, _)| *number < self.next).is_some() {}
    }

    fn note_filled(&mut self, after: Duration) {
        self.longest = self.longest.max(after);
        self.patience = self.patience.max((2 * after).clamp(LEAST_PATIENCE, LONGEST_PATIENCE));
    }

    fn count_packet(&mut self) {
        self.packets = (self.packets + 1) % PERIOD_PACKETS;
        if self.packets == 0 {
            let needed = 2 * std::mem::take(&mut self.longest);
            let patience = (self.patience / 2).max(needed).min(self.patience);
            self.patience = if patience < LEAST_PATIENCE / 2 { Duration::ZERO } else { patience };
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    const GAP: Duration = Duration::from_micros(20);

    /// Sends packets at a steady rate. Returns those that came out, each with how long it was held.
    fn carry(
        resequencer: &mut Resequencer<(u32, Instant)>,
        numbers: std::ops::Range<u32>,
        start: Instant,
        jitter_us: u64,
    ) -> Vec<(u32, Duration)> {
        let rng = &mut StdRng::seed_from_u64(1);
        let arrival =
            |n| (n, start + GAP * n + Duration::from_micros(rng.random_range(0..=jitter_us)));
        let mut arriving: Vec<_> = numbers.filter(|n| n % 1000 != 500).map(arrival).collect();
        arriving.sort_by_key(|(_, at)| *at);
        let mut out = Vec::new();
        for (number, now) in arriving {
            let mut packet = [0; 32];
            Number(number as u16).stamp(&mut packet);
            let stamp = Number::take(&mut packet).unwrap();
            assert_eq!(packet, [0; 32]);
            let first = resequencer.push(stamp, (number, now), now);
            let all = first.into_iter().chain(std::iter::from_fn(|| resequencer.pop(now)));
            out.extend(all.map(|(number, since)| (number, now - since)));
        }
        out
    }

    #[test]
    fn packets_wait_only_while_the_path_reorders_and_none_is_dropped() {
        let (resequencer, start) = (&mut Resequencer::default(), Instant::now());
        let calm = carry(resequencer, 0..10_000, start, 0);
        assert!(calm.iter().all(|(_, held)| held.is_zero()) && !resequencer.take_error());

        let rough = carry(resequencer, 10_000..80_000, start, 3000);
        assert!(resequencer.take_error());
        assert!(rough[1000..].is_sorted_by_key(|(number, _)| *number));
        assert!(rough.iter().all(|(_, held)| *held < Duration::from_millis(7)));

        let later = carry(resequencer, 80_000..170_000, start + Duration::from_millis(3), 0);
        assert!(later[80_000..].iter().all(|(_, held)| held.is_zero()));
        assert_eq!(calm.len() + rough.len() + later.len(), 170_000 - 170);
    }

    #[test]
    fn forged_numbers_cannot_pile_packets_up() {
        let (mut resequencer, now) = (Resequencer::default(), Instant::now());
        resequencer.patience = LONGEST_PATIENCE;
        let rng = &mut StdRng::seed_from_u64(2);
        for round in 0..100_000 {
            let ahead = if round < 50_000 { 7 } else { rng.random_range(1..16_000) };
            resequencer.push(Number((resequencer.next + ahead) as u16), (), now);
            while resequencer.pop(now).is_some() {}
            assert!(resequencer.held.len().max(resequencer.arrivals.len()) <= HELD_PACKETS);
        }
    }
}
