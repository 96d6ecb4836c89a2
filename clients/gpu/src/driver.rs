//! The few parts of the CUDA driver that we use, on each GPU's primary context.
//!
//! Every function makes that context current and then restores the thread's own, so it can be
//! called from any thread. Nothing here waits for a whole device, but any function can be held up
//! by a thread that does: the driver keeps its lock while it loads a kernel or frees memory.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ffi::c_void,
    ptr::null_mut,
    sync::{Mutex, OnceLock, PoisonError, atomic::AtomicU32},
};

use cudarc::driver::sys::{self, CUresult};
use paceline::{Error, ErrorKind, RankSet, Result};

/// cudarc panics on a function that the driver lacks, so all are looked up first.
const FUNCTIONS: &str = "cuInit cuDeviceGet cuDeviceGetUuid_v2 cuDevicePrimaryCtxRetain \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetStreamPriorityRange cuStreamCreateWithPriority \
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuStreamIsCapturing cuEventCreate \
    cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2 cuMemcpyAsync cuMemAllocAsync \
    cuMemFreeAsync cuMemHostRegister_v2 cuMemHostUnregister cuMemHostAlloc cuMemFreeHost \
    cuMemHostGetDevicePointer_v2 cuStreamWaitValue32_v2 cuStreamWriteValue32_v2 \
    cuThreadExchangeStreamCaptureMode";

/// Calls a function of the driver, whose arguments the caller vouches for.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        match sys::$function($($argument),*) {
            CUresult::CUDA_SUCCESS => Ok(()),
            error => Err(failure(format!("{} gave {error:?}", stringify!($function)))),
        }
    };
}

/// Makes the error for a GPU that has failed. The caller fills in the rank.
pub(crate) fn failure(detail: String) -> Error {
    Error::new(ErrorKind::PeerLost, RankSet::default(), detail)
}

fn load() -> Result<()> {
    // SAFETY: loading the driver runs only its own initializers, and no symbol is used here.
    unsafe {
        if !sys::is_culib_present() {
            return Err(failure("there is no CUDA driver (libcuda.so.1)".into()));
        }
        let is_missing = |name: &&str| sys::culib().get::<*const c_void>(name.as_bytes()).is_err();
        if let Some(name) = FUNCTIONS.split_whitespace().find(is_missing) {
            return Err(failure(format!("the CUDA driver lacks {name}; it must be 11.7 or later")));
        }
        cuda!(cuInit(0))
    }
}

/// A stream's handle. It need not be ours.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    fn raw(self) -> sys::CUstream {
        self.0 as _
    }
}

#[derive(Debug)]
pub struct Gpu {
    context: usize,
    pub ordinal: u32,
    pub(crate) uuid: [u8; 16],
    /// The stream for the staging buffer's copies. It never waits for another stream.
    pub(crate) copies: Stream,
    /// The stream that DLPack's producers are given. They make it wait for their own work.
    pub intake: Stream,
    /// The stream on which memory is freed.
    cleanup: Stream,
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<()>> = OnceLock::new();
        static GPUS: Mutex<BTreeMap<u32, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = DRIVER.get_or_init(load).clone().and_then(|()| Self::new(ordinal));
        let gpu =
            gpu.map_err(|error| Error::usage(format!("cannot use GPU {ordinal}: {error}")))?;
        Ok(gpus.entry(ordinal).or_insert(Box::leak(gpu.into())))
    }

    fn new(ordinal: u32) -> Result<Self> {
        let mut device = 0;
        let mut context = null_mut();
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: each call only fills the variable that it is given.
        unsafe {
            cuda!(cuDeviceGet(&mut device, ordinal as i32))?;
            cuda!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            cuda!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let context = context as usize;
        let uuid = bytemuck::cast(uuid.bytes);
        let [copies, intake, cleanup] = [Stream(0); 3];
        let bare = Self { context, ordinal, uuid, copies, intake, cleanup };
        let copies = bare.new_stream()?;
        let intake = bare.new_stream()?;
        let cleanup = bare.new_stream()?;
        Ok(Self { copies, intake, cleanup, ..bare })
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for good.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.context as _))? };
        // Otherwise a query or an allocation spoils a graph that another thread is capturing.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only exchanges the variable with the thread's mode.
        let mut exchange = || unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let result = exchange().and_then(|()| {
            let result = work();
            exchange().and(result)
        });
        // SAFETY: this pops what was pushed above.
        unsafe { cuda!(cuCtxPopCurrent_v2(&mut null_mut()))? };
        result
    }

    /// It does not wait for the default stream, and its kernels go before the caller's.
    pub(crate) fn new_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        let mut least = 0;
        let mut greatest = 0;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: each call only fills the variables that it is given.
        self.with(|| unsafe {
            cuda!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            cuda!(cuStreamCreateWithPriority(&mut stream, flags, greatest))
        })?;
        Ok(Stream(stream as usize))
    }

    /// # Safety
    /// The stream must be from `new_stream`, and not be used again.
    pub(crate) unsafe fn destroy(&self, stream: Stream) {
        // SAFETY: the caller's.
        let _ = self.with(|| unsafe { cuda!(cuStreamDestroy_v2(stream.raw())) });
    }

    pub(crate) fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: whoever gave the stream keeps it alive during the call.
        self.with(|| unsafe { cuda!(cuStreamSynchronize(stream.raw())) })
    }

    pub(crate) fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: as in `synchronize`.
        self.with(|| unsafe { cuda!(cuStreamIsCapturing(stream.raw(), &mut status)) })?;
        Ok(status != none)
    }

    /// Addresses are unified, so either may be the host's.
    ///
    /// # Safety
    /// Both ranges must be valid until the stream has done the copy.
    pub(crate) unsafe fn copy(
        &self,
        from: usize,
        to: usize,
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's.
        self.with(|| unsafe { cuda!(cuMemcpyAsync(to as u64, from as u64, len, stream.raw())) })
    }

    /// # Safety
    /// The memory must outlive the result.
    pub(crate) unsafe fn pin(&'static self, start: usize, len: usize) -> Result<Pin> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's.
        self.with(|| unsafe { cuda!(cuMemHostRegister_v2(start as _, len, flags)) })?;
        Ok(Pin(self, start))
    }
}

/// Words in host memory that streams can write and wait for.
pub(crate) struct Words {
    gpu: &'static Gpu,
    on_host: usize,
    on_device: u64,
}

impl Words {
    const COUNT: usize = 2;
    /// Each has a cache line of its own.
    const STRIDE_BYTES: usize = 128;

    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let mut start = null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let bytes = Self::COUNT * Self::STRIDE_BYTES;
        // SAFETY: it only fills the variable.
        gpu.with(|| unsafe { cuda!(cuMemHostAlloc(&mut start, bytes, flags)) })?;
        let mut words = Self { gpu, on_host: start.expose_provenance(), on_device: 0 };
        // SAFETY: the memory was allocated above, and nothing else has its address yet.
        gpu.with(|| unsafe {
            start.cast::<u8>().write_bytes(0, bytes);
            cuda!(cuMemHostGetDevicePointer_v2(&mut words.on_device, start, 0))
        })?;
        Ok(words)
    }

    fn offset(index: usize) -> usize {
        assert!(index < Self::COUNT, "there is no such word");
        index * Self::STRIDE_BYTES
    }

    /// This needs no call to the driver.
    pub fn get(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the word is aligned, lives as long as `self`, and is only accessed whole.
        unsafe { AtomicU32::from_ptr((self.on_host + Self::offset(index)) as *mut u32) }
    }

    /// The stream's earlier writes are visible before this one.
    pub fn write_on(&self, stream: Stream, index: usize, value: u32) -> Result<()> {
        let word = self.on_device + Self::offset(index) as u64;
        // SAFETY: the word is ours, and its owner keeps it until the stream has drained.
        self.gpu.with(|| unsafe { cuda!(cuStreamWriteValue32_v2(stream.raw(), word, value, 0)) })
    }

    /// Makes the stream wait until the word has reached `value`, counting cyclically.
    pub fn await_on(&self, stream: Stream, index: usize, value: u32) -> Result<()> {
        let word = self.on_device + Self::offset(index) as u64;
        // SAFETY: as in `write_on`.
        self.gpu.with(|| unsafe { cuda!(cuStreamWaitValue32_v2(stream.raw(), word, value, 0)) })
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no stream uses it any more.
        let _ = self.gpu.with(|| unsafe { cuda!(cuMemFreeHost(self.on_host as _)) });
    }
}

pub(crate) struct Pin(&'static Gpu, usize);

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: this address was registered, and only here is it unregistered.
        let _ = self.0.with(|| unsafe { cuda!(cuMemHostUnregister(self.1 as _)) });
    }
}

#[derive(Debug)]
pub(crate) struct Event(&'static Gpu, usize);

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it only fills the variable.
        gpu.with(|| unsafe { cuda!(cuEventCreate(&mut event, flags)) })?;
        Ok(Self(gpu, event as usize))
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event is ours, and whoever gave the stream keeps it alive during the call.
        self.0.with(|| unsafe { cuda!(cuEventRecord(self.1 as _, stream.raw())) })
    }

    /// Makes a stream wait for the event's last record.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        // SAFETY: as in `record`.
        self.0.with(|| unsafe { cuda!(cuStreamWaitEvent(stream.raw(), self.1 as _, 0)) })
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        self.0.with(|| match unsafe { sys::cuEventQuery(self.1 as _) } {
            CUresult::CUDA_SUCCESS => Ok(true),
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            error => Err(failure(format!("its GPU has failed with {error:?}"))),
        })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        self.0.with(|| unsafe { cuda!(cuEventSynchronize(self.1 as _)) })
    }

    /// Keeps all [`Memory`] that is dropped from now on until the event has passed.
    pub fn precede_cleanup(&self) -> Result<()> {
        self.precede(self.0.cleanup)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and CUDA keeps it for work that still refers to it.
        let _ = self.0.with(|| unsafe { cuda!(cuEventDestroy_v2(self.1 as _)) });
    }
}

/// Device memory of our own. Work on it must be done, or precede the cleanup, when it is dropped.
#[derive(Debug)]
pub struct Memory {
    gpu: &'static Gpu,
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl Memory {
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// It can be used once the stream has come this far.
    pub(crate) fn new(gpu: &'static Gpu, len: usize, stream: Stream) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it only fills the variable.
        gpu.with(|| unsafe { cuda!(cuMemAllocAsync(&mut address, len.max(1), stream.raw())) })?;
        Ok(Self { gpu, address: address as usize, len })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let address = self.address as u64;
        let stream = self.gpu.cleanup.raw();
        // SAFETY: the memory is ours, and by the rule above no work uses it any more.
        let _ = self.gpu.with(|| unsafe { cuda!(cuMemFreeAsync(address, stream)) });
    }
}
