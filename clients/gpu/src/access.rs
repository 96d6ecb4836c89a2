//! One call's access to a GPU: the event after which its arrays may be touched, and their copies.
#![allow(unsafe_code)]

use std::{
    any::Any,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use paceline::{
    Error, Result,
    raw::{Device, View},
};

use crate::driver::{Event, Gpu, Memory, Stream};

#[derive(Debug)]
pub struct Access {
    gpu: &'static Gpu,
    /// The caller's stream. It is used only until the call has started.
    stream: Stream,
    ready: Event,
    has_passed: AtomicBool,
    error: OnceLock<Error>,
    snapshots: Mutex<Vec<Memory>>,
}

impl Access {
    /// Makes the access for a call that comes after all the work that is on `stream` now.
    pub fn new(gpu: &'static Gpu, stream: Stream) -> Result<Arc<Self>> {
        if gpu.is_capturing(stream)? {
            return Err(Error::usage("a call cannot be captured in a CUDA graph"));
        }
        let ready = Event::new(gpu)?;
        ready.record(stream)?;
        Ok(Arc::new(Self {
            gpu,
            stream,
            ready,
            has_passed: AtomicBool::new(false),
            error: OnceLock::new(),
            snapshots: Mutex::default(),
        }))
    }

    /// Makes the call come after what is on another array's stream too.
    pub fn follow(&self, gpu: &Gpu, stream: Stream) -> Result<()> {
        if gpu.ordinal != self.gpu.ordinal {
            let one = self.gpu.ordinal;
            let other = gpu.ordinal;
            return Err(Error::usage(format!("the call's arrays are on GPUs {one} and {other}")));
        }
        if stream == self.stream {
            return Ok(());
        }
        self.ready.record(stream)?;
        self.ready.precede(self.stream)?;
        self.ready.record(self.stream)
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        let passed = self.has_passed.load(Relaxed) || self.ready.has_passed()?;
        self.has_passed.store(passed, Relaxed);
        Ok(passed)
    }

    /// Fills a view, on the host or on this GPU, and waits for that.
    pub fn fill(&self, view: &View, from: &Memory) -> Result<()> {
        assert_eq!(view.bytes(), from.len, "the result does not fit");
        // SAFETY: both stay borrowed until the copies have settled.
        unsafe { self.fill_from(view, from.address) }
    }

    /// As [`fill`](Self::fill), from the host.
    pub fn upload(&self, view: &View, from: &[u8]) -> Result<()> {
        assert_eq!(view.bytes(), from.len(), "the values do not fit");
        // SAFETY: as in `fill`.
        unsafe { self.fill_from(view, from.as_ptr().expose_provenance()) }
    }

    /// Copies a view's bytes to the host, and waits for that.
    pub fn download(&self, view: &View, to: &mut [u8]) -> Result<()> {
        assert_eq!(view.bytes(), to.len(), "the values do not fit");
        self.ready.wait()?;
        let to = to.as_mut_ptr().expose_provenance();
        let stream = self.gpu.copies;
        // SAFETY: as in `fill`.
        unsafe { pack(self.gpu, view, to, stream) }.and(self.settle())
    }

    unsafe fn fill_from(&self, view: &View, from: usize) -> Result<()> {
        self.ready.wait()?;
        // SAFETY: the caller's.
        unsafe { unpack(self.gpu, from, view, self.gpu.copies) }.and(self.settle())
    }

    /// Returns once the caller's stream has reached the call.
    pub fn wait(&self) -> Result<()> {
        self.ready.wait()
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            // Only the first error is kept.
            let _ = self.error.set(error);
        }
    }
}

/// Copies a view's bytes to one run of memory.
///
/// # Safety
/// Both must be valid until the stream has done that, also after an error.
pub(crate) unsafe fn pack(gpu: &Gpu, view: &View, to: usize, stream: Stream) -> Result<()> {
    // SAFETY: the caller's.
    each_run(view, |run, at, len| unsafe { gpu.copy(run, to + at, len, stream) })
}

/// # Safety
/// As for [`pack`], whose reverse this is.
pub(crate) unsafe fn unpack(gpu: &Gpu, from: usize, view: &View, stream: Stream) -> Result<()> {
    // SAFETY: the caller's.
    each_run(view, |run, at, len| unsafe { gpu.copy(from + at, run, len, stream) })
}

fn each_run(view: &View, mut visit: impl FnMut(usize, usize, usize) -> Result<()>) -> Result<()> {
    let mut progress = Ok(0);
    view.for_each_run(0..view.bytes(), |run, len| {
        if let Ok(at) = progress {
            progress = visit(run.expose_provenance(), at, len).map(|()| at + len);
        }
    });
    progress.map(drop)
}

impl Device for Access {
    fn is_ready(&self) -> bool {
        self.poll().unwrap_or(true)
    }

    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        let ready = self.poll().and_then(|passed| if passed { Ok(()) } else { self.ready.wait() });
        let from = from.expose_provenance();
        let to = to.expose_provenance();
        // SAFETY: the caller's.
        self.note(ready.and_then(|()| unsafe { self.gpu.copy(from, to, len, self.gpu.copies) }));
    }

    fn settle(&self) -> Result<()> {
        self.note(self.gpu.synchronize(self.gpu.copies));
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    fn snapshot(&self, view: &View) -> Result<*mut u8> {
        let copy = Memory::new(self.gpu, view.bytes(), self.stream)?;
        let address = copy.address;
        // SAFETY: the copy is on the caller's stream, which orders it with all else that uses the
        // view's memory, and `drop` frees the snapshot only after it.
        let packed = unsafe { pack(self.gpu, view, copy.address, self.stream) };
        self.snapshots.lock().unwrap_or_else(PoisonError::into_inner).push(copy);
        self.has_passed.store(false, Relaxed);
        self.ready.record(self.stream).and(packed).map(|()| address as *mut u8)
    }

    unsafe fn pin(&self, start: *mut u8, len: usize) -> Box<dyn Any + Send> {
        // SAFETY: the caller's. Where pinning is refused, the copies are only slower.
        Box::new(unsafe { self.gpu.pin(start.expose_provenance(), len) }.ok())
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        if self.snapshots.get_mut().is_ok_and(|snapshots| !snapshots.is_empty()) {
            // If this fails, so will the frees.
            let _ = self.ready.precede_cleanup();
        }
    }
}
