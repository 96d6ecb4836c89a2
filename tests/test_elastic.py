"""`agree`, units, and `paceline.elastic`, against the same loop in one process."""

import os
import re
import signal
import sys

import fork_server
import numpy as np
import paceline
import pytest
from jobs import (
    PACELINE,
    ROOT,
    check,
    expect,
    finish,
    gather_outside,
    marker,
    on_ranks,
    run,
)
from numpy.testing import assert_array_equal
from paceline.elastic import Training

BATCH = np.arange(12)


@on_ranks((1, 1), (3, 1), (2, 2))
def test_agree_is_the_and_of_all_flags(comm):
    assert comm.agree(True) is True and comm.joiners == 0
    for dissenter in range(comm.size):
        assert comm.agree(np.bool_(comm.rank != dissenter), async_op=True).wait() is False
    expect(paceline.UsageError, [], lambda: comm.agree("no"), "flag")


def loses_a_unit(comm):
    gather_outside(comm)
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    expect(paceline.PeerLostError, [2], comm.barrier)
    first, comm = comm, comm.regroup()
    assert comm.allgather(first.rank).tolist() == [0, 1, 4, 5]
    assert comm.group("pair").allgather(first.rank).tolist() == [first.rank & 6, first.rank | 1]
    assert comm.group("data").allgather(first.rank).tolist() == [first.rank & 1, first.rank | 4]
    assert comm.agree(True) and comm.joiners == 0


def test_a_lost_pod_takes_its_unit_along_whose_rest_ends_with_the_job():
    job = run(loses_a_unit, 6, flags=["--min-pods", "2", "--group", "pair=2", "--group", "data=:2"])
    check(job, [0, 1, 4, 5])
    assert "rank 3" not in job.stderr


def gradient(state, step, rows):
    return sum(((state * 31 + row + step) % 1009 for row in rows), np.zeros_like(state))


def expected(steps, skipped=()):
    state = np.arange(5000)
    for step in range(steps):
        if step not in skipped:
            state = (state + gradient(state, step, BATCH)) % 65521
    return state


def dies_once(name):
    if not marker(name).exists():
        marker(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def train(comm, victims, where, save_every, rejoins):
    """Goes on for 20 steps after the loss, in a world of the size that the job should end with."""
    first_rank, state, left = comm.rank, np.arange(5000) + comm.rank, np.array(20)
    # In the state, since a rank whose `agree` failed gets that step's result from another.
    last = np.array(-1)
    training = Training({"state": state, "left": left, "last": last}, comm, save_every=save_every)
    size, starts = 4 if rejoins else 4 - len(victims), []

    def compute(comm, step):
        if where == "compute" and step == 7 and first_rank in victims:
            dies_once(f"died {first_rank}")
        return comm.allreduce(gradient(state, step, BATCH[comm.rank :: comm.size]))

    for total in training.steps(compute):
        assert training.step == last + 1, "a step was lost or repeated"
        last[...] = training.step
        starts.append(training.step)
        state += total
        if where == "update" and training.step == 7 and first_rank in victims:
            if len(victims) == comm.size:
                # Otherwise a rank could fail in this step, and take its result from another.
                gather_outside(comm)
            dies_once(f"died {first_rank}")
        state %= 65521
        left -= training.step > 7 and training.comm.size == size
        if left == 0:
            break
    assert_array_equal(state, expected(starts[-1] + 1))
    print(f"from step {starts[0]}")


@pytest.mark.parametrize(("victim", "where"), [(0, "compute"), (2, "update"), (3, "compute")])
@pytest.mark.parametrize("rejoins", [False, True])
def test_training_outlives_a_rank_and_takes_in_its_successor(victim, where, rejoins):
    flags = ["--min-pods", "2", "--max-restarts", str(int(rejoins))]
    job = run(train, 4, flags=flags, arguments=([victim], where, None, rejoins))
    check(job, [rank for rank in range(4) if rejoins or rank != victim])
    assert job.stdout.count("from step 0\n") == 3


def test_below_the_minimum_the_survivors_wait_for_replacements():
    flags = ["--min-pods", "3", "--max-restarts", "2"]
    check(run(train, 4, flags=flags, arguments=([0, 1], "compute", None, True)), range(4))


def test_when_all_ranks_die_training_goes_on_from_the_last_save():
    job = run(
        train, 2, 2, flags=["--max-restarts", "4"], arguments=([0, 1, 2, 3], "update", 5, True)
    )
    check(job, range(4))
    assert "from step 0" not in job.stdout


@on_ranks((3, 1))
def test_a_step_that_one_rank_refuses_is_skipped_by_all(comm):
    state = np.arange(5000) * (comm.rank == 0)
    training = Training([state], comm)
    compute = lambda comm, step: comm.allreduce(gradient(state, step, BATCH[comm.rank :: 3]))  # noqa: E731
    for total in training.steps(compute, 9, accept=lambda _: (comm.rank, training.step) != (1, 4)):
        state[...] = (state + total) % 65521
    assert_array_equal(state, expected(9, skipped=[4]))


@on_ranks((2, 1))
def test_state_that_cannot_be_kept_is_refused(comm):
    for state in [1.5], [np.frombuffer(bytes(8))], np.ones(3):
        with pytest.raises(paceline.UsageError, match="state"):
            Training(state, comm)
    for name, value in (
        ("save_every", 0),
        ("attempts", -3),
        ("comm", "data"),
        ("comm", comm.split(0)),
    ):
        expect(paceline.UsageError, [], lambda n=name, v=value: Training([], **{n: v}), name)
    with pytest.raises(paceline.MismatchError):
        next(Training([np.ones(1 + comm.rank)], comm).steps(lambda *_: 0))


@on_ranks((3, 1))
def test_each_training_has_its_own_save_and_a_mapping_may_be_in_any_order(comm):
    for fold in 1, 2:
        state = {name: np.array([ord(name)]) for name in ["ab", "ba"][comm.rank % 2]}
        for _ in Training(state, comm, save_every=2).steps(lambda *_: None, 4):
            state["a"] += fold
        assert state == {"a": 97 + 4 * fold, "b": 98}


@on_ranks((3, 1))
def test_states_that_drift_apart_are_a_mismatch(comm):
    def drift(**options):
        state = np.zeros(3)
        for _ in Training([state], comm, **options).steps(lambda *_: None, 5):
            state += comm.rank == 1

    drift(check=False)
    expect(paceline.MismatchError, [1], drift, "not given to Training")


def adam(comm):
    import torch

    def fit(steps, elastic):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        optimizer.step()
        moments = [x for state in optimizer.state.values() for x in state.values()]
        training = elastic and Training([*model.parameters(), *moments], comm)
        for step in training.steps(lambda _, step: step, steps) if elastic else range(steps):
            if elastic and (step, comm.rank) == (5, 0):
                dies_once("died")
            optimizer.zero_grad()
            (model(torch.arange(3.0) + step) ** 2).backward()
            optimizer.step()
        return model.weight

    assert torch.equal(fit(12, True), fit(12, False))


def test_a_torch_optimizers_state_reaches_a_restarted_rank():
    check(run(adam, 2, flags=["--max-restarts", "1"]), range(2))


def freezes_before_regrouping(comm):
    def compute(comm, step):
        if (comm.epoch, step) == (1, 3):
            gather_outside(comm)
            if comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        try:
            return comm.allreduce(1)
        except paceline.PeerLostError:
            if comm.rank == 2:
                os.kill(os.getpid(), signal.SIGSTOP)
            raise

    comm.barrier(timeout=60)
    assert list(Training([], comm).steps(compute, 6))[3:] == [2, 2, 2]


def test_a_rank_that_freezes_on_its_way_to_regroup_is_left_behind():
    job = run(
        freezes_before_regrouping, 4, flags=["--min-pods", "2", "--timeout", "5", "--grace", "0"]
    )
    check(job, [1, 3])
    assert set(re.findall(r": (ranks? [\d, -]+) \(.* never called regroup", job.stderr)) == {
        "rank 2"
    }


def one_leaves_and_the_rest_die(comm):
    gather_outside(comm)
    if comm.rank != 0:
        expect(paceline.PeerLostError, [0], comm.barrier)
        sys.exit(comm.regroup().size)


def test_a_rank_that_left_early_does_not_make_the_job_a_success():
    check(run(one_leaves_and_the_rest_die, 3, flags=["--min-pods", "1"]), [0], status=2)


def loses_one_too_many(comm):
    for status in 3, 4:
        gather_outside(comm, status)
        if comm.rank == 0:
            sys.exit(status)
        expect(paceline.PeerLostError, [0], comm.barrier)
        comm = comm.regroup()


def test_a_job_fails_with_the_loss_that_ended_it():
    job = run(loses_one_too_many, 3, flags=["--min-pods", "2"])
    check(job, [], status=4)
    assert "has 1 left; rank 0 (pod 1 on" in job.stderr


@on_ranks((2, 1))
def test_any_communicator_regroups_into_the_world(comm):
    comm = comm.split(comm.rank).regroup()
    assert comm.group(paceline.Grouping.none(2)).regroup().allreduce(1) == 2


def test_the_elastic_example_learns():
    example = [*fork_server.python(*fork_server.SCIKIT_LEARN), ROOT / "examples/elastic_digits.py"]
    job = finish([PACELINE, "run", "-n", "3", "--min-pods", "2", "--", *example])
    results = re.findall(r"weights (\w+) after 460 steps; held-out accuracy: (.*)%", job.stdout)
    assert len(results) == 3 and len(set(results)) == 1 and float(results[0][1]) >= 95, job.stderr
