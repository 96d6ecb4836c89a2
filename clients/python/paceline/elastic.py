"""Makes a data-parallel training loop survive pods that fail, leave and join.

>>> training = paceline.elastic.Training([weights, velocity])
>>> for gradient in training.steps(compute_gradient, until=10_000):
...     update(weights, velocity, gradient)

A step has two halves. `compute` makes the step's calls and leaves the state alone, so it can be
tried again. The loop's body changes the state and makes no call, and runs only once all ranks have
computed. So every rank always holds the whole state of some step.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from paceline import _arguments
from paceline._communicator import Communicator, connect
from paceline._errors import PeerLostError, StallError, UsageError
from paceline._state import Arrays, Bytes, State, as_bytes

__all__ = ["DataParallel", "Training"]

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LOSSES = PeerLostError, StallError
_SAME = "is some state, such as the optimizer's, not given to Training?"
# A program may train several times, as for folds. Each has its own save, and meets no other.
_numbers = itertools.count(1)


def _positive(name: str, value: Any) -> int:
    if (number := _arguments.integer(name, value)) < 1:
        raise UsageError(f"{name} must be at least 1, not {number}")
    return number


def _check_functions(compute: Any, accept: Any) -> None:
    if not callable(compute) or not (accept is None or callable(accept)):
        raise UsageError(f"compute and accept must be functions, not {compute!r} and {accept!r}")


class Training:
    """Keeps `state`, arrays that are the same on all ranks, whole through changes of the world.

    `state` is a list or a mapping of arrays, which must be changed in place. At the start all ranks
    get those of rank 0. With `save_every`, the sidecar keeps a copy of every so many steps, for a
    job whose ranks all restart. After `attempts` losses in a row with no step, the last is raised.
    With `check`, the ranks compare their states soon after each regroup, and at the end.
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
        check: bool = True,
    ) -> None:
        arrays = Arrays(state)
        arrays.check_writable()
        self._begin(arrays, comm, save_every, attempts, check)

    def _begin(
        self,
        state: State,
        comm: Communicator | None,
        save_every: int | None,
        attempts: int,
        check: bool,
    ) -> None:
        self._state = state
        self._save_every = None if save_every is None else _positive("save_every", save_every)
        self._attempts, self._checks = (
            _positive("attempts", attempts),
            _arguments.truth("check", check),
        )
        if comm is not None and not (isinstance(comm, Communicator) and comm._is_world):
            raise UsageError(f"comm must be what connect() or regroup() gave, not {comm!r}")
        self.comm, self.step, self._number = comm or connect(), 0, next(_numbers)
        self._has_state = self._is_level = False
        self._levelled_at, self._key = 0, f"{state.format}/{self._number}"
        if self._save_every and (saved := self.comm.load(self._key)) is not None:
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
        skip that step. A step counts once it is yielded, even if the loop's body then raises.
        """
        _check_functions(compute, accept)
        return self._steps(compute, until, accept)

    def _steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None,
        accept: Callable[[T], bool] | None,
    ) -> Generator[T, None, None]:
        until = _arguments.optional("until", until)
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
            if self._save_every and (self.step % self._save_every == 0 or self.step == until):
                self.comm.save(self._key, self._pack())

    def _attempt(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None,
        accept: Callable[[T], bool] | None,
    ) -> tuple[T, bool] | None:
        if not self._is_level:
            self._level()
        is_over = until is not None and self.step >= until
        # State that was left out, such as an optimizer's, shows within two steps of a new rank.
        if self._checks and (is_over or self.step == self._levelled_at + 2):
            self.comm.barrier(label=f"state with CRC {self._checksum():08x}; {_SAME}")
        if is_over:
            # A rank whose last agree failed still needs the final state from the others.
            self.comm.barrier(label="the end of training")
            return None
        result = compute(self.comm, self.step)
        vote = accept is None or _arguments.truth("the result of accept", accept(result))
        return result, self.comm.agree(vote, label=f"step {self.step}")

    def _retry(self, attempt: Callable[[], T], until: int | None) -> T | None:
        regroups = self.comm.joiners > 0 and (until is None or self.step < until)
        for losses in itertools.count(1):
            try:
                if regroups:
                    self.comm, self._is_level = self.comm.regroup(), False
                    regroups = False
                return attempt()
            except _LOSSES as error:
                # There is no next epoch. After a timeout there may be, without the ranks it names.
                is_final = regroups and isinstance(error, PeerLostError)
                if is_final and until is not None and self.step >= until:
                    break  # The others have passed the last barrier and gone.
                if is_final or losses >= self._attempts:
                    raise
                _log.warning("paceline: regrouping in step %d: %s", self.step, error)
                regroups = True
        return None

    def _level(self) -> None:
        """Gives the state of the rank that is furthest on to the ranks that lack it."""
        comm = self.comm
        crc = zlib.crc32(repr(self._state.layout()).encode())
        label = f"training {self._number}, of names, types and shapes with CRC {crc:08x}"
        steps = comm.allgather(self.step if self._has_state else -1, label=label)
        root = int(steps.argmax())
        behind = (steps < steps[root]) | (steps < 0)
        behind[root] = False
        if behind.any():
            takes_part = comm.rank == root or behind[comm.rank]
            if group := comm.split(0 if takes_part else None, key=comm.rank != root):
                with group:
                    # Into a copy: a rank that lost its own state halfway could not pass it on.
                    own = self._pack() if comm.rank == root else None
                    packed = group.broadcast(own, label="state")
                if comm.rank != root:
                    self._unpack(packed)
        self._has_state, self._is_level, self._levelled_at = True, True, self.step

    def _checksum(self) -> int:
        parts = self._state.contents()
        return functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), parts, self.step)

    def _pack(self) -> Bytes:
        """The step in 8 bytes, and then the state."""
        return np.concatenate([as_bytes(np.int64(self.step)), *self._state.pack()])

    def _unpack(self, packed: Bytes) -> None:
        self._state.unpack(packed[8:])
        self.step, self._has_state = int(packed[:8].view(np.int64)[0]), True


class DataParallel(Training):
    """`Training` for a torch model, in place of `DistributedDataParallel`.

    `others` are its optimizer and whatever else has a `state_dict`, such as a scheduler.

    >>> training = paceline.elastic.DataParallel(model, optimizer)
    >>> for loss in training.steps(forward_and_backward, until=10_000):
    ...     optimizer.step()
    """

    def __init__(
        self,
        model: Any,
        *others: Any,
        comm: Communicator | None = None,
        save_every: int | None = None,
        attempts: int = 20,
        check: bool = True,
    ) -> None:
        from paceline._torch.replica import Replica

        self._replica = Replica(model, others)
        self._begin(self._replica, comm, save_every, attempts, check)

    def steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None = None,
        *,
        accept: Callable[[T], bool] | None = None,
    ) -> Iterator[T]:
        """As `Training.steps`, where `compute` runs this rank's forward and backward passes.

        It starts with no gradients. The loop's body finds their mean over the ranks, and the
        buffers of rank 0.
        """
        _check_functions(compute, accept)
        replica = self._replica

        def attempt(comm: Communicator, step: int) -> tuple[T, Bytes]:
            # A forward pass changes buffers, which must wait until the step is agreed.
            before = replica.buffers()
            try:
                replica.clear_gradients()
                result, after = compute(comm, step), replica.buffers()
            finally:
                replica.set_buffers(before)
            replica.average_gradients(comm)
            return result, comm.broadcast(after, label="buffers") if after.size else after

        def accepts(attempted: tuple[T, Bytes]) -> bool:
            return accept is None or accept(attempted[0])

        with contextlib.closing(self._steps(attempt, until, accepts)) as attempts:
            for result, buffers in attempts:
                replica.set_buffers(buffers)
                yield result
