"""The state of the objects that a program has given to its loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
import torch.distributed.tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from paceline._errors import UsageError
from paceline._loop.snapshot import Checkpoint, Saved, fits
from paceline._torch.holders import check_stateful, undo_casts


def _unwrapped(part: Any) -> Any:
    """Without the wrappers that would add to a module's keys."""
    while isinstance(part, torch.nn.Module):
        if isinstance(part, torch.nn.parallel.DistributedDataParallel):
            part = part.module
        elif "_orig_mod" in part._modules:
            part = part._orig_mod
        else:
            break
    return part


def fsdp_groups(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]


class Objects:
    """An optimizer's state is keyed by the names of its parameters, as is usual in checkpoints."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not given:
            raise UsageError("give Loop what it is to keep, as in Loop(model=model, optimizer=...)")
        for name, part in given.items():
            check_stateful(part, name)
            if not name.isidentifier() or name == "paceline":
                raise UsageError(f"Loop cannot keep anything under the name {name!r}")
        self.given = dict(given)
        self._parts = {name: _unwrapped(part) for name, part in given.items()}
        self.modules = {n: x for n, x in self._parts.items() if isinstance(x, torch.nn.Module)}
        self.optimizers = {n: x for n, x in given.items() if isinstance(x, torch.optim.Optimizer)}
        self._sharded = [
            x
            for module in self.modules.values()
            for x in module.modules()
            if isinstance(x, FSDPModule)
        ]
        self._reshard()
        self._parameters = list({p: None for x in self.modules.values() for p in x.parameters()})
        self._optimized = {name: list(x) for name, x in self._parameters_of_optimizers().items()}

    def _reshard(self) -> None:
        """After a forward pass, a module can show FSDP's unsharded parameters as its own."""
        for module in self._sharded:
            module.reshard()

    def parameters(self) -> list[torch.nn.Parameter]:
        """With FSDP, the sharded ones, whichever the modules show at the moment."""
        if self._sharded:
            return self._parameters
        return list({p: None for module in self.modules.values() for p in module.parameters()})

    def with_hidden_gradients(self) -> set[torch.Tensor]:
        """The parameters for which FSDP holds gradients that it has not reduced yet."""
        return {
            parameter.sharded_param
            for module in self._sharded
            for group in fsdp_groups(module)
            for parameter in group.fsdp_params
            if group._partial_reduce_output is not None
            or parameter.unsharded_accumulated_grad is not None
            or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        }

    def _parameters_of_optimizers(self) -> dict[str, dict[str, torch.Tensor]]:
        names: dict[torch.Tensor, str] = {}
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters(name if len(self.modules) > 1 else ""):
                names.setdefault(parameter, key.replace("_orig_mod.", ""))
        named = {}
        for name, optimizer in self.optimizers.items():
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            if not all(parameter in names for parameter in parameters):
                raise UsageError(
                    f"{name} has a parameter that is in none of the modules given to Loop. Give "
                    "that module too, and make the optimizer after fully_shard"
                )
            named[name] = {names[parameter]: parameter for parameter in parameters}
        return named

    def state(self) -> dict[str, Any]:
        self._reshard()
        state = {name: part.state_dict() for name, part in self._parts.items()}
        for name, parameters in self._parameters_of_optimizers().items():
            if list(parameters) != self._optimized[name]:
                raise UsageError(
                    f"the parameters of {name} have changed, and a restart would not repeat that; "
                    "give it all of them at the start, frozen or not"
                )
            state[name] = _renamed(state[name], dict(enumerate(parameters)))
        return state

    def restore(self, checkpoint: Checkpoint, rank: int, may_differ: bool) -> None:
        """`may_differ` allows parameters that differ by rank, as in a world of the same size."""
        if (names := set(checkpoint.names()) - _own(checkpoint)) != set(self._parts):
            raise UsageError(
                f"the checkpoint holds {', '.join(sorted(names))}, "
                f"but Loop was given {', '.join(sorted(self._parts))}"
            )
        self._reshard()
        optimized = self._parameters_of_optimizers()
        if not may_differ:
            self._refuse_own_sharding(checkpoint)
        present = flatten_state_dict(self.state())[0]
        meshes = {x.device_mesh for x in present.values() if isinstance(x, DTensor)}
        owners = {
            f"{name}.state.{key}": parameter
            for name, parameters in optimized.items()
            for key, parameter in parameters.items()
        }

        def allocate(saved: Saved, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
            own, (owner, _, last) = present.get(saved.key), saved.key.rpartition(".")
            in_module = saved.key.partition(".")[0] in self.modules
            if in_module and _has_shape(own, shape) and own.dtype == dtype:
                return own
            for model in own, (owners.get(owner) if last != "step" else None):
                if _has_shape(model, shape):
                    return torch.empty_like(model, dtype=dtype, requires_grad=False)
            if in_module and isinstance(own, DTensor):
                raise UsageError(f"{saved.key} has the shape {own.shape}, but was saved as {shape}")
            if mesh := next((mesh for mesh in meshes if fits(mesh, saved)), None):
                axes = saved.shard_axes or ()
                placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
                return torch.distributed.tensor.empty(
                    shape, dtype=dtype, device_mesh=mesh, placements=placements
                )
            return torch.empty(shape, dtype=dtype, device=_usable(saved.device))

        for name, state in checkpoint.read(list(self._parts), rank, allocate).items():
            if name in optimized and _is_usual(state):
                self._load_optimizer(name, state, list(optimized[name]))
            else:
                self._parts[name].load_state_dict(state)

    def _load_optimizer(self, name: str, state: Any, keys: list[str]) -> None:
        if [key for group in state["param_groups"] for key in group["params"]] != keys:
            raise UsageError(f"{name} has other parameters than when the checkpoint was made")
        state = _renamed(state, {key: number for number, key in enumerate(keys)})
        self.optimizers[name].load_state_dict(state)
        undo_casts(self.optimizers[name], state)

    def _refuse_own_sharding(self, checkpoint: Checkpoint) -> None:
        trained = {
            key
            for name, module in self.modules.items()
            for key, _ in module.named_parameters(name, remove_duplicate=False)
        }
        buffers = {key for name, x in self.modules.items() for key, _ in x.named_buffers(name)}
        for key in sorted(checkpoint.differing - buffers):
            name = key.partition(".")[0]
            if key in trained or name in self.optimizers:
                raise UsageError(
                    f"{key} differs by rank, and is not a DTensor over the whole world, so the "
                    "checkpoint can only be restored in a world of the size that made it"
                )


def _own(checkpoint: Checkpoint) -> set[str]:
    return {name for name in checkpoint.names() if name.startswith("paceline.")}


def _has_shape(x: Any, shape: torch.Size) -> TypeGuard[torch.Tensor]:
    return isinstance(x, torch.Tensor) and x.shape == shape


def _usable(device: str) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device if accelerator and accelerator.type == device else "cpu"


def _is_usual(state: Any) -> bool:
    return isinstance(state, Mapping) and {"state", "param_groups"} <= set(state)


def _renamed(state: Any, names: Mapping[Any, Any]) -> Any:
    if not _is_usual(state):
        return state
    groups = [{**g, "params": [names[key] for key in g["params"]]} for g in state["param_groups"]]
    by_name = {names.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": by_name, "param_groups": groups}
