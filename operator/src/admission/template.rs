//! Adds the sidecar and the launcher to a pod template.
//!
//! Templates stay JSON throughout, so that fields of newer Kubernetes versions are not lost.

use anyhow::{Context, ensure};
use paceline_protocol::launch::{Contact, POD_FOLDER as FOLDER};
use serde_json::{Value, json};

pub use super::resources::Defaults;
use super::resources::{self, Allowance};
use crate::resources::{
    names::{
        CONTACT_ANNOTATION, SIDECAR_CONTAINER as SIDECAR, SIDECAR_LABEL, TOKEN_AUDIENCE,
        TRAINER_ANNOTATION,
    },
    settings::Settings,
};

const LAUNCHER: &str = "/run/paceline/paceline";
const TOKEN_FOLDER: &str = "/run/paceline-token";
const IMAGE_USER: u32 = 65532;
const METRICS_PORT: u16 = 7701;
/// The replacement of a lost pod can be placed on the dead node, before Kubernetes knows that it is
/// dead. By default it would stay there for five minutes.
const NODE_TAINTS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];
const NODE_SECONDS: u32 = 15;
/// A spot node that shuts down may give a pod only 15 s, whatever its own grace period is.
const DRAIN_SECONDS: u64 = 7;
/// Lists the local volumes that the cluster autoscaler need not spare a node for.
const DISPOSABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

/// What all sidecars of an installation have in common.
#[derive(Debug, Clone)]
pub struct Sidecar {
    pub image: String,
    pub pull_policy: String,
    pub defaults: Defaults,
    pub contact: Contact,
}

/// Returns the value at `path`, creating missing objects on the way. It overwrites nothing.
pub fn entry<'a>(value: &'a mut Value, path: &[&str]) -> anyhow::Result<&'a mut Value> {
    path.iter().try_fold(value, |value, key| {
        ensure!(
            value.is_null() || value.is_object(),
            "cannot set {}: the parent of {key} must be a mapping",
            path.join(".")
        );
        Ok(&mut value[key])
    })
}

fn append(value: &mut Value, path: &[&str], item: Value) -> anyhow::Result<()> {
    let list = entry(value, path)?;
    if list.is_null() {
        *list = json!([]);
    }
    let list = list.as_array_mut().with_context(|| format!("{} must be a list", path.join(".")))?;
    list.push(item);
    Ok(())
}

fn trainer<'a>(template: &'a mut Value, name: Option<&str>) -> anyhow::Result<&'a mut Value> {
    let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
    let found = containers
        .into_iter()
        .flatten()
        .find(|container| name.is_none_or(|name| container["name"] == name));
    found.filter(|container| container.is_object()).with_context(|| {
        format!("the template has no container named {:?}", name.unwrap_or_default())
    })
}

pub fn grace_seconds(template: &Value) -> u64 {
    template["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30)
}

/// Gives the trainer's command the launcher that it has in `old`, whichever release put that there.
pub fn wrap_like(template: &mut Value, mut old: Value, settings: &Settings) -> anyhow::Result<()> {
    *entry(template, &["spec", "restartPolicy"])? = "Never".into();
    let name = settings.container.as_deref();
    if let (Some(old), Some(new)) = (
        trainer(&mut old, name)?["command"].as_array(),
        trainer(template, name)?["command"].as_array_mut(),
    ) && new.first().is_some_and(|program| program != LAUNCHER)
        && let Some(end) = old.iter().position(|word| word == "--")
    {
        new.splice(..0, old[..=end].iter().cloned());
    }
    Ok(())
}

/// Makes the launcher run the trainer's command, unless it does already.
fn wrap(template: &mut Value, settings: &Settings) -> anyhow::Result<()> {
    // The launcher restarts ranks itself, and a sidecar serves only one launcher in its life.
    *entry(template, &["spec", "restartPolicy"])? = "Never".into();
    // Half of the grace period is for reaching a step boundary, and half for what follows.
    let pod_seconds = grace_seconds(template);
    let chosen = settings.drain_seconds.map(u64::from);
    ensure!(
        chosen.is_none_or(|seconds| seconds < pod_seconds.max(1)),
        "the drain time must be less than the pod's terminationGracePeriodSeconds of {pod_seconds}, \
         or the ranks would be killed before they get SIGTERM"
    );
    let handover_seconds = chosen.unwrap_or(pod_seconds / 2);
    let drain_seconds = chosen.unwrap_or(handover_seconds.min(DRAIN_SECONDS));
    let trainer = trainer(template, settings.container.as_deref())?;
    let command = trainer["command"].as_array().filter(|command| !command.is_empty()).with_context(|| {
        format!("container {} must set command: Paceline runs it once for each rank, and cannot see an image's entrypoint", trainer["name"])
    })?;
    if command[0] != LAUNCHER {
        let log = trainer["terminationMessagePath"].as_str().unwrap_or("/dev/termination-log");
        let flags = [
            format!("--sockets={FOLDER}"),
            format!("--drain-time={drain_seconds}"),
            format!("--handover-time={handover_seconds}"),
            format!("--kill-delay={pod_seconds}"),
            format!("--termination-log={log}"),
        ]
        .into_iter()
        .chain(settings.grace_seconds.map(|seconds| format!("--grace={seconds}")))
        .chain(settings.replace_gloo.then(|| "--replace-gloo".into()))
        .chain(settings.provide_python_package.then(|| format!("--python-path={FOLDER}/python")));
        let words =
            [LAUNCHER.to_owned(), "launch".into()].into_iter().chain(flags).chain(["--".into()]);
        trainer["command"] = words.map(Value::from).chain(command.iter().cloned()).collect();
    }
    Ok(())
}

impl Sidecar {
    pub fn inject(&self, template: &mut Value, settings: &Settings) -> anyhow::Result<()> {
        settings.sidecar_resources.iter().try_for_each(resources::check)?;
        wrap(template, settings)?;
        let mut init_containers =
            template["spec"]["initContainers"].as_array().into_iter().flatten();
        // A copy of a Job that was already injected needs nothing more.
        if template["metadata"]["labels"][SIDECAR_LABEL] == "true"
            && init_containers.any(|container| container["name"] == SIDECAR)
        {
            return Ok(());
        }
        *entry(template, &["metadata", "labels", SIDECAR_LABEL])? = "true".into();
        let trainer = trainer(template, settings.container.as_deref())?;
        let (name, given) = (trainer["name"].clone(), trainer.clone());
        append(
            trainer,
            &["volumeMounts"],
            json!({"name": "paceline", "mountPath": FOLDER, "readOnly": true}),
        )?;
        *entry(template, &["metadata", "annotations", TRAINER_ANNOTATION])? = name.clone();
        let shown = entry(
            template,
            &["metadata", "annotations", "kubectl.kubernetes.io/default-container"],
        )?;
        if shown.is_null() {
            *shown = name;
        }
        *entry(template, &["metadata", "annotations", CONTACT_ANNOTATION])? =
            self.contact.to_string().into();
        let disposable = entry(template, &["metadata", "annotations", DISPOSABLE_VOLUMES])?;
        *disposable =
            disposable.as_str().map_or("paceline".into(), |own| format!("{own},paceline")).into();
        let field = json!({"fieldPath": format!("metadata.annotations['{CONTACT_ANNOTATION}']")});
        let contact =
            json!({"downwardAPI": {"items": [{"path": "coordinator", "fieldRef": field}]}});
        let token = json!({"serviceAccountToken": {"audience": TOKEN_AUDIENCE, "expirationSeconds": 3600, "path": "token"}});
        append(template, &["spec", "volumes"], json!({"name": "paceline", "emptyDir": {}}))?;
        append(
            template,
            &["spec", "volumes"],
            json!({"name": "paceline-token", "projected": {"sources": [token, contact]}}),
        )?;
        for key in NODE_TAINTS.iter().filter(|_| settings.outlives_pods()) {
            let mut given = template["spec"]["tolerations"].as_array().into_iter().flatten();
            if !given.any(|toleration| toleration["key"] == *key) {
                let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": NODE_SECONDS});
                append(template, &["spec", "tolerations"], toleration)?;
            }
        }
        // It comes last, so that it registers only once the pod's own preparations are done.
        let allowance = self.defaults.allowance(settings, &template["spec"], &given);
        let sidecar = self.container(settings, &template["spec"], allowance);
        append(template, &["spec", "initContainers"], sidecar)
    }

    fn container(&self, settings: &Settings, pod: &Value, allowance: Allowance) -> Value {
        let mut args = vec![
            "sidecar".into(),
            "--install".into(),
            format!("--sockets={FOLDER}"),
            format!("--token-file={TOKEN_FOLDER}/token"),
            "--address=$(POD_IP)".into(),
            format!("--coordinator={}", self.contact.address),
            format!("--coordinator-key={}", self.contact.key),
            format!("--coordinator-file={TOKEN_FOLDER}/coordinator"),
            "--memory-limit=$(MEMORY_LIMIT)".into(),
            format!("--ranks-per-pod={}", settings.ranks_per_pod),
        ];
        args.extend(settings.groups.iter().map(|group| format!("--group={group}")));
        args.extend(settings.timeout_seconds.map(|seconds| format!("--timeout={seconds}")));
        args.extend(settings.transport.map(|transport| format!("--transport={transport}")));
        args.extend(settings.interface.iter().map(|interface| format!("--interface={interface}")));
        args.extend(allowance.saved_bytes.map(|bytes| format!("--max-saved-bytes={bytes}")));
        args.extend(
            settings.peer_timeout_seconds.map(|seconds| format!("--peer-timeout={seconds}")),
        );
        args.extend(settings.lanes.map(|lanes| format!("--lanes={lanes}")));
        args.extend(settings.socket_buffer_bytes.map(|bytes| format!("--socket-buffer={bytes}")));
        args.extend(settings.check_finite.then(|| "--check-finite".into()));
        args.extend([format!("--metrics-port={METRICS_PORT}"), "--name=$(JOB_NAME)".into()]);
        // On the host's network a declared port would keep other jobs' pods off the node.
        let port = json!({"name": "paceline-stats", "containerPort": METRICS_PORT});
        let ports = Vec::from_iter((pod["hostNetwork"] != true).then_some(port));
        let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        // Without a limit, this is all of the node's memory.
        let memory = json!({"name": "MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}});
        let probe = |period_seconds: u32, failures: u32| {
            json!({
                "exec": {"command": ["/paceline", "probe", format!("--sockets={FOLDER}"), "--wait=5"]},
                "periodSeconds": period_seconds, "timeoutSeconds": 20, "failureThreshold": failures,
            })
        };
        let mut security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        if pod["securityContext"]["runAsUser"] == 0 {
            security["runAsUser"] = IMAGE_USER.into();
        }
        json!({
            "name": SIDECAR,
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "restartPolicy": "Always",
            "command": ["/paceline"],
            "args": args,
            "env": [field("POD_IP", "status.podIP"), field("JOB_NAME", "metadata.labels['job-name']"), memory],
            "ports": ports,
            "resources": allowance.resources,
            "securityContext": security,
            "startupProbe": probe(1, 120),
            // Restarting the sidecar ends the trainer, so the probe must fail for minutes first.
            "livenessProbe": probe(60, 3),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "paceline", "mountPath": FOLDER},
                {"name": "paceline-token", "mountPath": TOKEN_FOLDER, "readOnly": true},
            ],
        })
    }
}

#[cfg(test)]
pub mod tests {
    use paceline_protocol::roster::PublicKey;

    use super::*;

    pub fn sidecar() -> Sidecar {
        Sidecar {
            image: "paceline:1".into(),
            pull_policy: "Never".into(),
            defaults: Defaults { resources: json!({}), limits: json!({}) },
            contact: Contact { address: ([10, 96, 0, 9], 7700).into(), key: PublicKey([7; 32]) },
        }
    }

    fn settings(container: Option<&str>) -> Settings {
        Settings {
            container: container.map(str::to_owned),
            ..Settings::read(&Default::default()).unwrap()
        }
    }

    #[test]
    fn only_the_trainer_changes_and_a_second_injection_changes_nothing() {
        let logger = json!({"name": "logger", "command": ["tail"]});
        let trainer =
            json!({"name": "main", "command": ["python", "--"], "args": ["$(X)"], "newField": 1});
        let mut template = json!({"spec": {"containers": [logger, trainer], "initContainers": [{"name": "fetch"}]}});
        sidecar().inject(&mut template, &settings(Some("main"))).unwrap();
        let [first, second] = &template["spec"]["containers"].as_array().unwrap()[..] else {
            panic!()
        };
        assert_eq!(
            (first, &second["args"], &second["newField"]),
            (&logger, &json!(["$(X)"]), &json!(1))
        );
        assert!(second["command"].as_array().unwrap().ends_with(&[
            json!("--"),
            json!("python"),
            json!("--")
        ]));
        assert_eq!(
            second["volumeMounts"],
            json!([{"name": "paceline", "mountPath": FOLDER, "readOnly": true}])
        );
        assert_eq!(template["spec"]["initContainers"][1]["name"], SIDECAR);

        let mut again = template.clone();
        sidecar().inject(&mut again, &settings(Some("main"))).unwrap();
        assert_eq!(again, template);
    }

    #[test]
    fn a_value_of_the_wrong_kind_anywhere_is_no_panic() {
        let whole = json!({
            "metadata": {"labels": {}, "annotations": {}},
            "spec": {"volumes": [], "initContainers": [{}], "securityContext": {}, "containers": [{"name": "a", "command": ["x"], "volumeMounts": []}]},
        });
        let paths = "/metadata /metadata/labels /metadata/annotations /spec /spec/volumes /spec/initContainers /spec/containers \
            /spec/containers/0 /spec/containers/0/command /spec/containers/0/volumeMounts";
        for (path, wrong) in
            paths.split(' ').flat_map(|path| [(path, json!(5)), (path, json!("text"))])
        {
            let mut template = whole.clone();
            *template.pointer_mut(path).unwrap() = wrong;
            assert!(sidecar().inject(&mut template, &settings(None)).is_err(), "{path}");
        }
    }
}
