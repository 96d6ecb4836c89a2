"""Notices optimizers and schedulers that step, but whose state no checkpoint would hold."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline._errors import UsageError
from paceline._loop.objects import Objects
from paceline._torch.holders import held_by

# Steps in a row that may leave gradients for a later one.
_ACCUMULATED_STEPS = 4096


class Guard:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._given = {id(x) for part in objects.given.values() for x in held_by(part)}
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._schedulers: weakref.WeakKeyDictionary[Any, int] | None = None
        self.optimizer_steps = self._steps_before = self._accumulated = 0
        guard = weakref.ref(self)

        def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if (self := guard()) is not None:
                self.optimizer_steps += 1
                if id(optimizer) not in self._given:
                    self._strangers.add(optimizer)

        weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def begin(self) -> None:
        """What has stepped outside the loop is not its concern."""
        self._strangers.clear()
        self._steps_before = self.optimizer_steps
        if self._schedulers is None:
            found = (x for x in gc.get_objects() if issubclass(type(x), LRScheduler))
            others = {x: x.last_epoch for x in found if id(x) not in self._given}
            self._schedulers = weakref.WeakKeyDictionary(others)

    def end_step(self) -> None:
        # An optimizer that lives for one step only, as in an evaluation, has nothing to keep.
        if self._strangers:
            gc.collect()
        stepped = [x for x, epoch in (self._schedulers or {}).items() if x.last_epoch != epoch]
        for stranger in *self._strangers, *stepped:
            kind = "scheduler" if isinstance(stranger, LRScheduler) else "optimizer"
            raise UsageError(
                f"the program's {type(stranger).__name__} has stepped, but Loop was not given it, "
                f"so a restart would lose its state; add it, as in Loop(..., {kind}={kind})"
            )
        has_stepped = self.optimizer_steps != self._steps_before
        self._steps_before = self.optimizer_steps
        accumulates = self._objects.optimizers and not has_stepped and self._has_gradients()
        self._accumulated = self._accumulated + 1 if accumulates else 0
        if self._accumulated > _ACCUMULATED_STEPS:
            raise UsageError(
                f"no optimizer has stepped in {_ACCUMULATED_STEPS} steps, and Loop can make no "
                "checkpoint while gradients accumulate"
            )

    def _has_gradients(self) -> bool:
        """FSDP hides the gradients that it has not reduced yet, in its unsharded parameters."""
        parameters = self._objects.parameters()
        return any(p.grad is not None or type(p) is not torch.nn.Parameter for p in parameters)

    @property
    def is_accumulating(self) -> bool:
        """The last step has left gradients, which a checkpoint would not hold."""
        return self._accumulated > 0
