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
    (Route::Own, "/v1/self", "This rank's place in the job and in its named groups"),
    (Route::Calls, "/v1/groups/{group}/{call}", ""),
    (Route::Status, "/v1/status", "Who waits for whom in the whole job, and what slows it down"),
    (Route::Trace, "/v1/trace", "The recent calls of all ranks"),
    (Route::Metrics, "/metrics", "This pod's Prometheus metrics"),
    (Route::Session, session::PATH, "Upgrade to a client library's session"),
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
        "The reduction of all ranks' arrays";
    "reduce" Array -> RootsArray, "op root dtype shape reproducible compress label timeout",
        "The reduction, at the root";
    "reduce-scatter" Array -> Array, "op dtype shape reproducible compress label timeout",
        "This rank's block of the reduction";
    "broadcast" RootsArray -> Array, "root dtype shape label timeout",
        "The root's array";
    "allgather" Array -> Array, "dtype shape label timeout",
        "All ranks' arrays, joined on axis 0";
    "gather" Array -> RootsArray, "root dtype shape label timeout",
        "All ranks' arrays, joined on axis 0, at the root";
    "scatter" RootsArray -> Array, "root dtype shape label timeout",
        "This rank's block of the root's array";
    "alltoall" Array -> Array, "counts dtype shape label timeout",
        "Send rows to each rank, and get those of each";
    "redistribute" Array -> Array, "from_axis! to_axis! dtype shape label timeout",
        "An array that is sharded on one axis, as blocks of another";
    "reshape" Array -> Array, "shape! dtype label timeout",
        "An array that is sharded on axis 0, as blocks of another global shape";
    "send" Array -> Nothing, "dst! tag dtype shape timeout",
        "Send an array to one rank";
    "recv" Nothing -> Array, "src tag timeout",
        "The next message with this tag";
    "sendrecv" Array -> Array, "dst! src! tag dtype shape timeout",
        "Send and receive at once";
    "barrier" Nothing -> Nothing, "label timeout",
        "Wait for all ranks";
    "split" Nothing -> Group, "color key label timeout",
        "A group for each color, ordered by key and then by rank";
    "agree" Nothing -> Agreement, "flag! label timeout",
        "The and of all flags, and the number of pods that wait for a regroup";
    "save" Array -> Nothing, "key! dtype shape",
        "Keep an array in the sidecar, for this pod and local rank";
    "load" Nothing -> SavedArray, "key!",
        "The array that was saved under this key";
    "regroup" Nothing -> Group, "timeout",
        "The world of a newer epoch";
    "close" Nothing -> Nothing, "",
        "Free a group that split made";
};
