"""`DataParallel` with unequal shares, against the gradient of the whole batch in one process."""

import copy
import os
import signal

import paceline
import pytest
import torch
from jobs import check, run
from paceline.elastic import DataParallel
from test_elastic_recovery import RESTART, die_together, is_first_life
from torch import nn
from torch.testing import assert_close


def rows(count, *shape):
    return torch.randn(count, *shape, 3, generator=torch.Generator().manual_seed(count))


def share(comm, x, dim=0):
    return x.tensor_split(comm.size, dim)[comm.rank]


def same_gradients(comm, model, loss_of, batch, dim=0, weigh=None, **options):
    training = DataParallel(model, comm=comm, **options)

    computed = []

    def compute(world, step):
        computed.append(step)
        if weigh:
            training.weigh(weigh(share(world, batch, dim)))
        loss_of(model, share(world, batch, dim)).backward()

    for _ in training.steps(compute, until=2):
        found = [p.grad for p in model.parameters()]
    assert computed == [0, 1]
    whole = copy.deepcopy(model)
    whole.zero_grad()
    loss_of(whole, batch).backward()
    assert_close(found, [p.grad for p in whole.parameters()])


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask)


class Stacking(nn.Linear):
    def forward(self, images):
        return super().forward(torch.stack(images))


def weighs_shares(comm):
    def mean(model, x):
        return model(x).square().mean()

    def with_a_teacher(model, x):
        with torch.no_grad():
            model(rows(1 + comm.rank))
        return mean(model, x)

    def positive(x):
        return x[..., 0] > 0

    for count in 2, 3, 7:
        same_gradients(comm, nn.Linear(3, 2), mean, rows(count))
    same_gradients(comm, nn.Linear(3, 2), with_a_teacher, rows(7))
    same_gradients(comm, nn.Linear(3, 2), lambda m, x: m(x).sum(), rows(7), reduction="sum")
    same_gradients(
        comm,
        nn.Linear(3, 2),
        lambda model, x: model(x)[positive(x)].mean(),
        rows(7, 5),
        weigh=lambda x: positive(x).sum(),
    )

    doubtful = [
        (Masked(3, 2), lambda model, x: model(x, mask=torch.ones(3)).mean(), 0),
        (nn.Linear(3, 2), lambda model, x: (x @ model.weight.T + model.bias).mean(), 0),
        (Stacking(3, 2), lambda model, x: model(list(x)).mean(), 0),
        (nn.GRU(3, 2), lambda model, x: model(x)[0].mean(), 1),
    ]
    for model, loss_of, dim in doubtful:
        same_gradients(comm, model, loss_of, rows(6, 6), dim)
        same_gradients(comm, model, loss_of, rows(7, 7), dim, weigh=lambda x, d=dim: x.size(d))
        with pytest.raises(paceline.UsageError, match=r"shares .* differ.*training\.weigh"):
            same_gradients(comm, model, loss_of, rows(7, 7), dim)
    for weight in -1, float("nan"), "many":
        with pytest.raises(paceline.UsageError, match="a weight must be"):
            same_gradients(comm, nn.Linear(3, 2), mean, rows(3), weigh=lambda _, w=weight: w)


def test_each_rank_weighs_as_much_as_its_share_or_the_program_is_asked():
    check(run(weighs_shares, 3), range(3))


def loses_one_of_four(comm):
    model, batch = nn.Linear(1, 1, bias=False), torch.tensor([[0.0], [0], [0], [12]])

    def compute(world, step):
        if (step, comm.rank) == (2, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        model(share(world, batch)).mean().backward()

    training = DataParallel(model)
    seen = [(training.comm.size, model.weight.grad.item()) for _ in training.steps(compute, 4)]
    assert seen == [(4, 3), (4, 3), (3, 3), (3, 3)]


def test_the_gradient_stays_the_same_when_a_rank_is_lost():
    check(run(loses_one_of_four, 4, flags=["--min-pods", "3"]), range(3))


def leaves_its_scheduler_out(comm, everyone_dies):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30])

    def compute(_, step):
        if step == 10 and is_first_life():
            if everyone_dies:
                die_together(comm)
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(1)).sum().backward()

    training = DataParallel(model, optimizer, torch.amp.GradScaler("cpu"))
    for _ in training.steps(compute):
        optimizer.step()
        scheduler.step()
        if training.step == 59:
            break
    print(f"after {training.step} steps the weight is {model.weight.item()}")


@pytest.mark.parametrize(
    ("everyone_dies", "error"),
    [(False, "MismatchError"), (True, "lacks the state of the program's MultiStepLR")],
)
def test_a_scheduler_that_was_left_out_fails_the_job_after_a_restart(everyone_dies, error):
    job = run(leaves_its_scheduler_out, 2, flags=RESTART, arguments=(everyone_dies,))
    assert job.returncode == 1 and error in job.stderr and "weight is" not in job.stdout, job.stderr
