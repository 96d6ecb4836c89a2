"""Ranks that die, freeze, leave or come late, as real processes."""

import atexit
import os
import signal
import sys
import threading
import time

import faults
import jobs
import numpy as np
import paceline
import pytest
from jobs import check, expect, gather_outside, marker, needs_namespaces, on_ranks, run, wait_until

REAL_PROCESSES = True


def when_moving(x, action):
    """Acts once an in-place sum of ones is under way."""
    threading.Thread(target=lambda: wait_until(lambda: x[0] != 1) and action(), daemon=True).start()


def reduce_forever(comm, x, **options):
    while True:
        comm.allreduce(x, out=x, **options)


def killed(comm, victim, in_call):
    x = np.ones(1 << 24, np.uint8)
    side, pids = comm.split(comm.rank == victim), comm.allgather(os.getpid())
    gather_outside(comm)
    if comm.rank == victim:
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        when_moving(x, die) if in_call else die()
    expect(paceline.PeerLostError, [victim], lambda: reduce_forever(comm, x), f"rank {victim} .pod")
    expect(paceline.PeerLostError, [victim], side.barrier)
    if comm.local_rank == 1:
        wait_until(lambda: jobs.is_gone(pids[comm.rank - 1]))
    expect(paceline.PeerLostError, [victim], comm.regroup, "cannot join a new epoch")


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
@pytest.mark.parametrize(("victim", "in_call"), [(0, True), (2, False), (2, True), (3, True)])
def test_a_killed_trainer_is_named_by_all_others(shape, victim, in_call):
    job = run(killed, *shape, arguments=(victim, in_call))
    check(job, [rank for rank in range(4) if rank != victim], status=137)
    assert f"rank {victim} failed first: it was killed by signal 9" in job.stderr


def survive(comm, victim, how):
    first, per_pod = comm, int(os.environ["LOCAL_WORLD_SIZE"])
    pod = list(range(victim - victim % per_pod, victim - victim % per_pod + per_pod))
    survivors = [rank for rank in range(comm.size) if rank not in pod]
    comm.barrier()
    gather_outside(comm)
    if comm.rank == victim:
        if how == "cut":
            faults.cut_off()
        else:
            target = faults.sidecar_pid() if how == "sidecar" else os.getpid()
            os.kill(target, signal.SIGSTOP if how == "freeze" else signal.SIGKILL)
        expect(paceline.PeerLostError, [victim], comm.barrier) if how == "sidecar" else time.sleep(
            600
        )
        sys.exit(1)
    error, timeout = (paceline.StallError, 3) if how == "freeze" else (paceline.PeerLostError, None)
    expect(error, [victim], lambda: reduce_forever(comm, np.ones(100_000), timeout=timeout))
    comm = comm.regroup()
    assert (comm.epoch, comm.size) == (2, len(survivors))
    assert comm.allgather(first.rank).tolist() == survivors and survivors[comm.rank] == first.rank
    assert (comm.allreduce(np.ones(1 << 20)) == comm.size).all()
    expect(paceline.UsageError, [], first.barrier, "use the one that regroup")


@pytest.mark.parametrize(
    ("victim", "how"),
    [(0, "kill"), (3, "kill"), (1, "sidecar"), (0, "freeze"), (2, "freeze"), (3, "freeze")],
)
def test_with_min_pods_the_survivors_regroup_and_go_on(victim, how):
    job = run(survive, 4, flags=["--min-pods", "2", "--grace", "1"], arguments=(victim, how))
    check(job, [rank for rank in range(4) if rank != victim])


def test_a_pod_goes_with_any_of_its_ranks():
    job = run(survive, 3, 2, flags=["--min-pods", "2"], arguments=(3, "kill"))
    check(job, [0, 1, 4, 5])
    assert "cannot join a new epoch: rank 3" in job.stderr


@needs_namespaces
@pytest.mark.parametrize("victim", [0, 2, 3])
def test_a_pod_that_is_cut_off_is_named_and_left_behind(victim):
    flags = ["--min-pods", "2", "--grace", "1"]
    job = run(survive, 4, flags=flags, arguments=(victim, "cut"), mtu=1500)
    check(job, [rank for rank in range(4) if rank != victim])


def loses_a_link(comm, ends):
    comm.barrier()
    gather_outside(comm)
    if comm.rank == ends[0]:
        faults.ip(faults.mute_towards(ends[1]))
    ends = sorted(ends)
    text = f"the link between rank {ends[0]} .* and rank {ends[1]} .* is broken"
    expect(paceline.PeerLostError, ends, lambda: reduce_forever(comm, np.ones(100_000)), text)
    assert comm.regroup().allgather(comm.rank).tolist() == [r for r in range(4) if r != ends[1]]


@needs_namespaces
@pytest.mark.parametrize("ends", [(0, 1), (2, 1), (3, 0)], ids=str)
def test_a_link_that_is_broken_one_way_names_both_ends_and_costs_one(ends):
    job = run(loses_a_link, 4, flags=["--min-pods", "2"], arguments=(ends,), mtu=1500)
    check(job, [rank for rank in range(4) if rank != max(ends)])


def big_sum(comm):
    x = np.arange(3_000_001) + comm.rank
    np.testing.assert_array_equal(comm.allreduce(x), np.arange(3_000_001) * 3 + 3)


@needs_namespaces
@pytest.mark.parametrize("mtu", [1280, 1500, 9000])
def test_large_calls_cross_a_network_of_any_mtu(mtu):
    check(run(big_sum, 3, flags=["--lanes", "2"], mtu=mtu), range(3))


@on_ranks((4, 1), (2, 2))
def test_a_timeout_names_the_rank_that_never_came_and_what_it_is_doing(comm):
    other = comm.split(0)
    if comm.rank == 2:
        waiting = other.recv(0, async_op=True)
        other.send(0, 0)
        waiting.wait()
    else:
        if comm.rank == 0:
            other.recv(2)
        else:
            wait_until(marker(f"in {comm.rank - 1 - (comm.rank == 3)}").exists)
        handle = comm.allreduce(np.ones(3), timeout=2 if comm.rank == 3 else None, async_op=True)
        marker(f"in {comm.rank}").touch()
        expect(
            paceline.StallError,
            [2],
            handle.wait,
            "rank 2 .* never made the call; rank 2 is in recv",
        )
        if comm.rank == 0:
            other.send(0, 2)
    expect(paceline.StallError, [2], comm.barrier)
    assert comm.regroup().allreduce(1) == 4


def freezes_in_a_call(comm):
    x = np.ones(1 << 27, np.uint8)
    pids = comm.allgather(os.getpid())
    if comm.rank == 1:
        when_moving(x, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    # The first call goes on long after its first chunk, so the freeze falls inside it.
    expect(
        paceline.StallError,
        [1],
        lambda: comm.allreduce(x, out=x, timeout=4),
        "stopped in the middle",
    )
    os.kill(pids[1], signal.SIGCONT) if comm.rank == 0 else None


def test_a_rank_that_freezes_inside_a_call_is_named():
    check(run(freezes_in_a_call, 3), range(3))


@on_ranks((3, 1), flags=["--timeout", "2"])
def test_the_jobs_timeout_applies_to_messages_too(comm):
    if comm.rank == 2:
        comm.send(1, 0, tag=9)
    comm.barrier(timeout=100)
    if comm.rank == 0:
        expect(paceline.StallError, [2], lambda: comm.recv(2), "timed out after 2s.* with tag 9")
    else:
        expect(paceline.StallError, [2], lambda: comm.recv(0, timeout=100))


@on_ranks((4, 1), (2, 2))
def test_a_rank_that_exits_cleanly_is_lost_only_to_calls_that_it_never_made(comm):
    pids = comm.allgather(os.getpid())
    assert (comm.allreduce(np.ones(1 << 20)) == 4).all()
    if comm.rank == 1:
        return comm.send(np.arange(3), 3)
    wait_until(lambda: jobs.is_gone(pids[1]))
    if comm.rank == 3:
        assert comm.recv(1).tolist() == [0, 1, 2]
    expect(paceline.PeerLostError, [1], lambda: comm.recv(1), "exited with status 0")
    expect(paceline.PeerLostError, [1], lambda: comm.send(np.ones(1), 1))
    expect(paceline.PeerLostError, [1], comm.barrier, "without making collective 3 of the world")


@on_ranks((3, 1))
def test_closing_a_group_or_regrouping_fails_the_others_later_calls(comm):
    group = comm.split(0)
    if comm.rank == 2:
        group.close()
    else:
        expect(paceline.PeerLostError, [2], group.barrier, "closed the communicator")
    comm.barrier()
    if comm.rank != 0:
        expect(paceline.PeerLostError, [0], comm.barrier, r"called regroup\(\)")
    assert comm.regroup().allgather(comm.rank).tolist() == [0, 1, 2]


@on_ranks((3, 1))
def test_an_exit_lets_calls_that_nobody_waited_for_finish(comm):
    x = np.ones(1 << 20)
    comm.barrier()
    if comm.rank == 1:
        comm.allreduce(x, async_op=True)
        comm.send(x, 0, async_op=True)
        return atexit.register(marker().touch)
    wait_until(marker().exists)
    assert comm.allreduce(x).min() == 3
    assert comm.rank != 0 or comm.recv(1).min() == 1


def exits_with_calls_open(comm, status):
    comm.barrier()
    gather_outside(comm)
    if status == 0:
        return comm.allreduce(np.ones(1 + (comm.rank == 1)), async_op=True)
    if comm.rank == 2:
        comm.send(np.ones(1 << 20), 0, async_op=True)
        sys.exit(status)
    expect(paceline.PeerLostError, [2], comm.barrier)


def test_an_exit_with_open_calls_neither_hangs_nor_hides_their_errors():
    job = run(exits_with_calls_open, 3, arguments=(3,))
    check(job, [0, 1], status=3)
    assert (
        "nobody waited for failed: the ranks' calls differ"
        in run(exits_with_calls_open, 3, arguments=(0,)).stderr
    )


def recovers_and_dies(comm):
    with pytest.raises(paceline.MismatchError):
        comm.split(0).allreduce(np.ones(1 + (comm.rank == 0)))
    gather_outside(comm)
    if comm.rank == 2:
        comm.recv(0, async_op=True)
        os.kill(os.getpid(), signal.SIGKILL)
    expect(paceline.PeerLostError, [2], comm.barrier)


def test_a_rank_that_went_on_after_a_verdict_is_named_when_it_dies():
    check(run(recovers_and_dies, 3), [0, 1], status=137)


def passes_on(comm):
    trio = comm.split(None if comm.rank == 3 else 0)
    gather_outside(comm)
    if trio:
        trio.allreduce(np.ones(1 + (comm.rank == 1)))
    expect(paceline.MismatchError, [1], comm.barrier)


def test_ranks_that_exit_because_of_a_verdict_pass_it_on():
    job = run(passes_on, 4)
    check(job, [3], status=1)
    assert "at fault: rank 1" in job.stderr.split("failed first")[1]


@on_ranks((3, 1))
def test_ctrl_c_cancels_the_call_and_the_others_see_that_rank_as_lost(comm):
    if comm.rank == 1:
        handle = comm.recv(0, async_op=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            handle.wait()
    expect(paceline.PeerLostError, [1], comm.barrier, "was interrupted in recv")
    assert comm.regroup().allreduce(1) == 3


@on_ranks((1, 1))
def test_a_frozen_sidecar_does_not_hang_its_rank(comm):
    os.kill(faults.sidecar_pid(), signal.SIGSTOP)
    wait_until(lambda: " T " in open(f"/proc/{faults.sidecar_pid()}/stat").read())  # noqa: SIM115
    expect(paceline.StallError, [0], lambda: comm.barrier(timeout=0.1), "stopped answering")
    os.kill(faults.sidecar_pid(), signal.SIGCONT)
