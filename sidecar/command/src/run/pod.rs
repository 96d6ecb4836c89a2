//! One pod of a local job: a sidecar process, and a launcher for its ranks.

use std::{
    cell::Cell, collections::BTreeSet, ffi::OsString, pin::pin, process::Stdio, rc::Rc, sync::Arc,
};

use paceline_coordinator::Job;
use paceline_core::PodIndex;
use paceline_protocol::roster::{Closing, PublicKey};
use rustix::process::Signal;
use tokio::sync::mpsc;

use crate::{
    children::{Children, Group},
    failure::Failure,
    launcher::{Conclusion, Launcher, Order},
};

pub enum Report {
    RankFailed(Failure),
    /// The pod is lost for another reason, which completes "pod 2 failed: ...".
    PodFailed(String),
    /// The job has failed, or has given it up.
    Abandoned,
    /// It starts again with a new sidecar, for this reason, and its failures no longer count.
    Replaced(String),
    /// Its ranks have all ended. The sidecar answers for them until the job ends.
    Ended(Option<Group>),
}

pub struct Pod {
    pub index: PodIndex,
    pub sidecar: Vec<OsString>,
    pub launcher: Launcher,
}

/// What all pods of a job share.
#[derive(Clone)]
pub struct Site {
    pub job: Arc<Job>,
    pub children: Children,
    pub reports: mpsc::UnboundedSender<(PodIndex, Report)>,
    pub stopping: Rc<Cell<bool>>,
}

impl Pod {
    pub fn start(self, site: Site) -> mpsc::UnboundedSender<Order> {
        let (sender, orders) = mpsc::unbounded_channel();
        let own = sender.clone();
        tokio::task::spawn_local(async move {
            let sidecar = self.live(&site, &own, orders).await;
            self.report(&site, Report::Ended(sidecar));
        });
        sender
    }

    fn report(&self, site: &Site, report: Report) {
        let _ = site.reports.send((self.index, report));
    }

    async fn live(
        &self,
        site: &Site,
        own: &mpsc::UnboundedSender<Order>,
        mut orders: mpsc::UnboundedReceiver<Order>,
    ) -> Option<Group> {
        let mut given_up = BTreeSet::new();
        loop {
            let spawned = site.children.spawn(&self.sidecar, &[], Stdio::null(), None);
            let unstarted = |error: &_| {
                _ = self.lose(site, format!("cannot start {:?}: {error}", self.sidecar[0]))
            };
            let child = spawned.inspect_err(unstarted).ok()?;
            let (sidecar, mut ending, mut is_running) = (child.group, pin!(child.ending()), true);
            let reason = {
                let failed = |failure| self.report(site, Report::RankFailed(failure));
                let mut ranks = pin!(self.launcher.run(&site.children, &mut orders, failed));
                let (reason, has_ranks) = tokio::select! {
                    biased;
                    ending = &mut ending => {
                        is_running = false;
                        (format!("its sidecar {ending}"), true)
                    }
                    () = self.given_up(&site.job, &mut given_up) => ("it has stopped answering".into(), true),
                    result = &mut ranks => match result {
                        Err(error) => (format!("{error:#}"), false),
                        Ok(Conclusion { closing: None, lacked_sidecar: true }) if !site.stopping.get() => {
                            ("it has stopped answering".into(), false)
                        }
                        Ok(Conclusion { closing: Some(Closing::Failed(_)), .. }) => {
                            self.report(site, Report::Abandoned);
                            return Some(sidecar);
                        }
                        Ok(_) => return Some(sidecar),
                    },
                };
                let replaced = self.lose(site, reason.clone());
                if has_ranks {
                    let _ = own.send(Order::WindDown);
                    let _ = ranks.await;
                }
                replaced.then_some(reason)
            };
            if is_running {
                sidecar.signal(Signal::KILL);
                ending.await;
            }
            while orders.try_recv().is_ok() {}
            self.report(site, Report::Replaced(reason.filter(|_| !site.stopping.get())?));
        }
    }

    /// Returns true if the job wants another pod in this one's place.
    fn lose(&self, site: &Site, reason: String) -> bool {
        let replaced = site.job.change(|membership| {
            if !membership.lose(&self.index.to_string(), &reason) {
                membership.vacate(self.index, &reason);
            }
            membership.wants_replacement(self.index)
        });
        if !replaced {
            self.report(site, Report::PodFailed(reason));
        }
        replaced
    }

    /// Completes when the job gives up on a sidecar of this pod that is not among `known`.
    async fn given_up(&self, job: &Job, known: &mut BTreeSet<PublicKey>) {
        let mut views = job.watch();
        let is_new = |view: &Option<Arc<paceline_coordinator::View>>| {
            let mut members = view.iter().flat_map(|view| &view.summary.given_up);
            members.any(|member| member.index == self.index && known.insert(member.key))
        };
        // The job outlives this borrow of it, so the watch cannot end.
        let _ = views.wait_for(is_new).await;
    }
}
