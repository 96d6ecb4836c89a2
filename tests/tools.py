"""What ranks use to look at their own job while it works."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jobs import PACELINE, finish


def tool(*words):
    done = finish([PACELINE, *words])
    assert not done.stderr, done.stderr
    return done.stdout


def ask(name):
    return json.loads(tool(name, "--json"))


def named(report):
    return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]


def train(comm, look, *, seconds=0.02, values=1024):
    """Makes steps of `seconds` and an allreduce, until rank 0's `look()` has returned."""
    with ThreadPoolExecutor() as pool:
        looking = pool.submit(look) if comm.rank == 0 else None
        while not comm.allreduce(np.full(values, bool(looking and looking.done()), "f4"))[0]:
            time.sleep(seconds)
        return looking and looking.result()


def first(name, condition):
    """The tool's first report that meets the condition."""
    deadline = time.monotonic() + 90
    while not condition(report := ask(name)):
        assert time.monotonic() < deadline, report
        time.sleep(0.2)
    return report
