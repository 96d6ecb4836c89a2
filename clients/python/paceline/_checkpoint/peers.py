"""Checkpoints of ranks that can stand in for each other, which need not cross the network.

Ranks of one *kind* hold the same part of a model. Their states may differ, but any of them will do
for a rank that has lost its own. So a checkpoint has one part for each kind, and a rank's state is
copied only if no other pod has a rank of its kind.
"""

from __future__ import annotations

from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from paceline._checkpoint import parts
from paceline._checkpoint.memory import Reader
from paceline._checkpoint.store import Area, Span, Store
from paceline._communicator import Communicator
from paceline._errors import UsageError


class PeerStore(Store):
    def __init__(self, comm: Communicator, name: str, kind: int, island: list[int]) -> None:
        super().__init__(comm, name)
        self._island = island
        kinds = comm.allgather([kind], label="checkpoint").tolist()
        numbers = {kind: number for number, kind in enumerate(sorted(set(kinds)))}
        self.parts = [numbers[kind] for kind in kinds]

    def _keepers(self, rows: list[list[int]]) -> list[int | None]:
        keepers = super()._keepers(rows)
        # The nodes of each kind's staying ranks, or their pods if the job has only one node.
        column = int(len({row[1] for row in rows}) > 1)
        homes: dict[int, set[int]] = {part: set() for part in self.parts}
        for part, row in zip(self.parts, rows, strict=True):
            if not row[2]:
                homes[part].add(row[column])
        return [
            None if homes[part] - {row[column]} else keeper
            for part, row, keeper in zip(self.parts, rows, keepers, strict=True)
        ]

    def _source(self, areas: list[Area]) -> Area:
        """The ranks of one island must not take the states of different ones."""
        held = {area.rank: area for area in areas}
        near = (held[rank] for rank in (self.comm.rank, *self._island) if rank in held)
        return next(near, areas[min(self._island) % len(areas)])

    @property
    def has_own(self) -> bool:
        """Whether this rank's sidecar holds its part of the checkpoint that was found."""
        assert self.found is not None
        areas = self.found.areas[self.parts[self.comm.rank]]
        return any(area.rank == self.comm.rank for area in areas)


class PeerReader(Reader):
    """Each rank sees only the part of its own kind."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        store = self._store
        assert store.found is not None
        if (then := len(store.found.areas)) != (now := len(set(store.parts))):
            raise UsageError(
                f"the checkpoint is of islands with {then} shards, but they now have {now}"
            )
        part = store.parts[store.comm.rank]
        [first] = self._read([Span(part, 0, parts.LENGTH_BYTES)])
        [index] = self._read([parts.index_span(part, first)])
        return parts.describe_stored(parts.entries(part, index.tobytes()))
