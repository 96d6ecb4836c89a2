"""Usage: rank.py MODULE FUNCTION ARGUMENTS. Runs a test function as one rank; see `jobs.run`."""

import gc
import importlib
import os
import sys

if __name__ == "__main__":
    # Ranks spend most of their time on imports, and a third of that on collecting no garbage.
    gc.disable()
    module, jobs, paceline = map(importlib.import_module, [sys.argv[1], "jobs", "paceline"])
    gc.freeze()
    gc.enable()

    target = getattr(module, sys.argv[2])
    getattr(target, "on_rank", target)(
        paceline.connect(timeout=jobs.TIME_LIMIT), *eval(sys.argv[3])
    )
    print("passed", os.environ["RANK"])
