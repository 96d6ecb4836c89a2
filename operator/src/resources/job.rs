//! The `CollectiveJob` resource. Its doc comments are what `kubectl explain` shows.

#![allow(clippy::duplicated_attributes, reason = "printer columns share their types")]

use std::{collections::BTreeMap, ops::RangeInclusive};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{
    CustomResource, KubeSchema,
    core::{Message, Rule},
};
use paceline_protocol::limits;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The roster of this many pods still fits into one Kubernetes object.
pub const MAX_PODS: u32 = 4096;
pub const DAY_SECONDS: u32 = 86_400;
pub const SOCKET_BUFFER_BYTES: RangeInclusive<u64> = 64 << 10..=512 << 20;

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
    validation = Rule::new("!has(self.spares) || self.spares == 0 || self.pods >= oldSelf.pods").message("a job with spares cannot be scaled down"),
    validation = spares_fit(),
    validation = fixed("spares"),
    validation = fixed("swapStragglers"),
    validation = fixed("peerTimeoutSeconds"),
    validation = fixed("graceSeconds"),
    validation = fixed("drainSeconds"),
    validation = fixed("lanes"),
    validation = fixed("socketBufferBytes"),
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
    /// The number of pods. It can be changed while the job runs only if minPods is set.
    #[schemars(range(min = 1, max = MAX_PODS))]
    pub pods: u32,
    /// The number of ranks in each pod. Each rank is one process that runs the training container's command.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = limits::RANKS_PER_POD))]
    pub ranks_per_pod: u32,
    /// Makes the job elastic: it continues while at least this many pods remain, and lost pods are replaced.
    #[schemars(range(min = 1, max = MAX_PODS))]
    pub min_pods: Option<u32>,
    /// How many more pods are kept started, with no ranks running, to take the place of a pod that is lost.
    #[schemars(range(max = MAX_PODS))]
    pub spares: Option<u32>,
    /// Whether a pod that keeps holding the job back is exchanged for a spare. Defaults to true.
    pub swap_stragglers: Option<bool>,
    /// Whether a PodDisruptionBudget refuses the evictions that would lose the job's state. Defaults to true.
    pub disruption_budget: Option<bool>,
    /// Named ways to split the ranks into process groups, such as for tensor or data parallelism. For each entry, stride times size must divide the world size.
    #[serde(default)]
    #[schemars(extend("maxProperties" = paceline_core::NamedGrouping::LIMIT))]
    #[x_kube(validation = Rule::new("self.all(name, name.matches('^[A-Za-z0-9_-]{1,63}$') && name.lowerAscii() != 'world')")
        .message("a group's name must have 1 to 63 letters, digits, - or _, and must not be 'world'"))]
    pub groups: BTreeMap<String, Group>,
    /// The name of the training container. Defaults to the first container of the template.
    #[schemars(length(min = 1, max = 63))]
    pub container: Option<String>,
    /// How many times the job may restart failed ranks, in total. Ranks that fail together count as one restart.
    #[serde(default)]
    #[schemars(range(max = 1_000_000))]
    pub max_restarts: u32,
    /// How many seconds a call waits for other ranks before it fails, unless the call sets its own timeout. Defaults to 1800.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub timeout_seconds: Option<u32>,
    /// How many seconds a sidecar may be silent before its pod counts as lost. Defaults to 5, or 60 in a job that can neither shrink nor restart.
    #[schemars(range(min = 2, max = DAY_SECONDS))]
    pub peer_timeout_seconds: Option<u32>,
    /// How many seconds the other ranks have to exit after the job has failed, before they get SIGTERM. Defaults to 10.
    #[schemars(range(max = DAY_SECONDS))]
    pub grace_seconds: Option<u32>,
    /// For at most how many seconds SIGTERM is held back, so that the ranks can leave between two steps. Defaults to half of the pod's grace period, and without Loop to at most 7.
    #[schemars(range(max = DAY_SECONDS))]
    pub drain_seconds: Option<u32>,
    /// The number of parallel connections between two pods. The default depends on the sidecar's cores.
    #[schemars(range(min = 1, max = limits::LANES))]
    pub lanes: Option<u32>,
    /// The buffer size that each UDP socket asks for. Defaults to 4 MiB.
    #[schemars(range(min = *SOCKET_BUFFER_BYTES.start(), max = *SOCKET_BUFFER_BYTES.end()))]
    pub socket_buffer_bytes: Option<u64>,
    /// How many bytes the ranks of one pod may store in their sidecar's memory, with save() and as checkpoints. The sidecar requests that much more memory. Defaults to the training container's memory request, up to 4 GiB.
    #[schemars(range(max = 1_u64 << 50))]
    pub max_saved_bytes: Option<u64>,
    /// The protocol that carries data between pods: quic (the default), tcp, or tcp-plain. tcp-plain is not encrypted.
    #[schemars(length(max = 16))]
    #[x_kube(validation = Rule::new("self.lowerAscii() in ['quic', 'tcp', 'tcp-plain']")
        .message("transport must be quic, tcp or tcp-plain"))]
    pub transport: Option<String>,
    /// The network to use between pods that have several, as an interface name (net1) or a subnet (10.1.0.0/16). Defaults to the network of the pod's IP.
    #[schemars(length(max = 43))]
    #[x_kube(validation = Rule::new("self.matches('^[A-Za-z0-9_.-]{1,15}$') || isCIDR(self)")
        .message("interface must be a name, such as net1, or a subnet, such as 10.1.0.0/16"))]
    pub interface: Option<String>,
    /// If true, a reduction fails when a rank's input contains a NaN or an infinity, and the error names that rank.
    #[serde(default)]
    pub check_finite: bool,
    /// If true, PyTorch process groups that ask for the "gloo" backend use Paceline instead, with no change to the script.
    #[serde(default)]
    pub replace_gloo: bool,
    /// If true, the paceline Python package is added to the training container's PYTHONPATH, so the image need not include it.
    #[serde(default)]
    pub provide_python_package: bool,
    /// The sidecar's resource requests and limits. They replace the defaults from the operator's Helm values.
    #[serde(default)]
    #[schemars(schema_with = "any_object")]
    pub sidecar_resources: Option<Value>,
    /// If true, all pods are stopped. When it is set back to false, new pods run the command from its beginning.
    #[serde(default)]
    pub suspend: bool,
    /// The job fails once it has run for this many seconds.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub active_deadline_seconds: Option<u32>,
    /// The job is deleted this many seconds after it has completed or failed.
    #[schemars(range(max = i32::MAX))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// An ordinary pod template. The training container must set command, because Paceline cannot see an image's entrypoint.
    // Kept as JSON, so that a mistake in it cannot stop the watch of all jobs, and so that fields of
    // newer Kubernetes versions pass through.
    #[schemars(schema_with = "pod_template")]
    pub template: Value,
}

/// One way to split the ranks into groups. Each group has size ranks that are stride apart. With 8 ranks, size 2 gives [0, 1], [2, 3] and so on, and stride 2 gives [0, 2, 4, 6] and [1, 3, 5, 7].
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Group {
    /// The number of ranks in each group. Defaults to the world size divided by stride, so the groups grow and shrink with an elastic job.
    #[schemars(range(min = 1, max = limits::RANKS))]
    pub size: Option<u32>,
    /// The difference between one rank of a group and the next.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = limits::RANKS))]
    pub stride: u32,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// Pending, Suspended, Running, Regrouping, Stalled, Disconnected, Ending, Complete or Failed.
    pub state: String,
    /// The name of the Indexed Job that runs the pods.
    pub job_name: Option<String>,
    /// The membership epoch, which increases each time the job forms a new set of member pods. It is unrelated to training epochs.
    pub epoch: u64,
    /// The number of pods that are members of the current membership epoch.
    pub members: u32,
    /// The number of spares that are ready to take the place of a member.
    pub spares: u32,
    /// How many of the restarts that maxRestarts allows have been used.
    pub restarts: u32,
    /// The error that made calls fail most recently, with its membership epoch. Of several errors in one epoch, this is the first.
    pub last_verdict: Option<String>,
    /// The member pods, followed by the pods that are waiting to join.
    pub pods: Vec<PodStatus>,
    /// When the job started, or was last resumed.
    pub start_time: Option<Time>,
    /// When the job completed or failed.
    pub completion_time: Option<Time>,
    /// The conditions Ready and Stalled, and Complete or Failed once the job has ended.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodStatus {
    /// The pod's place in the job. Without spares, that is its completion index in the Indexed Job.
    pub index: u32,
    /// The pod's name.
    pub name: String,
    /// The node that the pod runs on.
    pub node: String,
    /// The pod's ranks. The list is empty while the pod is waiting to join.
    pub ranks: Vec<u32>,
    /// For each entry of spec.groups, the index of the group that each of the pod's ranks belongs to.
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

/// Describes only the fields that the validation rules read.
/// The API server checks the rest when the Indexed Job is made.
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

fn spares_fit() -> Rule {
    rule(
        format!("!has(self.spares) || self.pods + self.spares <= {MAX_PODS}"),
        format!("a job has at most {MAX_PODS} pods, including its spares"),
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
    .message("the training container must set command: Paceline runs it once for each rank, and cannot see an image's entrypoint")
}
