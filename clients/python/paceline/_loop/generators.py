"""The process's random generators, as state."""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


_GENERATORS = {
    "paceline.random.python": _Generator(random.getstate, random.setstate, random.seed),
    "paceline.random.numpy": _Generator(np.random.get_state, np.random.set_state, np.random.seed),
    "paceline.random.torch": _Generator(
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(_tensor(state)),
        torch.default_generator.manual_seed,
    ),
    "paceline.random.cuda": _Generator(
        lambda: torch.cuda.get_rng_state().numpy().tobytes(),
        lambda state: torch.cuda.set_rng_state(_tensor(state)),
        torch.cuda.manual_seed,
    ),
}


def names() -> list[str]:
    has_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [name for name in _GENERATORS if has_cuda or not name.endswith("cuda")]


def state() -> dict[str, bytes]:
    return {name: pickle.dumps(_GENERATORS[name].get(), protocol=5) for name in names()}


def restore(states: dict[str, bytes]) -> None:
    for name, saved in states.items():
        _GENERATORS[name].set(pickle.loads(saved))


def branch(name: str, saved: bytes, rank: int) -> None:
    """Seeds a generator for a rank that the checkpoint lacks, so that it repeats no other's."""
    _GENERATORS[name].seed(zlib.crc32(saved, rank))
