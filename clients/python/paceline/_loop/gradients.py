"""Weighs each rank's mean loss, so that averaged gradients are those of the whole batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from paceline._errors import UsageError
from paceline._loop.data import Place, Share
from paceline._loop.guard import Guard
from paceline._loop.islands import Island
from paceline._loop.objects import Objects
from paceline._loop.ranks import Ranks


class Gradients:
    """With weights, the whole batch's is known only after the last backward pass.

    So every pass of a step counts in the *unit* of the first one's total. After each pass, the
    gradients are rescaled to the total so far, which the next pass undoes.
    """

    def __init__(self, objects: Objects, guard: Guard, ranks: Ranks | Island, place: Place) -> None:
        """`ranks` are those that average their gradients."""
        self._objects, self._guard, self._ranks, self._place = objects, guard, ranks, place
        self.begin_step(None)

    def begin_step(self, share: Share | None) -> None:
        self._share, self._passes = share, 0
        self._unit = self._total = 0.0
        self._optimizer_steps = self._guard.optimizer_steps
        # Gradients from passes without a weight, or from earlier steps, must not be rescaled.
        self._has_others = False

    @property
    def has_begun(self) -> bool:
        return self._passes > 0

    def check_step(self) -> None:
        if self._share and self._passes % len(self._share.samples):
            raise UsageError(
                f"the batch has {len(self._share.samples)} micro-batches, but Loop.backward was "
                f"called {self._passes} times; call it once for each, in order"
            )

    def backward(self, loss: Any, weight: Any, **options: Any) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError("backward takes a loss that is a tensor of one number, such as a mean")
        share, self._passes = self._share, self._passes + 1
        samples = len(share.samples[(self._passes - 1) % len(share.samples)]) if share else 1
        if self._optimizer_steps != (steps := self._guard.optimizer_steps):
            self._unit, self._total, self._optimizer_steps, self._has_others = 0, 0, steps, False
        if weight is None:
            self._has_others = True
            factor = samples * self._place.size / share.batch_size if share else 1
            return _backward(loss, factor, options)
        weight = _weight(weight) if samples else 0.0
        if not self._total:
            self._has_others = self._has_others or self._has_earlier_gradients()
        elif self._has_others:
            raise UsageError(
                "several passes with a weight cannot add to gradients from earlier steps, or from "
                "passes without one; use a larger batch_size with micro_batch_size, and let the "
                "optimizer step once for each batch"
            )
        else:
            self._scale(self._total / self._unit)
        # Ranks that have the same samples have the same weights, so this is the mean of the shares.
        self._total += self._ranks.total(weight) / self._ranks.size
        self._unit = self._unit or self._total
        _backward(loss, weight and weight / self._unit, options)
        if self._total:
            self._scale(self._unit / self._total)

    def _has_earlier_gradients(self) -> bool:
        objects = self._objects
        suspects = self._guard.pending if objects.optimizers else objects.parameters()
        hidden = objects.with_hidden_gradients() if suspects else set()
        return any(p in hidden or (p.grad is not None and _local(p.grad).any()) for p in suspects)

    @torch.no_grad()
    def _scale(self, factor: float) -> None:
        if factor != 1:
            for parameter in self._objects.parameters():
                if parameter.grad is not None:
                    _local(parameter.grad).mul_(factor)


def _local(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._local_tensor if isinstance(gradient, DTensor) else gradient


def _weight(given: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(given, str) and 0 <= (weight := float(given)) < math.inf:
            return weight
    raise UsageError(f"weight must be a number of at least 0, such as of tokens, not {given!r}")


def _backward(loss: Any, factor: float, options: dict[str, Any]) -> None:
    with _zeroing(loss) if factor == 0 else contextlib.nullcontext():
        (loss if factor == 1 else loss * factor).backward(**options)


@contextlib.contextmanager
def _zeroing(loss: torch.Tensor) -> Iterator[None]:
    """The mean of nothing is NaN, which a factor of 0 would not remove."""

    def clean(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(x if x is None or x.is_sparse else torch.zeros_like(x) for x in gradients)

    nodes, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            if node.next_functions:
                hooks.callback(node.register_hook(clean).remove)
        yield
