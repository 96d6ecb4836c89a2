"""Training on CUDA tensors, against one process. It needs a real GPU."""

import gpus
import loops
import paceline
import pytest
import torch
import torch.distributed as dist
from gpus import in_time  # noqa: F401
from jobs import check, run
from test_torch_training import STEPS, batch, loss_of, network, sgd, train, weights
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

REAL_PROCESSES = True

pytestmark = gpus.needs_gpu


def trains(comm, how):
    device = gpus.real_device()
    dist.init_process_group("paceline")
    model = network().to(device)
    if how == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    else:
        mesh = dist.init_device_mesh("cuda", (comm.size,))
        for part in *model[::2], model:
            fully_shard(part, mesh=mesh)
    optimizer = sgd(model)
    # A stream of its own, since the default one hides missing events.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(STEPS):
            inputs = batch(step).chunk(comm.size)[comm.rank].to(device)
            optimizer.zero_grad()
            loss_of(model(inputs), inputs).backward()
            optimizer.step()
        trained = [weight.cpu() for weight in weights(model)]
    assert_close(trained, weights(train(network())), rtol=1e-4, atol=1e-5)
    dist.barrier()
    dist.destroy_process_group()


def loses_a_rank(comm, backend):
    device = gpus.real_device()
    dist.init_process_group(backend)
    model, mesh = loops.new_model().to(device), dist.init_device_mesh(device.type, (comm.size,))
    for part in model[0], model:
        fully_shard(part, mesh=mesh)
    optimizer, scheduler = loops.optimize(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loop = paceline.elastic.Loop(save_every=2, **state)
    order = {"epochs": loops.EPOCHS, "shuffle": True, "seed": loops.SEED}
    for x, y in loop.batches(loops.dataset(), loops.BATCH, **order):
        optimizer.zero_grad()
        loss = loops.loss_of(model, x.to(device), y.to(device))
        if loop.step == 7 and comm.rank == 1 and loops.once("killed"):
            loops.die()
        loop.backward(loss)
        optimizer.step()
        scheduler.step()
    assert_close(loops.weights(model).cpu(), loops.weights(loops.undisturbed()), rtol=0, atol=1e-8)
    dist.destroy_process_group()


@pytest.mark.parametrize(("backend", "pods", "ranks"), [("paceline", 2, 2), ("nccl", 2, 1)])
def test_a_loop_with_fsdp2_survives_a_killed_rank(backend, pods, ranks):
    job = run(loses_a_rank, pods, ranks, ["--max-restarts", "1"], (backend,))
    check(job, range(pods * ranks))
    assert "(restart 1 of 1)" in job.stderr and "resuming after step" in job.stderr, job.stderr


@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (2, 2)], ids=str)
@pytest.mark.parametrize("how", ["DDP", "FSDP2"])
def test_training_gives_the_weights_of_one_process(how, shape):
    check(run(trains, *shape, arguments=(how,)), range(shape[0] * shape[1]))
