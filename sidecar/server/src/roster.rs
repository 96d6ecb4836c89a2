//! The stream from the coordinator. If it breaks, the job keeps working while it reconnects.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use paceline_identity::{Identity, SERVER_NAME};
use paceline_io::{Lines, keep_alive};
use paceline_protocol::{
    LocalRank,
    launch::Contact,
    limits,
    roster::{self, Announcement, Message, Registration, Report, Roster},
};
use tokio::{
    net::TcpStream,
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{command::Command, config::Config, error::Error, insight::Insight, queue::Sender};

const CONNECT_TIME: Duration = Duration::from_secs(3);
/// How many calls from before a failure are kept, for all ranks together.
const LAST_CALLS: u32 = 2048;
const QUICK_TRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Stream<'a> {
    pub config: &'a Config,
    pub identity: Identity,
    pub ports: Vec<u16>,
    /// The pod's address on the chosen interface, if one was chosen.
    pub address: Option<IpAddr>,
    pub event_loop: &'a Sender<Command>,
    pub report: watch::Receiver<Report>,
    /// Once the pod has been in an epoch, a refusal by the coordinator no longer stops the sidecar.
    pub was_member: bool,
    pub insight: Arc<Insight>,
    pub messages: mpsc::Receiver<Message>,
    /// The newest roster, to which the coordinator may send a change.
    pub roster: Option<Arc<Roster>>,
}

enum Failure {
    Transient(io::Error),
    Final(Error),
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Transient(error.into())
    }
}

/// A Service picks any of the operator's replicas, and all but the leader refuse.
async fn reach_leader(address: SocketAddr) -> io::Result<TcpStream> {
    for _ in 1..QUICK_TRIES {
        match TcpStream::connect(address).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            result => return result,
        }
    }
    TcpStream::connect(address).await
}

impl Stream<'_> {
    /// Returns only with an error that trying again would not fix.
    pub async fn follow(mut self) -> Error {
        let (mut pause, mut told) = (FIRST_PAUSE, Vec::new());
        loop {
            let contact = self.contact();
            let Err(failure) = self.attempt(contact, &mut pause).await;
            self.event_loop.send(Command::CoordinatorLost);
            let error = match failure {
                Failure::Final(error) if !self.was_member => return error,
                Failure::Final(error) => io::Error::other(error),
                Failure::Transient(error) => error,
            };
            if pause == FIRST_PAUSE {
                told.clear();
            }
            // Each kind of error is told once, since the first is often not the one that lasts.
            if !told.contains(&error.kind()) {
                told.push(error.kind());
                tracing::warn!(%error, coordinator = %contact.address, "no connection to the coordinator; trying again");
            } else {
                tracing::debug!(%error, "still no connection to the coordinator");
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn contact(&self) -> Contact {
        let given = Contact { address: self.config.coordinator, key: self.config.coordinator_key };
        let read = |path| Contact::parse(&std::fs::read_to_string(path).ok()?);
        self.config.coordinator_file.as_ref().and_then(read).unwrap_or(given)
    }

    async fn attempt(
        &mut self,
        contact: Contact,
        pause: &mut Duration,
    ) -> Result<Infallible, Failure> {
        // Tokens rotate, so the file is read each time.
        let path = &self.config.token_file;
        let token = std::fs::read_to_string(path)
            .map_err(|cause| Failure::Final(Error::Token { path: path.clone(), cause }))?;
        let connect = async {
            let stream = reach_leader(contact.address).await?;
            keep_alive(&stream)?;
            let connector = TlsConnector::from(Arc::new(self.identity.client(contact.key)));
            let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
            connector.connect(name, stream).await.map_err(|error| match error.kind() {
                kind @ io::ErrorKind::InvalidData => io::Error::new(
                    kind,
                    format!(
                        "it has not shown the key {}, which may have been replaced: {error}",
                        contact.key
                    ),
                ),
                _ => error,
            })
        };
        let mut lines = Lines::new(timeout(CONNECT_TIME, connect).await??, limits::LINE_BYTES);
        let registration = Registration {
            version: roster::VERSION,
            token: token.trim().into(),
            ports: self.ports.clone(),
            address: self.address,
            compact: true,
            roster_epoch: self.roster.as_ref().map(|roster| roster.epoch),
            zone: self.config.zone.clone(),
        };
        lines.send(&registration).await?;
        self.report.mark_changed();
        let mut recorded = None;
        loop {
            tokio::select! {
                Ok(()) = self.report.changed() => {
                    let report = self.report.borrow_and_update().clone();
                    if report.failure_report.is_some() && recorded.replace(report.epoch) != Some(report.epoch) {
                        let size = self.roster.as_ref().map_or(1, |roster| roster.size());
                        let most = (LAST_CALLS / size).clamp(1, 128) as usize;
                        let json = self.insight.trace_to_send(most, self.pods()).await?;
                        lines.send(&Message::LastCalls { json }).await?;
                    }
                    lines.send(&Message::Report(report.into())).await?;
                }
                Some(message) = self.messages.recv() => lines.send(&message).await?,
                announcement = lines.receive() => match announcement? {
                    Announcement::Over { closing } => {
                        self.event_loop.send(Command::Over(closing));
                        return std::future::pending().await;
                    }
                    Announcement::Refused { reason } => return Err(Failure::Final(Error::Refused(reason))),
                    Announcement::Question(question) => {
                        let json = self.insight.answer(question.topic, self.pods()).await?;
                        lines.send(&Message::Answer { question, json }).await?;
                    }
                    Announcement::Answer { id, json } => self.insight.hear(id, json),
                    Announcement::Roster(roster) => self.apply_roster(roster)?,
                    Announcement::RosterChange(change) => {
                        // If this fails, the next registration asks for a whole roster.
                        let roster = change.apply(self.roster.take().as_deref());
                        self.apply_roster(roster.map_err(io::Error::other)?.into())?;
                    }
                    Announcement::Progress(progress) => {
                        self.event_loop.send(Command::Progress(progress));
                        *pause = FIRST_PAUSE;
                    }
                },
            }
        }
    }

    fn pods(&self) -> usize {
        self.roster.as_ref().map_or(1, |roster| roster.members.len())
    }

    fn apply_roster(&mut self, roster: Arc<Roster>) -> Result<(), Failure> {
        roster.check().map_err(io::Error::other)?;
        let ours = self.config.ranks_per_pod;
        let theirs = roster.ranks_per_pod;
        if ours != theirs {
            let reason =
                format!("this sidecar serves {ours} ranks, but the job has {theirs} ranks per pod");
            return Err(Failure::Final(Error::Refused(reason)));
        }
        let own = roster.members.iter().find(|member| member.key == self.identity.public_key());
        let pod = own.map(|member| member.index);
        self.was_member |= pod.is_some();
        self.roster = Some(roster.clone());
        let first = pod.and_then(|pod| roster.rank(pod, LocalRank(0)));
        crate::log::set(
            self.config.job.as_deref(),
            first.map(|first| (roster.epoch.0, first.0, ours)),
        );
        tracing::info!(pods = roster.members.len(), member = pod.is_some(), "a new roster");
        self.event_loop.send(Command::Roster(roster, pod));
        Ok(())
    }
}
