//! A stream of JSON messages, one a line. Between two lines it holds only a small buffer, however
//! long the last line was.

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

const READ_BYTES: usize = 4 << 10;
/// One TLS record. A TLS stream keeps a copy of whatever it is given until the socket takes it.
const WRITE_BYTES: usize = 16 << 10;

pub struct Lines<S> {
    stream: BufReader<S>,
    limit_bytes: usize,
    /// What has arrived of the next line.
    line: Vec<u8>,
}

impl<S: AsyncRead + Unpin> Lines<S> {
    /// A line longer than `limit_bytes` is an error.
    pub fn new(stream: S, limit_bytes: usize) -> Self {
        Self { stream: BufReader::with_capacity(READ_BYTES, stream), limit_bytes, line: Vec::new() }
    }

    /// Reads ahead until it is known whether the next line is longer than `bytes`.
    pub async fn next_exceeds(&mut self, bytes: usize) -> io::Result<bool> {
        while !self.line.ends_with(b"\n") {
            let Some(room) = bytes.checked_sub(self.line.len()) else { return Ok(true) };
            let mut allowed = (&mut self.stream).take(room as u64 + 1);
            if allowed.read_until(b'\n', &mut self.line).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(self.line.len() - 1 > bytes)
    }

    /// The end of the stream is an error too. Nothing is lost if the future is dropped.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if self.next_exceeds(self.limit_bytes).await? {
            let cause = format!("a line is longer than {} bytes", self.limit_bytes);
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        Ok(serde_json::from_slice(&std::mem::take(&mut self.line))?)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Lines<S> {
    /// If the future is dropped, a part of the line may have been sent.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        write_line(&mut self.stream, &to_line(message)?).await
    }
}

pub fn to_line(message: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Writes the result of [`to_line`] in pieces, so that many streams can share one long line.
pub async fn write_line(stream: &mut (impl AsyncWrite + Unpin), line: &[u8]) -> io::Result<()> {
    for piece in line.chunks(WRITE_BYTES) {
        stream.write_all(piece).await?;
        stream.flush().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test]
    async fn a_line_may_fill_the_limit_and_leaves_no_buffer_behind() {
        let text = "x".repeat(100_000);
        let bytes = [to_line(&text).unwrap(), to_line(&format!("{text}x")).unwrap()].concat();
        let mut lines = Lines::new(&bytes[..], text.len() + 2);
        assert!(lines.next_exceeds(10).await.unwrap());
        assert_eq!(lines.receive::<String>().await.unwrap(), text);
        assert_eq!(lines.line.capacity(), 0);
        assert_eq!(lines.receive::<String>().await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[tokio::test]
    async fn a_receive_that_is_dropped_loses_nothing() {
        let (mut sender, receiver) = duplex(64);
        let mut lines = Lines::new(receiver, 64);
        sender.write_all(b"12").await.unwrap();
        tokio::select! {
            biased;
            _ = lines.receive::<u32>() => panic!("half a line was taken for a whole one"),
            () = std::future::ready(()) => {}
        }
        sender.write_all(b"3\n4").await.unwrap();
        drop(sender);
        assert_eq!(lines.receive::<u32>().await.unwrap(), 123);
        assert_eq!(lines.receive::<u32>().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
