//! Watches a local job to its end, and says how it went.

use std::{
    cell::Cell, collections::BTreeSet, process::ExitCode, rc::Rc, sync::Arc, time::Duration,
};

use paceline_coordinator::{Job, Outcome, Shape, Summary, View};
use paceline_core::PodIndex;
use paceline_protocol::insight::Finding;
use rustix::process::Signal;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::{
    losses::{Loss, Losses},
    pod::{Pod, Report, Site},
};
use crate::{
    children::{Children, Group},
    launcher::Order,
    output::say,
};

/// For the sidecars to tell the coordinator how their ranks have ended.
const LAST_REPORTS: Duration = Duration::from_secs(2);

pub struct Supervisor {
    shape: Shape,
    orders: Vec<mpsc::UnboundedSender<Order>>,
    reports: mpsc::UnboundedReceiver<(PodIndex, Report)>,
    views: watch::Receiver<Option<Arc<View>>>,
    stopping: Rc<Cell<bool>>,
    summary: Summary,
    /// The pods whose ranks have ended, with any sidecar that still runs.
    ended: Vec<Option<Group>>,
    failed: BTreeSet<PodIndex>,
    losses: Losses,
    signal: Option<Signal>,
    /// Each is told once.
    told: Vec<Finding>,
}

impl Supervisor {
    pub fn start(pods: Vec<Pod>, shape: Shape, job: &Arc<Job>, children: Children) -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        let site = Site { job: job.clone(), children, reports: sender, stopping: Rc::default() };
        let orders = pods.into_iter().map(|pod| pod.start(site.clone())).collect();
        Self {
            shape,
            orders,
            reports,
            views: job.watch(),
            stopping: site.stopping,
            summary: Summary::default(),
            ended: Vec::new(),
            failed: BTreeSet::new(),
            losses: Losses::default(),
            signal: None,
            told: Vec::new(),
        }
    }

    pub async fn watch(mut self, mut signals: mpsc::Receiver<Signal>) -> ExitCode {
        while self.ended.len() < self.orders.len() {
            tokio::select! {
                Some((index, report)) = self.reports.recv() => self.note(index, report),
                Ok(()) = self.views.changed() => self.follow_job(),
                Some(signal) = signals.recv() => {
                    // A second Ctrl-C does not wait.
                    self.order_all(Order::Forward(if self.signal.is_some() { Signal::KILL } else { signal }));
                    self.stop();
                    self.signal.get_or_insert(signal);
                }
            }
        }
        if !self.failed.is_empty() && self.signal.is_none() {
            let has_ended =
                |view: &Option<Arc<View>>| view.iter().all(|view| view.summary.outcome.is_some());
            drop(timeout(LAST_REPORTS, self.views.wait_for(has_ended)).await);
            self.follow_job();
        }
        // No peer needs anything more from them.
        self.ended.iter().flatten().for_each(|sidecar| sidecar.signal(Signal::KILL));
        self.conclude()
    }

    fn order_all(&self, order: Order) {
        // A pod that has ended has no ranks left to act on.
        self.orders.iter().for_each(|pod| _ = pod.send(order));
    }

    fn stop(&self) {
        self.stopping.set(true);
        self.order_all(Order::WindDown);
    }

    fn follow_job(&mut self) {
        let Some(view) = self.views.borrow_and_update().clone() else { return };
        let before = std::mem::replace(&mut self.summary, view.summary.clone());
        if let Some(stall) = view.summary.stall.as_ref().filter(|_| before.stall.is_none()) {
            say(format_args!("the job is stalled: {stall}"));
        }
        for finding in &view.summary.findings {
            if !self.told.iter().any(|told| told.is_like(finding)) {
                say(&finding.detail);
                self.told.push(finding.clone());
            }
        }
        // Pods that the coordinator cannot reach must end too.
        if view.summary.outcome.is_some() {
            self.stop();
        }
    }

    fn healthy(&self) -> u32 {
        let pods = (0..self.shape.pods).map(PodIndex).filter(|pod| !self.failed.contains(pod));
        self.shape.whole_units(pods).len() as u32
    }

    fn note(&mut self, index: PodIndex, report: Report) {
        let reason = match report {
            Report::Ended(sidecar) => return self.ended.push(sidecar),
            Report::Abandoned => return self.failed.extend([index]),
            Report::Replaced(reason) => {
                self.losses.forget(index);
                self.failed.remove(&index);
                return say(format_args!("pod {index} failed: {reason}; starting it again"));
            }
            Report::RankFailed(failure) => {
                let reason = format!("rank {} {}", failure.rank, failure.ending);
                self.losses.add(index, Loss::Rank(failure));
                reason
            }
            Report::PodFailed(reason) => {
                self.losses.add(index, Loss::Pod(format!("pod {index} failed first: {reason}")));
                reason
            }
        };
        if self.failed.insert(index)
            && self.healthy() >= self.shape.min_pods
            && !self.stopping.get()
        {
            let left = self.healthy();
            let pods = if left == 1 { "pod" } else { "pods" };
            say(format_args!("pod {index} failed: {reason}; the job may go on with {left} {pods}"));
        }
    }

    fn conclude(self) -> ExitCode {
        if let Some(signal) = self.signal {
            say(format_args!("stopped by signal {}", signal.as_raw()));
            return ExitCode::from(128 + signal.as_raw() as u8);
        }
        let verdict = match &self.summary.outcome {
            Some(Outcome::Complete) => return ExitCode::SUCCESS,
            None if self.healthy() >= self.shape.min_pods => return ExitCode::SUCCESS,
            None => None,
            Some(Outcome::Failed(verdict)) => Some(verdict),
        };
        let roster = self.summary.roster.as_ref();
        match self.losses.cause(|pod| roster.is_none_or(|roster| roster.member(pod).is_some())) {
            Some(Loss::Rank(failure)) => {
                say(&failure);
                return failure.exit_code();
            }
            Some(Loss::Pod(message)) => say(message),
            None => verdict.into_iter().for_each(say),
        }
        ExitCode::FAILURE
    }
}
