//! What released versions say to each other. A fixture never changes: a format that does needs a
//! new version, and fixtures for that beside the old ones.
//!
//! A fixture is named `PROTOCOL-VERSION-KIND.jsonl`. Every file in `fixtures` is opened, whatever
//! its version, so the types of a new version must still read the older fixtures.

use std::{fmt::Debug, fs, path::Path};

use paceline_protocol::{
    Epoch, insight, launch,
    peer::{self, Body, Decoder, Frame},
    roster,
    session::{self, Request},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// One kind of message.
struct Format {
    protocol: &'static str,
    current_version: u32,
    kind: &'static str,
    /// Checks one line of the fixture with the given name.
    check: fn(&str, &Value),
}

fn formats() -> Vec<Format> {
    let format = |protocol, current_version, kind, check: fn(&str, &Value)| Format {
        protocol,
        current_version,
        kind,
        check,
    };
    vec![
        format("peer", peer::VERSION.into(), "header", check_postcard::<(Epoch, Body)>),
        format("session", session::VERSION, "request", check_postcard::<Request>),
        format("session", session::VERSION, "notice", check_postcard::<session::Notice>),
        format("roster", roster::VERSION, "registration", check_json::<roster::Registration>),
        format("roster", roster::VERSION, "message", check_json::<roster::Message>),
        format("roster", roster::VERSION, "announcement", check_json::<roster::Announcement>),
        format(
            "roster",
            roster::VERSION,
            "compact-registration",
            check_json::<roster::Registration>,
        ),
        format("roster", roster::VERSION, "compact-message", check_json::<roster::Message>),
        format(
            "roster",
            roster::VERSION,
            "compact-announcement",
            check_json::<roster::Announcement>,
        ),
        format("roster", roster::VERSION, "state", check_json::<insight::PodState>),
        format("launch", launch::VERSION, "hello", check_json::<launch::Hello>),
        format("launch", launch::VERSION, "news", check_json::<launch::News>),
        format("launch", launch::VERSION, "direction", check_json::<launch::Direction>),
        format("insight", insight::VERSION, "status", check_json::<insight::Status>),
    ]
}

impl Format {
    fn fixture_name(&self, version: u32) -> String {
        format!("{}-{version}-{}.jsonl", self.protocol, self.kind)
    }

    fn has_fixture_named(&self, name: &str) -> bool {
        (1..=self.current_version).any(|version| self.fixture_name(version) == name)
    }
}

fn fixtures() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures"))
}

/// A binary message must keep its exact bytes.
fn check_postcard<T>(name: &str, line: &Value)
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    let value =
        T::deserialize(&line["value"]).unwrap_or_else(|error| panic!("{name}: {line}: {error}"));
    let bytes = postcard::to_stdvec(&value).expect("it encodes");
    assert_eq!(hex::encode(&bytes), line["hex"], "{name}: {value:?}");
    assert_eq!(postcard::from_bytes(&bytes), Ok(value), "{name}");
}

/// JSON may gain fields within a version, if they have defaults.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(name, old)| includes(&new[name], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

/// A JSON message must keep its fields.
fn check_json<T: Serialize + DeserializeOwned>(name: &str, old: &Value) {
    let read = T::deserialize(old).unwrap_or_else(|error| panic!("{name}: {old}: {error}"));
    let new = serde_json::json!(read);
    assert!(includes(&new, old), "{name}: {old} has become {new}");
}

#[test]
fn every_fixture_of_every_version_is_read_whole() {
    let formats = formats();
    for entry in fs::read_dir(fixtures()).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        let Some(format) = formats.iter().find(|format| format.has_fixture_named(&name)) else {
            panic!("no test opens the fixture {name}");
        };
        let text = fs::read_to_string(entry.path()).expect(&name);
        assert!(!text.is_empty(), "{name} is empty");
        for line in text.lines() {
            (format.check)(&name, &serde_json::from_str(line).expect(line));
        }
    }
}

#[test]
fn the_current_version_of_every_format_has_a_fixture() {
    for format in formats() {
        let name = format.fixture_name(format.current_version);
        assert!(fixtures().join(&name).is_file(), "the current version needs the fixture {name}");
    }
}

#[test]
fn a_channel_of_version_5_is_read() {
    let mut decoder = Decoder::default();
    let bytes = b"PACELN\x05\0\x02\0\0\0\x01\0\0\0\x05\0\x09";
    let expected = Frame { epoch: Epoch(5), body: Body::Heartbeat, payload: vec![9].into() };
    assert_eq!(decoder.next(&mut &bytes[..]), Ok(Some(expected)));
}
