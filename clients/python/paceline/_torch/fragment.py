"""Some of a model's parameters, as DiLoCo keeps and reduces them together."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from paceline._communicator import Communicator
from paceline._handle import Handle
from paceline._residuals import Residuals

MakeOuter = Callable[[list[Tensor]], torch.optim.Optimizer]


def local(tensor: Tensor) -> Tensor:
    """This rank's own values, outside autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def divide(parameters: Iterable[Tensor], count: int) -> list[list[Tensor]]:
    """At most `count` lists of about the same size, which depend on no rank's shard."""
    lists: list[list[Tensor]] = [[] for _ in range(count)]
    sizes = [0] * count
    for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
        smallest = sizes.index(min(sizes))
        lists[smallest].append(parameter)
        sizes[smallest] += parameter.numel()
    return [each for each in lists if each]


class Fragment:
    """`shared` is what all ranks have agreed on. `sent` is this rank's values when it last began a
    reduction, for as long as that has not been applied."""

    def __init__(self, parameters: Sequence[Tensor], make_outer: MakeOuter) -> None:
        self._parameters, self._residuals = parameters, Residuals()
        is_double = any(parameter.dtype == torch.float64 for parameter in parameters)
        self._dtype = torch.float64 if is_double else torch.float32
        self.shared = self.values()
        self._outer = make_outer([self.shared])
        self.sent: Tensor | None = None
        self._call: Handle[Tensor] | None = None

    def values(self) -> Tensor:
        return self._joined(self._parameters)

    def _joined(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([local(x).reshape(-1).to(self._dtype) for x in tensors])

    def _pieces(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, with its part of these values."""
        shapes = [local(parameter).shape for parameter in self._parameters]
        pieces = torch.split(values, [shape.numel() for shape in shapes])
        return zip(self._parameters, map(Tensor.view, pieces, shapes), strict=True)

    def _views(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for x, piece in self._pieces(values):
            if isinstance(x, DTensor):
                piece = DTensor.from_local(
                    piece, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
                )
            yield x, piece

    def send(self, comm: Communicator, compress: str | None, label: str) -> None:
        """Begins to average what the ranks have changed, or goes on with that after a restore."""
        if self._call:
            return
        self.sent = self.values() if self.sent is None else self.sent
        change = self.shared - self.sent
        residual = self._residuals.of(comm, change) if compress else None
        self._call = comm.allreduce(
            change,
            "mean",
            out=change,
            compress=compress,
            residual=residual,
            label=label,
            async_op=True,
        )

    def wait(self) -> Tensor:
        assert self._call is not None
        return self._call.wait()

    def apply(self, *, plainly: bool = False) -> None:
        """Steps the outer optimizer, or `plainly` takes the ranks' mean. What this rank has learned
        since it sent is kept, and so counts in the next round."""
        assert self.sent is not None
        if plainly:
            self.shared -= self.wait()
        else:
            self.shared.grad = self.wait()
            self._outer.step()
            self.shared.grad = None
        for parameter, new in self._pieces(self.values().sub_(self.sent).add_(self.shared)):
            local(parameter).copy_(new)
        self.sent = self._call = None

    def outer_options(self) -> dict[str, Any]:
        return dict(self._outer.state_dict()["param_groups"][0])

    def states(self) -> dict[Tensor, dict[str, Any]]:
        """What all islands agree on, for each parameter, in views that are sharded as it is."""
        state = self._outer.state.get(self.shared)
        states: dict[Tensor, dict[str, Any]] = {
            parameter: {"shared": view, "outer": {}, "outer_has_stepped": bool(state)}
            for parameter, view in self._views(self.shared)
        }
        for key, x in (state or self._blank_outer_state()).items():
            is_divided = _is_elementwise(key, x, self.shared)
            for parameter, own in self._views(x) if is_divided else [(p, x) for p in states]:
                states[parameter]["outer"][key] = own
        return states

    def load(self, states: Mapping[Tensor, dict[str, Any]], outer_options: dict[str, Any]) -> None:
        """The states may come from fragments that were divided in another way."""
        if self._call:
            self._call.wait()
        self.sent = self._call = None
        own = [states[parameter] for parameter in self._parameters]
        self.shared.copy_(self._joined(x["shared"] for x in own))
        outer = {
            key: self._joined(x["outer"][key] for x in own)
            if _is_elementwise(key, first, own[0]["shared"])
            else copy.deepcopy(first)
            for key, first in own[0]["outer"].items()
        }
        state = {0: outer} if any(x["outer_has_stepped"] for x in own) else {}
        self._outer.load_state_dict({"state": state, "param_groups": [outer_options]})

    def _blank_outer_state(self) -> dict[str, Any]:
        """torch's checkpoints load only the keys that a state dict has already."""
        values, before = self.shared.clone(), copy.deepcopy(self._outer.state_dict())
        self.shared.grad = torch.zeros_like(self.shared)
        self._outer.step()
        blank = dict(self._outer.state[self.shared])
        self.shared.copy_(values).grad = None
        self._outer.load_state_dict(before)
        return blank


def _is_elementwise(key: str, x: Any, like: Tensor) -> bool:
    return key != "step" and isinstance(x, Tensor) and x.shape == like.shape
