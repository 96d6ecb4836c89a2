//! The socket on which the pod's launcher learns its ranks, and reports how they end.

use std::io;

use paceline_protocol::{
    LocalRank,
    launch::{Assignment, Ending, Exit, Hello, Witness},
    lines::Lines,
};
use tokio::{
    net::UnixStream,
    sync::{oneshot, watch},
    task::JoinSet,
};

use crate::{Socket, host::Command, queue::Sender};

const LINE_BYTES: usize = 64 << 10;
const CONNECTIONS: usize = 16;

pub async fn serve(
    socket: Socket,
    host: Sender<Command>,
    assignment: watch::Receiver<Option<Assignment>>,
) {
    let mut tasks = JoinSet::new();
    loop {
        let stream = socket.accept().await;
        while tasks.try_join_next().is_some() {}
        if tasks.len() < CONNECTIONS {
            tasks.spawn(attend(stream, host.clone(), assignment.clone()));
        }
    }
}

async fn attend(
    stream: UnixStream,
    host: Sender<Command>,
    mut assignment: watch::Receiver<Option<Assignment>>,
) -> io::Result<()> {
    let mut lines = Lines::new(stream, LINE_BYTES);
    // Whatever else connects here ends only its own connection.
    let _: Hello = lines.receive().await?;
    let assigned = assignment.wait_for(Option::is_some).await.map_err(io::Error::other)?.clone();
    lines.send(&assigned).await?;
    while let Ok(exit) = lines.receive().await {
        if let Ok(witness) = report(&host, exit).await
            && lines.send(&witness).await.is_err()
        {
            break;
        }
    }
    // Ranks do not outlive their launcher. For those whose end was reported, this does nothing.
    for local_rank in (0..assigned.map_or(0, |assignment| assignment.ranks_per_pod)).map(LocalRank)
    {
        drop(report(
            &host,
            Exit { local_rank, ending: Ending::Other("ended with its launcher".into()) },
        ));
    }
    Ok(())
}

fn report(host: &Sender<Command>, exit: Exit) -> oneshot::Receiver<Witness> {
    let (sender, witness) = oneshot::channel();
    host.send(Command::Exit(exit, sender));
    witness
}
