"""Collectives for training jobs, through the Paceline sidecar of each pod.

>>> comm = paceline.connect()
>>> comm.allreduce(gradient, "mean", out=gradient)
"""

import importlib

from paceline import _requirements  # noqa: F401

# isort: split
from paceline import elastic
from paceline._communicator import Communicator, connect
from paceline._errors import (
    Error,
    MismatchError,
    NonFiniteError,
    PeerLostError,
    StallError,
    UsageError,
)
from paceline._grouping import Grouping
from paceline._handle import Handle
from paceline._native import VERSION as _VERSION

__version__: str = _VERSION


def __getattr__(name: str) -> object:
    """These modules need torch, which the rest of the package does not."""
    if name not in ("compression", "diloco"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


__all__ = [
    "Communicator",
    "Error",
    "Grouping",
    "Handle",
    "MismatchError",
    "NonFiniteError",
    "PeerLostError",
    "StallError",
    "UsageError",
    "connect",
    "elastic",
]
