//! `paceline._native`: the thin layer between the Python package and the Rust client.
//!
//! The package turns whatever it is given into NumPy arrays, or descriptions of arrays on a GPU.
//! This module turns those into requests, and waits for calls without the GIL.

mod arrays;
mod communicator;
mod grouping;
mod request;

use paceline::{Error, ErrorKind};
use pyo3::{exceptions::PySystemExit, prelude::*};

/// Makes the package's exception for an error.
fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    if error.kind == ErrorKind::Dismissed {
        eprintln!("paceline: {error}");
        return PySystemExit::new_err(0);
    }
    let class = match error.kind {
        ErrorKind::Usage | ErrorKind::Limit => "UsageError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Stall => "StallError",
        ErrorKind::NonFinite => "NonFiniteError",
        _ => "Error",
    };
    let ranks: Vec<u32> = error.ranks.iter().map(|rank| rank.0).collect();
    Python::attach(|py| {
        let exception = py
            .import("paceline._errors")
            .and_then(|errors| errors.call_method1(class, (error.detail, ranks)));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arrays::{DeviceResult, download, intake_stream, nccl_version, upload, wait_for},
        communicator::{Communicator, Pending, connect},
        grouping::Grouping,
        request::{Request, type_name},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
