"""Compresses the gradients of DDP and FSDP2 on their way between pods, with error feedback.

>>> paceline.compression.compress_gradients(model, "int8")
"""

# DDP compares a hook's annotations with types, so they cannot be postponed here.

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from paceline import _arguments
from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._loop.objects import fsdp_groups
from paceline._residuals import Residuals
from paceline._torch import NAME, compressing

__all__ = ["State", "compress_gradients", "hook"]


class State:
    """What `hook` keeps for one model. `compress` is "int8" or "bfloat16"."""

    def __init__(self, compress: str, process_group: dist.ProcessGroup | None = None) -> None:
        self._compress, self.process_group = _arguments.compression(compress), process_group
        self._residuals = Residuals()

    def __reduce__(self) -> tuple[Any, ...]:
        """A residual is shared with this process's sidecar, so a copy begins without any."""
        return State, (self._compress,)

    def _applying(
        self, group: Any, x: torch.Tensor, key: Hashable = None, layout: Hashable = None
    ) -> contextlib.AbstractContextManager[None]:
        def options(comm: Communicator) -> dict[str, Any]:
            residual = self._residuals.of(comm, x.view(-1), key, layout)
            return {"compress": self._compress, "residual": residual}

        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if (backend := backends.get(x.device.type)) != NAME:
            raise UsageError(f'compression needs the "{NAME}" backend, but the group has {backend}')
        return compressing.using(options)


def hook(state: State, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook for DDP, as in `model.register_comm_hook(State("int8"), hook)`."""
    group, gradients = state.process_group, bucket.buffer()
    # DDP lays its buckets out anew after the first step.
    layout = tuple(map(id, bucket.parameters()))
    applying = state._applying(group, gradients, bucket.index(), layout)
    with contextlib.nullcontext() if gradients.is_sparse else applying:
        work: Any = dist.all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(_first)
    return future


def _first(future: Any) -> Any:
    return future.value()[0]


class _Reduction(State):
    """What FSDP2 calls in place of one of its own collectives."""

    def allocate(self, size: Sequence[int], **like: Any) -> torch.Tensor:
        return torch.empty(*size, **like)


class _ReduceScatter(_Reduction):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **how: Any
    ) -> Any:
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        with self._applying(group, input_tensor):
            return scatter(output_tensor, input_tensor, group=group, **how)


class _AllReduce(_Reduction):
    def __call__(self, tensor: torch.Tensor, group: Any, **how: Any) -> Any:
        with self._applying(group, tensor):
            return dist.all_reduce(tensor, group=group, **how)


def compress_gradients(model: torch.nn.Module, compress: str) -> None:
    """For a model that DDP has wrapped, or that `fully_shard` has been applied to.

    Where FSDP2 has replicas, the gradients are compressed between those, and not inside one.
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    parallel = [x for x in model.modules() if isinstance(x, DistributedDataParallel | FSDPModule)]
    if not parallel:
        raise UsageError("call compress_gradients after DistributedDataParallel or fully_shard")
    module: Any
    for module in parallel:
        if isinstance(module, DistributedDataParallel):
            module.register_comm_hook(State(compress, module.process_group), hook)
        elif not any(hasattr(x.mesh_info, "replicate_process_group") for x in fsdp_groups(module)):
            module.set_custom_reduce_scatter(_ReduceScatter(compress))
        elif hasattr(module, "set_custom_all_reduce"):
            module.set_custom_all_reduce(_AllReduce(compress))
        else:
            raise UsageError(f"torch {torch.__version__} cannot compress between FSDP2's replicas")
