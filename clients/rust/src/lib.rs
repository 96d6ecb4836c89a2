//! Collectives for a training job, through the Paceline sidecar of its pod.
//!
//! ```
//! use paceline::Op;
//!
//! let comm = paceline::connect()?;
//! let mut gradient = vec![1.0f32; 1000];
//! comm.allreduce(&mut gradient, Op::Sum)?;
//! assert_eq!(gradient[0], comm.size() as f32);
//! # Ok::<(), paceline::Error>(())
//! ```
//!
//! The calls of [`Communicator`] take slices. Bindings for other languages use [`raw`], which
//! takes arrays of any shape, strides and type.

mod alone;
mod backend;
mod buffer;
mod communicator;
mod entry;
mod expand;
mod fused;
mod handshake;
mod pending;
mod piece;
mod process;
mod progress_loop;
mod request;
mod session;
mod shared_array;
mod start;
mod typed;
mod view;

pub use buffer::Array;
pub use communicator::Communicator;
pub use paceline_core::{
    Complex32, Complex64, DType, Grouping, Method, Op, Rank, RankSet, Scalar, bf16, f16,
};
pub use paceline_protocol::{Agreement, Fault as Error, FaultKind as ErrorKind};
pub use shared_array::SharedArray;
pub use start::connect;
pub use typed::Handle;

pub type Result<T> = std::result::Result<T, Error>;

/// Calls on memory that Rust does not own.
pub mod raw {
    pub use paceline_core::{ArraySpec, Element, Layout, Shape, schedule::Piece};
    pub use paceline_protocol::{
        Counts, GroupInfo, Handover, Movement, Operation, Resolved, Target, checkpoint,
        rank_argument, timeout_from_seconds,
    };

    pub use crate::{
        buffer::OwnedArray,
        pending::{Outcome, Pending},
        process::{begin_program, watch_forks},
        request::{Destination, Handed, Offer, Operand, Request, Work},
        start::start_connect,
        view::{Device, View},
    };
}
