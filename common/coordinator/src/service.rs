//! Accepts sidecars' connections, which use TLS over TCP, and starts a task for each.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use paceline_core::PodIndex;
use paceline_identity::{Identity, peer_key};
use paceline_io::{Lines, keep_alive, write_line};
use paceline_protocol::{
    limits,
    roster::{self, Announcement, Closing, Member, PublicKey, Registration},
};
use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{announcer::Announcer, job::Job, line::serialise, stream::Stream};

/// Connections that have not yet proved who they are, and how long they have to do so.
const UNAUTHENTICATED_CONNECTIONS: usize = 512;
const REGISTRATION_TIME: Duration = Duration::from_secs(10);
/// The authenticator's time is separate. If a slow API server made the whole queue time out, the
/// sidecars would only join it again.
const ADMISSION_TIME: Duration = Duration::from_secs(60);
/// All sidecars connect at once when a coordinator takes over.
const BACKLOG: u32 = 4096;
/// Without this limit, the kernel would hold a copy of the roster for each slow sidecar.
const UNSENT_BYTES: u32 = 16 << 10;

/// Who a sidecar is. None of this is taken from what the sidecar claims.
pub struct Admission {
    pub job: Arc<Job>,
    pub index: PodIndex,
    pub name: String,
    pub node: String,
    /// That of its node, if it has one.
    pub zone: Option<String>,
    pub address: IpAddr,
    /// Whether it may name another address for its links, which cannot be verified.
    pub may_choose_address: bool,
}

pub enum Denial {
    /// The caller is not a pod of any job. The reason is shown to the sidecar.
    Refused(String),
    /// Its job has ended.
    Over(Closing),
    /// The question cannot be decided now, and the sidecar will try again.
    Later(String),
}

pub trait Authenticator: Send + Sync + 'static {
    /// `key` is the sidecar's, and `from` is where its connection came from.
    fn admit(
        &self,
        token: &str,
        key: PublicKey,
        from: IpAddr,
    ) -> impl Future<Output = Result<Admission, Denial>> + Send;
}

/// Opens a port for [`serve`].
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves sidecars until the future is dropped.
pub async fn serve(listener: TcpListener, identity: Identity, authenticator: impl Authenticator) {
    // Any key may connect. The token identifies the pod, and the handshake proves it has the key.
    let acceptor = TlsAcceptor::from(Arc::new(identity.server(|_| true)));
    let authenticator = Arc::new(authenticator);
    let unauthenticated = Arc::new(Semaphore::new(UNAUTHENTICATED_CONNECTIONS));
    let mut tasks = JoinSet::new();
    while let Ok(permit) = unauthenticated.clone().acquire_owned().await {
        while tasks.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((stream, from)) => {
                let acceptor = acceptor.clone();
                let authenticator = authenticator.clone();
                tasks.spawn(async move {
                    if let Err(error) = connection(stream, acceptor, &*authenticator, permit).await
                    {
                        tracing::debug!(%from, %error, "a roster stream ended");
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a sidecar's connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn connection(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    authenticator: &impl Authenticator,
    permit: OwnedSemaphorePermit,
) -> io::Result<()> {
    let from = stream.peer_addr()?.ip().to_canonical();
    keep_alive(&stream)?;
    SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    let introduction = async {
        let stream = acceptor.accept(stream).await?;
        let key = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(peer_key)
            .ok_or(io::ErrorKind::InvalidData)?;
        let (reader, writer) = tokio::io::split(stream);
        let mut lines = Lines::new(reader, limits::REPORT_BYTES);
        io::Result::Ok((lines.receive().await?, key, lines, writer))
    };
    // These two futures are large, and the boxes free them for the rest of the task's life.
    let (registration, key, lines, mut writer) =
        timeout(REGISTRATION_TIME, Box::pin(introduction)).await??;
    let admission = Box::pin(register(registration, key, from, authenticator));
    let answer = match timeout(ADMISSION_TIME, admission).await? {
        Ok((stream, announcer)) => {
            drop(permit);
            return stream.run(lines, writer, announcer).await;
        }
        Err(Denial::Later(cause)) => return Err(io::Error::other(cause)),
        Err(Denial::Over(closing)) => Announcement::Over { closing },
        Err(Denial::Refused(reason)) => {
            tracing::info!(%from, ?reason, "refused a sidecar");
            Announcement::Refused { reason }
        }
    };
    timeout(REGISTRATION_TIME, write_line(&mut writer, &serialise(&answer))).await?
}

async fn register(
    registration: Registration,
    key: PublicKey,
    from: IpAddr,
    authenticator: &impl Authenticator,
) -> Result<(Stream, Announcer), Denial> {
    let Registration { version, token, ports, address: chosen, compact, roster_epoch, zone: given } =
        registration;
    if version != roster::VERSION {
        let versions = [("the sidecar", version), ("the coordinator", roster::VERSION)];
        return Err(Denial::Refused(paceline_protocol::version_mismatch("roster", versions)));
    }
    if !(1..=limits::LANES).contains(&ports.len()) {
        return Err(Denial::Refused(format!("a sidecar must have 1 to {} lanes", limits::LANES)));
    }
    if given.as_ref().is_some_and(|zone| zone.len() > limits::ZONE_BYTES) {
        return Err(Denial::Refused(format!("its zone has over {} bytes", limits::ZONE_BYTES)));
    }
    let Admission { job, index, name, node, zone, address, may_choose_address } =
        authenticator.admit(&token, key, from).await?;
    if chosen.is_some() && !may_choose_address {
        return Err(Denial::Refused(
            "it asked to use another network interface, but its job does not set one".into(),
        ));
    }
    let zone = given.or(zone).unwrap_or_default();
    let member = Member { index, name, node, zone, address: chosen.unwrap_or(address), ports, key };
    let stream = Stream::register(job, member).map_err(Denial::Refused)?;
    Ok((stream, Announcer::new(key, compact, roster_epoch)))
}
