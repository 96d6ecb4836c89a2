"""The torch backend on CUDA tensors, against one process. It needs a real GPU."""

import gpus
import pytest
import torch
import torch.distributed as dist
from jobs import check, run
from test_torch_training import STEPS, batch, loss_of, network, sgd, train, weights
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
        from torch.distributed.fsdp import fully_shard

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


@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (2, 2)], ids=str)
@pytest.mark.parametrize("how", ["DDP", "FSDP2"])
def test_training_gives_the_weights_of_one_process(how, shape):
    check(run(trains, *shape, arguments=(how,)), range(shape[0] * shape[1]))
