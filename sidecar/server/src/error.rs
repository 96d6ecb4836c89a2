//! The errors that stop a sidecar.

use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot bind {path}: {cause}")]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot read the token in {path}: {cause}")]
    Token { path: PathBuf, cause: io::Error },
    #[error("the coordinator refused this pod: {0}")]
    Refused(String),
    #[error("cannot generate a TLS key")]
    Key(#[from] rustls::Error),
    #[error("cannot open the links to other pods")]
    Links(#[from] io::Error),
    #[error("a part of the sidecar stopped unexpectedly")]
    Crashed,
}
