//! `send` and `recv` within one group.
//!
//! A send becomes an offer to the receiver's pod, where offers and receives match by sender and
//! tag, in order. A small offer carries its data if the budget allows, and its send ends at once.
//! Any other waits until it is accepted, and then runs as a transfer.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use bytes::Bytes;
use paceline_core::{
    ArraySpec, PodIndex, Rank, Reduction,
    schedule::{self, PIPELINE_TILE_BYTES},
};
use paceline_protocol::{
    Fault, FaultKind, Operation, Reply, limits,
    peer::{Flow, GroupBody, MessageId, Offer, wire_bytes},
};

use super::{Members, departures::Departures};
use crate::{
    budget::{self, Held},
    call::Open,
    context::{Breach, Context, Trouble},
    transfer::{Advance, Inbox, Transfer},
};

/// Large messages from one pod that move at a time. Later ones wait, and hold no buffers.
const MOVING: usize = 4;

/// What waits at one local rank.
#[derive(Default)]
struct Slot {
    offers: VecDeque<(Offer, Held)>,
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
    slots: BTreeMap<Rank, Slot>,
    next_id: u64,
    unaccepted: BTreeMap<MessageId, (Open, Rank)>,
    /// By sending pod: offers that have their receive, and wait for a turn to move.
    matched: BTreeMap<PodIndex, VecDeque<(Offer, Open)>>,
    moving: BTreeMap<Flow, Moving>,
    /// Messages by (sender, receiver), which tell when a departed sender has nothing more to come.
    sent: BTreeMap<(Rank, Rank), u64>,
    arrived: BTreeMap<(Rank, Rank), u64>,
}

fn wants(receive: &Open, offer: &Offer) -> bool {
    matches!(receive.call.operation, Operation::Recv { src, tag, .. }
        if tag == offer.tag && src.is_none_or(|src| src == offer.src))
}

/// The ranks that a receive could get its message from.
fn senders(members: &Members, receive: &Open) -> Vec<Rank> {
    match receive.call.operation {
        Operation::Recv { src: Some(src), .. } => vec![src],
        _ => (0..members.size()).map(Rank).filter(|rank| *rank != receive.rank).collect(),
    }
}

impl Mailbox {
    pub fn send(&mut self, cx: &mut Context, members: &Members, open: Open) -> Result<(), Trouble> {
        let Operation::Send { ref array, dst, tag } = open.call.operation else { unreachable!() };
        let (id, to) = (MessageId(self.next_id), members.placement.pod_of(dst));
        self.next_id += 1;
        *self.sent.entry((open.rank, dst)).or_default() += 1;
        let affordable = |input: &&[u8]| cx.budget.spend_on_message(to, budget::cost(input.len()));
        let data = open.small_input().filter(affordable).map(Bytes::copy_from_slice);
        let offer = Offer { id, src: open.rank, dst, tag, array: array.clone(), data };
        if offer.data.is_some() {
            cx.finish(open, Ok(Reply::Nothing));
        } else {
            self.unaccepted.insert(id, (open, dst));
        }
        if to == cx.pod {
            return self.offered(cx, members, to, offer);
        }
        cx.send_in(members.id, to, GroupBody::Offer(offer));
        Ok(())
    }

    pub fn receive(
        &mut self,
        cx: &mut Context,
        members: &Members,
        open: Open,
    ) -> Result<(), Trouble> {
        let slot = self.slots.entry(open.rank).or_default();
        let at = slot.offers.iter().position(|(offer, _)| wants(&open, offer));
        match at.and_then(|at| slot.offers.remove(at)) {
            Some((offer, _)) => return self.pair(cx, members, offer, open),
            None => slot.receives.push_back(open),
        }
        Ok(())
    }

    pub fn offered(
        &mut self,
        cx: &mut Context,
        members: &Members,
        from: PodIndex,
        offer: Offer,
    ) -> Result<(), Trouble> {
        let lives_in = |rank, pod| members.placement.ranks_in(pod).contains(&rank);
        let bytes = offer.array.bytes();
        let sound = lives_in(offer.src, from)
            && lives_in(offer.dst, cx.pod)
            && offer.array.check().is_ok()
            && offer
                .data
                .as_ref()
                .is_none_or(|data| data.len() as u64 == bytes && bytes <= limits::INLINE_BYTES);
        if !sound {
            return Err(Breach(from, "a message that makes no sense").into());
        }
        *self.arrived.entry((offer.src, offer.dst)).or_default() += 1;
        let slot = self.slots.entry(offer.dst).or_default();
        let at = slot.receives.iter().position(|receive| wants(receive, &offer));
        match at.and_then(|at| slot.receives.remove(at)) {
            Some(receive) => return self.pair(cx, members, offer, receive),
            None => {
                let held = cx.hold(from, wire_bytes(&offer))?;
                slot.offers.push_back((offer, held));
            }
        }
        Ok(())
    }

    fn pair(
        &mut self,
        cx: &mut Context,
        members: &Members,
        offer: Offer,
        receive: Open,
    ) -> Result<(), Trouble> {
        let Offer { src, dst, tag, ref array, ref data, .. } = offer;
        let from = members.placement.pod_of(src);
        data.iter().for_each(|data| cx.refund(from, data));
        if receive.call.operation.array().is_some_and(|out| out != array) {
            let [sender, receiver] =
                [src, dst].map(|rank| members.roster.describe(&members.to_world([rank])));
            let (sent, wanted) =
                (Operation::Send { array: array.clone(), dst, tag }, &receive.call.operation);
            let detail = format!(
                "a message in {} does not fit its receive\n  {sender}: {sent}\n  {receiver}: {wanted}",
                members.name()
            );
            let fault = Fault::new(FaultKind::Mismatch, members.to_world([src, dst]), detail);
            cx.finish(receive, Err(fault.clone()));
            return Err(Trouble::News(fault));
        }
        if let Some(data) = data {
            cx.finish_whole(receive, array, Some(src), data);
            return Ok(());
        }
        self.matched.entry(from).or_default().push_back((offer, receive));
        self.accept_next(cx, members, from)
    }

    fn accept_next(
        &mut self,
        cx: &mut Context,
        members: &Members,
        from: PodIndex,
    ) -> Result<(), Trouble> {
        let flows = Flow::Message(from, MessageId(0))..=Flow::Message(from, MessageId(u64::MAX));
        let incoming =
            |(_, moving): &(_, &Moving)| members.placement.pod_of(moving.ends.1) == cx.pod;
        if self.moving.range(flows).filter(incoming).count() >= MOVING {
            return Ok(());
        }
        let next = self.matched.get_mut(&from).and_then(VecDeque::pop_front);
        let Some((Offer { id, src, dst, array, .. }, mut receive)) = next else { return Ok(()) };
        cx.expect_output(&mut receive, &array);
        let mut calls = vec![receive];
        if from != cx.pod {
            cx.send_in(members.id, from, GroupBody::Accept(id));
        } else if let Some((send, _)) = self.unaccepted.remove(&id) {
            calls.push(send);
        } else {
            let fault =
                Fault::new(FaultKind::PeerLost, members.to_world([src]), "the send was given up");
            calls.into_iter().for_each(|open| cx.finish(open, Err(fault.clone())));
            return self.accept_next(cx, members, from);
        }
        self.start(cx, members, id, calls, array, (src, dst))
    }

    pub fn accepted(
        &mut self,
        cx: &mut Context,
        members: &Members,
        from: PodIndex,
        id: MessageId,
    ) -> Result<(), Trouble> {
        if self.unaccepted.get(&id).is_some_and(|(_, dst)| members.placement.pod_of(*dst) == from)
            && let Some((send, dst)) = self.unaccepted.remove(&id)
            && let Some(array) = send.call.operation.array().cloned()
        {
            let ends = (send.rank, dst);
            self.start(cx, members, id, vec![send], array, ends)?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        cx: &mut Context,
        members: &Members,
        id: MessageId,
        calls: Vec<Open>,
        array: ArraySpec,
        ends: (Rank, Rank),
    ) -> Result<(), Trouble> {
        let from = members.placement.pod_of(ends.0);
        let flow = Flow::Message(from, id);
        let steps =
            schedule::message(&members.placement, cx.pod, ends, array.bytes(), PIPELINE_TILE_BYTES);
        let transfer = Transfer::new(members.id, flow, Reduction::BYTES, steps, Inbox::default());
        let Some(twin) = self.moving.insert(flow, Moving { transfer, calls, array, ends }) else {
            return Ok(());
        };
        // Keeps the displaced calls where the verdict will find them.
        self.moving.entry(flow).and_modify(|moving| moving.calls.extend(twin.calls));
        Err(Breach(from, "two messages with one number").into())
    }

    pub fn transfer(&mut self, flow: Flow) -> Option<&mut Transfer> {
        self.moving.get_mut(&flow).map(|moving| &mut moving.transfer)
    }

    pub fn is_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Returns true if any message moved.
    pub fn advance(&mut self, cx: &mut Context, members: &Members) -> Result<bool, Trouble> {
        let mut moved = false;
        let mut done = Vec::new();
        for (flow, moving) in &mut self.moving {
            let advance = moving.transfer.advance(cx, &mut moving.calls)?;
            moved |= advance != Advance::Blocked;
            done.extend((advance == Advance::Done).then_some(*flow));
        }
        for flow in done {
            if let Some(Moving { calls, array, ends, .. }) = self.moving.remove(&flow) {
                calls.into_iter().for_each(|open| cx.finish_written(open, &array, Some(ends.0)));
                self.accept_next(cx, members, members.placement.pod_of(ends.0))?;
            }
        }
        Ok(moved)
    }

    /// Fails the sends and receives whose other half will never be made.
    pub fn review(&mut self, cx: &mut Context, members: &Members, departures: &Departures) {
        let what = |open: &Open| format!("the other half of {}", open.call.operation);
        for (_, (send, dst)) in
            self.unaccepted.extract_if(.., |_, (_, dst)| departures.contains(*dst))
        {
            let fault = departures.fault(members, [dst].into_iter(), &what(&send));
            cx.finish(send, Err(fault));
        }
        for (&dst, slot) in &mut self.slots {
            let exhausted = |src: &Rank| {
                let arrived = self.arrived.get(&(*src, dst)).copied().unwrap_or(0);
                departures.total_sent(*src, dst).is_some_and(|sent| arrived >= sent)
            };
            for receive in std::mem::take(&mut slot.receives) {
                let senders = senders(members, &receive);
                if !senders.is_empty() && senders.iter().all(exhausted) {
                    let fault = departures.fault(members, senders.into_iter(), &what(&receive));
                    cx.finish(receive, Err(fault));
                } else {
                    slot.receives.push_back(receive);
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
        (self.slots.values().flat_map(|slot| &slot.receives))
            .chain(self.unaccepted.values().map(|(send, _)| send))
            .chain(self.matched.values().flatten().map(|(_, receive)| receive))
            .chain(self.moving.values().flat_map(|moving| &moving.calls))
    }

    /// The verdict on a send or a receive whose time is up.
    pub fn stall(&self, cx: &Context, members: &Members, now: Instant) -> Option<Fault> {
        let late = |open: &Open| open.deadline <= now;
        let mut receives = self.slots.values().flat_map(|slot| &slot.receives);
        let (open, ranks, cause) = if let Some(receive) = receives.find(|open| late(open)) {
            (receive, senders(members, receive), "sent no such message")
        } else if let Some((send, dst)) = self.unaccepted.values().find(|(send, _)| late(send)) {
            (send, vec![*dst], "has not started to receive it")
        } else if let Some((offer, receive)) =
            self.matched.values().flatten().find(|(_, open)| late(open))
        {
            (receive, vec![offer.src], "is still sending earlier messages")
        } else {
            let (moving, open) = (self.moving.values())
                .find_map(|moving| Some((moving, moving.calls.iter().find(|open| late(open))?)))?;
            let other = if open.rank == moving.ends.0 { moving.ends.1 } else { moving.ends.0 };
            let stopped = moving.calls.iter().find(|open| cx.has_stopped(open));
            (open, vec![stopped.map_or(other, |open| open.rank)], "has not moved all of its data")
        };
        let mut unreceived = self.slots.get(&open.rank).into_iter().flat_map(|slot| &slot.offers);
        let hint = (unreceived.find(|(offer, _)| ranks.contains(&offer.src))).map_or(
            String::new(),
            |(offer, _)| {
                format!("; a message from there with tag {} has not been received", offer.tag)
            },
        );
        let (caller, at_fault) = (members.to_world([open.rank]), members.to_world(ranks));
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
    pub fn fail(&mut self, cx: &mut Context, members: &Members, fault: &Fault) {
        let mut calls: Vec<Open> =
            std::mem::take(&mut self.unaccepted).into_values().map(|(send, _)| send).collect();
        calls.extend(
            std::mem::take(&mut self.matched).into_values().flatten().map(|(_, receive)| receive),
        );
        for slot in std::mem::take(&mut self.slots).into_values() {
            calls.extend(slot.receives);
            for (offer, _) in slot.offers {
                offer
                    .data
                    .iter()
                    .for_each(|data| cx.refund(members.placement.pod_of(offer.src), data));
            }
        }
        for moving in std::mem::take(&mut self.moving).into_values() {
            calls.extend(moving.calls);
        }
        calls.into_iter().for_each(|open| cx.finish(open, Err(fault.clone())));
    }
}
