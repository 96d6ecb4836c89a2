"""What the ranks of an elastic loop tell each other after each step's body.

Each rank says whether it got to the end of the body and whether it has time to spare, and now and
then adds its state's checksum. The call runs beside the next step, on a group of its own. A rank
makes it however it leaves the body, so waiting for it cannot deadlock.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paceline import _failures
from paceline._communicator import Communicator
from paceline._errors import MismatchError, PeerLostError, StallError, name_ranks

_log = logging.getLogger("paceline.elastic")

# The low 32 bits are the checksum.
_HAS_CHECKSUM, _INTERRUPTED, _HAS_TIME = (1 << bit for bit in (32, 33, 34))


class Budget:
    """The time for checksums and saves: a share of all time, and a little in advance."""

    SHARE = 0.02
    ADVANCE_SECONDS = 0.05

    def __init__(self) -> None:
        self._paid_off_at = -math.inf
        self._costs: dict[str, float] = {}

    @contextlib.contextmanager
    def spending(self, on: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._costs[on] = cost = time.monotonic() - start
        earliest = start - self.ADVANCE_SECONDS / self.SHARE
        self._paid_off_at = max(self._paid_off_at, earliest) + cost / self.SHARE

    def has_time(self, after: str | None) -> bool:
        """`after` names something that is about to be done again."""
        planned = self._costs.get(after, math.inf) if after else 0
        earliest = (now := time.monotonic()) - self.ADVANCE_SECONDS / self.SHARE
        return max(self._paid_off_at, earliest) + planned / self.SHARE <= now


@dataclass(frozen=True)
class Finding:
    any_interrupted: bool
    """Some rank left the body early, by `break` or by an exception."""
    needs_repair: bool
    """Others did not, so that rank's state may be torn and theirs is whole."""
    all_have_time: bool


class Comparison:
    def __init__(
        self,
        group: Communicator,
        step: int,
        checksum: int | None,
        *,
        interrupted: bool,
        has_time: bool,
    ) -> None:
        word = 0 if checksum is None else checksum | _HAS_CHECKSUM
        word |= interrupted * _INTERRUPTED | has_time * _HAS_TIME
        self._step, self._epoch = step, group.epoch
        self._call = group.allgather(np.int64(word), label=f"after {step} steps", async_op=True)
        if interrupted:
            for other in [other for other in _unattended if other._call.done()]:
                other._report()
            _unattended.append(self)

    def wait(self, will_repair: bool) -> Finding:
        """Raises `MismatchError` if the states differ and no rank is known to be right."""
        if was_unattended := self in _unattended:
            _unattended.remove(self)
        finding = self._judge(must_match=False)
        if was_unattended and finding.needs_repair and not will_repair:
            _unattended.append(self)
        return finding

    def _judge(self, must_match: bool) -> Finding:
        words = self._call.wait()
        interrupted = words & _INTERRUPTED != 0
        checksums = (words & 0xFFFFFFFF).tolist() if (words & _HAS_CHECKSUM).all() else []
        is_split = bool(interrupted.any() and not interrupted.all())
        if len(set(checksums)) > 1 and (must_match or not is_split):
            raise self._mismatch(checksums, interrupted.tolist())
        return Finding(
            any_interrupted=bool(interrupted.any()),
            needs_repair=is_split and len(set(checksums)) != 1,
            all_have_time=bool((words & _HAS_TIME).all()),
        )

    def _mismatch(self, checksums: list[int], interrupted: list[bool]) -> MismatchError:
        whole = [crc for crc, left in zip(checksums, interrupted, strict=True) if not left]
        [(usual, _)] = Counter(whole or checksums).most_common(1)
        ranks = [rank for rank, crc in enumerate(checksums) if crc != usual]
        hint = "is some state, such as an optimizer's or a scheduler's, not given to Training?"
        if any(interrupted):
            hint += " Or did the loop's body raise an exception halfway?"
        who = name_ranks(ranks[:16]) + " and more" * (len(ranks) > 16)
        detail = f"after {self._step} steps, the state of {who} differs from the others'; {hint}"
        return MismatchError(detail, ranks)

    def _report(self) -> None:
        """The program has left the loop and not asked again, so nothing can be raised to it."""
        _unattended.remove(self)
        try:
            self._judge(must_match=True)
        except MismatchError as error:
            _failures.Failure(error, self._epoch, "the comparison at the end of a training loop")
        except (PeerLostError, StallError) as error:
            _log.warning("paceline: the ranks' final states could not be compared: %s", error)


_unattended: list[Comparison] = []


def _report_all() -> None:
    while _unattended:
        _unattended[0]._report()


_failures.before_exit(_report_all)
os.register_at_fork(after_in_child=_unattended.clear)
