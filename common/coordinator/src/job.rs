//! One job's membership, shared among its connections and its owner.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use paceline_protocol::roster::Roster;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::{sleep, timeout_at},
};

use crate::{
    membership::{Membership, View},
    relay::Relay,
};

/// How many of a job's streams may be reading a long line.
const LONG_LINES: usize = 16;
/// A timer cannot make a shorter pause, so a small job makes none.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// How long to rest after a pass over a job's pods. A starved process rests for longer than
/// `usual`, so that such passes do not take the time that its streams need.
pub fn pause_after(pass: Duration, usual: Duration) -> Duration {
    (8 * pass).clamp(usual, 16 * usual)
}

/// Why a roster was not stored.
pub enum StoreError<E> {
    /// It can never be stored, so the job fails with this message.
    Unfit(String),
    /// It may or may not have been stored.
    Failed(E),
}

pub struct Job {
    membership: Mutex<Membership>,
    changed: Notify,
    pub(crate) relay: Relay,
    pub(crate) long_lines: Semaphore,
    /// `None` once this coordinator has let go of the job.
    view: watch::Sender<Option<Arc<View>>>,
}

impl Job {
    pub fn new(membership: Membership) -> Arc<Self> {
        let view = watch::Sender::new(Some(Arc::new(membership.view(Instant::now()))));
        Arc::new(Self {
            membership: Mutex::new(membership),
            changed: Notify::new(),
            relay: Relay::new(),
            long_lines: Semaphore::new(LONG_LINES),
            view,
        })
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Membership) -> T) -> T {
        self.changed.notify_one();
        self.with(change)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Membership) -> T) -> T {
        action(&mut self.membership.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn watch(&self) -> watch::Receiver<Option<Arc<View>>> {
        self.view.subscribe()
    }

    /// Makes the job's decisions, one round for all the changes since the last. No roster is
    /// announced before `store` has taken it, so two coordinators cannot both announce one epoch.
    ///
    /// When this returns or is dropped, the job's streams end. After an error the roster may or may
    /// not have been stored, so a new `Job` must start from what the store holds.
    pub async fn drive<E, F>(&self, mut store: impl FnMut(Arc<Roster>) -> F) -> E
    where
        F: Future<Output = Result<(), StoreError<E>>>,
    {
        let _ends_streams = EndsStreams(self);
        loop {
            let now = Instant::now();
            if let Some(roster) = self.with(|membership| membership.decide(now)) {
                match store(roster.clone()).await {
                    Ok(()) => self.with(|membership| membership.commit(roster, Instant::now())),
                    Err(StoreError::Unfit(cause)) => self.with(|membership| membership.fail(cause)),
                    Err(StoreError::Failed(error)) => return error,
                }
                continue;
            }
            let (view, deadline) =
                self.with(|membership| (membership.view(now), membership.next_deadline(now)));
            let view = Some(Arc::new(view));
            self.view.send_if_modified(|old| std::mem::replace(old, view) != *old);
            if let Some(roster) = self.with(Membership::take_milestone_to_store)
                && let Err(StoreError::Failed(error)) = store(roster).await
            {
                return error;
            }
            let pause =
                pause_after(now.elapsed(), self.with(|membership| membership.round_pause()));
            if pause >= SHORTEST_PAUSE {
                sleep(pause).await;
            }
            match deadline {
                Some(at) => drop(timeout_at(at.into(), self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }
}

struct EndsStreams<'a>(&'a Job);

impl Drop for EndsStreams<'_> {
    fn drop(&mut self) {
        self.0.view.send_replace(None);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use paceline_core::PodIndex;
    use paceline_protocol::{
        Epoch,
        roster::{Member, PublicKey, Report},
    };

    use super::*;
    use crate::{Outcome, Replacement, Shape};

    #[tokio::test]
    async fn a_roster_that_can_never_be_stored_fails_the_job_and_is_not_announced() {
        let replacement = Replacement::Never;
        let shape = Shape {
            pods: 1,
            ranks_per_pod: 1,
            min_pods: 1,
            unit_pods: 1,
            max_restarts: 0,
            replacement,
        };
        let (mut membership, key) = (Membership::new(shape, Epoch(0)), PublicKey([1; 32]));
        let (name, node, address) = ("a".into(), "n".into(), Ipv4Addr::LOCALHOST.into());
        let member = Member {
            index: PodIndex(0),
            name,
            node,
            zone: String::new(),
            address,
            ports: vec![1],
            key,
        };
        membership.register(member, Instant::now()).unwrap();
        membership.report(key, Report { awaits_start: true, ..Report::default() }, Instant::now());
        let job = Job::new(membership);
        let mut views = job.watch();
        let summary = tokio::select! {
            () = job.drive(|_| async { Err(StoreError::Unfit("too large".into())) }) => panic!("it let go"),
            summary = async {
                views.changed().await.unwrap();
                views.borrow().as_ref().unwrap().summary.clone()
            } => summary,
        };
        assert_eq!(summary.outcome, Some(Outcome::Failed("too large".into())));
        assert_eq!(summary.roster, None);
    }
}
