//! The engine's dealings with other pods: the frames that it sends, which pods it hears, and how
//! much data may be sent before its receiver has made the matching call.

pub mod budget;
pub mod contacts;
mod violation;

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch, GroupId,
    peer::{Body, Frame, GroupBody, Payload},
};

pub use self::violation::Violation;
use self::{
    budget::{Backlog, Budget, Reservation},
    contacts::Contacts,
};

pub struct Peers {
    pod: PodIndex,
    epoch: Epoch,
    contacts: Contacts,
    budget: Budget,
    backlog: Backlog,
    outgoing: VecDeque<(PodIndex, Frame)>,
}

impl Peers {
    pub fn new(peer_timeout: Duration) -> Self {
        Self {
            pod: PodIndex::default(),
            epoch: Epoch::default(),
            contacts: Contacts::new(peer_timeout),
            budget: Budget::default(),
            backlog: Backlog::default(),
            outgoing: VecDeque::new(),
        }
    }

    /// Enters an epoch of `pods` pods, in which this one has the index `pod`.
    pub fn begin_epoch(&mut self, epoch: Epoch, pod: PodIndex, pods: usize) {
        self.epoch = epoch;
        self.pod = pod;
        self.budget = Budget::new(pods);
        self.contacts.clear();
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

    pub fn send_in(&mut self, group: GroupId, to: PodIndex, body: GroupBody) {
        self.send(to, Body::Group(group, body));
    }

    pub fn send_with(&mut self, to: PodIndex, body: Body, payload: Payload) {
        self.contacts.add(to);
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
