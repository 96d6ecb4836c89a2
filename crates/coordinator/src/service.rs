//! The roster stream: TLS over TCP, one task for each sidecar.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_identity::{Identity, peer_key};
use paceline_protocol::{
    limits,
    lines::Lines,
    roster::{self, Announcement, Member, Progress, PublicKey, Registration, Roster},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::JoinSet,
    time::{sleep, sleep_until, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{Membership, Shape};

/// Connections that have not yet proved who they are, and how long they have to do so.
const STRANGERS: usize = 512;
const REGISTRATION_TIME: Duration = Duration::from_secs(10);
/// Room for a token, or for a list of suspects that names every pod.
const LINE_BYTES: usize = 128 << 10;

/// Who a sidecar is. None of it comes from the sidecar's own word.
pub struct Admission {
    pub job: Arc<Job>,
    pub index: PodIndex,
    pub name: String,
    pub node: String,
    pub address: IpAddr,
}

pub trait Authenticator: Send + Sync + 'static {
    /// `from` is where the connection came from. The error is shown to the sidecar.
    fn admit(
        &self,
        token: &str,
        from: IpAddr,
    ) -> impl Future<Output = Result<Admission, String>> + Send;
}

#[derive(Clone, PartialEq)]
struct View {
    roster: Option<Arc<Roster>>,
    progress: Progress,
    decide_at: Option<Instant>,
}

pub struct Job {
    membership: Mutex<Membership>,
    view: watch::Sender<View>,
}

impl Job {
    pub fn new(shape: Shape) -> Arc<Self> {
        let view = watch::Sender::new(View {
            roster: None,
            progress: Progress::default(),
            decide_at: None,
        });
        Arc::new(Self { membership: Mutex::new(Membership::new(shape)), view })
    }

    /// The pod's sidecar is known to be gone.
    pub fn lose(&self, pod: PodIndex, reason: String) {
        self.change(|membership| membership.lose(pod, reason));
    }

    /// Waits until the job has gone on without this pod.
    pub async fn dropped(&self, pod: PodIndex) {
        let without =
            |view: &View| view.roster.as_ref().is_some_and(|roster| roster.member(pod).is_none());
        // The sender is in `self`, so the wait cannot fail.
        let _ = self.view.subscribe().wait_for(without).await;
    }

    fn change<T>(&self, change: impl FnOnce(&mut Membership) -> T) -> T {
        let mut membership = self.membership.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut membership);
        let decide_at = membership.decide(Instant::now());
        let view = View {
            roster: membership.roster().cloned(),
            progress: membership.progress(),
            decide_at,
        };
        self.view.send_if_modified(|old| std::mem::replace(old, view) != *old);
        result
    }
}

/// Serves sidecars until the future is dropped.
pub async fn serve(listener: TcpListener, identity: Identity, authenticator: impl Authenticator) {
    // Any key may knock: the token decides, and the handshake proves that the key is the caller's.
    let acceptor = TlsAcceptor::from(Arc::new(identity.server(|_| true)));
    let (authenticator, strangers) = (Arc::new(authenticator), Arc::new(Semaphore::new(STRANGERS)));
    let mut tasks = JoinSet::new();
    while let Ok(permit) = strangers.clone().acquire_owned().await {
        while tasks.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((stream, from)) => {
                let (acceptor, authenticator) = (acceptor.clone(), authenticator.clone());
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
    stream.set_nodelay(true)?;
    let registration = async {
        let stream = acceptor.accept(stream).await?;
        let key = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(peer_key)
            .ok_or(io::ErrorKind::InvalidData)?;
        let mut lines = Lines::new(stream, LINE_BYTES);
        match register(lines.receive().await?, key, from, authenticator).await {
            Ok((job, pod)) => Ok((lines, job, pod)),
            Err(reason) => {
                lines.send(&Announcement::Refused { reason: reason.clone() }).await?;
                Err(io::Error::new(io::ErrorKind::PermissionDenied, reason))
            }
        }
    };
    let (lines, job, pod) = timeout(REGISTRATION_TIME, registration).await??;
    drop(permit);
    stream_roster(lines, &job, pod).await
}

async fn register(
    registration: Registration,
    key: PublicKey,
    from: IpAddr,
    authenticator: &impl Authenticator,
) -> Result<(Arc<Job>, PodIndex), String> {
    let Registration { version, token, ports } = registration;
    if version != roster::VERSION {
        let ours = roster::VERSION;
        return Err(format!(
            "the sidecar speaks version {version} of the roster protocol, and the coordinator {ours}"
        ));
    }
    if !(1..=limits::LANES).contains(&ports.len()) {
        return Err(format!("a sidecar has 1 to {} lanes", limits::LANES));
    }
    let Admission { job, index, name, node, address } = authenticator.admit(&token, from).await?;
    job.change(|membership| {
        membership.register(Member { index, name, node, address, ports, key })
    })?;
    Ok((job, index))
}

async fn stream_roster(mut lines: Stream, job: &Job, pod: PodIndex) -> io::Result<()> {
    let mut views = job.view.subscribe();
    let mut told = None;
    loop {
        let View { roster, progress, decide_at } = views.borrow_and_update().clone();
        if let Some(roster) = roster.filter(|roster| told != Some(roster.epoch)) {
            told = Some(roster.epoch);
            lines.send(&Announcement::Roster(roster)).await?;
        }
        lines.send(&Announcement::Progress(progress)).await?;
        let due = async {
            match decide_at {
                Some(at) => sleep_until(at.into()).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            standing = lines.receive() => {
                let standing = standing?;
                job.change(|membership| membership.set_standing(pod, standing, Instant::now()));
            }
            () = due => job.change(|_| ()),
            _ = views.changed() => {}
        }
    }
}
