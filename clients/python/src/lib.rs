//! `paceline._native`: the thin layer between the Python package and the Rust client.
//!
//! The package turns whatever it is given into NumPy arrays, or descriptions of arrays on a GPU.
//! This module turns those into requests, and waits for calls without the GIL.

mod alarm;
mod arrays;
mod checkpoint;
mod communicator;
mod dlpack;
mod errors;
mod exit;
mod grouping;
mod request;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arrays::{DeviceResult, download, intake_stream, nccl_version, upload, wait_for},
        checkpoint::{
            digest, keepers, locate, newest_whole, recv_area, reserve, resume, send_area,
            send_joined, zone,
        },
        communicator::{Communicator, Pending, connect},
        dlpack::DLPackTensor,
        exit::fail_at_exit,
        grouping::Grouping,
        request::{Request, compression, type_name},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyo3::pyfunction]
    fn begin_program() {
        paceline::raw::begin_program();
    }

    /// A program may fork its workers before any of its processes connects.
    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        paceline::raw::watch_forks();
        Ok(())
    }
}
