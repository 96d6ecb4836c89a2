"""Turns a state into the items of a checkpoint, and back in a world of any size.

A state maps names to whatever a `state_dict` returns. Its tensors are items, with the keys that
torch gives them. The rest of each name's value is pickled as its *skeleton*, from which a restore
also learns of tensors that a fresh object lacks.

An item is stored under its plain key as rank 0 has it. Where another rank's has other contents,
that one is stored too, under a key with the rank's number.
"""

from __future__ import annotations

import functools
import heapq
import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from paceline import _native
from paceline._checkpoint import parts
from paceline._checkpoint.parts import Entry, Item
from paceline._errors import UsageError
from paceline._loop.ranks import Ranks

_SKELETON, _RANK = "paceline.skeleton.", "paceline.rank"


class Saved(NamedTuple):
    """What a skeleton says of one of its tensors."""

    key: str
    device: str
    shard_axes: tuple[int | None, ...] | None = None
    """For each axis of a `DTensor`'s mesh, the axis that it divides, if any."""
    mesh_names: tuple[str, ...] | None = None
    first_rank: int = 0
    """The lowest rank of a `DTensor`'s mesh."""


def _key_of(rank: int, key: str) -> str:
    return f"{_RANK}{rank}.{key}" if rank else key


def _is_item(value: Any) -> bool:
    """Other tensors, such as sparse ones, stay in the skeleton."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    is_dense = is_plain and value.layout == torch.strided and not value.is_quantized
    return isinstance(value, DTensor) or (is_dense and not value.is_meta)


class _Place(NamedTuple):
    offsets: tuple[int, ...]
    first_rank: int
    replica: int
    replicas: int


_places: dict[Any, _Place] = {}


def _place(key: str, tensor: DTensor) -> _Place:
    mesh, placements = tensor.device_mesh, tensor.placements
    if (known := _places.get(spec := (mesh, placements, tensor.shape))) is not None:
        return known
    if any(placement.is_partial() for placement in placements):
        raise UsageError(f"{key} is a partial sum; redistribute it before it is saved")
    (chunk,), replica, replicas = tensor.__create_chunk_list__(), 0, 1  # type: ignore[no-untyped-call]
    for axis, at in enumerate(mesh.get_coordinate() or ()):
        if placements[axis].is_replicate():
            replica, replicas = replica * mesh.size(axis) + at, replicas * mesh.size(axis)
    _places[spec] = _Place(tuple(chunk.offsets), int(mesh.mesh.min()), replica, replicas)
    return _places[spec]


def _digest(item: Item) -> int:
    data = parts.raw(item.value)
    on_host = data if isinstance(data, np.ndarray) else data.cpu().numpy()
    return _native.digest(on_host) ^ zlib.crc32(repr(item.entry).encode())


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, set_aside: Callable[[torch.Tensor], int]) -> None:
        super().__init__(file, protocol=5)
        self._set_aside = set_aside

    def persistent_id(self, value: Any) -> int | None:
        return (
            self._set_aside(value) if isinstance(value, torch.Tensor) and _is_item(value) else None
        )


class Snapshot:
    """One rank's state. It refers to the program's tensors, so use it before they change.

    One that `stands_alone` has all that this rank holds under the plain keys, and shares nothing.
    """

    def __init__(self, state: Mapping[str, Any], stands_alone: bool = False) -> None:
        self._stands_alone = stands_alone
        self._leaves, self.paths = flatten_state_dict(dict(state))
        self._plain: list[Item] = []
        self._sharded: list[Item] = []
        keys: dict[int, list[str]] = {}
        for key, leaf in self._leaves.items():
            if isinstance(leaf, torch.Tensor):
                keys.setdefault(id(leaf), []).append(key)
        for name, value in state.items():
            self._add(name, value, keys)

    def _add(self, name: str, value: Any, keys: dict[int, list[str]]) -> None:
        saved: list[Saved] = []
        numbers: dict[int, tuple[int, torch.Tensor]] = {}

        def set_aside(tensor: torch.Tensor) -> int:
            if id(tensor) not in numbers:
                own = [key for key in keys.get(id(tensor), ()) if self.paths[key][0] == name]
                described = [self._add_tensor(key, tensor) for key in own]
                numbers[id(tensor)] = len(saved), tensor
                saved.append(
                    described[0] if own else self._add_tensor(f"{name}#{len(saved)}", tensor)
                )
            return numbers[id(tensor)][0]

        try:
            _Pickler(file := io.BytesIO(), set_aside).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"the state_dict of {name} cannot be pickled: {error}") from error
        skeleton = _as_torch_saves(([tuple(each) for each in saved], file.getvalue()))
        self._plain.append(Item(Entry(_SKELETON + name), skeleton))

    def _add_tensor(self, key: str, tensor: torch.Tensor) -> Saved:
        if not isinstance(tensor, DTensor):
            self._plain.append(parts.tensor_item(key, tensor, tensor.shape, [0] * tensor.ndim))
            return Saved(key, tensor.device.type)
        place = _place(key, tensor)
        if self._stands_alone:
            place = _Place(place.offsets, 0, 0, 1)
        # The replicas of a piece take turns.
        if zlib.crc32(key.encode()) % place.replicas == place.replica:
            stored_key, piece = _key_of(place.first_rank, key), tensor._local_tensor
            if piece.numel() or self._stands_alone or not any(place.offsets):
                self._sharded.append(
                    parts.tensor_item(stored_key, piece, tensor.shape, place.offsets)
                )
        names = tensor.device_mesh.mesh_dim_names
        axes = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        return Saved(key, tensor.device.type, axes, names, place.first_rank)

    def fingerprint(self) -> list[int]:
        return [_digest(item) for item in (*self._plain, *self._sharded)]

    def share(self, ranks: Ranks) -> list[Item]:
        """The items that this rank stores. The ranks divide those that are equal on all."""
        if ranks.size == 1 or self._stands_alone:
            return self._sharded + self._plain
        own = {item.entry.key: (_digest(item), _size(item)) for item in self._plain}
        first = ranks.broadcast(own)
        are_equal = ranks.least([own.get(key) == value for key, value in first.items()])
        equal = [(-first[key][1], key) for key, flag in zip(first, are_equal, strict=True) if flag]
        loads, owners = [(0, rank) for rank in range(ranks.size)], {}
        for minus_size, key in sorted(equal):
            load, owners[key] = loads[0]
            heapq.heapreplace(loads, (load - minus_size, owners[key]))
        items = list(self._sharded)
        for entry, value in self._plain:
            if own[entry.key] != first.get(entry.key):
                items.append(Item(entry._replace(key=_key_of(ranks.rank, entry.key)), value))
            elif owners.get(entry.key, 0) == ranks.rank:
                items.append(Item(entry, value))
        return items

    def other_leaves(self) -> list[Item]:
        """What is in the skeletons, as the items in which torch's own `load` looks for it."""
        others = ((key, leaf) for key, leaf in self._leaves.items() if not _is_item(leaf))
        return [Item(Entry(key), _as_torch_saves(leaf)) for key, leaf in others]


def _size(item: Item) -> int:
    return len(item.value) if isinstance(item.value, bytes) else item.value.nbytes


def _as_torch_saves(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


class _Planner(DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=False)


Allocate = Callable[[Saved, torch.Size, torch.dtype], torch.Tensor]


class Checkpoint:
    """Reads a state. Its methods are collective, and `rank` is whose own items they take."""

    def __init__(self, reader: StorageReader) -> None:
        self._reader, self._metadata = reader, reader.read_metadata()
        self._stored = self._metadata.state_dict_metadata
        reader.set_up_storage_reader(self._metadata, False)

    @functools.cached_property
    def differing(self) -> set[str]:
        """The keys of the tensors that differ by rank."""
        return {key for key in self._own_keys() if not key.startswith(_SKELETON)}

    def _own_keys(self) -> Iterator[str]:
        return (key.split(".", 2)[2] for key in self._stored if key.startswith(_RANK))

    def differs(self, name: str) -> bool:
        return _SKELETON + name in self._own_keys()

    def names(self) -> list[str]:
        return [key.removeprefix(_SKELETON) for key in self._stored if key.startswith(_SKELETON)]

    def _find(self, rank: int, key: str) -> str:
        return own if (own := _key_of(rank, key)) in self._stored else key

    def _fill(self, targets: dict[str, Any]) -> dict[str, Any]:
        planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata, False)
        plan = self._reader.prepare_local_plan(planner.create_local_plan())
        self._reader.read_data(plan, planner).wait()
        return planner.state_dict

    def read(self, names: list[str], rank: int, allocate: Allocate) -> dict[str, Any]:
        keys = {name: self._find(rank, _SKELETON + name) for name in names}
        skeletons = self._fill(dict.fromkeys(keys.values(), b""))
        targets: dict[str, Any] = {}
        tensors: dict[str, list[torch.Tensor]] = {name: [] for name in names}
        for name in names:
            for saved in map(Saved._make, skeletons[keys[name]][0]):
                key = self._find(rank if saved.shard_axes is None else saved.first_rank, saved.key)
                stored = self._stored[key]
                assert isinstance(stored, TensorStorageMetadata)
                targets[key] = allocate(saved, stored.size, stored.properties.dtype)
                tensors[name].append(targets[key])
        self._fill({key: tensor for key, tensor in targets.items() if tensor.numel()})
        return {name: _Unpickler(skeletons[keys[name]][1], tensors[name]).load() for name in names}


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: Any) -> torch.Tensor:
        return self._tensors[int(number)]


def fits(mesh: DeviceMesh, saved: Saved) -> bool:
    return (mesh.ndim, mesh.mesh_dim_names) == (len(saved.shard_axes or ()), saved.mesh_names)
