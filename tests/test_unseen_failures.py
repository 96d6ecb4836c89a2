"""A call that fails is never passed over in silence, even if nobody waits for it."""

import multiprocessing
import os
import signal
import sys

import numpy as np
import paceline
import pytest
from jobs import check, expect, gather_outside, run, wait_until

REAL_PROCESSES = True

REPORT = "a call that nobody waited for failed: the ranks' calls differ"


def fails_unseen(comm, followers, status):
    failing = comm.split(0).allreduce(np.ones(1 + comm.rank), async_op=True)
    wait_until(failing.done)
    del failing
    for _ in range(followers):
        comm.barrier(async_op=True)
    comm.barrier()
    print("the program goes on", file=sys.stderr)
    gather_outside(comm)
    if status:
        sys.exit(status)


@pytest.mark.parametrize(("followers", "status"), [(0, 0), (20, 0), (0, 7)])
def test_it_is_printed_at_once_and_the_process_fails(followers, status):
    job = run(fails_unseen, 2, arguments=(followers, status))
    assert job.returncode == (status or 1) and job.stderr.count(REPORT) >= 2, job.stderr
    assert job.stderr.index(REPORT) < job.stderr.index("the program goes on")


def work_and_fail():
    comm = paceline.connect()
    comm.allreduce(np.ones(1 + comm.rank), async_op=True)


def has_a_worker(comm, method):
    worker = multiprocessing.get_context(method).Process(target=work_and_fail)
    worker.start()
    worker.join()
    assert worker.exitcode == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_fails_too(method):
    job = run(has_a_worker, 2, arguments=(method,))
    check(job, range(2))
    assert job.stderr.count(REPORT) == 2


def sees_its_failures(comm):
    late = comm.split(0).allreduce(np.ones(1 + comm.rank % 2), async_op=True)
    for handle in [comm.barrier(async_op=True) for _ in range(40)]:
        handle.wait()
    expect(paceline.MismatchError, [1], late.wait)
    comm.recv(2, async_op=True)
    gather_outside(comm)
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    first, *_ = [comm.barrier(async_op=True) for _ in range(3)]
    expect(paceline.PeerLostError, [2], first.wait)
    assert comm.regroup().allreduce(1) == 2


def test_a_failure_that_the_program_has_handled_costs_nothing():
    job = run(sees_its_failures, 3, flags=["--min-pods", "2"])
    check(job, range(2))
    assert "nobody waited" not in job.stderr
