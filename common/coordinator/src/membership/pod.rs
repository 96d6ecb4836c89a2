//! What the coordinator knows of one sidecar.

use std::time::{Duration, Instant};

use paceline_protocol::{
    Epoch,
    roster::{Member, Report, Standing},
};

/// How long a pod that a verdict named has to ask for the next epoch, before the others go on
/// without it. A pod that nobody suspects is waited for: slowness is not failure.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);
/// The same for one that its peers do not hear. They have already waited for seconds.
const SILENT_GRACE: Duration = Duration::from_millis(750);
/// After this long without a sign of life, a pod is given up, so that it can be replaced.
const GIVE_UP: Duration = Duration::from_secs(10);
/// How long an epoch waits for ranks that are starting, if they could not join it later.
const START_GRACE: Duration = Duration::from_secs(60);
/// How long a pod on the wrong side of a partition stays out, the first time and at most.
const BENCH: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(320));

/// Why a pod has no further part in the job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Out {
    Finished,
    Drained,
    /// A rank has failed. The sidecar still answers for it.
    Failed(String),
    Gone(String),
    /// It may still be running.
    GivenUp,
}

impl Out {
    /// Completes "in pod 2, ...".
    pub fn reason(&self) -> &str {
        match self {
            Self::Finished => "all ranks have exited with status 0",
            Self::Drained => "the ranks have left, as the pod is being stopped",
            Self::GivenUp => "the sidecar has stopped answering",
            Self::Failed(reason) | Self::Gone(reason) => reason,
        }
    }
}

#[derive(Debug)]
pub struct Pod {
    pub member: Member,
    pub report: Report,
    /// It is on the current roster.
    pub seated: bool,
    /// Its open roster streams. An old one can linger beside a new one.
    pub streams: u32,
    pub out: Option<Out>,
    /// When it registered, or its standing last changed.
    pub since: Instant,
    pub suspected_since: Option<Instant>,
    pub silent_since: Option<Instant>,
    pub benched_until: Option<Instant>,
    times_benched: u32,
}

impl Pod {
    pub fn new(member: Member, seated: bool, since: Instant) -> Self {
        let (report, streams, out, times_benched) = Default::default();
        let (suspected_since, silent_since, benched_until) = Default::default();
        Self {
            member,
            report,
            seated,
            streams,
            out,
            since,
            suspected_since,
            silent_since,
            benched_until,
            times_benched,
        }
    }

    /// Its ranks may still make calls.
    pub fn is_active(&self) -> bool {
        self.out.is_none() && !matches!(self.report.standing, Standing::Finishing { .. })
    }

    pub fn is_warm(&self) -> bool {
        self.seated || self.report.warm
    }

    /// Its report, if that speaks of the current epoch as a member.
    pub fn testimony(&self, current: Epoch) -> Option<&Report> {
        (self.seated && self.report.epoch == current).then_some(&self.report)
    }

    pub fn is_ready(&self, current: Epoch) -> bool {
        // The first epoch comes before any rank is started, so that their variables are exact.
        let waits = self.report.standing == Standing::Ready
            || (current == Epoch(0) && self.report.awaits_start);
        waits && self.report.epoch == current && self.silent_since.is_none()
    }

    /// When the next epoch stops waiting for this pod, which is not ready. `None` is never.
    /// `admits_later` says that the others would notice it as a joiner.
    pub fn deadline(&self, admits_later: bool) -> Option<Instant> {
        let starting = self.report.standing == Standing::Starting;
        match self.silent_since {
            Some(since) => Some(since + SILENT_GRACE),
            None if starting && !admits_later => Some(self.since + START_GRACE),
            None if starting || !self.seated => Some(self.since),
            None => self.suspected_since.map(|since| since + SUSPECT_GRACE),
        }
    }

    pub fn give_up_at(&self) -> Option<Instant> {
        self.silent_since.filter(|_| self.out.is_none()).map(|since| since + GIVE_UP)
    }

    pub fn bench(&mut self, now: Instant) {
        let time = BENCH.0.saturating_mul(2u32.saturating_pow(self.times_benched));
        self.benched_until = Some(now + time.min(BENCH.1));
        self.times_benched += 1;
    }
}
