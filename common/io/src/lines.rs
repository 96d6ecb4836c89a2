//! A stream of JSON messages, one a line.

use std::io;

use futures_util::{SinkExt, StreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Framed, LinesCodec, LinesCodecError};

pub struct Lines<S>(Framed<S, LinesCodec>);

impl<S: AsyncRead + AsyncWrite + Unpin> Lines<S> {
    /// A line longer than `limit_bytes` is an error.
    pub fn new(stream: S, limit_bytes: usize) -> Self {
        Self(Framed::new(stream, LinesCodec::new_with_max_length(limit_bytes)))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(serde_json::to_string(message)?).await.map_err(to_io)
    }

    /// The end of the stream is an error too. Nothing is lost if the future is dropped.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let line = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)?.map_err(to_io)?;
        Ok(serde_json::from_str(&line)?)
    }
}

fn to_io(error: LinesCodecError) -> io::Error {
    match error {
        LinesCodecError::Io(error) => error,
        too_long => io::Error::new(io::ErrorKind::InvalidData, too_long),
    }
}
