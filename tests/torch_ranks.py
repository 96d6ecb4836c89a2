"""Runs test functions as ranks that start their own sidecars, as under `mp.spawn`.

They are forked from a server that has torch loaded, since each import of it takes seconds.
"""

import importlib
import multiprocessing
import os
import signal
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import fork_server
import torch
import torch.distributed as dist
from jobs import TIME_LIMIT
from paceline._torch import sidecars

SIZE = 4
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", *fork_server.TORCH, "paceline._torch.backend"])


def folder():
    """One that the ranks share."""
    return Path(os.environ["RANKS_FOLDER"])


def initialize(rank, size=SIZE, backend="paceline", seconds=TIME_LIMIT / 2):
    where, timeout = f"file://{folder()}/store", timedelta(seconds=seconds)
    dist.init_process_group(backend, where, timeout, size, rank)


def _rank(module, name, rank, shared, arguments, initializes):
    os.environ["RANKS_FOLDER"] = shared
    # Two pods of two ranks, so that calls cross both shared memory and QUIC.
    sidecars._RANKS_PER_POD = 2
    torch.set_num_threads(1)
    target = getattr(importlib.import_module(module), name)
    if initializes:
        initialize(rank)
    getattr(target, "on_rank", target)(rank, *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def run(function, *arguments, initializes=True, killed=()):
    """Calls `function(rank, *arguments)` on every rank, and checks how each ends."""
    with tempfile.TemporaryDirectory() as shared:
        target = function.__module__, function.__name__
        ranks = [
            _context.Process(target=_rank, args=(*target, rank, shared, arguments, initializes))
            for rank in range(SIZE)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIME_LIMIT
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        endings = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
    assert endings == [-signal.SIGKILL if rank in killed else 0 for rank in range(SIZE)]


def on_ranks(function):
    def test():
        run(function)

    test.on_rank = function
    return test
