"""Ordinary torch checkpoints in a shared folder, written by a thread of each rank.

The ranks write into a hidden folder, and each leaves a report there when it is done. Rank 0 then
adds torch's metadata and renames the folder to `step-N`, so that any folder of that name is whole.
"""

from __future__ import annotations

import io
import os
import pickle
import re
import shutil
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from paceline._checkpoint import parts
from paceline._checkpoint.parts import Item
from paceline._errors import Error, UsageError
from paceline._loop.ranks import Ranks

_KEPT = 2
_LONGEST_PAUSE_SECONDS = 300
# Marks the checkpoints that may be deleted, and gives the version of what Paceline adds to them.
_MARK, _FORMAT = "paceline.format", "paceline.loop/1"


class Folder:
    def __init__(self, path: str | os.PathLike[str], ranks: Ranks) -> None:
        self.path, self._ranks = Path(path).expanduser().absolute(), ranks
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._began, self._next_write, self._writes = time.monotonic(), 0.0, 0
        self._token = ranks.broadcast(os.urandom(8).hex())
        self._check_shared()

    def _check_shared(self) -> None:
        probe = self.path / f".{self._token}.probe"
        if self._ranks.rank == 0:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                probe.touch()
            except OSError as error:
                raise UsageError(f"cannot write checkpoints to {self.path}: {error}") from None
        self._ranks.barrier()
        (is_shared,) = self._ranks.least([probe.exists()])
        if self._ranks.rank == 0:
            probe.unlink()
        if not is_shared:
            raise UsageError(
                f"the ranks do not all see the same folder at {self.path}; "
                "use a volume that all pods share"
            )

    def _checkpoints(self) -> list[tuple[int, Path]]:
        named = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in self.path.iterdir())
        return sorted((int(name[1]), path) for name, path in named if name)

    def newest(self) -> tuple[int, Path] | None:
        """The last checkpoint and its step, as rank 0 sees them."""
        found = self._checkpoints()[-1:] if self._ranks.rank == 0 else None
        for step, path in self._ranks.broadcast(found):
            mark = path / _MARK
            if not mark.exists():
                raise UsageError(f"{path} was not written by Loop; move it, or use another folder")
            if (its_format := mark.read_text().strip()) != _FORMAT:
                raise UsageError(f"{path} has the format {its_format!r}; upgrade Paceline")
            return step, path
        return None

    def is_due(self) -> bool:
        if self._thread and self._thread.is_alive():
            return False
        self.wait()
        return time.monotonic() >= self._next_write

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        if error := self._error:
            self._error = None
            raise Error(f"cannot write a checkpoint to {self.path}: {error}") from error

    def write(self, step: int, items: list[Item], paths: dict[str, Any]) -> None:
        """Copies the items, and returns. `paths` says where each key lies in the nested state."""
        self.wait()
        copies = [
            Item(entry, x if isinstance(x, bytes) else x.detach().to("cpu", copy=True))
            for entry, x in items
        ]
        self._writes += 1
        self._thread = threading.Thread(
            target=self._write, args=(step, copies, paths), name="paceline-folder", daemon=True
        )
        self._thread.start()

    def _write(self, step: int, items: list[Item], paths: dict[str, Any]) -> None:
        began = time.monotonic()
        draft = self.path / f".step-{step}.{self._token}-{self._writes}.partial"
        try:
            writer = FileSystemWriter(draft, per_thread_copy_ahead=0)
            writer.set_up_storage_writer(self._ranks.rank == 0)
            plan = writer.prepare_local_plan(SavePlan([_write_item(item) for item in items]))
            plan = writer.prepare_global_plan([plan] * self._ranks.size)[self._ranks.rank]
            results = writer.write_data(plan, _Resolver(items)).wait()
            report = draft / f"{self._ranks.rank}.draft"
            report.write_bytes(pickle.dumps(([tuple(entry) for entry, _ in items], results)))
            items.clear()
            report.rename(report.with_suffix(".report"))
            if self._ranks.rank == 0:
                self._publish(step, draft, writer, paths)
        except Exception as error:  # noqa: BLE001
            self._error = error
        # Early checkpoints are close together, and writing takes at most a tenth of the time.
        now = time.monotonic()
        pause = min((now - self._began) / 2, _LONGEST_PAUSE_SECONDS)
        self._next_write = now + max(pause, 10 * (now - began))

    def _publish(
        self, step: int, draft: Path, writer: FileSystemWriter, paths: dict[str, Any]
    ) -> None:
        entries, results = [], []
        deadline = time.monotonic() + self._ranks.timeout
        for rank in range(self._ranks.size):
            # Listing a folder gets past what a network file system remembers of missing names.
            while not (report := draft / f"{rank}.report").exists():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"rank {rank} has not written its part")
                time.sleep(0.02)
                os.listdir(draft)
            its_entries, its_results = pickle.loads(report.read_bytes())
            entries += [parts.Entry(*entry) for entry in its_entries]
            results.append(its_results)
            report.unlink()
        metadata = parts.describe(entries)
        keys = metadata.state_dict_metadata
        metadata.planner_data = {key: paths.get(key, (key,)) for key in keys}
        writer.finish(metadata, results)
        with open(draft / _MARK, "w") as mark:
            print(_FORMAT, file=mark, flush=True)
            os.fsync(mark.fileno())
        _sync(draft)
        if (final := self.path / f"step-{step}").exists():
            self._discard(final)
        draft.rename(final)
        _sync(self.path)
        for _, old in self._checkpoints()[:-_KEPT]:
            if (old / _MARK).exists():
                self._discard(old)
        for leftover in self.path.glob(".step-*.partial"):
            # Other ranks may have begun the next one.
            if self._token not in leftover.name:
                shutil.rmtree(leftover, ignore_errors=True)

    def _discard(self, checkpoint: Path) -> None:
        checkpoint.rename(self.path / f".{checkpoint.name}.{os.urandom(4).hex()}.partial")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_item(item: Item) -> WriteItem:
    entry, value = item
    if isinstance(value, bytes):
        return WriteItem(entry.index_in_torch(), WriteItemType.BYTE_IO)
    chunk = ChunkStorageMetadata(torch.Size(entry.offsets or ()), value.shape)
    about = TensorWriteData(chunk, TensorProperties(value.dtype), torch.Size(entry.shape or ()))
    return WriteItem(entry.index_in_torch(), WriteItemType.SHARD, tensor_data=about)


class _Resolver(DefaultSavePlanner):
    def __init__(self, items: list[Item]) -> None:
        super().__init__()
        self._values = {entry.index_in_torch(): value for entry, value in items}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        value = self._values[write_item.index]
        return io.BytesIO(value) if isinstance(value, bytes) else value
