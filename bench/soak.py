"""An elastic job under random faults. It fails on a wrong value, a hang or a leak.

Then it measures the step rate with a trainer killed every 15 s, against the undisturbed rate.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import faults
import network
import numpy as np
import paceline
from numpy.typing import NDArray

PODS = 4
# A step's work is shared among the ranks, so a job that lacks a pod is slower.
ROWS, ROW_SECONDS, COLUMNS = 12, 0.03, 1 << 17
START_SECONDS = 3
HANG_SECONDS = 60
WRONG = "WRONG VALUE"


def rank_main() -> None:
    pod = Path(os.environ["PACELINE_SOCKET"]).parent.name
    print("pod", pod, os.getpid(), faults.sidecar_pid())
    # A real trainer takes seconds to import its libraries.
    time.sleep(START_SECONDS)
    columns, state = np.arange(COLUMNS), np.zeros(COLUMNS, np.int64)

    def compute(comm: paceline.Communicator, step: int) -> NDArray[np.int64]:
        rows = range(comm.rank, ROWS, comm.size)
        time.sleep(ROW_SECONDS * len(rows))
        total: NDArray[np.int64] = comm.allreduce(sum(columns * row + step for row in rows))
        if (total != columns * sum(range(ROWS)) + step * ROWS).any():
            print(WRONG, "in the sum of step", step)
        return total

    training = paceline.elastic.Training([state], save_every=20, attempts=1000)
    for total in training.steps(compute):
        state += total
        done = training.step + 1
        if (state != columns * sum(range(ROWS)) * done + ROWS * done * (done - 1) // 2).any():
            print(WRONG, "in the state after step", training.step)
        print("step", done, training.comm.size)


class Job:
    """`paceline run`, and what its ranks have said."""

    def __init__(self, folder: str) -> None:
        flags = f"-n {PODS} --min-pods 2 --max-restarts 100000 --timeout 8 --grace 2".split()
        self.process = subprocess.Popen(
            ["paceline", "run", *flags, *network.RUN_FLAGS, "--", sys.executable, __file__],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "TMPDIR": folder},
        )
        self.pids: dict[int, tuple[int, int]] = {}
        self.step = self.size = 0
        self.stepped_at, self.longest_pause = time.monotonic(), 0.0
        self.log: list[str] = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or []:
            match line.split():
                case ["pod", pod, trainer, sidecar]:
                    self.pids[int(pod)] = int(trainer), int(sidecar)
                case ["step", step, size]:
                    pause = time.monotonic() - self.stepped_at
                    self.longest_pause = max(self.longest_pause, pause if self.step else 0)
                    self.step, self.size, self.stepped_at = int(step), int(size), time.monotonic()
                case _:
                    self.note(line.rstrip())

    def note(self, text: str) -> None:
        self.log.append(f"{time.monotonic():.2f} step {self.step}: {text}")

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            sys.exit("\n".join([*self.log, f"FAILED: {problem}"]))

    def watch(self, until: Callable[[], bool]) -> None:
        while not until():
            self.require(self.process.poll() is None, "the job has ended")
            self.require(time.monotonic() < self.stepped_at + HANG_SECONDS, "the job hangs")
            time.sleep(0.05)
        self.require(not any(WRONG in line for line in self.log), "a wrong value")

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.watch(lambda: time.monotonic() >= end)

    def recover(self) -> None:
        """Waits for 50 steps in a row with all pods. A pod that was cut off may sit out 320 s."""
        since, end = self.step, time.monotonic() + 400

        def is_whole() -> bool:
            nonlocal since
            self.require(time.monotonic() < end, "a pod has not come back")
            since = min(since, self.step) if self.size == PODS else self.step
            return self.step >= since + 50

        self.watch(is_whole)

    def holdings(self) -> dict[str, tuple[float, int]]:
        """The most MiB and descriptors that a process of each kind holds."""

        def most(*pids: int) -> tuple[float, int]:
            pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
            descriptors = (len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
            return max(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20, max(descriptors)

        trainers, sidecars = zip(*self.pids.values(), strict=True)
        return {
            "run": most(self.process.pid),
            "sidecar": most(*sidecars),
            "trainer": most(*trainers),
        }

    def signal(self, pid: int, number: signal.Signals) -> None:
        with contextlib.suppress(OSError):
            # The process may have ended, and its number gone to a stranger.
            if f"PPid:\t{self.process.pid}\n" in Path(f"/proc/{pid}/status").read_text():
                os.kill(pid, number)


@contextlib.contextmanager
def started() -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder)
        try:
            job.recover()
            yield job
        finally:
            job.process.terminate()
            job.process.wait()
        left = [pid for pids in job.pids.values() for pid in pids if Path(f"/proc/{pid}").exists()]
        job.require(not left and not os.listdir(folder), "processes or files are left behind")


def inflict(job: Job, chance: random.Random) -> tuple[str, threading.Timer]:
    """Causes one fault, and starts the timer that heals it."""
    pod, other = chance.sample(range(PODS), 2)
    trainer, sidecar = job.pids[pod]
    # Pod 0 keeps its processes unless the job ends them, so that a leak has time to show.
    mortal = job.pids[pod or other]
    choices: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {
        "trainer killed": (lambda: job.signal(mortal[0], signal.SIGKILL), lambda: None),
        "sidecar killed": (lambda: job.signal(mortal[1], signal.SIGKILL), lambda: None),
        "trainer frozen": (
            lambda: job.signal(trainer, signal.SIGSTOP),
            lambda: job.signal(trainer, signal.SIGCONT),
        ),
        "sidecar frozen": (
            lambda: job.signal(sidecar, signal.SIGSTOP),
            lambda: job.signal(sidecar, signal.SIGCONT),
        ),
        "pod cut off": (
            lambda: faults.ip(f"link set port{pod} nomaster"),
            lambda: faults.ip(f"link set port{pod} master bridge0"),
        ),
        "link broken": (
            lambda: faults.ip(f"-n pod{pod} {faults.mute_towards(other)}"),
            lambda: faults.ip(f"-n pod{pod} neighbour flush nud permanent"),
        ),
    }
    name, seconds = chance.choice(list(choices)), chance.uniform(0.5, 12)
    job.note(f"FAULT: {name}, pods {pod} and {other}, {seconds:.1f} s")
    cause, heal = choices[name]
    cause()
    timer = threading.Timer(seconds, heal)
    timer.start()
    return name, timer


def soak(seconds: float, seed: int) -> None:
    print(f"{seconds:.0f} s of faults, from seed {seed}")
    with started() as job:
        chance, before, end = random.Random(seed), job.holdings(), time.monotonic() + seconds
        inflicted = []
        while time.monotonic() < end:
            inflicted.append(inflict(job, chance))
            job.run_for(chance.uniform(2, 8))
        steps = job.step
        job.watch(lambda: not any(timer.is_alive() for _, timer in inflicted))
        job.recover()
        print(
            *(f"{name}: {n}" for name, n in Counter(name for name, _ in inflicted).items()),
            sep=", ",
        )
        print(f"{steps} right steps; the longest pause was {job.longest_pause:.1f} s")
        for kind, (memory, descriptors) in job.holdings().items():
            had = before[kind]
            print(
                f"{kind}: {had[0]:.0f} to {memory:.0f} MiB, {had[1]} to {descriptors} descriptors"
            )
            job.require(memory < had[0] + 32 and descriptors <= had[1] + 2, f"a {kind} leaks")


def step_rate(seconds: float) -> None:
    with started() as job:
        rates, victims = [], itertools.cycle(range(PODS))
        for periods, kills in (2, False), (max(1, round(seconds / 15)), True):
            start, first = time.monotonic(), job.step
            for _ in range(periods):
                if kills:
                    job.signal(job.pids[next(victims)][0], signal.SIGKILL)
                job.run_for(15)
            rates.append((job.step - first) / (time.monotonic() - start))
        calm, disturbed = rates
        print(f"steps a second: {calm:.2f} undisturbed, {disturbed:.2f} with a kill every 15 s")
        print(f"that keeps {disturbed / calm:.1%}; the target is 85%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of random faults")
    parser.add_argument("--rate-seconds", type=float, default=120, help="of a kill every 15 s")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    arguments = parser.parse_args()
    if not Path("/run/netns/pod0").exists():
        network.require()
        sys.exit(subprocess.call([*network.inside(PODS, 1500), sys.executable, *sys.argv]))
    if arguments.seconds:
        soak(arguments.seconds, arguments.seed)
    if arguments.rate_seconds:
        step_rate(arguments.rate_seconds)


if __name__ == "__main__":
    rank_main() if "PACELINE_SOCKET" in os.environ else main()
