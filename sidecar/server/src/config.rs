//! The sidecar's settings.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use paceline_core::NamedGrouping;
use paceline_protocol::{peer::Interface, roster::PublicKey};

use crate::link::LinkConfig;

#[derive(Debug, Clone)]
pub struct Config {
    /// The folder to bind the Unix sockets in.
    pub sockets: PathBuf,
    pub ranks_per_pod: u32,
    /// The pod's own address. By default, the address that leads to the coordinator.
    pub address: Option<IpAddr>,
    /// The interface on which other pods reach this one, if it is not that of `address`.
    pub interface: Option<Interface>,
    /// By default, that of the pod's node.
    pub zone: Option<String>,
    pub coordinator: SocketAddr,
    pub coordinator_key: PublicKey,
    /// Holds a `Contact` that replaces the two above, and may change at any time.
    pub coordinator_file: Option<PathBuf>,
    /// The bytes at which the kernel would kill the sidecar.
    pub memory_limit: Option<u64>,
    pub token_file: PathBuf,
    pub groups: Vec<NamedGrouping>,
    pub links: LinkConfig,
    /// The timeout of calls that do not set their own.
    pub timeout: Duration,
    pub peer_timeout: Option<Duration>,
    pub max_saved_bytes: u64,
    pub check_finite: bool,
    /// Whether calls are recorded for traces and metrics.
    pub records: bool,
    /// The job's name, for the log.
    pub job: Option<String>,
    pub metrics_port: Option<u16>,
}
