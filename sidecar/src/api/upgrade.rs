//! Turns an HTTP connection into a session, and hands it to the host.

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
use paceline_protocol::session::{
    CHECK_FINITE_HEADER, GROUPS_HEADER, TIMEOUT_HEADER, VERSION, upgrade_token,
};
use tokio::net::UnixStream;

use super::{Connection, Door, Problem};
use crate::host::Command;

pub async fn to_session(
    State(door): State<Door>,
    Extension(connection): Extension<Connection>,
    request: Request,
) -> Response {
    let ours = upgrade_token(VERSION);
    let offered =
        request.headers().get(UPGRADE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if !offered.split(',').any(|token| token.trim().eq_ignore_ascii_case(&ours)) {
        let release = env!("CARGO_PKG_VERSION");
        let detail = format!(
            "this sidecar (Paceline {release}) speaks {ours}, and the client offered {offered:?}; \
             upgrade whichever has the lower number"
        );
        return ([(UPGRADE, ours)], Problem::new(StatusCode::UPGRADE_REQUIRED, detail))
            .into_response();
    }
    let job = [
        (TIMEOUT_HEADER, door.timeout.as_secs_f64().to_string()),
        (CHECK_FINITE_HEADER, door.check_finite.to_string()),
        (GROUPS_HEADER, paceline_core::list(door.groups.iter())),
    ];
    // The task ends as soon as the response below has been written, or the connection has closed.
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await
            && let Ok(parts) = upgraded.downcast::<TokioIo<UnixStream>>()
            && let Ok(socket) = parts.io.into_inner().into_std()
        {
            door.host.send(Command::Session(door.rank, socket, connection.0));
        }
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade".to_owned()), (UPGRADE, ours)], job)
        .into_response()
}
