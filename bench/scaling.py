"""How one large allreduce scales with the sidecars' lanes. It needs cores to spare."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

LANES = 1, 2, 4, 8
PODS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to compare.py.")
    parser.add_argument("--ranks-per-pod", type=int, default=1)
    args, others = parser.parse_known_args()
    cores = len(os.sched_getaffinity(0))
    for lanes in LANES:
        if lanes > 1 and PODS * lanes > cores:
            print(f"{lanes} lanes: skipped, since there are only {cores} cores")
            continue
        print(f"{lanes} lanes:", flush=True)
        shape = [f"--ranks-per-pod={args.ranks_per_pod}", f"--run-flags=--lanes={lanes}"]
        compare = [sys.executable, str(Path(__file__).with_name("compare.py")), *shape]
        subprocess.run([*compare, "--sizes=256M", "--peers=gloo", "--cpu", *others], check=True)


if __name__ == "__main__":
    main()
