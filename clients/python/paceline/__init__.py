"""Collectives for training jobs, through the Paceline sidecar of each pod.

>>> comm = paceline.connect()
>>> comm.allreduce(gradient, "mean", out=gradient)
"""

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
