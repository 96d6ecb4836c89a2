"""torch's ways to train on four ranks, each against one process with the whole batch."""

import threading

import pytest
import torch
import torch.distributed as dist
from paceline._torch import reducer
from paceline._torch.completer import Completer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_ranks import SIZE, folder, on_ranks, run

STEPS = 4
WIDTH = 16


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(f for _ in range(4) for f in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def batch(step):
    return torch.randn(8 * SIZE, WIDTH, generator=torch.Generator().manual_seed(step))


def loss_of(output, inputs):
    return (output - inputs.flip(1)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def train(model, rank=None, optimizer=None, steps=range(STEPS)):
    """On the rank's share of each batch, or else on all of it."""
    optimizer = optimizer or sgd(model)
    for step in steps:
        inputs = batch(step) if rank is None else batch(step).chunk(SIZE)[rank]
        optimizer.zero_grad()
        loss_of(model(inputs), inputs).backward()
        optimizer.step()
    return model


def weights(model):
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).data for p in model.parameters()]


def check(model, reference=None, **tolerance):
    assert_close(weights(model), weights(reference or train(network())), **tolerance)


@on_ranks
def test_ddp_with_one_bucket_or_many_and_their_views(rank):
    for options in {}, {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}:
        model = network()
        model[0].weight.data += rank
        check(train(DDP(model, **options), rank))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="DDP asks a backend for memory from 2.16")
def test_ddp_keeps_its_buckets_in_shared_memory():
    run(shares_buckets)


def shares_buckets(rank):
    check(model := train(DDP(network(), gradient_as_bucket_view=True), rank))
    address = model.module[0].weight.grad.data_ptr()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    assert any(int(start, 16) <= address < int(end, 16) for start, end in spans)


class Checkpointed(nn.Module):
    """The chosen halves have backward passes of their own, inside the outer one."""

    def __init__(self, chosen):
        super().__init__()
        self.layers, self.chosen = network(), chosen

    def forward(self, inputs):
        for half, is_chosen in zip((self.layers[:4], self.layers[4:]), self.chosen, strict=True):
            x = inputs.requires_grad_()
            inputs = checkpoint(half, x, use_reentrant=True) if is_chosen else half(x)
        return inputs


@on_ranks
def test_ddp_needs_no_thread_unless_it_waits_early_or_nests_its_passes(rank):
    def has_threads():
        return any(thread.name == "paceline futures" for thread in threading.enumerate())

    reducer._PATIENCE_SECONDS = 1e6
    check(train(DDP(network(), bucket_cap_mb=0.001), rank))
    assert not has_threads()
    for chosen in (True, False), (False, True), (True, True):
        for options in {}, {"static_graph": True}:
            check(train(DDP(Checkpointed(chosen), bucket_cap_mb=0.001, **options), rank))
    assert has_threads()


def test_a_future_for_ddp_is_completed_even_if_its_pass_cannot_end():
    completed, x = threading.Event(), torch.ones(1, requires_grad=True)

    def hook(_):
        reducer.defer(completed.set, Completer())
        assert completed.wait(60)

    x.register_hook(hook)
    x.sum().backward()


@on_ranks
def test_ddp_takes_complex_parameters(rank):
    model = DDP(nn.Linear(4, 4, bias=False, dtype=torch.complex64))
    for _ in range(2):
        model.zero_grad()
        model(torch.full((1, 4), rank * (2 + 4j))).real.sum().backward()
        assert_close(model.module.weight.grad, torch.full((4, 4), 3 - 6j))


@on_ranks
def test_ddp_buckets_of_any_type_are_reduced_whole_or_in_part(rank):
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        model = DDP(nn.Linear(300, 300, bias=False, dtype=dtype), gradient_as_bucket_view=True)
        model(torch.full((1, 300), 4.0 * rank, dtype=dtype)).sum().backward()
        gradient = model.module.weight.grad
        assert (gradient == 6).all()
        gradient.fill_(rank)
        dist.all_reduce(gradient.view(-1)[:300])
        assert (gradient[0] == 6).all() and (gradient[1:] == rank).all()
        dist.all_reduce(gradient.view(-1), dist.ReduceOp.MAX)
        assert (gradient[0] == 6).all() and (gradient[1:] == 3).all()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()[::2]

    def forward(self, inputs, branch):
        return self.layers[branch](inputs)


@on_ranks
def test_ddp_with_unused_parameters(rank):
    model, reference = DDP(Branches(), find_unused_parameters=True), Branches()
    for trained, ranks in (model, [rank]), (reference, range(SIZE)):
        optimizer = sgd(trained)
        for step in range(STEPS):
            shares = {r: batch(step).chunk(SIZE)[r] for r in ranks}
            losses = [loss_of(trained(x, (r // 2 + step) % 3), x) for r, x in shares.items()]
            optimizer.zero_grad()
            torch.stack(losses).mean().backward()
            optimizer.step()
    check(model, reference)


@on_ranks
def test_ddp_joins_ranks_with_less_data(rank):
    model, reference = DDP(network()), network()
    with model.join():
        train(model, rank, steps=range(rank + 1))
    optimizer = sgd(reference)
    for step in range(SIZE):
        optimizer.zero_grad()
        (sum(loss_of(reference(x), x) for x in batch(step).chunk(SIZE)[step:]) / SIZE).backward()
        optimizer.step()
    check(model, reference)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.rest, self.table = network(), nn.Embedding(WIDTH, WIDTH, sparse=True)

    def forward(self, inputs):
        return self.rest(self.table(inputs.argmax(dim=1)))


@on_ranks
def test_ddp_with_sparse_gradients(rank):
    check(train(DDP(Lookup()), rank), train(Lookup()))


@on_ranks
def test_ddp_with_the_bfloat16_hook(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = DDP(network(), bucket_cap_mb=0.001)
    model.register_comm_hook(None, bf16_compress_hook)
    check(train(model, rank), atol=1e-3, rtol=0)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11's hook fails on Gloo too")
@on_ranks
def test_ddp_with_a_hook_that_gathers_in_its_callbacks(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks

    model = DDP(network(), bucket_cap_mb=0.001)
    model.register_comm_hook(None, quantization_hooks.quantization_pertensor_hook)
    train(model, rank, steps=range(12))
    check(model, train(network(), steps=range(12)), atol=0.02, rtol=0)


@on_ranks
def test_ddp_with_the_powersgd_hook(rank):
    """PowerSGD is linear, so it gives what it gives one process with the whole batch."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def compressed(group):
        model = DDP(network(), process_group=group, bucket_cap_mb=0.001)
        state = power.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, power.powerSGD_hook)
        return model

    alone = [dist.new_group([r]) for r in range(SIZE)][rank]
    model = train(compressed(None), rank, steps=range(8))
    check(model, train(compressed(alone), steps=range(8)), atol=1e-4, rtol=0)
    with pytest.raises(AssertionError):
        check(model, train(network(), steps=range(8)), atol=1e-4, rtol=0)


@on_ranks
def test_zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.9)
    check(train(model, rank, optimizer))
    optimizer.consolidate_state_dict(to=1)
    assert rank != 1 or len(optimizer.state_dict()["state"]) == 8


def sharded(*shape):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in *(model := network())[::2], model:
        fully_shard(module, mesh=mesh)
    return model


@on_ranks
def test_fsdp2(rank):
    check(train(sharded(SIZE), rank))


@on_ranks
def test_hsdp(rank):
    check(train(sharded(2, 2), rank))


@on_ranks
def test_tensor_parallelism(rank):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    plan |= {"4": parallel.ColwiseParallel(), "6": parallel.RowwiseParallel()}
    check(train(parallel.parallelize_module(network(), init_device_mesh("cpu", (SIZE,)), plan)))


@on_ranks
def test_dtensor(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, x = init_device_mesh("cpu", (2, 2)), batch(0)[:13, :7]
    spread = distribute_tensor(x + rank, mesh, [Shard(0), Shard(1)])
    for layout in [Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]:
        assert_close(spread.redistribute(mesh, layout).full_tensor(), x)
    assert_close((spread.T @ spread).full_tensor(), x.T @ x)
    assert_close(spread.max().full_tensor(), x.max())


@on_ranks
def test_a_1f1b_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mine = slice(2 * rank, 2 * rank + 2)
    model = network()[mine]
    schedule = Schedule1F1B(PipelineStage(model, rank, SIZE, torch.device("cpu")), 8, loss_of)
    optimizer = sgd(model)
    for inputs in map(batch, range(STEPS)):
        optimizer.zero_grad()
        schedule.step(*[inputs] * (rank == 0), target=inputs if rank == SIZE - 1 else None)
        optimizer.step()
    check(model, train(network())[mine])


@on_ranks
def test_a_distributed_checkpoint_opens_in_another_layout(rank):
    from torch.distributed import checkpoint

    checkpoint.save(train(sharded(SIZE), rank).state_dict(), checkpoint_id=folder() / "saved")
    checkpoint.load((model := sharded(2, 2)).state_dict(), checkpoint_id=folder() / "saved")
    check(model)


def accelerates(rank):
    from accelerate import Accelerator

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": rank, "LOCAL_WORLD_SIZE": SIZE, "WORLD_SIZE": SIZE}.items():
            patch.setenv(name, str(value))
        patch.setenv("OMP_NUM_THREADS", "1")
        accelerator = Accelerator(cpu=True)
    rows = torch.utils.data.DataLoader(torch.cat([batch(step) for step in range(STEPS)]), 8)
    model, optimizer, rows = accelerator.prepare(model := network(), sgd(model), rows)
    for step, inputs in enumerate(rows):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(inputs), inputs))
        optimizer.step()
        assert_close(accelerator.gather(inputs), batch(step))
    check(model)


def test_accelerate():
    run(accelerates)
