"""A `Store` as a storage of `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from paceline._checkpoint import parts
from paceline._checkpoint.parts import Entry, Item
from paceline._checkpoint.store import Span, Store
from paceline._errors import Error, UsageError

_locks: dict[str, threading.Lock] = {}


@contextlib.contextmanager
def _alone(store: Store) -> Iterator[None]:
    if not (lock := _locks.setdefault(store.name, threading.Lock())).acquire(blocking=False):
        raise UsageError("a checkpoint of this name is being saved; wait for that first")
    try:
        yield
    finally:
        lock.release()


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Storage:
    """What torch asks of both readers and writers, and that needs no work here."""

    def __reduce__(self) -> NoReturn:
        raise UsageError("only a rank's own process can reach its sidecar; save from a thread")

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise UsageError("a checkpoint in memory has no checkpoint_id; give it a name")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans


class Writer(_Storage, StorageWriter):
    def __init__(self, store: Store, step: int) -> None:
        self._store, self._step = store, step

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Each part describes itself, so the coordinator has nothing of its own to write."""

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The checkpoint is safe once `write_data` has returned."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        items = []
        for wanted in plan.items:
            key, value, about = wanted.index.fqn, planner.resolve_data(wanted), wanted.tensor_data
            if isinstance(value, io.BytesIO):
                items.append(Item(Entry(key), value.getvalue()))
            else:
                assert about is not None
                items.append(parts.tensor_item(key, value, about.size, about.chunk.offsets))
        with _alone(self._store):
            self._store.find()
            self._store.begin(self._step, parts.pack(items))
            self._store.finish()
        sizes = (len(x) if isinstance(x, bytes) else x.nbytes for _, x in items)
        return _done(
            [WriteResult(w.index, n, None) for w, n in zip(plan.items, sizes, strict=True)]
        )


class Reader(_Storage, StorageReader):
    def __init__(self, store: Store) -> None:
        self._store = store

    def _read(self, spans: list[Span]) -> list[Any]:
        found = {at: data.copy() for at, data in self._store.read(spans)}
        return [found[at] for at in range(len(spans))]

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        comm, found = self._store.comm, self._store.found
        if found is None:
            raise Error("the sidecars hold no checkpoint of this name")
        with _alone(self._store):
            self._store.find()
        if not self._store.found or self._store.found.serial != found.serial:
            raise UsageError(f"the checkpoint of step {found.step} was replaced; make a new reader")
        own = [part for part, areas in enumerate(found.areas) if areas[0].rank == comm.rank]
        firsts = self._read([Span(part, 0, parts.LENGTH_BYTES) for part in own])
        indexes = self._read(list(map(parts.index_span, own, firsts)))
        lengths = np.array([(part, len(x)) for part, x in zip(own, indexes, strict=True)], np.int64)
        table = comm.allgather(lengths.reshape(-1, 2), label="indexes")
        joined = comm.allgather(np.concatenate([np.empty(0, np.uint8), *indexes]), label="indexes")
        texts = (text.tobytes() for text in np.split(joined, np.cumsum(table[:-1, 1])))
        entries = list(itertools.chain(*map(parts.entries, table[:, 0].tolist(), texts)))
        return parts.describe_stored(entries)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._places = metadata.storage_data

    @torch.no_grad()
    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        places = [self._places[wanted.storage_index] for wanted in plan.items]
        targets: dict[int, torch.Tensor] = {}

        def room(at: int) -> Any:
            entry = places[at][0]
            if entry.dtype is None:
                return None
            target = targets[at] = planner.resolve_tensor(plan.items[at]).detach()
            is_like = (
                target.shape == tuple(entry.sizes) and str(target.dtype) == f"torch.{entry.dtype}"
            )
            is_plain = target.is_cpu and target.is_contiguous() and not target.is_conj()
            return parts.raw(target) if is_like and is_plain and not target.is_neg() else None

        for at, data in self._store.read([span for _, span in places], room):
            wanted, entry = plan.items[at], places[at][0]
            if entry.dtype is None:
                planner.load_bytes(wanted, io.BytesIO(data.tobytes()))
                continue
            bounds = zip(wanted.storage_offsets, wanted.lengths, strict=True)
            piece = parts.unpack(entry, data)[tuple(slice(at, at + n) for at, n in bounds)]
            target = targets.pop(at) if at in targets else planner.resolve_tensor(wanted).detach()
            if target.data_ptr() != piece.data_ptr():
                target.copy_(piece)
            planner.commit_tensor(wanted, target)
        return _done(None)
