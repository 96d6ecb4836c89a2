"""Objects that hold training state: optimizers, schedulers, and whatever wraps them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paceline._errors import UsageError

# Enough for a program's own container, with a list of schedulers that are chained.
_WRAPPING_DEPTH = 4


def check_stateful(part: Any, name: str) -> None:
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        raise UsageError(f"{name} has no state_dict and load_state_dict")


def held_by(part: Any, depth: int = _WRAPPING_DEPTH) -> Iterator[Any]:
    """A part and what it may wrap. A scheduler holds its optimizer, but does not save it."""
    yield part
    if depth == 0 or isinstance(part, torch.nn.Module | torch.Tensor):
        return
    inner: Any = part if isinstance(part, Mapping | list | tuple) else getattr(part, "__dict__", ())
    is_scheduler = isinstance(part, torch.optim.lr_scheduler.LRScheduler)
    for x in inner.values() if isinstance(inner, Mapping) else inner:
        if not (is_scheduler and isinstance(x, torch.optim.Optimizer)):
            yield from held_by(x, depth - 1)


def parameter_keys(
    optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]
) -> dict[torch.Tensor, Any]:
    """The key that each of an optimizer's parameters has in a state dict."""
    ours = [p for group in optimizer.param_groups for p in group["params"]]
    theirs = [key for group in state_dict["param_groups"] for key in group["params"]]
    if len(ours) != len(theirs):
        raise UsageError(f"the state has {len(theirs)} parameters, the optimizer {len(ours)}")
    return dict(zip(ours, theirs, strict=True))


def undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """torch casts what it loads to each parameter's type, which would round master weights."""
    for parameter, number in parameter_keys(optimizer, saved).items():
        for key, value in saved["state"].get(number, {}).items():
            loaded = tensors_in(optimizer.state.get(parameter, {}).get(key))
            for cast, original in zip(loaded, tensors_in(value), strict=False):
                if cast.dtype != original.dtype:
                    cast.data = original.to(cast.device)


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        for key in sorted(tree, key=repr):
            yield from tensors_in(tree[key])
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from tensors_in(branch)
