//! What the coordinator knows of one sidecar.

use std::time::{Duration, Instant};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    roster::{Member, Report, Standing},
};

/// How long a pod that is named in a failure report has to ask for the next epoch, before the
/// others continue without it. A pod that nobody suspects is waited for, as it may only be slow.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);
/// The same for a pod that its peers do not hear. It is short, as they have waited for seconds.
const SILENT_GRACE: Duration = Duration::from_millis(750);
/// How long an epoch waits for ranks that are starting, if they could not join it later.
const START_GRACE: Duration = Duration::from_secs(60);
/// How long a pod on the losing side of a partition is kept out. The time doubles with each repeat.
const FIRST_QUARANTINE: Duration = Duration::from_secs(10);
const LONGEST_QUARANTINE: Duration = Duration::from_secs(320);
/// How long a sidecar may take to find a new coordinator, before people are told that it has not.
const RECONNECTION: Duration = Duration::from_secs(20);

/// Why a pod has no further part in the job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Departure {
    Finished,
    Drained,
    /// A rank has failed. The sidecar still answers for it.
    Failed(String),
    Gone(String),
    /// It may still be running.
    GivenUp,
}

impl Departure {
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
    pub is_member: bool,
    /// Its open roster streams. An old one can linger beside a new one.
    pub streams: u32,
    pub departure: Option<Departure>,
    /// When it registered, or its standing last changed.
    pub since: Instant,
    /// The last epoch in which it has asked for the next one.
    pub was_ready_in: Option<Epoch>,
    /// How many pods had stopped being active before it did.
    pub retired_after: Option<u64>,
    pub suspected_since: Option<Instant>,
    pub silent_since: Option<Instant>,
    pub quarantined_until: Option<Instant>,
    /// Since when it has had no stream.
    pub disconnected_since: Option<Instant>,
    /// The index that it registered with. In a job with spares, its seat may be another.
    pub home: PodIndex,
    /// Its launcher has been told to start ranks.
    pub has_started: bool,
    /// It has taken over the job's state, in the epochs since it last joined.
    pub holds_state: bool,
    times_quarantined: u32,
}

impl Pod {
    pub fn new(member: Member, is_member: bool, since: Instant) -> Self {
        Self {
            home: member.index,
            has_started: is_member,
            holds_state: false,
            disconnected_since: None,
            member,
            report: Report::default(),
            is_member,
            streams: 0,
            departure: None,
            since,
            was_ready_in: None,
            retired_after: None,
            suspected_since: None,
            silent_since: None,
            quarantined_until: None,
            times_quarantined: 0,
        }
    }

    /// Its ranks may still make calls.
    pub fn is_active(&self) -> bool {
        self.departure.is_none() && !matches!(self.report.standing, Standing::Finishing { .. })
    }

    /// It has been in an epoch, so it can pass the job's training state on to joiners.
    pub fn has_job_state(&self) -> bool {
        self.is_member || self.report.warm
    }

    /// Its report, if it is a member and the report is about the current epoch.
    pub fn current_report(&self, current: Epoch) -> Option<&Report> {
        (self.is_member && self.report.epoch == current).then_some(&self.report)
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
            None if starting || !self.is_member => Some(self.since),
            None => self.suspected_since.map(|since| since + SUSPECT_GRACE),
        }
    }

    pub fn give_up_at(&self, time: Duration) -> Option<Instant> {
        self.silent_since.filter(|_| self.departure.is_none()).map(|since| since + time)
    }

    /// When this member, which has no stream, counts as out of the coordinator's reach.
    pub fn unreachable_at(&self) -> Option<Instant> {
        let since = self.disconnected_since.filter(|_| self.is_member && self.is_active());
        since.map(|since| since + RECONNECTION)
    }

    pub fn quarantine(&mut self, now: Instant) {
        let time = FIRST_QUARANTINE.saturating_mul(2u32.saturating_pow(self.times_quarantined));
        self.quarantined_until = Some(now + time.min(LONGEST_QUARANTINE));
        self.times_quarantined += 1;
    }
}
