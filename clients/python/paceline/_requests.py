"""For each call, the request that its arguments make, and the result that its outcome makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from paceline import _arguments, _arrays, _native, _types
from paceline._arrays import PLAIN, Operand, in_place, like, new_like, readable, writable
from paceline._errors import UsageError
from paceline._native import Request

Method = tuple[str, bool, str | None]
Place = tuple[int, int]
"""This rank, and the group's size."""

if TYPE_CHECKING:
    Finish = Callable[[_native.Outcome], Any]
    Prepared = tuple[Request, Finish]


def new_array(made: _native.NewArray) -> NDArray[Any]:
    memory, name, shape = made
    return np.ndarray(shape, _types.named(name), cast("NDArray[Any]", memory))


def _new(made: _native.NewArray, x: Any = None, source: Operand | None = None) -> Any:
    """Of the kind of `x`, if the result has its type."""
    memory, name, shape = made
    if not source or name != source[1]:
        return new_array(made)
    if isinstance(source[0], np.ndarray):
        return like(x, np.ndarray(shape, source[0].dtype, cast("NDArray[Any]", memory)))
    (target, _), filled = new_like(x, source, shape)
    if isinstance(memory, np.ndarray):
        _arrays.fill(target, memory)
    else:
        memory.copy_to(target)
    return filled()


def _output(
    out: Any, x: Any = None, source: Operand | None = None
) -> tuple[Operand | None, Finish]:
    """Where a result goes: to `out`, or to a new array, of the kind of `x` if there is one."""
    if out is not None:
        target, filled = writable(out, "out")
        return target, lambda _: filled()

    def finish(outcome: _native.Outcome) -> Any:
        return _new(outcome[0][0], x, source) if outcome[0] else None

    return None, finish


def producing(x: Any, out: Any, make: Callable[..., Request], *arguments: Any) -> Prepared:
    """A call of the form `make(x, out, *arguments)`, whose result may be of any size."""
    source = readable(x)
    target, finish = _output(out, x, source)
    return make(source, target, *arguments), finish


def allreduce(x: Any, out: Any, method: Method) -> Prepared:
    if out is x and (own := in_place(x)):
        return Request.allreduce(own, own, method), lambda _: x
    source = readable(x)
    target, filled = new_like(x, source, source[0].shape) if out is None else writable(out, "out")
    return Request.allreduce(source, target, method), lambda _: filled()


def with_residual(prepared: Prepared, residual: Any) -> Prepared:
    if residual is not None:
        if (own := in_place(residual)) is None:
            raise UsageError("residual must be an array of float32 from empty()")
        prepared[0].set_residual(own)
    return prepared


def _inputs(xs: Any) -> tuple[list[Any], list[Operand]]:
    given = _arguments.arrays("xs", xs)
    return given, [
        readable(x) if type(x) is np.ndarray else readable(x, f"xs[{at}]")
        for at, x in enumerate(given)
    ]


def _outputs(out: Any) -> tuple[list[Operand], Finish]:
    given = _arguments.arrays("out", out)
    result = out if isinstance(out, list | tuple) else given
    # Lists can be long, so the usual case gets by without a closure for each array.
    if all(type(x) is np.ndarray and x.dtype.isnative and x.flags.writeable for x in given):
        return [(x, _types.name_of(x.dtype)) for x in given], lambda _: result
    pairs = [writable(each, f"out[{at}]") for at, each in enumerate(given)]

    def finish(_: _native.Outcome) -> Any:
        for _target, filled in pairs:
            filled()
        return result

    return [target for target, _ in pairs], finish


def reduce_many(xs: Any, out: Any, method: Method, scatter: Place | None) -> Prepared:
    given, sources = _inputs(xs)
    if out is not None:
        targets, finish = _outputs(out)
        return Request.reduce_many(sources, targets, method, bool(scatter)), finish
    pairs = [
        new_like(x, source, _shape(source[0].shape, scatter))
        for x, source in zip(given, sources, strict=True)
    ]
    request = Request.reduce_many(sources, [target for target, _ in pairs], method, bool(scatter))
    return request, lambda _: [filled() for _target, filled in pairs]


def _shape(shape: tuple[int, ...], scatter: Place | None) -> tuple[int, ...]:
    if not scatter:
        return shape
    rows, longer = divmod(shape[0] if shape else 1, scatter[1])
    return rows + (scatter[0] < longer), *shape[1:]


def allgather_many(xs: Any, out: Any) -> Prepared:
    given, sources = _inputs(xs)
    if out is not None:
        targets, filled = _outputs(out)
        return Request.allgather_many(sources, targets), filled

    def finish(outcome: _native.Outcome) -> Any:
        triples = zip(given, sources, outcome[0], strict=True)
        return [_new(made, x, source) for x, source, made in triples]

    return Request.allgather_many(sources, None), finish


def broadcast(x: Any, out: Any, root: int, place: Place) -> Prepared:
    if isinstance(x, PLAIN):
        x = readable(x)[0]
    source = readable(x) if root == place[0] and x is not None else None
    if source and (out is None or out is x):
        return Request.broadcast(source, None, root, place[1]), lambda _: x
    if out is None and x is not None:
        filled_in_place, filled = writable(x, "x")
        return Request.broadcast(None, filled_in_place, root, place[1]), lambda _: filled()
    target, finish = _output(out)
    return Request.broadcast(source, target, root, place[1]), finish


def scatter(x: Any, out: Any, root: int, place: Place) -> Prepared:
    source = readable(x) if root == place[0] and x is not None else None
    target, finish = _output(out, x, source)
    return Request.scatter(source, target, root, place[1]), finish


def recv(out: Any, src: int | None, tag: int, size: int) -> Prepared:
    target, finish = _output(out)
    request = Request.recv(target, src, tag, size)
    return request, finish if src is not None else lambda outcome: (finish(outcome), outcome[1])


def load(key: str, out: Any) -> Prepared:
    target, finish = _output(out)
    return Request.load(key, target), lambda outcome: finish(outcome) if outcome[4] else None
