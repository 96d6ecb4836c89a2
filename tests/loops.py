"""A small training program for the tests of `Loop`, its oracle, and faults to give it."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import paceline._loop.loop
import torch
import torch.distributed as dist
from faults import sidecar_pid
from jobs import marker, wait_until
from paceline._loop import keeper
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# The last batch of an epoch has 2 samples, so some ranks have none.
SAMPLES, BATCH, EPOCHS, SEED = 67, 13, 5, 7
STEPS = 6 * EPOCHS

# Holds a pod's sidecar back while the file `closed-POD` is in the job's folder.
GATE = """
pod=$1; shift
for word; do [ "$last" = --sockets ] && folder=$(dirname "$word"); last=$word; done
while [ -n "$folder" ] && [ -e "$folder/closed-$pod" ]; do sleep 0.02; done
exec "$@"
"""


def gated(folder):
    (folder / "gate.sh").write_text(GATE)
    return ["--pod-wrapper", f"sh {folder}/gate.sh {{pod}}"]


def dataset():
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(SAMPLES, n, generator=generator, dtype=torch.float64) for n in (5, 3))
    return torch.utils.data.TensorDataset(x, y)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 3)).double()


def optimize(model, fused=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False, fused=fused)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.8)


def loss_of(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def order(epoch):
    return np.random.RandomState([SEED, 0, epoch]).permutation(SAMPLES)


def undisturbed(steps=STEPS):
    """One plain process."""
    model, data = new_model(), dataset()
    optimizer, scheduler = optimize(model)
    batches = [x for epoch in range(EPOCHS) for x in torch.tensor(order(epoch)).split(BATCH)]
    for batch in batches[:steps]:
        optimizer.zero_grad()
        loss_of(model, *data[batch]).backward()
        optimizer.step()
        scheduler.step()
    return model


def initialize(backend="paceline"):
    # The ranks vote after each step, however short it is.
    keeper._VOTE_SECONDS = 1e-9
    dist.init_process_group(backend)


def parallelize(model, layout):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("a", "b"))
    if layout == "tp":
        parallelize_module(model, mesh["b"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["a"]
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def torch_state(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def check_weights(model, expected):
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=1e-9)


def start(layout="fsdp", backend="paceline", fused=False, **options):
    initialize(backend)
    model = parallelize(new_model(), layout)
    optimizer, scheduler = optimize(model, fused)
    loop = paceline.elastic.Loop(model=model, optimizer=optimizer, scheduler=scheduler, **options)
    return loop, model, optimizer, scheduler


def train(loop, model, optimizer, scheduler, each_step=lambda: None, **options):
    for x, y in loop.batches(dataset(), BATCH, epochs=EPOCHS, shuffle=True, seed=SEED, **options):
        each_step()
        optimizer.zero_grad()
        loop.backward(loss_of(model, x, y))
        optimizer.step()
        scheduler.step()
        if loop.step % 5 == 0:
            with torch.no_grad():
                model(x)
    check_weights(model, undisturbed())


def once(name):
    """True the first time that this rank of this pod asks."""
    path = marker(f"{name} {'-'.join(Path(os.environ['PACELINE_SOCKET']).parts[-2:])}")
    return not path.exists() and not path.touch()


def pod():
    return int(Path(os.environ["PACELINE_SOCKET"]).parent.name)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_pod():
    """Its replacement waits until `marker("closed-POD")` is removed."""
    marker(f"closed-{pod()}").touch()
    sys.stdout.flush()
    os.kill(sidecar_pid(), signal.SIGKILL)
    die()


def let_in(index):
    marker(f"closed-{index}").unlink(missing_ok=True)
    world = paceline.connect()
    wait_until(lambda: world.agree(True) and world.joiners)
