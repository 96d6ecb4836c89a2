//! Every route, call and parameter. The router, the checks of a query and the OpenAPI document are
//! all made from these tables, so they cannot drift apart.

use paceline_protocol::session;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Own,
    /// A POST for each of [`CALLS`]. The others are GETs.
    Calls,
    Status,
    Trace,
    Metrics,
    Session,
    Document,
}

/// Each with its path and its summary.
pub const ROUTES: [(Route, &str, &str); 7] = [
    (
        Route::Own,
        "/v1/self",
        "This rank's number and the size of the world, and the same for each named group",
    ),
    (Route::Calls, "/v1/groups/{group}/{call}", ""),
    (Route::Status, "/v1/status", "Which ranks are waiting for which, and what slows the job down"),
    (Route::Trace, "/v1/trace", "The recent calls of all ranks"),
    (Route::Metrics, "/metrics", "This pod's Prometheus metrics"),
    (
        Route::Session,
        session::PATH,
        "Upgrades the connection to the shared-memory protocol of the client libraries",
    ),
    (Route::Document, "/openapi.json", "This document"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Array,
    /// From the root, and perhaps from others.
    RootsArray,
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gives {
    Array,
    /// At the root; others get nothing.
    RootsArray,
    /// If there is one.
    SavedArray,
    Group,
    Agreement,
    Nothing,
}

pub struct CallKind {
    pub name: &'static str,
    pub summary: &'static str,
    pub takes: Takes,
    pub gives: Gives,
    /// Names, each followed by `!` if it is required.
    parameters: &'static str,
}

impl CallKind {
    /// Each parameter's name, and whether it is required.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.parameters
            .split_whitespace()
            .map(|name| (name.trim_end_matches('!'), name.ends_with('!')))
    }
}

macro_rules! calls {
    ($($name:literal $takes:ident -> $gives:ident, $parameters:literal, $summary:literal;)+) => {
        &[$(CallKind { name: $name, summary: $summary, takes: Takes::$takes, gives: Gives::$gives, parameters: $parameters }),+]
    };
}

pub const CALLS: &[CallKind] = calls! {
    "allreduce" Array -> Array, "op dtype shape reproducible compress label timeout",
        "Reduces all ranks' arrays, and returns the result to every rank";
    "reduce" Array -> RootsArray, "op root dtype shape reproducible compress label timeout",
        "Reduces all ranks' arrays, and returns the result to the root";
    "reduce-scatter" Array -> Array, "op dtype shape reproducible compress label timeout",
        "Reduces all ranks' arrays, splits the result along axis 0, and returns one part to each rank";
    "broadcast" RootsArray -> Array, "root dtype shape label timeout",
        "Returns the root's array to every rank";
    "allgather" Array -> Array, "dtype shape label timeout",
        "Concatenates all ranks' arrays along axis 0, and returns the result to every rank";
    "gather" Array -> RootsArray, "root dtype shape label timeout",
        "Concatenates all ranks' arrays along axis 0, and returns the result to the root";
    "scatter" RootsArray -> Array, "root dtype shape label timeout",
        "Splits the root's array along axis 0, and returns one part to each rank";
    "alltoall" Array -> Array, "counts dtype shape label timeout",
        "Sends some rows to each rank, and returns the rows that all ranks sent to this one";
    "redistribute" Array -> Array, "from_axis! to_axis! dtype shape label timeout",
        "Reshards a distributed array from one axis to another, and returns this rank's new shard";
    "reshape" Array -> Array, "shape! dtype label timeout",
        "Reshapes a distributed array that is sharded on axis 0, and returns this rank's new shard";
    "send" Array -> Nothing, "dst! tag dtype shape timeout",
        "Sends an array to one rank";
    "recv" Nothing -> Array, "src tag timeout",
        "Receives the next array that was sent to this rank with this tag";
    "sendrecv" Array -> Array, "dst! src! tag dtype shape timeout",
        "Sends an array to one rank while receiving an array from another";
    "barrier" Nothing -> Nothing, "label timeout",
        "Waits until all ranks of the group have made this call";
    "split" Nothing -> Group, "color key label timeout",
        "Makes a new group for each color, whose ranks are ordered by key and then by their old rank";
    "agree" Nothing -> Agreement, "flag! label timeout",
        "Returns true only if every rank passed true, and the number of pods that wait to join or leave";
    "save" Array -> Nothing, "key! dtype shape",
        "Stores an array in the sidecar's memory, where it survives a restart of this rank";
    "load" Nothing -> SavedArray, "key!",
        "Returns the array that this rank saved under this key, if there is one";
    "regroup" Nothing -> Group, "timeout",
        "Waits for the next membership epoch, and returns this rank's position in the new world";
    "close" Nothing -> Nothing, "",
        "Frees a group that split made";
};
