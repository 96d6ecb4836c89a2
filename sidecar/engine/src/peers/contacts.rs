//! Tracks which pods this one hears from.
//!
//! Silence is counted in this pod's own heartbeats instead of seconds, so time that this sidecar
//! spent paused does not count against its peers. Before a silent pod is reported as lost, other
//! pods are asked whether they still hear it. That is the indirect probe of SWIM.

use std::{collections::BTreeMap, time::Duration};

use paceline_core::PodIndex;

pub const BEAT: Duration = Duration::from_millis(500);
/// How many pods are asked about a silent one.
const PROBERS: usize = 3;
/// A frame or a probe acknowledgement counts as recent for this many beats.
const FRESH_BEATS: u32 = 1;

#[derive(Default)]
struct Contact {
    silent_beats: u32,
    heard: bool,
    /// The value of `silent_beats` when another pod last said that it hears this one.
    acked_at: Option<u32>,
}

impl Contact {
    fn is_fresh(&self) -> bool {
        self.heard && self.silent_beats <= FRESH_BEATS
    }
}

pub enum Silence {
    /// Others hear this pod, so only the link to it is broken.
    Link(PodIndex),
    /// Nobody who was asked hears these pods.
    Pods(Vec<PodIndex>),
    /// This pod hears nobody at all.
    Everyone(Vec<PodIndex>),
}

pub struct Contacts {
    pods: BTreeMap<PodIndex, Contact>,
    limit_beats: u32,
}

impl Contacts {
    pub fn new(peer_timeout: Duration) -> Self {
        Self { pods: BTreeMap::new(), limit_beats: peer_timeout.div_duration_f64(BEAT) as u32 }
    }

    pub fn clear(&mut self) {
        self.pods.clear();
    }

    pub fn add(&mut self, pod: PodIndex) {
        self.pods.entry(pod).or_default();
    }

    pub fn heard(&mut self, pod: PodIndex) {
        self.pods.insert(pod, Contact { heard: true, ..Contact::default() });
    }

    pub fn hears(&self, pod: PodIndex) -> bool {
        self.pods.get(&pod).is_some_and(Contact::is_fresh)
    }

    pub fn has_heard_anyone(&self) -> bool {
        self.pods.values().any(|contact| contact.heard)
    }

    pub fn probe_acked(&mut self, pod: PodIndex) {
        self.pods.entry(pod).and_modify(|contact| contact.acked_at = Some(contact.silent_beats));
    }

    pub fn pods(&self) -> Vec<PodIndex> {
        self.pods.keys().copied().collect()
    }

    /// Counts a beat, and forgets the pods that are no longer expected to send anything.
    pub fn beat(&mut self, is_watched: impl Fn(PodIndex) -> bool) {
        self.pods.retain(|pod, _| is_watched(*pod));
        self.pods.values_mut().for_each(|contact| contact.silent_beats += 1);
    }

    /// Returns the pods that have been silent for over half the limit, and the pods that are heard.
    pub fn survey(&self) -> (Vec<PodIndex>, Vec<PodIndex>) {
        let doubtful = |contact: &Contact| contact.silent_beats > self.limit_beats / 2;
        let pods = |chosen: &dyn Fn(&Contact) -> bool| {
            self.pods.iter().filter(|(_, contact)| chosen(contact)).map(|(pod, _)| *pod).collect()
        };
        (pods(&doubtful), pods(&|contact| contact.heard && !doubtful(contact)))
    }

    /// Returns the probes to send, each as the prober and the silent pod that it is asked about.
    pub fn probes(&self) -> Vec<(PodIndex, PodIndex)> {
        let (silent, heard) = self.survey();
        let ask = |about: PodIndex| heard.iter().take(PROBERS).map(move |pod| (*pod, about));
        silent.into_iter().flat_map(ask).collect()
    }

    /// Says what has failed, once any pod has been silent for longer than the limit.
    pub fn silence(&self) -> Option<Silence> {
        let (first, _) = self.pods.iter().find(|(_, pod)| pod.silent_beats > self.limit_beats)?;
        // Pods that failed at the same moment are named together, even if their counts differ.
        let overdue = |contact: &Contact| contact.silent_beats + FRESH_BEATS > self.limit_beats;
        let probe_acked = |contact: &Contact| {
            contact.acked_at.is_some_and(|at| at + FRESH_BEATS + 1 >= contact.silent_beats)
        };
        let lost =
            self.pods.iter().filter(|(_, contact)| overdue(contact) && !probe_acked(contact));
        let lost: Vec<_> = lost.map(|(pod, _)| *pod).collect();
        Some(match lost.len() {
            0 => Silence::Link(*first),
            2.. if self.survey().1.is_empty() => Silence::Everyone(lost),
            _ => Silence::Pods(lost),
        })
    }
}
