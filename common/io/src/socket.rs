//! A session's Unix socket. It wakes a sleeping reader, passes memfds, and shows when the other
//! side has gone.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    },
};

/// Errors are ignored: a full socket wakes its reader anyway, and the next read detects a closed
/// one.
pub fn wake(socket: impl AsFd) {
    let _ = net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

pub fn pass(socket: impl AsFd, memfd: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let fds = [memfd];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    retry_on_intr(|| {
        net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

#[derive(Debug)]
pub enum Heard {
    Nothing,
    Wake,
    Memfd(OwnedFd),
    Closed,
}

/// Reads the socket once, without waiting.
pub fn listen(socket: impl AsFd) -> Heard {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 256];
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
        Err(Errno::AGAIN | Errno::INTR) => Heard::Nothing,
        // The kernel dropped a memfd, as it does at the limit of open files. The session cannot go
        // on.
        Ok(message) if message.flags.contains(ReturnFlags::CTRUNC) => Heard::Closed,
        Ok(message) if message.bytes > 0 => match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut fds)) => {
                fds.next().map_or(Heard::Wake, Heard::Memfd)
            }
            _ => Heard::Wake,
        },
        _ => Heard::Closed,
    }
}
