//! The I/O around the engine.
//!
//! One thread, the *host*, owns the engine, the client sessions and the first lane, so a call
//! crosses no thread on its way from shared memory to the network. Further lanes have a thread
//! each. Everything that is not urgent (HTTP, the roster stream, the launcher) runs on tokio and
//! talks to the host through a queue.

mod address;
mod api;
mod command;
mod host;
mod insight;
mod launcher;
mod link;
mod log;
mod queue;
mod roster;
mod session;

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use paceline_core::NamedGrouping;
use paceline_identity::Identity;
use paceline_protocol::{
    LocalRank,
    launch::{launcher_socket, rank_socket},
    peer::Interface,
    roster::PublicKey,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    sync::watch,
    task::JoinSet,
};

use crate::{command::Command, host::Host};
pub use crate::{link::LinkConfig, log::log_fields};

/// What reads bytes from other processes.
#[cfg(feature = "fuzz")]
pub mod parsers {
    pub use crate::{api::Format, insight::diagnose, session::Session};
}

#[derive(Debug, Clone)]
pub struct Config {
    /// The folder to bind the Unix sockets in.
    pub sockets: PathBuf,
    pub ranks_per_pod: u32,
    /// The pod's own. By default, the address that leads to the coordinator.
    pub address: Option<IpAddr>,
    /// Where other pods reach this one, if not on that address.
    pub interface: Option<Interface>,
    pub coordinator: SocketAddr,
    pub coordinator_key: PublicKey,
    pub token_file: PathBuf,
    pub groups: Vec<NamedGrouping>,
    pub links: LinkConfig,
    /// For calls that set none.
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub max_saved_bytes: u64,
    pub check_finite: bool,
    pub records: bool,
    /// Its name, for the log.
    pub job: Option<String>,
    pub metrics_port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot bind {path}: {cause}")]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot read the token in {path}: {cause}")]
    Token { path: PathBuf, cause: io::Error },
    #[error("the coordinator refused this pod: {0}")]
    Refused(String),
    #[error("cannot make a key")]
    Key(#[from] rustls::Error),
    #[error("cannot open the links to other pods")]
    Links(#[from] io::Error),
    #[error("a part of the sidecar stopped unexpectedly")]
    Crashed,
}

/// Serves the pod until `stop` completes, then finishes sending what its peers still need.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<(), Error> {
    // TCP takes two descriptors for each peer and lane.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    log::set(config.job.as_deref(), None);
    let identity = Identity::generate()?;
    let address = address::usual(&config)?;
    let chosen = config.interface.as_ref().map(|name| address::on(name, address)).transpose()?;
    let links = link::Links::bind(chosen.unwrap_or(address), config.links, &identity)?;
    let ports = links.ports();
    let (report_sender, report) = watch::channel(Default::default());
    let (host, mut host_ended) = Host::spawn(&config, links, report_sender)?;

    let mut tasks = JoinSet::new();
    let (insight, messages) = insight::Insight::new(host.clone());
    tasks.spawn(insight.clone().watch());
    if let Some(port) = config.metrics_port {
        // With the host's network, another job may have the port. That is no reason to stop.
        match TcpListener::bind((address, port)).await {
            Ok(listener) => drop(tasks.spawn(insight::metrics::serve(listener, insight.clone()))),
            Err(error) => tracing::warn!(port, %error, "cannot serve metrics"),
        }
    }
    let room = api::Room::default();
    for rank in (0..config.ranks_per_pod).map(LocalRank) {
        let socket = Socket::bind(rank_socket(&config.sockets, rank))?;
        let door = api::Door {
            rank,
            host: host.clone(),
            room: room.clone(),
            timeout: config.timeout,
            check_finite: config.check_finite,
            insight: insight.clone(),
            groups: config.groups.as_slice().into(),
        };
        tasks.spawn(api::serve(socket, door));
    }
    let socket = Socket::bind(launcher_socket(&config.sockets))?;
    tasks.spawn(launcher::serve(socket, host.clone()));

    let stream = roster::Stream {
        config: &config,
        identity,
        ports,
        address: chosen,
        host: &host,
        report,
        was_member: false,
        insight,
        messages,
        size: 0,
    };
    let result = tokio::select! {
        error = stream.follow() => Err(error),
        _ = tasks.join_next() => Err(Error::Crashed),
        _ = &mut host_ended => return Err(Error::Crashed),
        () = stop => Ok(()),
    };
    tasks.shutdown().await;
    host.send(Command::Stop);
    host_ended.await.map_err(|_| Error::Crashed)?;
    result
}

/// A listening Unix socket, whose file goes when it does.
struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    fn bind(path: PathBuf) -> Result<Self, Error> {
        // A restarted container finds its old socket.
        remove(&path);
        // The trainer may run as any user. The folder decides who gets here.
        let open = |listener| {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).map(|()| listener)
        };
        match UnixListener::bind(&path).and_then(open) {
            Ok(listener) => Ok(Self { listener, path }),
            Err(cause) => Err(Error::Socket { path, cause }),
        }
    }

    async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

fn remove(path: &Path) {
    // A file that is still there shows as an error from `bind`.
    let _ = fs::remove_file(path);
}
