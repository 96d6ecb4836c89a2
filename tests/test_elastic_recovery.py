"""`paceline.elastic` when all ranks fail, resume from a checkpoint, or leave the body halfway.

The state counts the updates that it has had, so the right value is the number of steps.
"""

import contextlib
import os
import re
import signal
import sys

import faults
import numpy as np
import pytest
from jobs import PACELINE, check, finish, gather_outside, marker, run
from paceline.elastic import Training

RESTART = ["--max-restarts", "1"]


def barrier(comm, _step):
    comm.barrier()


def is_first_life():
    return os.environ["PACELINE_RESTART_COUNT"] == "0"


def die_together(comm, with_sidecar=False):
    gather_outside(comm)
    if with_sidecar:
        os.kill(faults.sidecar_pid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def dies_in_step_50(comm, with_sidecar, checkpoint):
    step = None if is_first_life() else checkpoint
    updates = np.array(step or 0)
    training = Training([updates], comm, **{} if step is None else {"step": step})
    first = None
    for _ in training.steps(barrier, until=60):
        first = training.step if first is None else first
        updates += 1
        if training.step == 50 and is_first_life():
            # The answer comes by the coordinator, behind all that the sidecar has told it.
            assert finish([PACELINE, "status"]).returncode == 0
            die_together(comm, with_sidecar)
    assert updates == 60
    print(f"from step {first}")


def test_by_default_ranks_that_all_restart_go_on_from_a_save():
    job = run(dies_in_step_50, 2, 2, flags=RESTART, arguments=(False, None))
    check(job, range(4))
    # How recent the save is depends on this machine's speed. `Budget` is tested by itself.
    [first] = set(re.findall(r"from step (\d+)", job.stdout))
    assert 2 <= int(first) <= 50


def test_saves_cost_two_percent_of_the_time(monkeypatch):
    from paceline import _comparison

    def saves(cost, step, steps):
        clock, budget, saved = [0.0], _comparison.Budget(), []
        monkeypatch.setattr(_comparison.time, "monotonic", lambda: clock[0])
        for number in range(steps):
            clock[0] += step
            if budget.has_time(after=None):
                with budget.spending("save"):
                    clock[0] += cost
                saved.append(number)
        monkeypatch.undo()
        return saved, len(saved) * cost / clock[0]

    assert saves(cost=1e-4, step=1e-4, steps=60)[0] == list(range(60))
    for cost, step in (1e-4, 1e-3), (0.5, 0.1), (10, 1):
        assert saves(cost, step, steps=100_000)[1] == pytest.approx(0.02, rel=0.1)


def test_a_job_that_lost_all_its_pods_says_how_many_steps_went_with_them():
    job = run(dies_in_step_50, 2, flags=RESTART, arguments=(True, None))
    check(job, [], status=1)
    assert "at least 50 steps of training were lost" in job.stderr


@pytest.mark.parametrize("checkpoint", [0, 40])
def test_a_job_that_lost_all_its_pods_may_resume_from_its_own_checkpoint(checkpoint):
    job = run(dies_in_step_50, 2, flags=RESTART, arguments=(True, checkpoint))
    check(job, range(2))
    assert job.stdout.count(f"from step {checkpoint}\n") == 2


def resumes(comm, how, checkpoint):
    """The sidecar has step 10. Only rank 0 reads the checkpoint that `step=` names."""
    has_checkpoint = not is_first_life() and (how == "attribute" or comm.rank == 0)
    updates = np.array(checkpoint if has_checkpoint else 0)
    options = {"step": checkpoint} if has_checkpoint and how == "argument" else {}
    training = Training([updates], comm, save_every=5, **options)
    if has_checkpoint and how == "attribute":
        training.step = checkpoint
    for _ in training.steps(barrier, until=18):
        assert is_first_life() or training.step >= max(10, checkpoint)
        updates += 1
        if training.step == 12 and is_first_life():
            die_together(comm)
    assert updates == 18


@pytest.mark.parametrize(("how", "step"), [("argument", 6), ("argument", 12), ("attribute", 6)])
def test_state_and_step_come_from_the_newer_of_checkpoint_and_save(how, step):
    check(run(resumes, 2, flags=RESTART, arguments=(how, step)), range(2))


def test_a_step_that_is_set_over_an_older_save_is_refused():
    job = run(resumes, 2, flags=RESTART, arguments=("attribute", 12))
    check(job, [], status=1)
    assert "pass its step to Training as step=" in job.stderr


def trains_folds(comm, has_names):
    """It skips the folds that it has finished, so after the restart fold 2 comes first."""
    for fold in 1, 2:
        if not marker(f"fold {fold} of {comm.rank}").exists():
            state = np.array(0)
            training = Training([state], comm, name=f"fold {fold}" if has_names else None)
            for _ in training.steps(barrier, until=10):
                state += fold
                if (fold, training.step) == (2, 5) and is_first_life():
                    die_together(comm)
            assert state == 10 * fold
            marker(f"fold {fold} of {comm.rank}").touch()


def test_no_training_takes_the_save_of_another():
    check(run(trains_folds, 2, flags=RESTART, arguments=(True,)), range(2))
    job = run(trains_folds, 2, flags=RESTART, arguments=(False,))
    assert job.returncode == 1 and "give each Training a name=" in job.stderr


@pytest.mark.parametrize("options", ["", "save_every=2"])
def test_a_second_program_does_not_take_the_save_of_the_first(options):
    program = f"""if True:
        import sys, numpy, paceline
        state = numpy.array(0)
        for _ in paceline.elastic.Training([state], {options}).steps(lambda *_: 0, until=4):
            state += int(sys.argv[1])
        print(state)"""
    both = ["sh", "-c", '"$0" -c "$1" 1 && "$0" -c "$1" 10', sys.executable, program]
    job = finish([PACELINE, "run", "-n", "2", *RESTART, "--", *both])
    assert (job.returncode, sorted(job.stdout.split())) == (0, ["4", "4", "40", "40"]), job.stderr


def has_no_room(comm):
    state = np.zeros(100_000)
    for _ in (training := Training([state], comm)).steps(barrier, until=10):
        state += 1
        if training.step == 5 and is_first_life():
            die_together(comm)


def test_a_state_that_is_too_large_to_save_trains_until_it_is_lost():
    job = run(has_no_room, 2, flags=[*RESTART, "--max-saved-bytes", "100000"])
    check(job, [], status=1)
    assert "raise --max-saved-bytes" in job.stderr and "at least 5 steps" in job.stderr


def tears(comm, step, ending, victim):
    """Rank 0's body raises between the two updates of that step."""
    a, b = np.array(0), np.array(0)
    training = Training([a, b], comm)

    def compute(world, number):
        if (number, comm.rank) == (step + 3, victim) and is_first_life():
            os.kill(os.getpid(), signal.SIGKILL)
        return world.allreduce(b, "min") == number

    while training.step < 20:
        with contextlib.suppress(MemoryError):
            for saw_whole_states in training.steps(compute, 20 if ending == "until" else None):
                assert saw_whole_states
                a += 1
                if (training.step, comm.rank) == (step, 0):
                    raise MemoryError
                b += 1
                if ending == "break" and training.step == 19:
                    break
    assert (a, b) == (20, 20)


@pytest.mark.parametrize(("ending", "victim"), [("until", None), ("break", None), ("break", 1)])
def test_a_rank_whose_body_raised_takes_a_whole_state(ending, victim):
    check(run(tears, 2, flags=RESTART, arguments=(5, ending, victim)), range(2))


@pytest.mark.parametrize("ending", ["until", "break"])
def test_a_state_that_is_torn_in_the_last_step_fails_the_job(ending):
    job = run(tears, 2, arguments=(19, ending, None))
    assert job.returncode != 0, job.stdout + job.stderr


def looks_after_tearing(comm):
    training = Training([state := np.array(0)], comm)
    with contextlib.suppress(MemoryError):
        for _ in training.steps(barrier, 10):
            if (training.step, comm.rank) == (9, 0):
                raise MemoryError
            state += 1
    print(f"stopped after step {training.step}")


def test_a_look_at_the_step_does_not_hide_a_torn_state():
    job = run(looks_after_tearing, 2)
    assert job.returncode == 1 and "the state of rank 0 differs" in job.stderr, job.stderr


def pauses(comm):
    state, computed = np.array(0), []
    training = Training([state], comm)
    for _ in range(4):
        for _ in training.steps(lambda _, step: computed.append(step)):
            state += 1
            if state % 3 == 0:
                break
        assert comm.allreduce(state) == comm.size * training.step
    assert computed == list(range(12))


def test_ranks_that_all_break_go_on_without_computing_a_step_twice():
    check(run(pauses, 3), range(3))


def drifts(comm, step, keeps_loop):
    global loop
    state = np.array(0)
    steps = Training([state], comm).steps(lambda _, number: number)
    loop = steps if keeps_loop else None
    for number in steps:
        state += (comm.rank, number) == (1, step)
        if number == 400:
            break


@pytest.mark.parametrize(("step", "keeps_loop"), [(30, False), (400, False), (400, True)])
def test_states_that_differ_fail_a_loop_that_ends_with_break(step, keeps_loop):
    job = run(drifts, 3, arguments=(step, keeps_loop))
    assert job.returncode == 1, job.stderr
    assert "MismatchError" in job.stderr and "the state of rank 1 differs" in job.stderr
