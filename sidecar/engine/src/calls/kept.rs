//! The results that a transfer keeps for its later steps, in their form on the wire.

use bytes::Bytes;
use paceline_core::schedule::{Span, Step};
use paceline_protocol::peer::Payload;

#[derive(Default)]
pub(super) struct Kept(Vec<Chunk>);

struct Chunk {
    data: Bytes,
    element_bytes: usize,
    /// How many elements are still to be recalled. At zero, the data is dropped.
    wanted: u64,
}

impl Kept {
    /// Keeps the result of a step, if the step asks for that.
    pub fn offer(&mut self, step: &Step, result: &Payload) {
        if let Some(wanted) = step.keep {
            let data = if wanted > 0 { result.clone().into_bytes() } else { Bytes::new() };
            let element_bytes = data.len().checked_div(step.elements as usize).unwrap_or(0);
            self.0.push(Chunk { data, element_bytes, wanted });
        }
    }

    pub fn has(&self, spans: &[Span]) -> bool {
        spans.iter().all(|span| span.chunk.is_none_or(|chunk| chunk < self.0.len()))
    }

    /// Returns the spans end to end, or `None` if there are none. One span needs no copy.
    pub fn recall(&mut self, spans: &[Span]) -> Option<Bytes> {
        match spans {
            [] => None,
            [span] => Some(self.take(span)),
            _ => Some(Vec::from_iter(spans.iter().map(|span| self.take(span))).concat().into()),
        }
    }

    fn take(&mut self, span: &Span) -> Bytes {
        let (start, len) = (span.start as usize, span.elements as usize);
        let Some(chunk) = span.chunk.map(|chunk| &mut self.0[chunk]) else {
            return vec![0; len].into();
        };
        let part =
            chunk.data.slice(start * chunk.element_bytes..(start + len) * chunk.element_bytes);
        chunk.wanted -= span.elements;
        if chunk.wanted == 0 {
            chunk.data = Bytes::new();
        }
        part
    }
}
