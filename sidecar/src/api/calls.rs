//! The routes that make calls.

use axum::{
    Json,
    extract::{self, Path, State, rejection::PathRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use paceline_core::{Op, Rank, list};
use paceline_engine::Input;
use paceline_protocol::{Fault, GroupId, GroupInfo, Operation, Reply, timeout_from_seconds};
use serde_json::json;

use super::{
    Door, Problem, Request,
    body::{Format, Upload},
    parameters::Parameters,
};
use crate::host::Command;

/// Each call, and the parameters that it takes.
const CALLS: &[(&str, &[&str])] = &[
    ("allreduce", &["op", "dtype", "shape", "label", "timeout"]),
    ("broadcast", &["root", "dtype", "shape", "label", "timeout"]),
    ("allgather", &["dtype", "shape", "label", "timeout"]),
    ("barrier", &["label", "timeout"]),
    ("send", &["dst", "tag", "dtype", "shape", "timeout"]),
    ("recv", &["src", "tag", "timeout"]),
    ("split", &["color", "key", "label", "timeout"]),
    ("regroup", &["timeout"]),
    ("close", &[]),
];

pub async fn describe_self(State(door): State<Door>) -> Result<Response, Problem> {
    Ok(describe(&join(&door, GroupId::WORLD).await?))
}

async fn join(door: &Door, group: GroupId) -> Result<GroupInfo, Fault> {
    match door.submit(group, Operation::Join.into()).await? {
        Reply::Group(info) => Ok(info),
        other => unreachable!("the engine answered a join with {other:?}"),
    }
}

fn describe(info: &GroupInfo) -> Response {
    let GroupInfo { epoch, id, rank, size, pod, local_rank } = *info;
    let mut json =
        json!({"rank": rank, "size": size, "local_rank": local_rank, "pod": pod, "epoch": epoch});
    if id == GroupId::WORLD {
        json["groups"] = json!({"world": {"rank": rank, "size": size}});
    } else {
        json["id"] = json!(format!("{:016x}", id.0));
    }
    Json(json).into_response()
}

fn group_id(name: &str) -> Result<GroupId, Fault> {
    match u64::from_str_radix(name, 16) {
        _ if name.eq_ignore_ascii_case("world") => Ok(GroupId::WORLD),
        Ok(id) if name.len() == 16 => Ok(GroupId(id)),
        _ => Err(Fault::usage(format!(
            "unknown group {name:?}; use world, or the id that split replied with"
        ))),
    }
}

pub async fn call(
    State(door): State<Door>,
    path: Result<Path<(String, String)>, PathRejection>,
    request: extract::Request,
) -> Result<Response, Problem> {
    let Path((group, name)) = path.map_err(|rejection| Fault::usage(rejection.body_text()))?;
    let (head, body) = request.into_parts();
    // The body is read before anything is refused, or a client that is still sending would see
    // a broken pipe instead of the reason.
    let upload = door.uploads.read(&head.headers, body).await;
    let group = group_id(&group)?;
    let info = join(&door, group).await?;
    let prepared = upload.and_then(|mut upload| {
        let request = prepare(&name.to_ascii_lowercase(), &head.uri, &info, &mut upload)?;
        Ok((request, upload))
    });
    let (request, upload) =
        prepared.inspect_err(|_| door.host.send(Command::Refuse(door.rank, group)))?;
    let Some(request) = request else {
        door.host.send(Command::Close(door.rank, group));
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    Ok(match door.submit(group, request).await? {
        Reply::Group(info) => describe(&info),
        Reply::Array { array, sender, data: Some(data) } => {
            Format::respond(upload.format, &array, data, sender)
        }
        Reply::Array { data: None, .. } | Reply::Nothing => StatusCode::NO_CONTENT.into_response(),
    })
}

/// Returns `None` for `close`, which waits for nobody.
fn prepare(
    name: &str,
    uri: &axum::http::Uri,
    info: &GroupInfo,
    upload: &mut Upload,
) -> Result<Option<Request>, Fault> {
    let (_, known) = CALLS.iter().find(|(call, _)| *call == name).ok_or_else(|| {
        Fault::usage(format!(
            "unknown call {name:?}; the calls are {}",
            list(CALLS.iter().map(|(call, _)| call))
        ))
    })?;
    let parameters = Parameters::parse(uri, name, known)?;
    let mut input = Input::Nothing;
    let absent = upload.is_absent();
    let mut array = || {
        let (array, data) = upload.array(&parameters)?;
        input = Input::Owned(data);
        Ok::<_, Fault>(array)
    };
    let tag = parameters.integer("tag")?.unwrap_or(0);
    let operation = match name {
        "allreduce" => Operation::Allreduce {
            op: parameters.choice("op")?.unwrap_or(Op::Sum),
            array: array()?,
        },
        "allgather" => Operation::Allgather { array: array()?, out_rows: None },
        "broadcast" => {
            let root = parameters.rank("root", info.size)?.unwrap_or(Rank(0));
            Operation::Broadcast {
                root,
                array: (root == info.rank || !absent).then(array).transpose()?,
            }
        }
        "send" => {
            let dst = parameters
                .rank("dst", info.size)?
                .ok_or_else(|| Fault::usage("send needs the parameter dst"))?;
            Operation::Send { array: array()?, dst, tag }
        }
        _ if !absent => {
            return Err(Fault::usage(format!(
                "{name} takes no body; its arguments go in the query"
            )));
        }
        "recv" => Operation::Recv { src: parameters.rank("src", info.size)?, tag, array: None },
        "split" => Operation::Split {
            color: parameters.integer("color")?,
            key: parameters.integer("key")?,
        },
        "barrier" => Operation::Barrier,
        "regroup" => Operation::Regroup,
        _ => return Ok(None),
    };
    if operation.input(info.rank).is_none() {
        input = Input::Nothing;
    }
    let timeout = parameters
        .number("timeout", "a number of seconds")?
        .map(timeout_from_seconds)
        .transpose()?;
    Ok(Some(Request {
        operation,
        label: parameters.text("label").map(str::to_owned),
        timeout,
        input,
    }))
}
