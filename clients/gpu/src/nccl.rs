//! NCCL, loaded from a path of our choice. cudarc's own loader cannot be given one.
//!
//! Communicators do not block, which is what makes it safe to abort them. After any call, one must
//! be polled until it is idle. One thread at a time may use it.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    ptr::{null, null_mut},
    sync::OnceLock,
};

use cudarc::nccl::sys::{
    ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use libloading::Library;
use paceline::{Error, Result};

use crate::{
    driver::{Gpu, Stream, failure},
    plan::Primitive,
};

/// Before 2.26, an abort can hang.
const OLDEST: c_int = 22_600;
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// `NCCL_API_MAGIC` and `NCCL_CONFIG_UNDEF_INT`.
const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;
// Results are read as numbers, since a later NCCL may have more than cudarc's enum.
const SUCCESS: c_int = ncclResult_t::ncclSuccess as c_int;
const IN_PROGRESS: c_int = ncclResult_t::ncclInProgress as c_int;

type Type = ncclDataType_t;
type Op = ncclRedOp_t;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in nccl.h, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)+ }) }
            }
        }
    };
}

// Addresses and streams are passed as `usize`.
functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> c_int;
    ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    ncclCommAbort(ncclComm_t) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(usize, usize, usize, Type, Op, ncclComm_t, usize) -> c_int;
    ncclReduce(usize, usize, usize, Type, Op, c_int, ncclComm_t, usize) -> c_int;
    ncclReduceScatter(usize, usize, usize, Type, Op, ncclComm_t, usize) -> c_int;
    ncclAllGather(usize, usize, usize, Type, ncclComm_t, usize) -> c_int;
    ncclBroadcast(usize, usize, usize, Type, c_int, ncclComm_t, usize) -> c_int;
    ncclSend(usize, usize, Type, c_int, ncclComm_t, usize) -> c_int;
    ncclRecv(usize, usize, Type, c_int, ncclComm_t, usize) -> c_int;
}

fn named_file() -> Option<std::ffi::OsString> {
    env::var_os("PACELINE_NCCL").filter(|path| !path.is_empty())
}

/// Whether `PACELINE_NCCL` names a file that is not NCCL.
pub fn is_misnamed() -> bool {
    named_file().is_some() && !open().is_ok_and(|library| Functions::find(&library).is_ok())
}

fn open() -> std::result::Result<Library, libloading::Error> {
    // SAFETY: loading NCCL runs only its own initializers.
    let open = |name: &std::ffi::OsStr| unsafe { Library::new(name) };
    match named_file() {
        Some(path) => open(&path),
        // The loader finds a copy that the process has loaded by this name, wherever it lies.
        None => open(NAMES[0].as_ref()).or_else(|error| open(NAMES[1].as_ref()).or(Err(error))),
    }
}

fn library() -> Result<&'static (Functions, c_int)> {
    static LOADED: OnceLock<Result<(Functions, c_int)>> = OnceLock::new();
    let load = || {
        if env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "1") {
            return Err(Error::usage(
                "NCCL_COMM_BLOCKING=1 would let a lost rank hang NCCL; unset it",
            ));
        }
        let functions = open().and_then(|library| Functions::find(Box::leak(library.into())));
        let functions = functions.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string());
            Error::usage(format!("cannot load NCCL ({cause}); PACELINE_NCCL can name its file"))
        })?;
        let mut version = 0;
        // SAFETY: it only fills the variable.
        functions.check(unsafe { (functions.ncclGetVersion)(&mut version) })?;
        if version < OLDEST {
            let found = name_version(version);
            let oldest = name_version(OLDEST);
            return Err(Error::usage(format!("NCCL is {found}, and must be {oldest} or later")));
        }
        Ok((functions, version))
    };
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}

fn name_version(code: c_int) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

/// Loads NCCL, which needs no GPU.
pub fn version() -> Result<String> {
    library().map(|(_, version)| name_version(*version))
}

impl Functions {
    /// Returns false for work that is in progress.
    fn check(&self, result: c_int) -> Result<bool> {
        if let SUCCESS | IN_PROGRESS = result {
            return Ok(result == SUCCESS);
        }
        // SAFETY: both return a C string that NCCL keeps, and the second ignores its argument.
        let [kind, last] = unsafe {
            [(self.ncclGetErrorString)(result), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        Err(failure(format!("NCCL gave \"{kind}\" ({})", last.trim())))
    }
}

pub fn unique_id(gpu: &Gpu) -> Result<Vec<u8>> {
    let nccl = &library()?.0;
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: it only fills the variable.
    gpu.with(|| nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) }))?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

/// Dropping it aborts it, which ends its kernels.
pub struct Comm {
    nccl: &'static Functions,
    gpu: &'static Gpu,
    raw: ncclComm_t,
}

// SAFETY: NCCL lets any thread use a communicator. This type is not `Sync`, so only one does.
unsafe impl Send for Comm {}

impl Comm {
    pub fn start(gpu: &'static Gpu, id: &[u8], rank: u32, size: u32) -> Result<Self> {
        let internal = bytemuck::try_pod_read_unaligned(id);
        let id = ncclUniqueId {
            internal: internal.map_err(|_| failure("NCCL's id is cut short".into()))?,
        };
        let mut config = ncclConfig_t {
            size: size_of::<ncclConfig_t>(),
            magic: MAGIC,
            version: OLDEST as u32,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: null(),
            splitShare: UNSET,
            trafficClass: UNSET,
        };
        let mut comm = Self { nccl: &library()?.0, gpu, raw: null_mut() };
        let nccl = comm.nccl;
        let rank = rank as c_int;
        let size = size as c_int;
        gpu.with(|| {
            // SAFETY: NCCL sets the handle, and has read the configuration, before it returns.
            nccl.check(unsafe {
                (nccl.ncclCommInitRankConfig)(&mut comm.raw, size, id, rank, &mut config)
            })
        })?;
        Ok(comm)
    }

    /// Whether it is set up, and all that it was given is on the stream. Also finds late errors.
    /// This makes no call to the driver.
    pub fn is_idle(&self) -> Result<bool> {
        let mut state = SUCCESS;
        // SAFETY: the communicator is live.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.raw, &mut state) })?;
        self.nccl.check(state)
    }

    /// Starts these as one group. It must be idle.
    ///
    /// # Safety
    /// Their memory must be valid until the stream has done them.
    pub unsafe fn launch(&self, primitives: &[Primitive], stream: Stream) -> Result<()> {
        self.gpu.with(|| {
            // SAFETY: the caller's. A group that was started is always ended.
            unsafe {
                self.nccl.check((self.nccl.ncclGroupStart)())?;
                let add = |primitive| self.add(primitive, stream).map(drop);
                let added = primitives.iter().copied().try_for_each(add);
                added.and(self.nccl.check((self.nccl.ncclGroupEnd)())).map(drop)
            }
        })
    }

    unsafe fn add(&self, primitive: Primitive, stream: Stream) -> Result<bool> {
        let nccl = self.nccl;
        let comm = self.raw;
        let on = stream.0;
        let byte = Type::ncclUint8;
        // SAFETY: the caller's.
        nccl.check(unsafe {
            match primitive {
                _ if primitive.bytes() == 0 => SUCCESS,
                Primitive::AllReduce(run, how) => (nccl.ncclAllReduce)(
                    run.from,
                    run.to,
                    how.count(run),
                    how.element,
                    how.op,
                    comm,
                    on,
                ),
                Primitive::Reduce(run, how, root) => (nccl.ncclReduce)(
                    run.from,
                    run.to,
                    how.count(run),
                    how.element,
                    how.op,
                    root as c_int,
                    comm,
                    on,
                ),
                Primitive::ReduceScatter(run, how) => (nccl.ncclReduceScatter)(
                    run.from,
                    run.to,
                    how.count(run),
                    how.element,
                    how.op,
                    comm,
                    on,
                ),
                Primitive::AllGather(run) => {
                    (nccl.ncclAllGather)(run.from, run.to, run.bytes, byte, comm, on)
                }
                Primitive::Broadcast(run, root) => {
                    (nccl.ncclBroadcast)(run.from, run.to, run.bytes, byte, root as c_int, comm, on)
                }
                Primitive::Send(run, to) => {
                    (nccl.ncclSend)(run.from, run.bytes, byte, to as c_int, comm, on)
                }
                Primitive::Recv(run, from) => {
                    (nccl.ncclRecv)(run.to, run.bytes, byte, from as c_int, comm, on)
                }
            }
        })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and no other thread uses it. `ncclCommDestroy` would
        // wait for ranks that may be gone.
        let _ = self.gpu.with(|| Ok(unsafe { (self.nccl.ncclCommAbort)(self.raw) }));
    }
}
