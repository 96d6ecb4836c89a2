"""The collectives that are compared: their arrays, their right results, and each library's call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paceline
from numpy.typing import NDArray

NAMES = ["allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall"]
# Many senders to one receiver. It is not in the plots.
GATHER = "gather"
Call = Callable[[], Any]


class Collective:
    """`size` is that of the larger of input and result, which for two of them are one array."""

    def __init__(self, name: str, size: int, rank: int, ranks: int) -> None:
        self.name, self.rank, self.ranks = name, rank, ranks
        self.block = max(1, size // 4 // ranks)
        is_whole = name in ("allreduce", "broadcast")
        whole = max(1, size // 4) if is_whole else self.block * ranks
        self.x = np.zeros(self.block if name in ("allgather", GATHER) else whole, np.float32)
        self.out = np.zeros(self.block if name == "reduce_scatter" else whole, np.float32)
        if is_whole:
            self.out = self.x

    def _input(self, rank: int) -> NDArray[np.float32]:
        """Small integers, whose sums are exact, with a period that divides no chunk."""
        return np.tile(np.arange(31, dtype=np.float32) + rank, len(self.x) // 31 + 1)[: len(self.x)]

    def check(self, call: Call, tolerance: float = 0) -> Call:
        """`tolerance` is a share of the largest value."""
        self.x[:] = self._input(self.rank)
        call()
        inputs = (self._input(rank) for rank in range(self.ranks))
        own = slice(self.rank * self.block, (self.rank + 1) * self.block)
        results: dict[str, Call] = {
            "allreduce": lambda: sum(inputs),
            "allgather": lambda: np.concatenate(list(inputs)),
            "reduce_scatter": lambda: sum(x[own] for x in inputs),
            "broadcast": lambda: next(inputs),
            "alltoall": lambda: np.concatenate([x[own] for x in inputs]),
            GATHER: lambda: np.concatenate(list(inputs)) * (self.rank == 0),
        }
        expected = results[self.name]()
        if not np.abs(self.out - expected).max() <= tolerance * expected.max():
            raise AssertionError(f"{self.name} gave wrong values")
        self.x[:] = 0
        return call

    def with_paceline(self, comm: paceline.Communicator, **options: Any) -> Call:
        call, x, out = getattr(comm, self.name), self.x, self.out
        return self.check(lambda: call(x, out=out, **options), 0.02 if options else 0)

    def with_gloo(self) -> Call:
        import torch
        import torch.distributed as dist

        x, out = torch.from_numpy(self.x), torch.from_numpy(self.out)
        calls: dict[str, Call] = {
            "allreduce": lambda: dist.all_reduce(x),
            "allgather": lambda: dist.all_gather_into_tensor(out, x),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(out, x),
            "broadcast": lambda: dist.broadcast(x, 0),
            "alltoall": lambda: dist.all_to_all_single(out, x),
            GATHER: lambda: dist.gather(x, None if self.rank else list(out.chunk(self.ranks))),
        }
        return self.check(calls[self.name])

    def with_mpi(self) -> Call:
        from mpi4py import MPI

        world, x, out = MPI.COMM_WORLD, self.x, self.out
        calls: dict[str, Call] = {
            "allreduce": lambda: world.Allreduce(MPI.IN_PLACE, x),
            "allgather": lambda: world.Allgather(x, out),
            "reduce_scatter": lambda: world.Reduce_scatter_block(x, out),
            "broadcast": lambda: world.Bcast(x),
            "alltoall": lambda: world.Alltoall(x, out),
            GATHER: lambda: world.Gather(x, out),
        }
        return self.check(calls[self.name])
