//! `paceline attach`: a sidecar for ranks that something else has started, such as torchrun.
//!
//! It reads one [`Order`] and writes one [`Answer`], each a line of JSON. Each rank then holds a
//! connection to its lifeline socket, whose end stands for the rank's. The process ends with its
//! last rank. That of the first pod is also the coordinator, which no call needs once the job runs.

use std::{io, net::IpAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use paceline_coordinator::{Job, Membership, Replacement, Shape};
use paceline_protocol::{
    Epoch, LocalRank,
    launch::{Direction, Ending, Exit, News, rank_socket},
    limits,
};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, net::UnixListener, sync::oneshot, time::timeout};

use crate::{
    coordinator::{self, Invitation},
    launcher::greet,
    sidecar,
};

const VERSION: u32 = 1;
/// How long the sidecar may take to start, and a rank to take hold of its lifeline.
const START_TIME: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The version of the order and the answer
    #[arg(long)]
    protocol: u32,

    #[command(flatten)]
    job: sidecar::JobArgs,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Lead { address: IpAddr, nodes: Vec<String> },
    Join(Invitation),
}

#[derive(Serialize)]
struct Answer {
    /// For each local rank, the sidecar's socket and the lifeline's.
    seats: Vec<(PathBuf, PathBuf)>,
    /// From the first pod, for all pods.
    invitations: Vec<Invitation>,
}

pub async fn run(Args { protocol, job }: Args) -> anyhow::Result<ExitCode> {
    let versions = [("the Python package", protocol), ("the paceline command", VERSION)];
    ensure!(protocol == VERSION, paceline_protocol::version_mismatch("attach", versions));
    let (own, invitations) = match serde_json::from_reader(io::stdin()).context("the order")? {
        Order::Join(invitation) => (invitation, Vec::new()),
        Order::Lead { address, nodes } => {
            let all = lead(address, nodes, job.ranks_per_pod).await?;
            (all[0].clone(), all)
        }
    };
    let folder = coordinator::private_folder()?;
    let (sockets, ranks) = (folder.path(), (0..job.ranks_per_pod).map(LocalRank));
    let paths = |rank| (rank_socket(sockets, rank), sockets.join(format!("life-{rank}.sock")));
    let answer = Answer { seats: ranks.map(paths).collect(), invitations };
    let (done, stop) = oneshot::channel::<()>();
    let mut serving =
        std::pin::pin!(sidecar::serve(own.accept(sockets, job.sharing_cores(1))?, async {
            _ = stop.await;
        }));
    let watching = async {
        let lifelines = answer.seats.iter().map(|(_, path)| UnixListener::bind(path));
        let mut endings: FuturesUnordered<_> = (0..)
            .zip(lifelines.collect::<io::Result<Vec<_>>>()?)
            .map(|(rank, lifeline)| watch(LocalRank(rank), lifeline))
            .collect();
        let mut sidecar = greet(sockets, false, START_TIME).await?;
        println!("{}", serde_json::to_string(&answer)?);
        let mut unacknowledged = endings.len();
        while unacknowledged > 0 {
            tokio::select! {
                Some(exit) = endings.next() => sidecar.send(&News::Exit(exit)).await?,
                direction = sidecar.receive() => {
                    unacknowledged -= usize::from(matches!(direction?, Direction::ExitAck { .. }));
                }
            }
        }
        anyhow::Ok(())
    };
    let watched = tokio::select! {
        biased;
        result = &mut serving => return result,
        watched = watching => watched,
    };
    drop(done);
    serving.await.and_then(|code| watched.map(|()| code))
}

async fn lead(
    address: IpAddr,
    nodes: Vec<String>,
    ranks_per_pod: u32,
) -> anyhow::Result<Vec<Invitation>> {
    let pods = u32::try_from(nodes.len())?;
    ensure!(
        (1..=limits::RANKS / ranks_per_pod).contains(&pods),
        "a job has 1 to {} ranks",
        limits::RANKS
    );
    let (min_pods, replacement) = (pods, Replacement::Never);
    let shape = Shape { pods, ranks_per_pod, min_pods, unit_pods: 1, max_restarts: 0, replacement };
    coordinator::start(&Job::new(Membership::new(shape, Epoch(0))), address, nodes)
}

async fn watch(local_rank: LocalRank, lifeline: UnixListener) -> Exit {
    let ending = match timeout(START_TIME, lifeline.accept()).await {
        Ok(Ok((mut connection, _))) => {
            // A rank writes nothing, so whatever ends the read ends the rank.
            _ = connection.read_u8().await;
            Ending::Detached
        }
        _ => Ending::Other("never reached the sidecar that was started for it".into()),
    };
    Exit { local_rank, ending }
}
