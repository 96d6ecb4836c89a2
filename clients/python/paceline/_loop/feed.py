"""What the callbacks for Lightning and Hugging Face's Trainer share.

A framework runs the loop, and iterates a `Feed` in place of its training loader. When it asks for
a step's first micro-batch, it has done all that follows the step before, such as evaluating. So
that is where checkpoints are made, and where a program that resumes goes on.

A framework needs the loader's length before it makes its optimizer, and that length depends on the
checkpoint's batch size. So a `Feed` reads the position first, and restores the objects in `keep`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from paceline import _arguments
from paceline._batches import Batches
from paceline._errors import UsageError
from paceline._loop import generators, gradients, ranks, watch
from paceline._loop.data import Loader, Place, Share
from paceline._loop.keeper import Keeper
from paceline._loop.objects import Objects

Weight = Callable[[Any], Any]
"""The number of items in a micro-batch that its loss is the mean of."""


@dataclasses.dataclass
class Options:
    """The arguments that both callbacks take."""

    folder: str | os.PathLike[str] | None
    batch_size: int | None
    weight: Weight | None
    save_every: int | None
    name: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike | None) or self.folder == "":
            raise UsageError(f"folder must be a path, not {self.folder!r}")
        if self.batch_size is not None:
            self.batch_size = _arguments.at_least(1, "batch_size", self.batch_size)
        if not (self.weight is None or callable(self.weight)):
            raise UsageError(f"weight must be a function of a batch, not {self.weight!r}")
        if self.save_every is not None:
            self.save_every = _arguments.at_least(1, "save_every", self.save_every)
        if self.name is not None:
            self.name = _arguments.title(self.name)


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def refuse(cases: Mapping[str, Any]) -> None:
    for what, applies in cases.items():
        if applies:
            raise UsageError(f"ElasticCallback cannot resume exactly with {what}")


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    states = generators.state()
    try:
        yield
    finally:
        generators.restore(states)


class _LateObjects:
    """Stands for objects that the framework has yet to make."""

    def __init__(self) -> None:
        self._objects: Objects | None = None
        self._found: tuple[Any, ...] | None = None

    def bind(self, objects: Objects) -> None:
        self._objects, found, self._found = objects, self._found, None
        if found:
            objects.restore(*found)

    def state(self) -> dict[str, Any]:
        return self._objects.state() if self._objects else {}

    def restore(self, *found: Any) -> None:
        if self._objects:
            self._objects.restore(*found)
        else:
            self._found = found


class _EvenLoader(Loader):
    """Every step has the same number of micro-batches, as the frameworks expect."""

    def __init__(
        self, batches: Batches, place: Place, count: int, options: Mapping[str, Any]
    ) -> None:
        super().__init__(batches, place, sys.maxsize, options)
        self._own_place, self._count = place, count

    def _share(self, number: int) -> Share:
        batch, (rank, size) = self.batches.indices(number), self._own_place
        parts = np.array_split(np.array_split(batch, size)[rank], self._count)
        return Share([part.tolist() for part in parts], len(batch), int(batch[0]))


class Feed:
    """One training run. Iterating it yields the micro-batches that are left in the epoch."""

    def __init__(self, options: Options, place: Place, accumulation: int) -> None:
        self._options, self.place, self.accumulation = options, place, accumulation
        self.ranks, self._objects = ranks.connect(), _LateObjects()
        self._keeper = Keeper(
            cast(Objects, self._objects),
            self.ranks,
            options.name,
            options.folder,
            options.save_every,
        )
        # The program may still draw from them, as it did in its first run, to split its dataset.
        with generators_kept():
            self.resumed = self._keeper.restore()
        position = self.resumed or {"step": 0, "epoch": 0, "in_epoch": 0}
        # The number of steps that have begun, and the place of the next.
        self.step: int = position["step"]
        self.epoch: int = position["epoch"]
        self.in_epoch: int = position["in_epoch"]
        self._watch = None
        if isinstance(self.ranks, ranks.JobRanks) and watch.is_needed():
            self._watch = watch.Watch(self.ranks.comm, lambda: self.step)
        self._has_begun, self._must_resume = False, self.resumed is not None
        self._stream: Iterator[tuple[Share, Any]] = iter(())
        self._streamed = range(0)
        self._zeroing = contextlib.ExitStack()
        self.before_step: Callable[[], None] = lambda: None
        self.default_weight: Weight | None = None
        self.micro_batches: list[Any] = []
        # For each of the step's micro-batches on this rank. It is 0 for a stand-in.
        self.samples: list[int] = []
        self._factors: list[float] = []

    def load(
        self,
        dataset: Any,
        micro_batch_size: int,
        order: Mapping[str, Any],
        loading: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> None:
        """`order` is for `Batches` and `loading` for `DataLoader`. `fixed` must never change."""
        saved = self.resumed["settings"] if self.resumed else {}
        usual = micro_batch_size * self.accumulation * self.place.size
        size = self._options.batch_size or saved.get("batch_size", usual)
        batches = Batches(dataset, size, **order)
        self._settings = {**batches.settings, **fixed}
        first = self.ranks.broadcast(self._settings)
        are_equal = self.ranks.least([first[name] == x for name, x in self._settings.items()])
        for (name, value), is_equal in zip(self._settings.items(), are_equal, strict=True):
            if not is_equal:
                raise UsageError(f"the {name} must be the same on all ranks; here it is {value}")
            if saved and saved.get(name) != value:
                raise UsageError(
                    f"the checkpoint was made with {name} {saved.get(name)}, but it is now "
                    f"{value}, so samples would be skipped or repeated. Go back to that, or begin "
                    "a new job with another folder"
                )
        self.dataset, self.global_batch_size, self.steps_in_epoch = dataset, size, len(batches)
        self._loader = _EvenLoader(batches, self.place, self.accumulation, loading)
        self._is_persistent = bool(loading.get("persistent_workers"))

    def keep(self, **state: Any) -> None:
        """Names what the checkpoints hold, and restores it."""
        self._objects.bind(Objects(state))

    def move_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.in_epoch = epoch, 0

    def set_epoch(self, epoch: int) -> None:
        """Call it before the framework's hooks for the start of an epoch."""
        self.move_to(epoch)
        # A run's last checkpoint is the only kind that was made before those hooks.
        if self.resumed and self.resumed.get("is_last") and self.in_epoch == 0:
            self._resume()

    @property
    def sampler(self) -> Feed:
        """Where Lightning looks for `set_epoch`."""
        return self

    def _resume(self) -> None:
        """Undoes what hooks have done again since the restore."""
        if self._must_resume:
            self._must_resume = False
            self._keeper.resume()

    def __len__(self) -> int:
        return self.steps_in_epoch * self.accumulation

    def __iter__(self) -> Iterator[Any]:
        while self.in_epoch < self.steps_in_epoch:
            self._between_steps()
            self.before_step()
            share, self.micro_batches = self._next_share()
            self.samples = [len(samples) for samples in share.samples]
            self._factors = self._weights(share)
            self.step, self.in_epoch = self.step + 1, self.in_epoch + 1
            yield from self.micro_batches

    def _position(self) -> dict[str, Any]:
        place = {"step": self.step, "epoch": self.epoch, "in_epoch": self.in_epoch}
        return {**place, "settings": self._settings}

    def _between_steps(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._resume()
            if self._watch:
                self._watch.start()
        elif self._keeper.between_steps(position := self._position()):
            if self._watch:
                self._watch.stop()
            self._keeper.change_world(position)

    def _next_share(self) -> tuple[Share, Any]:
        number = self.epoch * self.steps_in_epoch + self.in_epoch
        if not self._streamed or self._streamed[0] != number:
            end_of_epoch = (self.epoch + 1) * self.steps_in_epoch
            self._streamed = range(number, sys.maxsize if self._is_persistent else end_of_epoch)
            self._stream = self._loader.load(self._streamed)
        self._streamed = self._streamed[1:]
        return next(self._stream)

    def total(self, number: float) -> float:
        """The sum over the shares. Ranks that have the same samples pass the same number."""
        return self.ranks.total(number) * self.place.size / self.ranks.size

    def _weights(self, share: Share) -> list[float]:
        weights, total = [float(count) for count in self.samples], float(share.batch_size)
        if weight := self._options.weight or self.default_weight:
            for index, (count, batch) in enumerate(
                zip(self.samples, self.micro_batches, strict=True)
            ):
                if count and (given := weight(batch)) is not None:
                    weights[index] = float(given)
                    if not 0 <= weights[index] < math.inf:
                        raise UsageError(f"weight must return a number of at least 0, not {given}")
            total = self.total(sum(weights))
        return [own and own * self.place.size / total for own in weights]

    def factor(self, index: int) -> float:
        """What a micro-batch's mean loss is multiplied by, if the ranks average their sums."""
        return self._factors[index]

    def discard_gradient(self, loss: torch.Tensor) -> None:
        """For a loss whose factor is 0. It may be the mean of nothing, which is NaN."""
        self._zeroing.enter_context(gradients._zeroing(loss))

    def after_backward(self) -> None:
        self._zeroing.close()

    def finish(self, **facts: Any) -> None:
        """Makes the last checkpoint, with `facts` in its position."""
        if self._has_begun:
            self._keeper.finish({**self._position(), **facts, "is_last": True})
        elif self.resumed:
            self._resume()
            self._keeper.finish(self.resumed)

    def close(self) -> None:
        self._stream, self._streamed, self.micro_batches = iter(()), range(0), []
        if self._watch:
            self._watch.ask_to_stop()
