"""Notices state that no checkpoint holds: other optimizers and schedulers, and gradients."""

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
        self._find_given()
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._schedulers: weakref.WeakKeyDictionary[Any, int] | None = None
        self.optimizer_steps = self._accumulated = 0
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.pending: set[torch.Tensor] = set()
        """The parameters whose gradients the last step has left for a later one."""
        guard = weakref.ref(self)

        def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if (self := guard()) is not None:
                self.optimizer_steps += 1
                (self._stepped if id(optimizer) in self._given else self._strangers).add(optimizer)

        weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def _find_given(self) -> None:
        self._given = {id(x) for part in self._objects.given.values() for x in held_by(part)}

    def begin(self) -> None:
        """What has stepped outside the loop is not its concern."""
        self._strangers.clear()
        self._stepped.clear()
        if self._schedulers is None:
            found = (x for x in gc.get_objects() if issubclass(type(x), LRScheduler))
            others = {x: x.last_epoch for x in found if id(x) not in self._given}
            self._schedulers = weakref.WeakKeyDictionary(others)

    def end_step(self) -> None:
        # An optimizer that lives for one step only, as in an evaluation, has nothing to keep.
        if self._strangers:
            gc.collect()
            # A wrapper may have made an optimizer of its own since.
            self._find_given()
            self._strangers -= {x for x in self._strangers if id(x) in self._given}
        stepped = [x for x, epoch in (self._schedulers or {}).items() if x.last_epoch != epoch]
        for stranger in *self._strangers, *stepped:
            kind = "scheduler" if isinstance(stranger, LRScheduler) else "optimizer"
            raise UsageError(
                f"the program's {type(stranger).__name__} has stepped, but Loop was not given it, "
                f"so a restart would lose its state; add it, as in Loop(..., {kind}={kind})"
            )
        self._find_pending()
        self._accumulated = self._accumulated + 1 if self.pending else 0
        if self._accumulated > _ACCUMULATED_STEPS:
            raise UsageError(
                f"each of the last {_ACCUMULATED_STEPS} steps has left gradients for an optimizer "
                "that did not step in it, so Loop could make no checkpoint; call zero_grad() after "
                "an optimizer has stepped"
            )

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    def _find_pending(self) -> None:
        stepped, self._stepped = list(self._stepped), weakref.WeakSet()
        optimizers = self._objects.optimizers.values()
        if len(optimizers) <= 1 and (stepped or not optimizers):
            self.pending = set()
            return
        used = {p for optimizer in stepped for p in _parameters_of(optimizer)}
        hidden = self._objects.with_hidden_gradients()
        self.pending = {
            p
            for optimizer in optimizers
            for p in _parameters_of(optimizer)
            if p not in used and (p.grad is not None or p in hidden)
        }


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]
