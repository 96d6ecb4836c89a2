"""Makes a data-parallel training loop survive pods that fail, leave and join.

>>> training = paceline.elastic.Training([weights, velocity])
>>> for gradient in training.steps(compute_gradient, until=10_000):
...     update(weights, velocity, gradient)

A step has two halves. `compute` makes the step's calls and leaves the state alone, so it can be
tried again. The loop's body changes the state and makes no call, and runs only once all ranks have
computed. So every rank always holds the whole state of some step.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline import _arguments, _arrays
from paceline._communicator import Communicator, connect
from paceline._errors import PeerLostError, StallError, UsageError

__all__ = ["Training"]

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LOSSES = PeerLostError, StallError
# The key's number is the format's version: the step in 8 bytes, then each array in C order.
_KEY = "paceline.elastic/1"


class Training:
    """Keeps `state`, arrays that are the same on all ranks, whole through changes of the world.

    `state` is a list or a mapping of arrays, which must be changed in place. At the start all ranks
    get those of rank 0. With `save_every`, the sidecar keeps a copy of every so many steps, for a
    job whose ranks all restart. After `attempts` losses in a row with no step, the last is raised.
    """

    comm: Communicator
    """The current world. Its `rank` and `size` can change from one step to the next."""
    step: int
    """The number of steps that the state has behind it."""

    def __init__(
        self,
        state: Iterable[Any] | Mapping[Any, Any],
        comm: Communicator | None = None,
        *,
        save_every: int | None = None,
        attempts: int = 20,
    ) -> None:
        self._state = state if isinstance(state, Mapping) else _arguments.arrays("state", state)
        self._save_every = _arguments.optional("save_every", save_every)
        self._attempts = _arguments.integer("attempts", attempts)
        self._targets()
        self.comm, self.step = comm or connect(), 0
        self._has_state = self._is_level = False
        if self._save_every and (saved := self.comm.load(_KEY)) is not None:
            self._unpack(saved)

    def steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None = None,
        *,
        accept: Callable[[T], bool] | None = None,
    ) -> Iterator[T]:
        """Yields `compute(comm, step)` for each step below `until`, once all ranks have it.

        If `accept` refuses the result on any rank, as for a gradient that overflowed, all ranks
        skip that step.
        """
        while True:
            done = self._retry(lambda: self._attempt(compute, until, accept), until)
            if done is None:
                return
            result, accepted = done
            try:
                if accepted:
                    yield result
            finally:
                self.step += 1
            if self._save_every and self.step % self._save_every == 0:
                self.comm.save(_KEY, self._pack())

    def _attempt(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None,
        accept: Callable[[T], bool] | None,
    ) -> tuple[T, bool] | None:
        if not self._is_level:
            self._level()
        if until is not None and self.step >= until:
            # A rank whose last agree failed still needs the final state from the others.
            self.comm.barrier(label="the end of training")
            return None
        result = compute(self.comm, self.step)
        vote = accept is None or accept(result)
        return result, self.comm.agree(vote, label=f"step {self.step}")

    def _retry(self, attempt: Callable[[], T], until: int | None) -> T | None:
        regroups = self.comm.joiners > 0 and (until is None or self.step < until)
        for losses in itertools.count(1):
            if regroups:
                try:
                    self.comm, self._is_level = self.comm.regroup(), False
                except PeerLostError:
                    # The others have passed the last barrier and gone.
                    if until is not None and self.step >= until:
                        break
                    raise
            try:
                return attempt()
            except _LOSSES as error:
                if losses >= self._attempts:
                    raise
                _log.warning("paceline: regrouping in step %d: %s", self.step, error)
                regroups = True
        return None

    def _level(self) -> None:
        """Gives the state of the rank that is furthest on to the ranks that lack it."""
        comm = self.comm
        steps = comm.allgather(self.step if self._has_state else -1, label="steps")
        root = int(steps.argmax())
        behind = (steps < steps[root]) | (steps < 0)
        behind[root] = False
        if behind.any():
            takes_part = comm.rank == root or behind[comm.rank]
            if group := comm.split(0 if takes_part else None, key=comm.rank != root):
                with group:
                    # Into a copy: a rank that lost its own state halfway could not pass it on.
                    packed = group.broadcast(self._pack(), label="state")
                if comm.rank != root:
                    self._unpack(packed)
        self._has_state = self._is_level = True

    def _targets(self) -> list[tuple[NDArray[Any], Callable[[], Any]]]:
        state = self._state
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        found = [_arrays.writable(x, f"state[{name!r}]") for name, x in items]
        return [(memory, filled) for (memory, _), filled in found]

    def _pack(self) -> NDArray[np.uint8]:
        state = self._state.values() if isinstance(self._state, Mapping) else self._state
        parts = [np.array(self.step, np.int64), *(_arrays.readable(x)[0] for x in state)]
        return np.concatenate([np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in parts])

    def _unpack(self, packed: NDArray[np.uint8]) -> None:
        targets = self._targets()
        ends = list(itertools.accumulate([8, *(memory.nbytes for memory, _ in targets)]))
        if ends[-1] != packed.size:
            raise UsageError(
                f"the saved state has {packed.size - 8} bytes, but this one has {ends[-1] - 8}"
            )
        for (memory, filled), start, end in zip(targets, ends, ends[1:], strict=False):
            memory[...] = packed[start:end].view(memory.dtype).reshape(memory.shape)
            filled()
        self.step, self._has_state = int(packed[:8].view(np.int64)[0]), True
