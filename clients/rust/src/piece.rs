//! One call to the sidecar, of the several that a request may take.
#![allow(unsafe_code)]

use paceline_core::{ArraySpec, DType, Layout};
use paceline_protocol::{GroupInfo, Operation};

use crate::{
    Error, Result,
    buffer::OwnedArray,
    request::{Destination, Operand},
    view::View,
};

pub(crate) struct Piece {
    pub operation: Operation,
    pub input: Option<View>,
    /// Memory of the library's own that `input` points into.
    pub owned: Vec<OwnedArray>,
    pub output: Destination,
}

impl Piece {
    pub fn new(operation: Operation, input: Option<View>, output: Destination) -> Self {
        Self { operation, input, owned: Vec::new(), output }
    }

    pub fn check(&self, group: &GroupInfo) -> Result<()> {
        let operation = &self.operation;
        operation.check(group.rank, group.size)?;
        if self.input.as_ref().map(|view| view.bytes() as u64)
            != operation.input(group.rank).map(ArraySpec::bytes)
        {
            return Err(Error::usage(format!("the input does not fit {operation}")));
        }
        let Destination::View(view) = &self.output else { return Ok(()) };
        if operation
            .output(group.rank, group.size)
            .is_none_or(|array| array.bytes() != view.bytes() as u64)
        {
            return Err(Error::usage(format!("the output does not fit {operation}")));
        }
        check_writable(view)
    }

    pub fn check_residual(&self, Operand { spec, view }: &Operand) -> Result<()> {
        let wanted = self.operation.residual()?;
        if *spec != wanted {
            return Err(Error::usage(format!("residual is {spec}, but must be {wanted}")));
        }
        if self.input.iter().chain(self.output.view()).any(|x| x.is_spoiled_by(view, false)) {
            return Err(Error::usage("residual shares memory with x or out"));
        }
        Ok(())
    }

    /// Reads from a copy of the input instead.
    pub fn snapshot(&mut self) -> Result<()> {
        let Some(input) = &mut self.input else { return Ok(()) };
        if let Some(device) = input.device().cloned() {
            // SAFETY: the copy has the input's size, and lives as long as the device in the view.
            let copy =
                unsafe { View::new(device.snapshot(input)?, Layout::contiguous(input.bytes())) };
            *input = copy.on(device);
            return Ok(());
        }
        let mut copy = OwnedArray::zeroed(ArraySpec::new(DType::UInt8, &[input.bytes() as u64]))?;
        input.read_all(copy.bytes_mut())?;
        // SAFETY: the piece, and then its entry, keep the copy for as long as the view.
        *input = unsafe { copy.view() };
        self.owned.push(copy);
        Ok(())
    }
}

pub(crate) fn check_writable(view: &View) -> Result<()> {
    if view.repeats() {
        return Err(Error::usage("out is a broadcast view, in which elements share memory"));
    }
    Ok(())
}
