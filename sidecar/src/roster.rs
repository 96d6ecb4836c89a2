//! The stream from the coordinator. If it breaks, the job keeps working while it is made anew.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use paceline_core::PodIndex;
use paceline_identity::{Identity, SERVER_NAME};
use paceline_protocol::{
    LocalRank,
    launch::{self, Assignment},
    limits,
    lines::Lines,
    roster::{self, Announcement, Registration, Roster, Standing},
};
use rustix::net::sockopt;
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tokio_rustls::TlsConnector;

use crate::{Config, Error, host::Command, queue::Sender};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const RETRY: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// Finds a coordinator that vanished without closing the stream.
const KEEPALIVE: Duration = Duration::from_secs(5);

pub struct Stream<'a> {
    pub config: &'a Config,
    pub identity: Identity,
    pub ports: Vec<u16>,
    pub host: &'a Sender<Command>,
    pub standing: watch::Receiver<Standing>,
    pub assignment: watch::Sender<Option<Assignment>>,
}

enum Failure {
    Passing(io::Error),
    Final(Error),
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

impl Stream<'_> {
    /// Returns only with an error that trying again would not mend.
    pub async fn follow(mut self) -> Error {
        let (mut pause, mut index) = (RETRY.0, None);
        loop {
            let Err(failure) = self.attempt(&mut pause, &mut index).await;
            match failure {
                Failure::Final(error) => return error,
                Failure::Passing(error) if pause == RETRY.0 => {
                    tracing::warn!(%error, coordinator = %self.config.coordinator, "no roster stream; trying again");
                }
                Failure::Passing(error) => tracing::debug!(%error, "still no roster stream"),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RETRY.1);
        }
    }

    async fn attempt(
        &mut self,
        pause: &mut Duration,
        index: &mut Option<PodIndex>,
    ) -> Result<Infallible, Failure> {
        // Tokens rotate, so the file is read each time.
        let path = &self.config.token_file;
        let token = std::fs::read_to_string(path)
            .map_err(|cause| Failure::Final(Error::Token { path: path.clone(), cause }))?;
        let connect = async {
            let stream = TcpStream::connect(self.config.coordinator).await?;
            stream.set_nodelay(true)?;
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
            sockopt::set_tcp_keepintvl(&stream, KEEPALIVE / 5)?;
            let connector =
                TlsConnector::from(Arc::new(self.identity.client(self.config.coordinator_key)));
            connector.connect(SERVER_NAME.try_into().map_err(io::Error::other)?, stream).await
        };
        let mut lines = Lines::new(timeout(CONNECT_TIME, connect).await??, limits::LINE_BYTES);
        let (token, ports) = (token.trim().into(), self.ports.clone());
        lines.send(&Registration { version: roster::VERSION, token, ports }).await?;
        self.standing.mark_changed();
        loop {
            tokio::select! {
                Ok(()) = self.standing.changed() => {
                    let standing = self.standing.borrow_and_update().clone();
                    lines.send(&standing).await?;
                }
                announcement = lines.receive() => {
                    self.heed(announcement?, index).map_err(|reason| Failure::Final(Error::Refused(reason)))?;
                    *pause = RETRY.0;
                }
            }
        }
    }

    fn heed(&self, announcement: Announcement, index: &mut Option<PodIndex>) -> Result<(), String> {
        match announcement {
            Announcement::Refused { reason } => return Err(reason),
            Announcement::Progress(progress) => self.host.send(Command::Progress(progress)),
            Announcement::Roster(roster) => {
                let (ours, theirs) = (self.config.ranks_per_pod, roster.ranks_per_pod);
                if ours != theirs {
                    return Err(format!(
                        "this sidecar serves {ours} ranks, but the job has {theirs} a pod"
                    ));
                }
                let own =
                    roster.members.iter().find(|member| member.key == self.identity.public_key());
                *index = own.map(|member| member.index).or(*index);
                let pod = index.ok_or("the job started without it")?;
                tracing::info!(epoch = %roster.epoch, pods = roster.members.len(), "a new roster");
                self.host.send(Command::Roster(roster.clone(), pod));
                self.assignment.send_replace(assignment(&roster, pod));
            }
        }
        Ok(())
    }
}

fn assignment(roster: &Roster, pod: PodIndex) -> Option<Assignment> {
    Some(Assignment {
        version: launch::VERSION,
        first_rank: roster.rank(pod, LocalRank(0))?,
        ranks_per_pod: roster.ranks_per_pod,
        world_size: roster.size(),
        master_address: roster.members.first()?.address,
    })
}
