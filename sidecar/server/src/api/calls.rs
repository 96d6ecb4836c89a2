//! The routes that make calls.

use axum::{
    Extension, Json,
    extract::{self, Path, State, rejection::PathRejection},
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use paceline_core::{DType, Method, Rank, list};
use paceline_engine::Input;
use paceline_protocol::{
    Fault, GroupId, GroupInfo, Movement, Operation, Remarks, Reply, Target, timeout_from_seconds,
};
use serde_json::{Map, json};

use super::{
    Connection, Frontend, Problem, Request,
    catalogue::{CALLS, Takes},
    parameters::{Parameters, required},
    upload::Upload,
};
use crate::{callers::TWO_PROCESSES, command::Command};

pub async fn describe_self(State(frontend): State<Frontend>) -> Result<Response, Problem> {
    Ok(describe(&frontend, &join(&frontend, GroupId::WORLD).await?))
}

async fn join(frontend: &Frontend, group: GroupId) -> Result<GroupInfo, Fault> {
    match frontend.submit(group, Operation::Join.into()).await? {
        Reply::Group(info) => Ok(info),
        other => unreachable!("the engine answered a join with {other:?}"),
    }
}

fn describe(frontend: &Frontend, info: &GroupInfo) -> Response {
    let GroupInfo { epoch, id, rank, size, pod, local_rank, .. } = *info;
    let mut json =
        json!({"rank": rank, "size": size, "local_rank": local_rank, "pod": pod, "epoch": epoch});
    if id == GroupId::WORLD {
        let names =
            ["world"].into_iter().chain(frontend.groups.iter().map(|group| group.name.as_str()));
        let place = |name: &str| {
            let group = info.named(name, &frontend.groups).ok()?;
            Some((name.to_owned(), json!({"rank": group.rank, "size": group.size})))
        };
        json["groups"] = names.filter_map(place).collect::<Map<_, _>>().into();
    } else {
        json["id"] = json!(format!("{:016x}", id.base));
    }
    Json(json).into_response()
}

async fn find_group(frontend: &Frontend, name: &str) -> Result<GroupInfo, Fault> {
    let named = join(frontend, GroupId::WORLD).await?.named(name, &frontend.groups);
    match u64::from_str_radix(name, 16) {
        Ok(base) if named.is_err() && name.len() == 16 => {
            join(frontend, GroupId { base, part: None }).await
        }
        _ => named,
    }
}

pub async fn call(
    State(frontend): State<Frontend>,
    Extension(connection): Extension<Connection>,
    path: Result<Path<(String, String)>, PathRejection>,
    request: extract::Request,
) -> Result<Response, Problem> {
    let Path((group, name)) = path.map_err(|rejection| Fault::usage(rejection.body_text()))?;
    let (head, body) = request.into_parts();
    // The body is read before anything is refused, or a client that is still sending would see
    // a broken pipe instead of the reason.
    let upload = Upload::read(&frontend.room, &head.headers, body).await;
    let name = name.to_ascii_lowercase().replace('_', "-");
    // These need no epoch, so a rank that has started again can make them at once.
    let private = ["save", "load"].contains(&name.as_str());
    let info = if private && group.eq_ignore_ascii_case("world") {
        GroupInfo::nowhere()
    } else {
        find_group(&frontend, &group).await?
    };
    let prepared =
        upload.and_then(|mut upload| Ok((prepare(&name, &head.uri, &info, &mut upload)?, upload)));
    if prepared.is_err() && !private {
        frontend.event_loop.send(Command::Refuse(frontend.rank, info.id));
    }
    let (action, upload) = prepared?;
    let reply = match action {
        Action::Close => {
            frontend.event_loop.send(Command::Close(frontend.rank, info.id));
            Reply::Nothing
        }
        Action::One(request) if request.operation.is_collective() => {
            let Some(_open) = frontend.callers.admit_request(info.id, connection.process) else {
                frontend.event_loop.send(Command::GiveUp(frontend.rank, TWO_PROCESSES));
                return Err(Fault::usage(format!("this rank {TWO_PROCESSES}")).into());
            };
            frontend.submit(info.id, request).await?
        }
        Action::One(request) => frontend.submit(info.id, request).await?,
        Action::SendRecv(send, recv) => {
            let (sent, received) =
                tokio::join!(frontend.submit(info.id, send), frontend.submit(info.id, *recv));
            sent.and(received)?
        }
    };
    Ok(match reply {
        Reply::Group(info) => describe(&frontend, &info),
        Reply::Agreed(agreement) => Json(agreement).into_response(),
        Reply::Array { array, sender, data: Some(data) } => {
            upload.format.respond(&array, data, sender)
        }
        Reply::Array { data: None, .. } | Reply::Nothing | Reply::Handed(_) => {
            StatusCode::NO_CONTENT.into_response()
        }
    })
}

enum Action {
    One(Request),
    SendRecv(Request, Box<Request>),
    Close,
}

fn prepare(name: &str, uri: &Uri, info: &GroupInfo, upload: &mut Upload) -> Result<Action, Fault> {
    let call = CALLS.iter().find(|call| call.name == name).ok_or_else(|| {
        Fault::usage(format!(
            "unknown call {name:?}; the calls are {}",
            list(CALLS.iter().map(|call| call.name))
        ))
    })?;
    let parameters =
        Parameters::parse(uri, name, &call.parameters().map(|(name, _)| name).collect::<Vec<_>>())?;
    let root = parameters.rank("root", info.size)?.unwrap_or(Rank(0));
    let body = match call.takes {
        Takes::Nothing if !upload.is_absent() => {
            return Err(Fault::usage(format!(
                "{name} takes no body; its arguments go in the query"
            )));
        }
        Takes::Nothing => None,
        Takes::RootsArray if root != info.rank && (upload.is_absent() || name == "scatter") => None,
        Takes::Array | Takes::RootsArray => {
            let shape = if name == "reshape" { None } else { parameters.lengths("shape")? };
            let dtype = parameters.choice("dtype")?;
            // A file may well be passed around as bytes, but it is never meant as numbers.
            if dtype != Some(DType::UInt8) || name.contains("reduce") {
                upload.refuse_raw_file()?;
            }
            Some(upload.array(dtype, shape)?)
        }
    };
    let (given, data) = body.unzip();
    let array = || given.clone().expect("the catalogue says that this call takes an array");
    let reduce = |to| {
        let (op, compress) = (parameters.text("op").unwrap_or("sum"), parameters.text("compress"));
        Ok::<_, Fault>(Operation::Reduce {
            array: array(),
            method: Method::parse(op, parameters.flag("reproducible")?, compress)?,
            to,
        })
    };
    let key = || required("key", parameters.text("key").map(str::to_owned));
    let rearrange = |how| Operation::Move { how, array: given.clone(), out: None };
    let (tag, src) = (parameters.integer("tag")?.unwrap_or(0), parameters.rank("src", info.size)?);
    let operation = match name {
        "allreduce" => reduce(Target::All)?,
        "reduce" => reduce(Target::Root(root))?,
        "reduce-scatter" => reduce(Target::Blocks)?,
        "broadcast" => Operation::Broadcast { root, array: given.clone() },
        "allgather" => rearrange(Movement::Allgather),
        "gather" => rearrange(Movement::Gather { root }),
        "scatter" => rearrange(Movement::Scatter { root }),
        "alltoall" => rearrange(Movement::Alltoall { counts: parameters.lengths("counts")? }),
        "redistribute" => {
            let axis = |name| required(name, parameters.integer(name)?);
            rearrange(Movement::redistribute(axis("from_axis")?, axis("to_axis")?, &array())?)
        }
        "reshape" => {
            rearrange(Movement::Reshape { shape: required("shape", parameters.lengths("shape")?)? })
        }
        "send" | "sendrecv" => Operation::Send {
            array: array(),
            dst: required("dst", parameters.rank("dst", info.size)?)?,
            tag,
        },
        "recv" => Operation::Recv { src, tag, array: None },
        "split" => Operation::Split {
            color: parameters.integer("color")?,
            key: parameters.integer("key")?,
        },
        "barrier" => Operation::Barrier,
        "agree" => {
            required("flag", parameters.text("flag").filter(|flag| !flag.is_empty()))?;
            Operation::Agree { flag: parameters.flag("flag")? }
        }
        "save" => Operation::Save { key: key()?, array: array() },
        "load" => Operation::Load { key: key()?, array: None },
        "regroup" => Operation::Regroup,
        _ => return Ok(Action::Close),
    };
    operation.check(info.rank, info.size)?;
    let input =
        data.filter(|_| operation.input(info.rank).is_some()).map_or(Input::Nothing, Input::Owned);
    let timeout = parameters
        .number("timeout", "a number of seconds")?
        .map(timeout_from_seconds)
        .transpose()?;
    let remarks = Remarks { label: parameters.text("label").map(str::to_owned), fused: None };
    let request = Request { operation, remarks, timeout, input };
    if name != "sendrecv" {
        return Ok(Action::One(request));
    }
    let recv = Operation::Recv { src: Some(required("src", src)?), tag, array: None };
    Ok(Action::SendRecv(request, Box::new(Request { timeout, ..recv.into() })))
}
