//! One order for all of the process's NCCL work.
//!
//! NCCL demands that communicators which share GPUs run their work in the same order on all ranks.
//! So jobs are launched in the order of their calls, and each waits on the GPU for the one before.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{driver::Event, lock};

/// The unfinished jobs, each with the event at its end once it has been launched.
static UNFINISHED: Mutex<BTreeMap<u64, Option<Arc<Event>>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub struct Turn(u64);

impl Turn {
    pub fn take() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let mut jobs = lock(&UNFINISHED);
        let number = NEXT.fetch_add(1, Relaxed);
        jobs.insert(number, None);
        Self(number)
    }

    /// Whether all earlier jobs have ended.
    pub fn is_first(self) -> bool {
        lock(&UNFINISHED).range(..self.0).next().is_none()
    }

    /// Whether all earlier jobs have been launched.
    pub fn has_come(self) -> bool {
        lock(&UNFINISHED).range(..self.0).all(|(_, end)| end.is_some())
    }

    /// The end of the last earlier job that is still running.
    pub fn previous(self) -> Option<Arc<Event>> {
        lock(&UNFINISHED).range(..self.0).next_back()?.1.clone()
    }

    /// The job must keep the event until its turn has ended, so that ending it frees nothing.
    pub fn note_launch(self, end: &Arc<Event>) {
        lock(&UNFINISHED).entry(self.0).and_modify(|entry| *entry = Some(end.clone()));
    }

    pub fn end(self) {
        lock(&UNFINISHED).remove(&self.0);
    }
}
