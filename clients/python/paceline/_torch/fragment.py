"""Some of a model's parameters, as DiLoCo keeps and reduces them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
        return torch.cat([local(x).reshape(-1).to(self._dtype) for x in self._parameters])

    def _set(self, values: Tensor) -> None:
        pieces = [local(parameter) for parameter in self._parameters]
        for piece, new in zip(
            pieces, torch.split(values, [x.numel() for x in pieces]), strict=True
        ):
            piece.copy_(new.view(piece.shape))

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
        self._set(self.values().sub_(self.sent).add_(self.shared))
        self.sent = self._call = None

    def state_dict(self) -> dict[str, Any]:
        return {"shared": self.shared, "sent": self.sent, "outer": self._outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._call:
            self._call.wait()
        self.shared.copy_(state["shared"])
        self.sent = None if state["sent"] is None else state["sent"].to(self.shared, copy=True)
        self._outer.load_state_dict(state["outer"])
        self._call = None
