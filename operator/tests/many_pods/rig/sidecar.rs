//! A stand-in for a sidecar, which has only a roster stream. Thousands fit into one process.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use paceline_identity::{Identity, SERVER_NAME};
use paceline_io::{keep_alive, to_line, write_line};
use paceline_protocol::{
    Epoch,
    roster::{Announcement, Message, Progress, PublicKey, Report, Roster, VERSION},
};
use serde_json::json;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, BufReader},
    net::TcpStream,
    sync::{Semaphore, mpsc, watch},
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;

/// These are as in the real sidecar.
const CONNECT_TIME: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const PIECE_BYTES: u64 = 16 << 10;

/// All sidecars share one thread. If thousands made their handshakes at once, that thread alone
/// would make them time out.
static HANDSHAKES: Semaphore = Semaphore::const_new(128);

#[derive(Default, Clone)]
pub struct Heard {
    pub connections: usize,
    pub progress: Progress,
    /// Only if the sidecar `keeps_roster`.
    pub roster: Option<Arc<Roster>>,
    pub whole_rosters: usize,
    pub roster_changes: usize,
    pub answers: usize,
    /// All announcements but whole rosters, questions and answers.
    pub announcements: usize,
    pub bytes: usize,
}

pub struct Sidecar {
    pub name: String,
    pub compact: bool,
    /// Otherwise it reads past a long roster, since a copy for each sidecar would take gigabytes.
    pub keeps_roster: bool,
    pub coordinator: (SocketAddr, PublicKey),
    pub identity: Identity,
    pub report: watch::Receiver<Report>,
    pub messages: mpsc::UnboundedSender<Message>,
    pub heard: watch::Sender<Heard>,
}

impl Sidecar {
    /// A question's `id` is the size of the answer that it gets.
    pub async fn run(self, mut outbox: mpsc::UnboundedReceiver<Message>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let _ = self.attempt(&mut outbox).await;
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn attempt(&self, outbox: &mut mpsc::UnboundedReceiver<Message>) -> io::Result<()> {
        let connect = async {
            let (address, key) = self.coordinator;
            let stream = TcpStream::connect(address).await?;
            keep_alive(&stream)?;
            let connector = TlsConnector::from(Arc::new(self.identity.client(key)));
            connector.connect(SERVER_NAME.try_into().expect("a name"), stream).await
        };
        let turn = HANDSHAKES.acquire().await;
        let (reader, writer) = tokio::io::split(timeout(CONNECT_TIME, connect).await??);
        drop(turn);
        tokio::select! {
            result = self.write(writer, outbox) => result,
            result = self.read(BufReader::new(reader)) => result,
        }
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        outbox: &mut mpsc::UnboundedReceiver<Message>,
    ) -> io::Result<()> {
        let mut registration =
            json!({"version": VERSION, "token": self.name, "ports": [40123, 40124]});
        if self.compact {
            let epoch = self.heard.borrow().progress.epoch;
            registration["compact"] = true.into();
            registration["roster_epoch"] = json!(Some(epoch).filter(|epoch| *epoch != Epoch(0)));
        }
        write_line(&mut writer, &to_line(&registration)?).await?;
        let mut report = self.report.clone();
        report.mark_changed();
        loop {
            let message = tokio::select! {
                biased;
                Some(message) = outbox.recv() => message,
                Ok(()) = report.changed() => Message::Report(report.borrow_and_update().clone().into()),
            };
            write_line(&mut writer, &to_line(&message)?).await?;
        }
    }

    async fn read(&self, mut reader: impl AsyncBufRead + Unpin) -> io::Result<()> {
        let mut is_new = true;
        loop {
            let (mut line, mut skips) = (Vec::new(), false);
            while !line.ends_with(b"\n") {
                skips |= !self.keeps_roster && line.starts_with(br#"{"type":"roster","#);
                if skips {
                    line.clear();
                }
                if (&mut reader).take(PIECE_BYTES).read_until(b'\n', &mut line).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            self.heard.send_modify(|heard| {
                heard.connections += usize::from(std::mem::take(&mut is_new));
                if skips { heard.whole_rosters += 1 } else { self.hear(heard, &line) }
            });
        }
    }

    fn hear(&self, heard: &mut Heard, line: &[u8]) {
        match serde_json::from_slice(line).expect("an announcement") {
            Announcement::Roster(roster) => {
                heard.whole_rosters += 1;
                heard.roster = self.keeps_roster.then_some(roster);
                return;
            }
            Announcement::Question(question) => {
                let json = "x".repeat(question.id as usize);
                let _ = self.messages.send(Message::Answer { question, json });
                return;
            }
            Announcement::Answer { id, json } => {
                assert_eq!(json.len() as u64, id);
                heard.answers += 1;
                return;
            }
            Announcement::RosterChange(change) => {
                assert!(self.compact, "a released sidecar was sent a change");
                heard.roster_changes += 1;
                if self.keeps_roster {
                    heard.roster =
                        Some(change.apply(heard.roster.as_deref()).expect("it fits").into());
                }
            }
            Announcement::Progress(progress) => {
                assert!(
                    self.compact || !progress.waits_for_many,
                    "a released sidecar needs the list"
                );
                heard.progress = progress;
            }
            other => panic!("{} was told {other:?}", self.name),
        }
        heard.announcements += 1;
        heard.bytes += line.len();
    }
}
