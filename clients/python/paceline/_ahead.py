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

from paceline import _failures, _native
from paceline._errors import Error
from paceline._failures import Failure

# This module takes no lock, because `interrupt` can come between any two of its lines.
_running: dict[Call, None] = {}
_failed: dict[object, Failure] = {}
_is_exiting = False
first_failure: str | None = None
"""Once this is set, the program's state may hold anything, even if it has caught the error."""


class Call:
    def __init__(self, pending: _native.Pending, epoch: int) -> None:
        self._pending, self._epoch = pending, epoch
        self.done, self.error = pending.done, pending.late_error
        _running[self] = None


class GpuFailure(Failure):
    """Whichever thread takes it is part of the training, so nobody need be interrupted."""

    def take(self) -> Exception:
        _failures.raised_in_main.add(_failures.cause_of(self._error, self._epoch))
        return super().take()


def _sweep() -> None:
    global first_failure
    # Calls mostly end in order, and asking about that releases the GIL.
    has_ended = True
    for call in list(_running):
        has_ended = has_ended and call.done()
        if error := call.error():
            first_failure = first_failure or f"a call on the GPU failed: {error}"
            cause = _failures.cause_of(error, call._epoch)
            if cause not in _failures.raised_in_main and cause not in _failed:
                _failed[cause] = Failure(error, call._epoch, "a call on the GPU")
        if has_ended:
            _running.pop(call, None)


def check(*, is_training: bool = True) -> None:
    """Raises the error of a call that has failed, unless the program has been given it."""
    _sweep()
    for cause, failure in list(_failed.items()):
        if cause in _failures.raised_in_main:
            _failed.pop(cause, None)
            failure.take()
            continue
        if is_training:
            _failures.raised_in_main.add(cause)
        raise failure.take()


def interrupt() -> None:
    if not _is_exiting and not hasattr(sys, "last_value"):
        try:
            check()
        except Error as error:
            _failures.note_interrupt(error)
            raise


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
    global _is_exiting
    _is_exiting = True
    _wait()
    _sweep()


_failures.before_exit(_finish_at_exit)
# A forked child cannot use its parent's calls.
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_failed.clear)
