//! One HTTP request to a sidecar's Unix socket.

use std::{path::Path, time::Duration};

use anyhow::Context;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use tokio::{net::UnixStream, runtime, time::timeout};

const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Blocks until the whole response has arrived, and returns its status and body.
pub fn get(socket: &Path, route: &str) -> anyhow::Result<(StatusCode, Bytes)> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime.block_on(async { timeout(ANSWER_TIME, exchange(socket, route)).await });
    answer.ok().with_context(|| format!("no response came within {ANSWER_TIME:?}"))?
}

async fn exchange(socket: &Path, route: &str) -> anyhow::Result<(StatusCode, Bytes)> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = http1::handshake(stream).await?;
    // An error of the connection also fails the request, and the task ends with the runtime.
    tokio::spawn(connection);
    let request = Request::get(route).header(HOST, "paceline").body(Empty::<Bytes>::new())?;
    let response = sender.send_request(request).await?;
    let status = response.status();
    Ok((status, response.into_body().collect().await?.to_bytes()))
}
