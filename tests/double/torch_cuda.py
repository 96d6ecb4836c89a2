"""Just enough of torch's CUDA side for the backend's Python code to run on the double.

A `Tensor` has its memory and its streams in the double. As in torch's allocator, that memory is
used again once it has been freed, in the order of the stream that it was made on and of those that
`record_stream` has named. A plain copy is enqueued. Any other work waits for the current stream
and is then done by the host.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref

import torch
from gpus import double

DEVICE_BIT = 1 << 62
_VIEWS = {"__get__", "__getitem__", "__len__", "view", "reshape", "detach", "split", "t", "size"}
_VIEWS |= {"numel", "dim", "stride", "element_size", "resolve_conj", "resolve_neg"}
_here = threading.local()
_empty = torch.empty
# By address, the stream that each live block was made on, and then those that have been recorded.
_blocks = {}


def device():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


class Event:
    def __init__(self, stream):
        self.device, self.point = stream.device, double().double_record(stream.cuda_stream)


class Stream:
    def __init__(self, _device=None):
        self.device, self.cuda_stream = device(), double().double_stream()

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        double().double_wait(self.cuda_stream, event.point)

    def synchronize(self):
        double().double_synchronize(self.cuda_stream)

    def query(self):
        return bool(double().double_is_idle(self.cuda_stream))


def current_stream(_device=None):
    if not hasattr(_here, "stream"):
        _here.stream = Stream()
    return _here.stream


@contextlib.contextmanager
def stream(inner):
    outer, _here.stream = current_stream(), inner
    try:
        yield
    finally:
        _here.stream = outer


def _free(address, size):
    own, *others = _blocks.pop(address)
    spoiler = Stream() if others else own
    for user in (own, *others) if others else ():
        spoiler.wait_event(Event(user))
    double().double_spoil(spoiler.cuda_stream, address, size)


def _allocate(shape, dtype):
    size = _empty(shape, dtype=dtype, device="meta").nbytes
    address = double().double_allocate(size + 16) & ~DEVICE_BIT
    memory = (ctypes.c_char * (size + 16)).from_address(address)
    _blocks[address] = [current_stream()]
    weakref.finalize(memory, _free, address, size).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)[:size].view(dtype).view(shape)


def _place(result):
    if isinstance(result, tuple | list) and not isinstance(result, torch.Size):
        return type(result)(map(_place, result))
    if type(result) is not torch.Tensor:
        return result
    if result.untyped_storage().data_ptr() not in _blocks:
        result = _allocate(result.shape, result.dtype).copy_(result)
    return result.as_subclass(Tensor)


class Tensor(torch.Tensor):
    is_cuda = True
    device = property(lambda self: device())

    def data_ptr(self):
        return super().data_ptr() | DEVICE_BIT

    def home(self):
        """The stream that its memory was allocated on."""
        return _blocks[self.untyped_storage().data_ptr()][0]

    def record_stream(self, other):
        _blocks[self.untyped_storage().data_ptr()].append(other)

    def new_empty(self, shape):
        return empty(shape, dtype=self.dtype, device=self.device)

    def contiguous(self):
        return self if self.is_contiguous() else self.clone(memory_format=torch.contiguous_format)

    def copy_(self, other):
        if not (self.is_contiguous() and other.is_contiguous() and self.dtype == other.dtype):
            return super().copy_(other)
        at = current_stream().cuda_stream
        double().double_copy(at, self.data_ptr(), other.data_ptr(), self.nbytes)
        return self

    @classmethod
    def __torch_function__(cls, function, _types, arguments=(), options=None):
        name = function.__name__
        with torch._C.DisableTorchFunctionSubclass():
            call = functools.partial(function, *arguments, **(options or {}))
            is_free = name.startswith("is_") or name in {*_VIEWS, "data_ptr", "untyped_storage"}
            if not is_free or (name == "reshape" and not arguments[0].is_contiguous()):
                current_stream().synchronize()
            if name == "cpu":
                return arguments[0].as_subclass(torch.Tensor).clone()
            return _place(call())


def empty(*shape, dtype=None, device=None, **options):
    if getattr(device, "type", None) != "cuda":
        return _empty(*shape, dtype=dtype, device=device, **options)
    return _allocate(_empty(*shape, device="meta").shape, dtype).as_subclass(Tensor)


def to_gpu(values):
    """The values arrive late, on the current stream, as after a slow kernel."""
    early = _place(values.contiguous())
    double().double_kernel(current_stream().cuda_stream, 3000)
    return early.new_empty(early.shape).copy_(early)


def install():
    future = torch.futures.Future.__init__
    torch.futures.Future.__init__ = lambda self, devices=None: future(self)
    torch.empty, torch.cuda.Stream, torch.cuda.stream = empty, Stream, stream
    torch.cuda.current_stream, torch.cuda.set_device = current_stream, lambda _: None
