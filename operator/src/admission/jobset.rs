//! A Job's place among the Jobs of its JobSet.
//!
//! The replicated jobs that ask for the sidecar and have the same `groupName` form one world, in
//! the order in which the JobSet lists them.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde::Deserialize;
use serde_json::Value;

use crate::resources::{names::INJECT_LABEL, settings::Settings, world::Part};

const GROUP: &str = "jobset.x-k8s.io";

/// Returns `None` unless the Job shares its world with another.
pub async fn part(
    client: &Client,
    namespace: &str,
    job: &DynamicObject,
) -> anyhow::Result<Option<Part>> {
    let owner = job.owner_references().iter().find_map(|owner| {
        let version = owner.api_version.strip_prefix(GROUP)?.strip_prefix('/')?;
        (owner.kind == "JobSet").then_some((&owner.name, version))
    });
    let Some((name, version)) = owner else { return Ok(None) };
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, "JobSet"));
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind);
    let set = api.get(name).await.with_context(|| format!("cannot read the JobSet {name}"))?;
    place(&set.uid().unwrap_or_default(), &set.data["spec"], job.labels())
}

/// The settings that all pods of a world must share.
fn shared_settings(replicated: &Value) -> anyhow::Result<Settings> {
    let annotations = Option::deserialize(&replicated["template"]["metadata"]["annotations"])?;
    let settings = Settings::read(&annotations.unwrap_or_default())?;
    Ok(Settings {
        container: None,
        sidecar_resources: None,
        provide_python_package: false,
        ..settings
    })
}

fn place(
    uid: &str,
    spec: &Value,
    labels: &BTreeMap<String, String>,
) -> anyhow::Result<Option<Part>> {
    let label = |name: &str| {
        let key = format!("jobset.sigs.k8s.io/{name}");
        labels.get(&key).with_context(|| format!("a Job of a JobSet must have the label {key}"))
    };
    let name = label("replicatedjob-name")?;
    let all = || spec["replicatedJobs"].as_array().into_iter().flatten();
    let own = all().find(|replicated| replicated["name"] == **name);
    let own = own.with_context(|| format!("the JobSet has no replicated job named {name}"))?;
    let group =
        |replicated: &Value| replicated["groupName"].as_str().unwrap_or("default").to_owned();
    let takes_part = |replicated: &&Value| {
        let label = replicated["template"]["metadata"]["labels"][INJECT_LABEL].as_str();
        // These are the values that the chart's webhook selects.
        let is_injected = matches!(label, Some("true" | "True" | "TRUE"));
        std::ptr::eq(*replicated, own) || (is_injected && group(replicated) == group(own))
    };
    let parts: Vec<_> = all().filter(takes_part).collect();
    let number = |value: &Value| value.as_u64().map_or(1, |it| it.try_into().unwrap_or(u32::MAX));
    let each = |replicated: &Value| number(&replicated["template"]["spec"]["completions"]);
    let pods = |parts: &[&Value]| {
        let sizes = parts.iter().map(|it| number(&it["replicas"]).saturating_mul(each(it)));
        sizes.fold(0, u32::saturating_add)
    };
    if pods(&parts) == each(own) {
        return Ok(None);
    }
    for other in &parts {
        let mut awaited = other["dependsOn"].as_array().into_iter().flatten();
        let is_part = |it: &Value| parts.iter().any(|part| part["name"] == it["name"]);
        ensure!(
            !awaited.any(|it| it["status"] == "Complete" && is_part(it)),
            "the replicated job {} waits for another of its world to complete; give it a groupName of its own",
            other["name"]
        );
        ensure!(
            shared_settings(other)? == shared_settings(own)?,
            "the replicated jobs {} and {} form one world, so they need the same Paceline annotations, or each a groupName of its own",
            own["name"],
            other["name"]
        );
    }
    let earlier = parts.iter().take_while(|part| !std::ptr::eq(**part, own)).count();
    let replica: u32 = label("job-index")?.parse().context("the Job's index is no number")?;
    Ok(Some(Part {
        // A JobSet that restarts makes all its Jobs anew.
        world: format!("{uid}/{}/{}", group(own), label("restart-attempt")?),
        world_pods: pods(&parts),
        first_index: pods(&parts[..earlier]).saturating_add(replica.saturating_mul(each(own))),
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn replicated(name: &str, replicas: u32, pods: u32) -> Value {
        let template =
            json!({"metadata": {"labels": {INJECT_LABEL: "true"}}, "spec": {"completions": pods}});
        json!({"name": name, "replicas": replicas, "template": template})
    }

    fn find(all: &[Value], name: &str, replica: &str) -> anyhow::Result<Option<(u32, u32)>> {
        let labels =
            [("replicatedjob-name", name), ("job-index", replica), ("restart-attempt", "0")];
        let labels = labels.map(|(key, value)| (format!("jobset.sigs.k8s.io/{key}"), value.into()));
        let part = place("uid", &json!({"replicatedJobs": all}), &labels.into())?;
        Ok(part.map(|part| (part.first_index, part.world_pods)))
    }

    #[test]
    fn only_jobs_with_the_sidecar_and_of_one_group_share_a_world() {
        let fetch = json!({"name": "fetch", "replicas": 1, "template": {}});
        let mut all =
            [fetch, replicated("head", 1, 1), replicated("rest", 2, 3), replicated("test", 1, 2)];
        all[3]["dependsOn"] = json!([{"name": "rest", "status": "Complete"}]);
        assert!(find(&all, "head", "0").unwrap_err().to_string().contains("groupName"));
        all[3]["groupName"] = "later".into();
        assert_eq!(find(&all, "head", "0").unwrap(), Some((0, 7)));
        assert_eq!(find(&all, "rest", "1").unwrap(), Some((4, 7)));
        assert_eq!(find(&all, "test", "0").unwrap(), None);
        all[1]["template"]["metadata"]["annotations"] = json!({"paceline.dev/transport": "tcp"});
        assert!(
            find(&all, "rest", "0")
                .unwrap_err()
                .to_string()
                .contains("the same Paceline annotations")
        );
    }
}
