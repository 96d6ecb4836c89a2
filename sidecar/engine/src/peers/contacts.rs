//! Tracks which pods this one deals with, and which of them it hears.
//!
//! A pod is *watched* if it is a neighbour in the overlay, or owes an answer. Only then is its
//! silence counted. Silence is counted in this pod's own heartbeats instead of seconds, so time
//! that this sidecar spent paused does not count against its peers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use paceline_core::PodIndex;
use paceline_protocol::roster::{PublicKey, Roster};

pub const BEAT: Duration = Duration::from_millis(500);
/// A frame or a probe acknowledgement counts as recent for this many beats.
pub const FRESH_BEATS: u32 = 1;
/// A connection that has carried nothing for this long is closed.
const IDLE_BEATS: u32 = beats(Duration::from_secs(60));

pub const fn beats(time: Duration) -> u32 {
    let beats = time.as_millis() / BEAT.as_millis();
    if beats > i32::MAX as u128 { i32::MAX as u32 } else { beats as u32 }
}

#[derive(Default)]
pub struct Contact {
    pub is_neighbour: bool,
    /// The path from it is known to have worked.
    pub has_worked: bool,
    /// For how long it has been watched and has sent nothing. `None` if it is not watched.
    pub silent_beats: Option<u32>,
    /// The beats in which it last sent a frame, and in which either side did.
    heard_at: Option<u64>,
    used_at: u64,
    /// The value of `silent_beats` when another pod last said that it hears this one.
    acked_at: Option<u32>,
}

impl Contact {
    pub fn is_silent_for_over(&self, beats: u32) -> bool {
        self.silent_beats.is_some_and(|silent| silent > beats)
    }

    pub fn is_heard_by_others(&self) -> bool {
        self.acked_at.is_some_and(|at| !self.is_silent_for_over(at + FRESH_BEATS + 1))
    }

    fn is_fresh(&self, now: u64) -> bool {
        self.heard_at.is_some_and(|at| now <= at + u64::from(FRESH_BEATS))
    }
}

#[derive(Default)]
pub struct Contacts {
    pods: BTreeMap<PodIndex, Contact>,
    roster: Option<Arc<Roster>>,
    /// The sidecars that were heard in earlier epochs.
    heard_before: BTreeMap<PodIndex, PublicKey>,
    /// How many beats there have been.
    now: u64,
}

impl Contacts {
    /// Contacts last as long as their connections, which is while both pods are on the roster.
    pub fn set_roster(&mut self, roster: Option<Arc<Roster>>) {
        let old = std::mem::replace(&mut self.roster, roster);
        let key = |roster: &Option<Arc<Roster>>, pod| Some(roster.as_ref()?.member(pod)?.key);
        self.pods.retain(|pod, contact| {
            let old_key = key(&old, *pod);
            self.heard_before.extend(old_key.filter(|_| contact.has_worked).map(|key| (*pod, key)));
            (contact.is_neighbour, contact.silent_beats, contact.acked_at) = (false, None, None);
            old_key == key(&self.roster, *pod)
        });
    }

    pub fn add_neighbour(&mut self, pod: PodIndex) {
        let key = self.roster.as_ref().and_then(|roster| Some(&roster.member(pod)?.key));
        let contact = self.pods.entry(pod).or_default();
        contact.has_worked |= key.is_some() && self.heard_before.get(&pod) == key;
        (contact.is_neighbour, contact.silent_beats) = (true, Some(0));
    }

    /// Notes a frame for the pod. If that `needs_answer`, the pod is watched until it sends one.
    pub fn sent(&mut self, pod: PodIndex, needs_answer: bool) {
        let contact = self.pods.entry(pod).or_default();
        contact.used_at = self.now;
        if needs_answer && !contact.is_fresh(self.now) {
            contact.silent_beats.get_or_insert(0);
        }
    }

    pub fn heard(&mut self, pod: PodIndex) {
        let contact = self.pods.entry(pod).or_default();
        *contact = Contact {
            has_worked: true,
            silent_beats: contact.is_neighbour.then_some(0),
            heard_at: Some(self.now),
            used_at: self.now,
            acked_at: None,
            ..*contact
        };
    }

    pub fn forget(&mut self, pod: PodIndex) {
        self.pods.remove(&pod);
    }

    pub fn hears(&self, pod: PodIndex) -> bool {
        self.pods.get(&pod).is_some_and(|contact| contact.is_fresh(self.now))
    }

    pub fn probe_acked(&mut self, pod: PodIndex) {
        self.pods.entry(pod).and_modify(|contact| contact.acked_at = contact.silent_beats);
    }

    pub fn get(&self, pod: PodIndex) -> Option<&Contact> {
        self.pods.get(&pod)
    }

    pub fn those(&self, chosen: impl Fn(&Contact) -> bool) -> Vec<PodIndex> {
        self.pods.iter().filter(|(_, contact)| chosen(contact)).map(|(pod, _)| *pod).collect()
    }

    /// Counts a beat, and stops watching the pods that are not expected to send anything more.
    /// Returns the pods that have been idle for long.
    pub fn beat(&mut self, is_out: impl Fn(PodIndex) -> bool) -> Vec<PodIndex> {
        self.now += 1;
        for (pod, contact) in &mut self.pods {
            if is_out(*pod) {
                (contact.is_neighbour, contact.silent_beats) = (false, None);
            }
            contact.silent_beats = contact.silent_beats.map(|beats| beats.saturating_add(1));
        }
        self.those(|contact| {
            contact.silent_beats.is_none() && self.now > contact.used_at + u64::from(IDLE_BEATS)
        })
    }
}
