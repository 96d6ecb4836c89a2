//! The three formats of an array in a request or a reply.

use std::convert::Infallible;

use axum::{
    body::Body,
    http::header::CONTENT_TYPE,
    response::{AppendHeaders, IntoResponse, Response},
};
use bytes::Bytes;
use paceline_core::{ArraySpec, DType, Rank};
use paceline_protocol::Fault;

use super::{json, npy};

pub type Chunks = Box<dyn Iterator<Item = Bytes> + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Npy,
    Raw,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Json, Self::Npy, Self::Raw];

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Npy => "application/x-npy",
            Self::Raw => "application/octet-stream",
        }
    }

    pub(super) fn named(header: &str) -> Option<Self> {
        let media_type = header.split(';').next().unwrap_or_default().trim();
        Self::ALL.into_iter().find(|format| format.media_type().eq_ignore_ascii_case(media_type))
    }

    /// The array, as bytes in C order and this machine's byte order.
    pub fn read(self, body: Bytes, dtype: Option<DType>) -> Result<(ArraySpec, Bytes), Fault> {
        match self {
            Self::Json => json::read(&body, dtype.unwrap_or(DType::Float64)),
            Self::Npy => npy::read(body, dtype),
            Self::Raw => raw(body, dtype),
        }
    }

    /// A result that JSON cannot hold comes as `.npy`, since it has arrived and must not be lost.
    pub fn write(self, array: &ArraySpec, data: Bytes) -> (Self, Chunks) {
        match (self == Self::Json).then(|| json::Writer::new(array, data.clone())).flatten() {
            Some(json) => (Self::Json, Box::new(json)),
            None if self == Self::Raw => (Self::Raw, Box::new([data].into_iter())),
            None => (Self::Npy, Box::new([npy::header(array).into(), data].into_iter())),
        }
    }

    pub(super) fn respond(self, array: &ArraySpec, data: Bytes, sender: Option<Rank>) -> Response {
        let (format, mut chunks) = self.write(array, data);
        // Only long JSON has more chunks than this, and its length is not known in advance.
        let first: Vec<_> = chunks.by_ref().take(3).collect();
        let length = (first.len() < 3).then(|| first.iter().map(Bytes::len).sum::<usize>());
        let chunks = first.into_iter().chain(chunks).map(Ok::<_, Infallible>);
        let body = Body::from_stream(futures_util::stream::iter(chunks));
        let shape = array.shape.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let headers = [
            ("content-length", length.map(|bytes| bytes.to_string())),
            ("paceline-dtype", array.element.number().ok().map(|dtype| dtype.to_string())),
            ("paceline-shape", Some(shape)),
            ("paceline-sender", sender.map(|rank| rank.to_string())),
        ];
        let headers =
            AppendHeaders(headers.into_iter().filter_map(|(name, value)| Some((name, value?))));
        ([(CONTENT_TYPE, format.media_type())], headers, body).into_response()
    }
}

fn raw(bytes: Bytes, dtype: Option<DType>) -> Result<(ArraySpec, Bytes), Fault> {
    let dtype = dtype.ok_or_else(|| {
        Fault::usage(format!(
            "a raw body needs the parameter dtype; the types are {}",
            paceline_core::list(DType::ALL)
        ))
    })?;
    let (len, size) = (bytes.len(), dtype.bytes());
    if !len.is_multiple_of(size) {
        return Err(Fault::usage(format!("the body has {len} bytes, and a {dtype} takes {size}")));
    }
    Ok((ArraySpec::new(dtype, &[(len / size) as u64]), bytes))
}
