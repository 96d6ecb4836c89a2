"""The format of one rank's part of a checkpoint, version 1.

A part begins with the length of its index, in 8 bytes. The index is a JSON list with a row for each
item: its key, the type, shape and offsets of a tensor or else three nulls, the shape of the piece,
and where the piece lies after the index. Pieces are in C order, and begin at multiples of 16 bytes.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from paceline._checkpoint.store import Span
from paceline._state import Bytes

LENGTH_BYTES = 8
_ALIGNMENT = 16
_PADDING = np.zeros(_ALIGNMENT, np.uint8)


class Entry(NamedTuple):
    """Describes a piece of a tensor or, without a type, some bytes."""

    key: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    offsets: Sequence[int] | None = None
    sizes: Sequence[int] = ()

    def index_in_torch(self) -> MetadataIndex:
        return MetadataIndex(self.key, self.offsets)


class Item(NamedTuple):
    entry: Entry
    value: torch.Tensor | bytes


def tensor_item(
    key: str, piece: torch.Tensor, shape: Sequence[int], offsets: Sequence[int]
) -> Item:
    dtype = str(piece.dtype).removeprefix("torch.")
    return Item(Entry(key, dtype, tuple(shape), tuple(offsets), tuple(piece.shape)), piece)


def raw(value: torch.Tensor | bytes) -> Any:
    """The bytes of a value, as an array. Those of a tensor on a GPU stay there."""
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    dense = value.detach().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    return flat if flat.is_cuda else flat.cpu().numpy()


def pack(items: Iterable[Item]) -> list[Any]:
    """Arrays whose bytes, one after another, are the part. The tensors are not copied."""
    rows, pieces, end = [], [], 0
    for entry, value in items:
        data = raw(value)
        rows.append([*entry, end, end + len(data)])
        pieces.append(data)
        if padding := -len(data) % _ALIGNMENT:
            pieces.append(_PADDING[:padding])
        end += len(data) + padding
    index = json.dumps(rows, separators=(",", ":")).encode()
    index += b" " * (-(LENGTH_BYTES + len(index)) % _ALIGNMENT)
    return [raw(len(index).to_bytes(LENGTH_BYTES, "little") + index), *pieces]


def index_span(part: int, first_bytes: Bytes) -> Span:
    return Span(part, LENGTH_BYTES, LENGTH_BYTES + int.from_bytes(first_bytes.tobytes(), "little"))


def entries(part: int, index: bytes) -> list[tuple[Entry, Span]]:
    base = LENGTH_BYTES + len(index)
    rows = json.loads(index)
    return [(Entry(*entry), Span(part, base + start, base + end)) for *entry, start, end in rows]


def unpack(entry: Entry, data: Bytes) -> torch.Tensor:
    """A tensor over the same memory."""
    dtype = getattr(torch, str(entry.dtype))
    if not data.size:
        return torch.empty(tuple(entry.sizes), dtype=dtype)
    return torch.from_numpy(data).view(dtype).reshape(tuple(entry.sizes))


def describe(all_entries: Iterable[Entry]) -> Metadata:
    """What torch needs to plan a load."""
    described: dict[str, Any] = {}
    for key, dtype, shape, offsets, sizes in all_entries:
        if dtype is None or shape is None or offsets is None:
            described[key] = BytesStorageMetadata()
            continue
        if key not in described:
            properties = TensorProperties(getattr(torch, dtype))
            described[key] = TensorStorageMetadata(properties, torch.Size(shape), [])
        described[key].chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    return Metadata(described)


def describe_stored(stored: Sequence[tuple[Entry, Span]]) -> Metadata:
    """With the place of each piece, for a reader."""
    metadata = describe(entry for entry, _ in stored)
    metadata.storage_data = {entry.index_in_torch(): (entry, span) for entry, span in stored}
    return metadata
