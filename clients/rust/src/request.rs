//! What a caller asks for, and the calls to the sidecar that it takes.
#![allow(unsafe_code)]

use std::time::Duration;

use paceline_core::{ArraySpec, DType, Layout, Method, Rank};
use paceline_protocol::{GroupInfo, Operation};

use crate::{Error, Result, buffer::OwnedArray, fused, view::View};

/// An array, and where its bytes are.
#[derive(Debug, Clone)]
pub struct Operand {
    pub spec: ArraySpec,
    pub view: View,
}

#[derive(Debug, Clone)]
pub enum Destination {
    Nowhere,
    View(View),
    /// An array that the library makes once it knows the size.
    New,
}

impl Destination {
    pub fn view(&self) -> Option<&View> {
        if let Self::View(view) = self { Some(view) } else { None }
    }
}

#[derive(Debug, Clone)]
pub enum Work {
    One {
        operation: Operation,
        input: Option<View>,
        output: Destination,
    },
    /// Without `out`, into a new array.
    SendRecv {
        x: Operand,
        dst: Rank,
        src: Rank,
        tag: i64,
        out: Option<Operand>,
    },
    /// Reduces each array, into all of its `out` or, with `scatter`, this rank's block.
    ReduceMany {
        method: Method,
        scatter: bool,
        xs: Vec<Operand>,
        outs: Vec<Operand>,
    },
    /// Without `outs`, into new arrays.
    AllgatherMany {
        xs: Vec<Operand>,
        outs: Option<Vec<Operand>>,
    },
}

impl From<Operation> for Work {
    fn from(operation: Operation) -> Self {
        Self::One { operation, input: None, output: Destination::Nowhere }
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub work: Work,
    pub label: Option<String>,
    pub timeout: Option<Duration>,
    /// Whether the call must make progress while nobody waits for it.
    pub background: bool,
}

impl Request {
    pub fn new(work: impl Into<Work>) -> Self {
        Self { work: work.into(), label: None, timeout: None, background: false }
    }
}

/// One call to the sidecar.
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

    fn check(&self, group: &GroupInfo) -> Result<()> {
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

    /// Reads from a copy of the input instead.
    fn snapshot(&mut self) -> Result<()> {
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

#[derive(Default)]
pub(crate) struct Expanded {
    pub pieces: Vec<Piece>,
    /// The arrays of a fused call, as its signature names them.
    pub fused: Option<String>,
    pub unpack: Option<fused::Unpack>,
}

impl Work {
    /// Checks everything, so that either all pieces can start or none does.
    pub(crate) fn expand(self, group: &GroupInfo) -> Result<Expanded> {
        let plain = |pieces| Expanded { pieces, ..Expanded::default() };
        let mut expanded = match self {
            Self::One { operation, input, output } => {
                plain(vec![Piece::new(operation, input, output)])
            }
            Self::SendRecv { x, dst, src, tag, out } => {
                let (array, view) = out.map(|out| (out.spec, out.view)).unzip();
                plain(vec![
                    Piece::new(
                        Operation::Send { array: x.spec, dst, tag },
                        Some(x.view),
                        Destination::Nowhere,
                    ),
                    Piece::new(
                        Operation::Recv { src: Some(src), tag, array },
                        None,
                        view.map_or(Destination::New, Destination::View),
                    ),
                ])
            }
            Self::ReduceMany { method, scatter, xs, outs } => {
                fused::reduce(group, method, scatter, &xs, &outs)?
            }
            Self::AllgatherMany { xs, outs } => fused::allgather(group, &xs, outs)?,
        };
        let pieces = &mut expanded.pieces;
        pieces.iter().try_for_each(|piece| piece.check(group))?;
        // Tiles are written while others are still to be read, so an input that an output
        // overlaps must be copied first. A small one that is sent first is copied by that.
        for at in 0..pieces.len() {
            let spoiled = |input: &View| {
                pieces.iter().enumerate().any(|(other, piece)| {
                    matches!(&piece.output, Destination::View(output)
                        if input.is_spoiled_by(output, other == at && piece.operation.works_in_place()))
                })
            };
            if pieces[at]
                .input
                .as_ref()
                .is_some_and(|input| (at > 0 || !input.is_inline()) && spoiled(input))
            {
                pieces[at].snapshot()?;
            }
        }
        Ok(expanded)
    }
}
