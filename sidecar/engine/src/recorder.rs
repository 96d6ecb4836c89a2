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

use crate::call::Open;

/// For a pod's ranks together.
const RECORDS: usize = 1024;
const TEXT_BYTES: usize = 48;
/// Less than this is the scheduler's noise.
const LONG_CALL: Duration = Duration::from_millis(5);

/// The calls of one kind, since the sidecar started.
#[derive(Debug, Default, Clone, Copy)]
pub struct Totals {
    pub name: &'static str,
    pub calls: u64,
    pub failures: u64,
    pub bytes: u64,
    /// For the other ranks to make the call.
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
    times: [Instant; 3],
    /// `None` while it is open.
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
            // That of a refused call can have a description or a shape of any length.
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
    /// For each length, the period that is running, and the last whole ones from old to new.
    running: [Period; PERIOD_SECONDS.len()],
    pub periods: [[Period; PERIODS]; PERIOD_SECONDS.len()],
}

pub struct Recorder {
    pub ranks: Vec<RankLog>,
    pub totals: Vec<Totals>,
    is_on: bool,
    period_ends: [Instant; PERIOD_SECONDS.len()],
}

impl Recorder {
    pub fn new(ranks: u32, is_on: bool, now: Instant) -> Self {
        let ranks = (0..ranks).map(|_| RankLog::default()).collect();
        let period_ends = PERIOD_SECONDS.map(|seconds| now + Duration::from_secs(seconds));
        Self { ranks, totals: Vec::new(), is_on, period_ends }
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
        let ([began, moving, _], name) = (record.times, record.name);
        let bytes = record.array.as_ref().filter(|_| result.is_ok()).map_or(0, ArraySpec::bytes);
        let at =
            self.totals.iter().position(|totals| totals.name == name).unwrap_or(self.totals.len());
        self.totals.extend((at == self.totals.len()).then(|| Totals { name, ..Totals::default() }));
        let totals = &mut self.totals[at];
        (totals.calls, totals.failures) =
            (totals.calls + 1, totals.failures + u64::from(result.is_err()));
        (totals.bytes, totals.waiting) =
            (totals.bytes.wrapping_add(bytes), totals.waiting + (moving - began));
        totals.moving += now - moving;

        let kept = RECORDS / self.ranks.len();
        let log = &mut self.ranks[open.call.local_rank.index()];
        // Calls that overlap count once.
        let held = now - log.last_end.replace(now).map_or(began, |end| end.max(began));
        let is_long = held >= LONG_CALL && !open.call.operation.is_private();
        for period in &mut log.running {
            (period.calls, period.bytes) = (period.calls + 1, period.bytes.wrapping_add(bytes));
            if is_long {
                period.long_calls += 1;
                period.held_seconds += held.as_secs_f64();
            }
        }
        if log.records.len() == kept {
            log.records.pop_front();
        }
        log.records.push_back(record);
    }

    pub fn tick(&mut self, now: Instant) {
        for (scale, end) in self.period_ends.iter_mut().enumerate() {
            // After a pause of the sidecar the empty periods follow, one a turn.
            if now >= *end {
                *end += Duration::from_secs(PERIOD_SECONDS[scale]);
                for log in &mut self.ranks {
                    log.periods[scale].rotate_left(1);
                    log.periods[scale][PERIODS - 1] = std::mem::take(&mut log.running[scale]);
                }
            }
        }
    }
}
