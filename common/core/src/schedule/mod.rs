//! Schedules: what one pod does in a call, as a lazy sequence of [`Step`]s.
//!
//! A schedule is a pure function of what all members know. Between two pods, the n-th chunk
//! that one sends is the n-th that the other receives, so chunks need no names. Every schedule
//! finishes when each pod runs its steps in order and a link holds
//! `LINK_CHUNKS - CREDIT_CHUNKS + 1` unread chunks. `docs/algorithms.md` gives the costs.

mod chain;
mod choice;
mod cutting;
mod doubling;
mod exchange;
mod ordered;
mod placement;
mod ring;
mod step;

pub use self::{
    chain::{broadcast, local, message},
    choice::reduce,
    cutting::{
        CHUNK_BYTES, CREDIT_CHUNKS, LINK_CHUNKS, PIPELINE_CHUNK_BYTES, block, chains, end_to_end,
    },
    doubling::doubling,
    exchange::{Piece, Routes, Shards, exchange, exchange_chunk_bytes},
    ordered::ordered,
    placement::Placement,
    ring::{allgather, reduce_scatter, ring},
    step::{Part, Step, Steps},
};
