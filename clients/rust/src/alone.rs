//! The world of one that a program gets outside a job. It needs no sidecar.

use std::{
    collections::VecDeque,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use bytes::Bytes;
use paceline_core::{ArraySpec, Rank, RankSet, Reduction};
use paceline_protocol::{
    Agreement, Epoch, GroupId, GroupInfo, Misfit, Operation, Reply, checkpoint,
};
use rustc_hash::FxHashMap;

use crate::{Error, ErrorKind, Result, entry::Entry};

/// Messages to oneself, and the receives that came before theirs.
#[derive(Default)]
struct Mailbox {
    messages: VecDeque<(ArraySpec, Bytes)>,
    receives: VecDeque<(u64, Option<ArraySpec>)>,
}

#[derive(Default)]
struct State {
    calls: FxHashMap<u64, Entry>,
    next_number: u64,
    mailboxes: FxHashMap<(GroupId, i64), Mailbox>,
    saved: FxHashMap<String, (ArraySpec, Vec<u8>)>,
}

#[derive(Default)]
pub struct Alone {
    state: Mutex<State>,
    delivered: Condvar,
}

impl Alone {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn submit(&self, group: &GroupInfo, operation: Operation, mut entry: Entry) -> Result<u64> {
        let mut state = self.lock();
        state.next_number += 1;
        let number = state.next_number;
        let input = entry.input.as_ref().map(|view| view.to_vec()).transpose()?.unwrap_or_default();
        let array = |array, data: Vec<u8>| {
            Some(Ok(Reply::Array { array, sender: None, data: Some(data.into()) }))
        };
        let communicator =
            |epoch, id| Some(Ok(Reply::Group(GroupInfo { epoch, id, size: 1, ..*group })));
        let mut mailbox = None;
        let result = match operation {
            Operation::Join | Operation::Regroup => {
                communicator(Epoch(group.epoch.0 + 1), GroupId::WORLD)
            }
            Operation::Split { color: Some(_), .. } | Operation::Form { .. } => {
                communicator(group.epoch, GroupId { base: number, part: None })
            }
            Operation::Barrier
            | Operation::Split { .. }
            | Operation::Broadcast { array: None, .. } => Some(Ok(Reply::Nothing)),
            Operation::Reduce { array: spec, method, to } => {
                let reduction = Reduction::new(spec.element.number()?, method, 1)?;
                let values = reduction.map(|reduction| reduction.finish(reduction.lift(&input)));
                array(to.output(&spec, Rank(0), 1).unwrap_or(spec), values.unwrap_or(input))
            }
            Operation::Broadcast { array: Some(spec), .. } => array(spec, input),
            Operation::Move { how, array: spec, out } => {
                let (how, template, shard) = how.divide(spec.as_ref(), out.as_ref());
                match how.resolve(&template.expect("the only rank has an array"), &[shard]) {
                    Ok(mut resolved) => array(
                        resolved.outputs.remove(0).expect("the only rank gets the result"),
                        input,
                    ),
                    Err(Misfit(_, cause)) => Some(Err(mismatch(cause))),
                }
            }
            Operation::Agree { flag } => {
                Some(Ok(Reply::Agreed(Agreement { agreed: flag, joiners: 0 })))
            }
            Operation::Save { key, array } => {
                state.saved.insert(key, (array, input));
                Some(Ok(Reply::Nothing))
            }
            Operation::Load { key, array: out } => match (state.saved.get(&key), out) {
                (None, _) => Some(Ok(Reply::Nothing)),
                (Some((spec, _)), Some(out)) if out != *spec => {
                    Some(Err(Error::usage(format!("out is {out}, but {key:?} holds {spec}"))))
                }
                (Some((spec, data)), _) => array(spec.clone(), data.clone()),
            },
            Operation::Checkpoint(checkpoint::Call::Zone) => Some(Ok(Reply::Nothing)),
            Operation::Checkpoint(_) => {
                Some(Err(Error::usage("checkpoints in memory need a job, which has sidecars")))
            }
            Operation::Send { array, tag, .. } => {
                let key = (group.id, tag);
                state.mailboxes.entry(key).or_default().messages.push_back((array, input.into()));
                mailbox = Some(key);
                Some(Ok(Reply::Nothing))
            }
            Operation::Recv { tag, array, .. } => {
                let key = (group.id, tag);
                state.mailboxes.entry(key).or_default().receives.push_back((number, array));
                mailbox = Some(key);
                None
            }
        };
        if let Some(result) = result {
            entry.finish(result);
        }
        state.calls.insert(number, entry);
        if let Some(key) = mailbox {
            state.deliver(key);
            self.delivered.notify_all();
        }
        Ok(number)
    }

    pub fn wait_for(&self, number: u64, patience: Duration, deadline: Instant) -> bool {
        let is_open = |state: &mut State| {
            state.calls.get(&number).is_some_and(|entry| entry.result.is_none())
        };
        let patience = patience.min(deadline.saturating_duration_since(Instant::now()));
        let (mut state, _) = self
            .delivered
            .wait_timeout_while(self.lock(), patience, is_open)
            .unwrap_or_else(PoisonError::into_inner);
        if Instant::now() >= deadline {
            let detail = "recv timed out: rank 0, the only one, sent no such message";
            state.give_up(number, Error::new(ErrorKind::Stall, RankSet::of(Rank(0)), detail));
        }
        !is_open(&mut state)
    }

    pub fn cancel(&self, number: u64) {
        self.lock().give_up(number, Error::usage("the call was cancelled"));
    }

    pub fn remove(&self, number: u64) -> Option<Entry> {
        self.lock().calls.remove(&number)
    }
}

impl State {
    fn deliver(&mut self, key: (GroupId, i64)) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        let pairs = mailbox.messages.len().min(mailbox.receives.len());
        for ((array, data), (number, out)) in
            mailbox.messages.drain(..pairs).zip(mailbox.receives.drain(..pairs))
        {
            let misfit = out
                .filter(|out| *out != array)
                .map(|out| mismatch(format!("out is {out}, but the message is {array}")));
            let reply = Reply::Array { array, sender: Some(Rank(0)), data: Some(data) };
            self.calls
                .entry(number)
                .and_modify(|entry| entry.finish(misfit.map_or(Ok(reply), Err)));
        }
        if mailbox.messages.is_empty() && mailbox.receives.is_empty() {
            self.mailboxes.remove(&key);
        }
    }

    fn give_up(&mut self, number: u64, error: Error) {
        if let Some(entry) = self.calls.get_mut(&number).filter(|entry| entry.result.is_none()) {
            entry.finish(Err(error));
            self.mailboxes
                .values_mut()
                .for_each(|mailbox| mailbox.receives.retain(|(other, _)| *other != number));
        }
    }
}

fn mismatch(cause: String) -> Error {
    Error::new(ErrorKind::Mismatch, RankSet::of(Rank(0)), cause)
}
