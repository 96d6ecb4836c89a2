"""Paceline against Gloo: an in-place float32 sum from Python, between network namespaces.

Both run in the same processes and take turns, since a machine's speed drifts from minute to
minute. Gloo is measured with its threads in SCHED_BATCH and without, and its better time counts:
where cores are short, its threads otherwise spin on each other.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import network
import numpy as np
import paceline
from numpy.typing import NDArray

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
TURN_SECONDS = 0.2


def schedule_threads(policy: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setscheduler(int(thread), policy, os.sched_param(0))


def turn(comm: paceline.Communicator, call: Callable[[], Any], calls: int) -> float:
    """Seconds for one call, on the slowest rank."""
    call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return float(comm.allreduce((time.perf_counter() - start) / calls, "max"))


def check(comm: paceline.Communicator, call: Callable[[], Any], x: NDArray[np.float32]) -> None:
    pattern = np.arange(len(x), dtype=np.int32) % 251
    x[:] = pattern + comm.rank
    call()
    np.testing.assert_array_equal(x, pattern * comm.size + sum(range(comm.size)))
    x[:] = 0


def race(
    comm: paceline.Communicator, ours: Callable[[], Any], gloo: Callable[[], Any], rounds: int
) -> tuple[float, float]:
    """The median time of Paceline, and of Gloo at its best."""
    contestants = [(ours, os.SCHED_OTHER), (gloo, os.SCHED_BATCH), (gloo, os.SCHED_OTHER)]
    times: list[list[float]] = [[] for _ in contestants]
    for _ in range(1 + rounds):
        for (call, policy), seconds in zip(contestants, times, strict=True):
            schedule_threads(policy)
            calls = int(TURN_SECONDS / seconds[-1]) if seconds else 0
            seconds.append(turn(comm, call, max(3, calls)))
    our_time, *gloo_times = (statistics.median(seconds[1:]) for seconds in times)
    return our_time, min(gloo_times)


def measure(comm: paceline.Communicator, size: int, rounds: int) -> tuple[float, float]:
    import torch

    x = np.zeros(size // 4, np.float32)
    tensor = torch.from_numpy(x)
    ours, gloo = lambda: comm.allreduce(x, out=x), lambda: torch.distributed.all_reduce(tensor)
    check(comm, ours, x)
    check(comm, gloo, x)
    return race(comm, ours, gloo, rounds)


def rank_main(args: argparse.Namespace) -> None:
    # Otherwise it warns that the pods' addresses have no names.
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
    torch.distributed.init_process_group("gloo")
    with paceline.connect() as comm:
        lines = print if comm.rank == 0 else lambda _: None
        lines(
            f"{args.pods} pods of {args.ranks_per_pod}, MTU {args.mtu}, torch {torch.__version__}"
        )
        lines(f"{'size':>8} {'Paceline (us)':>14} {'Gloo (us)':>12} {'speed over Gloo':>16}")
        for name, size in SIZES.items():
            ours, gloo = measure(comm, size, args.rounds)
            lines(f"{name:>8} {ours * 1e6:14.1f} {gloo * 1e6:12.1f} {gloo / ours:15.2f}x")
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare Paceline's allreduce with Gloo's.")
    parser.add_argument("--pods", type=int, default=2)
    parser.add_argument("--ranks-per-pod", type=int, default=1)
    parser.add_argument("--mtu", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets")
    args = parser.parse_args()
    if "PACELINE_SOCKET" in os.environ:
        rank_main(args)
    else:
        network.rerun_as_job(args.pods, args.ranks_per_pod, args.mtu)


if __name__ == "__main__":
    main()
