//! One elastic `CollectiveJob` under the real operator. The rig plays the Job controller, the
//! kubelets and the sidecars. Each step returns when all sidecars have seen its result.

mod api;
mod operator;
mod sidecar;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use paceline_identity::Identity;
use paceline_protocol::{
    Epoch,
    roster::{Message, PublicKey, Report, Standing, Topic},
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    task::AbortHandle,
    time::timeout,
};

use self::{
    api::Api,
    operator::Operator,
    sidecar::{Heard, Sidecar},
};

const JOB: &str = "pretraining";
const STEP_TIME: Duration = Duration::from_secs(400);

struct Pod {
    key: PublicKey,
    report: watch::Sender<Report>,
    messages: mpsc::UnboundedSender<Message>,
    heard: watch::Receiver<Heard>,
    task: AbortHandle,
}

pub struct Rig {
    pub operator: Operator,
    api: Api,
    api_address: SocketAddr,
    job: Value,
    size: u32,
    is_compact: fn(u32) -> bool,
    pods: BTreeMap<u32, Pod>,
    epoch: Epoch,
}

async fn within<T>(what: &str, step: impl Future<Output = T>) -> T {
    timeout(STEP_TIME, step).await.unwrap_or_else(|_| panic!("waited in vain for {what}"))
}

fn pod_name(index: u32) -> String {
    format!("{JOB}-{index}-x7k2p")
}

/// A running pod of the Job, with the status that a kubelet writes.
fn pod_object(job: &Value, index: u32) -> Value {
    let mut pod = job["spec"]["template"].clone();
    let (time, address) = ("2026-01-01T00:00:00Z", format!("fd00:10:244:{index:x}::2"));
    let condition = |name| json!({"type": name, "status": "True", "lastTransitionTime": time});
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let container = |name| {
        json!({
            "name": name, "ready": true, "started": true, "restartCount": 0,
            "image": "registry.example.com/team/image:1.0",
            "imageID": format!("registry.example.com/team/image@sha256:{index:064x}"),
            "containerID": format!("containerd://{index:064x}"),
            "state": {"running": {"startedAt": time}},
        })
    };
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": JOB, "uid": job["metadata"]["uid"], "controller": true});
    let index_name = "batch.kubernetes.io/job-completion-index";
    let patch = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod_name(index),
            "ownerReferences": [owner],
            "annotations": {index_name: index.to_string()},
            "labels": {index_name: index.to_string(), "batch.kubernetes.io/job-name": JOB, "job-name": JOB},
        },
        "spec": {"nodeName": format!("gpu-node-{index}.eu-west-1.compute.internal")},
        "status": {
            "phase": "Running", "startTime": time, "podIP": address, "podIPs": [{"ip": address}],
            "conditions": conditions.map(condition),
            "containerStatuses": [container("trainer")],
            "initContainerStatuses": [container("paceline")],
        },
    });
    json_patch::merge(&mut pod, &patch);
    pod
}

impl Rig {
    /// Returns once the operator has made the job's Indexed Job, which has no pods yet.
    pub async fn new(size: u32, is_compact: fn(u32) -> bool) -> Self {
        paceline_io::allow_open_files(u64::MAX);
        let api = Api::default();
        let api_address = api.serve().await;
        let named = json!({"name": "paceline"});
        api.put("services", json!({"metadata": named, "spec": {"clusterIP": Operator::address()}}));
        let template = json!({"spec": {"containers": [{"name": "trainer", "command": ["train"]}]}});
        let spec = json!({"pods": size, "minPods": size / 2, "template": template});
        let job = json!({"apiVersion": "paceline.dev/v1alpha1", "kind": "CollectiveJob", "metadata": {"name": JOB}, "spec": spec});
        api.put("collectivejobs", job);
        let operator = Operator::start(api_address);
        let mut job = within("a Job", api.until("jobs", JOB, |job| Some(job.clone()))).await;
        job["status"] = json!({"startTime": "2026-01-01T00:00:00Z"});
        let job = api.put("jobs", job);
        let (pods, epoch) = (BTreeMap::new(), Epoch(0));
        Self { operator, api, api_address, job, size, is_compact, pods, epoch }
    }

    pub fn heard(&self) -> impl Iterator<Item = (u32, Heard)> {
        self.pods.iter().map(|(index, pod)| (*index, pod.heard.borrow().clone()))
    }

    /// Makes all pods at once, and waits for the first epoch.
    pub async fn start(&mut self) {
        let secret = self.api.get("secrets", "paceline-keys").expect("a secret");
        let key: k8s_openapi::ByteString =
            serde_json::from_value(secret["data"]["coordinator-1.key"].clone()).expect("a key");
        let key = Identity::from_pkcs8(&key.0).expect("a key").public_key();
        for index in 0..self.size {
            self.api.put("pods", pod_object(&self.job, index));
            let identity = Identity::generate().expect("a key");
            let report = watch::Sender::new(Report { awaits_start: true, ..Report::default() });
            let (messages, outbox) = mpsc::unbounded_channel();
            let (hears, heard) = watch::channel(Heard::default());
            let own_key = identity.public_key();
            let sidecar = Sidecar {
                name: pod_name(index),
                compact: (self.is_compact)(index),
                keeps_roster: index < 8,
                coordinator: ((Operator::address(), 7700).into(), key),
                identity,
                report: report.subscribe(),
                messages: messages.clone(),
                heard: hears,
            };
            let task = tokio::spawn(sidecar.run(outbox)).abort_handle();
            self.pods.insert(index, Pod { key: own_key, report, messages, heard, task });
            tokio::task::yield_now().await;
        }
        self.next_epoch().await;
    }

    async fn until_all(&mut self, what: &str, holds: impl Fn(u32, &Heard) -> bool) {
        let all = async {
            for (index, pod) in &mut self.pods {
                pod.heard.wait_for(|heard| holds(*index, heard)).await.expect("a sidecar");
            }
        };
        within(what, all).await
    }

    /// Pods report in a random order.
    async fn report_all(&self, report: Report) {
        let mut pods: Vec<_> = self.pods.values().collect();
        pods.shuffle(&mut StdRng::seed_from_u64(self.epoch.0));
        for pod in pods {
            pod.report.send_replace(Report { epoch: self.epoch, warm: true, ..report.clone() });
            tokio::task::yield_now().await;
        }
    }

    async fn next_epoch(&mut self) {
        let epoch = Epoch(self.epoch.0 + 1);
        self.until_all("the next epoch", |_, heard| heard.progress.epoch == epoch).await;
        self.epoch = epoch;
        let expected: Vec<_> = self.pods.iter().map(|(index, pod)| (*index, pod.key)).collect();
        for roster in self.heard().filter_map(|(_, heard)| heard.roster) {
            let members = roster.members.iter().map(|member| (member.index.0, member.key));
            assert!(roster.epoch == epoch && members.eq(expected.iter().copied()));
        }
        self.report_all(Report::default()).await;
    }

    /// Waits until the job's status shows the current epoch.
    pub async fn settle(&self) {
        let runs = |job: &Value| {
            let status = &job["status"];
            (status["epoch"] == self.epoch.0 && status["state"] == "Running").then_some(())
        };
        within("the status", self.api.until("collectivejobs", JOB, runs)).await
    }

    /// The format and the size of the stored roster.
    pub fn stored_roster(&self) -> (u64, usize) {
        let stored = self.api.all("collectiverosters").pop().expect("a roster");
        (stored["spec"]["format"].as_u64().expect("a format"), stored.to_string().len())
    }

    /// The first pod asks all others for an answer of this size. Returns how many it got.
    pub async fn survey(&mut self, bytes: u64) -> usize {
        let others = self.pods.len() - 1;
        let first = self.pods.values_mut().next().expect("a pod");
        first.messages.send(Message::Ask { id: bytes, topic: Topic::Trace }).expect("a sidecar");
        let answered = first.heard.wait_for(|heard| heard.answers >= others);
        within("the answers", answered).await.expect("a sidecar").answers
    }

    /// Deletes a pod. Once the others have heard of that, they report a failure and regroup.
    pub async fn lose_pod_and_regroup(&mut self) {
        let lost = self.size / 3 + self.epoch.0 as u32;
        self.pods.remove(&lost).expect("a pod").task.abort();
        self.api.delete("pods", &pod_name(lost));
        let knows = |_, heard: &Heard| heard.progress.gone.iter().any(|(pod, _)| pod.0 == lost);
        self.until_all("the news of the loss", knows).await;
        for (index, pod) in &self.pods {
            let json = json!({"name": pod_name(*index), "calls": ["x".repeat(200)]}).to_string();
            pod.messages.send(Message::LastCalls { json }).expect("a sidecar");
        }
        let failure_report = Some(format!("lost pod {}", pod_name(lost)));
        self.report_all(Report { standing: Standing::Ready, failure_report, ..Report::default() })
            .await;
        self.next_epoch().await;
    }

    /// Kills the operator, and waits until all sidecars have registered with a new one.
    pub async fn replace_operator(&mut self) {
        let before: BTreeMap<_, _> =
            self.heard().map(|(index, heard)| (index, heard.connections)).collect();
        self.operator.kill();
        self.operator = Operator::start(self.api_address);
        self.until_all("a new operator", |index, heard| heard.connections > before[&index]).await;
    }

    /// Waits until the coordinator has seen all ranks finish.
    pub async fn finish(&mut self) {
        self.report_all(Report { standing: Standing::Finished, ..Report::default() }).await;
        let ends = |job: &Value| {
            let message = job["status"]["conditions"][0]["message"].as_str()?;
            message.starts_with("the ranks have finished").then_some(())
        };
        within("the end", self.api.until("collectivejobs", JOB, ends)).await;
    }
}
