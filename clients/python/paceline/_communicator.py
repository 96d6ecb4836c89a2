"""Communicators and their calls."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from paceline import _arrays, _native, _types
from paceline._errors import UsageError
from paceline._handle import Handle
from paceline._native import Request

if TYPE_CHECKING:
    # A request, and what makes the call's result of its outcome.
    Prepared = tuple[Request, Callable[[_native.Outcome], Any]]

A = TypeVar("A")


def connect(*, timeout: float | None = None) -> Communicator:
    """Joins the job that this process is a rank of. Outside a job, gives a world of one."""
    communicator = _communicator(_native.connect(_seconds(timeout)).wait())
    assert communicator is not None
    return communicator


class Communicator:
    """This rank's place in a group of ranks.

    All ranks make a group's collectives in the same order. Each call takes a `timeout` in seconds.
    A collective also takes a `label` that all ranks must share. With `async_op=True`, a call
    returns a `Handle` at once. A call that returns an array takes `out`, and returns that.
    """

    __module__ = "paceline"

    rank: int
    size: int
    local_rank: int
    """This rank's position in its pod."""
    epoch: int
    """Counts the job's memberships; see `regroup`."""

    def __init__(self, native: _native.Communicator) -> None:
        self._native: _native.Communicator | None = native
        self.rank, self.size, self.local_rank, self.epoch = native.place()

    def __repr__(self) -> str:
        return f"<paceline.Communicator: rank {self.rank} of {self.size}, epoch {self.epoch}>"

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the communicator, once its running calls are done."""
        self._native = None

    @overload
    def allreduce(
        self,
        x: A,
        op: str = ...,
        *,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[False] = ...,
    ) -> A: ...
    @overload
    def allreduce(
        self,
        x: A,
        op: str = ...,
        *,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[A]: ...
    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The reduction of all ranks' `x`, with the same bits on each. `out` may be `x`."""

        def prepare() -> Prepared:
            source, name = _arrays.readable(x), op if type(op) is str else repr(op)
            if out is None:
                result = np.empty(source[0].shape, source[0].dtype)
                request = Request.allreduce(source, (result, source[1]), name)
                return request, lambda _: _arrays.like(x, result)
            target, filled = _arrays.writable(out, "out")
            return Request.allreduce(source, target, name), lambda _: filled()

        return self._call(prepare, label, timeout, async_op)

    @overload
    def broadcast(
        self,
        x: Any,
        *,
        root: int = ...,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[Any]: ...
    @overload
    def broadcast(
        self,
        x: Any,
        *,
        root: int = ...,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: bool = ...,
    ) -> Any: ...
    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fills `x` with the root's, and returns it. Others may pass `None` for a new array."""

        def prepare() -> Prepared:
            index = _integer("root", root)
            source = _arrays.readable(x) if index == self.rank and x is not None else None
            if source and (out is None or out is x):
                return Request.broadcast(source, None, index, self.size), lambda _: x
            target, result = _output(x, "x") if out is None else _output(out, "out")
            return Request.broadcast(source, target, index, self.size), result

        return self._call(prepare, label, timeout, async_op)

    @overload
    def allgather(
        self,
        x: A,
        *,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[False] = ...,
    ) -> A: ...
    @overload
    def allgather(
        self,
        x: A,
        *,
        out: Any = ...,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[A]: ...
    def allgather(
        self,
        x: Any,
        *,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """All ranks' `x`, joined on axis 0 in rank order. Their lengths may differ."""

        def prepare() -> Prepared:
            source = _arrays.readable(x)
            if out is None:
                dtype = source[0].dtype
                return Request.allgather(source, None), lambda o: _arrays.like(x, _new(o, dtype))
            target, result = _output(out, "out")
            return Request.allgather(source, target), result

        return self._call(prepare, label, timeout, async_op)

    @overload
    def barrier(
        self,
        *,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[False] = ...,
    ) -> None: ...
    @overload
    def barrier(
        self, *, label: str | None = ..., timeout: float | None = ..., async_op: Literal[True]
    ) -> Handle[None]: ...
    def barrier(
        self, *, label: str | None = None, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Returns once every rank has called it."""
        return self._call(lambda: (Request.barrier(), lambda _: None), label, timeout, async_op)

    @overload
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = ...,
        timeout: float | None = ...,
        async_op: Literal[False] = ...,
    ) -> None: ...
    @overload
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[None]: ...
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Returns when `x` may be reused, which may be only when it has been received."""

        def prepare() -> Prepared:
            address = _integer("dst", dst), _integer("tag", tag)
            return Request.send(_arrays.readable(x), *address, self.size), lambda _: None

        return self._call(prepare, None, timeout, async_op)

    @overload
    def recv(
        self,
        src: int | None,
        *,
        tag: int = ...,
        out: Any = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[Any]: ...
    @overload
    def recv(
        self,
        src: int | None,
        *,
        tag: int = ...,
        out: Any = ...,
        timeout: float | None = ...,
        async_op: bool = ...,
    ) -> Any: ...
    def recv(
        self,
        src: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The next message with this tag from `src`. For `None`, `(array, sender)` from anyone."""

        def prepare() -> Prepared:
            target, result = _output(out, "out")
            request = Request.recv(target, _optional("src", src), _integer("tag", tag), self.size)
            return request, result if src is not None else lambda o: (result(o), o[1])

        return self._call(prepare, None, timeout, async_op)

    @overload
    def split(
        self,
        color: int | None,
        key: int | None = ...,
        *,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[False] = ...,
    ) -> Communicator | None: ...
    @overload
    def split(
        self,
        color: int | None,
        key: int | None = ...,
        *,
        label: str | None = ...,
        timeout: float | None = ...,
        async_op: Literal[True],
    ) -> Handle[Communicator | None]: ...
    def split(
        self,
        color: int | None,
        key: int | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """A communicator of the ranks with this color, ordered by key and then by rank."""

        def prepare() -> Prepared:
            return Request.split(_optional("color", color), _optional("key", key)), _communicator

        return self._call(prepare, label, timeout, async_op)

    def regroup(self, *, timeout: float | None = None) -> Communicator:
        """The world of a newer epoch, waiting for one if need be. It ends all older communicators.

        Ranks are renumbered in order, so take state from the rank that is furthest on.
        """
        world: Communicator = self._call(
            lambda: (Request.regroup(), _communicator), None, timeout, False
        )
        return world

    def empty(self, shape: int | Sequence[int], dtype: Any = float) -> NDArray[Any]:
        """An array in memory that is shared with the sidecar, so that calls on it copy nothing."""
        given = shape if isinstance(shape, Sequence) else [shape]
        lengths, element = [_integer("shape", length) for length in given], _types.parse(dtype)
        size = math.prod(lengths) * element.itemsize
        if min(lengths, default=0) < 0 or size >= 2**63:
            raise UsageError(f"no array can have the shape {shape}")
        return np.ndarray(lengths, element, self._open().empty(size))

    def _open(self) -> _native.Communicator:
        if self._native is None:
            raise UsageError("the communicator is closed")
        return self._native

    def _call(
        self,
        prepare: Callable[[], Prepared],
        label: str | None,
        timeout: float | None,
        async_op: bool,
    ) -> Any:
        native = self._open()
        try:
            request, finish = prepare()
            if async_op or label is not None or timeout is not None:
                request.configure(_text("label", label), _seconds(timeout), bool(async_op))
        except Exception:
            native.refuse()
            raise
        pending = native.start(request)
        return Handle(pending, finish) if async_op else finish(pending.wait())


def _output(
    out: Any, argument: str
) -> tuple[_arrays.Operand | None, Callable[[_native.Outcome], Any]]:
    if out is None:
        return None, _new
    target, filled = _arrays.writable(out, argument)
    return target, lambda _: filled()


def _new(outcome: _native.Outcome, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    assert outcome[0] is not None
    memory, name, shape = outcome[0]
    return np.ndarray(shape, _types.named(name) if dtype is None else dtype, memory)


def _communicator(outcome: _native.Outcome) -> Communicator | None:
    return None if outcome[2] is None else Communicator(outcome[2])


def _integer(name: str, value: Any) -> int:
    try:
        integer = operator.index(int(value) if isinstance(value, np.bool_) else value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if not -(2**63) <= integer < 2**63:
        raise UsageError(f"{name} must fit in 64 bits, and {integer} does not")
    return integer


def _optional(name: str, value: Any) -> int | None:
    return None if value is None else _integer(name, value)


def _text(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    return value.encode(errors="backslashreplace").decode()


def _seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real):
        raise UsageError(f"timeout must be a number of seconds, not {timeout!r}")
    return float(timeout)
