"""Calls on GPUs that the program has run ahead of, because a CUDA stream waits in its place.

Such a call has no caller left to raise its error to. Before its stream goes on, the native module
has Python run `interrupt` in the main thread. So that thread gets the error before it can look at
anything that the GPU has computed from the call. Other threads get it from their next call.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from types import FrameType

from paceline import _failures, _native
from paceline._errors import Error
from paceline._failures import Failure

# This module takes no lock, because `interrupt` can come between any two of its lines.
_running: dict[Call, None] = {}
# Each with the time at which its call began.
_failed: dict[object, tuple[Failure, int]] = {}
first_failure: str | None = None
"""Once this is set, the program's state may hold anything, even if it has caught the error."""


class Call:
    def __init__(self, pending: _native.Pending, epoch: int) -> None:
        self._pending, self._epoch, self.began = pending, epoch, time.monotonic_ns()
        self.done, self.error = pending.done, pending.late_error
        _running[self] = None


class GpuFailure(Failure):
    """Whichever thread takes it is part of the training, so nobody need be interrupted."""

    def take(self) -> Exception:
        _failures.raised_in_main[_failures.cause_of(self._error, self._epoch)] = time.monotonic_ns()
        return super().take()


def _is_known(cause: object, began: int) -> bool:
    """An error that the program caught before this call began says nothing of this one."""
    return _failures.raised_in_main.get(cause, 0) > began


def _sweep() -> None:
    global first_failure
    # Calls mostly end in order, and asking about that releases the GIL.
    has_ended = True
    for call in list(_running):
        has_ended = has_ended and call.done()
        if error := call.error():
            first_failure = first_failure or f"a call on the GPU failed: {error}"
            cause = _failures.cause_of(error, call._epoch)
            if not _is_known(cause, call.began) and cause not in _failed:
                _failed[cause] = Failure(error, call._epoch, "a call on the GPU"), call.began
        if has_ended:
            _running.pop(call, None)


def check(*, is_training: bool = True) -> None:
    """Raises the error of a call that has failed, unless the program has been given it."""
    _sweep()
    for cause, (failure, began) in list(_failed.items()):
        if _is_known(cause, began):
            _failed.pop(cause, None)
            failure.take()
            continue
        if is_training:
            _failures.raised_in_main[cause] = time.monotonic_ns()
        raise failure.take()


def _would_swallow(frame: FrameType | None) -> bool:
    """Finalizers and `logging` print an exception and go on."""
    while frame:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if name == "__del__" or module in ("logging", "weakref"):
            return True
        frame = frame.f_back
    return False


def interrupt() -> bool:
    """Returns true if it must be tried again."""
    if not threading.main_thread().is_alive():
        return False
    if _would_swallow(sys._getframe()):
        return True
    try:
        check()
    except Error as error:
        _failures.note_interrupt(error)
        raise
    return False


def _wait() -> None:
    for call in list(_running):
        with contextlib.suppress(Error):
            call._pending.wait()


def confirm() -> None:
    """Returns once all calls that the program has run ahead of have succeeded."""
    if _running or _failed:
        _wait()
        check(is_training=threading.current_thread() is threading.main_thread())


def _finish_at_exit() -> None:
    _wait()
    _sweep()


_failures.before_exit(_finish_at_exit)
# A forked child cannot use its parent's calls.
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_failed.clear)
