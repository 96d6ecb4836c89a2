"""DDP's step rate on GPUs against torch's NCCL and Gloo, and staging against a call on the host.

Each shape is a job of two ranks on this machine. Between pods, NCCL is made to use sockets.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import paceline
import torch
import torch.distributed as dist
import turns
from torch import nn

SHAPES = {"inside a pod": ("1", "2"), "between pods": ("2", "1")}
JOB_SECONDS = 75
ROUNDS = 3
STAGED_BYTES = 256 << 20
GOAL_INSIDE = 0.95


def finished(call: Callable[[], Any]) -> turns.Turn:
    """The host may run ahead within a turn, as it does in training."""

    def turn(calls: int) -> float:
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(max(calls, 3)):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / max(calls, 3)

    return turn


def trainer(backend: str) -> list[turns.Turn]:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, 0, batch_first=True) for _ in range(4))
    group = dist.new_group(backend=backend)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.randn(16, 512, 768, device="cuda") + dist.get_rank()

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return [finished(step)]


def staging(comm: paceline.Communicator) -> str:
    """An array from `empty` needs no copy, so it shows what the data path alone can do."""
    on_gpu = torch.zeros(STAGED_BYTES // 4, device="cuda")
    shared = comm.empty(STAGED_BYTES // 4, "float32")
    contestants = {
        name: [turns.timed(partial(comm.allreduce, x, out=x))]
        for name, x in (("GPU", on_gpu), ("host", shared))
    }
    gpu, host = (STAGED_BYTES / t / 1e9 for t in turns.race(comm, contestants, ROUNDS).values())
    return f"allreduce {gpu:.2f} GB/s from the GPU, {host:.2f} from the host ({gpu / host:.2f}x)"


def rank_main(shape: str) -> None:
    comm = paceline.connect()

    def say(line: str) -> None:
        if comm.rank == 0:
            print(f"{shape}: {line}", flush=True)

    is_inside, shares_gpu = shape == "inside a pod", torch.cuda.device_count() < comm.size
    torch.cuda.set_device(comm.rank % torch.cuda.device_count())
    if shares_gpu or not is_inside:
        # Each rank poses as a machine of its own. Otherwise NCCL refuses ranks that share a GPU.
        os.environ["NCCL_HOSTID"] = f"rank {comm.rank}"
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("paceline")
    if not is_inside:
        say(staging(comm))
    contestants = {backend: trainer(backend) for backend in ("paceline", "gloo")}
    ours, gloo = turns.race(comm, contestants, ROUNDS).values()
    say(f"DDP makes {1 / ours:.2f} steps a second, {gloo / ours:.2f}x Gloo's")
    # It comes last, because Paceline launches its calls differently beside a group of NCCL.
    (nccl,) = turns.race(comm, {"nccl": trainer("nccl")}, ROUNDS).values()
    route = "over sockets" if shares_gpu or not is_inside else "between the GPUs"
    say(f"that is {nccl / ours:.2f}x the rate of NCCL {route}")
    if is_inside and shares_gpu:
        say(f"the goal of {GOAL_INSIDE}x is not measured, since it needs a GPU for each rank")
    else:
        is_met = nccl / ours >= GOAL_INSIDE if is_inside else ours < min(nccl, gloo)
        goal = f"{GOAL_INSIDE}x NCCL's" if is_inside else "being ahead of both"
        remark = ", with ranks that take turns on one GPU" if shares_gpu else ""
        say(f"the goal of {goal} is {'met' if is_met else 'missed'}{remark}")
    dist.destroy_process_group()


def main() -> int:
    print(
        f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    )
    failures = 0
    for shape, (pods, ranks) in SHAPES.items():
        job = ["paceline", "run", "-n", pods, "--ranks-per-pod", ranks, "--", sys.executable]
        sys.stdout.flush()
        try:
            subprocess.run([*job, __file__, shape], check=True, timeout=JOB_SECONDS)
        except subprocess.SubprocessError as error:
            print(f"{shape}: the rest is not measured: {error}")
            failures += 1
    print("not measured: a real network, and pods with more than two GPUs")
    return min(failures, 1)


if __name__ == "__main__":
    if "PACELINE_SOCKET" in os.environ:
        rank_main(sys.argv[1])
    else:
        sys.exit(main())
