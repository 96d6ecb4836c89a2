"""Completes the futures of DDP's reducer on the caller's thread, which saves two thread switches.

The reducer waits for its futures in a callback that it queues for the end of the backward pass.
Autograd runs such callbacks in order, so one that is queued earlier can complete a future in time.

That fails if the reducer's last bucket becomes ready in a pass within the first, as in reentrant
checkpointing, because that pass ends sooner. So the futures go to threads after all when another is
asked for in any other way, and in any case after a short time.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from types import FrameType

import torch

from paceline._torch.completer import Completer

_PATIENCE_SECONDS = 0.25
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

# Whoever removes an entry runs it.
_deferred: dict[Callable[[], None], Completer] = {}
_timer_is_set = threading.Lock()


def is_asking(caller: FrameType | None) -> bool:
    """Whether the reducer asks for a future, in a pass that is inside no other.

    `caller` is the nearest Python frame, and there is none between autograd and the reducer. The
    first step of a static graph waits at once, but is not in a node.
    """
    if caller is None or caller.f_code is not _BACKWARD or not torch._C._current_autograd_node():
        return False
    while caller := caller.f_back:
        if caller.f_code is _BACKWARD:
            return False
    return True


def defer(complete: Callable[[], None], completer: Completer) -> None:
    """Runs `complete` at the end of this backward pass, unless `completer` has been given it."""

    def run() -> None:
        if _deferred.pop(complete, None):
            complete()

    _deferred[complete] = completer
    torch.autograd.Variable._execution_engine.queue_callback(run)
    if _timer_is_set.acquire(blocking=False):
        timer = threading.Timer(_PATIENCE_SECONDS, _lose_patience)
        timer.daemon = True
        timer.start()


def hand_to_threads() -> None:
    for complete in list(_deferred):
        if completer := _deferred.pop(complete, None):
            completer.add(complete)


def _lose_patience() -> None:
    _timer_is_set.release()
    hand_to_threads()


def _forget() -> None:
    _deferred.clear()
    with contextlib.suppress(RuntimeError):
        _timer_is_set.release()


atexit.register(_deferred.clear)
os.register_at_fork(after_in_child=_forget)
