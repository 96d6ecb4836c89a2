"""Which samples form each step's batch, and how ranks share them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline import _arguments
from paceline._communicator import Communicator
from paceline._errors import UsageError

Indices = NDArray[np.int64]


class Batches:
    """The global batches of a dataset. Which samples form one depends on the seed and its number.

    The defaults are those of torch's `DataLoader`. `len` is the number of batches in an epoch.
    """

    __module__ = "paceline.elastic"

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
        if is_stream or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise UsageError(
                f"a dataset needs a length and samples by index, which a {type(dataset).__name__} "
                "lacks; for a loader or a stream of your own, use steps()"
            )
        self.dataset, self._collate = dataset, collate_fn
        self.settings = {
            "dataset length": len(dataset),
            "batch_size": _arguments.at_least(1, "batch_size", batch_size),
            "shuffle": _arguments.truth("shuffle", shuffle),
            "drop_last": _arguments.truth("drop_last", drop_last),
            "seed": _arguments.at_least(0, "seed", seed),
        }
        self._samples, self._size, self._shuffles, drops, self._seed = self.settings.values()
        self._count = self._samples // self._size if drops else -(-self._samples // self._size)
        if self._count == 0:
            raise UsageError(f"{self._samples} samples make no batch of {self._size}")
        # A loader's workers run ahead of the steps, so two epochs can be in use.
        self._order = functools.lru_cache(2)(self._permutation)

    def __len__(self) -> int:
        return self._count

    def _permutation(self, epoch: int) -> Indices:
        # NumPy never changes the numbers of this generator.
        generator = np.random.RandomState([self._seed % 2**32, self._seed >> 32, epoch])
        return generator.permutation(self._samples)

    def indices(self, step: int) -> Indices:
        """The samples of this step's batch. Steps count on through the epochs."""
        epoch, number = divmod(_arguments.at_least(0, "step", step), self._count)
        start, end = number * self._size, min((number + 1) * self._size, self._samples)
        return self._order(epoch)[start:end] if self._shuffles else np.arange(start, end)

    def share(self, comm: Communicator, step: int) -> Any:
        """This rank's share of the step's batch, collated, or `None` if it has no sample."""
        own = np.array_split(self.indices(step), comm.size)[comm.rank].tolist()
        return self._collated(own) if own else None

    def _collated(self, indices: Iterable[int]) -> Any:
        samples = [self.dataset[index] for index in indices]
        if self._collate:
            return self._collate(samples)
        from torch.utils.data import default_collate

        return default_collate(samples)
