//! The OpenAPI document, built from the catalogue with utoipa's types.
//!
//! utoipa's macros describe one handler each, and one handler serves all calls here. So this module
//! uses its builders, and the crate is compiled without its macros.

use paceline_core::{Compression, DType, Op};
use paceline_protocol::limits;
use utoipa::openapi::{
    Array, Components, ComponentsBuilder, Content, HeaderBuilder, HttpMethod, InfoBuilder,
    KnownFormat, Object, ObjectBuilder, OpenApi, OpenApiBuilder, Paths, Ref, RefOr, Required,
    ResponseBuilder, Schema, SchemaFormat, Type,
    path::{OperationBuilder, ParameterBuilder, ParameterIn},
    request_body::RequestBodyBuilder,
    schema::{AnyOfBuilder, SchemaType},
};

use super::{
    catalogue::{CALLS, CallKind, Gives, ROUTES, Route, Takes},
    format::Format,
    problem,
};

const JSON: &str = "application/json";

pub fn document() -> OpenApi {
    let mut paths = Paths::new();
    for (route, path, summary) in ROUTES {
        if route == Route::Calls {
            for call in CALLS {
                let path = path.replace("{call}", call.name);
                paths.add_path_operation(path, vec![HttpMethod::Post], post(call));
            }
        } else {
            paths.add_path_operation(path, vec![HttpMethod::Get], get(route, summary));
        }
    }
    let description = "The HTTP API of the Paceline sidecar. Each rank reaches it on its own Unix \
        socket, whose path is in the environment variable PACELINE_SOCKET.";
    let info = InfoBuilder::new()
        .title("Paceline")
        .version(env!("CARGO_PKG_VERSION"))
        .description(Some(description));
    OpenApiBuilder::new().info(info).paths(paths).components(Some(components())).build()
}

fn operation(summary: &str) -> OperationBuilder {
    OperationBuilder::new()
        .summary(Some(summary))
        .response("default", Ref::from_response_name("Problem"))
}

fn get(route: Route, summary: &str) -> OperationBuilder {
    let response = response(summary);
    let content = |kind| Content::new(Some(schema(kind)));
    let (status, response) = match route {
        Route::Session => ("101", response),
        Route::Metrics => ("200", response.content("text/plain", content(Type::String))),
        _ => ("200", response.content(JSON, content(Type::Object))),
    };
    operation(summary).response(status, response)
}

fn post(call: &CallKind) -> OperationBuilder {
    let shared_parameter = |name| Ref::new(format!("#/components/parameters/{name}"));
    let mut post = operation(call.summary)
        .operation_id(Some(call.name))
        .parameter_ref(shared_parameter("group"));
    for (name, required) in call.parameters() {
        post = if required {
            post.parameter(query_parameter(name, true))
        } else {
            post.parameter_ref(shared_parameter(name))
        };
    }
    let body = match call.takes {
        Takes::Array => Some("Array"),
        Takes::RootsArray => Some("RootsArray"),
        Takes::Nothing => None,
    };
    post = post
        .request_body_ref(body.map(|name| Ref::new(format!("#/components/requestBodies/{name}"))));
    let result = match call.gives {
        Gives::Array | Gives::RootsArray | Gives::SavedArray => Some("Array"),
        Gives::Agreement => Some("Agreement"),
        Gives::Group => Some("Group"),
        Gives::Nothing => None,
    };
    if let Some(name) = result {
        post = post.response("200", Ref::from_response_name(name));
    }
    if !matches!(call.gives, Gives::Array | Gives::Agreement) {
        post =
            post.response("204", response("The call succeeded, and has no result for this rank"));
    }
    post
}

fn query_parameter(name: &str, required: bool) -> ParameterBuilder {
    let integer =
        || schema(Type::Integer).format(Some(SchemaFormat::KnownFormat(KnownFormat::Int64)));
    let natural = || schema(Type::Integer).minimum(Some(0));
    let text = |max_bytes| schema(Type::String).max_length(Some(max_bytes));
    let choice = |names: Vec<String>| schema(Type::String).enum_values(Some(names));
    let (description, schema): (_, RefOr<Schema>) = match name {
        "op" => (
            "The reduction operator. Defaults to sum",
            choice(Op::all().map(|op| op.to_string()).collect()).into(),
        ),
        "dtype" => (
            "The element type of the body. A JSON body defaults to float64, and a raw body needs it",
            choice(DType::ALL.iter().map(DType::to_string).collect()).into(),
        ),
        "shape" if required => (
            "The new shape of the whole array across all ranks. One length may be -1, to infer it",
            Array::new(integer()).into(),
        ),
        "shape" => ("Reshapes the body's array before the call", Array::new(natural()).into()),
        "counts" => (
            "How many rows to send to each rank. By default the rows are split evenly",
            Array::new(natural()).into(),
        ),
        "reproducible" => (
            "Combines the ranks' values one at a time in rank order, so rounding is the same in every run",
            schema(Type::Boolean).into(),
        ),
        "compress" => (
            "Converts values to this type while they travel between pods",
            choice(Compression::CHOICES.map(|(_, dtype)| dtype.to_string()).into()).into(),
        ),
        "label" => (
            "A name for this call. The call fails unless all ranks give the same label",
            text(limits::LABEL_BYTES).into(),
        ),
        "timeout" => (
            "How many seconds to wait for other ranks. Defaults to the job's timeout",
            schema(Type::Number).exclusive_minimum(Some(0)).into(),
        ),
        "root" => ("The root, as a rank in the group. Defaults to 0", natural().into()),
        "dst" => ("The rank in the group to send to", natural().into()),
        "src" if required => ("The rank in the group to receive from", natural().into()),
        "src" => ("The rank in the group to receive from. Defaults to any rank", natural().into()),
        "tag" => {
            ("A receive matches only a send with the same tag. Defaults to 0", integer().into())
        }
        "from_axis" => ("The axis that the array is sharded on now", integer().into()),
        "to_axis" => ("The axis to shard the result on", integer().into()),
        "color" => (
            "Ranks with the same color form one group. A rank without a color joins no group",
            integer().into(),
        ),
        "flag" => ("This rank's vote", schema(Type::Boolean).into()),
        "key" if required => ("The name of the saved array", text(limits::KEY_BYTES).into()),
        "key" => {
            ("Orders the ranks in the new group. Defaults to the current rank", integer().into())
        }
        other => unreachable!("the parameter {other} has no description"),
    };
    ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Query)
        .required(if required { Required::True } else { Required::False })
        .explode(Some(false))
        .description(Some(description))
        .schema(Some(schema))
}

fn components() -> Components {
    let group = ParameterBuilder::new()
        .name("group")
        .parameter_in(ParameterIn::Path)
        .required(Required::True)
        .description(Some(
            "world, the name of one of the job's groups, or an id that split returned",
        ))
        .schema(Some(schema(Type::String)));
    let mut components = ComponentsBuilder::new().parameter("group", group.build());
    for (name, required) in CALLS.iter().flat_map(CallKind::parameters) {
        if !required {
            components = components.parameter(name, query_parameter(name, false).build());
        }
    }

    let array = array_body().required(Some(Required::True));
    let roots_array = array_body().description(Some("Only the root needs to send an array"));
    let errors = "The call failed. The status is 400 for invalid arguments, 409 if the ranks made \
        different calls, 410 if the job no longer needs this rank, 413 if a limit was exceeded, 422 \
        for a NaN or an infinity in the input, 502 if a rank was lost, and 504 if the call timed out";
    let with_schema = |description, media_type, name| {
        response(description).content(media_type, Content::new(Some(Ref::from_schema_name(name))))
    };
    components
        .request_body("Array", array.build())
        .request_body("RootsArray", roots_array.build())
        .response("Array", array_response())
        .response("Group", with_schema("This rank's position in the group", JSON, "Group"))
        .response(
            "Agreement",
            with_schema("The result, which is the same on all ranks", JSON, "Agreement"),
        )
        .response("Problem", with_schema(errors, problem::MEDIA_TYPE, "Problem"))
        .schema("Array", array_schema())
        .schema("Group", group_schema())
        .schema("Agreement", agreement_schema())
        .schema("Problem", problem_schema())
        .build()
}

fn response(description: &str) -> ResponseBuilder {
    ResponseBuilder::new().description(description)
}

/// Only JSON has a schema, since the other formats are binary.
fn array_content(format: Format) -> Content {
    Content::new((format == Format::Json).then(|| Ref::from_schema_name("Array")))
}

fn array_body() -> RequestBodyBuilder {
    let mut body = RequestBodyBuilder::new();
    for format in Format::ALL {
        body = body.content(format.media_type(), array_content(format));
    }
    body
}

fn array_response() -> ResponseBuilder {
    let header = |description| {
        HeaderBuilder::new()
            .description(Some(description))
            .schema(Some(schema(Type::String)))
            .build()
    };
    let mut response = response("The result, in the same format as the request")
        .header("Paceline-Dtype", header("The element type of the result"))
        .header("Paceline-Shape", header("The shape of the result, as lengths separated by commas"))
        .header("Paceline-Sender", header("The rank that sent the message"));
    for format in Format::ALL {
        response = response.content(format.media_type(), array_content(format));
    }
    response
}

fn schema(kind: Type) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(kind)
}

fn object(required: impl IntoIterator<Item = (&'static str, Type)>) -> ObjectBuilder {
    let mut object = schema(Type::Object);
    for (name, kind) in required {
        object = object.property(name, schema(kind)).required(name);
    }
    object
}

fn array_schema() -> AnyOfBuilder {
    let not_finite = ObjectBuilder::new().schema_type(SchemaType::AnyValue).enum_values(Some([
        "NaN",
        "Infinity",
        "-Infinity",
    ]));
    AnyOfBuilder::new()
        .item(Object::with_type(SchemaType::from_iter([Type::Number, Type::Boolean])))
        .item(not_finite)
        .item(Array::new(Ref::from_schema_name("Array")))
}

fn group_schema() -> ObjectBuilder {
    let numbers = ["rank", "size", "local_rank", "pod", "epoch"];
    object(numbers.map(|name| (name, Type::Integer))).property("id", schema(Type::String))
}

fn agreement_schema() -> ObjectBuilder {
    object([("agreed", Type::Boolean), ("joiners", Type::Integer)])
}

fn problem_schema() -> ObjectBuilder {
    object([("status", Type::Integer), ("title", Type::String), ("detail", Type::String)])
        .property("ranks", Array::new(schema(Type::Integer)))
        .required("ranks")
}
