"""Lets a `Work` and its futures answer where torch does not ask a backend that is in Python.

torch hands the program a plain `Work` and a plain `Future` in place of ours. Their methods are
wrapped once the first group is made, and do as before for the objects of other backends.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from paceline._failures import Failure
from paceline._torch import callbacks
from paceline._torch.callbacks import Origin

origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
asked = threading.local()
"""A work of ours puts itself into `work` when it is asked, which shows what a plain one wraps."""
unseen: deque[Failure] = deque(maxlen=64)
"""Failures that futures hold. They count as seen once any future raises to the program."""
# `raised` says whether a future has raised to the callback that this thread is running.
_callback = threading.local()


def is_in_backward_pass() -> bool:
    """There DDP waits for the futures in C++, which cannot be observed."""
    return torch._C._current_graph_task_id() != -1


def _note_seen() -> None:
    with contextlib.suppress(IndexError):
        while True:
            unseen.popleft().take()


def _read(original: Any, future: Any) -> Any:
    try:
        return original(future)
    except Exception:
        if callbacks.is_in_callback():
            _callback.raised = True
        else:
            _note_seen()
        raise


def _handling(callback: Any) -> Callable[[Any], Any]:
    """A callback has seen an error only if it catches it. Otherwise its own future holds that."""

    def run(future: Any) -> Any:
        _callback.raised = False
        result = callback(future)
        if _callback.raised:
            _note_seen()
        return result

    return run


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _ask(question: Callable[[], Any]) -> tuple[Any, Any]:
    """The answer, and our work if that gave it."""
    found: list[Any] = []
    asked.work = found
    try:
        return question(), found[0] if found else None
    finally:
        asked.work = None


def note_asked(work: Any) -> None:
    if (found := getattr(asked, "work", None)) is not None:
        found.append(work)


def _forward(name: str) -> Callable[..., Any]:
    def forward(original: Any, work: Any) -> Any:
        _, ours = _ask(work.is_completed)
        return original(work) if ours is None else getattr(ours, name)()

    return forward


def _get_future(original: Any, work: Any) -> Any:
    future, ours = _ask(lambda: original(work))
    if ours is not None and ours.origin and not callbacks.is_in_callback():
        origins[future] = ours.origin
    return future


def _then(original: Any, future: Any, callback: Any) -> Any:
    if future not in origins or not callable(callback) or callbacks.is_in_callback():
        return original(future, callback)
    origin, in_turn = callbacks.attach(origins[future], callback)
    # `add_done_callback` has no future of its own.
    if (following := original(future, _handling(in_turn))) is not None:
        origins[following] = origin
    return following


def _wait(original: Any, future: Any) -> Any:
    if not callbacks.is_in_callback() or future not in origins:
        return _read(original, future)
    with callbacks.waiting_for(origins[future]):
        return _read(original, future)


def _collect_all(original: Any, futures: Any) -> Any:
    joined = original(futures)
    if known := [origins[future] for future in futures if future and future in origins]:
        last = max(known, key=lambda origin: origin.future)
        origins[joined] = Origin(last.order, last.future, max(origin.turn for origin in known))
    return joined


@functools.cache
def install() -> None:
    for name in "is_success", "exception":
        _wrap(dist.Work, name, _forward(name))
    _wrap(dist.Work, "get_future", _get_future)
    _wrap(torch._C.Future, "then", _then)
    _wrap(torch._C.Future, "add_done_callback", _then)
    _wrap(torch._C.Future, "wait", _wait)
    _wrap(torch._C.Future, "value", _read)
    _wrap(torch._C, "_collect_all", _collect_all)
