//! The TCP settings of the stream between a sidecar and the coordinator.

use std::{io, os::fd::AsFd, time::Duration};

use rustix::net::sockopt;

/// Makes a roster stream end within about 10 s when its other side vanishes without closing it.
pub fn keep_alive(stream: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&stream, true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(1))?;
    Ok(sockopt::set_tcp_user_timeout(&stream, 10_000)?)
}
