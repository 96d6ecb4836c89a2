"""One rank's copy of a model, its optimizer and whatever else has a `state_dict`."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._state import Arrays, Bytes, as_bytes

# A schedule that calls NumPy leaves its numbers in the optimizer.
_NUMPY_SCALARS: list[Any] = [np.float64().__reduce__()[0], np.dtype]
_NUMPY_SCALARS += [type(np.dtype(code)) for code in "?ilfd"]


class Replica:
    """It is packed as `torch.save` writes the list of its `state_dict`s."""

    format = "paceline.elastic.torch/1"

    def __init__(self, model: Any, others: Sequence[Any]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise UsageError("give the model itself: DistributedDataParallel is bound to one world")
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise UsageError(f"{type(other).__name__} has no state_dict and load_state_dict")
        self._parts = [model, *others]
        self._modules = torch.nn.ModuleList(
            p for p in self._parts if isinstance(p, torch.nn.Module)
        )
        known = set(self._modules.parameters())
        groups = [group for other in others for group in getattr(other, "param_groups", ())]
        if not all(parameter in known for group in groups for parameter in group["params"]):
            raise UsageError("the optimizer has a parameter that is in none of the given modules")
        kept = self._modules.state_dict()
        self._buffers = {name: x.shape for name, x in self._modules.named_buffers() if name in kept}

    def layout(self) -> object:
        tensors = [(name, x.dtype, x.shape) for name, x in self._modules.named_parameters()]
        return tensors, self._buffers, [type(part).__name__ for part in self._parts]

    def contents(self) -> Iterator[Bytes]:
        return map(as_bytes, _tensors([part.state_dict() for part in self._parts]))

    def pack(self) -> list[Bytes]:
        file = io.BytesIO()
        torch.save([part.state_dict() for part in self._parts], file)
        return [np.frombuffer(file.getbuffer(), np.uint8)]

    def unpack(self, packed: Bytes) -> None:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            states = torch.load(io.BytesIO(packed.data), map_location="cpu", weights_only=True)
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
            if isinstance(part, torch.optim.Optimizer) and {"state", "param_groups"} <= set(state):
                _undo_casts(part, state)

    def _buffer_arrays(self) -> Arrays:
        buffers = {name: self._modules.get_buffer(name) for name in self._buffers}
        for name, x in buffers.items():
            if x.shape != self._buffers[name]:
                raise UsageError(
                    f"the buffer {name.partition('.')[2]} has changed its shape; "
                    "if it does so once, run a forward pass before DataParallel"
                )
        return Arrays(buffers)

    def buffers(self) -> Bytes:
        return np.concatenate([np.empty(0, np.uint8), *self._buffer_arrays().pack()])

    def set_buffers(self, packed: Bytes) -> None:
        self._buffer_arrays().unpack(packed)

    def _trained(self) -> list[torch.Tensor]:
        return [p for p in self._modules.parameters() if p.requires_grad]

    def clear_gradients(self) -> None:
        for parameter in self._trained():
            parameter.grad = None

    def average_gradients(self, comm: Communicator) -> None:
        """A parameter that no rank has used keeps no gradient, so that its optimizer skips it."""
        parameters = self._trained()
        used = np.array([p.grad is not None for p in parameters], np.float32)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        arrays = [used, *gradients]
        comm.allreduce_many(arrays, "mean", out=arrays, label="gradients")
        for parameter, gradient, share in zip(parameters, gradients, used, strict=True):
            parameter.grad = gradient if share else None


def _undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """torch casts what it loads to each parameter's type, which would round master weights."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            for key, value in saved["state"].get(number, {}).items():
                loaded = _tensors(optimizer.state.get(parameter, {}).get(key))
                for cast, original in zip(loaded, _tensors(value), strict=False):
                    if cast.dtype != original.dtype:
                        cast.data = original.to(cast.device)


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        for key in sorted(tree, key=repr):
            yield from _tensors(tree[key])
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from _tensors(branch)
