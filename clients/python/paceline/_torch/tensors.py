"""Tensors as torch's collectives see them: runs of elements, whose shapes need not agree."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline._errors import UsageError


def flat(tensor: Tensor) -> Tensor:
    """For reading. `data` is outside autograd, version counts and inference mode."""
    return tensor.data.reshape(-1)


class Target:
    """Where a result goes: `flat` is the tensor's own memory if it can be, and else a copy."""

    def __init__(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            raise UsageError(f"only all_reduce takes tensors of layout {tensor.layout}")
        self._tensor, data = tensor, tensor.data
        self._is_copy = not data.is_contiguous()
        self.flat = data.contiguous().view(-1)

    def filled(self) -> Tensor:
        if self._is_copy:
            fill(self._tensor, self.flat)
        return self._tensor


class IntegerMean(Target):
    """The sum goes to 64 bits, and is then divided and rounded towards zero, as NCCL rounds it."""

    def __init__(self, tensor: Tensor, ranks: int) -> None:
        super().__init__(tensor)
        self.flat, self._ranks = self.flat.to(torch.int64, copy=True), ranks

    def filled(self) -> Tensor:
        fill(self._tensor, self.flat.div(self._ranks, rounding_mode="trunc"))
        return self._tensor


def fill(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode():
        tensor.data.copy_(values.view(tensor.shape))


def only(tensors: Sequence[Tensor] | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise UsageError(f"a rank gives one tensor to a call, not {len(tensors)}")
    return tensors[0]


class Parts:
    """A list with one tensor for each rank, and those tensors laid end to end."""

    def __init__(self, tensors: Sequence[Tensor], size: int, like: Tensor) -> None:
        if len(tensors) != size:
            raise UsageError(
                f"the list needs a tensor for each of {size} ranks, not {len(tensors)}"
            )
        if other := next((t.dtype for t in tensors if t.dtype != like.dtype), None):
            raise UsageError(f"the call's tensors must have one type, not {like.dtype} and {other}")
        self._tensors, self._dtype = list(tensors), like.dtype
        self.counts = [tensor.numel() for tensor in tensors]

    def expect(self, count: int, rank: int | None = None) -> Parts:
        """Refuses the list unless all its tensors, or that of `rank`, have `count` elements."""
        for at, found in enumerate(self.counts):
            if found != count and rank in (None, at):
                raise UsageError(f"tensor {at} of the list has {found} elements, and needs {count}")
        return self

    def label(self) -> str | None:
        """Makes ranks compare counts that differ from each other."""
        is_even = len(set(self.counts)) == 1
        return None if is_even else f"counts {self.counts[:8]} #{hash(tuple(self.counts)):x}"

    def join(self) -> Tensor:
        return torch.cat([flat(tensor) for tensor in self._tensors])

    def empty(self) -> Tensor:
        return torch.empty(sum(self.counts), dtype=self._dtype, device=self._tensors[0].device)

    def rows(self) -> Tensor:
        """As `empty`, with a row for each rank. Their counts must be equal."""
        return self.empty().view(len(self.counts), self.counts[0])

    def fill(self, joined: Tensor) -> list[Tensor]:
        for tensor, part in zip(
            self._tensors, torch.split(joined.view(-1), self.counts), strict=True
        ):
            fill(tensor, part)
        return self._tensors
