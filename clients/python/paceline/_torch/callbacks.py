"""Puts the collectives that callbacks of futures make into one order on all ranks.

Collectives are matched by their order, and a callback runs whenever its future completes. The
order that all ranks share is the program's: a callback's collectives count as made at the moment
when the callback was attached. Each attached callback is therefore a *turn* with a number.

A collective waits for the earlier turns that may make one too, and is refused if it would still be
out of order. Callbacks also start in the order of their group's futures.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from paceline._errors import StallError, UsageError

# For a group that has the job's timeout, which only the sidecar knows.
_USUAL_SECONDS = 1800
_ADVICE = "wait for the future and then make the collective, instead of making it in a callback"

_numbers = itertools.count(1)
_changed = threading.Condition()
_here = threading.local()
_open: dict[int, _Turn] = {}
# For each function that has run as a callback, whether it has ever made a collective.
_makes_calls: dict[object, bool] = {}


@dataclass(eq=False)
class Order:
    """Of one group's collectives."""

    last: int = 0


@dataclass(frozen=True)
class Origin:
    """Of a future: the collective that it follows from, and the last turn on the way, if any."""

    order: Order
    future: int = field(default_factory=_numbers.__next__)
    turn: int = 0


@dataclass(eq=False)
class _Turn:
    origin: Origin
    code: object
    has_started: bool = False
    # It lets the callbacks of later futures start, or even make collectives.
    lets_start: bool = False
    lets_call: bool = False


def _current() -> _Turn | None:
    return getattr(_here, "turn", None)


def is_in_callback() -> bool:
    return _current() is not None


def attach(origin: Origin, callback: Callable[[Any], Any]) -> tuple[Origin, Callable[[Any], Any]]:
    """The origin of the callback's own future, and what to run in the callback's place."""
    function = getattr(callback, "func", callback)
    origin = Origin(origin.order, origin.future, next(_numbers))
    turn = _Turn(origin, getattr(function, "__code__", type(function)))
    with _changed:
        _open[origin.turn] = turn

    def holds_up(other: _Turn) -> bool:
        is_earlier = other.origin.order is origin.order and other.origin.future < origin.future
        return is_earlier and not other.lets_start

    def run(future: Any) -> Any:
        outer, _here.turn = _current(), turn
        try:
            with _changed:
                turn.has_started = True
                # A callback that completes another future itself cannot end before that one's.
                _wait_while(lambda other: outer is None and holds_up(other), None)
            result = callback(future)
            _makes_calls.setdefault(turn.code, False)
            return result
        finally:
            _here.turn = outer
            with _changed:
                del _open[origin.turn]
                _changed.notify_all()

    return origin, run


@contextlib.contextmanager
def waiting_for(origin: Origin) -> Iterator[None]:
    """A callback that waits for another callback's result lets that one go first."""
    if (turn := _current()) is None or not origin.turn:
        yield
        return
    with _changed:
        turn.lets_start, turn.lets_call = True, origin.turn > turn.origin.turn
        _changed.notify_all()
    try:
        yield
    finally:
        turn.lets_call = False


def take_place(order: Order, timeout: float | None) -> None:
    """Returns when the caller may make a collective in this group."""
    if not _open:
        order.last = next(_numbers)
        return
    turn = _current()
    number = turn.origin.turn if turn else next(_numbers)

    def goes_first(other: _Turn) -> bool:
        if other.origin.turn >= number or other.lets_call:
            return False
        makes_calls = _makes_calls.get(other.code)
        if turn is None:
            # Until a function has run once, it may. Most that do stay in their future's group.
            return other.origin.order is order if makes_calls is None else makes_calls
        # torch runs the callbacks of one future on one thread, so that one cannot start.
        is_stuck = other.origin.future == turn.origin.future and not other.has_started
        return not is_stuck and (
            makes_calls is not False or other.origin.order is turn.origin.order
        )

    with _changed:
        if turn:
            _makes_calls[turn.code] = True
            if any(goes_first(other) for other in _open.values()):
                turn.lets_start = True
                _changed.notify_all()
        _wait_while(goes_first, timeout)
        if number < order.last:
            raise UsageError(
                "a future's callback made a collective after a later one had begun in the same "
                f"group, so the ranks may not agree on their order; {_ADVICE}"
            )
        order.last = number


def _wait_while(holds_up: Callable[[_Turn], bool], timeout: float | None) -> None:
    seconds = timeout or _USUAL_SECONDS
    if not _changed.wait_for(lambda: not any(map(holds_up, _open.values())), seconds):
        raise StallError(f"an earlier future's callback did not end in {seconds:g} s; {_ADVICE}")
