"""Steps a second of DDP and FSDP2, on Paceline and on Gloo, between network namespaces.

The method is that of `compare.py`: both run in the same processes and take turns.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

# Otherwise it warns that the pods' addresses have no names.
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"

import network
import paceline
import torch
import torch.distributed as dist
import turns
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def tiny() -> tuple[nn.Module, torch.Tensor]:
    return nn.Linear(100, 10), torch.randn(32, 100)


def small() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(32, 784)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = (nn.TransformerEncoderLayer(384, 6, 1536, 0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(2, 64, 384)


def replicated(model: nn.Module, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def sharded(model: nn.Module, group: Any) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for part in *model.children(), model:
        fully_shard(part, mesh=mesh)
    return model


MODELS = {
    "4-KB": (tiny, replicated),
    "400-KB": (small, replicated),
    "transformer": (transformer, replicated),
    "FSDP2": (transformer, sharded),
}


def trainer(name: str, group: Any) -> tuple[nn.Module, Callable[[], None]]:
    torch.manual_seed(0)
    make, distribute = MODELS[name]
    model, inputs = make()
    model, inputs = distribute(model, group), inputs + dist.get_rank()
    optimizer, labels = (
        torch.optim.SGD(model.parameters(), lr=0.001),
        torch.arange(len(inputs)) % 10,
    )

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(inputs).flatten(1), labels))
        optimizer.step()

    step()
    return model, step


def weights(model: nn.Module) -> list[torch.Tensor]:
    return [x.to_local() if isinstance(x, DTensor) else x for x in model.parameters()]


def rank_main(args: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
    dist.init_process_group("paceline")
    groups, comm = [dist.new_group(), dist.new_group(backend="gloo")], paceline.connect()
    lines = print if comm.rank == 0 else lambda _: None
    lines(f"Steps a second, {args.pods} pods, MTU {args.mtu}, torch {torch.__version__}")
    lines(f"{'model':>11} {'parameters':>11} {'Paceline':>9} {'Gloo':>9} {'speed over Gloo':>16}")
    for name in args.models:
        (model, ours), (reference, theirs) = (trainer(name, group) for group in groups)
        torch.testing.assert_close(weights(model), weights(reference))
        contestants = {"ours": [turns.timed(ours)], "gloo": turns.gloo_turns(theirs)}
        our_time, gloo_time = turns.race(comm, contestants, args.rounds).values()
        count = sum(parameter.numel() for parameter in model.parameters())
        rates = f"{1 / our_time:9.2f} {1 / gloo_time:9.2f}"
        lines(f"{name:>11} {count:11,} {rates} {gloo_time / our_time:15.2f}x")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare training on Paceline and on Gloo.")
    network.add_job_arguments(parser)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    if "PACELINE_SOCKET" in os.environ:
        rank_main(args)
    else:
        network.rerun_as_job(args.pods, args.ranks_per_pod, args.mtu, args.run_flags)


if __name__ == "__main__":
    main()
