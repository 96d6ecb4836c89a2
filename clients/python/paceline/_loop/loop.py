"""The public class."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from paceline import _arguments, _failures
from paceline._batches import Batches
from paceline._errors import Error, UsageError
from paceline._loop import islands, ranks, watch
from paceline._loop.data import Loader, Share, find_place
from paceline._loop.gradients import Gradients
from paceline._loop.guard import Guard
from paceline._loop.keeper import Keeper
from paceline._loop.objects import Objects

T = TypeVar("T")


class Loop:
    """A training loop that survives failures, for DDP, FSDP2 and tensor parallelism on any backend.

    >>> loop = paceline.elastic.Loop(model=model, optimizer=optimizer)
    >>> for x, y in loop.batches(dataset, batch_size=96, epochs=3):
    ...     optimizer.zero_grad()
    ...     loop.backward(loss_of(model(x), y))
    ...     optimizer.step()

    `state` is everything that training changes, each with a `state_dict`. It is restored here from
    the newest checkpoint. When the job's world changes, the program starts again from the top.

    Checkpoints go to the sidecars' memory as often as costs about 3% of the time, or every
    `save_every` steps. They also go to `folder`, which all ranks must share. `data_parallel` is the
    device mesh or process group of the ranks that have different samples, if the model does not
    show it. `name` tells the checkpoints of a program's several loops apart.
    """

    __module__ = "paceline.elastic"

    def __init__(
        self,
        *,
        folder: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        data_parallel: Any = None,
        name: str | None = None,
        **state: Any,
    ) -> None:
        if save_every is not None:
            save_every = _arguments.at_least(1, "save_every", save_every)
        if not isinstance(folder, str | os.PathLike | None) or folder == "":
            raise UsageError(f"folder must be a path, not {folder!r}")
        name = None if name is None else _arguments.title(name)
        objects = Objects(state)
        self._island, self._guard = islands.find(objects), Guard(objects)
        if self._island and data_parallel is None:
            self._place = self._island.place()
        else:
            self._place = find_place(objects, data_parallel)
        self._ranks = ranks.connect()
        self._gradients = Gradients(objects, self._guard, self._island or self._ranks, self._place)
        self._keeper = Keeper(objects, self._ranks, name, folder, save_every, self._island)
        self._watch = None
        if isinstance(self._ranks, ranks.JobRanks) and watch.is_needed():
            self._watch = watch.Watch(self._ranks.comm, lambda: self._step)
        # A *stage* is one call of `batches` or `steps`. This is the stage to resume, if any.
        self._resumed = self._keeper.restore()
        self._step: int = self._resumed["step"] if self._resumed else 0
        self._stages = self._epoch = self._epochs_begun = 0
        self._share: Share | None = None
        self._is_in_body = False
        self._position: dict[str, Any] | None = None
        if self._resumed:
            _failures.before_exit(self._check_resumed)

    @property
    def step(self) -> int:
        """The number of steps that have finished. In a step's body, that is the step's number."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of the current batch, from 0. It counts on through calls of `batches`."""
        return self._epoch

    @property
    def is_replaying(self) -> bool:
        """Whether the program has resumed, and has yet to reach the loop that it had got to."""
        return self._resumed is not None

    @property
    def samples(self) -> list[int]:
        """The dataset's indices that count on this rank in this step.

        A rank that has none is given a stand-in, to which `backward` gives no weight.
        """
        return list(itertools.chain(*self._share.samples)) if self._share else []

    def batches(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        epochs: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> _Stage[Any]:
        """Yields this rank's share of each global batch that is still to come.

        With `micro_batch_size`, it yields a list of micro-batches of at most that many samples, as
        many on each rank. With `epochs=None` it goes on until a `break`. Other options, such as
        `num_workers` and `collate_fn`, go to torch's `DataLoader`.
        """
        if epochs is not None:
            epochs = _arguments.at_least(0, "epochs", epochs)
        if micro_batch_size is not None:
            micro_batch_size = _arguments.at_least(1, "micro_batch_size", micro_batch_size)
        batches = Batches(dataset, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed)
        loader, count = Loader(batches, self._place, micro_batch_size, options), len(batches)
        steps = sys.maxsize // 2 if epochs is None else epochs * count

        def produce(first_step: int, first_epoch: int) -> Iterator[Any]:
            first = first_epoch * count
            numbers = range(first + self._step - first_step, first + steps)
            self._epoch, self._epochs_begun = numbers.start // count, -(-numbers.start // count)
            for number, (self._share, batch) in zip(numbers, loader.load(numbers), strict=True):
                self._epoch, self._epochs_begun = number // count, number // count + 1
                yield batch

        return _Stage(self, batches.settings, produce, None if epochs is None else steps)

    def steps(self, until: int) -> _Stage[int]:
        """Yields `step` for as long as it is below `until`, for data that the program loads."""
        until = _arguments.at_least(0, "the number of steps", until)
        return _Stage(self, {}, lambda *_: iter(range(self._step, until)), until)

    def save(self) -> None:
        """Makes checkpoints of a loop that has just ended, as by `break`, and waits for them."""
        if self._is_in_body:
            raise UsageError("Loop.save belongs after a loop over its batches() or steps()")
        if self._position:
            ending = {"step": self._step, "has_ended": True, "epochs_begun": self._epochs_begun}
            self._keeper.finish(self._position | ending, again=True)

    def backward(self, loss: Any, *, weight: Any = None, **options: Any) -> None:
        """`loss.backward()`, for a loss that is the mean over this rank's samples.

        If it is the mean over something else, such as tokens, `weight` is their number. Passes with
        a weight accumulate, until the step ends or an optimizer steps.
        """
        if not self._is_in_body:
            raise UsageError("Loop.backward belongs inside a loop over its batches() or steps()")
        self._gradients.backward(loss, weight, **options)

    def _run(self, settings: dict[str, Any], produce: _Produce[T]) -> Iterator[T]:
        if self._is_in_body:
            raise UsageError(
                "a loop over batches() or steps() has begun inside another one, or while an "
                "iterator of that is still open; evaluate with a DataLoader"
            )
        number, self._stages = self._stages, self._stages + 1
        if self._resumed and self._resumed["stage"] != number:
            return
        resumed, self._resumed = self._resumed, None
        begins = {"stage": number, "first_step": self._step, "epoch": self._epochs_begun}
        stage = self._position = resumed or {**begins, "settings": settings}
        if resumed:
            _check_settings(stage["settings"], settings)
            self._keeper.resume()
        if stage.get("has_ended"):
            self._epochs_begun = stage["epochs_begun"]
            self._epoch = max(self._epochs_begun - 1, 0)
            return
        self._guard.begin()
        if self._watch:
            self._watch.start()
        try:
            for value in produce(stage["first_step"], stage["epoch"]):
                self._gradients.begin_step(self._share)
                self._is_in_body = True
                yield value
                self._end_step(stage)
            if self._island:
                self._island.synchronize()
            if self._step > stage["first_step"] and not self._guard.pending:
                self._keeper.finish({**stage, "step": self._step}, again=bool(self._island))
        finally:
            if self._watch:
                self._watch.ask_to_stop()
            # A `break` can come before or after the step's work.
            if self._is_in_body and (self._gradients.has_begun or self._guard.has_stepped):
                self._step += 1
            self._share, self._is_in_body = None, False

    def _end_step(self, stage: dict[str, Any]) -> None:
        self._is_in_body = False
        self._gradients.check_step()
        self._guard.end_step()
        self._step += 1
        position = {**stage, "step": self._step}
        if not self._guard.pending and self._keeper.between_steps(position):
            if self._watch:
                self._watch.stop()
            self._keeper.change_world(position)

    def _check_resumed(self) -> None:
        if self._resumed and self._stages:
            _failures.Failure(
                Error(
                    f"its checkpoint is from call {self._resumed['stage'] + 1} of batches() or "
                    f"steps(), and the program has ended after {self._stages}. A program that "
                    "resumes must make the same calls again; those that had finished yield nothing"
                ),
                0,
                "resuming a Loop",
            )


_Produce = Callable[[int, int], Iterator[T]]


class _Stage(Generic[T]):
    """Like a `DataLoader`, it can be iterated again. Its length does not change on resuming."""

    def __init__(
        self,
        loop: Loop,
        settings: dict[str, Any],
        produce: _Produce[T],
        length: int | None,
    ) -> None:
        self._loop, self._settings, self._produce, self._length = loop, settings, produce, length

    def __iter__(self) -> Iterator[T]:
        return self._loop._run(self._settings, self._produce)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("batches with epochs=None has no length")
        return self._length


def _check_settings(saved: dict[str, Any], given: dict[str, Any]) -> None:
    if saved.keys() != given.keys():
        then, now = ("batches", "steps") if saved else ("steps", "batches")
        raise UsageError(f"the checkpoint was made in {then}(), but the program now calls {now}()")
    for name, value in saved.items():
        if given[name] != value:
            raise UsageError(
                f"the checkpoint was made with {name} {value}, but it is now {given[name]}, so "
                "samples would be skipped or repeated. Go back to that, or begin a new job with "
                "another folder"
            )
