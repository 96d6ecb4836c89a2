//! What a caller asks for.

use std::time::Duration;

use paceline_core::{ArraySpec, Method, Rank};
use paceline_protocol::{Handover, Operation};

use crate::view::View;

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
    /// For an allgather, a promise that all ranks give as many bytes. An input that is this rank's
    /// block of the output then needs no copy.
    pub has_equal_parts: bool,
    /// For a compressed reduction, the shared array in which it keeps its errors of rounding.
    pub residual: Option<Operand>,
}

impl Request {
    pub fn new(work: impl Into<Work>) -> Self {
        Self {
            work: work.into(),
            label: None,
            timeout: None,
            background: false,
            has_equal_parts: false,
            residual: None,
        }
    }
}

/// A collective whose check has passed, and whose data the ranks have agreed to move themselves.
pub struct Handed {
    pub handover: Handover,
    pub operation: Operation,
    pub input: Option<View>,
    pub output: Destination,
}

/// Says whether the caller could move the data of a call, given its input and output.
pub type Offer<'a> = &'a mut dyn FnMut(&Operation, Option<&View>, &Destination) -> bool;
