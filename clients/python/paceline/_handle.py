"""Calls that run in the background."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from paceline import _native
from paceline._errors import Error

T = TypeVar("T")

# An exit handler cannot see the status, so a program that fails waits this long too.
EXIT_SECONDS = 5


class Handle(Generic[T]):
    """A call made with `async_op=True`. Leave its arrays alone until it is done."""

    __module__ = "paceline"

    # Handles live at least until their call is done, since freeing one would cancel it.
    _running: ClassVar[set[Handle[object]]] = set()
    _next_sweep: ClassVar[int] = 16

    def __init__(
        self, pending: _native.Pending, finish: Callable[[_native.Outcome], T], owed: bool
    ) -> None:
        self._owed = owed
        self._call: tuple[_native.Pending, Callable[[_native.Outcome], T]] | None = pending, finish
        self._lock = threading.Lock()
        self._error: Error | None = None
        self._result: T
        if len(Handle._running) >= Handle._next_sweep:
            for handle in list(Handle._running):
                handle.done()
            Handle._next_sweep = 16 + 2 * len(Handle._running)
        Handle._running.add(self)  # type: ignore[arg-type]

    def done(self) -> bool:
        """Whether the call has ended, well or badly. It does not wait."""
        call = self._call
        if call and not call[0].done():
            return False
        self._collect()
        return True

    def wait(self) -> T:
        """Returns what the blocking call would, or raises its error, as often as it is asked."""
        self._collect()
        if self._error:
            raise self._error
        return self._result

    def _collect(self) -> None:
        with self._lock:
            if self._call:
                pending, finish = self._call
                try:
                    self._result = finish(pending.wait())
                except Error as error:
                    self._error = error
                self._call = None
                Handle._running.discard(self)


@atexit.register
def finish_owed() -> None:
    """Lets collectives and sends that nobody waited for end, since other ranks count on them."""
    if hasattr(sys, "last_value"):
        return
    owed = [handle for handle in list(Handle._running) if handle._owed]
    deadline = time.monotonic() + EXIT_SECONDS
    for handle in owed:
        while not handle.done() and time.monotonic() < deadline:
            time.sleep(0.001)
    if error := next((handle._error for handle in owed if handle._error), None):
        print(f"paceline: a call that nobody waited for failed: {error}", file=sys.stderr)
