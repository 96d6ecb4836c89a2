//! The sidecar's requests and limits, which follow those of its pod.

use anyhow::{Context, ensure};
use paceline_protocol::limits::SAVED_BYTES;
use serde_json::{Value, json};

use crate::resources::{quantity, settings::Settings};

const MEBIBYTE: f64 = (1 << 20) as f64;

/// What the operator's Helm values say.
#[derive(Debug, Clone)]
pub struct Defaults {
    pub resources: Value,
    /// For a pod whose containers all have a limit of that kind.
    pub limits: Value,
}

pub struct Allowance {
    pub resources: Value,
    /// What the ranks may save, if that is not the sidecar's own default.
    pub saved_bytes: Option<u64>,
}

fn limit(container: &Value, kind: &str) -> Option<f64> {
    quantity::read(&container["resources"]["limits"][kind])
}

/// Kubernetes takes the limit for a request that is left out.
fn request(container: &Value, kind: &str) -> Option<f64> {
    quantity::read(&container["resources"]["requests"][kind]).or(limit(container, kind))
}

/// The API server would drop a misspelt key of an injected Job, and take `512m` for half a byte.
pub fn check(resources: &Value) -> anyhow::Result<()> {
    for (side, amounts) in resources.as_object().into_iter().flatten() {
        if side == "claims" || amounts.is_null() {
            continue;
        }
        let amounts = amounts.as_object().filter(|_| side == "requests" || side == "limits");
        let amounts = amounts.with_context(|| {
            format!("the sidecar's resources take mappings of requests and limits, not {side:?}")
        })?;
        for (kind, given) in amounts {
            let amount = quantity::parse(given).with_context(|| {
                format!("the sidecar's {side} have {given} of {kind:?}; write it like 500m or 1Gi")
            })?;
            ensure!(
                kind != "memory" || amount == 0.0 || amount >= MEBIBYTE,
                "the sidecar's {side} have {given} of memory, which is {amount} bytes; write it like 512Mi"
            );
        }
    }
    Ok(())
}

impl Defaults {
    pub fn allowance(&self, settings: &Settings, pod: &Value, trainer: &Value) -> Allowance {
        if let Some(resources) = settings.sidecar_resources.clone() {
            return Allowance { resources, saved_bytes: settings.max_saved_bytes };
        }
        let like_trainer = request(trainer, "memory").map(|bytes| (bytes as u64).min(SAVED_BYTES));
        let saved_bytes = settings.max_saved_bytes.or(like_trainer);
        let lists = [&pod["containers"], &pod["initContainers"]];
        let containers = || lists.into_iter().filter_map(Value::as_array).flatten();
        let is_limited = |kind| containers().all(|container| limit(container, kind).is_some());
        let is_guaranteed = ["cpu", "memory"].into_iter().all(|kind| {
            is_limited(kind) && containers().all(|it| request(it, kind) == limit(it, kind))
        });
        let mut resources =
            if self.resources.is_object() { self.resources.clone() } else { json!({}) };
        let own = json!({"resources": resources});
        for (kind, more, unit, suffix) in
            [("cpu", 0.0, 1e-3, "m"), ("memory", saved_bytes.unwrap_or(0) as f64, MEBIBYTE, "Mi")]
        {
            let least = request(&own, kind).unwrap_or(0.0);
            let like_pod = quantity::read(&self.limits[kind]).filter(|_| is_limited(kind));
            let most = limit(&own, kind).or(like_pod).map(|most| most.max(least));
            let least = most.filter(|_| is_guaranteed).unwrap_or(least);
            for (side, amount) in [("requests", Some(least)), ("limits", most)] {
                if let Some(amount) = amount.map(|it| it + more).filter(|it| *it > 0.0) {
                    // A thousandth has no exact binary form.
                    let units = (amount / unit - 1e-9).ceil();
                    resources[side][kind] = format!("{units}{suffix}").into();
                }
            }
        }
        Allowance { resources, saved_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_in_the_resources_is_named() {
        check(&json!({"requests": {"cpu": 0, "memory": "0"}, "limits": {"memory": "1G"}})).unwrap();
        for (resources, cause) in [
            (json!({"limit": {"cpu": 1}}), "not \"limit\""),
            (json!({"cpu": 1}), "not \"cpu\""),
            (json!({"limits": {"memory": "512MB"}}), "limits have \"512MB\" of \"memory\""),
            (json!({"limits": {"memory": "512m"}}), "0.512 bytes"),
            (json!({"requests": {"memory": 512}}), "512 bytes"),
        ] {
            let error = check(&resources).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_sidecar_has_the_limits_that_its_pod_has_and_asks_for_what_may_be_saved() {
        let defaults = Defaults {
            resources: json!({"requests": {"cpu": "100m", "memory": "64Mi"}}),
            limits: json!({"cpu": 1, "memory": "512Mi"}),
        };
        let both = json!({"cpu": "1000m", "memory": "4608Mi"});
        for (of_trainer, saved, expected) in [
            (json!(null), None, defaults.resources.clone()),
            (json!(null), Some(1 << 30), json!({"requests": {"cpu": "100m", "memory": "1088Mi"}})),
            (
                json!({"requests": {"memory": "256Mi"}, "limits": {"memory": "1Gi"}}),
                None,
                json!({"requests": {"cpu": "100m", "memory": "320Mi"}, "limits": {"memory": "768Mi"}}),
            ),
            (
                json!({"requests": {"cpu": "8000m"}, "limits": {"cpu": 8, "memory": "1T"}}),
                None,
                json!({"requests": both, "limits": both}),
            ),
        ] {
            let settings =
                Settings { max_saved_bytes: saved, ..Settings::read(&Default::default()).unwrap() };
            let trainer = json!({"resources": of_trainer});
            let pod = json!({"containers": [trainer]});
            assert_eq!(defaults.allowance(&settings, &pod, &trainer).resources, expected);
        }
    }
}
