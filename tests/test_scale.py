"""Many real pods on few cores, and networks that fail as a whole. `make test-large` has more."""

import os
import signal
import subprocess
import sys
import time

import faults
import numpy as np
import paceline
import pytest
from jobs import check, expect, gather_outside, marker, needs_namespaces, run, wait_until

MANY, CROWDED = (128, 32) if os.environ.get("LARGE") else (24, 8)


def every_collective(comm):
    rank, size = comm.rank, comm.size
    equal = np.testing.assert_array_equal
    comm.barrier()
    for length in 1, 512, 2048:
        x = np.arange(size * length)
        own, total = slice(rank * length, (rank + 1) * length), size * x + sum(range(size))
        equal(comm.allreduce(x + rank), total)
        equal(comm.reduce_scatter(x + rank), total[own])
        equal(comm.reduce(x + rank, root=1), total if rank == 1 else None)
        equal(comm.broadcast(x if rank == 2 else None, root=2), x)
        equal(comm.allgather(x[own]), x)
        equal(comm.gather(x[own], root=3), x if rank == 3 else None)
        equal(comm.scatter(x if rank == 4 else None, root=4), x[own])
        equal(
            comm.alltoall(x * size + rank), np.concatenate([x[own] * size + r for r in range(size)])
        )
    assert comm.split(rank % 3).allreduce(rank) == sum(range(rank % 3, size, 3))


def whole_life(comm):
    late, lost = 5, 6
    every_collective(comm)
    comm.barrier()
    if comm.rank != late:
        # Only one rank has a short timeout, and it waits for all others, so that none is late.
        if comm.rank == 0:
            others = [rank for rank in range(comm.size) if rank not in (0, late)]
            wait_until(lambda: all(marker(f"called {rank}").exists() for rank in others))
        pending = comm.allreduce(1, timeout=3 if comm.rank == 0 else None, async_op=True)
        marker(f"called {comm.rank}").touch()
        expect(paceline.StallError, [late], pending.wait, "never made the call")
    gather_outside(comm)
    size, comm = comm.size, comm.regroup()
    assert comm.size == size
    comm.barrier()
    if comm.rank == lost:
        wait_until(lambda: all(marker(f"left {r}").exists() for r in range(size) if r != lost))
        os.kill(faults.sidecar_pid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    marker(f"left {comm.rank}").touch()
    expect(paceline.PeerLostError, [lost], comm.barrier)
    assert comm.regroup().allreduce(1) == size - 1


@pytest.mark.alone
@pytest.mark.parametrize(("pods", "busy_loops"), [(MANY, 0), (CROWDED, 4)])
def test_many_pods_make_every_call_name_the_late_rank_and_outlive_a_loss(pods, busy_loops):
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(busy_loops)]
    try:
        job = run(whole_life, pods, flags=["--min-pods=2"])
    finally:
        for spinner in spinners:
            spinner.kill()
    check(job, [rank for rank in range(pods) if rank != 6])


def pauses(comm):
    """The late rank is 1. Pod 0 is punctual, but its sidecar stops while the others ask."""
    sidecars = comm.allgather(faults.sidecar_pid())
    gather_outside(comm)
    if comm.rank == 1:
        wait_until(lambda: all(marker(f"called {rank}").exists() for rank in (0, 2, 3)))
        os.kill(sidecars[0], signal.SIGSTOP)
        wait_until(marker("timed out").exists)
        os.kill(sidecars[0], signal.SIGCONT)
    else:
        pending = comm.allreduce(1, timeout=3, async_op=True)
        marker(f"called {comm.rank}").touch()
        expect(paceline.StallError, [1], pending.wait)
        marker("timed out").touch()
    gather_outside(comm, 1)


def test_a_punctual_rank_is_not_blamed_for_the_pause_of_its_sidecar():
    check(run(pauses, 4), range(4))


def blacked_out(comm, seconds):
    def ports(how):
        outside = [*faults.outside(), "ip", "link", "set"]
        for pod in range(comm.size):
            subprocess.run([*outside, f"port{pod}", *how], check=True)

    comm.barrier()
    gather_outside(comm)
    if comm.rank == 0:
        ports(["nomaster"])
    pending = comm.allreduce(np.ones(1 << 18), async_op=True)
    if comm.rank == 0:
        time.sleep(seconds)
        ports(["master", "bridge0"])
    assert (pending.wait() == 4).all() and comm.epoch == 1
    assert comm.regroup().allreduce(1) == 4


@needs_namespaces
@pytest.mark.parametrize(
    ("seconds", "flags"),
    [(20, ["--min-pods=2"]), (14, ["--min-pods=2", "--transport=tcp"]), (30, [])],
    ids=str,
)
def test_a_job_goes_on_with_all_pods_after_the_whole_network_was_down(seconds, flags):
    check(run(blacked_out, 4, flags=flags, arguments=(seconds,), mtu=1500), range(4))
