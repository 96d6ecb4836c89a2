"""What calls cost: bytes on the wire against docs/algorithms.md, and the gain from fusing."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import network
import numpy as np
import paceline

SIDE = 2048
TOLERANCE = 0.05


def bytes_sent(comm: paceline.Communicator, call: Callable[[], Any]) -> int:
    """By all pods, as their interfaces count: headers and acknowledgements included."""
    counter = Path(f"/sys/class/net/{network.INTERFACE}/statistics/tx_bytes")
    comm.barrier()
    before = int(counter.read_text())
    comm.barrier()
    call()
    comm.barrier()
    return int(comm.allreduce(int(counter.read_text()) - before if comm.local_rank == 0 else 0))


def wire(comm: paceline.Communicator, pods: int) -> bool:
    whole = np.ones((SIDE, SIDE), np.float32)
    shard, ranks = np.array_split(whole, comm.size)[comm.rank], comm.size
    after, before = (comm.rank + 1) % ranks, (comm.rank - 1) % ranks
    # A call, and how many times the whole array crosses the network.
    calls: dict[str, tuple[Callable[[], Any], float]] = {
        "allreduce": (lambda: comm.allreduce(whole), 2 * (pods - 1)),
        "  reproducible": (lambda: comm.allreduce(whole, reproducible=True), 2 * (pods - 1)),
        "  compress": (lambda: comm.allreduce(whole, compress="bfloat16"), pods - 1),
        "  fused": (lambda: comm.allreduce_many(list(whole)), 2 * (pods - 1)),
        "reduce": (lambda: comm.reduce(whole), pods - 1),
        "reduce_scatter": (lambda: comm.reduce_scatter(whole), pods - 1),
        "broadcast": (lambda: comm.broadcast(whole), pods - 1),
        "allgather": (lambda: comm.allgather(shard), pods - 1),
        "gather": (lambda: comm.gather(shard), (pods - 1) / pods),
        "scatter": (lambda: comm.scatter(whole), (pods - 1) / pods),
        "alltoall": (lambda: comm.alltoall(shard), (pods - 1) / pods),
        "redistribute": (lambda: comm.redistribute(shard, 0, 1), (pods - 1) / pods),
        "reshape": (lambda: comm.reshape(whole[: SIDE * (comm.rank == 0)], -1), (pods - 1) / pods),
        "sendrecv": (lambda: comm.sendrecv(shard, after, before), pods / ranks),
    }
    comm.allreduce(whole)
    lines, fits = (
        [f"{pods} pods of {ranks // pods}, a float32 array of {whole.nbytes >> 20} MiB"],
        True,
    )
    lines.append(f"{'call':<16} {'sent (MiB)':>10} {'table (MiB)':>12} {'over':>7}")
    for name, (call, crossings) in calls.items():
        sent, table = bytes_sent(comm, call) / 2**20, crossings * whole.nbytes / 2**20
        fits &= abs(sent / table - 1) <= TOLERANCE
        lines.append(f"{name:<16} {sent:10.2f} {table:12.2f} {sent / table - 1:+7.1%}")
    if comm.rank == 0:
        print("\n".join(lines))
    return fits


def fusion(comm: paceline.Communicator) -> None:
    xs = [np.zeros(256, np.float32) for _ in range(200)]

    def seconds(call: Callable[[], Any], times: int) -> float:
        comm.barrier()
        start = time.perf_counter()
        for _ in range(times):
            call()
        return float(comm.allreduce((time.perf_counter() - start) / times, "max"))

    turns = [
        (
            seconds(lambda: [comm.allreduce(x, out=x) for x in xs], 5),
            seconds(lambda: comm.allreduce_many(xs, out=xs), 50),
        )
        for _ in range(15)
    ]
    single, fused = (statistics.median(times) for times in zip(*turns, strict=True))
    if comm.rank == 0:
        print(
            f"200 arrays of 1 KiB over {comm.size} ranks: {single * 1e3:.2f} ms one by one, "
            f"{fused * 1e3:.2f} ms fused, {single / fused:.1f}x"
        )


def main() -> None:
    if "PACELINE_SOCKET" not in os.environ:
        for pods, ranks_per_pod in [(2, 1), (4, 2)]:
            network.rerun_as_job(pods, ranks_per_pod, mtu=1500)
        return
    comm = paceline.connect()
    fits = wire(comm, comm.size // int(os.environ["LOCAL_WORLD_SIZE"]))
    fusion(comm)
    if not fits:
        sys.exit(f"a call is more than {TOLERANCE:.0%} off its cost")


if __name__ == "__main__":
    main()
