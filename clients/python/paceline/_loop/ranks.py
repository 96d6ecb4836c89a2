"""The loop's own small collectives, which stay out of the program's groups."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._torch import world

Ballot = Callable[[], tuple[list[int], bool]]
"""Waits for the least of each number, and whether pods wait to join or leave."""


def job() -> Communicator | None:
    """A new group of all the job's ranks, unless this process is not one of them."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (-1, -1)
    if (comm := world.job(rank, size, None)) is None:
        return None
    return comm.split(0, label="checkpoints")


def connect() -> Ranks:
    if comm := job():
        if comm.size > 1 and not dist.is_initialized():
            raise UsageError("call torch.distributed.init_process_group before Loop")
        return JobRanks(comm)
    return TorchRanks() if dist.is_initialized() and dist.get_world_size() > 1 else Ranks()


class Ranks:
    """A world of one, and the base of the others."""

    rank, size = 0, 1
    timeout = dist.constants.default_pg_timeout.total_seconds()

    def broadcast(self, value: Any) -> Any:
        return value

    def total(self, number: float) -> float:
        return number

    def least(self, numbers: Sequence[int]) -> list[int]:
        return list(numbers)

    def vote(self, numbers: Sequence[int]) -> Ballot:
        least = self.least(numbers)
        return lambda: (least, False)

    def barrier(self) -> None:
        self.least([0])


class TorchRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo")

    def broadcast(self, value: Any) -> Any:
        dist.broadcast_object_list(values := [value], 0, self._group)
        return values[0]

    def total(self, number: float) -> float:
        dist.all_reduce(x := torch.tensor(number, dtype=torch.float64), group=self._group)
        return x.item()

    def least(self, numbers: Sequence[int]) -> list[int]:
        x = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(x, dist.ReduceOp.MIN, self._group)
        return x.tolist()


class JobRanks(Ranks):
    def __init__(self, comm: Communicator) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.timeout = comm._open().timeout()

    def broadcast(self, value: Any) -> Any:
        data = np.frombuffer(bytearray(pickle.dumps(value)), np.uint8) if self.rank == 0 else None
        return pickle.loads(self.comm.broadcast(data, label="Loop"))

    def total(self, number: float) -> float:
        return float(self.comm.allreduce(np.float64(number), label="Loop.backward(weight=)"))

    def least(self, numbers: Sequence[int]) -> list[int]:
        least: list[int] = self.comm.allreduce(_array(numbers), "min", label="Loop").tolist()
        return least

    def vote(self, numbers: Sequence[int]) -> Ballot:
        label = "the end of a step"
        least = self.comm.allreduce(_array(numbers), "min", label=label, async_op=True)
        agreed = self.comm.agree(True, label=label, async_op=True)
        return lambda: (least.wait().tolist(), agreed.wait() and self.comm.joiners > 0)


def _array(numbers: Sequence[int]) -> Any:
    return np.array(numbers, np.int64)
