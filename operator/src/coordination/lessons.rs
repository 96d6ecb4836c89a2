//! What a job has learned from its stragglers, kept in two annotations of its Job for the next
//! leader. Each is a list with commas.

use std::collections::BTreeMap;

use paceline_coordinator::Lessons;
use paceline_core::PodIndex;
use serde_json::{Value, json};

const SLOW_NODES: &str = "paceline.dev/slow-nodes";
const BUSY_INDEXES: &str = "paceline.dev/busy-indexes";

pub fn read(annotations: &BTreeMap<String, String>) -> Lessons {
    let list = |key| {
        let items = annotations.get(key).into_iter().flat_map(|list| list.split(','));
        items.map(str::trim).filter(|item| !item.is_empty())
    };
    Lessons {
        slow_nodes: list(SLOW_NODES).map(str::to_owned).collect(),
        busy_seats: list(BUSY_INDEXES).filter_map(|it| it.parse().ok()).map(PodIndex).collect(),
    }
}

pub fn patch(Lessons { slow_nodes, busy_seats }: &Lessons) -> Value {
    let busy = Vec::from_iter(busy_seats.iter().map(PodIndex::to_string));
    json!({"metadata": {"annotations": {SLOW_NODES: slow_nodes.join(","), BUSY_INDEXES: busy.join(",")}}})
}
