//! The engine's dealings with other pods: the frames that it sends, which pods it hears, and how
//! much data may be sent before its receiver has made the matching call.

pub mod budget;
pub mod contacts;
mod violation;
mod windows;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch, GroupId,
    peer::{Body, Frame, GroupBody, Payload},
    roster::Roster,
};

pub use self::violation::Violation;
use self::{
    budget::{Backlog, Budget, Reservation},
    contacts::Contacts,
    windows::Windows,
};

#[derive(Default)]
pub struct Peers {
    pod: PodIndex,
    epoch: Epoch,
    contacts: Contacts,
    /// The pods whose ranks are all known to have exited cleanly, so that their sidecars may go.
    left: BTreeSet<PodIndex>,
    /// What every contact is told, so that it does not take the end of a connection for a failure.
    notices: Vec<Body>,
    budget: Budget,
    backlog: Backlog,
    outgoing: VecDeque<(PodIndex, Frame)>,
    pub windows: Windows,
}

impl Peers {
    /// Enters an epoch, in which this pod has the index `pod`.
    pub fn begin_epoch(&mut self, roster: &Arc<Roster>, pod: PodIndex) {
        self.epoch = roster.epoch;
        self.pod = pod;
        self.budget = Budget::new(roster.members.len());
        self.contacts.set_roster(Some(roster.clone()));
        self.windows.retain(|pod| roster.member(pod).is_some());
        self.left.clear();
        self.notices.clear();
    }

    pub fn set_left(&mut self, pod: PodIndex) {
        self.left.insert(pod);
    }

    pub fn has_left(&self, pod: PodIndex) -> bool {
        self.left.contains(&pod)
    }

    /// This pod's own index.
    pub fn pod(&self) -> PodIndex {
        self.pod
    }

    /// The last epoch that this pod was in. Every frame that it sends carries this.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn contacts(&self) -> &Contacts {
        &self.contacts
    }

    pub fn contacts_mut(&mut self) -> &mut Contacts {
        &mut self.contacts
    }

    pub fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub fn send(&mut self, to: PodIndex, body: Body) {
        self.send_with(to, body, Payload::default());
    }

    pub fn send_to_all(&mut self, pods: impl IntoIterator<Item = PodIndex>, body: &Body) {
        pods.into_iter().for_each(|pod| self.send(pod, body.clone()));
    }

    pub fn tell_contacts(&mut self, body: &Body) {
        self.send_to_all(self.contacts.those(|_| true), body);
    }

    /// Tells the present contacts, and all later ones of this epoch.
    pub fn give_notice(&mut self, body: Body) {
        self.tell_contacts(&body);
        self.notices.push(body);
    }

    fn meet(&mut self, pod: PodIndex) {
        if !self.notices.is_empty() && self.contacts.get(pod).is_none() {
            self.contacts.sent(pod, false);
            self.notices.clone().into_iter().for_each(|notice| self.send(pod, notice));
        }
    }

    pub fn heard(&mut self, pod: PodIndex) {
        self.meet(pod);
        self.contacts.heard(pod);
    }

    pub fn send_in(&mut self, group: GroupId, to: PodIndex, body: GroupBody) {
        self.send(to, Body::Group(group, body));
    }

    pub fn send_with(&mut self, to: PodIndex, body: Body, payload: Payload) {
        if self.has_left(to) {
            return;
        }
        self.meet(to);
        self.contacts.sent(to, matches!(body, Body::Group(..) | Body::Ping(_)));
        self.outgoing.push_back((to, Frame { epoch: self.epoch, body, payload }));
    }

    pub fn next_frame(&mut self) -> Option<(PodIndex, Frame)> {
        self.outgoing.pop_front()
    }

    /// Reserves room for something that a peer has sent before it can be used.
    pub fn reserve(&self, from: PodIndex, bytes: usize) -> Result<Reservation, Violation> {
        self.backlog.reserve(bytes).ok_or(Violation(from, "more early data than the budget allows"))
    }

    pub fn buffered_bytes(&self) -> usize {
        self.backlog.bytes()
    }

    /// Gives a sender its budget back for an early message that has been received or dropped.
    pub fn refund(&mut self, sender: PodIndex, data: &Bytes) {
        let cost = budget::cost(data.len());
        if sender == self.pod {
            self.budget.refunded(sender, cost);
        } else if let Some(bytes) = self.budget.owe(sender, cost) {
            self.send(sender, Body::Refund { bytes });
        }
    }
}
