//! Collects the state or the recent calls of all pods, through the coordinator.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use paceline_protocol::{
    insight::{self, Finding, FindingKind, PodState, PodTrace, Status, Trace},
    limits,
    roster::{Message, Pace, Topic},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::{Instant, sleep, timeout_at},
};

use super::diagnosis::diagnose;
use crate::{
    command::{Command, Snapshot},
    queue::Sender,
};

/// How long the other pods have to answer. All their answers pass through one stream.
const PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_PER_POD: Duration = Duration::from_millis(1);
const SURVEYS: usize = 4;
/// Leaves room for the message around it.
const ANSWER_BYTES: usize = limits::REPORT_BYTES - 1024;
/// The traces of all pods together. The coordinator can queue twice as much.
const ALL_TRACES_BYTES: usize = 32 << 20;
/// The time between the first pod's periodic surveys, for every 64 pods of the job.
const WATCH_PERIOD: Duration = Duration::from_secs(5);

pub struct Insight {
    event_loop: Sender<Command>,
    /// For the coordinator.
    messages: mpsc::Sender<Message>,
    surveys: Mutex<Surveys>,
    turns: Semaphore,
    /// The result of the last periodic survey, if this is the first pod.
    pub watched: Mutex<Status>,
}

#[derive(Default)]
struct Surveys {
    last_id: u64,
    /// Where the answers to each unfinished survey go.
    open: BTreeMap<u64, mpsc::Sender<String>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Insight {
    pub fn new(event_loop: Sender<Command>) -> (Arc<Self>, mpsc::Receiver<Message>) {
        let (messages, outbox) = mpsc::channel(SURVEYS + 1);
        let insight = Self {
            event_loop,
            messages,
            surveys: Mutex::default(),
            turns: Semaphore::new(SURVEYS),
            watched: Mutex::default(),
        };
        (Arc::new(insight), outbox)
    }

    pub async fn snapshot(&self) -> Snapshot {
        let (sender, answer) = oneshot::channel();
        self.event_loop.send(Command::Inspect(sender));
        answer.await.unwrap_or_default()
    }

    /// At most `most` calls of each rank.
    async fn own_trace(&self, most: usize) -> PodTrace {
        let (sender, answer) = oneshot::channel();
        self.event_loop.send(Command::Trace(most, sender));
        answer.await.unwrap_or_default()
    }

    /// As JSON, cut down until it fits into a line, where it is quoted once more, and into the
    /// share of one of `pods` pods.
    pub async fn trace_to_send(&self, mut most: usize, pods: usize) -> serde_json::Result<String> {
        let room_bytes = ANSWER_BYTES.min(ALL_TRACES_BYTES / pods);
        loop {
            let trace = self.own_trace(most).await;
            let json = serde_json::to_string(&trace)?;
            if most == 0 || serde_json::to_string(&json)?.len() < room_bytes {
                return Ok(json);
            }
            most = most.min(trace.calls.len()) / 2;
        }
    }

    pub async fn answer(&self, topic: Topic, pods: usize) -> serde_json::Result<String> {
        match topic {
            Topic::State => serde_json::to_string(&self.snapshot().await.state),
            Topic::Trace => self.trace_to_send(usize::MAX, pods).await,
        }
    }

    pub fn hear(&self, id: u64, json: String) {
        if let Some(survey) = lock(&self.surveys).open.get(&id) {
            let _ = survey.try_send(json);
        }
    }

    /// The answers of up to `others` pods for which `counts` holds.
    async fn survey<T: DeserializeOwned>(
        &self,
        topic: Topic,
        others: usize,
        counts: impl Fn(&T) -> bool,
    ) -> Vec<T> {
        let _turn = self.turns.acquire().await;
        let (sender, mut inbox) = mpsc::channel(2 * others + 1);
        let id = {
            let Surveys { last_id, open } = &mut *lock(&self.surveys);
            open.retain(|_, survey| !survey.is_closed());
            *last_id += 1;
            open.insert(*last_id, sender);
            *last_id
        };
        let mut answers = Vec::new();
        let deadline = Instant::now() + PATIENCE + PATIENCE_PER_POD * others as u32;
        if others > 0 && self.messages.try_send(Message::Ask { id, topic }).is_ok() {
            while answers.len() < others
                && let Ok(Some(json)) = timeout_at(deadline, inbox.recv()).await
            {
                answers.extend(serde_json::from_str(&json).ok().filter(&counts));
            }
        }
        answers
    }

    pub async fn status(&self) -> Status {
        let Snapshot { state, roster, .. } = self.snapshot().await;
        let Some(roster) = roster else {
            return Status { version: insight::VERSION, ..Status::default() };
        };
        let is_member = |pod: &PodState| pod.pod.is_some() && pod.epoch == roster.epoch;
        let others = roster.members.len() - usize::from(is_member(&state));
        let mut pods = self.survey(Topic::State, others, is_member).await;
        pods.extend(Some(state).filter(is_member));
        diagnose(&roster, pods)
    }

    pub async fn trace(&self) -> Trace {
        let others = self.snapshot().await.roster.map_or(0, |roster| roster.members.len() - 1);
        let mut pods =
            self.survey(Topic::Trace, others, |pod: &PodTrace| !pod.name.is_empty()).await;
        let silent_pods = others - pods.len();
        pods.push(self.own_trace(usize::MAX).await);
        Trace { version: insight::VERSION, pods, silent_pods }
    }

    /// Surveys the job periodically, if this is the first pod and its ranks are making calls.
    pub async fn watch(self: Arc<Self>) {
        let mut period = WATCH_PERIOD;
        let mut calls = 0u64;
        // The epoch and the time of the last look.
        let mut last = None;
        loop {
            sleep(period).await;
            let Snapshot { state, roster: Some(roster), totals, .. } = self.snapshot().await else {
                continue;
            };
            period = WATCH_PERIOD * roster.members.len().div_ceil(64).max(1) as u32;
            let before =
                std::mem::replace(&mut calls, totals.iter().map(|totals| totals.calls).sum());
            let is_first =
                state.pod.is_some() && state.pod == roster.members.first().map(|pod| pod.index);
            let now = Instant::now();
            let last = last.replace((roster.epoch, now));
            let pace = last.filter(|(epoch, _)| is_first && *epoch == roster.epoch).map(
                |(epoch, then)| Pace {
                    epoch,
                    calls: calls.saturating_sub(before).try_into().unwrap_or(u32::MAX),
                    ms: (now - then).as_millis().try_into().unwrap_or(u32::MAX),
                },
            );
            let status =
                if is_first && calls != before { self.status().await } else { Status::default() };
            let slows = |finding: &&Finding| {
                matches!(
                    finding.kind,
                    FindingKind::Straggler | FindingKind::SlowLink | FindingKind::LossyLink
                )
            };
            let findings: Vec<_> = status.findings.iter().filter(slows).cloned().collect();
            if is_first {
                // If this is dropped, the next survey tells the same.
                let _ = self.messages.try_send(Message::Findings { findings, pace });
            }
            *lock(&self.watched) = status;
        }
    }
}
