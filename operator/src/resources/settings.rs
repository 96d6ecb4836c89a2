//! Paceline's settings for an Indexed Job. They are stored in the Job's annotations, whether a
//! `CollectiveJob` created the Job or somebody else did.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::{Context, ensure};
use paceline_coordinator::{Replacement, Shape};
use paceline_core::{NamedGrouping, check_groups, list, unit_pods};
use paceline_protocol::{
    limits,
    peer::{Interface, Transport},
};

use serde_json::Value;

use super::job::{DAY_SECONDS, Group, MAX_PODS, SOCKET_BUFFER_BYTES, Spec};

pub const PREFIX: &str = "paceline.dev/";
const NAMES: [&str; 21] = [
    "ranks-per-pod",
    "groups",
    "container",
    "min-pods",
    "max-restarts",
    "timeout-seconds",
    "max-saved-bytes",
    "replace-gloo",
    "provide-python-package",
    "transport",
    "check-finite",
    "interface",
    "peer-timeout-seconds",
    "grace-seconds",
    "drain-seconds",
    "lanes",
    "socket-buffer-bytes",
    "disruption-budget",
    "sidecar-resources",
    "spares",
    "swap-stragglers",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub ranks_per_pod: u32,
    pub groups: Vec<NamedGrouping>,
    pub container: Option<String>,
    pub min_pods: Option<u32>,
    pub max_restarts: u32,
    pub timeout_seconds: Option<u32>,
    pub max_saved_bytes: Option<u64>,
    pub replace_gloo: bool,
    pub provide_python_package: bool,
    pub transport: Option<Transport>,
    pub check_finite: bool,
    pub interface: Option<Interface>,
    pub peer_timeout_seconds: Option<u32>,
    pub grace_seconds: Option<u32>,
    pub drain_seconds: Option<u32>,
    pub lanes: Option<u32>,
    pub socket_buffer_bytes: Option<u64>,
    pub disruption_budget: bool,
    pub sidecar_resources: Option<Value>,
    pub spares: u32,
    pub swap_stragglers: bool,
}

impl From<&Spec> for Settings {
    fn from(spec: &Spec) -> Self {
        let group = |(name, group): (&String, &Group)| NamedGrouping {
            name: name.clone(),
            size: group.size,
            stride: group.stride,
        };
        Self {
            ranks_per_pod: spec.ranks_per_pod,
            groups: spec.groups.iter().map(group).collect(),
            container: spec.container.clone(),
            min_pods: spec.min_pods,
            max_restarts: spec.max_restarts,
            timeout_seconds: spec.timeout_seconds,
            max_saved_bytes: spec.max_saved_bytes,
            check_finite: spec.check_finite,
            replace_gloo: spec.replace_gloo,
            provide_python_package: spec.provide_python_package,
            transport: spec.transport.as_ref().and_then(|name| name.parse().ok()),
            interface: spec.interface.as_ref().and_then(|name| name.parse().ok()),
            peer_timeout_seconds: spec.peer_timeout_seconds,
            grace_seconds: spec.grace_seconds,
            drain_seconds: spec.drain_seconds,
            lanes: spec.lanes,
            socket_buffer_bytes: spec.socket_buffer_bytes,
            disruption_budget: spec.disruption_budget.unwrap_or(true),
            sidecar_resources: spec.sidecar_resources.clone(),
            spares: spec.spares.unwrap_or(0),
            swap_stragglers: spec.swap_stragglers.unwrap_or(true),
        }
    }
}

impl Settings {
    pub fn read(annotations: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let text = |name: &str| annotations.get(&format!("{PREFIX}{name}")).map(|text| text.trim());
        let number = |name: &str, range: RangeInclusive<u64>| {
            let parse = |text: &str| {
                text.parse().ok().filter(|number| range.contains(number)).with_context(|| {
                    format!(
                        "{PREFIX}{name} must be a number from {} to {}, not {text:?}",
                        range.start(),
                        range.end()
                    )
                })
            };
            text(name).map(parse).transpose()
        };
        let count = |name, least, most: u32| {
            anyhow::Ok(number(name, least..=most.into())?.map(|number| number as u32))
        };
        let flag = |name: &str, default: bool| {
            let Some(text) = text(name) else { return Ok(default) };
            let flag = text.to_ascii_lowercase().parse::<bool>();
            flag.ok().with_context(|| format!("{PREFIX}{name} must be true or false, not {text:?}"))
        };
        let resources = |text: &str| {
            serde_saphyr::from_str(text).ok().filter(Value::is_object).with_context(|| {
                format!("{PREFIX}sidecar-resources must be a mapping in YAML or JSON, not {text:?}")
            })
        };
        let groups =
            text("groups").unwrap_or_default().split(',').filter(|group| !group.trim().is_empty());
        Ok(Self {
            ranks_per_pod: count("ranks-per-pod", 1, limits::RANKS_PER_POD)?.unwrap_or(1),
            groups: groups
                .map(str::parse)
                .collect::<Result<_, _>>()
                .with_context(|| format!("{PREFIX}groups"))?,
            container: text("container").map(str::to_owned),
            min_pods: count("min-pods", 1, MAX_PODS)?,
            max_restarts: count("max-restarts", 0, u32::MAX)?.unwrap_or(0),
            timeout_seconds: count("timeout-seconds", 1, u32::MAX)?,
            max_saved_bytes: number("max-saved-bytes", 0..=u64::MAX)?,
            check_finite: flag("check-finite", false)?,
            replace_gloo: flag("replace-gloo", false)?,
            provide_python_package: flag("provide-python-package", false)?,
            transport: (text("transport").map(str::parse).transpose())
                .map_err(|cause| anyhow::anyhow!("{PREFIX}transport: {cause}"))?,
            interface: (text("interface").map(str::parse).transpose())
                .map_err(|cause| anyhow::anyhow!("{PREFIX}interface: {cause}"))?,
            peer_timeout_seconds: count("peer-timeout-seconds", 2, DAY_SECONDS)?,
            grace_seconds: count("grace-seconds", 0, DAY_SECONDS)?,
            drain_seconds: count("drain-seconds", 0, DAY_SECONDS)?,
            lanes: count("lanes", 1, limits::LANES as u32)?,
            socket_buffer_bytes: number("socket-buffer-bytes", SOCKET_BUFFER_BYTES)?,
            disruption_budget: flag("disruption-budget", true)?,
            sidecar_resources: text("sidecar-resources").map(resources).transpose()?,
            spares: count("spares", 0, MAX_PODS)?.unwrap_or(0),
            swap_stragglers: flag("swap-stragglers", true)?,
        })
    }

    /// Refuses a misspelt annotation, which would otherwise leave a default in force.
    pub fn check_names(annotations: &BTreeMap<String, String>) -> anyhow::Result<()> {
        for name in annotations.keys().filter_map(|key| key.strip_prefix(PREFIX)) {
            ensure!(
                NAMES.contains(&name),
                "unknown annotation {PREFIX}{name}; the choices are {}",
                list(NAMES)
            );
        }
        Ok(())
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        let groups: Vec<_> = self.groups.iter().map(NamedGrouping::to_string).collect();
        let values = [
            Some(self.ranks_per_pod.to_string()),
            Some(groups.join(",")).filter(|groups| !groups.is_empty()),
            self.container.clone(),
            self.min_pods.map(|pods| pods.to_string()),
            Some(self.max_restarts.to_string()),
            self.timeout_seconds.map(|seconds| seconds.to_string()),
            self.max_saved_bytes.map(|bytes| bytes.to_string()),
            self.replace_gloo.then(|| "true".into()),
            self.provide_python_package.then(|| "true".into()),
            self.transport.map(|transport| transport.to_string()),
            self.check_finite.then(|| "true".into()),
            self.interface.as_ref().map(Interface::to_string),
            self.peer_timeout_seconds.map(|seconds| seconds.to_string()),
            self.grace_seconds.map(|seconds| seconds.to_string()),
            self.drain_seconds.map(|seconds| seconds.to_string()),
            self.lanes.map(|lanes| lanes.to_string()),
            self.socket_buffer_bytes.map(|bytes| bytes.to_string()),
            Some(self.disruption_budget.to_string()),
            self.sidecar_resources.as_ref().map(Value::to_string),
            (self.spares > 0).then(|| self.spares.to_string()),
            (!self.swap_stragglers).then(|| "false".into()),
        ];
        Self::keys().zip(values).filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// The keys of all annotations that are settings.
    pub fn keys() -> impl Iterator<Item = String> {
        NAMES.iter().map(|name| format!("{PREFIX}{name}"))
    }

    pub fn check(&self, pods: u32) -> anyhow::Result<()> {
        ensure!((1..=MAX_PODS).contains(&pods), "a job must have 1 to {MAX_PODS} pods, not {pods}");
        ensure!(
            pods * self.ranks_per_pod <= limits::RANKS,
            "a job has at most {} ranks",
            limits::RANKS
        );
        ensure!(
            self.min_pods.is_none_or(|least| least <= pods),
            "{PREFIX}min-pods exceeds the job's {pods} pods"
        );
        Ok(check_groups(&self.groups, pods * self.ranks_per_pod)?)
    }

    /// Whether a pod that fails is replaced, and the job goes on, however often that happens.
    pub fn outlives_pods(&self) -> bool {
        self.min_pods.is_some() || self.spares > 0
    }

    /// Whether the job ends with the loss of any pod.
    pub fn is_rigid(&self) -> bool {
        !self.outlives_pods() && self.max_restarts == 0
    }

    /// `pods` is without the spares. `is_ours` says that a `CollectiveJob` owns the Job. Any other Job decides for itself when to
    /// give up, through its `backoffLimit`.
    pub fn shape(&self, pods: u32, is_ours: bool) -> Shape {
        let Self { ranks_per_pod, max_restarts, .. } = *self;
        let replacement = match (self.outlives_pods(), is_ours) {
            (true, _) => Replacement::WhileAnySurvives,
            (false, true) if self.is_rigid() => Replacement::Never,
            (false, true) => Replacement::AfterEviction,
            (false, false) => Replacement::Always,
        };
        let min_pods = self.min_pods.unwrap_or(pods).min(pods);
        let unit_pods = unit_pods(&self.groups, ranks_per_pod);
        Shape { pods, ranks_per_pod, min_pods, unit_pods, max_restarts, replacement }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> anyhow::Result<Settings> {
        let annotations = pairs
            .iter()
            .map(|(name, value)| (format!("{PREFIX}{name}"), value.to_string()))
            .collect();
        Settings::check_names(&annotations).and_then(|()| Settings::read(&annotations))
    }

    #[test]
    fn annotations_as_people_type_them_come_back_the_same() {
        let typed = read(&[
            ("ranks-per-pod", " 2\r\n"),
            ("groups", "tensor=2, data=:2,\n"),
            ("min-pods", "2"),
            ("replace-gloo", "True"),
            ("check-finite", "true"),
            ("disruption-budget", "FALSE\r\n"),
            ("sidecar-resources", "\u{feff}limits:\r\n  memory: 1Gi\r\n"),
            ("lanes", "3"),
            ("transport", "TCP-plain\n"),
            ("interface", " FD00:1::/64\r\n"),
        ])
        .unwrap();
        assert_eq!(typed.transport, Some(Transport::TcpPlain));
        assert!(!typed.disruption_budget && typed.swap_stragglers);
        assert_eq!(typed.sidecar_resources, Some(serde_json::json!({"limits": {"memory": "1Gi"}})));
        assert_eq!(list(&typed.interface), "fd00:1::/64");
        assert!(typed.replace_gloo && typed.check_finite && !typed.provide_python_package);
        assert_eq!(
            (typed.ranks_per_pod, typed.min_pods, list(&typed.groups)),
            (2, Some(2), "tensor=2:1, data=:2".into())
        );
        assert_eq!(Settings::read(&typed.annotations()).unwrap(), typed);
    }

    #[test]
    fn a_wrong_annotation_is_named() {
        for (name, value, cause) in [
            ("ranks-per-pod", "0", "ranks-per-pod must be a number from 1 to 256"),
            ("ranks-per-pod", "two", "not \"two\""),
            ("groups", "tensor", "NAME=[SIZE][:STRIDE]"),
            ("replace-gloo", "1", "replace-gloo must be true or false, not \"1\""),
            ("transport", "udp", "the choices are quic, tcp, tcp-plain"),
            ("interface", "$(POD_IP)", "neither an interface's name"),
            ("sidecar-resources", "1Gi", "must be a mapping"),
            ("peer-timeout-seconds", "1", "from 2 to 86400"),
            ("ranksPerPod", "2", "unknown annotation paceline.dev/ranksPerPod"),
        ] {
            let error = format!("{:#}", read(&[(name, value)]).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
