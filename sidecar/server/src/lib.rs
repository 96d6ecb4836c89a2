//! The I/O around the engine.
//!
//! One thread, the *event loop*, owns the engine, the client sessions and the first lane, so a call
//! crosses no thread on its way from shared memory to the network. Further lanes have a thread
//! each. Everything that is not urgent (HTTP, the roster stream, the launcher) runs on tokio and
//! talks to the event loop through a queue.

mod address;
mod api;
mod callers;
mod command;
mod config;
mod error;
mod event_loop;
mod insight;
mod launcher;
mod link;
mod log;
mod queue;
mod roster;
mod session;
mod socket;

use paceline_identity::Identity;
use paceline_protocol::{
    LocalRank,
    launch::{launcher_socket, rank_socket},
};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use crate::{command::Command, event_loop::EventLoop, socket::Socket};
pub use crate::{config::Config, error::Error, link::LinkConfig, log::log_fields};

/// The code that parses input from other processes, for the fuzz targets.
#[doc(hidden)]
pub mod parsers {
    pub use crate::{api::Format, insight::diagnose, link::fragments, session::Session};
}

/// Serves the pod until `stop` completes, then finishes sending what its peers still need.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<(), Error> {
    // TCP takes two descriptors for each peer and lane.
    paceline_io::allow_open_files(u64::MAX);
    log::set(config.job.as_deref(), None);
    let identity = Identity::generate()?;
    let address = address::usual(&config)?;
    let chosen = config.interface.as_ref().map(|name| address::on(name, address)).transpose()?;
    let links = link::Links::bind(chosen.unwrap_or(address), config.links, &identity)?;
    let ports = links.ports();
    let (report_sender, report) = watch::channel(Default::default());
    let (event_loop, mut loop_ended) = EventLoop::spawn(&config, links, report_sender)?;

    let mut tasks = JoinSet::new();
    let (insight, messages) = insight::Insight::new(event_loop.clone());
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
        let frontend = api::Frontend {
            rank,
            event_loop: event_loop.clone(),
            room: room.clone(),
            callers: Default::default(),
            timeout: config.timeout,
            check_finite: config.check_finite,
            insight: insight.clone(),
            groups: config.groups.as_slice().into(),
        };
        tasks.spawn(api::serve(socket, frontend));
    }
    let socket = Socket::bind(launcher_socket(&config.sockets))?;
    tasks.spawn(launcher::serve(socket, event_loop.clone()));

    let stream = roster::Stream {
        config: &config,
        identity,
        ports,
        address: chosen,
        event_loop: &event_loop,
        report,
        was_member: false,
        insight,
        messages,
        roster: None,
    };
    let result = tokio::select! {
        error = stream.follow() => Err(error),
        _ = tasks.join_next() => Err(Error::Crashed),
        _ = &mut loop_ended => return Err(Error::Crashed),
        () = stop => Ok(()),
    };
    tasks.shutdown().await;
    event_loop.send(Command::Stop);
    loop_ended.await.map_err(|_| Error::Crashed)?;
    result
}
