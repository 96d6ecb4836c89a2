"""Calls that have been started, as torch's `Work`."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline import _ahead
from paceline._errors import StallError
from paceline._failures import Failure, is_interrupt
from paceline._handle import Handle
from paceline._torch import callbacks, futures, reducer
from paceline._torch.completer import Completer
from paceline._torch.streams import StreamHandle

Finish = Callable[..., list[torch.Tensor]]
"""Takes the result of each of a work's calls, and gives its tensors."""

# Taken before `futures` wraps them.
_then: Any = torch._C.Future.then
_value: Any = torch._C.Future.value


class Backlog:
    """A group's collectives whose results have not reached their tensors yet."""

    def __init__(self) -> None:
        self.completer, self.order = Completer(), callbacks.Order()
        self.works: dict[int, Work] = {}
        self._streams: dict[torch.device, Any] = {}
        weakref.finalize(self, self.completer.close)

    def stream_for_futures(self, device: torch.device) -> Any:
        """It waits for the calls that have futures, so that the callers' own streams go on."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        return self._streams[device]

    def add(self, work: Work) -> Work:
        """Nobody may ever wait for the earlier ones, so this collects those that are done."""
        for earlier in list(self.works.values()):
            if not earlier.is_completed():
                break
        self.works[id(work)] = work
        return work

    def finish(self) -> None:
        for work in list(self.works.values()):
            work.collect()


class Work(dist.Work):
    def __init__(
        self,
        like: Sequence[torch.Tensor],
        calls: Sequence[Any],
        finish: Finish,
        epoch: int,
        backlog: Backlog | None = None,
        after: Sequence[Work] = (),
    ) -> None:
        """`calls` are handles, or results. With no backlog, a future completes by itself.

        `like` shows the device. On a GPU, `finish` runs on a stream that has waited for the calls.
        """
        super().__init__()
        on_gpu = like and like[0].is_cuda
        self._stream: Any = torch.cuda.current_stream(like[0].device) if on_gpu else None
        self._finished: Any = None
        self._ahead: list[_ahead.Call] = []
        self._calls, self._backlog, self._after = calls, backlog, after
        self._finish: Finish | None = finish
        self._lock = threading.Lock()
        self._tensors: list[torch.Tensor] = []
        self._epoch = epoch
        self._failure: Failure | None = None
        self.origin: callbacks.Origin | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        self.sender: list[int] = []

    def _is_done(self) -> bool:
        handles = (call for call in self._calls if isinstance(call, Handle))
        has_ended = all(call.done() for call in handles) and all(c.done() for c in self._ahead)
        return has_ended and all(work._is_done() for work in self._after)

    def collect(self, stream: Any = None) -> None:
        """Waits for the calls. If they allow it, `stream` waits instead, or else their own."""
        with self._lock:
            if self._finish:
                for earlier in self._after:
                    earlier.collect()
                try:
                    self._tensors = self._run(self._finish, stream)
                except Exception as error:
                    if is_interrupt(error):
                        raise
                    self._fail(error.with_traceback(None))
                self._finish, self._calls, self._after = None, (), ()
                if self._backlog:
                    self._backlog.works.pop(id(self), None)
            for call in self._ahead:
                if not self._failure and (late := call.error()):
                    self._fail(late)

    def _fail(self, error: Exception) -> None:
        kind = Failure if self._stream is None else _ahead.GpuFailure
        self._failure = kind(error, self._epoch)

    def _run(self, finish: Finish, stream: Any) -> list[torch.Tensor]:
        if self._stream is None:
            return finish(*map(_result_of, self._calls))
        self._adopt_device()
        followed = [call for call in self._calls if isinstance(call, StreamHandle)]
        if stream is None or not any(call.may_run_ahead() for call in followed):
            stream = self._stream
        with torch.cuda.stream(stream):
            used: list[torch.Tensor] = []
            try:
                for call in followed:
                    used += call.follow(stream)
                    self._ahead += call.ahead
                tensors = finish(*map(_result_of, self._calls))
                used += tensors
            finally:
                # torch would otherwise reuse their memory as soon as their own stream is done.
                for tensor in used if stream != self._stream else ():
                    tensor.record_stream(stream)
        self._finished = stream.record_event()
        return tensors

    def _adopt_device(self) -> None:
        """A new thread is on GPU 0, and torch would make a context there."""
        if self._stream is not None and Completer.is_calling():
            torch.cuda.set_device(self._stream.device)

    def is_completed(self) -> bool:
        futures.note_asked(self)
        if done := self._is_done():
            self.collect()
        return done

    def exception(self) -> Exception | None:
        return self._failure.take() if self.is_completed() and self._failure else None

    def is_success(self) -> bool:
        """As with Gloo, a call that is still running has not failed."""
        return self.exception() is None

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
        self.collect(self._stream and torch.cuda.current_stream(self._stream.device))
        return _unwrap(self._tensors, self._failure, self._finished)

    def source_rank(self) -> int:
        self.result()
        return self.sender[0]

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        futures.note_asked(self)
        is_new_on_host = self._future is None and self._stream is None
        if is_new_on_host and self._backlog and reducer.is_asking(sys._getframe().f_back):
            self._future = self._future_for_reducer(self._backlog.completer)
        else:
            reducer.hand_to_threads()
        if self._future is None:
            # With its device, a future orders the streams of its callbacks and its waiters.
            devices: Any = None if self._stream is None else [self._stream.device]
            ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)
            outcome: list[Any] = []
            # Only an error that is raised in a callback fails a future in a way that DDP sees.
            unwrap = _unwrap if futures.is_in_backward_pass() else _unwrap_unseen
            self._future = ended.then(lambda _: unwrap(*outcome))

            def complete() -> None:
                self._adopt_device()
                backlog, stream = self._backlog, self._stream
                self.collect(backlog and stream and backlog.stream_for_futures(stream.device))
                outcome.extend((self._tensors, self._failure, self._finished))
                ended.set_result(None)

            # A future that a callback asks for is complete at once, so that the callbacks of that
            # future run within the same turn.
            is_nested = callbacks.is_in_callback() or Completer.is_calling()
            if not is_nested:
                order = self._backlog.order if self._backlog else callbacks.Order()
                self.origin = futures.origins[self._future] = callbacks.Origin(order)
            if self._finish is None or is_nested:
                complete()
            elif self._backlog:
                self._backlog.completer.add(complete)
            else:
                own = Completer()
                own.add(complete)
                own.close()
        return self._future

    def _future_for_reducer(self, completer: Completer) -> Any:
        ended: Any = torch._C.Future([])

        def complete() -> None:
            self.collect()
            ended.set_result((self._tensors, self._failure, None))

        future = _then(ended, _unwrap_value)
        reducer.defer(complete, completer)
        return future


def _result_of(call: Any) -> Any:
    return call._relay() if isinstance(call, Handle) else call


def _unwrap(
    tensors: list[torch.Tensor], failure: Failure | None, finished: Any
) -> list[torch.Tensor]:
    if failure:
        raise failure.take()
    if finished is not None:
        torch.cuda.current_stream(finished.device).wait_event(finished)
    return tensors


def _unwrap_value(ended: Any) -> list[torch.Tensor]:
    return _unwrap(*_value(ended))


def _unwrap_unseen(
    tensors: list[torch.Tensor], failure: Failure | None, finished: Any
) -> list[torch.Tensor]:
    if failure:
        futures.unseen.append(failure)
        raise failure.lend()
    return _unwrap(tensors, None, finished)
