"""Describes arrays that are on a GPU, and makes new ones with the same library."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline import _native, _types
from paceline._errors import UsageError

_DLPACK_CUDA = 2
_DLPACK_MANAGED = 13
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
    """The array may be used once the work that is now queued on this CUDA stream is done."""
    is_from_torch: bool = False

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
    """Makes the GPU of `x` current, since CuPy works on the current GPU wherever an array is."""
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


def scratch(gpu: int, size: int) -> tuple[Any, int]:
    """Bytes from torch's cache for the current stream, and their address."""
    torch = sys.modules["torch"]
    tensor = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu))
    return tensor, tensor.data_ptr()


def nccl_groups() -> list[Any]:
    """The process groups in which torch itself uses NCCL."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    configs = list(c10d._world.pg_backend_config.items()) if c10d else []
    return [group for group, config in configs if "nccl" in str(config)]


def _plain_tensor(tensor: Any, argument: str) -> Any:
    if tensor.layout != torch_of(tensor).strided or tensor.is_quantized or tensor.is_nested:
        raise UsageError(f"{argument} must be a dense tensor, not {tensor.layout} {tensor.dtype}")
    return tensor.data


def describe(x: Any, argument: str = "x") -> Operand:
    if not (torch := torch_of(x)):
        return _through_dlpack(x, argument)
    itemsize = x.element_size()
    name = str(x.dtype).removeprefix("torch.")
    if x.numel() and not x.data_ptr():
        raise UsageError(f"{argument} is a {type(x).__name__} with no memory of its own")
    strides = [step * itemsize for step in x.stride()]
    gpu = x.device.index
    stream = torch.cuda.current_stream(gpu).cuda_stream
    array = DeviceArray(x, x.data_ptr(), tuple(x.shape), strides, itemsize, gpu, stream, True)
    return array, _types.name_of_text(name)


def _through_dlpack(x: Any, argument: str) -> Operand:
    gpu = int(x.__dlpack_device__()[1])
    stream = _native.intake_stream(gpu)
    try:
        with _current(x):
            tensor = _native.DLPackTensor(x.__dlpack__(stream=stream))
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} cannot be taken through DLPack: {error}") from None
    itemsize = tensor.bits // 8
    shape = tuple(tensor.shape)
    if tensor.lanes != 1 or tensor.bits % 8:
        raise UsageError(f"{argument} has a vector type, or elements that are not whole bytes")
    if isinstance(getattr(x, "dtype", None), np.dtype):
        name = _types.name_of(x.dtype)
    elif tensor.type_code == _DLPACK_BOOL:
        name = "bool"
    else:
        kind = _DLPACK_KINDS.get(tensor.type_code, f"dlpack{tensor.type_code}_")
        name = _types.name_of_text(f"{kind}{tensor.bits}")
    strides = _c_strides(shape, itemsize)
    if tensor.strides:
        strides = [step * itemsize for step in tensor.strides]
    return DeviceArray((x, tensor), tensor.address, shape, strides, itemsize, gpu, stream), name
