//! What released versions say to each other. A fixture never changes: a format that does needs a
//! new version, and fixtures for that beside the old ones.

use std::{fmt::Debug, fs};

use paceline_protocol::{
    Epoch, insight, launch,
    peer::{self, Body, Decoder, Frame},
    roster,
    session::{self, Channel, Request, Shared, Side},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

fn fixture(protocol: &str, version: u32, kind: &str) -> Vec<Value> {
    let path = format!("{}/fixtures/{protocol}-{version}-{kind}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).expect(&path);
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn check_postcard<T>(protocol: &str, version: u32, kind: &str)
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    for line in fixture(protocol, version, kind) {
        let value = T::deserialize(&line["value"]).expect("the value is one of this kind");
        let bytes = postcard::to_stdvec(&value).expect("it encodes");
        assert_eq!(hex::encode(&bytes), line["hex"], "{value:?}");
        assert_eq!(postcard::from_bytes(&bytes), Ok(value));
    }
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

fn check_json<T: Serialize + DeserializeOwned>(protocol: &str, version: u32, kind: &str) {
    for old in fixture(protocol, version, kind) {
        let read = T::deserialize(&old).unwrap_or_else(|error| panic!("{old}: {error}"));
        let new = serde_json::json!(read);
        assert!(includes(&new, &old), "{old} has become {new}");
    }
}

#[test]
fn binary_messages_keep_their_bytes() {
    check_postcard::<(Epoch, Body)>("peer", peer::VERSION.into(), "header");
    check_postcard::<Request>("session", session::VERSION, "request");
    check_postcard::<session::Notice>("session", session::VERSION, "notice");
}

#[test]
fn json_messages_keep_their_fields() {
    check_json::<roster::Registration>("roster", roster::VERSION, "registration");
    check_json::<roster::Message>("roster", roster::VERSION, "message");
    check_json::<roster::Announcement>("roster", roster::VERSION, "announcement");
    check_json::<insight::PodState>("roster", roster::VERSION, "state");
    check_json::<launch::Hello>("launch", launch::VERSION, "hello");
    check_json::<launch::News>("launch", launch::VERSION, "news");
    check_json::<launch::Direction>("launch", launch::VERSION, "direction");
    check_json::<insight::Status>("insight", insight::VERSION, "status");
}

#[test]
fn a_channel_of_version_3_is_read() {
    let (mut decoder, bytes) = (Decoder::default(), b"PACELN\x03\0\x02\0\0\0\x01\0\0\0\x05\0\x09");
    let expected = Frame { epoch: Epoch(5), body: Body::Heartbeat, payload: vec![9].into() };
    assert_eq!(decoder.next(&mut &bytes[..]), Ok(Some(expected)));
}

#[test]
fn the_shared_memory_of_version_2_keeps_its_layout() {
    let sizes = (session::WINDOW_OFFSET, session::WINDOW_SLOTS, session::SESSION_BYTES);
    assert_eq!(sizes, (266_240, 16, 4_460_544));
    let memory = std::sync::Arc::new(Shared::create(session::SESSION_BYTES).unwrap().0);
    for (side, count_at, ring_at) in [(Side::Client, 0, 4096), (Side::Sidecar, 512, 135_168)] {
        let mut channel = Channel::new(memory.clone(), side);
        channel.send(&Request::Copied(7));
        let _ = channel.flush();
        assert_eq!(memory.read(count_at, 8), 6u64.to_ne_bytes());
        assert_eq!(memory.read(ring_at, 6), [2, 0, 0, 0, 1, 7]);
    }
}
