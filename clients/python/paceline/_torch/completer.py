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


class Completer:
    """A thread for each open future, up to a limit, so that a callback may wait for another."""

    _all: ClassVar[weakref.WeakSet[Completer]] = weakref.WeakSet()
    _here: ClassVar[threading.local] = threading.local()

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._idle = threading.Lock(), 0
        self._all.add(self)

    @classmethod
    def is_calling(cls) -> bool:
        return hasattr(cls._here, "completes")

    def add(self, complete: Callable[[], None]) -> None:
        with self._lock:
            if self._idle > 0 or len(self._threads) == _THREADS:
                self._idle -= 1
            else:
                thread = threading.Thread(target=self._run, name="paceline futures", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._jobs.put(complete)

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
