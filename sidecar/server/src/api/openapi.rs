//! The OpenAPI document, made from the catalogue.

use paceline_core::{DType, Op};
use paceline_protocol::limits;
use serde_json::{Map, Value, json};

use super::{
    catalogue::{CALLS, CallKind, Gives, ROUTES, Route, Takes},
    format::Format,
    problem,
};

pub fn document() -> Value {
    let mut paths = Map::new();
    for (route, path, summary) in ROUTES {
        let (status, content) = match route {
            Route::Calls => {
                paths.extend(CALLS.iter().map(|call| {
                    (path.replace("{call}", call.name), json!({"post": operation(call)}))
                }));
                continue;
            }
            Route::Session => ("101", None),
            Route::Metrics => ("200", Some(json!({"text/plain": {"schema": {"type": "string"}}}))),
            _ => ("200", Some(json!({"application/json": {"schema": {"type": "object"}}}))),
        };
        let responses = json!({status: response(summary, content), "default": reference("responses", "Problem")});
        paths.insert(path.into(), json!({"get": {"summary": summary, "responses": responses}}));
    }
    let names = CALLS
        .iter()
        .flat_map(CallKind::parameters)
        .filter(|(_, required)| !required)
        .map(|(name, _)| name);
    let mut parameters: Map<_, _> =
        names.map(|name| (name.into(), parameter(name, false))).collect();
    let group = "world, the name of a grouping, or the id that split replied with";
    let group = json!({"name": "group", "in": "path", "required": true, "description": group, "schema": {"type": "string"}});
    parameters.insert("group".into(), group);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Paceline",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Served to each rank on the Unix socket in PACELINE_SOCKET.",
        },
        "paths": paths,
        "components": {"parameters": parameters, "schemas": schemas(), "responses": responses(), "requestBodies": bodies()},
    })
}

fn reference(section: &str, name: &str) -> Value {
    json!({"$ref": format!("#/components/{section}/{name}")})
}

fn response(description: &str, content: Option<Value>) -> Value {
    let mut response = json!({"description": description});
    content.into_iter().for_each(|content| response["content"] = content);
    response
}

fn operation(call: &CallKind) -> Value {
    let own = call.parameters().map(|(name, required)| {
        if required { parameter(name, true) } else { reference("parameters", name) }
    });
    let parameters: Vec<_> = [reference("parameters", "group")].into_iter().chain(own).collect();
    let mut responses = json!({"default": reference("responses", "Problem")});
    match call.gives {
        Gives::Agreement => responses["200"] = reference("responses", "Agreement"),
        Gives::Array | Gives::RootsArray | Gives::SavedArray => {
            responses["200"] = reference("responses", "Array")
        }
        Gives::Group => responses["200"] = reference("responses", "Group"),
        Gives::Nothing => {}
    }
    if !matches!(call.gives, Gives::Array | Gives::Agreement) {
        responses["204"] = response("This rank has no result", None);
    }
    let mut operation = json!({"operationId": call.name, "summary": call.summary, "parameters": parameters, "responses": responses});
    match call.takes {
        Takes::Array => operation["requestBody"] = reference("requestBodies", "Array"),
        Takes::RootsArray => operation["requestBody"] = reference("requestBodies", "RootsArray"),
        Takes::Nothing => {}
    }
    operation
}

fn parameter(name: &str, required: bool) -> Value {
    let (integer, rank) =
        (json!({"type": "integer", "format": "int64"}), json!({"type": "integer", "minimum": 0}));
    let choice = |names: Vec<String>| json!({"type": "string", "enum": names});
    let (description, schema) = match name {
        "op" => {
            ("The operator; sum by default", choice(Op::all().map(|op| op.to_string()).collect()))
        }
        "dtype" => (
            "The body's type; float64 by default in JSON",
            choice(DType::ALL.iter().map(DType::to_string).collect()),
        ),
        "shape" if required => {
            ("The global shape; one length may be -1", json!({"type": "array", "items": integer}))
        }
        "shape" => ("Another shape for the body", json!({"type": "array", "items": rank})),
        "counts" => {
            ("Rows for each rank; equal parts by default", json!({"type": "array", "items": rank}))
        }
        "reproducible" => ("Combine values one by one in rank order", json!({"type": "boolean"})),
        "compress" => ("The type on the wire", choice(vec![DType::BFloat16.to_string()])),
        "label" => (
            "Text that all ranks must share",
            json!({"type": "string", "maxLength": limits::LABEL_BYTES}),
        ),
        "timeout" => {
            ("Seconds; the job's by default", json!({"type": "number", "exclusiveMinimum": 0}))
        }
        "root" => ("A rank of the group; 0 by default", rank),
        "dst" => ("The receiver", rank),
        "src" => ("The sender; for recv, any by default", rank),
        "tag" => ("Matched exactly; 0 by default", integer),
        "from_axis" => ("The axis that is sharded now", integer),
        "to_axis" => ("The axis to shard", integer),
        "color" => ("Without one, this rank joins no group", integer),
        "flag" => ("This rank's vote", json!({"type": "boolean"})),
        "key" if required => {
            ("The array's name", json!({"type": "string", "maxLength": limits::KEY_BYTES}))
        }
        "key" => ("The order in the new group; the rank by default", integer),
        other => unreachable!("the parameter {other} has no description"),
    };
    json!({"name": name, "in": "query", "required": required, "explode": false, "description": description, "schema": schema})
}

fn array_content() -> Value {
    let schema = |format| {
        if format == Format::Json {
            json!({"schema": reference("schemas", "Array")})
        } else {
            json!({})
        }
    };
    Format::ALL.map(|format| (format.media_type(), schema(format))).into_iter().collect()
}

fn bodies() -> Value {
    json!({
        "Array": {"required": true, "content": array_content()},
        "RootsArray": {"description": "Only the root must give one", "content": array_content()},
    })
}

fn responses() -> Value {
    let header = |description| json!({"description": description, "schema": {"type": "string"}});
    let mut array = response("The result, in the request's format", Some(array_content()));
    array["headers"] = json!({
        "Paceline-Dtype": header("The result's type"),
        "Paceline-Shape": header("The result's lengths, with commas"),
        "Paceline-Sender": header("The rank that sent the message"),
    });
    let statuses = "400 for usage, 409 for a mismatch, 410 if the job no longer needs this rank, 413 past a limit, 422 for a non-finite input, 502 for a lost peer, 504 for a stall";
    json!({
        "Array": array,
        "Group": response("This rank's place in the group", Some(json!({"application/json": {"schema": reference("schemas", "Group")}}))),
        "Agreement": response("The same on all ranks", Some(json!({"application/json": {"schema": reference("schemas", "Agreement")}}))),
        "Problem": response(statuses, Some(json!({problem::MEDIA_TYPE: {"schema": reference("schemas", "Problem")}}))),
    })
}

fn schemas() -> Value {
    let (integer, text) = (json!({"type": "integer"}), json!({"type": "string"}));
    json!({
        "Array": {"anyOf": [
            {"type": ["number", "boolean"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": reference("schemas", "Array")},
        ]},
        "Group": {
            "type": "object",
            "required": ["rank", "size", "local_rank", "pod", "epoch"],
            "properties": {"id": text, "rank": integer, "size": integer, "local_rank": integer, "pod": integer, "epoch": integer},
        },
        "Agreement": {
            "type": "object",
            "required": ["agreed", "joiners"],
            "properties": {"agreed": {"type": "boolean"}, "joiners": integer},
        },
        "Problem": {
            "type": "object",
            "required": ["status", "title", "detail", "ranks"],
            "properties": {"status": integer, "title": text, "detail": text, "ranks": {"type": "array", "items": integer}},
        },
    })
}
