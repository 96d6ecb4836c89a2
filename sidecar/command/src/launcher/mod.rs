//! Starts and ends one pod's ranks as its sidecar directs, and tells it how each of them ended.

mod ranks;
pub mod standby;
pub mod torchrun;
mod variables;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::future::OptionFuture;
use paceline_io::Lines;
use paceline_protocol::{
    launch::{self, Direction, Hello, News},
    limits,
    roster::Closing,
};
use rustix::process::Signal;
use tokio::{
    net::UnixStream,
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

pub use self::ranks::KILL_DELAY;
use self::{ranks::Ranks, standby::Standby};
use crate::{children::Children, failure::Failure};

const SIDECAR_START: Duration = Duration::from_secs(120);

#[derive(clap::Args, Clone)]
pub struct TorchArgs {
    /// Send the "gloo" groups of PyTorch programs to Paceline
    #[arg(long)]
    replace_gloo: bool,
}

pub struct Launcher {
    pub sockets: PathBuf,
    pub command: Vec<OsString>,
    /// Set if that command is torchrun.
    pub torchrun: Option<torchrun::Torchrun>,
    /// The command of a [`standby`] server for that, if it can have one.
    pub standby: Option<Vec<OsString>>,
    /// How long ranks have to end, once the job has no more use for them.
    pub grace: Duration,
    /// How long they have after the SIGTERM that follows.
    pub kill_delay: Duration,
    pub master_port: u16,
    /// Variables to set unless the user has.
    pub defaults: Vec<(&'static str, &'static str)>,
    pub torch: TorchArgs,
    /// A folder to add to the end of `PYTHONPATH`.
    pub python_path: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub enum Order {
    Forward(Signal),
    /// Starts the grace period, and no more ranks.
    WindDown,
    /// The pod is being stopped. The signal is held back, so that ranks can leave
    /// at a step boundary. Ending them is left to whoever stops the pod.
    Drain(Signal, Hold),
}

/// The longest that the signal which stops a pod is held back.
#[derive(Clone, Copy)]
pub struct Hold {
    /// For ranks that only have to finish a step.
    pub step: Duration,
    /// For ranks that have to hand on a checkpoint.
    pub checkpoint: Duration,
}

/// Connects to a sidecar, which answers only if its engine runs.
pub async fn greet(
    sockets: &Path,
    probe: bool,
    patience: Duration,
) -> anyhow::Result<Lines<UnixStream>> {
    let (path, deadline) = (launch::launcher_socket(sockets), Instant::now() + patience);
    let stream = loop {
        match UnixStream::connect(&path).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(5)).await,
            result => {
                break result
                    .with_context(|| format!("no sidecar listens on {}", path.display()))?;
            }
        }
    };
    let (mut sidecar, ours) = (Lines::new(stream, limits::LINE_BYTES), launch::VERSION);
    sidecar.send(&Hello { version: ours, probe }).await.context(NOT_STARTED)?;
    let Hello { version, .. } = sidecar.receive().await.context(NOT_STARTED)?;
    let versions = [("the launcher", ours), ("the sidecar", version)];
    ensure!(version == ours, paceline_protocol::version_mismatch("launch", versions));
    Ok(sidecar)
}

const NOT_STARTED: &str = "its sidecar stopped before the job started";

#[derive(Default)]
pub struct Conclusion {
    /// The job's last word to this pod.
    pub closing: Option<Closing>,
    /// A rank has failed, and the sidecar was not there to start it again or to say that it may not.
    pub lacked_sidecar: bool,
}

impl Launcher {
    /// Returns when all ranks have ended and none is to start again. `failed` is told of ranks that
    /// fail and do not start again.
    pub async fn run(
        &self,
        children: &Children,
        orders: &mut mpsc::UnboundedReceiver<Order>,
        mut failed: impl FnMut(Failure),
    ) -> anyhow::Result<Conclusion> {
        let sidecar = tokio::select! {
            sidecar = greet(&self.sockets, false, SIDECAR_START) => sidecar?,
            _ = orders.recv() => return Ok(Conclusion::default()),
        };
        let (mut sidecar, mut ranks) = (Some(sidecar), Ranks::new(self, children, &mut failed));
        // A start waits for the standby, which is ahead of any process that would begin now.
        let (mut postponed, mut has_said_prepared) = (None, false);
        while !ranks.are_done() {
            let deadline = ranks.next_deadline();
            let settled = OptionFuture::from(ranks.standby.as_ref().map(Standby::settled));
            let news = tokio::select! {
                biased;
                Some(ended) = ranks.endings.join_next() => Some(ranks.end(ended?)),
                Some(order) = orders.recv() => ranks.obey(order),
                _ = settled, if postponed.is_some() || (ranks.resumes && !has_said_prepared) => {
                    postponed.take().into_iter().for_each(|start| ranks.follow(start));
                    (!std::mem::replace(&mut has_said_prepared, true)).then_some(News::Prepared)
                }
                Some(direction) = async { Some(sidecar.as_mut()?.receive().await) },
                    if postponed.is_none() =>
                {
                    match direction {
                        Ok(start @ Direction::Start(..)) if ranks.resumes => postponed = Some(start),
                        Ok(direction) => ranks.follow(direction),
                        Err(_) => {
                            sidecar = None;
                            ranks.lose_sidecar();
                        }
                    }
                    None
                }
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {
                    ranks.expire();
                    None
                }
            };
            match (&mut sidecar, news) {
                // If this fails, so does the next receive.
                (Some(sidecar), Some(news)) => drop(sidecar.send(&news).await),
                (None, Some(_)) => ranks.lose_sidecar(),
                (_, None) => {}
            }
        }
        ensure!(sidecar.is_some() || ranks.assignment.is_some(), NOT_STARTED);
        Ok(ranks.conclusion)
    }
}
