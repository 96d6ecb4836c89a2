//! Arrays in requests and replies: which format, and how much of it.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    http::{
        HeaderMap,
        header::{ACCEPT, CONTENT_TYPE},
    },
    response::{AppendHeaders, IntoResponse, Response},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use paceline_core::{ArraySpec, DType, Rank};
use paceline_protocol::Fault;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{json, npy};

/// The most in one request or reply. Larger arrays need a client library, which streams them.
pub const BODY_BYTES: usize = 1 << 30;
/// Lower, since a JSON body can take four times its size as an array.
const JSON_BYTES: usize = 256 << 20;
/// The most in all unfinished requests of one sidecar.
const UPLOAD_BYTES: usize = 4 << 30;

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

    fn named(header: &str) -> Option<Self> {
        let media_type = header.split(';').next().unwrap_or_default().trim();
        Self::ALL.into_iter().find(|format| format.media_type().eq_ignore_ascii_case(media_type))
    }

    /// A result that JSON cannot hold comes as `.npy`, since it has arrived and must not be lost.
    pub fn respond(self, array: &ArraySpec, data: Bytes, sender: Option<Rank>) -> Response {
        let json = (self == Self::Json).then(|| json::write(array, &data)).flatten();
        let (format, body) = match json {
            Some(json) => (Self::Json, json.into()),
            None if self == Self::Raw => (Self::Raw, data),
            None => (Self::Npy, npy::write(array, &data).into()),
        };
        let shape = array.shape.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let headers = [
            ("paceline-dtype", array.element.number().ok().map(|dtype| dtype.to_string())),
            ("paceline-shape", Some(shape)),
            ("paceline-sender", sender.map(|rank| rank.to_string())),
        ];
        let headers =
            AppendHeaders(headers.into_iter().filter_map(|(name, value)| Some((name, value?))));
        ([(CONTENT_TYPE, format.media_type())], headers, body).into_response()
    }
}

/// The memory that request bodies may take, shared by all ranks of the pod.
#[derive(Clone)]
pub struct Uploads(Arc<Semaphore>);

impl Default for Uploads {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(UPLOAD_BYTES)))
    }
}

pub struct Upload {
    pub format: Format,
    bytes: Bytes,
    _share: OwnedSemaphorePermit,
}

impl Uploads {
    pub(super) async fn read(&self, headers: &HeaderMap, mut body: Body) -> Result<Upload, Fault> {
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).and_then(Format::named);
        // Anything else is taken for JSON: curl calls every body a form unless told otherwise.
        let given = header(CONTENT_TYPE);
        let limit = if given.is_some_and(|format| format != Format::Json) {
            BODY_BYTES
        } else {
            JSON_BYTES
        };
        let too_large = || {
            Fault::limit(format!(
                "a body may have {} MiB as JSON and {} MiB otherwise; the client libraries have no limit",
                JSON_BYTES >> 20,
                BODY_BYTES >> 20
            ))
        };
        let take = |bytes: usize| {
            self.0.clone().try_acquire_many_owned(bytes as u32).map_err(|_| {
                Fault::limit(format!(
                    "a pod's unfinished requests may hold {} GiB in all",
                    UPLOAD_BYTES >> 30
                ))
            })
        };
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let (mut bytes, mut share) = (Vec::new(), take(0)?);
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Fault::usage(format!("the body is cut short: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.len() + data.len() > limit {
                return Err(too_large());
            }
            share.merge(take(data.len())?);
            bytes.extend_from_slice(data);
        }
        let format = given.or(header(ACCEPT).filter(|_| bytes.is_empty())).unwrap_or(Format::Json);
        Ok(Upload { format, bytes: bytes.into(), _share: share })
    }
}

impl Upload {
    /// Whether the caller gave no array, as with `None` in Python.
    pub fn is_absent(&self) -> bool {
        self.bytes.is_empty() || (self.format == Format::Json && json::is_null(&self.bytes))
    }

    /// The array, as bytes in C order and this machine's byte order.
    pub fn array(
        &mut self,
        dtype: Option<DType>,
        shape: Option<Vec<u64>>,
    ) -> Result<(ArraySpec, Bytes), Fault> {
        let bytes = std::mem::take(&mut self.bytes);
        let (mut array, data) = match self.format {
            Format::Json => json::read(&bytes, dtype.unwrap_or(DType::Float64))?,
            Format::Npy => npy::read(bytes, dtype)?,
            Format::Raw => raw(bytes, dtype)?,
        };
        if let Some(shape) = shape {
            let (given, shaped) =
                (array.to_string(), ArraySpec::new(array.element.clone(), &shape));
            if shaped.elements() != array.elements() {
                return Err(Fault::usage(format!(
                    "the body holds {given}, which does not fill {shaped}"
                )));
            }
            array = shaped;
        }
        Ok((array, data))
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
