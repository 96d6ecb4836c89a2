//! As much of a Kubernetes API server as the operator uses: objects in memory, with lists,
//! watches, resource versions, token reviews and etcd's limit on an object's size.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Query, State},
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

const OBJECT_BYTES: usize = 1536 << 10;

/// All objects are in one namespace.
#[derive(Default)]
struct Objects {
    /// By their kind's plural, and their name.
    kinds: BTreeMap<String, BTreeMap<String, Value>>,
    /// Every change, with its kind. A resource version is a length of this list.
    changes: Vec<(String, Bytes)>,
}

#[derive(Clone, Default)]
pub struct Api {
    objects: Arc<Mutex<Objects>>,
    changed: watch::Sender<()>,
}

fn refusal(code: StatusCode, reason: &str) -> Response {
    let status = json!({"kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": reason});
    (code, Json(status)).into_response()
}

impl Api {
    pub async fn serve(&self) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let address = listener.local_addr().expect("an address");
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        let router = Router::new().fallback(handle).layer(DefaultBodyLimit::disable());
        tokio::spawn(axum::serve(listener, router.with_state(self.clone())).into_future());
        address
    }

    fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock().expect("no panic")
    }

    pub fn all(&self, kind: &str) -> Vec<Value> {
        self.objects().kinds.get(kind).into_iter().flat_map(|all| all.values().cloned()).collect()
    }

    pub fn get(&self, kind: &str, name: &str) -> Option<Value> {
        self.objects().kinds.get(kind)?.get(name).cloned()
    }

    pub fn put(&self, kind: &str, mut object: Value) -> Value {
        let mut objects = self.objects();
        let name = object["metadata"]["name"].as_str().expect("a name").to_owned();
        object["metadata"]["namespace"] = "default".into();
        object["metadata"]["uid"] = format!("uid-{name}").into();
        object["metadata"]["resourceVersion"] = (objects.changes.len() + 1).to_string().into();
        let old = objects.kinds.entry(kind.into()).or_default().insert(name, object.clone());
        self.record(&mut objects, kind, if old.is_some() { "MODIFIED" } else { "ADDED" }, &object);
        object
    }

    pub fn delete(&self, kind: &str, name: &str) {
        let mut objects = self.objects();
        let object = objects.kinds.get_mut(kind).and_then(|all| all.remove(name));
        self.record(&mut objects, kind, "DELETED", &object.expect("an object"));
    }

    fn record(&self, objects: &mut Objects, kind: &str, change: &str, object: &Value) {
        let line = format!("{{\"type\":\"{change}\",\"object\":{object}}}\n");
        objects.changes.push((kind.into(), line.into()));
        self.changed.send_replace(());
    }

    /// Waits until the object exists, and `check` finds what it looks for there.
    pub async fn until<T>(&self, kind: &str, name: &str, check: impl Fn(&Value) -> Option<T>) -> T {
        let mut changed = self.changed.subscribe();
        loop {
            let found = self.objects().kinds.get(kind).and_then(|all| check(all.get(name)?));
            if let Some(found) = found {
                return found;
            }
            changed.changed().await.expect("we hold the sender");
        }
    }

    fn list(&self, kind: &str, query: &BTreeMap<String, String>) -> Response {
        let number = |name| query.get(name).and_then(|text| text.parse::<usize>().ok());
        let (first, limit) =
            (number("continue").unwrap_or(0), number("limit").unwrap_or(usize::MAX));
        let objects = self.objects();
        let all = objects.kinds.get(kind).into_iter().flat_map(BTreeMap::values);
        let items: Vec<_> = all.skip(first).take(limit).collect();
        let next = (items.len() == limit).then(|| (first + limit).to_string());
        let version = objects.changes.len().to_string();
        let metadata = json!({"resourceVersion": version, "continue": next});
        Json(json!({"metadata": metadata, "items": items})).into_response()
    }

    fn watch(self, kind: String, version: usize) -> Response {
        let start = (self.changed.subscribe(), self, version);
        let changes = stream::unfold(start, async |(mut changed, api, version)| {
            while api.objects().changes.len() <= version {
                changed.changed().await.ok()?;
            }
            let change = api.objects().changes[version].clone();
            Some((change, (changed, api, version + 1)))
        });
        let lines = changes.filter_map(move |(other, line)| {
            std::future::ready((other == kind).then_some(Ok::<_, Infallible>(line)))
        });
        Body::from_stream(lines).into_response()
    }

    fn write(&self, kind: &str, object: Value) -> Response {
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        let old = self.get(kind, object["metadata"]["name"].as_str().expect("a name"));
        if old.as_ref().map(version).unwrap_or_default() != version(&object) {
            return refusal(StatusCode::CONFLICT, "Conflict");
        }
        if object.to_string().len() > OBJECT_BYTES {
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge");
        }
        Json(self.put(kind, object)).into_response()
    }
}

/// A pod's token is its name.
fn review(mut review: Value) -> Response {
    let name = review["spec"]["token"].as_str().expect("a token");
    let extra = json!({
        "authentication.kubernetes.io/pod-name": [name],
        "authentication.kubernetes.io/pod-uid": [format!("uid-{name}")],
    });
    let user = json!({"username": "system:serviceaccount:default:default", "extra": extra});
    review["status"] =
        json!({"authenticated": true, "audiences": review["spec"]["audiences"], "user": user});
    Json(review).into_response()
}

async fn handle(
    State(api): State<Api>,
    method: Method,
    uri: Uri,
    Query(query): Query<BTreeMap<String, String>>,
    body: Bytes,
) -> Response {
    let group_parts = if uri.path().starts_with("/apis/") { 4 } else { 3 };
    let parts: Vec<_> = uri.path().split('/').skip(group_parts).collect();
    let parts = parts.strip_prefix(&["namespaces", "default"]).unwrap_or(&parts);
    let body = serde_json::from_slice(&body).unwrap_or(Value::Null);
    match (method, parts) {
        (Method::POST, ["tokenreviews"]) => review(body),
        (Method::GET, [kind]) if query.contains_key("watch") => {
            api.watch(kind.to_string(), query["resourceVersion"].parse().expect("a version"))
        }
        // The operator lists only the Events of the Job controller, which has none here.
        (Method::GET, ["events"]) => Json(json!({"metadata": {}, "items": []})).into_response(),
        (Method::GET, [kind]) => api.list(kind, &query),
        (Method::POST | Method::PUT, [kind, ..]) => api.write(kind, body),
        (Method::PATCH, [kind @ ("collectivetraces" | "poddisruptionbudgets"), _]) => {
            Json(api.put(kind, body)).into_response()
        }
        (method, [kind, name, ..]) => match (method, api.get(kind, name)) {
            (Method::GET, Some(object)) => Json(object).into_response(),
            (Method::PATCH, Some(mut object)) => {
                json_patch::merge(&mut object, &body);
                api.write(kind, object)
            }
            _ => refusal(StatusCode::NOT_FOUND, "NotFound"),
        },
        _ => refusal(StatusCode::NOT_FOUND, "NotFound"),
    }
}
