"""Calls that have been started, as torch's `Work`."""

from __future__ import annotations

import atexit
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from paceline._errors import StallError
from paceline._handle import EXIT_SECONDS, Handle

Finish = Callable[..., list[torch.Tensor]]
"""Takes the result of each of a work's calls, and gives its tensors."""


class Completer:
    """Completes futures in the order in which they were asked for, and runs their callbacks."""

    _all: ClassVar[weakref.WeakSet[Completer]] = weakref.WeakSet()
    _here: ClassVar[threading.local] = threading.local()

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="paceline futures", daemon=True)
        self._thread.start()
        self._all.add(self)

    @classmethod
    def is_calling(cls) -> bool:
        return hasattr(cls._here, "completes")

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        self._here.completes = True
        while job := self._jobs.get():
            job()
            del job

    @classmethod
    def join_all(cls) -> None:
        """Python ends a thread that wakes during its exit, which aborts if that is inside torch."""
        deadline = time.monotonic() + EXIT_SECONDS
        for completer in list(cls._all):
            completer.close()
            completer._thread.join(deadline - time.monotonic())


atexit.register(Completer.join_all)


class Work(dist.Work):
    def __init__(
        self, calls: Sequence[Any], finish: Finish, completer: Callable[[], Completer] | None
    ) -> None:
        """`calls` are handles, or results. Without `completer`, a future gets a thread."""
        super().__init__()
        self._calls, self._completer = calls, completer
        self._finish: Finish | None = finish
        self._lock = threading.Lock()
        self._tensors: list[torch.Tensor] = []
        self._error: Exception | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        self.sender: list[int] = []

    def _is_done(self) -> bool:
        return all(call.done() for call in self._calls if isinstance(call, Handle))

    def _collect(self) -> None:
        with self._lock:
            if self._finish:
                try:
                    results = [c.wait() if isinstance(c, Handle) else c for c in self._calls]
                    self._tensors = self._finish(*results)
                except Exception as error:  # noqa: BLE001 - `result` raises it.
                    self._error = error
                self._finish, self._calls = None, ()

    def is_completed(self) -> bool:
        if done := self._is_done():
            self._collect()
        return done

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._is_done():
                if time.monotonic() > deadline:
                    raise StallError(
                        f"wait() timed out after {timeout}, and the call goes on; "
                        "the group's own timeout will name the ranks that hold it up"
                    )
                time.sleep(0.0005)
        self.result()
        return True

    def result(self) -> list[torch.Tensor]:
        self._collect()
        if self._error:
            raise self._error
        return self._tensors

    def source_rank(self) -> int:
        self.result()
        return self.sender[0]

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            ended: torch.futures.Future[Callable[[], list[torch.Tensor]]] = torch.futures.Future()
            # Only an error that is raised in a callback fails a future in a way that DDP sees.
            self._future = ended.then(lambda ended: ended.value()())

            def complete() -> None:
                self._collect()
                outcome = self._tensors, self._error
                ended.set_result(lambda: _unwrap(*outcome))

            if self._finish is None or _waits_in_callbacks():
                complete()
            elif self._completer:
                self._completer().add(complete)
            else:
                own = Completer()
                own.add(complete)
                own.close()
        return self._future


def _unwrap(tensors: list[torch.Tensor], error: Exception | None) -> list[torch.Tensor]:
    if error:
        raise error
    return tensors


def _waits_in_callbacks() -> bool:
    """Whether a future must be complete at once, so that its callbacks run where it was asked for.

    A callback that waits for a later future would wait for its own thread. PowerSGD's callbacks
    also start collectives, which would race with the next bucket's for their place in the order.
    """
    caller = sys._getframe(1).f_back
    module = caller.f_globals.get("__name__", "") if caller else ""
    return Completer.is_calling() or module.endswith(".powerSGD_hook")
