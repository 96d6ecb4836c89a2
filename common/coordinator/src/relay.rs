//! Passes one sidecar's question to the others, and their answers back. None of it is read here.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use paceline_protocol::roster::{Announcement, PublicKey, Question};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::line::serialise;

/// How much may be queued for one job. Further messages are dropped, and their pods seem silent.
const WAITING_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 64;

/// A line, and its share of `WAITING_BYTES`.
pub type Queued = (Arc<[u8]>, OwnedSemaphorePermit);

pub struct Relay {
    inboxes: Mutex<BTreeMap<PublicKey, mpsc::UnboundedSender<Queued>>>,
    room: Arc<Semaphore>,
}

impl Relay {
    pub fn new() -> Self {
        Self { inboxes: Mutex::default(), room: Arc::new(Semaphore::new(WAITING_BYTES)) }
    }

    fn inboxes(&self) -> MutexGuard<'_, BTreeMap<PublicKey, mpsc::UnboundedSender<Queued>>> {
        self.inboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, key: PublicKey) -> mpsc::UnboundedReceiver<Queued> {
        let (sender, inbox) = mpsc::unbounded_channel();
        self.inboxes().insert(key, sender);
        inbox
    }

    /// Forgets the sidecar's inbox, unless a newer stream has opened another.
    pub fn forget_closed(&self, key: PublicKey) {
        let mut inboxes = self.inboxes();
        if inboxes.get(&key).is_some_and(|inbox| inbox.is_closed()) {
            inboxes.remove(&key);
        }
    }

    fn post(&self, inbox: &mpsc::UnboundedSender<Queued>, line: Arc<[u8]>) {
        let bytes = (line.len() + OVERHEAD_BYTES) as u32;
        if let Ok(room) = self.room.clone().try_acquire_many_owned(bytes) {
            let _ = inbox.send((line, room));
        }
    }

    pub fn ask(&self, question: Question) {
        let line: Arc<[u8]> = serialise(&Announcement::Question(question)).into();
        for (_, inbox) in self.inboxes().iter().filter(|(key, _)| **key != question.asker) {
            self.post(inbox, line.clone());
        }
    }

    pub fn answer(&self, Question { asker, id, .. }: Question, json: String) {
        if let Some(inbox) = self.inboxes().get(&asker) {
            self.post(inbox, serialise(&Announcement::Answer { id, json }).into());
        }
    }
}
