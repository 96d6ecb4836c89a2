//! Read-only views of the engine, for the status, traces and the detection of stalls.

pub mod inspection;
pub mod waits;
