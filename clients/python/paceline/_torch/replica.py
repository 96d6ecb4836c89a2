"""One rank's copy of a model, its optimizer and whatever else has a `state_dict`."""

from __future__ import annotations

import gc
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._residuals import Residuals
from paceline._state import Arrays, Bytes, as_bytes
from paceline._torch.holders import check_stateful, held_by, tensors_in, undo_casts

# A schedule that calls NumPy leaves its numbers in the optimizer.
_NUMPY_SCALARS: list[Any] = [np.float64().__reduce__()[0], np.dtype]
_NUMPY_SCALARS += [type(np.dtype(code)) for code in "?ilfd"]


class Replica:
    """It is packed as `torch.save` writes the list of its `state_dict`s."""

    format = "paceline.elastic.torch/1"

    def __init__(self, model: Any, others: Sequence[Any], compress: str | None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise UsageError("give the model itself: DistributedDataParallel is bound to one world")
        for other in others:
            check_stateful(other, type(other).__name__)
        self._parts = [model, *others]
        self._compress, self._residuals = compress, Residuals()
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
        return map(as_bytes, tensors_in([part.state_dict() for part in self._parts]))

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
                undo_casts(part, state)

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

    def has_gradients(self) -> bool:
        return any(p.grad is not None for p in self._trained())

    def reduce_gradients(self, comm: Communicator, factor: float, op: str) -> None:
        """A parameter that no rank has used keeps no gradient, so that its optimizer skips it."""
        if factor == 0:
            # The mean over an empty share is NaN, which no factor would remove.
            self.clear_gradients()
        parameters = self._trained()
        used = np.array([p.grad is not None for p in parameters], np.float32)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        if factor not in (0, 1) and gradients:
            torch._foreach_mul_(gradients, float(factor))
        if self._compress:
            counting = comm.allreduce(used, op, out=used, label="gradients", async_op=True)
            self._reduce_compressed(comm, gradients, op)
            counting.wait()
        else:
            arrays = [used, *gradients]
            comm.allreduce_many(arrays, op, out=arrays, label="gradients")
        for parameter, gradient, share in zip(parameters, gradients, used, strict=True):
            parameter.grad = gradient if share else None

    def _reduce_compressed(self, comm: Communicator, all_gradients: list[Any], op: str) -> None:
        for kind in dict.fromkeys((x.dtype, x.device.type) for x in all_gradients):
            gradients = [x for x in all_gradients if (x.dtype, x.device.type) == kind]
            sizes = tuple(x.numel() for x in gradients)
            joined = torch.cat([x.reshape(-1) for x in gradients])
            residual = self._residuals.of(comm, joined, kind, sizes)
            comm.allreduce(joined, op, out=joined, compress=self._compress, residual=residual)
            for gradient, reduced in zip(gradients, torch.split(joined, list(sizes)), strict=True):
                gradient.copy_(reduced.view(gradient.shape))

    def check_complete(self) -> None:
        """What was left out begins again on all ranks alike, so no comparison would show it."""
        gc.collect()
        given = {id(x) for part in self._parts for x in held_by(part)}
        parameters = set(self._modules.parameters())

        def trains_model(optimizer: Any) -> bool:
            groups = getattr(optimizer, "param_groups", ())
            return any(p in parameters for group in groups for p in group["params"])

        for found in gc.get_objects():
            if issubclass(kind := type(found), torch.optim.Optimizer):
                is_missing = trains_model(found) and _has_state(found)
            elif issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
                is_missing = trains_model(getattr(found, "optimizer", None))
            else:
                continue
            if is_missing and id(found) not in given:
                raise UsageError(
                    f"all ranks have restarted, and the save lacks the state of the program's "
                    f"{kind.__name__}; give that to DataParallel too"
                )


def _has_state(optimizer: Any) -> bool:
    is_sgd = type(optimizer) is torch.optim.SGD
    return not is_sgd or any(group["momentum"] for group in optimizer.param_groups)
