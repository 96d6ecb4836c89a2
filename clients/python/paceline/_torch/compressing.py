"""Tells the backend to compress a reduction, for which torch's own calls have no argument."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from paceline._communicator import Communicator

Options = Callable[[Communicator], dict[str, Any]]

_here = threading.local()


@contextlib.contextmanager
def using(options: Options) -> Iterator[None]:
    """For the one reduction that this thread makes inside."""
    _here.options = options
    try:
        yield
    finally:
        _here.options = None


def options(comm: Communicator) -> dict[str, Any]:
    given: Options | None = getattr(_here, "options", None)
    return given(comm) if given else {}
