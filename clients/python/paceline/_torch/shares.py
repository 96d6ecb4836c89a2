"""How much each rank's gradient weighs, so that their mean is the gradient of the whole batch.

A rank's loss is the mean over its share, so it weighs as much as that share has rows. The rows are
counted as they enter the model. Where that count is in doubt, equal shapes on all ranks still show
that the shares are equal. Otherwise the program must give the weights.
"""

from __future__ import annotations

import contextlib
import enum
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from paceline._communicator import Communicator
from paceline._errors import UsageError
from paceline._torch.holders import tensors_in

_ASK = "call training.weigh(n) in compute, with the number of items that the loss is the mean of"


class _Basis(enum.IntEnum):
    """What a rank knows of its weight."""

    EMPTY = 0
    GIVEN = 1
    ROWS = 2
    SHAPES = 3
    """Only what to compare with the other ranks."""
    UNSEEN = 4


class _Operands(TorchFunctionMode):
    """Notes shapes for a program that uses the model's parts and never calls the model."""

    def __init__(self) -> None:
        super().__init__()
        self.crc = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [] if torch.compiler.is_compiling() else list(tensors_in([args, kwargs]))
        if any(x.requires_grad and not x.is_nested for x in operands):
            shapes = [tuple(x.shape) for x in operands if not x.is_nested]
            self.crc = zlib.crc32(repr(shapes).encode(), self.crc)
        return func(*args, **(kwargs or {}))


class Shares:
    def __init__(self, model: torch.nn.Module, reduction: Any) -> None:
        self.reduction = str(reduction).lower()
        if self.reduction not in ("mean", "sum"):
            raise UsageError(f'reduction must be "mean" or "sum", not {reduction!r}')
        self._model = model
        self._may_be_sequence_first = any(
            getattr(module, "batch_first", None) is False for module in model.modules()
        )
        # The first two dimensions of each input, in each forward pass.
        self._passes: list[list[tuple[int, ...]]] = []
        self._given: float | None = None
        # Operands are noted only until the model is called or a weight is given, as that is slow.
        self._notes_operands = self.reduction == "mean" and not hasattr(model, "_orig_mod")
        self._operands: _Operands | None = None
        self._is_watching = False

    def give(self, weight: Any) -> None:
        if not self._is_watching or self.reduction == "sum":
            raise UsageError('weigh() belongs in compute, and only with reduction="mean"')
        try:
            number = float(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise UsageError(f"a weight must be a number that is 0 or more, not {weight!r}")
        self._given = (self._given or 0) + number

    def _note_pass(self, _model: Any, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            inputs = [x for x in tensors_in([args, kwargs]) if x.dim()]
            shapes = [(x.size(0),) if x.is_nested else tuple(x.shape[:2]) for x in inputs]
            arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray)]
            if shapes := shapes + [x.shape[:2] for x in arrays if x.ndim]:
                self._passes.append(shapes)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The hook is there only meanwhile, so that the model can still be copied and pickled."""
        self._passes.clear()
        self._given, self._is_watching = None, True
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_watching", False)
            if self.reduction == "mean" and not isinstance(self._model, torch.jit.ScriptModule):
                hook = self._model.register_forward_pre_hook(self._note_pass, with_kwargs=True)
                stack.callback(hook.remove)
            self._operands = stack.enter_context(_Operands()) if self._notes_operands else None
            yield
        if self._passes or self._given is not None:
            self._notes_operands = False

    def _claim(self, has_gradients: bool) -> tuple[_Basis, float, int, int]:
        """The basis, the weight, the number of inputs, and what equal shares have in common."""
        if self._given is not None:
            return _Basis.GIVEN if self._given else _Basis.EMPTY, self._given, 0, 0
        passes = [shapes for shapes in self._passes if any(shape[0] for shape in shapes)]
        if not passes:
            if self._passes or not has_gradients:
                return _Basis.EMPTY, 0, 0, 0
            if self._operands:
                return _Basis.SHAPES, 1, 0, self._operands.crc
            return _Basis.UNSEEN, 1, 0, 0
        telling = 2 if self._may_be_sequence_first else 1
        crc = zlib.crc32(repr([[shape[:telling] for shape in each] for each in passes]).encode())
        inputs = sum(map(len, passes))
        rows = [{shape[0] for shape in shapes} for shapes in passes]
        if self._may_be_sequence_first or any(len(counts) > 1 for counts in rows):
            return _Basis.SHAPES, 1, inputs, crc
        return _Basis.ROWS, sum(min(counts) for counts in rows), inputs, crc

    def factors(self, comm: Communicator, has_gradients: bool) -> NDArray[np.float64]:
        """What each rank multiplies its gradients by."""
        if self.reduction == "sum" or comm.size == 1:
            return np.ones(comm.size)
        claims = comm.allgather(np.array([self._claim(has_gradients)], float), label="shares")
        bases, weights = claims[:, 0], claims[:, 1]
        if not (sharing := claims[bases != _Basis.EMPTY]).size:
            return np.zeros(comm.size)
        kinds, _, inputs, crcs = (set(column) for column in sharing.T.tolist())
        if _Basis.GIVEN in kinds and len(kinds) > 1:
            raise UsageError(f"only some ranks have given a weight; on all of them, {_ASK}")
        if _Basis.UNSEEN in kinds:
            raise UsageError(f"some rank has gradients without having called the model; {_ASK}")
        if (_Basis.SHAPES in kinds and len(crcs) > 1) or len(inputs) > 1:
            raise UsageError(f"the ranks' shares of the batch differ, and {self._doubt()}; {_ASK}")
        factors: NDArray[np.float64] = weights * comm.size / weights.sum()
        return factors

    def _doubt(self) -> str:
        if not self._passes:
            return "the model itself was given no tensor to count them by"
        if self._may_be_sequence_first:
            return "the model has a layer with batch_first=False"
        return "the model's inputs differ in their first dimension or in their number"
