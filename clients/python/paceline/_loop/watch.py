"""Names a rank that stops making steps while its gradients go over another backend.

The sidecars see none of that backend's calls. So a thread of each rank makes a small collective
once a second, with the rank's position. The rank that is furthest behind stays out of the next one
until it moves. To the sidecars it is then late for a call, which they report and time out as usual.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist

from paceline import _failures
from paceline._communicator import Communicator
from paceline._errors import Error, StallError
from paceline._torch import NAME

_ROUND_SECONDS = 1.0


def is_needed() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != NAME


def _collectives_begun() -> int:
    total = 0
    group: Any
    for group in list(dist.distributed_c10d._world.pg_map):
        # Not every backend counts them.
        with contextlib.suppress(RuntimeError):
            total += group._get_sequence_number_for_group()
    return total


class Watch:
    def __init__(self, comm: Communicator, step: Callable[[], int]) -> None:
        group = comm.split(0, label="progress")
        assert group is not None
        self._comm, self._step = group, step
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        _failures.before_exit_if_alive(self.stop, "watching the ranks")

    def start(self) -> None:
        self.stop()
        self._stopping.clear()
        self._thread = threading.Thread(target=self._run, name="paceline-watch", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._thread:
            self._thread.join()

    def _position(self) -> list[int]:
        return [self._step(), _collectives_begun()]

    def _run(self) -> None:
        try:
            while True:
                stops, own = self._stopping.wait(_ROUND_SECONDS), self._position()
                row = np.array([[stops, *own]], np.int64)
                rows = self._comm.allgather(row, label="the training loop's progress")
                if rows[:, 0].any():
                    return
                positions = rows[:, 1:].tolist()
                if own == min(positions) != max(positions):
                    while self._position() == own and not self._stopping.wait(0.1):
                        pass
        except StallError:
            # The main thread is stuck in the other backend, and cannot raise this.
            self._comm._open().give_up("has timed out")
        except Error as error:
            # The epoch has ended, which the sidecar acts on.
            _failures.note_raised(error, self._comm.epoch)
