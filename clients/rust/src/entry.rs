//! What the client keeps for each call that it has started.
#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc};

use paceline_core::ArraySpec;
use paceline_protocol::{Operation, Reply};

use crate::{
    Result,
    buffer::OwnedArray,
    request::Destination,
    view::{Device, View},
};

/// A call's arrays, and its result once it has one.
pub struct Entry {
    pub input: Option<View>,
    /// Memory of the library's own that `input` points into.
    pub _owned: Vec<OwnedArray>,
    pub output: Destination,
    pub residual: Option<View>,
    pub made: Option<Result<OwnedArray>>,
    pub result: Option<Result<Reply>>,
    pub background: bool,
    /// Set if the caller has offered to move the data itself.
    pub offered: Option<Box<Operation>>,
}

impl Entry {
    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.input.iter().chain(self.output.view()).find_map(View::device)
    }

    /// # Safety
    /// `data` must stay as it is until the call's device, if it has one, has settled.
    pub unsafe fn write(&mut self, range: Range<usize>, data: &[u8]) {
        match (&self.output, &mut self.made) {
            // SAFETY: the caller's; `data` cannot be in the view, which nothing else may read.
            (Destination::View(view), _) => unsafe { view.write_from(range, data.as_ptr()) },
            (Destination::New, Some(Ok(made))) => {
                paceline_core::copy(&mut made.bytes_mut()[range], data)
            }
            _ => {}
        }
    }

    pub fn describe(&mut self, array: &ArraySpec) {
        if matches!(self.output, Destination::New) {
            self.made.get_or_insert_with(|| OwnedArray::zeroed(array.clone()));
        }
    }

    pub fn finish(&mut self, mut result: Result<Reply>) {
        if let Ok(Reply::Array { array, data: Some(data), .. }) = &result {
            self.describe(array);
            // SAFETY: the device settles in the next line.
            unsafe { self.write(0..data.len(), data) };
            result = self.device().map_or(Ok(()), |device| device.settle()).and(result);
        }
        self.result = Some(result);
    }

    /// After this nothing is copied to or from its arrays.
    pub fn let_go(&mut self) {
        (self.input, self.output) = (None, Destination::Nowhere);
    }
}
