//! Format 2 of a stored roster: base64 of zlib of postcard.
//!
//! Each of the members' fields is stored as a column. So names lie together and compress well,
//! apart from the keys, which do not compress at all.

use std::net::IpAddr;

use anyhow::{Context, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use miniz_oxide::{deflate::compress_to_vec_zlib, inflate::decompress_to_vec_zlib_with_limit};
use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    checkpoint::Resumption,
    roster::{Member, Milestone, PublicKey, Roster},
};
use serde::{Deserialize, Serialize};

const COMPRESSION_LEVEL: u8 = 6;
/// The largest roster has 2.8 MiB.
const UNPACKED_BYTES: usize = 4 << 20;

/// Any change to these fields needs a new format.
#[derive(Serialize, Deserialize)]
struct Columns {
    epoch: u64,
    ranks_per_pod: u32,
    restarts: u32,
    /// The training, and its steps.
    milestone: Option<(u64, u64)>,
    indexes: Vec<u32>,
    names: Vec<String>,
    nodes: Vec<String>,
    addresses: Vec<IpAddr>,
    /// As an integer, postcard would spend three bytes on most ports.
    ports: Vec<Vec<[u8; 2]>>,
    keys: Vec<[u8; 32]>,
    resumption: Option<Resumption>,
    zones: Vec<String>,
}

pub fn pack(roster: &Roster) -> anyhow::Result<String> {
    let Roster { epoch, ranks_per_pod, restarts, ref members, milestone, resumption } = *roster;
    let ports = |member: &Member| member.ports.iter().map(|port| port.to_be_bytes()).collect();
    let columns = Columns {
        epoch: epoch.0,
        ranks_per_pod,
        restarts,
        milestone: milestone.map(|Milestone { training, steps }| (training, steps)),
        indexes: members.iter().map(|member| member.index.0).collect(),
        names: members.iter().map(|member| member.name.clone()).collect(),
        nodes: members.iter().map(|member| member.node.clone()).collect(),
        addresses: members.iter().map(|member| member.address).collect(),
        ports: members.iter().map(ports).collect(),
        keys: members.iter().map(|member| member.key.0).collect(),
        resumption,
        zones: members.iter().map(|member| member.zone.clone()).collect(),
    };
    let bytes = postcard::to_stdvec(&columns)?;
    Ok(BASE64_STANDARD.encode(compress_to_vec_zlib(&bytes, COMPRESSION_LEVEL)))
}

pub fn unpack(text: &str) -> anyhow::Result<Roster> {
    let bytes = decompress_to_vec_zlib_with_limit(&BASE64_STANDARD.decode(text)?, UNPACKED_BYTES)
        .map_err(|error| anyhow!("the stored roster cannot be decompressed: {error}"))?;
    let columns: Columns = postcard::from_bytes(&bytes)?;
    let member = |(row, index): (usize, &u32)| {
        Some(Member {
            index: PodIndex(*index),
            name: columns.names.get(row)?.clone(),
            node: columns.nodes.get(row)?.clone(),
            zone: columns.zones.get(row)?.clone(),
            address: *columns.addresses.get(row)?,
            ports: columns.ports.get(row)?.iter().copied().map(u16::from_be_bytes).collect(),
            key: PublicKey(*columns.keys.get(row)?),
        })
    };
    let members = columns.indexes.iter().enumerate().map(member).collect::<Option<_>>();
    Ok(Roster {
        epoch: Epoch(columns.epoch),
        ranks_per_pod: columns.ranks_per_pod,
        restarts: columns.restarts,
        members: members.context("the stored roster lacks some fields of its members")?,
        milestone: columns.milestone.map(|(training, steps)| Milestone { training, steps }),
        resumption: columns.resumption,
    })
}
