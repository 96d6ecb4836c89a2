"""Streaming DiLoCo: training over links that are too slow to average gradients at every step.

>>> model = DistributedDataParallel(model, process_group=paceline.diloco.island("zone"))
>>> optimizer = paceline.diloco.DiLoCo(model, torch.optim.AdamW(model.parameters()), every=100)

Each *island* of ranks trains a copy of the model by itself. In turn, the islands average what they
have changed in one *fragment* of it, while training goes on, and an outer optimizer applies that.
The method is that of Douillard and others, arXiv 2501.18512.
"""

from __future__ import annotations

import functools
import time
import traceback
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from paceline import _arguments, _native
from paceline._checkpoint.parts import raw
from paceline._communicator import Communicator, connect
from paceline._errors import UsageError, name_ranks
from paceline._torch import world
from paceline._torch.fragment import Fragment, MakeOuter, divide, local
from paceline._torch.holders import parameter_keys, tensors_in

__all__ = ["DiLoCo", "island"]

_FORMAT = "paceline.diloco/2"
_OUTER: MakeOuter = functools.partial(torch.optim.SGD, lr=0.4, momentum=0.9, nesterov=True)


def _all_ranks() -> Communicator:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (-1, -1)
    if comm := world.current() or world.job(rank, size, None):
        return comm
    if size > 1:
        raise UsageError(
            'DiLoCo needs sidecars: use the "paceline" backend, or start the job with Paceline'
        )
    return connect()


def island(within: Literal["pod", "zone"] = "pod") -> dist.ProcessGroup:
    """The process group of the ranks in this pod or zone. All ranks call it together."""
    if (kind := str(within).strip().lower()) not in ("pod", "zone"):
        raise UsageError(f'an island is a "pod" or a "zone", not {within!r}')
    if not dist.is_initialized():
        raise UsageError("call torch.distributed.init_process_group before island")
    comm, members = _all_ranks(), dict[str, list[int]]()
    own = str(comm.rank - comm.local_rank) if kind == "pod" else comm.zone
    if own is None and comm.size > 1:
        raise UsageError(
            "this pod has no zone; label its node with topology.kubernetes.io/zone, or outside "
            "Kubernetes give --zone or PACELINE_ZONE"
        )
    for rank, name in enumerate(comm.allgather(np.array([own], "U63"), label=f"islands by {kind}")):
        members.setdefault(str(name), []).append(rank)
    group = dist.new_subgroups_by_enumeration(list(members.values()))[0]
    assert isinstance(group, dist.ProcessGroup)
    return group


def _shard(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Numbers that stand for how the model is divided, and for the part that this rank holds."""
    places = [
        (x.device_mesh.size(axis), at)
        for x in tensors
        if isinstance(x, DTensor)
        for axis, at in enumerate(x.device_mesh.get_coordinate() or ())
        if not x.placements[axis].is_replicate()
    ]
    sizes = [size for size, _ in places]
    return zlib.crc32(repr(sizes).encode()), zlib.crc32(repr(places).encode())


def _in_torchs_checkpointing() -> bool:
    """It takes all islands for replicas, and steps an optimizer only to make its state."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(name).startswith("torch.distributed.checkpoint") for name in modules)


class DiLoCo(torch.optim.Optimizer):
    """Wraps the optimizer of `model`, and is used in its place. All ranks make it together.

    Each of the model's `fragments` is averaged once in `every` steps. The result is applied
    `overlap` steps later, which is by default when the next fragment begins. `outer` makes the
    outer optimizer from a list of parameters. `compress` is "int8" or "bfloat16".
    """

    # A gradient scaler then calls `step` even after an overflow, so all islands count alike.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        every: int = 100,
        fragments: int = 4,
        overlap: int | None = None,
        outer: MakeOuter = _OUTER,
        compress: str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(optimizer, "param_groups"):
            raise UsageError("DiLoCo takes the model and then its optimizer")
        if not callable(outer):
            raise UsageError("outer must be a function that makes an optimizer from parameters")
        self.inner, self._model, self._make_outer = optimizer, model, outer
        # Those of the inner optimizer would run twice.
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = (
            OrderedDict(),
            OrderedDict(),
        )
        self._every = _arguments.at_least(1, "every", every)
        count = min(_arguments.at_least(1, "fragments", fragments), self._every)
        overlap = min(self._every // count, self._every - 1) if overlap is None else overlap
        self._overlap = _arguments.at_least(0, "overlap", overlap)
        if self._overlap >= self._every:
            raise UsageError(f"overlap is {overlap}, but must be less than every, which is {every}")
        self._compress = None if compress is None else _arguments.compression(compress)
        given = [p for group in optimizer.param_groups for p in group["params"]]
        self._parameters = [p for p in given if p.requires_grad]
        self._frozen = [p for p in given if not p.requires_grad]
        if not self._parameters:
            raise UsageError("all parameters of the optimizer are frozen")
        if not set(given) <= set(model.parameters()):
            raise UsageError(
                "the optimizer has a parameter that the model lacks; make it after fully_shard"
            )
        if other := next((p.dtype for p in self._parameters if not p.is_floating_point()), None):
            raise UsageError(f"DiLoCo takes real parameters, not {other}")
        self._lists = divide(self._parameters, count)
        # They are made when first needed, and the first step takes the weights as they are then.
        self._fragments: list[Fragment] = []
        self._steps = self._synchronized_at = 0
        self._islands_may_differ = False
        self.waited_seconds = 0.0
        """How long this process has waited for fragments. Raise `overlap` if it keeps growing."""
        (division, self._shard), everyone = _shard(model.parameters()), _all_ranks()
        if others := np.flatnonzero(everyone.allgather([division]) != division).tolist():
            raise UsageError(
                f"the model is sharded differently on {name_ranks(others)}; with FSDP2 all islands "
                "must have the same size, also after a pod is lost"
            )
        comm = everyone.split(self._shard, label="DiLoCo")
        assert comm is not None
        self._comm = comm
        self._take_first_ranks([*model.parameters(), *model.buffers()])

    def __getattr__(self, name: str) -> Any:
        """Such as `param_groups` and `state`, which are those of the inner optimizer."""
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getstate__(self) -> NoReturn:
        raise UsageError("DiLoCo cannot be copied or pickled; take its state_dict()")

    def __repr__(self) -> str:
        return f"DiLoCo({self.inner!r}, every={self._every})"

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("give the optimizer all of its parameters before DiLoCo wraps it")

    def _take_first_ranks(self, tensors: list[Tensor]) -> None:
        """Only tensors that differ are sent, since the links are slow."""
        pieces = [local(x) for x in tensors]
        digests = [_native.digest(raw(x.cpu())) % 2**63 for x in pieces]
        own = np.array([digests, [-x for x in digests]], np.int64)
        most = self._comm.allreduce(own, "max", label="DiLoCo's model")
        differing = [x for x, differs in zip(pieces, most.sum(0), strict=True) if differs]
        for call in [self._comm.broadcast(x, async_op=True) for x in differing]:
            call.wait()

    def _begin(self) -> None:
        self._fragments = [Fragment(each, self._make_outer) for each in self._lists]

    def _adopt_weights(self) -> None:
        """While all islands agree, the program may load weights, which nobody has then learned."""
        self._take_first_ranks(self._parameters)
        if self._fragments:
            for fragment in self._fragments:
                fragment.shared.copy_(fragment.values())
        else:
            self._begin()

    @torch.optim.Optimizer.profile_hook_step
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        if _in_torchs_checkpointing():
            return self.inner.step()
        if any(parameter.grad is not None for parameter in self._frozen):
            raise UsageError(
                "a parameter that was frozen when DiLoCo was made has a gradient; freeze it only "
                "after that, so that it is in a fragment"
            )
        if not self._fragments or self._steps == self._synchronized_at:
            self._adopt_weights()
        self._resend()
        loss = self._step_inner(closure)
        self._steps += 1
        self._islands_may_differ = True
        for number, fragment in enumerate(self._fragments):
            if self._age(number) == 0:
                self._send(number)
            if self._age(number) == self._overlap and fragment.sent is not None:
                self._apply(fragment)
        return loss

    def _step_inner(self, closure: Callable[[], float] | None) -> Any:
        # A gradient scaler has set these two, if there is one.
        scale, overflowed = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if overflowed is not None and overflowed.item():
            return None
        if scale is not None:
            for gradient in (p.grad for p in self._parameters if p.grad is not None):
                local(gradient).div_(scale)
        return self.inner.step() if closure is None else self.inner.step(closure)

    def _age(self, number: int) -> int:
        """The steps since this fragment's last turn."""
        return (self._steps - (number + 1) * self._every // len(self._lists)) % self._every

    def _send(self, number: int) -> None:
        label = f"DiLoCo's fragment {number} of step {self._steps - self._age(number)}"
        self._fragments[number].send(self._comm, self._compress, label)

    def _resend(self) -> None:
        """A reduction that was under way at a checkpoint is made again, by whoever is there now."""
        for number, fragment in enumerate(self._fragments):
            if fragment.sent is not None:
                self._send(number)

    def _apply(self, fragment: Fragment, plainly: bool = False) -> None:
        began = time.monotonic()
        fragment.wait()
        self.waited_seconds += time.monotonic() - began
        fragment.apply(plainly=plainly)

    def synchronize(self, *, inner_state: bool = True) -> None:
        """Gives all ranks the mean of their models, and with `inner_state` also the state of the
        first island's inner optimizer. Call it on all of them."""
        if self._steps != self._synchronized_at:
            self._average_models()
        if inner_state:
            self._take_first_inner_state()
            self._islands_may_differ = False

    def _take_first_inner_state(self) -> None:
        """A parameter that some island has never trained begins afresh on all."""
        state = self.inner.state
        has_state = np.array([bool(state.get(p)) for p in self._parameters])
        all_have = self._comm.allreduce(has_state, "land", label="DiLoCo's inner state")
        for number in np.flatnonzero(~all_have):
            state.pop(self._parameters[number], None)
        self._take_first_ranks(list(tensors_in([state.get(p) for p in self._parameters])))

    def _average_models(self) -> None:
        # After a forward pass, FSDP2 would go on using its copy of the whole parameters.
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        self._resend()
        for fragment in self._fragments:
            if fragment.sent is not None:
                self._apply(fragment)
            fragment.send(self._comm, self._compress, f"DiLoCo.synchronize at step {self._steps}")
        for fragment in self._fragments:
            self._apply(fragment, plainly=True)
        self._take_first_ranks(list(self._model.buffers()))
        self._synchronized_at = self._steps

    def state_dict(self) -> dict[str, Any]:
        """torch's `get_optimizer_state_dict` keeps only what belongs to a parameter. So all that
        the islands share is kept that way, and the counters go with the first parameter."""
        if self._islands_may_differ and _in_torchs_checkpointing():
            raise UsageError(
                "torch.distributed.checkpoint would mix the states of DiLoCo's islands; call "
                "optimizer.synchronize() on all ranks first"
            )
        if not self._fragments:
            self._begin()
        own = {p: x for fragment in self._fragments for p, x in fragment.states().items()}
        own[self._parameters[0]] |= {
            "format": _FORMAT,
            "schedule": [self._every, self._overlap, len(self._lists)],
            "steps": self._steps,
            "synchronized_at": self._synchronized_at,
            "outer_options": self._fragments[0].outer_options(),
        }
        inner = self.inner.state_dict()
        state, keys = dict(inner["state"]), parameter_keys(self, inner)
        for parameter, x in own.items():
            state[keys[parameter]] = {**state.get(keys[parameter], {}), "diloco": x}
        under_way = {"shard": self._shard, "sent": [fragment.sent for fragment in self._fragments]}
        return {**inner, "state": state, "diloco": under_way}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """That of a plain optimizer is taken too, and DiLoCo then begins with the next step."""
        inner = {**state_dict, "state": {key: dict(x) for key, x in state_dict["state"].items()}}
        under_way = inner.pop("diloco", None)
        states = {p: inner["state"].get(key, {}) for p, key in parameter_keys(self, inner).items()}
        own = {p: x.pop("diloco") for p, x in states.items() if "diloco" in x}
        inner["state"] = {key: x for key, x in inner["state"].items() if x}
        if not own and not under_way:
            self.inner.load_state_dict(inner)
            self._fragments, self._steps, self._synchronized_at = [], 0, 0
            self._islands_may_differ = False
            return
        first = self._check(own, under_way)
        self.inner.load_state_dict(inner)
        self._steps, self._synchronized_at = first["steps"], first["synchronized_at"]
        self._islands_may_differ = bool(under_way and self._steps)
        if not self._fragments:
            self._begin()
        for number, fragment in enumerate(self._fragments):
            fragment.load(own, first["outer_options"])
            is_midway = under_way and self._steps != self._synchronized_at
            if is_midway and (sent := under_way["sent"][number]) is not None:
                fragment.sent = sent.to(fragment.shared, copy=True)

    def _check(self, own: dict[Tensor, Any], under_way: dict[str, Any] | None) -> Any:
        """Returns the part of the state that has the counters."""
        first = next((x for x in [*own.values(), under_way or {}] if "format" in x), {})
        if first.get("format") != _FORMAT:
            raise UsageError(f"the state has the format {first.get('format')}; upgrade Paceline")
        if set(own) != set(self._parameters):
            raise UsageError("other parameters were frozen when the state was saved")
        if under_way and under_way["shard"] != self._shard:
            raise UsageError(
                "the state was saved by a rank with another shard of the model; islands must keep "
                "their size, and a rank needs the state of one with the same place in its island"
            )
        schedule = [self._every, self._overlap, len(self._lists)]
        if first["schedule"] != schedule and first["steps"] != first["synchronized_at"]:
            raise UsageError(
                f"the state was saved with every, overlap and fragments of {first['schedule']}, "
                f"but they are now {schedule}; they can only change after synchronize()"
            )
        return first
