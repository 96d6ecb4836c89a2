"""Arrays on a GPU, for tests: a real one with PACELINE_TEST_GPU set, and else the double's."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import time
from pathlib import Path

import jobs
import numpy as np
import pytest

IS_REAL = bool(os.environ.get("PACELINE_TEST_GPU"))
needs_double = pytest.mark.skipif(IS_REAL, reason="it looks inside the test double")
needs_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a GPU; see `make test-gpu`")
# With `make bench-gpu`, these keep a run on a real GPU within ten minutes, whatever hangs.
JOB_SECONDS, LAST_START = 60, time.monotonic() + 330


def nvidia_file(pattern):
    """From the wheels that torch depends on."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    found = [file for folder in folders for file in Path(folder).glob(pattern)]
    return found[0] if found else pytest.skip(f"no NVIDIA wheel with {pattern} is installed")


def build_double(folder):
    """Gives the variables under which a process takes the double for the driver and for NCCL."""
    headers = [nvidia_file(f"*/include/{name}").parent for name in ("cuda.h", "nccl.h")]
    # nccl.h needs only two types from these, which double.h has.
    for name in "cuda_runtime.h", "cuda_fp16.h":
        (folder / name).touch()
    library, sources = folder / "libcuda.so", (Path(__file__).parent / "double").glob("*.c")
    flags = ["-shared", "-fPIC", "-O1", "-fwrapv", "-fno-strict-aliasing", "-Wall", "-Werror"]
    includes = [f"-I{path}" for path in (folder, *headers)]
    subprocess.run(["cc", *flags, *includes, *sources, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "PACELINE_NCCL": str(library)}


@pytest.fixture(scope="module", autouse=True)
def gpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        variables = {} if IS_REAL else build_double(tmp_path_factory.mktemp("double"))
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def in_time(monkeypatch):
    if IS_REAL:
        if time.monotonic() > LAST_START:
            pytest.skip("the time on the GPU is up; choose the remaining tests with ARGS='-k ...'")
        monkeypatch.setattr(jobs, "TIME_LIMIT", JOB_SECONDS)


def sharing_variables():
    """With fewer GPUs than ranks, each rank poses as a machine of its own to NCCL."""
    own = {"NCCL_HOSTID": f"rank {os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    return own | {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "2"}


@functools.cache
def real_device():
    import torch

    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ.update(sharing_variables())
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def to_gpu(values, gpu=None):
    """The values arrive late, on the current stream, as after a slow kernel."""
    values = np.array(values, order="C")
    if not IS_REAL:
        return Array(values.shape, values.dtype, gpu).set(values)
    import torch

    raw = torch.from_numpy(values.reshape(-1).view(np.uint8)).to(real_device())
    late = torch.full_like(raw, 0xAB)
    torch.cuda._sleep(3_000_000)
    dtype = getattr(torch, values.dtype.name)
    return (
        late.copy_(raw).view(dtype).view(values.shape)
        if raw.numel()
        else late.new_empty(values.shape, dtype=dtype)
    )


def to_host(x, dtype):
    if not IS_REAL:
        assert x.dtype == dtype
        return x.get()
    import torch

    assert x.device == real_device() and str(x.dtype) == f"torch.{np.dtype(dtype).name}"
    if not x.numel():
        return np.empty(x.shape, dtype)
    return x.contiguous().view(-1).view(torch.uint8).cpu().numpy().view(dtype).reshape(x.shape)


@functools.cache
def double():
    library, address = ctypes.CDLL("libcuda.so"), ctypes.c_size_t
    library.double_stream.restype = library.double_allocate.restype = address
    library.double_record.restype = address
    for name, count in {
        "allocate": 1,
        "kernel": 2,
        "copy": 4,
        "follow": 2,
        "synchronize": 1,
        "is_idle": 1,
        "spoil": 3,
        "record": 1,
        "wait": 2,
    }.items():
        getattr(library, f"double_{name}").argtypes = [address] * count
    return library


def counter(name):
    return ctypes.c_long.in_dll(double(), f"double_{name}")


@functools.cache
def stream():
    return double().double_stream()


class _DLManagedTensor(ctypes.Structure):
    """Its last two fields stay null, since the memory is never freed."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t
)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}
_kept = []


class Array:
    """What a library with DLPack and the array API would give. Its memory is never freed."""

    def __init__(self, shape, dtype, device=None):
        self.device = int(os.environ.get("LOCAL_RANK", "0")) if device is None else device
        self._layout = np.empty(shape, dtype)
        self._base = self._layout
        self._address = double().double_allocate(self._layout.nbytes)

    shape = property(lambda self: self._layout.shape)
    dtype = property(lambda self: self._layout.dtype)
    T = property(lambda self: self._with(self._layout.T))

    def _with(self, layout):
        view = object.__new__(Array)
        view.__dict__.update(self.__dict__, _layout=layout)
        return view

    def __getitem__(self, index):
        return self._with(self._layout[index])

    def __setitem__(self, index, source):
        self[index].set(source.get())

    def __len__(self):
        return len(self._layout)

    def get(self):
        double().double_copy(stream(), self._base.ctypes.data, self._address, self._base.nbytes)
        double().double_synchronize(stream())
        return self._layout.copy()

    def set(self, values):
        if self._layout is not self._base:
            self.get()
        self._layout[...] = values
        _kept.append(self._base.copy())
        double().double_kernel(stream(), 3000)
        double().double_copy(stream(), self._address, _kept[-1].ctypes.data, self._base.nbytes)
        return self

    def __array_namespace__(self):
        return type("namespace", (), {"empty": staticmethod(Array)})

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        double().double_follow(stream, globals()["stream"]())
        x, numbers = self._layout, ctypes.c_int64 * self._layout.ndim
        shape, strides = numbers(*x.shape), numbers(*(step // x.itemsize for step in x.strides))
        offset = x.ctypes.data - self._base.ctypes.data
        element = _CODES[x.dtype.kind], 8 * x.itemsize, 1
        place = self._address, 2, self.device
        _kept.append(_DLManagedTensor(*place, x.ndim, *element, shape, strides, offset))
        return _new_capsule(ctypes.addressof(_kept[-1]), _CAPSULE_NAME, 0)
