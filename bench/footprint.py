"""What a sidecar takes when idle, and how time and memory grow with an in-place allreduce."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import faults
import numpy as np
import paceline
import turns

IDLE_SECONDS = 10
ARRAY_BYTES = 2 << 30


def mebibytes(process: Path, field: str) -> float:
    fields = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def cpu_seconds(process: Path) -> float:
    return sum(int(f.read_text().split()[0]) for f in process.glob("task/*/schedstat")) / 1e9


def rank_main() -> None:
    pod = [Path("/proc/self"), Path(f"/proc/{faults.sidecar_pid()}")]
    x = np.ones(ARRAY_BYTES // 4, np.float32)
    # Taken before connecting, so the window counts as added: once in each process, in fact.
    before = sum(mebibytes(process, "VmRSS") for process in pod)
    comm = paceline.connect()

    def report(what: str, value: float, unit: str) -> None:
        worst = comm.allreduce(value, "max")
        if comm.rank == 0:
            print(f"{what:<42} {worst:7.2f} {unit}")

    def idle(when: str) -> None:
        comm.barrier()
        start = cpu_seconds(pod[1])
        time.sleep(IDLE_SECONDS)
        report(f"idle sidecar {when}: CPU", 100 * (cpu_seconds(pod[1]) - start) / IDLE_SECONDS, "%")
        report(f"idle sidecar {when}: memory", mebibytes(pod[1], "VmRSS"), "MiB")

    idle("before")
    for size in 64, 640:
        comm.allreduce(x[: size << 18], "max", out=x[: size << 18])
        report(f"the sidecar's peak after {size} MiB", mebibytes(pod[1], "VmHWM"), "MiB")
    comm.allreduce(x, out=x)
    assert x.min() == x.max() == comm.size
    peak = sum(mebibytes(process, "VmHWM") for process in pod)
    report("a 2 GiB allreduce adds, at its peak", peak - before, "MiB")
    parts = {f"{size} MiB": x[: size << 18] for size in (64, 640)}
    calls = {n: [turns.timed(partial(comm.allreduce, p, "max", out=p))] for n, p in parts.items()}
    small, large = turns.race(comm, calls, rounds=3).values()
    report("640 MiB over 64 MiB: time", large / small, "times")
    idle("after")


if __name__ == "__main__":
    if "PACELINE_SOCKET" in os.environ:
        rank_main()
    else:
        sys.exit(subprocess.call(["paceline", "run", "-n", "2", "--", sys.executable, __file__]))
