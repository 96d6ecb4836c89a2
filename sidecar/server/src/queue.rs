//! Queues into threads that wait in `poll`, and how those threads wait.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::Instant,
};

use rustix::event::{EventfdFlags, PollFd, Timespec, eventfd};

struct Bell {
    fd: OwnedFd,
    queued: AtomicUsize,
}

pub struct Sender<T>(mpsc::Sender<T>, Arc<Bell>);
pub struct Receiver<T>(mpsc::Receiver<T>, Arc<Bell>);

pub fn queue<T>() -> io::Result<(Sender<T>, Receiver<T>)> {
    let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let bell = Arc::new(Bell { fd, queued: AtomicUsize::new(0) });
    let (sender, receiver) = mpsc::channel();
    Ok((Sender(sender, bell.clone()), Receiver(receiver, bell)))
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<T> Sender<T> {
    /// Never blocks. If the receiver is gone, the sidecar is stopping and the item is dropped.
    pub fn send(&self, item: T) {
        self.1.queued.fetch_add(1, SeqCst);
        if self.0.send(item).is_ok() {
            // This fails only if the counter is full, and then the bell is ringing anyway.
            let _ = rustix::io::write(&self.1.fd, &1u64.to_ne_bytes());
        }
    }

    pub fn queued(&self) -> usize {
        self.1.queued.load(SeqCst)
    }
}

impl<T> Receiver<T> {
    pub fn take(&self) -> Option<T> {
        let item = self.0.try_recv().ok()?;
        self.1.queued.fetch_sub(1, SeqCst);
        Some(item)
    }

    /// Call this after the descriptor was readable, and before taking items.
    pub fn silence(&self) {
        let _ = rustix::io::read(&self.1.fd, &mut [0; 8]);
    }
}

impl<T> AsFd for Receiver<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.fd.as_fd()
    }
}

/// Waits until a descriptor is ready or the deadline passes. A signal ends the wait early.
pub fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) {
    let timeout = deadline
        .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    let _ = rustix::event::poll(fds, timeout.as_ref());
}
