//! Turns the Rust client's errors into Python exceptions.

use paceline::{Error, ErrorKind};
use pyo3::{exceptions::PySystemExit, prelude::*};

/// Makes the package's exception for an error.
pub fn raise(error: impl Into<Error>) -> PyErr {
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
