"""CUDA tensors: staging against a pinned copy, and an allreduce on loopback against Gloo's."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import paceline
import torch
import torch.distributed as dist
import turns

SIZES = 4 << 10, 4 << 20, 256 << 20
ROUNDS = 5


def finished(call: Callable[[], Any]) -> Callable[[], None]:
    def run() -> None:
        call()
        torch.cuda.synchronize()

    return run


def staging(comm: paceline.Communicator) -> None:
    """With one rank, an allreduce is only the way to the window and back."""
    x = torch.zeros(SIZES[-1] // 4, device="cuda")
    pinned = torch.empty(x.shape, pin_memory=True)
    contestants = {
        "staging": lambda: comm.allreduce(x, out=x),
        "pinned": lambda: x.copy_(pinned.copy_(x, non_blocking=True), non_blocking=True),
    }
    timed = {name: [turns.timed(finished(call))] for name, call in contestants.items()}
    ours, limit = (2 * x.nbytes / time / 1e9 for time in turns.race(comm, timed, ROUNDS).values())
    print(f"staging {ours:.1f} GB/s, pinned copies {limit:.1f} GB/s ({ours / limit:.0%})")


def against_gloo(comm: paceline.Communicator) -> None:
    dist.init_process_group("gloo")
    for size in SIZES:
        x = torch.zeros(size // 4, device="cuda")
        contestants = {
            "ours": [turns.timed(finished(partial(comm.allreduce, x, out=x)))],
            "gloo": turns.gloo_turns(finished(partial(dist.all_reduce, x))),
        }
        ours, gloo = turns.race(comm, contestants, ROUNDS).values()
        if comm.rank == 0:
            times = f"Paceline {ours * 1e6:10.1f} us   Gloo {gloo * 1e6:10.1f} us"
            print(f"{size:>10} B   {times} ({gloo / ours:.2f}x)")
    dist.destroy_process_group()


def main() -> None:
    if "PACELINE_SOCKET" not in os.environ:
        for pods in "1", "2":
            job = ["paceline", "run", "-n", pods, "--", sys.executable, __file__]
            subprocess.run(job, check=True)
        return
    comm = paceline.connect()
    torch.cuda.set_device(comm.rank % torch.cuda.device_count())
    (staging if comm.size == 1 else against_gloo)(comm)


if __name__ == "__main__":
    main()
