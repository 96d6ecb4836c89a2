//! Turns an HTTP connection into a session, and hands it to the event loop.

use axum::{
    Extension,
    extract::{Request, State},
    http::{
        StatusCode,
        header::{CONNECTION, UPGRADE},
    },
    response::{IntoResponse, Response},
};
use hyper_util::rt::TokioIo;
use paceline_protocol::{
    session::{
        CHECK_FINITE_HEADER, GROUPS_HEADER, OLDEST_VERSION, PROCESS_HEADER, Process,
        TIMEOUT_HEADER, VERSION, upgrade_token, upgrade_version,
    },
    version_mismatch,
};
use tokio::net::UnixStream;

use super::{Connection, Frontend, Problem};
use crate::{callers::Library, command::Command};

pub async fn to_session(
    State(frontend): State<Frontend>,
    Extension(connection): Extension<Connection>,
    request: Request,
) -> Response {
    let offered =
        request.headers().get(UPGRADE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let offered = || offered.split(',').filter_map(upgrade_version);
    let chosen = offered().filter(|version| (OLDEST_VERSION..=VERSION).contains(version)).max();
    let ours = upgrade_token(chosen.unwrap_or(VERSION));
    if chosen.is_none() {
        let newest = offered().max();
        let sidecar = concat!("the sidecar (Paceline ", env!("CARGO_PKG_VERSION"), ")");
        let detail = match newest {
            Some(theirs) => {
                version_mismatch("session", [(sidecar, VERSION), ("the client library", theirs)])
            }
            None => format!("this route is for client libraries, and needs Upgrade: {ours}"),
        };
        return ([(UPGRADE, ours)], Problem::new(StatusCode::UPGRADE_REQUIRED, detail))
            .into_response();
    }
    let job = [
        (TIMEOUT_HEADER, frontend.timeout.as_secs_f64().to_string()),
        (CHECK_FINITE_HEADER, frontend.check_finite.to_string()),
        (GROUPS_HEADER, paceline_core::list(frontend.groups.iter())),
    ];
    let declared = request.headers().get(PROCESS_HEADER).and_then(|value| value.to_str().ok());
    let process = declared.and_then(Process::from_header).or(connection.process);
    let library = process.map(|process| Library::new(frontend.callers.clone(), process));
    // The task ends as soon as the response below has been written, or the connection has closed.
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await
            && let Ok(parts) = upgraded.downcast::<TokioIo<UnixStream>>()
            && let Ok(socket) = parts.io.into_inner().into_std()
        {
            frontend.event_loop.send(Command::Session(
                frontend.rank,
                socket,
                library,
                connection.permit,
            ));
        }
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade".to_owned()), (UPGRADE, ours)], job)
        .into_response()
}
