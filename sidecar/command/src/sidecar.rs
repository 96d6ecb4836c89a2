//! `paceline sidecar`.

use std::{
    env,
    ffi::OsString,
    fs, io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use clap::value_parser;
use paceline_core::{NamedGrouping, check_group_names};
use paceline_io::CpuQuota;
use paceline_protocol::{
    limits,
    peer::{Interface, Transport},
    roster::PublicKey,
};
use paceline_sidecar::{Config, LinkConfig};
use tokio::signal::unix::{SignalKind, signal};

/// The settings that all sidecars of a job share.
#[derive(clap::Args, Clone)]
pub struct JobArgs {
    /// Ranks in each pod
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(limits::RANKS_PER_POD)))]
    pub ranks_per_pod: u32,

    /// A named grouping of the world, such as tensor=2 or data=:2; the size defaults to all that
    /// the stride allows
    #[arg(long = "group", value_name = "NAME=[SIZE][:STRIDE]")]
    pub groups: Vec<NamedGrouping>,

    /// How long a call waits for other ranks, unless it sets its own timeout
    #[arg(long, value_name = "SECONDS", default_value = limits::USUAL_TIMEOUT_SECONDS.to_string(), value_parser = crate::positive_seconds)]
    pub timeout: Duration,

    /// How long a sidecar may be silent before its pod counts as lost; by default 5, or 60 in a
    /// job that can neither shrink nor restart
    #[arg(long, value_name = "SECONDS", value_parser = peer_timeout)]
    pub peer_timeout: Option<Duration>,

    /// What carries data between pods: quic, tcp, or tcp-plain, which does not encrypt
    #[arg(long, value_name = "NAME", env = "PACELINE_TRANSPORT", default_value_t)]
    pub transport: Transport,

    /// The network between pods, as an interface's name or a subnet; by default, the one that leads
    /// to the coordinator
    #[arg(long, value_name = "NAME|SUBNET", env = "PACELINE_INTERFACE")]
    pub interface: Option<Interface>,

    /// The pod's zone, such as its data centre. Collectives send as little as they can between
    /// zones. Several names, as in a,a,b, are dealt out to the pods in turn
    #[arg(long = "zone", value_name = "NAME", env = "PACELINE_ZONE", value_delimiter = ',', value_parser = zone)]
    pub zones: Vec<String>,

    /// Connections between two pods, each with its own thread; by default, as the cores allow
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=limits::LANES as i64))]
    pub lanes: Option<u8>,

    /// The buffers to ask for on each UDP socket
    #[arg(long, value_name = "BYTES", default_value = "4M", value_parser = socket_buffer)]
    pub socket_buffer: usize,

    /// Fail a reduction to which a rank gives a NaN or an infinity, and name that rank
    #[arg(long, env = "PACELINE_CHECK_FINITE", value_parser = clap::builder::BoolishValueParser::new())]
    pub check_finite: bool,

    /// Record and count no calls, to measure what that costs
    #[arg(long, hide = true)]
    pub no_recorder: bool,

    /// Serve /metrics on this TCP port of each pod's address
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,

    /// The job's name, for the log
    #[arg(long, value_name = "NAME", env = "PACELINE_JOB")]
    pub name: Option<String>,

    /// How much the ranks of one pod may keep with `save`, as in 512M or 8G
    #[arg(long, value_name = "BYTES", default_value_t = limits::SAVED_BYTES, value_parser = crate::bytes)]
    pub max_saved_bytes: u64,
}

impl JobArgs {
    /// For sidecars that share their cores with their ranks, and with other pods.
    pub fn sharing_cores(mut self, pods: u32) -> Self {
        let spare = (cores() / pods).saturating_sub(self.ranks_per_pod);
        self.lanes.get_or_insert(spare.clamp(1, LANES_UNASKED) as u8);
        self
    }

    /// For the pod with this index, which gets one of the zones.
    pub fn of_pod(mut self, index: usize) -> Self {
        self.zones = self.zones.iter().cycle().skip(index).take(1).cloned().collect();
        self
    }

    fn lanes(&self) -> usize {
        let own = || CpuQuota::read().map_or(cores().min(LANES_UNASKED), |_| cores()) as usize;
        self.lanes.map_or_else(own, usize::from).min(limits::LANES)
    }
}

/// The most lanes on cores that no quota gives to the sidecar.
const LANES_UNASKED: u32 = 4;

/// Those that both the affinity mask and the CPU quota allow.
fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

fn socket_buffer(text: &str) -> Result<usize, String> {
    let bytes = Some(crate::bytes(text)?).filter(|bytes| (64 << 10..=1 << 29).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or_else(|| "expected 64K to 512M".into())
}

/// Letter case does not count, so that one zone cannot be taken for two.
fn zone(text: &str) -> Result<String, String> {
    let name = Some(text.trim().to_lowercase()).filter(|name| name.len() <= limits::ZONE_BYTES);
    name.ok_or_else(|| format!("expected a name of at most {} bytes", limits::ZONE_BYTES))
}

fn peer_timeout(text: &str) -> Result<Duration, String> {
    let enough = |time: &Duration| *time >= Duration::from_secs(2);
    Some(crate::seconds(text)?)
        .filter(enough)
        .ok_or_else(|| "expected at least 2 seconds, which is four heartbeats".into())
}

#[derive(clap::Args)]
pub struct Args {
    /// The folder to bind the ranks' sockets in
    #[arg(long, value_name = "FOLDER")]
    pub sockets: PathBuf,

    /// The coordinator's address and port
    #[arg(long, value_name = "ADDRESS")]
    pub coordinator: SocketAddr,

    /// The coordinator's public key, in hexadecimal
    #[arg(long, value_name = "KEY")]
    pub coordinator_key: PublicKey,

    /// A file with KEY@ADDRESS, which takes the place of those two flags whenever it holds that
    #[arg(long, value_name = "FILE")]
    pub coordinator_file: Option<PathBuf>,

    /// The memory limit of this process's container. A save that would come too close is refused
    #[arg(long, value_name = "BYTES", value_parser = crate::bytes)]
    pub memory_limit: Option<u64>,

    /// A file with the token that proves which pod this is
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,

    /// Where other pods reach this one; by default, the address that leads to the coordinator
    #[arg(long, value_name = "ADDRESS")]
    pub address: Option<IpAddr>,

    /// Copy this program into the folder first, for a container that has no launcher of its own,
    /// and the Python package if it lies beside this program
    #[arg(long)]
    pub install: bool,

    #[command(flatten)]
    pub job: JobArgs,
}

impl Args {
    /// The arguments that parse back into these.
    pub fn to_command_line(&self) -> Vec<OsString> {
        let texts = [
            format!("--coordinator={}", self.coordinator),
            format!("--coordinator-key={}", self.coordinator_key),
            format!("--ranks-per-pod={}", self.job.ranks_per_pod),
            format!("--timeout={}", self.job.timeout.as_secs_f64()),
            format!("--transport={}", self.job.transport),
            format!("--socket-buffer={}", self.job.socket_buffer),
            format!("--max-saved-bytes={}", self.job.max_saved_bytes),
        ]
        .into_iter()
        .chain(self.job.peer_timeout.map(|time| format!("--peer-timeout={}", time.as_secs_f64())))
        .chain(self.job.lanes.map(|lanes| format!("--lanes={lanes}")))
        .chain(self.job.interface.as_ref().map(|interface| format!("--interface={interface}")))
        .chain(self.job.zones.iter().map(|zone| format!("--zone={zone}")))
        .chain(self.job.check_finite.then(|| "--check-finite".into()))
        .chain(self.job.no_recorder.then(|| "--no-recorder".into()))
        .chain(self.job.metrics_port.map(|port| format!("--metrics-port={port}")))
        .chain(self.job.name.as_ref().map(|name| format!("--name={name}")))
        .chain(self.memory_limit.map(|bytes| format!("--memory-limit={bytes}")))
        .chain(
            self.coordinator_file
                .iter()
                .map(|path| format!("--coordinator-file={}", path.display())),
        )
        .chain(self.address.map(|address| format!("--address={address}")))
        .chain(self.install.then(|| "--install".into()));
        let groups = self.job.groups.iter().map(|group| format!("--group={group}"));
        let paths = [
            "--sockets".as_ref(),
            self.sockets.as_os_str(),
            "--token-file".as_ref(),
            self.token_file.as_os_str(),
        ];
        ["sidecar".into()]
            .into_iter()
            .chain(paths.map(OsString::from))
            .chain(texts.chain(groups).map(OsString::from))
            .collect()
    }
}

fn install_in(folder: &Path) -> io::Result<()> {
    let program = env::current_exe()?;
    let python = program.with_file_name("python");
    if python.is_dir() {
        copy(&python, &folder.join("python"))?;
    }
    copy(&program, &folder.join("paceline"))
}

/// Files from an earlier start of this container may be in use, so each is replaced whole.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        return fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name))
        });
    }
    let temporary = to.with_added_extension("new");
    fs::copy(from, &temporary)?;
    fs::rename(temporary, to)
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    serve(args, std::future::pending()).await
}

/// Until a signal comes or `done` completes.
pub async fn serve(args: Args, done: impl Future<Output = ()>) -> anyhow::Result<ExitCode> {
    let Args {
        sockets,
        coordinator,
        coordinator_key,
        coordinator_file,
        memory_limit,
        token_file,
        address,
        install,
        job,
    } = args;
    check_group_names(&job.groups)?;
    anyhow::ensure!(job.zones.len() <= 1, "a pod is in one zone, not in {:?}", job.zones);
    if install {
        install_in(&sockets)
            .with_context(|| format!("cannot copy the launcher to {}", sockets.display()))?;
    }
    let (transport, socket_buffer_bytes) = (job.transport, job.socket_buffer);
    let handshake_time = 2 * job.peer_timeout.unwrap_or(limits::PEER_TIMEOUT).min(limits::TIMEOUT);
    let links = LinkConfig { transport, lanes: job.lanes(), socket_buffer_bytes, handshake_time };
    let JobArgs {
        ranks_per_pod,
        groups,
        timeout,
        peer_timeout,
        max_saved_bytes,
        check_finite,
        no_recorder,
        metrics_port,
        name,
        interface,
        mut zones,
        ..
    } = job;
    let config = Config {
        sockets,
        ranks_per_pod,
        coordinator,
        coordinator_key,
        coordinator_file,
        memory_limit,
        token_file,
        groups,
        links,
        timeout,
        peer_timeout,
        address,
        interface,
        zone: zones.pop().filter(|zone| !zone.is_empty()),
        max_saved_bytes,
        check_finite,
        records: !no_recorder,
        metrics_port,
        job: name,
    };
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = done => {}
        }
    };
    paceline_sidecar::run(config, stop).await?;
    Ok(ExitCode::SUCCESS)
}
