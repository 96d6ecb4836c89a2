"""Communicators and their calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from paceline import _arrays, _failures, _native, _requests, _types
from paceline._arguments import integer, lengths, method, name, optional, seconds, text, truth
from paceline._errors import Error, UsageError
from paceline._grouping import Grouping
from paceline._handle import Handle
from paceline._native import Request
from paceline._requests import producing

if TYPE_CHECKING:
    from paceline._requests import Prepared


def connect(*, timeout: float | None = None) -> Communicator:
    """Joins the job that this process is a rank of. Outside a job, gives a world of one."""
    return connect_to(None, timeout)


def connect_to(socket: str | None, timeout: float | None) -> Communicator:
    _failures.watch_exit()
    return _world(_native.connect(seconds(timeout), socket).wait())


class Communicator:
    """This rank's place in a group of ranks.

    All ranks make a group's collectives in the same order. Each call takes a `timeout` in seconds.
    A collective also takes a `label` that all ranks must share. With `async_op=True`, a call
    returns a `Handle` at once. A call that returns an array takes `out`, and returns that.
    A *block* is this rank's part of axis 0, as `numpy.array_split` cuts it.
    """

    __module__ = "paceline"

    rank: int
    size: int
    local_rank: int
    """This rank's position in its pod."""
    epoch: int
    """Counts the job's memberships; see `regroup`."""
    joiners: int
    """The pods that wait for a `regroup`, as the last `agree` found."""
    _handle_type: type[Handle[Any]] = Handle

    def __init__(self, native: _native.Communicator) -> None:
        self._native: _native.Communicator | None = native
        self.rank, self.size, self.local_rank, self.epoch = native.place()
        self.joiners, self._is_world = 0, False

    def __repr__(self) -> str:
        return f"<paceline.Communicator: rank {self.rank} of {self.size}, epoch {self.epoch}>"

    @property
    def zone(self) -> str | None:
        """The name of this pod's zone, if it has one."""
        made = self._open().start(_native.zone()).wait()[0]
        return (_requests.new_array(made[0]).tobytes().decode() if made else "") or None

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the communicator, once its running calls are done."""
        self._native = None

    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        compress: str | None = None,
        residual: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The reduction of all ranks' `x`, with the same bits on each. `out` may be `x`."""

        def prepare() -> Prepared:
            prepared = _requests.allreduce(x, out, method(op, reproducible, compress))
            return _requests.with_residual(prepared, residual)

        return self._call(prepare, label, timeout, async_op)

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        reproducible: bool = False,
        compress: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The reduction at the root, and `None` elsewhere."""

        def prepare() -> Prepared:
            at, how = integer("root", root), method(op, reproducible, compress)
            target = out if at == self.rank else None
            return producing(x, target, Request.reduce, how, at, (self.rank, self.size))

        return self._call(prepare, label, timeout, async_op)

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        compress: str | None = None,
        residual: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's block of the reduction."""

        def prepare() -> Prepared:
            how = method(op, reproducible, compress)
            prepared = producing(x, out, Request.reduce, how, None, (self.rank, self.size))
            return _requests.with_residual(prepared, residual)

        return self._call(prepare, label, timeout, async_op)

    def allreduce_many(
        self,
        xs: Iterable[Any],
        op: str = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        compress: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """`allreduce` of each array, fused. `out` is a list too, and may be `xs`."""

        def prepare() -> Prepared:
            return _requests.reduce_many(xs, out, method(op, reproducible, compress), None)

        return self._call(prepare, label, timeout, async_op)

    def reduce_scatter_many(
        self,
        xs: Iterable[Any],
        op: str = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        compress: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """`reduce_scatter` of each array, fused."""

        def prepare() -> Prepared:
            how = method(op, reproducible, compress)
            return _requests.reduce_many(xs, out, how, (self.rank, self.size))

        return self._call(prepare, label, timeout, async_op)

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
            return _requests.broadcast(x, out, integer("root", root), (self.rank, self.size))

        return self._call(prepare, label, timeout, async_op)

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
        return self._call(lambda: producing(x, out, Request.allgather), label, timeout, async_op)

    def allgather_many(
        self,
        xs: Iterable[Any],
        *,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """`allgather` of each array, fused."""
        return self._call(lambda: _requests.allgather_many(xs, out), label, timeout, async_op)

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """What `allgather` gives, at the root, and `None` elsewhere."""

        def prepare() -> Prepared:
            at = integer("root", root)
            return producing(x, out if at == self.rank else None, Request.gather, at, self.size)

        return self._call(prepare, label, timeout, async_op)

    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's block of the root's `x`. Other ranks pass `None`."""

        def prepare() -> Prepared:
            return _requests.scatter(x, out, integer("root", root), (self.rank, self.size))

        return self._call(prepare, label, timeout, async_op)

    def alltoall(
        self,
        x: Any,
        *,
        counts: Iterable[int] | None = None,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends `counts[i]` rows to rank i, or else equal parts. Returns the rows received."""

        def prepare() -> Prepared:
            rows = None if counts is None else lengths("counts", counts)
            return producing(x, out, Request.alltoall, rows)

        return self._call(prepare, label, timeout, async_op)

    def redistribute(
        self,
        x: Any,
        from_axis: int,
        to_axis: int,
        *,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """An array that is sharded on one axis, as blocks of another or of the same.

        Shards may have any lengths. If the ranks give `out`, those arrays' lengths are used.
        """

        def prepare() -> Prepared:
            axes = integer("from_axis", from_axis), integer("to_axis", to_axis)
            return producing(x, out, Request.redistribute, *axes)

        return self._call(prepare, label, timeout, async_op)

    def reshape(
        self,
        x: Any,
        shape: int | Sequence[int],
        *,
        out: Any = None,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """An array that is sharded on axis 0, as blocks of the global `shape`, in C order."""

        def prepare() -> Prepared:
            return producing(x, out, Request.reshape, lengths("shape", shape, least=-1))

        return self._call(prepare, label, timeout, async_op)

    def barrier(
        self, *, label: str | None = None, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Returns once every rank has called it."""
        return self._call(lambda: (Request.barrier(), lambda _: None), label, timeout, async_op)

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
            address = integer("dst", dst), integer("tag", tag)
            return Request.send(_arrays.readable(x), *address, self.size), lambda _: None

        return self._call(prepare, None, timeout, async_op)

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
            return _requests.recv(out, optional("src", src), integer("tag", tag), self.size)

        return self._call(prepare, None, timeout, async_op, owed=False)

    def sendrecv(
        self,
        x: Any,
        dst: int,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """`send` and `recv` at once. `out` may be `x`."""

        def prepare() -> Prepared:
            address = integer("dst", dst), integer("src", src), integer("tag", tag)
            return producing(x, out, Request.sendrecv, *address, self.size)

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
            return Request.split(optional("color", color), optional("key", key)), _communicator

        return self._call(prepare, label, timeout, async_op)

    def group(self, name_or_grouping: str | Grouping) -> Communicator:
        """This rank's communicator in a named or given grouping. It waits for nobody."""
        if isinstance(name_or_grouping, Grouping):
            return Communicator(self._open().group(name_or_grouping._native))
        if isinstance(name_or_grouping, str):
            return Communicator(self._open().named_group(name_or_grouping))
        raise UsageError(f"group takes a name or a Grouping, not {name_or_grouping!r}")

    def agree(
        self,
        flag: bool,
        *,
        label: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """True only if every rank passed true. It also sets `joiners`.

        Ranks that get an answer all get the same one.
        """

        def finish(outcome: _native.Outcome) -> bool:
            assert outcome[3] is not None
            agreed, self.joiners = outcome[3]
            return agreed

        def prepare() -> Prepared:
            return Request.agree(truth("flag", flag)), finish

        return self._call(prepare, label, timeout, async_op)

    def save(self, key: str, x: Any) -> None:
        """Keeps a copy of `x` in the sidecar, for this pod and local rank. It outlives the process.

        A save is whole or absent: until it has finished, `load` gives what was there before.
        """
        self._open().start(Request.save(name("key", key), _arrays.readable(x))).wait()

    def load(self, key: str, *, out: Any = None) -> Any:
        """The array that this pod and local rank saved under `key`, or `None`."""
        request, finish = _requests.load(name("key", key), out)
        return finish(self._open().start(request).wait())

    def regroup(self, *, timeout: float | None = None) -> Communicator:
        """The world of a newer epoch, waiting for one if need be. It ends all older communicators.

        Ranks are renumbered in order, so take state from the rank that is furthest on.
        """
        world: Communicator = self._call(lambda: (Request.regroup(), _world), None, timeout, False)
        return world

    def empty(self, shape: int | Sequence[int], dtype: Any = float) -> NDArray[Any]:
        """An array in memory that is shared with the sidecar, so that calls on it copy nothing."""
        axes, element = lengths("shape", shape), _types.parse(dtype)
        size = math.prod(axes) * element.itemsize
        if size >= 2**63:
            raise UsageError(f"no array can have the shape {shape}")
        return np.ndarray(axes, element, self._open().empty(size))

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
        owed: bool = True,
    ) -> Any:
        native = self._open()
        try:
            request, finish = prepare()
            if async_op or label is not None or timeout is not None:
                request.configure(text("label", label), seconds(timeout), bool(async_op))
        except BaseException:
            native.refuse()
            raise
        try:
            pending = native.start(request)
            if async_op:
                return self._handle_type(pending, finish, self.epoch, owed)
            return finish(pending.wait())
        except Error as error:
            _failures.note_raised(error, self.epoch)
            raise


def form(comm: Communicator, ranks: list[int], token: int) -> Communicator:
    """A group of these ranks, which none of them may use before it knows that all have made it."""
    group = _communicator(comm._open().start(Request.form(ranks, token)).wait())
    assert group is not None
    return group


def _communicator(outcome: _native.Outcome) -> Communicator | None:
    return None if outcome[2] is None else Communicator(outcome[2])


def _world(outcome: _native.Outcome) -> Communicator:
    world = _communicator(outcome)
    assert world is not None
    world._is_world = True
    return world
