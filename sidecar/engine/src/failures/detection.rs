//! Heartbeats, and deciding what a silence means.
//!
//! Before a silent pod is reported as lost, other pods are asked whether they still hear it. That
//! is the indirect probe of SWIM.

use std::time::Duration;

use paceline_core::PodIndex;
use paceline_protocol::{
    peer::Body,
    roster::{Doubt, Progress, Roster},
};

use super::patience::Patience;
use crate::peers::{
    Peers,
    contacts::{BEAT, Contact, Contacts, FRESH_BEATS, beats},
};

/// How many pods are asked about a silent one.
const PROBERS: usize = 3;
/// How many pods that were never heard are probed in one beat, since each probe makes connections.
const UNREACHED_PROBES: usize = 4;
/// A pod that is silent for longer has missed a heartbeat for certain.
const QUIET_BEATS: u32 = FRESH_BEATS + 1;

pub struct Silence {
    pub extent: Extent,
    pub time: Duration,
    /// Whether the first of the silent pods had been heard before.
    pub had_worked: bool,
}

pub enum Extent {
    /// Others hear this pod, so only the link to it is broken.
    Link(PodIndex),
    /// Nobody who was asked hears these pods.
    Pods(Vec<PodIndex>),
    /// This pod hears none of the several pods that it watches.
    Everyone { pods: Vec<PodIndex>, hears_coordinator: bool },
}

pub struct Detector {
    patience: Patience,
}

impl Detector {
    pub fn new(peer_timeout: Option<Duration>) -> Self {
        Self { patience: Patience::new(peer_timeout) }
    }

    pub fn set_progress(&mut self, progress: &Progress) {
        self.patience.set_progress(progress);
    }

    pub fn doubt(&self) -> Option<&Doubt> {
        self.patience.doubt()
    }

    /// How long a sidecar that works may take to answer.
    pub fn answer_time(&self) -> Duration {
        self.patience.short()
    }

    /// Counts a beat, sends the heartbeats, and closes idle connections.
    pub fn beat(&mut self, peers: &mut Peers, is_out: impl Fn(PodIndex) -> bool) {
        for pod in peers.contacts_mut().beat(is_out) {
            peers.send(pod, Body::Idle);
            peers.contacts_mut().forget(pod);
        }
        // A pod that is in another epoch, or is no neighbour, sends a heartbeat only if asked.
        let is_quiet = |contact: &Contact| contact.is_silent_for_over(QUIET_BEATS);
        for pod in peers.contacts().those(|contact| contact.is_neighbour && !is_quiet(contact)) {
            peers.send(pod, Body::Heartbeat);
        }
        let quiet = peers.contacts().those(is_quiet);
        quiet.iter().for_each(|pod| peers.send(*pod, Body::Ping(None)));
        self.patience.beat(peers.contacts(), !quiet.is_empty(), may_be_blackout(peers.contacts()));
    }

    fn is_doubtful(&self, contact: &Contact) -> bool {
        contact.is_silent_for_over(beats(self.patience.limit(contact)) / 2)
    }

    /// Returns the pods that have been silent for over half their limit, and the neighbours that
    /// are heard.
    pub fn survey(&self, contacts: &Contacts) -> (Vec<PodIndex>, Vec<PodIndex>) {
        let is_heard = |contact: &Contact| {
            contact.is_neighbour && contact.has_worked && !self.is_doubtful(contact)
        };
        (contacts.those(|contact| self.is_doubtful(contact)), contacts.those(is_heard))
    }

    /// Whether a pod that could be heard has stopped, as far as this pod and those it asked know.
    pub fn is_mute(&self, contacts: &Contacts, pod: PodIndex) -> bool {
        let network_works = || !may_be_blackout(contacts) || self.patience.hears_coordinator();
        contacts.get(pod).is_some_and(|contact| {
            self.has_stopped(contact) && !contact.is_heard_by_others() && network_works()
        })
    }

    fn has_stopped(&self, contact: &Contact) -> bool {
        contact.has_worked && contact.is_silent_for_over(beats(self.answer_time()) / 2)
    }

    /// Asks other pods whether they hear the pods that have fallen silent here. Those nearest to a
    /// silent pod are the most likely to have a connection to it.
    pub fn send_probes(&self, peers: &mut Peers) {
        let contacts = peers.contacts();
        let stopped = contacts.those(|contact| self.has_stopped(contact));
        let unreached = contacts.those(|contact| !contact.has_worked && self.is_doubtful(contact));
        let mut probers = heard(contacts);
        for silent in stopped.into_iter().chain(unreached.into_iter().take(UNREACHED_PROBES)) {
            probers.sort_by_key(|pod| pod.0.abs_diff(silent.0));
            probers.iter().take(PROBERS).for_each(|pod| peers.send(*pod, Body::Probe(silent)));
        }
    }

    /// Says what has failed, once any pod has been silent for longer than its limit.
    pub fn silence(&self, contacts: &Contacts) -> Option<Silence> {
        let limit = |contact: &Contact| beats(self.patience.limit(contact));
        let may_be_blackout = may_be_blackout(contacts);
        let is_overdue = |contact: &Contact| {
            contact.is_silent_for_over(limit(contact))
                && !self.patience.excuses(contact, may_be_blackout)
        };
        let first = *contacts.those(is_overdue).first()?;
        let contact = contacts.get(first)?;
        // Pods that failed at the same moment are named together, even if their counts differ.
        let mut lost = contacts.those(|other| {
            other.is_silent_for_over(limit(other) - FRESH_BEATS) && !other.is_heard_by_others()
        });
        let hears_nobody = heard(contacts).is_empty();
        if !contact.has_worked && !hears_nobody {
            lost.retain(|pod| *pod == first);
        }
        let hears_coordinator = self.patience.hears_coordinator();
        let extent = match lost.len() {
            0 => Extent::Link(first),
            2.. if hears_nobody => Extent::Everyone { pods: lost, hears_coordinator },
            _ => Extent::Pods(lost),
        };
        let time = BEAT * (contact.silent_beats? - 1);
        Some(Silence { extent, time, had_worked: contact.has_worked })
    }
}

/// The neighbours whose heartbeats arrive.
fn heard(contacts: &Contacts) -> Vec<PodIndex> {
    contacts.those(|contact| {
        contact.is_neighbour && contact.has_worked && !contact.is_silent_for_over(QUIET_BEATS)
    })
}

/// One silent pod among others that are heard shows that the network works.
fn may_be_blackout(contacts: &Contacts) -> bool {
    contacts.those(|contact| contact.is_silent_for_over(QUIET_BEATS)).len() > 1
        || heard(contacts).is_empty()
}

/// If this pod does not hear the pod in question, it pings that one, so that the next probe can be
/// answered.
pub fn answer_probe(peers: &mut Peers, roster: &Roster, from: PodIndex, about: PodIndex) {
    if peers.contacts().hears(about) {
        peers.send(from, Body::ProbeAck(about));
    } else if about != peers.pod() && roster.member(about).is_some() {
        peers.send(about, Body::Ping(None));
    }
}
