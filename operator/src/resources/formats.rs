//! Opens every object in `fixtures`, as released operators have stored them.
//!
//! A fixture is named `KIND-VERSION.json` and never changes. A new version of a resource adds its
//! fixture beside the old ones.

use std::{collections::BTreeSet, fs, path::Path};

use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    job::CollectiveJob,
    roster::{self, StoredRoster},
};

/// Panics unless everything in `stored` is also in `read`, which may have gained fields.
fn assert_includes(read: &Value, stored: &Value, path: &str) {
    match (read, stored) {
        (_, Value::Object(fields)) if !fields.is_empty() => {
            for (name, value) in fields {
                assert_includes(&read[name], value, &format!("{path}.{name}"));
            }
        }
        (Value::Array(read), Value::Array(stored)) => {
            assert_eq!(read.len(), stored.len(), "{path}");
            for (index, (read, stored)) in read.iter().zip(stored).enumerate() {
                assert_includes(read, stored, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(read, stored, "{path}"),
    }
}

fn open_job(name: &str, version: &str, stored: &Value) {
    assert_eq!(stored["apiVersion"], format!("paceline.dev/{version}"), "{name}");
    let read = json!(CollectiveJob::deserialize(stored).expect(name));
    for part in ["spec", "status"] {
        for (field, value) in stored[part].as_object().expect(name) {
            assert_eq!(&read[part][field], value, "{name}: {part}.{field}");
        }
    }
}

fn open_roster(name: &str, version: &str, stored: &Value) {
    let spec = StoredRoster::deserialize(stored).expect(name);
    assert_eq!(spec.format.to_string(), version, "{name}");
    // The fixture of a binary format also holds its meaning, as JSON.
    let roster: Value = match stored.get("meaning") {
        Some(meaning) => meaning.clone(),
        None => stored["roster"].as_str().expect(name).parse().expect(name),
    };
    assert_includes(&json!(spec.read().expect(name)), &roster, name);
}

#[test]
fn every_fixture_opens_whole_and_each_current_version_has_one() {
    let mut opened = BTreeSet::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        let stored: Value = fs::read_to_string(entry.path()).expect(&name).parse().expect(&name);
        match name.strip_suffix(".json").and_then(|stem| stem.split_once('-')) {
            Some(("job", version)) => open_job(&name, version, &stored),
            Some(("roster", version)) => open_roster(&name, version, &stored),
            _ => panic!("no test opens the fixture {name}"),
        }
        opened.insert(name);
    }
    let job = format!("job-{}.json", CollectiveJob::version(&()));
    let roster = format!("roster-{}.json", roster::FORMAT);
    for current in [job, roster] {
        assert!(opened.contains(&current), "the current version needs the fixture {current}");
    }
}

#[test]
fn a_roster_of_format_1_keeps_its_meaning_and_a_newer_format_is_refused() {
    let mut stored: StoredRoster =
        serde_json::from_str(include_str!("../../fixtures/roster-1.json")).unwrap();
    let roster = stored.read().unwrap();
    assert_eq!((roster.epoch.0, roster.size(), roster.restarts), (3, 2, 1));
    assert_eq!((roster.members[0].index.0, &roster.members[0].ports[..]), (2, &[40123][..]));
    stored.format = roster::FORMAT + 1;
    assert!(stored.read().is_err());
}
