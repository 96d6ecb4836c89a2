"""A restarted program runs from its top, and repeats its code before and between loops."""

import os
import signal
import sys

import numpy as np
import paceline
import pytest
from jobs import PACELINE, check, finish, run
from paceline.elastic import Training
from test_elastic_recovery import RESTART, barrier, die_together, is_first_life


def halves_its_rate(comm, step, victims, save_every):
    weight, rate = np.zeros(1), np.ones(1)

    def compute(world, number):
        if number == step and is_first_life():
            if victims == "all":
                die_together(comm)
            if comm.rank == victims:
                os.kill(os.getpid(), signal.SIGKILL)
        world.barrier()

    training = Training([weight, rate], comm, save_every=save_every)
    weight[...] = 100
    for epoch in range(4):
        for _ in training.steps(compute, until=10 * (epoch + 1)):
            weight += rate
        rate *= 0.5
    assert (weight, rate) == (100 + 10 * (1 + 1 / 2 + 1 / 4 + 1 / 8), 1 / 16)


@pytest.mark.parametrize("step", [5, 20, 25])
@pytest.mark.parametrize(("victims", "save_every"), [("all", None), (0, None), (1, 10)])
def test_a_change_before_or_between_loops_counts_once(step, victims, save_every):
    job = run(halves_its_rate, 1, 2, RESTART, arguments=(step, victims, save_every))
    check(job, range(2))


def test_a_program_that_crashed_leaves_its_save_to_no_other():
    program = """if True:
        import os, sys, numpy, paceline
        state = numpy.array(0)
        for _ in paceline.elastic.Training([state]).steps(lambda *_: 0, until=4):
            state += int(sys.argv[1])
        print(state, flush=True)
        raise OSError"""
    both = ["sh", "-c", '"$0" -c "$1" 1; "$0" -c "$1" 10; true', sys.executable, program]
    job = finish([PACELINE, "run", "-n", "1", *RESTART, "--", *both])
    assert (job.returncode, job.stdout.split()) == (0, ["4", "40"]), job.stderr


def reuses_a_name(comm):
    Training([np.zeros(1)], comm, name="model")
    with pytest.raises(paceline.UsageError, match="a name of its own"):
        Training([np.zeros(1)], comm, name="model")


def test_two_trainings_cannot_share_a_name():
    check(run(reuses_a_name, 1, flags=RESTART), [0])


class Bar:
    """Holds its iterable beyond the loop, as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        for item in self.iterable:  # noqa: UP028
            yield item


def breaks_through_a_bar(comm):
    updates = np.array(0)
    training = Training([updates], comm)
    bar = Bar(training.steps(barrier))
    for _ in bar:
        updates += 1
        if updates == 10:
            break
    assert training.step == 10
    updates += comm.rank


def test_a_break_ends_the_step_though_a_progress_bar_holds_the_loop():
    check(run(breaks_through_a_bar, 2), range(2))
