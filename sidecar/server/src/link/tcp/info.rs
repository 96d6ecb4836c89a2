//! The kernel's statistics of a connection, which rustix does not offer.
#![allow(unsafe_code)]

use std::{net::TcpStream, os::fd::AsRawFd};

use paceline_protocol::insight::LinkState;

pub fn read(stream: &TcpStream) -> Option<LinkState> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let socket = stream.as_raw_fd();
        let target = (&raw mut info).cast();
        (libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, target, &mut len), info)
    };
    (status == 0).then(|| LinkState {
        // The kernel answered the handshake itself, so a busy sidecar adds nothing to this.
        rtt_seconds: f64::from(info.tcpi_min_rtt) / 1e6,
        sent_packets: info.tcpi_data_segs_out.into(),
        // The receiver reports each segment that came twice, and so had only been late.
        lost_packets: info.tcpi_total_retrans.saturating_sub(info.tcpi_dsack_dups).into(),
        ..LinkState::default()
    })
}
