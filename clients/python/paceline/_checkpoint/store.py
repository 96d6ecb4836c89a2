"""Keeps each rank's part of a checkpoint in its own sidecar and in that of another pod.

`common/protocol/src/checkpoint.rs` describes the steps, and holds the rules that all ranks share.
A slot's labels are a save, with a row for each of the slot's areas. Area 0 is the rank's own part.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline import _arrays, _native, _requests
from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._handle import Handle
from paceline._state import Bytes

FORMAT = "paceline.checkpoint/1"
# Neighbouring ranges are read as one if they are this close, up to the second size.
_GAP_BYTES, _READ_BYTES = 64 << 10, 4 << 20
_WRITE, _COPY, _READ = range(3)


class Label(NamedTuple):
    """With no parts, it says that its area is not full."""

    epoch: int = 0
    serial: int = 0
    step: int = 0
    parts: int = 0
    part: int = 0
    is_safe: int = 0


class Area(NamedTuple):
    rank: int
    slot: int
    number: int


class Span(NamedTuple):
    part: int
    start: int
    end: int


class Found(NamedTuple):
    serial: int
    step: int
    areas: list[list[Area]]
    """For each part, the areas that hold it."""


class Store:
    """The checkpoints of one name. All methods but `is_full` are collective.

    `comm` has the ranks of the world, in order, and is used for nothing else at the same time.
    """

    def __init__(self, comm: Communicator, name: str) -> None:
        self.comm, self.name = comm, name
        self.parts = list(range(comm.size))
        """The number of each rank's part."""
        self._copies: list[Handle[Any]] = []
        self._coming: list[Label] = []
        self.leaving: set[int] = set()
        """The ranks whose pods the last checkpoint does not rely on."""
        self.found: Found | None = None
        self.safe_step: int | None = None
        """The last step at which a checkpoint is known to have been safe."""

    def _key(self, slot: int, what: int | str) -> str:
        return f"{FORMAT}/{self.name}/{slot}/{what}"

    def _load_labels(self, slot: int) -> list[Label]:
        rows = self.comm.load(self._key(slot, "labels"))
        return [] if rows is None else [Label(*row) for row in rows.tolist()]

    def _list(self, slot: int, labels: list[Label]) -> None:
        self.comm.save(self._key(slot, "labels"), _table(labels, len(Label._fields)))
        self._labels[slot] = labels

    def _start(self, request: _native.Request) -> Handle[Any]:
        handle: Handle[Any] = self.comm._call(lambda: (request, lambda _: None), None, None, True)
        return handle

    def find(self) -> None:
        """Looks for the checkpoint to restore, which the next one must not overwrite."""
        self._labels = [self._load_labels(slot) for slot in (0, 1)]
        own = [
            (self.comm.rank, slot, number, *label)
            for slot, labels in enumerate(self._labels)
            for number, label in enumerate(labels)
        ]
        width = len(Area._fields) + len(Label._fields)
        rows = self.comm.allgather(_table(own, width), label=f"checkpoints {self.name}").tolist()
        areas, labels = [Area(*row[:3]) for row in rows], [Label(*row[3:]) for row in rows]
        self._serial = max((label.serial for label in labels), default=0)
        self.safe_step = max((label.step for label in labels if label.is_safe), default=None)
        self.found, self._slot, self._has_fallback = None, 0, False
        if (whole := _native.newest_whole([list(label) for label in labels])) is None:
            return
        label = labels[whole[0][0]]
        self.found = Found(label.serial, label.step, [[areas[at] for at in part] for part in whole])
        for area in itertools.chain(*self.found.areas):
            if area.rank == self.comm.rank:
                self._slot, self._has_fallback = 1 - area.slot, True

    def locate(self, size: int = 0) -> list[list[int]]:
        """Each rank's pod, its node, whether it leaves, and the `size` that it gives."""
        made = self.comm._open().start(_native.locate()).wait()[0][0]
        own = np.append(_requests.new_array(made), size)
        rows: list[list[int]] = self.comm.allgather(own[None], label="checkpoint").tolist()
        return rows

    def _keepers(self, rows: list[list[int]]) -> list[int | None]:
        return _native.keepers([row[:3] for row in rows])

    def begin(self, step: int, pieces: Sequence[Any]) -> None:
        """Takes this rank's part, and copies it in the background. The last one must be safe."""
        comm, rank, slot = self.comm, self.comm.rank, self._slot
        operands = [_arrays.readable(piece) for piece in pieces]
        rows = self.locate(sum(memory.nbytes for memory, _ in operands))
        keepers = self._keepers(rows)
        self.leaving = {other for other, row in enumerate(rows) if row[2]}
        parts = [rank, *(other for other, keeper in enumerate(keepers) if keeper == rank)]
        sizes = [rows[part][3] for part in parts]
        self._serial, count = self._serial + 1, len(set(self.parts))
        self._coming = [
            Label(comm.epoch, self._serial, step, count, self.parts[part]) for part in parts
        ]
        self._reserve(slot, sizes)
        if not self._has_fallback:
            # State that does not fit is refused now, and not at the second checkpoint.
            self._reserve(1 - slot, sizes)

        own = self._key(slot, 0)
        receiving = self._start(_native.recv_area(own, sizes[0], rank, _WRITE))
        comm._open().start(_native.send_joined(operands, rank, _WRITE)).wait()
        receiving.wait()
        self._list(slot, self._coming[:1] + self._labels[slot][1:])
        copies = [
            _native.recv_area(self._key(slot, number), sizes[number], parts[number], _COPY)
            for number in range(1, len(parts))
        ]
        if (keeper := keepers[rank]) is not None:
            copies.append(_native.send_area(own, 0, sizes[0], keeper, _COPY))
        self._copies = [self._start(request) for request in copies]

    def _reserve(self, slot: int, sizes: list[int]) -> None:
        count = max(len(sizes), len(self._labels[slot]))
        try:
            self._list(slot, [Label()] * count)
            # Areas that are no longer needed go first.
            for number in reversed(range(count)):
                size = sizes[number] if number < len(sizes) else 0
                self.comm._open().start(_native.reserve(self._key(slot, number), size)).wait()
        except UsageError as error:
            raise UsageError(
                f"the checkpoint does not fit in the sidecar, which needs {2 * sum(sizes)} bytes "
                f"for this rank alone (two checkpoints of its part and of the copies that it "
                f"keeps): {error}"
            ) from None
        self._labels[slot] = [Label()] * len(sizes)

    def is_full(self, wait: bool = False) -> bool:
        """Whether this rank's share of the copying is done."""
        if not (wait or all(copy.done() for copy in self._copies)):
            return False
        for copy in self._copies:
            copy.wait()
        if self._labels[self._slot] != self._coming:
            self._list(self._slot, self._coming)
        self._copies = []
        return True

    def confirm(self) -> None:
        """Call this once `is_full` is known to have been true on all ranks."""
        self._list(self._slot, [label._replace(is_safe=1) for label in self._coming])
        self._slot, self._has_fallback = 1 - self._slot, True

    def finish(self) -> None:
        """Waits until the checkpoint is safe."""
        self.is_full(wait=True)
        self.comm.barrier(label="checkpoint")
        self.confirm()

    def _source(self, areas: list[Area]) -> Area:
        rank = self.comm.rank
        return next((area for area in areas if area.rank == rank), areas[rank % len(areas)])

    def read(
        self, spans: Sequence[Span], room: Callable[[int], Bytes | None] = lambda _: None
    ) -> Iterator[tuple[int, Bytes]]:
        """The bytes of each span of `found`, with its position, in any order.

        Take all of them, and use each before taking the next. `room` may give the memory
        for a span that is read by itself, which saves a copy.
        """
        comm, rank = self.comm, self.comm.rank
        assert self.found is not None
        wanted: dict[int, list[tuple[Area, Span, list[int]]]] = defaultdict(list)
        for run, members in _runs(spans):
            area = self._source(self.found.areas[run.part])
            wanted[area.rank].append((area, run, members))
        own = [(rank, *area, *run[1:]) for runs in wanted.values() for area, run, _ in runs]
        table = comm.allgather(_table(own, 6), label="reading a checkpoint")
        owed: dict[int, list[list[int]]] = defaultdict(list)
        for reader, _, *rest in table[table[:, 1] == rank].tolist():
            owed[reader].append(rest)

        buffer = np.empty(max((end - start for *_, start, end in own), default=0), np.uint8)
        # All ranks take the same turns, with one message each way at a time.
        for distance in range(comm.size):
            reader, holder = (rank + distance) % comm.size, (rank - distance) % comm.size
            for giving, taking in itertools.zip_longest(owed[reader], wanted[holder]):
                sending = None
                if giving:
                    slot, number, start, end = giving
                    key = self._key(slot, number)
                    sending = self._start(_native.send_area(key, start, end - start, reader, _READ))
                if taking:
                    _, run, members = taking
                    if len(members) > 1 or (data := room(members[0])) is None:
                        data = buffer[: run.end - run.start]
                    comm.recv(holder, tag=_READ, out=data)
                    for at in members:
                        yield at, data[spans[at].start - run.start : spans[at].end - run.start]
                if sending:
                    sending.wait()


def _table(rows: Sequence[Sequence[int]], width: int) -> Any:
    return np.array(rows, np.int64).reshape(-1, width)


def _runs(spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    runs: list[tuple[Span, list[int]]] = []
    for at, span in sorted(enumerate(spans), key=lambda entry: entry[1]):
        run, members = runs[-1] if runs else (Span(-1, 0, 0), [])
        is_close = span.part == run.part and span.start <= run.end + _GAP_BYTES
        if is_close and span.end - run.start <= _READ_BYTES:
            members.append(at)
            runs[-1] = run._replace(end=max(run.end, span.end)), members
        else:
            runs.append((span, [at]))
    return runs
