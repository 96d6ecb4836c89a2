//! What pods say for people to read. No decision depends on it.

use std::{collections::BTreeMap, sync::Arc};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    insight::{self, Finding},
    roster::PublicKey,
};

use super::Membership;

/// All of it must fit into one Kubernetes object.
const LAST_CALLS_BYTES: usize = 768 << 10;
const FINDINGS: usize = 16;

/// The pods' last calls, as of the latest epoch that had a verdict.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct LastCalls {
    pub epoch: Epoch,
    pods: BTreeMap<PodIndex, Arc<str>>,
}

impl LastCalls {
    /// An `insight::Trace`, or `None` if no epoch has failed.
    pub fn to_json(&self) -> Option<String> {
        let pods: Vec<&str> = self.pods.values().map(|json| &**json).collect();
        let version = insight::VERSION;
        (!pods.is_empty())
            .then(|| format!(r#"{{"version":{version},"pods":[{}]}}"#, pods.join(",")))
    }
}

impl Membership {
    pub fn note_findings(&mut self, key: PublicKey, mut findings: Vec<Finding>) {
        if self.pods.get(&key).is_some_and(|pod| pod.seated) {
            findings.truncate(FINDINGS);
            self.findings = (self.epoch(), findings);
        }
    }

    pub fn keep_last_calls(&mut self, key: PublicKey, json: String) {
        let Some(index) = self.pods.get(&key).filter(|pod| pod.seated).map(|pod| pod.member.index)
        else {
            return;
        };
        let (epoch, kept) = (self.epoch(), Arc::make_mut(&mut self.last_calls));
        if kept.epoch != epoch {
            *kept = LastCalls { epoch, pods: BTreeMap::new() };
        }
        if kept.pods.values().map(|json| json.len()).sum::<usize>() + json.len() <= LAST_CALLS_BYTES
        {
            kept.pods.insert(index, json.into());
        }
    }
}
