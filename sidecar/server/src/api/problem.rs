//! Errors as `application/problem+json` (RFC 9457).

use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use paceline_core::Rank;
use paceline_protocol::{Fault, FaultKind};

pub const MEDIA_TYPE: &str = "application/problem+json";

pub struct Problem {
    status: StatusCode,
    title: &'static str,
    detail: String,
    ranks: Vec<Rank>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: String) -> Self {
        Self { status, title: "UsageError", detail, ranks: Vec::new() }
    }

    fn json(&self) -> String {
        let Self { status, title, detail, ranks } = self;
        let json = serde_json::json!({"status": status.as_u16(), "title": title, "detail": detail, "ranks": ranks});
        format!("{json}\n")
    }

    /// A whole response, for a connection that is turned away before its request is read.
    pub fn to_http(&self) -> String {
        let status = self.status;
        let json = self.json();
        let length = json.len();
        format!(
            "HTTP/1.1 {status}\r\ncontent-type: {MEDIA_TYPE}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{json}"
        )
    }
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let (status, title) = match fault.kind {
            FaultKind::Usage => (StatusCode::BAD_REQUEST, "UsageError"),
            FaultKind::Limit => (StatusCode::PAYLOAD_TOO_LARGE, "UsageError"),
            FaultKind::Mismatch => (StatusCode::CONFLICT, "MismatchError"),
            FaultKind::PeerLost => (StatusCode::BAD_GATEWAY, "PeerLostError"),
            FaultKind::NonFinite => (StatusCode::UNPROCESSABLE_ENTITY, "NonFiniteError"),
            FaultKind::Dismissed => (StatusCode::GONE, "Dismissed"),
            FaultKind::Stall => (StatusCode::GATEWAY_TIMEOUT, "StallError"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "Error"),
        };
        Self { status, title, ranks: fault.ranks.iter().collect(), detail: fault.detail }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, [(CONTENT_TYPE, MEDIA_TYPE)], self.json()).into_response()
    }
}
