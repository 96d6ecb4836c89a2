"""What an elastic loop trains, as bytes that can be compared, saved and handed on."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline import _arguments, _arrays
from paceline._devices import DeviceArray
from paceline._errors import UsageError

Bytes = NDArray[np.uint8]


class State(Protocol):
    format: str
    """Names what `pack` gives, with a version."""

    def layout(self) -> object:
        """What the ranks must share before they can share the rest. Its `repr` is compared."""

    def contents(self) -> Iterator[Bytes]:
        """What is the same on all ranks after each step."""

    def pack(self) -> list[Bytes]: ...

    def unpack(self, packed: Bytes) -> None: ...

    def check_complete(self) -> None:
        """Refuses to go on from a save alone if something is known to be missing from it."""


def as_bytes(x: Any) -> Bytes:
    return np.ascontiguousarray(_arrays.on_host(x)).reshape(-1).view(np.uint8)


def checksum(state: State, step: int) -> int:
    return functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), state.contents(), step)


def pack(state: State, step: int) -> Bytes:
    """The step in 8 bytes, and then the state."""
    return np.concatenate([as_bytes(np.int64(step)), *state.pack()])


def step_of(packed: Bytes) -> int:
    return int(packed[:8].view(np.int64)[0])


def unpack(state: State, packed: Bytes) -> int:
    """Returns the step."""
    state.unpack(packed[8:])
    return step_of(packed)


class Arrays:
    """Arrays that change in place. They are packed one after the other, each in C order."""

    format = "paceline.elastic/1"

    def __init__(self, state: Iterable[Any] | Mapping[Any, Any]) -> None:
        self._state = state if isinstance(state, Mapping) else _arguments.arrays("state", state)

    def check_writable(self) -> None:
        self._targets()

    def check_complete(self) -> None:
        """Nothing shows which other arrays the program has."""

    def _items(self) -> list[tuple[str, Any]]:
        """In an order that is the same on all ranks, which a mapping's own need not be."""
        if isinstance(self._state, Mapping):
            items = ((f"state[{name!r}]", x) for name, x in self._state.items())
            return sorted(items, key=lambda item: item[0])
        return [(f"state[{index}]", x) for index, x in enumerate(self._state)]

    def _targets(self) -> list[tuple[NDArray[Any] | DeviceArray, Callable[[], Any]]]:
        found = [_arrays.writable(x, name) for name, x in self._items()]
        return [(memory, filled) for (memory, _), filled in found]

    def layout(self) -> object:
        operands = [(name, *_arrays.readable(x)) for name, x in self._items()]
        return [(name, element, x.shape) for name, x, element in operands]

    def contents(self) -> Iterator[Bytes]:
        return (as_bytes(x) for _, x in self._items())

    def pack(self) -> list[Bytes]:
        return list(self.contents())

    def unpack(self, packed: Bytes) -> None:
        targets = self._targets()
        ends = list(itertools.accumulate([0, *(memory.nbytes for memory, _ in targets)]))
        if ends[-1] != packed.size:
            raise UsageError(
                f"the saved state has {packed.size} bytes, but this one has {ends[-1]}"
            )
        for (memory, filled), start, end in zip(targets, ends, ends[1:], strict=False):
            _arrays.fill(memory, packed[start:end])
            filled()
