"""Checks of plain arguments, so that a wrong one is a `UsageError` that names it."""

import datetime
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline import _native
from paceline._errors import UsageError

_TITLE_LENGTH = 200


def integer(name: str, value: Any) -> int:
    try:
        result = operator.index(int(value) if isinstance(value, np.bool_) else value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if not -(2**63) <= result < 2**63:
        raise UsageError(f"{name} must fit in 64 bits, and {result} does not")
    return result


def optional(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def lengths(name: str, value: Any, least: int = 0) -> list[int]:
    """One integer, or a sequence of them."""
    try:
        given = list(value)
    except TypeError:
        given = [value]
    result = [integer(name, length) for length in given]
    if min(result, default=0) < least:
        raise UsageError(f"{name} cannot hold {min(result)}")
    return result


def arrays(name: str, value: Any) -> list[Any]:
    """A list of arrays. One array is refused, though it could be taken for a list of its rows."""
    if hasattr(value, "shape") or isinstance(value, Mapping) or not hasattr(value, "__iter__"):
        raise UsageError(f"{name} must be a list of arrays, not {type(value).__name__}")
    return list(value)


def text(argument: str, value: Any) -> str | None:
    return None if value is None else name(argument, value)


def name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{argument} must be text, not {value!r}")
    return value.encode(errors="backslashreplace").decode()


def truth(argument: str, value: Any) -> bool:
    """Text and lists are refused, since Python takes "false" and `[False]` for true."""
    if not isinstance(value, numbers.Integral) and getattr(value, "shape", None) not in ((), (1,)):
        raise UsageError(f"{argument} must be True or False, not {value!r}")
    return bool(value)


def seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, datetime.timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, numbers.Real):
        raise UsageError(f"timeout must be a number of seconds, not {timeout!r}")
    return float(timeout)


def method(op: Any, reproducible: Any, compress: Any) -> tuple[str, bool, str | None]:
    spelled = op if isinstance(op, str) else repr(op)
    return spelled, bool(reproducible), None if compress is None else text("compress", compress)


def compression(value: Any) -> str:
    """For a caller that will not make its first call for a while."""
    return _native.compression(text("compress", value) or "None")


def at_least(least: int, argument: str, value: Any) -> int:
    if (number := integer(argument, value)) < least:
        raise UsageError(f"{argument} must be at least {least}, not {number}")
    return number


def title(value: Any) -> str:
    """The name of a training or of its checkpoints."""
    if not (isinstance(value, str) and len(value) <= _TITLE_LENGTH):
        raise UsageError(f"name must be text of at most {_TITLE_LENGTH} characters")
    return value
