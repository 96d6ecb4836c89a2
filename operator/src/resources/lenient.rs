//! Reads `CollectiveJob`s so that one unreadable job does not make the whole list fail.
//!
//! The API server accepts templates that nest far deeper than the JSON parser allows. Such a job
//! gets the parser's error message in place of its template. The schema requires a template to be
//! an object, so a string there always means that the job could not be read.

use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{json, value::RawValue};

use super::job::{CollectiveJob, Spec, Status};

#[derive(Debug, Clone, Resource)]
#[resource(inherit = CollectiveJob)]
pub struct Lenient {
    metadata: ObjectMeta,
    spec: Spec,
    status: Option<Status>,
}

/// Fields that are skipped may nest to any depth.
#[derive(Deserialize)]
struct Shallow {
    metadata: Names,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Names {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
}

impl<'de> Deserialize<'de> for Lenient {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        let cause = match serde_json::from_str(text.get()) {
            Ok(CollectiveJob { metadata, spec, status }) => {
                return Ok(Self { metadata, spec, status });
            }
            Err(error) => error.to_string(),
        };
        let Shallow { metadata: Names { name, namespace, uid, resource_version }, status } =
            serde_json::from_str(text.get()).map_err(D::Error::custom)?;
        let spec = json!({"pods": 1, "template": cause});
        Ok(Self {
            metadata: ObjectMeta {
                name,
                namespace,
                uid,
                resource_version,
                ..ObjectMeta::default()
            },
            spec: Spec::deserialize(spec).map_err(D::Error::custom)?,
            status,
        })
    }
}

impl From<Lenient> for CollectiveJob {
    fn from(Lenient { metadata, spec, status }: Lenient) -> Self {
        Self { metadata, spec, status }
    }
}
