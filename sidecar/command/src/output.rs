//! Passes children's output on in whole lines, so that no line is broken by another's.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::{Arc, Mutex, PoisonError},
};

use tokio::io::{AsyncRead, AsyncReadExt};

/// The least that one read has room for.
const READ_BYTES: usize = 4 << 10;
/// A longer line is passed on in pieces.
const LINE_BYTES: usize = 16 << 20;

/// Kubernetes keeps 4096 bytes of a termination message, and less in a pod of many containers.
const TAIL_BYTES: usize = 1500;

/// One lock for both streams, since they often lead to the same place.
static WRITING: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy)]
pub enum Stream {
    Out,
    Err,
}

impl Stream {
    fn write(self, lines: &[u8]) -> io::Result<()> {
        let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        match self {
            Self::Out => io::stdout().write_all(lines).and_then(|()| io::stdout().flush()),
            Self::Err => io::stderr().write_all(lines),
        }
    }

    /// Returns at the end of `from`, or once nobody reads our own output.
    pub async fn forward(self, from: impl AsyncRead + Unpin, tail: Option<&Tail>) {
        let _ = by_lines(from, |lines| {
            if let Some(tail) = tail {
                tail.keep(lines);
            }
            self.write(lines)
        })
        .await;
    }
}

/// The end of what a child wrote.
#[derive(Clone, Default)]
pub struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    fn keep(&self, lines: &[u8]) {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.extend_from_slice(&lines[lines.len().saturating_sub(TAIL_BYTES)..]);
        let excess = kept.len().saturating_sub(TAIL_BYTES);
        kept.drain(..excess);
    }

    pub fn text(&self) -> String {
        let kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&kept);
        let whole_lines =
            text.split_once('\n').filter(|(_, rest)| kept.len() == TAIL_BYTES && !rest.is_empty());
        whole_lines.map_or(&*text, |(_, rest)| rest).into()
    }
}

/// Prints a message from Paceline itself on standard error.
pub fn say(message: impl Display) {
    let _ = Stream::Err.write(format!("paceline: {message}\n").as_bytes());
}

async fn by_lines(
    mut from: impl AsyncRead + Unpin,
    mut write: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending = Vec::new();
    loop {
        let searched = pending.len().saturating_sub(1);
        pending.reserve(READ_BYTES);
        if from.read_buf(&mut pending).await? == 0 {
            if !pending.is_empty() {
                pending.push(b'\n');
            }
            return write(&pending);
        }
        // A progress bar ends its lines with a carriage return. One at the very end is held back,
        // as it may be half of a CRLF.
        let ends_line =
            |at: &usize| pending[*at] == b'\n' || (pending[*at] == b'\r' && at + 1 < pending.len());
        let end = (searched..pending.len()).rfind(ends_line).map(|at| at + 1);
        if let Some(end) = end.or((pending.len() > LINE_BYTES).then_some(pending.len())) {
            write(&pending[..end])?;
            pending.drain(..end);
            pending.shrink_to(16 * READ_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_write_ends_a_line() {
        let input = b"ab".chain(&b"c\nd\r"[..]).chain(&b"\n10%\r20"[..]).chain(&b"%"[..]);
        let mut writes = Vec::new();
        by_lines(input, |lines| {
            writes.push(String::from_utf8(lines.to_vec()).unwrap());
            Ok(())
        })
        .await
        .unwrap();
        assert_eq!(writes, ["abc\n", "d\r\n10%\r", "20%\n"]);
    }
}
