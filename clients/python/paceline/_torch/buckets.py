"""DDP's buckets, in memory that the sidecar reads and writes in place."""

from __future__ import annotations

import weakref
from typing import Any, cast

import torch
from numpy.typing import NDArray

from paceline import _arrays
from paceline._communicator import Communicator
from paceline._errors import UsageError


class Buckets:
    def __init__(self) -> None:
        # By address. An entry lasts for as long as its memory does.
        self._known: dict[int, tuple[weakref.ref[NDArray[Any]], torch.dtype, str]] = {}

    def allocate(self, comm: Communicator, size: int, dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_complex:
            # DDP asks for the parameters' type, but uses the bucket as pairs of real numbers.
            size, dtype = 2 * size, dtype.to_real()
        try:
            memory = comm.empty(size * dtype.itemsize, "uint8")
        except UsageError:
            # A process may share only so many arrays. Others are copied, and work as well.
            return torch.empty(size, dtype=dtype)
        # NumPy lacks some of torch's types, and then another of the same size stands in.
        sample, name = _arrays.readable(torch.empty(1, dtype=dtype, device="cpu"))
        elements = memory.view(cast("NDArray[Any]", sample).dtype)
        bucket = torch.from_numpy(elements).view(dtype)
        known, address = self._known, bucket.data_ptr()
        known[address] = weakref.ref(elements, lambda _: known.pop(address, None)), dtype, name
        return bucket

    def find(self, tensor: torch.Tensor) -> _arrays.Operand | None:
        """The tensor's memory and type, if it is a whole bucket."""
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not (is_plain and (known := self._known.get(tensor.data_ptr()))):
            return None
        elements, dtype, name = known[0](), known[1], known[2]
        if elements is None or tensor.shape != elements.shape or tensor.dtype != dtype:
            return None
        is_as_made = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return (elements, name) if is_as_made else None
