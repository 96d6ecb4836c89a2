//! One pod of a local job: a sidecar process, and a launcher for its ranks.

use std::{ffi::OsString, pin::pin, sync::Arc};

use paceline_coordinator::Job;
use paceline_core::PodIndex;
use rustix::process::Signal;
use tokio::sync::mpsc;

use crate::{
    children::{Children, Group},
    launcher::{Failure, Launcher, Order},
};

pub enum Report {
    RankFailed(Failure),
    /// The pod is lost for another reason, which completes "pod 2 failed: ...".
    PodFailed(String),
    /// Its ranks have all ended.
    Ended,
}

pub struct Pod {
    orders: mpsc::UnboundedSender<Order>,
    sidecar: Group,
    pub failed: bool,
    pub ended: bool,
}

impl Pod {
    pub fn start(
        index: PodIndex,
        sidecar: &[OsString],
        launcher: Launcher,
        children: &Children,
        job: &Arc<Job>,
        reports: &mpsc::UnboundedSender<(PodIndex, Report)>,
    ) -> std::io::Result<Self> {
        let (sidecar, sidecar_ending) = children.spawn(sidecar, &[])?;
        let (orders, order_receiver) = mpsc::unbounded_channel();
        let (children, job, reports) = (children.clone(), job.clone(), reports.clone());
        tokio::task::spawn_local(async move {
            let report = |report| drop(reports.send((index, report)));
            let mut ranks = pin!(
                launcher
                    .run(&children, order_receiver, |failure| report(Report::RankFailed(failure)))
            );
            let lost = async {
                tokio::select! {
                    ending = sidecar_ending => format!("its sidecar {ending}"),
                    () = job.dropped(index) => "the other pods regrouped without it".into(),
                }
            };
            let result = tokio::select! {
                biased;
                reason = lost => {
                    job.lose(index, reason.clone());
                    report(Report::PodFailed(reason));
                    ranks.await
                }
                result = &mut ranks => result,
            };
            if let Err(error) = result {
                job.lose(index, format!("{error:#}"));
                report(Report::PodFailed(format!("{error:#}")));
            }
            report(Report::Ended);
        });
        Ok(Self { orders, sidecar, failed: false, ended: false })
    }

    pub fn order(&self, order: Order) {
        // A launcher that has returned has no ranks left to act on.
        let _ = self.orders.send(order);
    }

    /// Only for the end of the job, when no peer needs anything more from it.
    pub fn kill_sidecar(&self) {
        self.sidecar.signal(Signal::KILL);
    }
}
