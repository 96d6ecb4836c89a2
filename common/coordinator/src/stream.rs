//! The roster stream of one registered sidecar.
//!
//! Reading and writing go on independently, so two sides that both send a long line cannot block
//! each other. A stream holds at most one piece of a long line that it writes, and only a few of a
//! job's streams read a long line at a time.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_io::{Lines, write_line};
use paceline_protocol::roster::{Member, Message, PublicKey, Question};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use crate::{announcer::Announcer, job::Job};

/// A longer line has to wait for one of the job's turns, and then has this long to arrive.
const SHORT_LINE_BYTES: usize = 8 << 10;
const LONG_LINE_TIME: Duration = Duration::from_secs(10);

/// The job counts a stream until it is dropped.
pub struct Stream {
    job: Arc<Job>,
    key: PublicKey,
}

impl Stream {
    pub fn register(job: Arc<Job>, member: Member) -> Result<Self, String> {
        let key = member.key;
        job.change(|membership| membership.register(member, Instant::now()))?;
        Ok(Self { job, key })
    }

    /// Returns when the connection fails, or this coordinator lets go of the job.
    pub async fn run(
        self,
        lines: Lines<impl AsyncRead + Unpin>,
        writer: impl AsyncWrite + Unpin,
        announcer: Announcer,
    ) -> io::Result<()> {
        tokio::select! {
            // The inbox must be open before the sidecar's first question is passed on.
            biased;
            result = self.write(writer, announcer) => result,
            result = self.read(lines) => result,
        }
    }

    async fn read(&self, mut lines: Lines<impl AsyncRead + Unpin>) -> io::Result<()> {
        let (job, key) = (&self.job, self.key);
        loop {
            let message = if lines.next_exceeds(SHORT_LINE_BYTES).await? {
                let _turn = job.long_lines.acquire().await;
                timeout(LONG_LINE_TIME, lines.receive()).await??
            } else {
                lines.receive().await?
            };
            match message {
                Message::Report(report) => {
                    job.change(|membership| membership.report(key, *report, Instant::now()))
                }
                Message::Ask { id, topic } => job.relay.ask(Question { asker: key, id, topic }),
                Message::Answer { question, json } => job.relay.answer(question, json),
                Message::Findings { findings, pace } => {
                    job.change(|membership| membership.note_findings(key, findings, pace))
                }
                Message::LastCalls { json } => {
                    job.change(|membership| membership.keep_last_calls(key, json))
                }
            }
        }
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut announcer: Announcer,
    ) -> io::Result<()> {
        let mut views = self.job.watch();
        let mut inbox = self.job.relay.open(self.key);
        views.mark_changed();
        loop {
            tokio::select! {
                Some((line, _room)) = inbox.recv() => write_line(&mut writer, &line).await?,
                _ = views.changed() => {
                    // A slow stream must not keep the view alive while it writes.
                    let lines = views.borrow_and_update().as_ref().map(|view| announcer.catch_up(view));
                    let Some(lines) = lines else { return Ok(()) };
                    for line in lines {
                        write_line(&mut writer, line.bytes()).await?;
                    }
                }
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.job.relay.forget_closed(self.key);
        self.job.change(|membership| membership.disconnect(self.key));
    }
}
