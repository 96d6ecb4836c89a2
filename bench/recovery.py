"""How soon the survivors know of a loss, and how soon they finish their next allreduce."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time

import faults
import network
import numpy as np
import paceline

PODS = 4
VICTIMS = [0, 2, 3] * 3
# The most seconds until all know, and until all have gone on.
TARGETS = {"trainer killed": (0.2, 2), "sidecar killed": (None, 2), "pod cut off": (None, 7)}


def rank_main(fault: str, victim: int) -> None:
    comm, x = paceline.connect(), np.ones(1 << 18, np.float32)
    sidecar, steps = faults.sidecar_pid(), 200 + os.getppid() % 200
    try:
        while True:
            comm.allreduce(x)
            steps -= 1
            if comm.rank == victim and steps == 0:
                print(json.dumps({"fault": time.monotonic()}))
                if fault == "pod cut off":
                    faults.cut_off()
                else:
                    os.kill(os.getpid() if fault == "trainer killed" else sidecar, signal.SIGKILL)
                signal.pause()
    except paceline.PeerLostError as error:
        knows, named = time.monotonic(), error.ranks
    total = comm.regroup().allreduce(x)
    print(json.dumps({"knows": knows, "goes on": time.monotonic()}))
    assert named == [victim] and (total == PODS - 1).all()


def trial(fault: str, victim: int) -> tuple[float, float]:
    flags = ["-n", str(PODS), "--min-pods", "2", "--grace", "0", *network.RUN_FLAGS]
    job = ["paceline", "run", *flags, "--", sys.executable, __file__, fault, str(victim)]
    words = [*network.inside(PODS, 1500), *job]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    start, *survivors = map(json.loads, done.stdout.splitlines())
    assert len(survivors) == PODS - 1
    knows, goes_on = (max(each[key] for each in survivors) for key in ("knows", "goes on"))
    return knows - start["fault"], goes_on - start["fault"]


def main() -> None:
    network.require()
    print(
        f"seconds for the slowest of {PODS - 1} survivors: median and worst of {len(VICTIMS)} jobs"
    )
    for fault, targets in TARGETS.items():
        trials = [trial(fault, victim) for victim in VICTIMS]
        columns = zip(("knows", "goes on"), zip(*trials, strict=True), targets, strict=True)
        for what, times, target in columns:
            verdict = (
                f"target {target}: {'met' if max(times) <= target else 'MISSED'}" if target else ""
            )
            print(
                f"{fault:<15} {what:<8} {statistics.median(times):.3f} {max(times):.3f} {verdict}"
            )


if __name__ == "__main__":
    rank_main(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
