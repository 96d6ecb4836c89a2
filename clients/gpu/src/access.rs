//! One call's access to a GPU: the event after which its arrays may be touched, and their copies.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt::Debug,
    ops::Range,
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

/// Gets memory from the caller's library, for use on the caller's stream. The caller keeps that
/// memory for as long as it keeps the call's arrays.
pub trait Allocator: Debug + Send + Sync {
    fn allocate(&self, bytes: usize) -> Result<usize>;
}

#[derive(Debug)]
pub struct Access {
    gpu: &'static Gpu,
    /// The caller's stream. It is used only until the call has started, unless the caller runs ahead.
    stream: Stream,
    pub(crate) ready: Event,
    has_passed: AtomicBool,
    error: OnceLock<Error>,
    allocator: OnceLock<Box<dyn Allocator>>,
    /// What the call has allocated for a caller that has no allocator.
    memory: Mutex<Vec<Memory>>,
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
            allocator: OnceLock::new(),
            memory: Mutex::default(),
        }))
    }

    pub fn use_allocator(&self, allocator: Box<dyn Allocator>) {
        self.allocator.get_or_init(|| allocator);
    }

    /// Memory that lasts for the call. It may be used once the call is ready. Only the caller's
    /// thread may ask for it, while it starts the call.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<usize> {
        let address = match self.allocator.get() {
            Some(allocator) => allocator.allocate(bytes)?,
            None => {
                let made = Memory::new(self.gpu, bytes, self.stream)?;
                self.memory.lock().unwrap_or_else(PoisonError::into_inner).push_mut(made).address
            }
        };
        self.start_later().map(|()| address)
    }

    /// Makes the call come after what has been put on the caller's stream since it was made.
    fn start_later(&self) -> Result<()> {
        self.ready.record(self.stream).map(|()| self.has_passed.store(false, Relaxed))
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

    pub fn stream(&self) -> Stream {
        self.stream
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
        unsafe { pack(self.gpu, view, 0..view.bytes(), to, stream) }.and(self.settle())
    }

    unsafe fn fill_from(&self, view: &View, from: usize) -> Result<()> {
        self.ready.wait()?;
        // SAFETY: the caller's.
        unsafe { unpack(self.gpu, from, view, 0..view.bytes(), self.gpu.copies) }.and(self.settle())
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

/// Copies a range of a view's bytes to one run of memory.
///
/// # Safety
/// Both must be valid until the stream has done that, also after an error.
pub(crate) unsafe fn pack(
    gpu: &Gpu,
    view: &View,
    range: Range<usize>,
    to: usize,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller's.
    each_run(view, range, |run, at, len| unsafe { gpu.copy(run, to + at, len, stream) })
}

/// # Safety
/// As for [`pack`], whose reverse this is.
pub(crate) unsafe fn unpack(
    gpu: &Gpu,
    from: usize,
    view: &View,
    range: Range<usize>,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller's.
    each_run(view, range, |run, at, len| unsafe { gpu.copy(from + at, run, len, stream) })
}

fn each_run(
    view: &View,
    range: Range<usize>,
    mut visit: impl FnMut(usize, usize, usize) -> Result<()>,
) -> Result<()> {
    let mut progress = Ok(0);
    view.for_each_run(range, |run, len| {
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
        let address = self.allocate(view.bytes())?;
        // SAFETY: the copy is on the caller's stream, which orders it with all else that uses the
        // view's memory, and the snapshot is freed only after it.
        let packed = unsafe { pack(self.gpu, view, 0..view.bytes(), address, self.stream) };
        self.start_later().and(packed).map(|()| address as *mut u8)
    }

    unsafe fn pin(&self, start: *mut u8, len: usize) -> Box<dyn Any + Send> {
        // SAFETY: the caller's. Where pinning is refused, the copies are only slower.
        Box::new(unsafe { self.gpu.pin(start.expose_provenance(), len) }.ok())
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        if self.memory.get_mut().is_ok_and(|memory| !memory.is_empty()) {
            // If this fails, so will the frees.
            let _ = self.ready.precede_cleanup();
        }
    }
}
