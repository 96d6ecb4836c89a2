"""Calls that run in the background."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from paceline import _devices, _failures, _native
from paceline._errors import Error, PeerLostError
from paceline._failures import Failure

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
        self,
        pending: _native.Pending,
        finish: Callable[[_native.Outcome], T],
        epoch: int,
        owed: bool,
    ) -> None:
        """Other ranks count on a call that is `owed`, which is any but a `recv`."""
        self._epoch, self._owed = epoch, owed
        self._call: tuple[_native.Pending, Callable[[_native.Outcome], T]] | None = pending, finish
        self._lock = threading.Lock()
        self._failure: Failure | None = None
        self._result: T
        self._make_result: Callable[[], T] | None = None
        if len(Handle._running) >= Handle._next_sweep:
            for handle in list(Handle._running):
                handle.done()
            Handle._next_sweep = 16 + 2 * len(Handle._running)
        Handle._running.add(self)  # type: ignore[arg-type]
        # NCCL needs one order for all launches on a GPU, and torch makes its own in the program's.
        if pending.may_use_nccl() and _devices.nccl_groups():
            pending.wait_for_launch()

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
        if self._failure:
            raise self._failure.take()
        return self._made_result()

    def _relay(self) -> T:
        """As `wait`, for a caller that keeps the error for the program to ask for."""
        self._collect()
        if self._failure:
            raise self._failure.hand_on()
        return self._made_result()

    def _made_result(self) -> T:
        with self._lock:
            if self._make_result:
                self._result, self._make_result = self._make_result(), None
        return self._result

    def _collect(self) -> None:
        with self._lock:
            if self._call:
                pending, finish = self._call
                try:
                    outcome = pending.wait()
                    # A new array on a GPU belongs to the stream that is current when it is made, so
                    # that is left to the thread that will use it.
                    if outcome[0] and pending.is_on_gpu():
                        self._make_result = functools.partial(finish, outcome)
                    else:
                        self._result = finish(outcome)
                except Error as error:
                    if _failures.is_interrupt(error):
                        raise
                    # A program may leave a `recv` open for a message that never comes.
                    is_harmless = not self._owed and isinstance(error, PeerLostError)
                    what = None if is_harmless else _failures.UNAWAITED
                    # The traceback would keep this handle alive, and so delay the report.
                    self._failure = Failure(error.with_traceback(None), self._epoch, what)
                self._call = None
                Handle._running.discard(self)


def finish_owed() -> None:
    """Lets collectives and sends that nobody waited for end, since other ranks count on them."""
    deadline = time.monotonic() + EXIT_SECONDS
    for handle in list(Handle._running):
        while not handle.done() and handle._owed and time.monotonic() < deadline:
            time.sleep(0.001)


def _finish_at_exit() -> None:
    finish_owed()
    if left := [handle for handle in list(Handle._running) if handle._owed]:
        cause = f"it had not ended {EXIT_SECONDS} s after the program did; wait for it"
        Failure(Error(cause), left[0]._epoch)


_failures.before_exit(_finish_at_exit)
# A forked child cannot use its parent's calls.
os.register_at_fork(after_in_child=Handle._running.clear)
