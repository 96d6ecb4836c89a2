"""`compress="int8"`, error feedback, and their use in DDP, FSDP2 and DataParallel."""

import numpy as np
import paceline
import pytest
import torch
import torch.distributed as dist
from jobs import check, expect, on_ranks, run
from loops import initialize, parallelize, weights
from paceline import UsageError
from paceline.compression import compress_gradients
from torch import nn

# No multiple of a block or a chunk.
LENGTH = 300_007


def normal(rank, length=LENGTH):
    return np.random.default_rng(rank).standard_normal(length)


def relative_error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def assert_same_on_all(comm, x):
    assert (comm.allgather(x.view(np.uint8)[None]) == x.view(np.uint8)).all()


def sums_are_close(comm):
    inputs = [normal(rank) for rank in range(comm.size)]
    exact, own = sum(inputs), inputs[comm.rank]
    for dtype in np.float32, np.float64, np.float16:
        for op, divisor in ("sum", 1), ("mean", comm.size):
            result = comm.allreduce(own.astype(dtype), op, compress="INT8")
            assert result.dtype == dtype and 0.003 < relative_error(result, exact / divisor) < 0.02
            assert_same_on_all(comm, result)
    halves = comm.allreduce(torch.tensor(own).bfloat16(), compress="int8")
    assert relative_error(halves.double().numpy(), exact) < 0.02
    assert relative_error(comm.allreduce(own * (1 + 2j), compress="int8"), exact * (1 + 2j)) < 0.02
    block = np.array_split(exact, comm.size)[comm.rank]
    assert relative_error(comm.reduce_scatter(own, compress="int8"), block) < 0.02
    at_root = comm.reduce(own, root=1, compress="int8")
    assert at_root is None if comm.rank != 1 else relative_error(at_root, exact) < 0.02


@pytest.mark.parametrize(("shape", "flags"), [((4, 1), []), ((3, 2), ["--zone", "a,b"])], ids=str)
def test_an_int8_sum_is_close_and_the_same_on_all_ranks(shape, flags):
    check(run(sums_are_close, *shape, flags), range(shape[0] * shape[1]))


@on_ranks((3, 1))
def test_outliers_and_what_is_not_finite_stay_in_their_place(comm):
    inputs = [normal(rank).astype(np.float32) for rank in range(3)]
    inputs[0][[10, 5000, 9000]] = np.nan, np.inf, np.inf
    inputs[1][[7000, 9000, 20_000]] = -np.inf, -np.inf, 3e38
    for x in inputs:
        x[40_000:41_000], x[50_000:51_000] = 0, x[50_000:51_000] * 1e-40
    with np.errstate(invalid="ignore"):
        exact = np.sum(inputs, 0, np.float64)
    result = comm.allreduce(inputs[comm.rank], compress="int8")
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(result[~is_finite], exact[~is_finite])
    spoiled = np.flatnonzero(abs(result[is_finite] - exact[is_finite]) > 0.1)
    assert 100 < len(spoiled) <= 128 and np.ptp(spoiled) < 128
    assert result[20_000] == np.float32(3e38) and not result[40_000:41_000].any()
    assert relative_error(result[50_200:50_800].astype(float), exact[50_200:50_800]) < 0.02


def nothing_is_lost(comm):
    """Beside a large value, rounding alone would lose a small one in every call."""
    own = np.full(100_000, 1e-3 * (comm.rank + 1), np.float32)
    own[::50] = 10
    exact = comm.allreduce(own)
    assert not comm.allreduce(own, compress="int8")[1::50].any()
    for name, op in ("allreduce", "sum"), ("allreduce", "mean"), ("reduce_scatter", "sum"):
        wanted = exact if name == "allreduce" else np.array_split(exact, comm.size)[comm.rank]
        wanted, call = wanted / (comm.size if op == "mean" else 1), getattr(comm, name)
        (residual := comm.empty(own.shape, "float32")).fill(0)
        total = sum(call(own, op, compress="int8", residual=residual) for _ in range(200))
        # Each pod may still hold half a step of its last block.
        steps = comm.size * wanted.max() / 126 / 2
        assert abs(total - 200 * wanted).max() < steps < 200 * wanted.min() / 2

    comm.allreduce(own * 1e17, compress="int8", residual=residual)
    after_spike = comm.allreduce(own, compress="int8", residual=residual)
    assert abs(after_spike - exact).max() < 0.02 * exact.max()
    spoiled = np.where(np.arange(len(own)) == 3, np.float32("inf"), own)
    assert comm.allreduce(spoiled, compress="bfloat16", residual=residual)[3] == np.inf
    assert np.isfinite(comm.allreduce(own, compress="bfloat16", residual=residual)).all()


@pytest.mark.parametrize(("shape", "flags"), [((2, 2), []), ((3, 1), ["--zone", "a,b"])], ids=str)
def test_a_residual_carries_every_error_of_rounding_into_the_next_call(shape, flags):
    check(run(nothing_is_lost, *shape, flags), range(shape[0] * shape[1]))


@on_ranks((2, 1))
def test_mistakes_are_named(comm):
    x, residual = np.ones(9, np.float32), comm.empty(9, "float32")
    mistakes = {
        "cannot be used with prod": {"op": "prod"},
        "cannot be used with min": {"op": "min"},
        "from empty": {"residual": x.copy()},
        r"must be float32\[9\]": {"residual": residual[:8]},
        "for a compressed sum or mean": {"residual": residual, "compress": None},
        "shares memory": {"residual": residual, "out": residual},
    }
    for text, options in mistakes.items():
        expect(
            UsageError, [], lambda o=options: comm.allreduce(x, **{"compress": "int8", **o}), text
        )
    assert (comm.allreduce(x, compress="int8", residual=residual) == 2).all()
    expect(UsageError, [], lambda: compress_gradients(nn.Linear(1, 1), "int8"), "after Distributed")


STEPS = 30


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.Identity(), nn.Linear(256, 256))


def loss_of(model, step, ranks):
    """One input is far larger than the others, whose gradients rounding alone would lose."""
    x = torch.cat([torch.tensor(normal(100 * step + r, 1024)).view(4, 256) for r in ranks]).float()
    x[:, ::64] *= 30
    return model(x).square().mean()


def check_training(model, size, compress):
    plain = wide_model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(plain, step, range(size)).backward()
        optimizer.step()
    change, exact = (weights(x) - weights(wide_model()) for x in (model, plain))
    # Without error feedback, the errors of all steps would add up.
    most = {"int8": 0.004, "bfloat16": 0.001}[compress]
    assert most / 50 < relative_error(change.numpy(), exact.numpy()) < most


def trains(comm, layout, compress):
    initialize()
    model = parallelize(wide_model(), layout)
    compress_gradients(model, compress)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step, [comm.rank]).backward()
        optimizer.step()
    check_training(model, comm.size, compress)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("layout", "shape", "compress"),
    [("ddp", (2, 1), "int8"), ("fsdp", (2, 1), "bfloat16"), ("hsdp", (2, 2), "int8")],
    ids=str,
)
def test_compressed_gradients_train_as_one_process_does(layout, shape, compress):
    check(run(trains, *shape, arguments=(layout, compress)), range(shape[0] * shape[1]))


@on_ranks((2, 1))
def test_data_parallel_compresses_too(comm):
    optimizer = torch.optim.SGD((model := wide_model()).parameters(), lr=0.01)
    training = paceline.elastic.DataParallel(model, optimizer, comm=comm, compress="int8")
    for _ in training.steps(lambda comm, step: loss_of(model, step, [comm.rank]).backward(), STEPS):
        optimizer.step()
    check_training(model, comm.size, "int8")


@on_ranks((2, 1))
def test_another_backend_is_refused(comm):
    initialize("gloo")
    model = parallelize(wide_model(), "ddp")
    compress_gradients(model, "int8")
    with pytest.raises(UsageError, match='needs the "paceline" backend'):
        loss_of(model, 0, [0]).backward()
