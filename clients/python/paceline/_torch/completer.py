"""The threads that complete futures, and so run their callbacks."""

from __future__ import annotations

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import ClassVar

from paceline._handle import EXIT_SECONDS

_THREADS = 64
# A callback that takes longer may be waiting for a later future.
_PATIENCE_SECONDS = 0.1


class _Turn:
    """Each lock is released once, for one waiter. Events would take several times as long."""

    def __init__(self) -> None:
        self.began, self.ended = threading.Lock(), threading.Lock()
        self.began.acquire()
        self.ended.acquire()


class Completer:
    """Futures complete in the order of their making, since callbacks may make calls."""

    _all: ClassVar[weakref.WeakSet[Completer]] = weakref.WeakSet()
    _here: ClassVar[threading.local] = threading.local()

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._idle = threading.Lock(), 0
        self._last: _Turn | None = None
        self._all.add(self)

    @classmethod
    def is_calling(cls) -> bool:
        return hasattr(cls._here, "completes")

    def add(self, wait: Callable[[], None], complete: Callable[[], None]) -> None:
        def job() -> None:
            wait()
            if before:
                before.began.acquire()
                before.ended.acquire(timeout=_PATIENCE_SECONDS)
            turn.began.release()
            complete()
            turn.ended.release()

        with self._lock:
            before = self._last
            turn = self._last = _Turn()
            if self._idle > 0 or len(self._threads) == _THREADS:
                self._idle -= 1
            else:
                thread = threading.Thread(target=self._run, name="paceline futures", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        self._here.completes = True
        while job := self._jobs.get():
            job()
            del job
            with self._lock:
                self._idle += 1
        self.close()

    @classmethod
    def join_all(cls) -> None:
        """Python ends a thread that wakes during its exit, which aborts if that is inside torch."""
        deadline = time.monotonic() + EXIT_SECONDS
        for completer in list(cls._all):
            completer.close()
            for thread in completer._threads:
                thread.join(deadline - time.monotonic())


atexit.register(Completer.join_all)
