//! Schedules: what one pod does in a call, as lazy sequences of [`Step`]s.
//!
//! A schedule is a pure function of what all members know. Between two pods, the n-th chunk
//! that one sends is the n-th that the other receives, so chunks need no names. Every schedule
//! finishes when each pod runs the steps of each [`Strand`] in order, and a link holds a [`Window`]
//! of unread chunks, less `CREDIT_CHUNKS - 1`. `docs/algorithms.md` gives the costs.

mod chain;
mod choice;
mod cost;
mod cube;
mod cutting;
mod doubling;
mod exchange;
mod halving;
mod ordered;
mod placement;
mod relay;
mod ring;
mod routes;
mod script;
mod step;
mod tree;
mod window;
mod zones;

pub use self::{
    chain::{chain_broadcast, local, message},
    choice::{Rounding, allgather, broadcast, check_pattern, rearrange, reduce},
    cutting::{CHUNK_BYTES, PIPELINE_CHUNK_BYTES, block, end_to_end},
    doubling::doubling,
    exchange::exchange,
    halving::{doubling_allgather, halving_allreduce, halving_reduce_scatter},
    ordered::ordered,
    placement::Placement,
    relay::relay,
    ring::{ring, ring_allgather, ring_reduce_scatter},
    routes::{Piece, Routes, Shards},
    step::{LINES, Part, Schedule, Span, Step, Steps, Strand},
    tree::{tree_allreduce, tree_broadcast, tree_reduce},
    window::{CREDIT_CHUNKS, Window},
    zones::{line_allgather, line_allreduce, line_reduce_scatter},
};
