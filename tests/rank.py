"""Usage: rank.py MODULE FUNCTION ARGUMENTS. One rank of a job that `jobs.py` has started."""

import importlib
import os
import sys

import paceline
from jobs import TIME_LIMIT

if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    target = getattr(importlib.import_module(module), name)
    getattr(target, "on_rank", target)(paceline.connect(timeout=TIME_LIMIT), *eval(arguments))
    print("passed", os.environ["RANK"])
