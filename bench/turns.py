"""Timing by turns. A machine's speed drifts from minute to minute, so contestants alternate."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import paceline

Turn = Callable[[int], float]
"""Makes so many calls, and gives the seconds that one took on this rank."""

TURN_SECONDS = 0.2
# The kernel counts CPU time in steps of 10 ms.
CPU_SECONDS = 1


def timed(call: Callable[[], Any], policy: int = os.SCHED_OTHER) -> Turn:
    def turn(calls: int) -> float:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setscheduler(int(thread), policy, os.sched_param(0))
        call()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    return turn


def busy_seconds() -> float:
    """The CPU time of the whole machine, which includes the sidecars and the kernel's network."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(comm: paceline.Communicator, way: Turn, seconds: float) -> float:
    """The CPU time that all ranks together spend on a call that takes about `seconds`."""
    calls = max(2, int(CPU_SECONDS / seconds))
    comm.barrier()
    before = busy_seconds()
    way(calls)
    return (busy_seconds() - before) / (calls + 1)


def gloo_turns(call: Callable[[], Any]) -> list[Turn]:
    """Where cores are short, Gloo's threads spin on each other unless they are in SCHED_BATCH."""
    return [timed(call, os.SCHED_BATCH), timed(call)]


def race(
    comm: paceline.Communicator, contestants: Mapping[str, list[Turn]], rounds: int
) -> dict[str, float]:
    """Each contestant's median seconds for a call, on the slowest rank and in its best way."""
    times: dict[Turn, list[float]] = {way: [] for ways in contestants.values() for way in ways}
    for _ in range(1 + rounds):
        for way, seconds in times.items():
            calls = max(1, int(TURN_SECONDS / seconds[-1])) if seconds else 2
            seconds.append(float(comm.allreduce(way(calls), "max")))
    return {
        name: min(statistics.median(times[way][1:]) for way in ways)
        for name, ways in contestants.items()
    }
