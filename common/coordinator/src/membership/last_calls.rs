//! The calls that the pods made last before a failure, which `paceline trace` shows.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::PodIndex;
use paceline_protocol::{Epoch, insight};

/// All pods' calls together must fit into one Kubernetes object.
const LAST_CALLS_BYTES: usize = 768 << 10;

/// The pods' last calls, as of the latest epoch that had a failure report.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct LastCalls {
    pub epoch: Epoch,
    pods: BTreeMap<PodIndex, Arc<str>>,
    bytes: usize,
}

impl LastCalls {
    /// An `insight::Trace`, or `None` if no epoch has failed.
    pub fn to_json(&self) -> Option<String> {
        let pods: Vec<&str> = self.pods.values().map(|json| &**json).collect();
        let version = insight::VERSION;
        (!pods.is_empty())
            .then(|| format!(r#"{{"version":{version},"pods":[{}]}}"#, pods.join(",")))
    }

    /// Adds one pod's calls if they fit, and forgets those of any other epoch.
    pub(super) fn add(&mut self, epoch: Epoch, pod: PodIndex, json: String) {
        if self.epoch != epoch {
            *self = Self { epoch, ..Self::default() };
        }
        if self.bytes + json.len() <= LAST_CALLS_BYTES {
            self.bytes += json.len();
            self.bytes -= self.pods.insert(pod, json.into()).map_or(0, |older| older.len());
        }
    }
}
