//! The flight recorder: each rank's last calls, and running counts of all of them.
//!
//! It lives in the sidecar, so it still has the calls of a trainer that has died.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use paceline_core::{ArraySpec, Rank};
use paceline_protocol::{
    Epoch, FaultKind, GroupId, Operation, Seq,
    insight::{PERIOD_SECONDS, PERIODS, Period, TracedCall},
};

use super::open::Open;

/// How many calls are remembered, for all of a pod's ranks together.
const RECORDS: usize = 1024;
const TEXT_BYTES: usize = 48;
/// A shorter call says nothing about stragglers, since scheduling alone can take this long.
const LONG_CALL: Duration = Duration::from_millis(5);

/// The calls of one kind, since the sidecar started.
#[derive(Debug, Default, Clone, Copy)]
pub struct Totals {
    pub name: &'static str,
    pub calls: u64,
    pub failures: u64,
    pub bytes: u64,
    /// The time spent waiting for the other ranks to make the call.
    pub waiting: Duration,
    pub moving: Duration,
}

pub struct Record {
    rank: Rank,
    epoch: Epoch,
    group: GroupId,
    seq: Option<Seq>,
    name: &'static str,
    array: Option<ArraySpec>,
    label: Option<String>,
    /// When the call began, when it stopped waiting for other ranks, and when it ended.
    times: [Instant; 3],
    /// This is `None` while the call is open.
    result: Option<Result<(), FaultKind>>,
}

impl Record {
    pub fn new(open: &Open, (epoch, rank): (Epoch, Rank), now: Instant) -> Self {
        let call = &open.call;
        Self {
            rank,
            epoch,
            group: call.group,
            seq: open.seq,
            name: call.operation.name(),
            // An invalid array is left out, since its description or shape can have any length.
            array: call.operation.array().filter(|array| array.check().is_ok()).cloned(),
            label: call.remarks.label.as_deref().map(shorten),
            times: [open.began(), open.moving_since.unwrap_or(now), now],
            result: None,
        }
    }

    /// `now_us` is the wall clock at `now`.
    pub fn traced(&self, now: Instant, now_us: u64) -> TracedCall {
        let GroupId { base, part } = self.group;
        let part = part
            .map(|p| format!(".{}.{}.{}.{}", p.name, p.ranks.first, p.ranks.stride, p.ranks.size));
        TracedCall {
            rank: self.rank,
            epoch: self.epoch,
            group: if self.group == GroupId::WORLD {
                "world".into()
            } else {
                format!("{base:x}{}", part.unwrap_or_default())
            },
            seq: self.seq,
            name: self.name.into(),
            array: self.array.as_ref().map(|array| shorten(&array.to_string())),
            label: self.label.clone(),
            times_us: self.times.map(|at| now_us.saturating_sub((now - at).as_micros() as u64)),
            outcome: match self.result {
                None => "open".into(),
                Some(Ok(())) => "ok".into(),
                Some(Err(kind)) => format!("{kind:?}"),
            },
        }
    }
}

fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(TEXT_BYTES)].replace(char::is_control, " ")
}

#[derive(Default)]
pub struct RankLog {
    pub records: VecDeque<Record>,
    last_end: Option<Instant>,
    /// The period that is running, for each length of period.
    running: [Period; PERIOD_SECONDS.len()],
    /// The last whole periods of each length, from old to new.
    pub periods: [[Period; PERIODS]; PERIOD_SECONDS.len()],
}

pub struct Recorder {
    ranks: Vec<RankLog>,
    totals: Vec<Totals>,
    is_on: bool,
    period_ends: [Instant; PERIOD_SECONDS.len()],
}

impl Recorder {
    pub fn new(ranks: u32, is_on: bool, now: Instant) -> Self {
        let ranks = (0..ranks).map(|_| RankLog::default()).collect();
        let period_ends = PERIOD_SECONDS.map(|seconds| now + Duration::from_secs(seconds));
        Self { ranks, totals: Vec::new(), is_on, period_ends }
    }

    /// The log of each local rank, in order.
    pub fn ranks(&self) -> &[RankLog] {
        &self.ranks
    }

    pub fn totals(&self) -> &[Totals] {
        &self.totals
    }

    fn totals_of(&mut self, name: &'static str) -> &mut Totals {
        match self.totals.iter().position(|totals| totals.name == name) {
            Some(at) => &mut self.totals[at],
            None => self.totals.push_mut(Totals { name, ..Totals::default() }),
        }
    }

    pub fn record(
        &mut self,
        open: &Open,
        place: (Epoch, Rank),
        result: Result<(), FaultKind>,
        now: Instant,
    ) {
        if !self.is_on || matches!(open.call.operation, Operation::Join | Operation::Form { .. }) {
            return;
        }
        let record = Record { result: Some(result), ..Record::new(open, place, now) };
        let [began, moving, _] = record.times;
        let bytes = record.array.as_ref().filter(|_| result.is_ok()).map_or(0, ArraySpec::bytes);
        let totals = self.totals_of(record.name);
        totals.calls += 1;
        totals.failures += u64::from(result.is_err());
        totals.bytes = totals.bytes.wrapping_add(bytes);
        totals.waiting += moving - began;
        totals.moving += now - moving;

        let kept = RECORDS / self.ranks.len();
        let log = &mut self.ranks[open.call.local_rank.index()];
        // Time in which several calls were open counts only once.
        let blocked = now - log.last_end.replace(now).map_or(began, |end| end.max(began));
        let blocked = if open.call.operation.is_private() { Duration::ZERO } else { blocked };
        for period in &mut log.running {
            period.calls += 1;
            period.bytes = period.bytes.wrapping_add(bytes);
            if blocked >= LONG_CALL {
                period.long_calls += 1;
                period.blocked_seconds += blocked.as_secs_f64();
            } else {
                period.brief_seconds += blocked.as_secs_f64();
            }
        }
        if log.records.len() == kept {
            log.records.pop_front();
        }
        log.records.push_back(record);
    }

    pub fn tick(&mut self, now: Instant) {
        for (scale, end) in self.period_ends.iter_mut().enumerate() {
            // If the sidecar was paused, each tick adds one of the empty periods that it missed.
            if now >= *end {
                *end += Duration::from_secs(PERIOD_SECONDS[scale]);
                for log in &mut self.ranks {
                    let mut period = std::mem::take(&mut log.running[scale]);
                    // With all their digits, the periods of many ranks would not fit into a message.
                    for seconds in [&mut period.blocked_seconds, &mut period.brief_seconds] {
                        *seconds = (*seconds * 1e3).round() / 1e3;
                    }
                    log.periods[scale].rotate_left(1);
                    log.periods[scale][PERIODS - 1] = period;
                }
            }
        }
    }
}
