//! What the client keeps for each call that it has started.

use paceline_core::ArraySpec;
use paceline_protocol::Reply;

use crate::{Result, buffer::OwnedArray, request::Destination, view::View};

/// A call's arrays, and its result once it has one.
pub struct Entry {
    pub input: Option<View>,
    /// Memory of the library's own that `input` points into.
    pub _owned: Vec<OwnedArray>,
    pub output: Destination,
    pub made: Option<Result<OwnedArray>>,
    pub result: Option<Result<Reply>>,
    pub background: bool,
}

impl Entry {
    pub fn write(&mut self, start: usize, data: &[u8]) {
        match (&self.output, &mut self.made) {
            (Destination::View(view), _) => view.write(start, data),
            (Destination::New, Some(Ok(made))) => {
                paceline_core::copy(&mut made.bytes_mut()[start..][..data.len()], data)
            }
            _ => {}
        }
    }

    pub fn describe(&mut self, array: &ArraySpec) {
        if matches!(self.output, Destination::New) {
            self.made.get_or_insert_with(|| OwnedArray::zeroed(array.clone()));
        }
    }

    pub fn finish(&mut self, result: Result<Reply>) {
        if let Ok(Reply::Array { array, data: Some(data), .. }) = &result {
            self.describe(array);
            self.write(0, data);
        }
        self.result = Some(result);
    }
}
