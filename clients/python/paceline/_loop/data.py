"""Loads one rank's share of each batch."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from paceline._batches import Batches
from paceline._errors import UsageError
from paceline._loop.objects import Objects, fsdp_groups


class Place(NamedTuple):
    """A rank's place among those that train on different samples."""

    rank: int
    size: int


def find_place(objects: Objects, given: Any) -> Place:
    if not dist.is_initialized():
        return Place(0, 1)
    if given is not None:
        return _place_in(given)
    modules = [x for x in objects.given.values() if isinstance(x, torch.nn.Module)]
    places = {_place_in(group) for module in modules for group in groups_of(module)}
    meshes = {x.device_mesh for x in objects.parameters() if isinstance(x, DTensor)}
    if not places and not meshes:
        return _place_in(dist.group.WORLD)
    if not places and all(x.ndim == 1 and x.size() == dist.get_world_size() for x in meshes):
        return Place(0, 1)
    if len(places) != 1:
        raise UsageError(
            "the model does not show which ranks train on different samples; give their device "
            "mesh or process group to Loop as data_parallel="
        )
    return places.pop()


def groups_of(model: torch.nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            yield module.process_group
        elif isinstance(module, FSDPModule):
            yield from (group.mesh_info.mesh for group in fsdp_groups(module))


def _place_in(group: Any) -> Place:
    if isinstance(group, DeviceMesh):
        ranks = group.mesh.flatten().tolist()
        return Place(ranks.index(dist.get_rank()), len(ranks))
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"data_parallel must be a DeviceMesh or a ProcessGroup, not {group!r}")
    return Place(dist.get_rank(group), dist.get_world_size(group))


class Share(NamedTuple):
    """One rank's part in one step."""

    samples: list[list[int]]
    """For each micro-batch. All ranks have as many of those, so some may be empty."""
    batch_size: int
    stand_in: int

    def to_load(self) -> list[list[int]]:
        """A rank with no sample must still make the model's collectives."""
        return [samples or [self.stand_in] for samples in self.samples]


_OWN_OPTIONS = "sampler", "batch_sampler", "generator", "in_order"


class Loader:
    def __init__(
        self, batches: Batches, place: Place, micro_size: int | None, options: Mapping[str, Any]
    ) -> None:
        for name in _OWN_OPTIONS:
            if options.get(name) not in (None, True):
                raise UsageError(
                    f"batches chooses the samples and their order, so it takes no {name}; use "
                    "shuffle= and seed=, or steps() with a loader of your own"
                )
        self.batches, self._place, self._micro_size = batches, place, micro_size
        self._options = {name: x for name, x in options.items() if name not in _OWN_OPTIONS}
        try:
            DataLoader(batches.dataset, batch_sampler=[], **self._options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"batches cannot take these options: {error}") from None

    def _share(self, number: int) -> Share:
        batch, (rank, size) = self.batches.indices(number), self._place
        largest = -(-len(batch) // size)
        count = -(-largest // (self._micro_size or largest))
        micro_batches = np.array_split(np.array_split(batch, size)[rank], count)
        return Share([x.tolist() for x in micro_batches], len(batch), int(batch[0]))

    def load(self, numbers: range) -> Iterator[tuple[Share, Any]]:
        ahead, shares = itertools.tee(map(self._share, numbers))
        # It seeds the workers. Without it, the loader would draw from the program's generator.
        seed = zlib.crc32(repr((self.batches.settings, numbers.start, self._place)).encode())
        loader = DataLoader(
            self.batches.dataset,
            batch_sampler=(samples for share in ahead for samples in share.to_load()),
            generator=torch.Generator().manual_seed(seed),
            **self._options,
        )
        loaded = iter(loader)
        for share in shares:
            micro_batches = list(itertools.islice(loaded, len(share.samples)))
            yield share, micro_batches if self._micro_size else micro_batches[0]
