//! The socket on which the pod's launcher is told to start ranks, and reports how they end.

use std::{io, sync::Arc, time::Duration};

use paceline_io::Lines;
use paceline_protocol::{
    launch::{Direction, Hello, VERSION},
    roster::Closing,
};
use tokio::{
    net::UnixStream,
    sync::{Mutex, mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};

use crate::{Socket, command::Command, queue::Sender};

const LINE_BYTES: usize = 64 << 10;
const CONNECTIONS: usize = 16;
const HELLO_TIME: Duration = Duration::from_secs(60);

pub async fn serve(socket: Socket, event_loop: Sender<Command>) {
    let (mut tasks, post) = (JoinSet::new(), Arc::default());
    loop {
        let stream = socket.accept().await;
        while tasks.try_join_next().is_some() {}
        if tasks.len() < CONNECTIONS {
            tasks.spawn(attend(stream, event_loop.clone(), Arc::clone(&post)));
        }
    }
}

/// `post` is held by the one launcher that the pod has.
async fn attend(
    stream: UnixStream,
    event_loop: Sender<Command>,
    post: Arc<Mutex<()>>,
) -> io::Result<()> {
    let mut lines = Lines::new(stream, LINE_BYTES);
    // Whatever else connects here ends only its own connection.
    let Hello { version, probe } = timeout(HELLO_TIME, lines.receive()).await??;
    let (sender, answer) = oneshot::channel();
    event_loop.send(Command::Probe(sender));
    answer.await.map_err(io::Error::other)?;
    lines.send(&Hello { version: VERSION, probe }).await?;
    if probe || version != VERSION {
        return Ok(());
    }
    let Ok(_post) = post.try_lock() else {
        let refusal = Closing::Failed("this pod's sidecar has another launcher".into());
        return lines.send(&Direction::Close(refusal)).await;
    };
    let (sender, mut directions) = mpsc::unbounded_channel();
    event_loop.send(Command::Attach(sender));
    let result = loop {
        let step = tokio::select! {
            biased;
            Some(direction) = directions.recv() => lines.send(&direction).await,
            news = lines.receive() => news.map(|news| event_loop.send(Command::News(news))),
        };
        if step.is_err() {
            break step;
        }
    };
    event_loop.send(Command::Detach);
    result
}
