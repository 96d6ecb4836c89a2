"""What ranks use to look at their own job while it works."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import PACELINE, finish

needs_nft = pytest.mark.skipif(
    not (shutil.which("nft") and shutil.which("ethtool")), reason="nft or ethtool is not installed"
)


def tool(*words):
    done = finish([PACELINE, *words])
    assert not done.stderr, done.stderr
    return done.stdout


def ask(name):
    return json.loads(tool(name, "--json"))


def named(report):
    return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]


def train(comm, look, *, seconds=0.02, values=1024, step=None):
    """Makes steps, each a pause or `step()` and an allreduce, until rank 0's `look()` returns."""
    with ThreadPoolExecutor() as pool:
        looking = pool.submit(look) if comm.rank == 0 else None
        while not comm.allreduce(np.full(values, bool(looking and looking.done()), "f4"))[0]:
            step() if step else time.sleep(seconds)
        return looking and looking.result()


def first(name, condition):
    """The tool's first report that meets the condition."""
    deadline = time.monotonic() + 90
    while not condition(report := ask(name)):
        assert time.monotonic() < deadline, report
        time.sleep(0.2)
    return report
