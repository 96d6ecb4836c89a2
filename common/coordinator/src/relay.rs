//! Passes one sidecar's question to the others, and their answers back. None of it is read here.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use paceline_protocol::roster::{Announcement, PublicKey, Question};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// How much may be queued for one job. Further messages are dropped, and their pods seem silent.
const WAITING_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 256;

/// A message, and its share of `WAITING_BYTES`.
pub type Queued = (Announcement, OwnedSemaphorePermit);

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

    pub fn forget_closed(&self) {
        self.inboxes().retain(|_, inbox| !inbox.is_closed());
    }

    fn post(&self, inbox: &mpsc::UnboundedSender<Queued>, message: Announcement, bytes: usize) {
        if let Ok(room) = self.room.clone().try_acquire_many_owned((bytes + OVERHEAD_BYTES) as u32)
        {
            let _ = inbox.send((message, room));
        }
    }

    pub fn ask(&self, question: Question) {
        for (_, inbox) in self.inboxes().iter().filter(|(key, _)| **key != question.asker) {
            self.post(inbox, Announcement::Question(question), 0);
        }
    }

    pub fn answer(&self, Question { asker, id, .. }: Question, json: String) {
        if let Some(inbox) = self.inboxes().get(&asker) {
            let bytes = json.len();
            self.post(inbox, Announcement::Answer { id, json }, bytes);
        }
    }
}
