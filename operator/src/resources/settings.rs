//! Paceline's settings for an Indexed Job. They are stored in the Job's annotations, whether a
//! `CollectiveJob` created the Job or somebody else did.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::{Context, ensure};
use paceline_coordinator::{Shape, Replacement};
use paceline_core::{NamedGrouping, check_groups, list, unit_pods};
use paceline_protocol::{
    limits,
    peer::{Interface, Transport},
};

use super::job::{Group, MAX_PODS, Spec};

const PREFIX: &str = "paceline.dev/";
const NAMES: [&str; 12] = [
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
        let flag = |name: &str| {
            let text = text(name).unwrap_or("false");
            let flag = text.to_ascii_lowercase().parse::<bool>();
            flag.ok().with_context(|| format!("{PREFIX}{name} must be true or false, not {text:?}"))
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
            check_finite: flag("check-finite")?,
            replace_gloo: flag("replace-gloo")?,
            provide_python_package: flag("provide-python-package")?,
            transport: (text("transport").map(str::parse).transpose())
                .map_err(|cause| anyhow::anyhow!("{PREFIX}transport: {cause}"))?,
            interface: (text("interface").map(str::parse).transpose())
                .map_err(|cause| anyhow::anyhow!("{PREFIX}interface: {cause}"))?,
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
        ];
        NAMES
            .iter()
            .zip(values)
            .filter_map(|(name, value)| Some((format!("{PREFIX}{name}"), value?)))
            .collect()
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

    /// `is_ours` says that a `CollectiveJob` owns the Job. Any other Job decides for itself when to
    /// give up, through its `backoffLimit`.
    pub fn shape(&self, pods: u32, is_ours: bool) -> Shape {
        let Self { ranks_per_pod, max_restarts, .. } = *self;
        let replacement = match (self.min_pods, is_ours) {
            (Some(_), _) => Replacement::WhileAnySurvives,
            (None, true) => Replacement::Never,
            (None, false) => Replacement::Always,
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
            ("transport", "TCP-plain\n"),
            ("interface", " FD00:1::/64\r\n"),
        ])
        .unwrap();
        assert_eq!(typed.transport, Some(Transport::TcpPlain));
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
            ("ranksPerPod", "2", "unknown annotation paceline.dev/ranksPerPod"),
        ] {
            let error = format!("{:#}", read(&[(name, value)]).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
