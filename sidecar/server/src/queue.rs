//! Queues into threads that wait in `poll`, and how those threads wait.
//!
//! These threads use neither mio nor tokio, which both round a timeout up to a whole millisecond.
//! QUIC's pacing and loss timers are shorter than that inside a data centre. The threads also spin
//! on shared memory before they sleep, and no event library can watch that.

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

/// What the two ends of a queue share besides its items.
struct Shared {
    /// Readable once an item has been sent.
    wakeup: OwnedFd,
    queued: AtomicUsize,
}

pub struct Sender<T> {
    items: mpsc::Sender<T>,
    shared: Arc<Shared>,
}

pub struct Receiver<T> {
    items: mpsc::Receiver<T>,
    shared: Arc<Shared>,
}

pub fn queue<T>() -> io::Result<(Sender<T>, Receiver<T>)> {
    let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let shared = Arc::new(Shared { wakeup, queued: AtomicUsize::new(0) });
    let (sender, receiver) = mpsc::channel();
    Ok((Sender { items: sender, shared: shared.clone() }, Receiver { items: receiver, shared }))
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), shared: self.shared.clone() }
    }
}

impl<T> Sender<T> {
    /// Never blocks. If the receiver is gone, the sidecar is stopping and the item is dropped.
    pub fn send(&self, item: T) {
        self.shared.queued.fetch_add(1, SeqCst);
        if self.items.send(item).is_ok() {
            // This fails only if the counter is full, and then the descriptor is readable anyway.
            let _ = rustix::io::write(&self.shared.wakeup, &1u64.to_ne_bytes());
        }
    }

    pub fn queued(&self) -> usize {
        self.shared.queued.load(SeqCst)
    }
}

impl<T> Receiver<T> {
    pub fn take(&self) -> Option<T> {
        let item = self.items.try_recv().ok()?;
        self.shared.queued.fetch_sub(1, SeqCst);
        Some(item)
    }

    /// Resets the descriptor. Call this after it was readable, and before taking items.
    pub fn silence(&self) {
        let _ = rustix::io::read(&self.shared.wakeup, &mut [0; 8]);
    }
}

impl<T> AsFd for Receiver<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.wakeup.as_fd()
    }
}

/// Waits until a descriptor is ready or the deadline passes. A signal ends the wait early.
///
/// This is not mio or tokio, because they round a timeout up to whole milliseconds, which is too
/// coarse for QUIC's pacing.
pub fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) {
    let timeout = deadline
        .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    let _ = rustix::event::poll(fds, timeout.as_ref());
}
