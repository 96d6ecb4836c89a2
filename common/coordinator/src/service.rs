//! The roster stream: TLS over TCP, one task for each sidecar.

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_identity::{Identity, peer_key};
use paceline_io::{Lines, keep_alive};
use paceline_protocol::{
    limits,
    roster::{self, Announcement, Closing, Member, Message, PublicKey, Question, Registration},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::job::Job;

/// Connections that have not yet proved who they are, and how long they have to do so.
const UNAUTHENTICATED_CONNECTIONS: usize = 512;
const REGISTRATION_TIME: Duration = Duration::from_secs(10);

/// Who a sidecar is. None of this is taken from what the sidecar claims.
pub struct Admission {
    pub job: Arc<Job>,
    pub index: PodIndex,
    pub name: String,
    pub node: String,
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

type Stream = Lines<TlsStream<TcpStream>>;

async fn connection(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    authenticator: &impl Authenticator,
    permit: OwnedSemaphorePermit,
) -> io::Result<()> {
    let from = stream.peer_addr()?.ip().to_canonical();
    keep_alive(&stream)?;
    let registration = async {
        let stream = acceptor.accept(stream).await?;
        let key = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(peer_key)
            .ok_or(io::ErrorKind::InvalidData)?;
        let mut lines = Lines::new(stream, limits::REPORT_BYTES);
        let answer = match register(lines.receive().await?, key, from, authenticator).await {
            Ok(registered) => return Ok(Some((lines, registered))),
            Err(Denial::Later(cause)) => return Err(io::Error::other(cause)),
            Err(Denial::Over(closing)) => Announcement::Over { closing },
            Err(Denial::Refused(reason)) => {
                tracing::info!(%from, ?reason, "refused a sidecar");
                Announcement::Refused { reason }
            }
        };
        lines.send(&answer).await.map(|()| None)
    };
    let Some((lines, registered)) = timeout(REGISTRATION_TIME, registration).await?? else {
        return Ok(());
    };
    drop(permit);
    stream_roster(lines, &registered).await
}

/// A registered stream, which the job counts until this is dropped.
struct Registered {
    job: Arc<Job>,
    key: PublicKey,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.job.relay.forget_closed();
        self.job.change(|membership| membership.disconnect(self.key));
    }
}

async fn register(
    registration: Registration,
    key: PublicKey,
    from: IpAddr,
    authenticator: &impl Authenticator,
) -> Result<Registered, Denial> {
    let Registration { version, token, ports, address: chosen } = registration;
    if version != roster::VERSION {
        let versions = [("the sidecar", version), ("the coordinator", roster::VERSION)];
        return Err(Denial::Refused(paceline_protocol::version_mismatch("roster", versions)));
    }
    if !(1..=limits::LANES).contains(&ports.len()) {
        return Err(Denial::Refused(format!("a sidecar must have 1 to {} lanes", limits::LANES)));
    }
    let Admission { job, index, name, node, address, may_choose_address } =
        authenticator.admit(&token, key, from).await?;
    if chosen.is_some() && !may_choose_address {
        return Err(Denial::Refused(
            "it asked to use another network interface, but its job does not set one".into(),
        ));
    }
    let member = Member { index, name, node, address: chosen.unwrap_or(address), ports, key };
    job.change(|membership| membership.register(member, Instant::now()))
        .map_err(Denial::Refused)?;
    Ok(Registered { job, key })
}

async fn stream_roster(mut lines: Stream, Registered { job, key }: &Registered) -> io::Result<()> {
    let mut views = job.watch();
    let mut inbox = job.relay.open(*key);
    views.mark_changed();
    let mut sent_epoch = None;
    let mut sent_progress = None;
    loop {
        tokio::select! {
            message = lines.receive() => match message? {
                Message::Report(report) => job.change(|membership| membership.report(*key, *report, Instant::now())),
                Message::Ask { id, topic } => job.relay.ask(Question { asker: *key, id, topic }),
                Message::Answer { question, json } => job.relay.answer(question, json),
                Message::Findings { findings } => job.change(|membership| membership.note_findings(*key, findings)),
                Message::LastCalls { json } => job.change(|membership| membership.keep_last_calls(*key, json)),
            },
            Some((announcement, _room)) = inbox.recv() => lines.send(&announcement).await?,
            _ = views.changed() => {
                let Some(view) = views.borrow_and_update().clone() else { return Ok(()) };
                if let Some(roster) = &view.summary.roster
                    && sent_epoch.replace(roster.epoch) != Some(roster.epoch)
                {
                    lines.send(&Announcement::Roster(roster.clone())).await?;
                }
                let progress = view.progress(*key);
                if sent_progress.replace(progress.clone()).is_none_or(|told| told != progress) {
                    lines.send(&Announcement::Progress(progress)).await?;
                }
            }
        }
    }
}
