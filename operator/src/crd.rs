//! The `CollectiveJob` resource. Its doc comments are what `kubectl explain` shows.

#![allow(clippy::duplicated_attributes, reason = "printer columns share their types")]

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{
    CustomResource, KubeSchema,
    core::{Message, Rule},
};
use paceline_protocol::limits;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A roster of so many pods still fits into one stored object.
pub const PODS: u32 = 4096;

/// A training job whose pods make collective calls through their Paceline sidecars.
#[derive(CustomResource, KubeSchema, Debug, Clone, Serialize, Deserialize)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveJob",
    namespaced,
    status = "Status",
    shortname = "cjob",
    shortname = "cjobs",
    category = "all",
    doc = "A training job whose pods make collective calls through their Paceline sidecars.",
    annotation("helm.sh/resource-policy", "keep"),
    scale(spec_replicas_path = ".spec.pods", status_replicas_path = ".status.members"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Pods", type_ = "integer", json_path = ".spec.pods"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.members"),
    printcolumn(name = "Epoch", type_ = "integer", json_path = ".status.epoch"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[x_kube(
    validation = Rule::new("!has(self.minPods) || self.minPods <= self.pods").message("minPods must not exceed pods"),
    validation = rank_limit(),
    validation = groups_divide(),
    validation = container_exists(),
    validation = trainer_has_command(),
    validation = Rule::new("has(self.minPods) == has(oldSelf.minPods)").message("minPods cannot be added or removed"),
    validation = Rule::new("has(self.minPods) || self.pods == oldSelf.pods").message("pods can change only in a job with minPods"),
    validation = fixed("ranksPerPod"),
    validation = fixed("groups"),
    validation = fixed("container"),
    validation = fixed("maxRestarts"),
    validation = fixed("timeoutSeconds"),
    validation = fixed("maxSavedBytes"),
    validation = fixed("transport"),
    validation = fixed("interface"),
    validation = fixed("checkFinite"),
    validation = fixed("replaceGloo"),
    validation = fixed("providePythonPackage"),
    validation = fixed("sidecarResources"),
    validation = fixed("template"),
)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The number of pods. In a job with minPods it can change while the job runs.
    #[schemars(range(min = 1, max = PODS))]
    pub pods: u32,
    /// How many copies of the trainer's command each pod runs.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = limits::RANKS_PER_POD))]
    pub ranks_per_pod: u32,
    /// Makes the job elastic: it goes on while this many pods remain, and lost pods are replaced.
    #[schemars(range(min = 1, max = PODS))]
    pub min_pods: Option<u32>,
    /// Named groupings of the ranks. Stride times size must divide the number of ranks.
    #[serde(default)]
    #[schemars(extend("maxProperties" = paceline_core::NamedGrouping::LIMIT))]
    #[x_kube(validation = Rule::new("self.all(name, name.matches('^[A-Za-z0-9_-]{1,63}$') && name.lowerAscii() != 'world')")
        .message("a group's name has 1 to 63 letters, digits, - and _, and is not world"))]
    pub groups: BTreeMap<String, Group>,
    /// The name of the container that trains. By default it is the first.
    #[schemars(length(min = 1, max = 63))]
    pub container: Option<String>,
    /// How often failed ranks start again. Ranks that fail together use one restart.
    #[serde(default)]
    #[schemars(range(max = 1_000_000))]
    pub max_restarts: u32,
    /// How long a call waits for other ranks, unless it sets its own timeout. 1800 by default.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub timeout_seconds: Option<u32>,
    /// How much the ranks of one pod may keep with save. 4 GiB by default.
    #[schemars(range(max = 1_u64 << 50))]
    pub max_saved_bytes: Option<u64>,
    /// What carries data between pods: quic (the default), tcp, or tcp-plain, which does not encrypt.
    #[schemars(length(max = 16))]
    #[x_kube(validation = Rule::new("self.lowerAscii() in ['quic', 'tcp', 'tcp-plain']")
        .message("transport is quic, tcp or tcp-plain"))]
    pub transport: Option<String>,
    /// The network between pods, where they have several: an interface's name, or a subnet.
    #[schemars(length(max = 43))]
    #[x_kube(validation = Rule::new("self.matches('^[A-Za-z0-9_.-]{1,15}$') || isCIDR(self)")
        .message("interface is a name, such as net1, or a subnet, such as 10.1.0.0/16"))]
    pub interface: Option<String>,
    /// Fails a reduction to which a rank gives a NaN or an infinity, and names that rank.
    #[serde(default)]
    pub check_finite: bool,
    /// Sends the "gloo" groups of PyTorch programs to Paceline.
    #[serde(default)]
    pub replace_gloo: bool,
    /// Puts the Python package on the trainer's PYTHONPATH, for an image that lacks it.
    #[serde(default)]
    pub provide_python_package: bool,
    /// The sidecar's requests and limits, in place of those that the operator was installed with.
    #[serde(default)]
    #[schemars(schema_with = "any_object")]
    pub sidecar_resources: Option<Value>,
    /// Stops all pods. When it is false again, the job starts from its beginning.
    #[serde(default)]
    pub suspend: bool,
    /// The job fails once it has run for this long.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub active_deadline_seconds: Option<u32>,
    /// The job is deleted this long after it has finished.
    #[schemars(range(max = i32::MAX))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// An ordinary pod template. The trainer must set its command.
    // Kept as JSON, so that a mistake in it cannot stop the watch of all jobs, and so that fields of
    // newer Kubernetes versions pass through.
    #[schemars(schema_with = "pod_template")]
    pub template: Value,
}

/// Rank r is in the group of the ranks that lie a multiple of stride from it, size of them in a row.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Group {
    /// Ranks in each group. By default all that the stride allows, in each epoch.
    #[schemars(range(min = 1, max = limits::RANKS))]
    pub size: Option<u32>,
    /// The distance between a group's ranks.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = limits::RANKS))]
    pub stride: u32,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// Pending, Suspended, Running, Regrouping, Stalled, Ending, Complete or Failed.
    pub state: String,
    /// The Indexed Job that runs the pods.
    pub job_name: Option<String>,
    /// Counts the job's memberships.
    pub epoch: u64,
    /// The number of pods in the current epoch.
    pub members: u32,
    pub restarts: u32,
    /// The first error of the last epoch that had one.
    pub last_verdict: Option<String>,
    /// The members of the current epoch, and then the pods that wait to join.
    pub pods: Vec<PodStatus>,
    pub start_time: Option<Time>,
    pub completion_time: Option<Time>,
    /// Ready, Stalled, Complete and Failed.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodStatus {
    pub index: u32,
    pub name: String,
    pub node: String,
    /// None, for a pod that waits to join.
    pub ranks: Vec<u32>,
    /// For each named grouping, the number of the group that each of those ranks is in.
    pub groups: BTreeMap<String, Vec<u32>>,
}

impl CollectiveJob {
    pub fn is_finished(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.completion_time.is_some())
    }
}

fn one() -> u32 {
    1
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true})
}

/// Only what the rules read. The API server checks the rest when the Indexed Job is made.
fn pod_template(_: &mut SchemaGenerator) -> Schema {
    let object = |required: &str, properties: Value| {
        serde_json::json!({
            "type": "object", "x-kubernetes-preserve-unknown-fields": true, "required": [required], "properties": properties,
        })
    };
    let container = object(
        "name",
        serde_json::json!({
            "name": {"type": "string", "maxLength": 63},
            "command": {"type": "array", "items": {"type": "string"}},
        }),
    );
    let containers = serde_json::json!({"containers": {"type": "array", "minItems": 1, "maxItems": 256, "items": container}});
    Schema::try_from(object("spec", serde_json::json!({"spec": object("containers", containers)})))
        .expect("it is an object")
}

fn rule(rule: String, message: String) -> Rule {
    Rule::new(rule).message(Message::Message(message))
}

fn fixed(field: &str) -> Rule {
    let same = format!(
        "has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
    );
    rule(same, format!("{field} cannot change; delete the job and apply it again"))
}

fn rank_limit() -> Rule {
    let most = limits::RANKS;
    rule(
        format!("self.pods * self.ranksPerPod <= {most}"),
        format!("a job has at most {most} ranks"),
    )
}

fn groups_divide() -> Rule {
    let fits = "self.pods * self.ranksPerPod % (self.groups[g].stride * (has(self.groups[g].size) ? self.groups[g].size : 1)) == 0";
    let message = format!(
        "'group %s does not divide the world: its stride times its size must divide %d ranks'\
         .format([self.groups.filter(g, !({fits}))[0], self.pods * self.ranksPerPod])"
    );
    Rule::new(format!("self.groups.all(g, {fits})")).message(Message::Expression(message))
}

fn container_exists() -> Rule {
    Rule::new(
        "!has(self.container) || self.template.spec.containers.exists(c, c.name == self.container)",
    )
    .message(Message::Expression("'the template has no container named ' + self.container".into()))
}

fn trainer_has_command() -> Rule {
    Rule::new(
        "self.template.spec.containers.all(c, has(c.command) && size(c.command) > 0 \
         || c.name != (has(self.container) ? self.container : self.template.spec.containers[0].name))",
    )
    .message("the trainer must set command: Paceline runs it once for each rank, and cannot see an image's entrypoint")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_job_of_v1alpha1_opens_whole() {
        let stored: Value = include_str!("../fixtures/job-v1alpha1.json").parse().unwrap();
        let read = serde_json::json!(CollectiveJob::deserialize(&stored).unwrap());
        for part in ["spec", "status"] {
            for (name, value) in stored[part].as_object().unwrap() {
                assert_eq!(&read[part][name], value, "{part}.{name}");
            }
        }
    }
}
