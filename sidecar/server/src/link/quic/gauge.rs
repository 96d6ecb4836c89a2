//! Measures a path's round trip and its loss, leaving out what the two sidecars add to them.
//!
//! QUIC's own round trips include the time for which a sidecar waited for a core. Its losses include
//! packets that were only overtaken, and those that a starved receiver's socket had no room for.
//!
//! So each end sends a [`Reading`] now and then, beside data that it sends anyway. As in RTCP, a
//! reading also answers the last one that arrived. The kernel says when that was, so the time that it
//! then lay in the socket is not counted, and the receiver says how many packets really came.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

const PAUSE_US: u64 = 250_000;
/// The round trip is the least of so many samples.
const SAMPLES: usize = 12;
/// A sidecar can lose its core between making a reading and sending it, so one sample is not enough.
const FEWEST_SAMPLES: usize = 4;
/// The kernel may count a dropped batch of this many datagrams as one drop.
const BATCH_DATAGRAMS: u64 = 64;

/// Times are by the wall clock of the end that took them, and are never compared with the other's.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    own: Mark,
    /// The last mark that arrived, and for how many microseconds it has been here.
    answer: Option<(Receipt, u64)>,
}

/// A point in one end's stream of packets.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
struct Mark {
    /// Counts the readings from 1.
    number: u64,
    at_us: u64,
    packets: u64,
    datagrams: u64,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
struct Receipt {
    mark: Mark,
    packets: u64,
    socket_drops: u32,
}

/// What the receiving end knows when a reading arrives.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub at_us: u64,
    /// Of this connection, since its start.
    pub packets: u64,
    /// Of all connections that share the socket.
    pub socket_drops: u32,
}

#[derive(Default)]
pub struct Gauge {
    sent: Mark,
    /// The peer's last mark, and when it arrived.
    heard: Option<(Receipt, u64)>,
    /// The peer's last answer.
    answered: Receipt,
    rtts_us: VecDeque<u64>,
    /// The most packets that have ever been missing. Those that are only late do not add up.
    missing_packets: u64,
    lost_packets: u64,
}

impl Gauge {
    pub fn count_sent(&mut self, packets: usize, datagrams: usize) {
        self.sent.packets += packets as u64;
        self.sent.datagrams += datagrams as u64;
    }

    /// Returns a reading to send at once, if one is due.
    pub fn poll(&mut self, now_us: u64) -> Option<Reading> {
        if now_us.abs_diff(self.sent.at_us) < PAUSE_US {
            return None;
        }
        self.sent = Mark { number: self.sent.number + 1, at_us: now_us, ..self.sent };
        let answer = self.heard.map(|(receipt, at_us)| (receipt, now_us.saturating_sub(at_us)));
        Some(Reading { own: self.sent, answer })
    }

    pub fn hear(&mut self, Reading { own: mark, answer }: Reading, arrival: Arrival) {
        let Arrival { at_us, packets, socket_drops } = arrival;
        if self.heard.is_none_or(|(last, _)| last.mark.number < mark.number) {
            self.heard = Some((Receipt { mark, packets, socket_drops }, at_us));
        }
        let is_new = |(receipt, _): &(Receipt, u64)| {
            self.answered.mark.number < receipt.mark.number
                && receipt.mark.number <= self.sent.number
        };
        let Some((receipt, held_us)) = answer.filter(is_new) else { return };
        if self.rtts_us.len() == SAMPLES {
            self.rtts_us.pop_front();
        }
        self.rtts_us.push_back(at_us.saturating_sub(receipt.mark.at_us).saturating_sub(held_us));

        let before = std::mem::replace(&mut self.answered, receipt);
        let missing = receipt.mark.packets.saturating_sub(receipt.packets);
        let newly_missing = missing.saturating_sub(self.missing_packets);
        self.missing_packets += newly_missing;
        let drops = u64::from(receipt.socket_drops.wrapping_sub(before.socket_drops));
        self.lost_packets += newly_missing.saturating_sub(drops * BATCH_DATAGRAMS);
    }

    /// `None` until there are enough samples.
    pub fn rtt_seconds(&self) -> Option<f64> {
        let least_us =
            self.rtts_us.iter().min().filter(|_| self.rtts_us.len() >= FEWEST_SAMPLES)?;
        Some(*least_us as f64 / 1e6)
    }

    /// The datagrams that the peer has answered for, and the packets that the network has lost of
    /// them. A lost packet usually lacks one datagram, so the two give the network's rate of loss.
    pub fn counts(&self) -> (u64, u64) {
        (self.answered.mark.datagrams, self.lost_packets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The far end's clock is an hour ahead.
    const OFFSET_US: u64 = 3_600_000_000;

    #[derive(Default)]
    struct Pair {
        near: Gauge,
        far: Gauge,
        now_us: u64,
        one_way_us: u64,
        received: u64,
        socket_drops: u32,
    }

    impl Pair {
        /// Sends 1,000 packets and a reading. `arrived` packets get there before it does, and the far
        /// end answers 150 ms later.
        fn round(&mut self, arrived: u64) {
            self.now_us += PAUSE_US;
            self.near.count_sent(1000, 1000);
            self.received += arrived;
            let reading = self.near.poll(self.now_us).unwrap();
            self.now_us += self.one_way_us;
            let (packets, socket_drops) = (self.received, self.socket_drops);
            let at_us = self.now_us + OFFSET_US;
            self.far.hear(reading, Arrival { at_us, packets, socket_drops });
            self.now_us += 150_000;
            let answer = self.far.poll(self.now_us + OFFSET_US).unwrap();
            self.now_us += self.one_way_us;
            self.near.hear(answer, Arrival { at_us: self.now_us, packets: 0, socket_drops: 0 });
        }
    }

    #[test]
    fn the_round_trip_leaves_out_a_late_answer_and_follows_a_longer_route() {
        let mut pair = Pair { one_way_us: 50, ..Pair::default() };
        pair.round(1000);
        assert_eq!(pair.near.rtt_seconds(), None);
        (1..FEWEST_SAMPLES).for_each(|_| pair.round(1000));
        assert_eq!(pair.near.rtt_seconds(), Some(0.0001));
        pair.one_way_us = 10_000;
        (0..SAMPLES).for_each(|_| pair.round(1000));
        assert_eq!(pair.near.rtt_seconds(), Some(0.02));
    }

    #[test]
    fn overtaken_packets_do_not_add_up_and_lost_ones_do() {
        let mut pair = Pair::default();
        [995, 1005].repeat(50).into_iter().for_each(|arrived| pair.round(arrived));
        assert_eq!(pair.near.counts(), (100_000, 5));
        (0..100).for_each(|_| pair.round(970));
        assert_eq!(pair.near.counts(), (200_000, 3000));
    }

    #[test]
    fn what_the_receivers_socket_dropped_is_not_the_networks_loss() {
        let mut pair = Pair::default();
        for _ in 0..10 {
            pair.socket_drops += 3;
            pair.round(870);
        }
        pair.round(990);
        assert_eq!(pair.near.counts(), (11_000, 10));
    }

    #[test]
    fn repeated_and_absurd_answers_are_harmless() {
        let mut gauge = Gauge::default();
        let arrival = Arrival { at_us: 1, packets: 0, socket_drops: 0 };
        let most = Mark { number: 1, at_us: u64::MAX, packets: u64::MAX, datagrams: u64::MAX };
        gauge.poll(PAUSE_US).unwrap();
        for number in [u64::MAX, 1, 1, 1, 1] {
            let receipt = Receipt { mark: Mark { number, ..most }, ..Receipt::default() };
            gauge.hear(Reading { own: most, answer: Some((receipt, u64::MAX)) }, arrival);
        }
        assert_eq!((gauge.rtts_us.len(), gauge.rtt_seconds()), (1, None));
    }
}
