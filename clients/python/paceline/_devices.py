"""Arrays on a GPU: where they lie, and how to make more of their kind."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline import _native, _types
from paceline._errors import UsageError

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6


class DeviceArray(NamedTuple):
    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: Sequence[int]
    """In bytes."""
    itemsize: int
    gpu: int
    stream: int
    """The array may be touched after the work that is on this stream now."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _c_strides(self.shape, self.itemsize), strict=True)
        return not self.nbytes or all(n == 1 or stride == dense for n, stride, dense in axes)


Operand = tuple[DeviceArray, str]


def _c_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def torch_of(x: Any) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(x, torch.Tensor) else None


def _cupy_of(x: Any) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(x, cupy.ndarray) else None


def _current(x: Any) -> Any:
    """CuPy works on the current device and its stream, wherever an array lies."""
    return x.device if _cupy_of(x) else contextlib.nullcontext()


def is_on_gpu(x: Any) -> bool:
    if torch_of(x):
        return bool(x.is_cuda)
    where = getattr(x, "__dlpack_device__", None)
    return where is not None and where()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)


def readable(x: Any, argument: str) -> Operand:
    if torch_of(x):
        x = _plain_tensor(x, argument).resolve_conj().resolve_neg().contiguous()
    operand = describe(x, argument)
    # The GPU would otherwise be asked for one copy for each run of elements.
    if operand[0].is_dense or (dense := empty_like(x, operand[0].shape)) is None:
        return operand
    with _current(x):
        dense[...] = x
    return describe(dense, argument)


def writable(out: Any, argument: str) -> tuple[Operand, Callable[[], Any]]:
    if type(out).__module__.startswith("jax"):
        raise UsageError(f"{argument} must be an array that can be written, and JAX's cannot")
    target = _plain_tensor(out, argument) if torch_of(out) else out
    operand = describe(target, argument)
    array = operand[0]
    is_broadcast = any(
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
    )
    if array.is_dense or is_broadcast or (dense := empty_like(target, array.shape)) is None:
        return operand, lambda: out

    def copy_back() -> Any:
        with _current(target):
            target[...] = dense
        # This stream need not be the one that `dense` is freed on.
        _native.wait_for(describe(target, argument)[0])
        return out

    return describe(dense, argument), copy_back


def empty_like(x: Any, shape: Sequence[int]) -> Any:
    """A dense array of the kind, type and GPU of `x`, or `None` if its library is unknown."""
    if torch_of(x):
        return x.new_empty(tuple(shape))
    if cupy := _cupy_of(x):
        with _current(x):
            return cupy.empty(shape, x.dtype)
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__().empty(tuple(shape), dtype=x.dtype, device=x.device)
    return None


def _plain_tensor(tensor: Any, argument: str) -> Any:
    if tensor.layout != torch_of(tensor).strided or tensor.is_quantized or tensor.is_nested:
        raise UsageError(f"{argument} must be a dense tensor, not {tensor.layout} {tensor.dtype}")
    return tensor.data


def describe(x: Any, argument: str = "x") -> Operand:
    if not (torch := torch_of(x)):
        return _through_dlpack(x, argument)
    itemsize, name = x.element_size(), str(x.dtype).removeprefix("torch.")
    if x.numel() and not x.data_ptr():
        raise UsageError(f"{argument} is a {type(x).__name__} with no memory of its own")
    strides, gpu = [step * itemsize for step in x.stride()], x.device.index
    stream = torch.cuda.current_stream(gpu).cuda_stream
    array = DeviceArray(x, x.data_ptr(), tuple(x.shape), strides, itemsize, gpu, stream)
    return array, _types.name_of_text(name)


class _DLTensor(ctypes.Structure):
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
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _through_dlpack(x: Any, argument: str) -> Operand:
    """The capsule is kept unconsumed, so that its own destructor lets the array go."""
    gpu = int(x.__dlpack_device__()[1])
    stream = _native.intake_stream(gpu)
    try:
        with _current(x):
            capsule = x.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} cannot be taken through DLPack: {error}") from None
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    itemsize, shape = tensor.bits // 8, tuple(tensor.shape[: tensor.ndim])
    if tensor.lanes != 1 or tensor.bits % 8:
        raise UsageError(f"{argument} has elements that are not whole bytes, or vectors")
    if isinstance(getattr(x, "dtype", None), np.dtype):
        name = _types.name_of(x.dtype)
    elif tensor.code == _DLPACK_BOOL:
        name = "bool"
    else:
        kind = _DLPACK_KINDS.get(tensor.code, f"dlpack{tensor.code}_")
        name = _types.name_of_text(f"{kind}{tensor.bits}")
    strides = _c_strides(shape, itemsize)
    if tensor.strides:
        strides = [step * itemsize for step in tensor.strides[: tensor.ndim]]
    address = tensor.data + tensor.byte_offset
    return DeviceArray((x, capsule), address, shape, strides, itemsize, gpu, stream), name
