//! The Unix sockets on which the sidecar listens for its ranks and its launcher.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::net::{UnixListener, UnixStream};

use crate::error::Error;

/// A listening Unix socket, whose file is removed when it is dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub fn bind(path: PathBuf) -> Result<Self, Error> {
        // A restarted container finds its old socket.
        remove(&path);
        // The trainer may run as any user. The folder's permissions control access.
        let open = |listener| {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).map(|()| listener)
        };
        match UnixListener::bind(&path).and_then(open) {
            Ok(listener) => Ok(Self { listener, path }),
            Err(cause) => Err(Error::Socket { path, cause }),
        }
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

fn remove(path: &Path) {
    // A file that is still there shows as an error from `bind`.
    let _ = fs::remove_file(path);
}
