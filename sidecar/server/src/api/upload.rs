//! The body of a request, read within the limits.

use axum::{
    body::{Body, HttpBody},
    http::{
        HeaderMap,
        header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, TRANSFER_ENCODING},
    },
};
use bytes::Bytes;
use http_body_util::BodyExt;
use paceline_core::{ArraySpec, DType};
use paceline_protocol::{Fault, limits};
use tokio::sync::OwnedSemaphorePermit;

use super::{format::Format, json, npy, room::Room};

const BODY_BYTES: usize = limits::BODY_BYTES as usize;
/// Lower, since a JSON body can take four times its size as an array.
const JSON_BYTES: usize = BODY_BYTES / 4;

pub struct Upload {
    pub format: Format,
    bytes: Bytes,
    room: Room,
    share: OwnedSemaphorePermit,
}

impl Upload {
    pub async fn read(room: &Room, headers: &HeaderMap, mut body: Body) -> Result<Self, Fault> {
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
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let (mut bytes, mut share) = (Vec::new(), room.take(0)?);
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Fault::usage(format!("the body is cut short: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.len() + data.len() > limit {
                return Err(too_large());
            }
            share.merge(room.take(data.len())?);
            bytes.extend_from_slice(data);
        }
        refuse_encodings(headers)?;
        let format = given.or(header(ACCEPT).filter(|_| bytes.is_empty())).unwrap_or(Format::Json);
        Ok(Self { format, bytes: bytes.into(), room: room.clone(), share })
    }

    /// Whether the caller gave no array, as with `None` in Python.
    pub fn is_absent(&self) -> bool {
        self.bytes.is_empty() || (self.format == Format::Json && json::is_null(&self.bytes))
    }

    /// Refuses a `.npy` file that was sent as bare elements, since its header would count as data.
    pub fn refuse_raw_file(&self) -> Result<(), Fault> {
        if self.format == Format::Raw && npy::has_header(&self.bytes) {
            return Err(Fault::usage(
                "the body is a .npy file, but its Content-Type says that it is bare elements; \
                 send it as application/x-npy",
            ));
        }
        Ok(())
    }

    pub fn array(
        &mut self,
        dtype: Option<DType>,
        shape: Option<Vec<u64>>,
    ) -> Result<(ArraySpec, Bytes), Fault> {
        let (mut array, data) = self.format.read(std::mem::take(&mut self.bytes), dtype)?;
        self.share.merge(self.room.take(data.len().saturating_sub(self.share.num_permits()))?);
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

/// hyper undoes only chunking, so any other encoding would be taken for the array.
fn refuse_encodings(headers: &HeaderMap) -> Result<(), Fault> {
    let names = [(CONTENT_ENCODING, "Content-Encoding"), (TRANSFER_ENCODING, "Transfer-Encoding")];
    for (header, name) in names {
        for value in headers.get_all(header) {
            let value = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
            if value.split(',').any(|coding| !["", "identity", "chunked"].contains(&coding.trim()))
            {
                return Err(Fault::usage(format!(
                    "the body has {name} {value:?}; send it without compression"
                )));
            }
        }
    }
    Ok(())
}
