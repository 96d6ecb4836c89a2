"""Failures that were never raised to the program. They are printed, and spoil its exit status."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable

from paceline import _native
from paceline._errors import Error, MismatchError, PeerLostError, StallError

# One of these fails all of a group's calls, so a program that has met it once knows of them all.
_SHARED = MismatchError, PeerLostError, StallError

UNAWAITED = "a call that nobody waited for"

_unseen: dict[Hashable, str] = {}
_raised: set[Hashable] = set()
raised_in_main: dict[Hashable, int] = {}
"""When the main thread was last given an error of each cause, by `time.monotonic_ns`."""
_printed: set[Hashable] = set()
_waits: list[Callable[[], None]] = []
_watched_process = 0
# The first few failures say what went wrong, and a loop may make any number of them.
_KEPT = 64


def cause_of(error: BaseException, epoch: int) -> Hashable:
    return type(error).__name__, tuple(getattr(error, "ranks", ())), epoch


def _cause(error: BaseException, epoch: int) -> Hashable:
    return cause_of(error, epoch) if isinstance(error, _SHARED) else object()


def note_raised(error: BaseException, epoch: int) -> None:
    """The program has been given this error."""
    if isinstance(error, _SHARED):
        _raised.add(cause := _cause(error, epoch))
        _unseen.pop(cause, None)
        if threading.current_thread() is threading.main_thread():
            raised_in_main[cause] = time.monotonic_ns()


def note_interrupt(error: BaseException) -> None:
    vars(error)["_is_interrupt"] = True


def is_interrupt(error: BaseException) -> bool:
    """Whether the error belongs to no call that is under way, so that none may keep it."""
    return "_is_interrupt" in vars(error)


class Failure:
    """An error that waits to be raised. It is printed once nobody can ask for it any more."""

    def __init__(self, error: Exception, epoch: int, what: str | None = UNAWAITED) -> None:
        """`what` says what failed. Without it, the program need not ask."""
        self._error, self._epoch = error, epoch
        self._cause = _cause(error, epoch) if what else object()
        if what and self._cause not in _raised and len(_unseen) < _KEPT:
            _unseen[self._cause] = f"paceline: {what} failed: {error} ({type(error).__name__})"

    def take(self) -> Exception:
        """The error, which the caller now answers for."""
        _unseen.pop(self._cause, None)
        note_raised(self._error, self._epoch)
        return self._error

    def hand_on(self) -> Exception:
        """The error, for a caller that makes another `Failure` of it."""
        _unseen.pop(self._cause, None)
        self._cause = object()
        return self._error

    def lend(self) -> Exception:
        """The error, for a future. It stays unseen until someone takes it."""
        return self._error

    def __del__(self) -> None:
        _print(self._cause)


def _print(cause: Hashable) -> None:
    if cause in _unseen and cause not in _printed:
        _printed.add(cause)
        print(_unseen[cause], file=sys.stderr)


def first_unseen() -> str | None:
    return next((text.removeprefix("paceline: ") for text in _unseen.values()), None)


def before_exit(wait: Callable[[], None]) -> None:
    """`wait` lets calls end before the process does. It is skipped if an exception ends that."""
    _waits.append(wait)


def before_exit_if_alive(method: Callable[[], None], what: str) -> None:
    """The same for a method, without keeping its object alive. `what` says what can fail."""
    reference, process = weakref.WeakMethod(method), os.getpid()

    def wait() -> None:
        if (alive := reference()) and process == os.getpid():
            try:
                alive()
            except Error as error:
                Failure(error, 0, what)

    before_exit(wait)


def watch_exit() -> None:
    """A worker that `multiprocessing` has forked runs no exit handlers but that module's own."""
    global _watched_process
    if _watched_process == os.getpid():
        return
    _watched_process = os.getpid()
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method() != "spawn":
        from multiprocessing.util import Finalize

        Finalize(None, _conclude_worker, exitpriority=-sys.maxsize)


def _conclude() -> bool:
    """Returns true if a failure is left that the program never saw."""
    if not hasattr(sys, "last_value"):
        for wait in reversed(_waits):
            wait()
    for cause in list(_unseen):
        _print(cause)
    return bool(_unseen)


def _conclude_worker() -> None:
    # This runs in a `finally`, so an exception that ends the worker is at hand.
    if sys.exc_info()[1] is None and _conclude():
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


@atexit.register
def _conclude_process() -> None:
    if _conclude():
        _native.fail_at_exit()


os.register_at_fork(after_in_child=_unseen.clear)
