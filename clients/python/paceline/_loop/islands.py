"""What a loop does differently when its ranks train in DiLoCo's islands."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from paceline._errors import UsageError
from paceline._loop.data import Place, groups_of
from paceline._loop.objects import Objects
from paceline._loop.ranks import Ranks
from paceline._torch.fragment import local
from paceline._torch.holders import tensors_in
from paceline.diloco import DiLoCo

Role = tuple[int, int]
"""A rank's shard of the model, and the first rank of its island."""


class Island:
    """The ranks that average their gradients with this one's."""

    def __init__(self, objects: Objects, optimizers: list[DiLoCo]) -> None:
        self._objects, self._optimizers = objects, optimizers
        self.shard = optimizers[0]._shard
        self._device = objects.parameters()[0].device
        modules = [x for x in objects.given.values() if isinstance(x, torch.nn.Module)]
        self._given: Any = next((x for module in modules for x in groups_of(module)), None)
        if isinstance(self._given, DeviceMesh):
            self._groups = self._given.get_all_groups()
            self.ranks: list[int] = self._given.mesh.flatten().tolist()
        else:
            self._groups = [] if self._given is None else [self._given]
            self.ranks = dist.get_process_group_ranks(self._given) if self._groups else []
        self.size = math.prod(group.size() for group in self._groups)

    def place(self) -> Place:
        """All ranks have different samples, unless some share a layer."""
        if not dist.is_initialized():
            return Place(0, 1)
        meshes = {x.device_mesh for x in self._objects.parameters() if isinstance(x, DTensor)}
        if any(mesh.size() > self.size for mesh in meshes):
            raise UsageError(
                "with DiLoCo and tensor parallelism, give Loop the ranks of all islands that train "
                "on different samples, as data_parallel="
            )
        return Place(dist.get_rank(), dist.get_world_size())

    def survey(self, ranks: Ranks) -> list[Role]:
        """The roles of all ranks, which call this together."""
        numbers = [sys.maxsize] * (2 * ranks.size)
        numbers[2 * ranks.rank : 2 * ranks.rank + 2] = self.shard, self._first(ranks.rank)
        numbers = ranks.least(numbers)
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    def _first(self, rank: int) -> int:
        return min(self.ranks, default=rank)

    def predecessor(self, rank: int, roles: list[Role]) -> int:
        """The rank of an earlier world whose state this one takes. That rank held the same shard,
        and all ranks of this island choose theirs from one island."""
        island, own = roles[self._first(rank) % len(roles)][1], rank % len(roles)

        def distance(other: int) -> tuple[bool, bool, bool]:
            return roles[other][0] != self.shard, roles[other][1] != island, other != own

        return min(range(len(roles)), key=distance)

    def total(self, number: float) -> float:
        x = torch.tensor(number, dtype=torch.float64, device=self._device)
        for group in self._groups:
            dist.all_reduce(x, group=group)
        return x.item()

    def level(self) -> None:
        """In a world of another size, ranks that were in different islands may come together."""
        is_mesh = isinstance(self._given, DeviceMesh)
        if is_mesh and self._given.ndim == 1:
            return
        # The first axis of FSDP2's mesh is that of its replicas.
        for group in self._groups[:1]:
            optimizers = [x.state_dict() for x in self._objects.optimizers.values()]
            for tensor in map(local, tensors_in([self._objects.parameters(), optimizers])):
                if tensor.device == self._device:
                    dist.broadcast(tensor, group=group, group_src=0)
            for scaler in self._objects.given.values():
                if isinstance(scaler, torch.GradScaler):
                    states = [scaler.state_dict()]
                    dist.broadcast_object_list(states, group=group, group_src=0)
                    scaler.load_state_dict(states[0])

    def synchronize(self) -> None:
        for optimizer in self._optimizers:
            optimizer.synchronize(inner_state=False)


def find(objects: Objects) -> Island | None:
    optimizers = [x for x in objects.optimizers.values() if isinstance(x, DiLoCo)]
    plain = [name for name, x in objects.optimizers.items() if x not in optimizers]
    if optimizers and plain:
        raise UsageError(f"no island would learn what {plain[0]} changes; wrap it in DiLoCo too")
    return Island(objects, optimizers) if optimizers else None
