"""What is slow is not lost: each of these ends with right results, in its first epoch."""

import os
import signal
import subprocess
import sys
import time

import faults
import numpy as np
import pytest
import wire
from jobs import check, needs_namespaces, on_ranks, run

# Twice the peer timeout.
SECONDS = 10


def work(comm, seconds):
    end, x = time.monotonic() + seconds, np.arange(100_001)
    while comm.allreduce(time.monotonic() < end, "lor"):
        total = comm.allreduce(x + comm.rank)
        np.testing.assert_array_equal(total, x * comm.size + sum(range(comm.size)))
    assert comm.epoch == 1


def late(comm):
    comm.barrier()
    # The warning comes after a quarter of the timeout. The simulator has minutes of delay.
    time.sleep(16 * (comm.rank == 2))
    assert comm.allreduce(comm.rank, label="late", timeout=32) == 6


def test_a_rank_may_be_late_for_longer_than_the_peer_timeout_and_is_named_meanwhile():
    job = run(late, 4)
    check(job, range(4))
    [line] = job.stderr.splitlines()
    assert "the job is stalled" in line and '"late"' in line and "waiting for rank 2 (" in line


@on_ranks((4, 1))
def test_a_sidecar_may_pause_for_two_seconds(comm):
    sidecars = comm.allgather(faults.sidecar_pid())
    for victim in 0, 2, 3:
        if comm.rank == 1:
            os.kill(sidecars[victim], signal.SIGSTOP)
        pending = comm.allreduce(np.ones(1 << 20), async_op=True)
        if comm.rank == 1:
            time.sleep(2)
            os.kill(sidecars[victim], signal.SIGCONT)
        assert (pending.wait() == 4).all()
        work(comm, 1)


@pytest.mark.alone
@on_ranks((4, 1))
def test_all_cores_may_be_saturated(comm):
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        work(comm, SECONDS)
    finally:
        for spinner in spinners:
            spinner.kill()


def impaired(comm, how):
    wire.impair(comm.rank, wire.Link(**how))
    comm.barrier()
    work(comm, SECONDS)


@needs_namespaces
@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="no access to /dev/net/tun")
@pytest.mark.parametrize("how", [{"loss": 0.02}, {"delay_seconds": 0.05}], ids=str)
def test_the_network_may_lose_and_delay_packets(how):
    check(run(impaired, 4, arguments=(how,), mtu=1500), range(4))
