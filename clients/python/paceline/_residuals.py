"""The arrays in which compressed reductions keep their errors of rounding."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from paceline._communicator import Communicator

_TYPES = "float32", "float16", "bfloat16"


class Residuals:
    """One for each of a program's recurring reductions, which `key` tells apart."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Hashable, Any]] = {}

    def of(self, comm: Communicator, x: Any, key: Hashable = None, layout: Hashable = None) -> Any:
        """It starts again from zero when the world or `layout` changes. Other types have none."""
        if str(x.dtype).removeprefix("torch.") not in _TYPES:
            return None
        meaning = comm.epoch, tuple(x.shape), layout
        if key not in self._kept or self._kept[key][0] != meaning:
            self._kept[key] = meaning, comm.empty(tuple(x.shape), "float32")
            self._kept[key][1].fill(0)
        return self._kept[key][1]
