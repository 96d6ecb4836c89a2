"""An ordinary DistributedDataParallel program, with nothing in it that is specific to Paceline.

    paceline run -n 4 --replace-gloo -- python examples/ddp.py
    PACELINE_REPLACE_GLOO=1 torchrun --nproc-per-node 4 examples/ddp.py

It learns to tell three spiral arms apart. With `--cuda`, each rank uses a GPU of its pod.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ARMS = 3
BATCH = 96
EPOCHS = 12


def spirals(count: int) -> TensorDataset:
    arm, radius = torch.arange(count) % ARMS, 0.2 + torch.rand(count)
    angle = arm * 2 * torch.pi / ARMS + 4 * radius + 0.2 * torch.randn(count)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)


def main() -> None:
    dist.init_process_group("gloo")
    device = f"cuda:{os.environ['LOCAL_RANK']}" if "--cuda" in sys.argv else "cpu"
    torch.manual_seed(0)
    data, held_out = spirals(960), spirals(600)
    layers = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for points, arms in loader:
            optimizer.zero_grad()
            scores = model(points.to(device))
            torch.autograd.backward(nn.functional.cross_entropy(scores, arms.to(device)))
            optimizer.step()

    points, arms = (tensor.to(device) for tensor in held_out.tensors)
    accuracy = (model.module(points).argmax(dim=1) == arms).float().mean()
    total = sum(float(parameter.detach().sum()) for parameter in model.parameters())
    print(f"rank {dist.get_rank()}: weights sum to {total:.6f}; held-out accuracy: {accuracy:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
