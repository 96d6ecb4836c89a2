"""Ranks that start again beside their sidecar, and what they save there."""

import os
import signal
import sys
import threading
import time

import faults
import numpy as np
import paceline
import pytest
from jobs import check, expect, gather_outside, marker, on_ranks, run, wait_until
from numpy.testing import assert_array_equal

REAL_PROCESSES = True


def restarts():
    return int(os.environ["PACELINE_RESTART_COUNT"])


@on_ranks((2, 2))
def test_each_rank_loads_a_copy_of_what_it_last_saved(comm):
    assert comm.load("weights") is None
    for x in (
        np.float16(comm.rank),
        np.empty((0, 3)),
        np.arange(3_000_000).reshape(3, -1).T + comm.rank,
    ):
        comm.save("weights", changed := np.array(x))
        changed += 1
        assert_array_equal(comm.load("weights"), x, strict=True)
    out = np.empty_like(x)
    assert comm.load("weights", out=out) is out and (out == x).all()
    assert comm.load("Weights") is None
    if comm.rank == 1:
        expect(paceline.UsageError, [], lambda: comm.load("weights", out=np.ones(2)), "holds int64")
        expect(paceline.UsageError, [], lambda: comm.save("k" * 1025, 1), "1024")
    assert comm.allreduce(1) == 4, "one rank's refused save is no call of the group"


@on_ranks((1, 2), flags=["--max-saved-bytes", "1000000"])
def test_a_save_past_the_pods_budget_is_refused_and_loses_nothing(comm):
    for value in range(5):
        comm.save("a", np.full(400_000, value, np.uint8))
    comm.barrier()
    for key, size in ("a", 700_000), ("b", 300_000):
        with pytest.raises(paceline.UsageError, match="may save 1000000 bytes"):
            comm.save(key, np.zeros(size, np.uint8))
    assert comm.load("b") is None and comm.load("a").tolist() == [4] * 400_000


def dies_saving(comm):
    if (saved := comm.load("state")) is not None:
        assert saved.min() == saved.max() > 0
    if restarts() < 5:
        x = np.ones(1 << 26, np.uint8)
        start = time.monotonic()
        comm.save("state", x)
        # Each life ends at another point of a save.
        seconds = (time.monotonic() - start) * (restarts() + 0.5) / 5
        other = x + 1
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
        while True:
            comm.save("state", other)
            comm.save("state", x)
    assert saved.size == 1 << 26


def test_a_save_is_whole_or_absent_when_the_trainer_dies_in_it():
    check(run(dies_saving, 1, flags=["--max-restarts", "5"]), [0])


def all_exit(comm, failures):
    assert comm.load("lives") == (restarts() or None)
    comm.save("lives", restarts() + 1)
    assert comm.allreduce(restarts()) == comm.size * restarts()
    gather_outside(comm, restarts())
    if restarts() < failures and comm.rank == restarts():
        sys.exit(7)
    comm.barrier()


def test_ranks_that_exit_together_use_one_restart():
    job = run(all_exit, 2, 2, flags=["--max-restarts", "3"], arguments=(3,))
    check(job, range(4))
    assert "rank 2 exited with status 7; starting it again (restart 3 of 3)" in job.stderr


def test_the_job_fails_when_its_restarts_are_used_up():
    job = run(all_exit, 2, 2, flags=["--max-restarts", "1"], arguments=(2,))
    check(job, [], status=7)
    assert "rank 1 failed first: it exited with status 7" in job.stderr


def others_regroup(comm, what):
    if comm.epoch == 1:
        comm.save("pid", os.getpid())
        gather_outside(comm)
        if comm.rank == 1:
            if what == "trainer, beside a frozen sidecar":
                os.kill(faults.sidecar_pid(), signal.SIGSTOP)
            os.kill(faults.sidecar_pid() if what == "sidecar" else os.getpid(), signal.SIGKILL)
            wait_until(marker("never").exists)
        expect(paceline.PeerLostError, [1], comm.barrier)
        comm = comm.regroup()
    saved = comm.load("pid")
    assert (saved is None) == (what != "trainer" and comm.rank == 1)
    assert comm.allgather(bool(saved == os.getpid())).tolist() == [True, False, True]


@pytest.mark.parametrize("what", ["trainer", "sidecar", "trainer, beside a frozen sidecar"])
def test_the_others_may_regroup_and_keep_their_processes(what):
    flags = ["--max-restarts", "1", "--grace", "0"]
    check(run(others_regroup, 3, flags=flags, arguments=(what,)), range(3))


def opens_format_1(comm):
    """The step, and then the arrays in the order of their names."""
    saved = bytes.fromhex("0700000000000000 0100 0200 0000c03f")
    comm.save("paceline.elastic/1/1", np.frombuffer(saved, np.uint8))
    state = {"b": np.zeros(1, np.float32), "a": np.zeros(2, np.int16)}
    assert paceline.elastic.Training(state, save_every=1).step == 7
    assert (state["a"].tolist(), state["b"].tolist()) == ([1, 2], [1.5])


def test_a_saved_training_of_format_1_opens():
    check(run(opens_format_1, 1), [0])


def opens_records_of_format_1(comm):
    """No restart, two trainings of earlier programs, and not yet back at step 9 of the third."""
    comm.save("paceline.elastic.life/1", np.array([0, 2, 0]))
    comm.save("paceline.elastic.name/1/used", np.array(0))
    with pytest.raises(paceline.UsageError, match="a name of its own"):
        paceline.elastic.Training([np.zeros(1)], name="used")
    comm.save("paceline.milestone/1", np.array([3, 9]))
    comm.save("paceline.elastic/1/3", np.array([7, 11]).view(np.uint8))
    state = np.zeros(1, np.int64)
    assert paceline.elastic.Training([state]).step == 7 and state == 11
    with pytest.raises(paceline.Error, match="at least 9 steps"):
        next(paceline.elastic.Training([state]).steps(lambda *_: None))


def test_a_life_and_a_milestone_of_format_1_open():
    check(run(opens_records_of_format_1, 1, flags=["--max-restarts", "1"]), [0])
