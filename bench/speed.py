"""All comparisons of speed, each in a job of its own. Writes bench/results and the docs' plots."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import collectives
import plots

BENCH = Path(__file__).parent
RESULTS = BENCH / "results"
SWEEP = f"--collectives {' '.join(collectives.NAMES)} --sizes 8 4K 256K 4M 256M --rounds 2"
SEVEN_TO_ONE = "--pods 8 --collectives gather --sizes 64M --peers gloo"
MANY_PODS = "--collectives allreduce broadcast --sizes 8 4K 32K 128K 256K --peers gloo --rounds 5"
JOBS = {
    "mtu-1500": "compare.py --peers gloo mpi limit --cpu --rounds 11",
    "mtu-9000": "compare.py --mtu 9000 --sizes 256K 4M 64M --cpu --rounds 11",
    "2-pods-of-4": "compare.py --ranks-per-pod 4 --sizes 4K 64M --rounds 5",
    "1-pod-of-4": "compare.py --pods 1 --ranks-per-pod 4 --sizes 4K 64M --peers mpi",
    "tcp": "compare.py '--run-flags=--transport tcp' --sizes 4K 256K 64M --peers gloo",
    "tcp-plain": "compare.py '--run-flags=--transport tcp-plain' --sizes 4K 256K 64M --peers gloo",
    "small-buffer": "compare.py '--run-flags=--socket-buffer 208K' --sizes 64M --peers gloo",
    "busy-cores": "compare.py --busy --peers gloo",
    "7-to-1": f"compare.py {SEVEN_TO_ONE}",
    "7-to-1-small-buffer": f"compare.py '--run-flags=--socket-buffer 208K' {SEVEN_TO_ONE}",
    "12-pods": f"compare.py --pods 12 {MANY_PODS}",
    "32-pods": f"compare.py --pods 32 {MANY_PODS}",
    "loss": "compare.py --loss 0.01 --sizes 256K 4M --peers gloo",
    "delay": "compare.py --delay-ms 10 --sizes 4K 4M --peers gloo --rounds 3",
    "delay-and-loss": "compare.py --delay-ms 10 --loss 0.01 --sizes 1M --peers gloo --rounds 3",
    "sweep-1500": f"compare.py {SWEEP}",
    "sweep-9000": f"compare.py --mtu 9000 {SWEEP}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(JOBS)}; by default all")
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"no job is called {unknown.pop()}")
    RESULTS.mkdir(exist_ok=True)
    results: dict[str, Any] = {}
    for name in names:
        (script, *flags), file = shlex.split(JOBS[name]), RESULTS / f"{name}.json"
        print(f"{name}: {JOBS[name]}", flush=True)
        subprocess.run([sys.executable, BENCH / script, *flags, "--json", file], check=True)
        results[name] = json.loads(file.read_text())
    sweeps = {f"MTU {name[6:]}": rows for name, rows in results.items() if name[:6] == "sweep-"}
    if len(sweeps) == 2:
        plots.draw(sweeps, BENCH.parent / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
