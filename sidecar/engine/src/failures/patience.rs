//! How long a pod may be silent, which depends on what is known of it and of our own network.

use std::time::Duration;

use paceline_protocol::{
    limits::{LINGER, LONG_PEER_TIMEOUT, PEER_TIMEOUT},
    roster::{Doubt, LISTED_PODS, Progress},
};

use crate::peers::contacts::{Contact, Contacts, beats};

/// A pod that has never been heard gets so many peer timeouts to connect, up to the second limit.
const TIMEOUTS_TO_CONNECT: u32 = 6;
const LONGEST_TO_CONNECT: Duration = Duration::from_secs(30);
/// The coordinator counts as unreachable if it has not answered for this long.
const ANSWER_BEATS: u32 = beats(Duration::from_secs(2));

#[derive(Default)]
pub struct Patience {
    /// The peer timeout, if the user has chosen one.
    chosen: Option<Duration>,
    /// The job can neither shrink nor restart.
    is_rigid: bool,
    /// The last question for the coordinator, while some pod is silent.
    doubt: Option<Doubt>,
    questions: u64,
    /// For how long that has had no answer. `None` once it has one.
    unanswered_beats: Option<u32>,
    /// The coordinator has answered since the silence began, and still does.
    hears_coordinator: bool,
    /// How much longer a blackout may explain the silence.
    grace_beats: u32,
}

impl Patience {
    pub fn new(chosen: Option<Duration>) -> Self {
        Self { chosen, ..Self::default() }
    }

    /// The peer timeout of a job that gains from a quick verdict.
    pub fn short(&self) -> Duration {
        self.chosen.unwrap_or(PEER_TIMEOUT)
    }

    pub fn limit(&self, contact: &Contact) -> Duration {
        let usual = if self.is_rigid { LONG_PEER_TIMEOUT } else { PEER_TIMEOUT };
        let timeout = self.chosen.unwrap_or(usual);
        let to_connect = timeout.saturating_mul(TIMEOUTS_TO_CONNECT).min(LONGEST_TO_CONNECT);
        if contact.has_worked { timeout } else { timeout.max(to_connect) }
    }

    pub fn doubt(&self) -> Option<&Doubt> {
        self.doubt.as_ref()
    }

    pub fn hears_coordinator(&self) -> bool {
        self.hears_coordinator
    }

    pub fn set_progress(&mut self, progress: &Progress) {
        self.is_rigid = progress.is_rigid;
        if self.doubt.as_ref().is_some_and(|doubt| Some(doubt.number) == progress.answers_doubt) {
            (self.unanswered_beats, self.hears_coordinator) = (None, true);
        }
    }

    /// Keeps asking the coordinator for as long as any pod `is_silent`.
    pub fn beat(&mut self, contacts: &Contacts, is_silent: bool, may_be_blackout: bool) {
        if !is_silent {
            (self.doubt, self.unanswered_beats) = (None, None);
            (self.hears_coordinator, self.grace_beats) = (false, 0);
            return;
        }
        let waited = self.unanswered_beats.map_or(0, |beats| beats.saturating_add(1));
        self.unanswered_beats = Some(waited);
        if waited == 0 {
            // A pod that has just finished may still be delivering its last frames.
            let mut pods = contacts.those(|contact| contact.is_silent_for_over(beats(LINGER)));
            pods.truncate(LISTED_PODS);
            self.questions += 1;
            self.doubt = Some(Doubt { number: self.questions, pods });
        }
        self.hears_coordinator &= waited < ANSWER_BEATS;
        // TCP doubles its pause, so after an outage a link can stay silent for as long again.
        self.grace_beats = if may_be_blackout && waited >= ANSWER_BEATS {
            self.grace_beats.max(beats(self.short())).saturating_add(1)
        } else {
            self.grace_beats.saturating_sub(1)
        };
    }

    /// Whether this silence is not to be acted on yet, because the whole network may be down. No
    /// new epoch can begin without the coordinator, so a quick verdict would gain nothing.
    pub fn excuses(&self, contact: &Contact, may_be_blackout: bool) -> bool {
        !self.is_rigid
            && (self.grace_beats > 0 || (may_be_blackout && !self.hears_coordinator))
            && !contact.is_silent_for_over(beats(LONG_PEER_TIMEOUT))
    }
}
