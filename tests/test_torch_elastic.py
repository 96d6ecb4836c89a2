"""`paceline.elastic.DataParallel`, against the same loop in one process."""

import numpy as np
import paceline
import pytest
import torch
from jobs import ROOT, check, expect, marker, run
from paceline.elastic import DataParallel
from test_elastic import dies_once
from test_elastic_recovery import RESTART, die_together, is_first_life
from torch import nn
from torch.testing import assert_close


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5, dtype=torch.float64) for _ in range(3))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, rows, step):
        """The last layer is never used, and the second only in odd steps."""
        self.passes += 1
        for layer in self.layers[: 1 + step % 2]:
            rows = layer(rows).tanh()
        return rows.square().mean()


def parts(seed):
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW((model := Network()).parameters(), lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 999))


def batch(step):
    return torch.randn(6, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def train(comm, victims, size):
    """Goes on for ten steps after the loss, in a world of this size."""
    model, optimizer, scheduler = parts(seed=comm.rank)
    training, left = DataParallel(model, optimizer, scheduler, save_every=4), 10

    def compute(world, step):
        model(batch(step).chunk(world.size)[world.rank], step).backward()
        if step == 7 and comm.rank in victims:
            dies_once(f"died {comm.rank}")
        return world.allreduce(left, "min")

    for fewest in training.steps(compute):
        optimizer.step()
        scheduler.step()
        left = fewest - (training.step > 7 and training.comm.size == size)
        if left == 0:
            break

    reference, optimizer, scheduler = parts(seed=0)
    for step in range(training.step):
        optimizer.zero_grad()
        reference(batch(step), step).backward()
        optimizer.step()
        scheduler.step()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("pods", "victims", "restarts", "size"),
    [(3, [0], 0, 2), (3, [0], 1, 3), (2, [0, 1], 2, 2)],
    ids=["shrinks", "takes in a successor", "all restart"],
)
def test_a_model_and_its_optimizer_outlive_ranks(pods, victims, restarts, size):
    flags = ["--min-pods", "2", "--max-restarts", str(restarts)]
    check(run(train, pods, flags=flags, arguments=(victims, size)), range(pods - size, pods))


def test_what_cannot_be_kept_is_refused():
    expect(paceline.UsageError, [], lambda: DataParallel([torch.ones(1)]), "Module, not list")
    expect(paceline.UsageError, [], lambda: DataParallel(Network(), 3), "int has no state_dict")
    loose = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    expect(paceline.UsageError, [], lambda: DataParallel(Network(), loose), "in none of the given")


def test_a_restart_keeps_optimizer_state_that_is_wider_than_its_parameter():
    check(run(restores_wide_state, 1, flags=RESTART), [0])


def restores_wide_state(comm):
    optimizer = torch.optim.NAdam((model := nn.Linear(2, 2).bfloat16()).parameters())
    training = DataParallel(model, optimizer, save_every=3)
    if is_first_life():
        for _ in training.steps(lambda *_: model(model.bias).sum().backward(), until=3):
            optimizer.step()
        torch.save(optimizer.state_dict()["state"], marker())
        die_together(comm)
    saved, restored = torch.load(marker()), optimizer.state_dict()["state"]
    assert saved[0]["mu_product"].dtype == torch.float32
    assert_close(restored, saved, rtol=0, atol=0)


def test_a_save_of_format_1_opens():
    check(run(opens_format_1, 1), [0])


def opens_format_1(comm):
    saved = ROOT / "tests/fixtures/elastic-torch-1.bin"
    comm.save("paceline.elastic.torch/1/1", np.fromfile(saved, np.uint8))
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters(), momentum=0.5)
    assert DataParallel(model, optimizer, save_every=1).step == 7
    assert (model.weight.tolist(), optimizer.param_groups[0]["lr"]) == ([[1, 2]], 0.25)
