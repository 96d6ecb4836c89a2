//! `send` and `recv` within one group.
//!
//! A send goes to the receiver's pod as an envelope. There, envelopes and receives are matched in
//! order, by sender and tag. If the message is small and the budget allows it, the envelope carries
//! the data and the send ends at once (MPI's eager protocol). Any other send waits until its
//! envelope is accepted, and then runs as a transfer (MPI's rendezvous protocol).

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use paceline_core::{
    ArraySpec, PodIndex, Rank, Reduction,
    schedule::{self, PIPELINE_CHUNK_BYTES},
};
use paceline_protocol::{
    Fault, FaultKind, Operation, Reply, limits,
    peer::{Envelope, Flow, GroupBody, MessageId, wire_bytes},
};

use super::{departures::Departures, error::GroupError, members::Members};
use crate::{
    calls::{
        Clients, Open,
        links::Links,
        transfer::{Advance, Transfer},
    },
    peers::{
        Peers, Violation,
        budget::{self, Reservation},
    },
};

/// How many large messages from one pod move at a time. Later ones wait, and need no buffers.
const MOVING: usize = 4;

/// The envelopes and receives of one local rank that have not found their counterpart.
#[derive(Default)]
struct Unmatched {
    envelopes: VecDeque<(Envelope, Reservation)>,
    receives: VecDeque<Open>,
}

struct Moving {
    transfer: Transfer,
    /// The send, the receive, or both.
    calls: Vec<Open>,
    array: ArraySpec,
    ends: (Rank, Rank),
}

#[derive(Default)]
pub struct Mailbox {
    unmatched: BTreeMap<Rank, Unmatched>,
    next_id: u64,
    unaccepted: BTreeMap<MessageId, (Open, Rank)>,
    /// By sending pod: offers that have their receive, and wait for a turn to move.
    matched: BTreeMap<PodIndex, VecDeque<(Envelope, Open)>>,
    moving: BTreeMap<Flow, Moving>,
    /// Counts of messages by (sender, receiver). They show when the last message of a departed
    /// sender has arrived.
    sent: BTreeMap<(Rank, Rank), u64>,
    arrived: BTreeMap<(Rank, Rank), u64>,
}

fn wants(receive: &Open, envelope: &Envelope) -> bool {
    matches!(receive.call.operation, Operation::Recv { src, tag, .. }
        if tag == envelope.tag && src.is_none_or(|src| src == envelope.src))
}

/// The ranks that a receive could get its message from.
fn senders(members: &Members, receive: &Open) -> Vec<Rank> {
    match receive.call.operation {
        Operation::Recv { src: Some(src), .. } => vec![src],
        _ => (0..members.size()).map(Rank).filter(|rank| *rank != receive.rank).collect(),
    }
}

impl Mailbox {
    pub fn send(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        open: Open,
    ) -> Result<(), GroupError> {
        let Operation::Send { ref array, dst, tag } = open.call.operation else { unreachable!() };
        let id = MessageId(self.next_id);
        let to = members.placement.pod_of(dst);
        self.next_id += 1;
        *self.sent.entry((open.rank, dst)).or_default() += 1;
        let copy_if_affordable = |input: &[u8]| {
            let fits = peers.budget_mut().spend_on_message(to, budget::cost(input.len()));
            fits.then(|| Bytes::copy_from_slice(input))
        };
        let data = open.with_small_input(copy_if_affordable).flatten();
        let envelope = Envelope { id, src: open.rank, dst, tag, array: array.clone(), data };
        if envelope.data.is_some() {
            clients.finish(open, Ok(Reply::Nothing));
        } else {
            self.unaccepted.insert(id, (open, dst));
        }
        if to == members.pod {
            return self.take_envelope(clients, peers, members, to, envelope);
        }
        peers.send_in(members.id, to, GroupBody::Envelope(envelope));
        Ok(())
    }

    pub fn receive(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        open: Open,
    ) -> Result<(), GroupError> {
        let waiting = self.unmatched.entry(open.rank).or_default();
        let at = waiting.envelopes.iter().position(|(envelope, _)| wants(&open, envelope));
        match at.and_then(|at| waiting.envelopes.remove(at)) {
            Some((envelope, _)) => return self.pair(clients, peers, members, envelope, open),
            None => waiting.receives.push_back(open),
        }
        Ok(())
    }

    pub fn take_envelope(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        from: PodIndex,
        envelope: Envelope,
    ) -> Result<(), GroupError> {
        let lives_in = |rank, pod| members.placement.ranks_in(pod).contains(&rank);
        let bytes = envelope.array.bytes();
        let sound = lives_in(envelope.src, from)
            && lives_in(envelope.dst, members.pod)
            && envelope.array.check().is_ok()
            && envelope
                .data
                .as_ref()
                .is_none_or(|data| data.len() as u64 == bytes && bytes <= limits::INLINE_BYTES);
        if !sound {
            return Err(Violation(from, "an invalid message envelope").into());
        }
        *self.arrived.entry((envelope.src, envelope.dst)).or_default() += 1;
        let waiting = self.unmatched.entry(envelope.dst).or_default();
        let at = waiting.receives.iter().position(|receive| wants(receive, &envelope));
        match at.and_then(|at| waiting.receives.remove(at)) {
            Some(receive) => return self.pair(clients, peers, members, envelope, receive),
            None => {
                let reservation = peers.reserve(from, wire_bytes(&envelope))?;
                waiting.envelopes.push_back((envelope, reservation));
            }
        }
        Ok(())
    }

    fn pair(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        envelope: Envelope,
        receive: Open,
    ) -> Result<(), GroupError> {
        let Envelope { src, dst, tag, ref array, ref data, .. } = envelope;
        let from = members.placement.pod_of(src);
        if let Some(data) = data {
            peers.refund(from, data);
        }
        if receive.call.operation.array().is_some_and(|out| out != array) {
            let [sender, receiver] =
                [src, dst].map(|rank| members.roster.describe(&members.to_world([rank])));
            let sent = Operation::Send { array: array.clone(), dst, tag };
            let wanted = &receive.call.operation;
            let detail = format!(
                "a message in {} does not fit its receive\n  {sender}: {sent}\n  {receiver}: {wanted}",
                members.name()
            );
            let fault = Fault::new(FaultKind::Mismatch, members.to_world([src, dst]), detail);
            clients.finish(receive, Err(fault.clone()));
            return Err(GroupError::SeenHere(fault));
        }
        if let Some(data) = data {
            clients.finish_whole(receive, array, Some(src), data);
            return Ok(());
        }
        self.matched.entry(from).or_default().push_back((envelope, receive));
        self.accept_next(clients, peers, members, from)
    }

    fn accept_next(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        from: PodIndex,
    ) -> Result<(), GroupError> {
        let flows = Flow::Message(from, MessageId(0))..=Flow::Message(from, MessageId(u64::MAX));
        let incoming = |(_, moving): &(_, &Moving)| members.is_local(moving.ends.1);
        if self.moving.range(flows).filter(incoming).count() >= MOVING {
            return Ok(());
        }
        let next = self.matched.get_mut(&from).and_then(VecDeque::pop_front);
        let Some((Envelope { id, src, dst, array, .. }, mut receive)) = next else { return Ok(()) };
        clients.expect_output(&mut receive, &array);
        let mut calls = vec![receive];
        if from != members.pod {
            peers.send_in(members.id, from, GroupBody::Accept(id));
        } else if let Some((send, _)) = self.unaccepted.remove(&id) {
            calls.push(send);
        } else {
            let fault =
                Fault::new(FaultKind::PeerLost, members.to_world([src]), "the send was given up");
            clients.fail_all(calls, &fault);
            return self.accept_next(clients, peers, members, from);
        }
        self.start(peers, members, id, calls, array, (src, dst))
    }

    pub fn accepted(
        &mut self,
        peers: &Peers,
        members: &Members,
        from: PodIndex,
        id: MessageId,
    ) -> Result<(), GroupError> {
        if self.unaccepted.get(&id).is_some_and(|(_, dst)| members.placement.pod_of(*dst) == from)
            && let Some((send, dst)) = self.unaccepted.remove(&id)
            && let Some(array) = send.call.operation.array().cloned()
        {
            let ends = (send.rank, dst);
            self.start(peers, members, id, vec![send], array, ends)?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        peers: &Peers,
        members: &Members,
        id: MessageId,
        calls: Vec<Open>,
        array: ArraySpec,
        ends: (Rank, Rank),
    ) -> Result<(), GroupError> {
        let from = members.placement.pod_of(ends.0);
        let flow = Flow::Message(from, id);
        let steps = schedule::message(
            &members.placement,
            members.pod,
            ends,
            array.bytes(),
            PIPELINE_CHUNK_BYTES,
        );
        let lanes = members.placement.lanes();
        let links =
            Links::default().with_window(peers.windows.to(members.placement.pod_of(ends.1)));
        let transfer =
            Transfer::new(members.id, flow, Reduction::BYTES, steps.into(), lanes, links);
        let Some(twin) = self.moving.insert(flow, Moving { transfer, calls, array, ends }) else {
            return Ok(());
        };
        // The displaced calls must stay in the mailbox, so that the abort ends them too.
        self.moving.entry(flow).and_modify(|moving| moving.calls.extend(twin.calls));
        Err(Violation(from, "two messages with the same number").into())
    }

    pub fn transfer(&mut self, flow: Flow) -> Option<&mut Transfer> {
        self.moving.get_mut(&flow).map(|moving| &mut moving.transfer)
    }

    pub fn is_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Returns true if any message moved.
    pub fn advance(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
    ) -> Result<bool, GroupError> {
        let mut moved = false;
        let mut done = Vec::new();
        for (flow, moving) in &mut self.moving {
            let advance = moving.transfer.advance(clients, peers, &mut moving.calls)?;
            moved |= advance != Advance::Blocked;
            if advance == Advance::Done {
                done.push(*flow);
            }
        }
        for flow in done {
            if let Some(Moving { calls, array, ends, .. }) = self.moving.remove(&flow) {
                calls
                    .into_iter()
                    .for_each(|open| clients.finish_written(open, &array, Some(ends.0)));
                self.accept_next(clients, peers, members, members.placement.pod_of(ends.0))?;
            }
        }
        Ok(moved)
    }

    /// Fails the sends and receives whose counterpart a departed rank will never make.
    pub fn review(&mut self, clients: &mut Clients, members: &Members, departures: &Departures) {
        let what = |open: &Open| format!("the other half of {}", open.call.operation);
        for (_, (send, dst)) in
            self.unaccepted.extract_if(.., |_, (_, dst)| departures.contains(*dst))
        {
            let fault = departures.fault(members, [dst].into_iter(), &what(&send));
            clients.finish(send, Err(fault));
        }
        for (&dst, waiting) in &mut self.unmatched {
            let exhausted = |src: &Rank| {
                let arrived = self.arrived.get(&(*src, dst)).copied().unwrap_or(0);
                departures.total_sent(*src, dst).is_some_and(|sent| arrived >= sent)
            };
            for receive in std::mem::take(&mut waiting.receives) {
                let senders = senders(members, &receive);
                if !senders.is_empty() && senders.iter().all(exhausted) {
                    let fault = departures.fault(members, senders.into_iter(), &what(&receive));
                    clients.finish(receive, Err(fault));
                } else {
                    waiting.receives.push_back(receive);
                }
            }
        }
    }

    pub fn sent_by(&self, src: Rank) -> Vec<(Rank, u64)> {
        self.sent
            .range((src, Rank(0))..=(src, Rank(u32::MAX)))
            .map(|((_, dst), count)| (*dst, *count))
            .collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Open> {
        (self.unmatched.values().flat_map(|waiting| &waiting.receives))
            .chain(self.unaccepted.values().map(|(send, _)| send))
            .chain(self.matched.values().flatten().map(|(_, receive)| receive))
            .chain(self.moving.values().flat_map(|moving| &moving.calls))
    }

    /// Returns the error of a send or a receive that has timed out, if there is one.
    pub fn stall(&self, clients: &Clients, members: &Members) -> Option<Fault> {
        let late = |open: &Open| open.deadline <= clients.now();
        let mut receives = self.unmatched.values().flat_map(|waiting| &waiting.receives);
        let (open, ranks, cause) = if let Some(receive) = receives.find(|open| late(open)) {
            (receive, senders(members, receive), "sent no such message")
        } else if let Some((send, dst)) = self.unaccepted.values().find(|(send, _)| late(send)) {
            (send, vec![*dst], "has not started to receive it")
        } else if let Some((envelope, receive)) =
            self.matched.values().flatten().find(|(_, open)| late(open))
        {
            (receive, vec![envelope.src], "is still sending earlier messages")
        } else {
            let (moving, open) = (self.moving.values())
                .find_map(|moving| Some((moving, moving.calls.iter().find(|open| late(open))?)))?;
            let other = if open.rank == moving.ends.0 { moving.ends.1 } else { moving.ends.0 };
            let stopped = moving.calls.iter().find(|open| clients.has_stopped(open));
            (open, vec![stopped.map_or(other, |open| open.rank)], "has not moved all of its data")
        };
        let mut unreceived =
            self.unmatched.get(&open.rank).into_iter().flat_map(|waiting| &waiting.envelopes);
        let hint = (unreceived.find(|(envelope, _)| ranks.contains(&envelope.src))).map_or(
            String::new(),
            |(envelope, _)| {
                format!("; a message from there with tag {} has not been received", envelope.tag)
            },
        );
        let caller = members.to_world([open.rank]);
        let at_fault = members.to_world(ranks);
        let detail = format!(
            "{} by {caller} in {} timed out after {:?}: {} {cause}{hint}",
            open.call.operation,
            members.name(),
            open.timeout,
            if at_fault.is_empty() { "it".into() } else { members.roster.describe(&at_fault) },
        );
        Some(Fault::new(FaultKind::Stall, at_fault, detail))
    }

    /// Ends every call, and drops the messages that nobody will receive.
    pub fn fail(
        &mut self,
        clients: &mut Clients,
        peers: &mut Peers,
        members: &Members,
        fault: &Fault,
    ) {
        let mut calls: Vec<Open> =
            std::mem::take(&mut self.unaccepted).into_values().map(|(send, _)| send).collect();
        calls.extend(
            std::mem::take(&mut self.matched).into_values().flatten().map(|(_, receive)| receive),
        );
        for waiting in std::mem::take(&mut self.unmatched).into_values() {
            calls.extend(waiting.receives);
            for (envelope, _) in waiting.envelopes {
                if let Some(data) = &envelope.data {
                    peers.refund(members.placement.pod_of(envelope.src), data);
                }
            }
        }
        for moving in std::mem::take(&mut self.moving).into_values() {
            calls.extend(moving.calls);
        }
        clients.fail_all(calls, fault);
    }
}
