"""Views any supported array as a NumPy array over the same memory, or as an array on a GPU."""

import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline import _devices, _native, _types
from paceline._devices import DeviceArray, torch_of
from paceline._errors import UsageError

HostOperand = tuple[NDArray[Any], str]
"""Memory, and the name of its type. For a type that NumPy lacks, the array's own is a stand-in."""
Operand = tuple[NDArray[Any] | DeviceArray, str]

PLAIN = (np.generic, int, float, complex, list, tuple)
"""Values that are not arrays, but that NumPy can convert to arrays."""

_DLPACK_CPU = 1


def readable(x: Any, argument: str = "x") -> Operand:
    """The values of `x`. Only numbers, lists and arrays in a foreign byte order are copied."""
    if type(x) is np.ndarray:
        values, name = x, _types.name_of(x.dtype)
    elif _devices.is_on_gpu(x):
        return _devices.readable(x, argument)
    else:
        values, name = _borrow(x, argument, writing=False) or _from_plain(x, argument)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return values, name


def writable(out: Any, argument: str) -> tuple[Operand, Callable[[], Any]]:
    """Where to write a result meant for `out`, and what to call afterwards to get `out`."""
    if type(out) is np.ndarray:
        operand: HostOperand | None = out, _types.name_of(out.dtype)
    elif _devices.is_on_gpu(out):
        if torch := torch_of(out):
            _announce_write(torch, out, argument)
        return _devices.writable(out, argument)
    else:
        operand = _borrow(out, argument, writing=True)
    if operand is None or not operand[0].flags.writeable:
        kind = "read-only" if operand else f"of type {type(out).__name__}"
        raise UsageError(f"{argument} must be an array that can be written, but it is {kind}")
    target, name = operand
    if target.dtype.isnative:
        return operand, lambda: out
    native = np.empty(target.shape, target.dtype.newbyteorder("="))

    def copy_back() -> Any:
        target[...] = native
        return out

    return (native, name), copy_back


def in_place(x: Any) -> Operand | None:
    """The memory of `x`, if a call can both read and write it directly."""
    if type(x) is not np.ndarray and _devices.is_on_gpu(x):
        return None
    own = (x, _types.name_of(x.dtype)) if type(x) is np.ndarray else _borrow(x, "x", writing=True)
    return own if own and own[0].flags.writeable and own[0].dtype.isnative else None


def new_like(
    model: Any, source: Operand, shape: Sequence[int]
) -> tuple[Operand, Callable[[], Any]]:
    """As `writable`, for a new array like `model`. `source` is what `readable(model)` gave."""
    memory, name = source
    if not isinstance(memory, DeviceArray):
        values = np.empty(shape, memory.dtype)
        return (values, name), lambda: like(model, values)
    if (made := _devices.empty_like(model, shape)) is not None:
        return _devices.describe(made), lambda: made
    plain = np.empty(shape, _types.named(name))
    return (plain, name), lambda: plain


def on_host(x: Any) -> NDArray[Any]:
    """The values of `x`, copied if they are on a GPU, perhaps with a stand-in for their type."""
    memory = readable(x)[0]
    if isinstance(memory, DeviceArray):
        return _native.download(memory).view(f"V{memory.itemsize}").reshape(memory.shape)
    return memory


def fill(target: NDArray[Any] | DeviceArray, values: NDArray[Any]) -> None:
    """Copies the first bytes of `values`, which is contiguous, into `target` in C order."""
    values = values.view(np.uint8)[: target.nbytes]
    if isinstance(target, DeviceArray):
        _native.upload(target, values)
    else:
        target[...] = values.view(target.dtype).reshape(target.shape)


def like(model: Any, values: NDArray[Any]) -> Any:
    """Converts `values` to the array class of `model`. They have the type of `readable(model)`."""
    if isinstance(model, np.ndarray | np.generic):
        return values
    if torch := torch_of(model):
        return torch.from_numpy(values).view(model.dtype)
    if isinstance(model, array.array):
        return array.array(model.typecode, values.tobytes())
    if isinstance(model, bytes | bytearray):
        return type(model)(values.tobytes())
    if isinstance(model, memoryview):
        return values.data
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().asarray(values)
    return values


def _borrow(x: Any, argument: str, *, writing: bool) -> HostOperand | None:
    """The memory of `x`, or `None` if it is not an array."""
    if torch := torch_of(x):
        return _borrow_tensor(torch, x, argument, writing=writing)
    if isinstance(x, np.ma.MaskedArray):
        raise UsageError(f"{argument} is a masked array, whose mask would be lost; use filled()")
    if isinstance(x, np.ndarray):
        values = x.view(np.ndarray)
    elif isinstance(x, np.generic):
        return None
    elif hasattr(x, "__dlpack__"):
        if x.__dlpack_device__()[0] != _DLPACK_CPU:
            raise UsageError(f"{argument} is neither in host memory nor on a CUDA device")
        try:
            values = np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            raise UsageError(f"NumPy cannot take {argument} through DLPack: {error}") from None
    else:
        try:
            values = np.asarray(memoryview(x))
        except TypeError:
            return None
    return values, _types.name_of(values.dtype)


def _announce_write(torch: Any, tensor: Any, argument: str) -> None:
    if tensor.is_conj() or tensor.is_neg():
        raise UsageError(f"{argument} is a conjugate or negative view, which cannot be written")
    if not tensor.is_inference():
        # As after any change in place, a backward pass that needs the old values now raises.
        torch.autograd.graph.increment_version(tensor)


def _borrow_tensor(torch: Any, tensor: Any, argument: str, *, writing: bool) -> HostOperand:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
        raise UsageError(
            f"{argument} must be a dense tensor in host memory or on a CUDA device, "
            f"not {tensor.layout} {tensor.dtype} on {tensor.device}"
        )
    if writing:
        _announce_write(torch, tensor, argument)
    try:
        values = tensor.numpy(force=True)
    except TypeError:
        stand_in = getattr(torch, f"int{8 * tensor.element_size()}")
        name = _types.name_of_foreign(str(tensor.dtype).removeprefix("torch."))
        return tensor.detach().resolve_conj().resolve_neg().view(stand_in).numpy(), name
    return values, _types.name_of(values.dtype)


def _from_plain(x: Any, argument: str) -> HostOperand:
    if not isinstance(x, PLAIN):
        raise UsageError(
            f"{argument} must be a NumPy array, a torch tensor, an object with the buffer or "
            f"DLPack protocol, a number or a list, not {type(x).__name__}"
        )
    try:
        values = np.asarray(x)
    except (ValueError, RuntimeError) as error:
        hint = "to pass a list of arrays, use a call such as allreduce_many"
        raise UsageError(f"{argument} is not an array ({hint}): {error}") from None
    return values, _types.name_of(values.dtype)
