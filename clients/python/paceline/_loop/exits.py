"""How the process of a rank that resumes from checkpoints ends."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from paceline import _native
from paceline._communicator import Communicator
from paceline._errors import Error, UsageError

# Longer than a sidecar needs to find that a pod is gone.
_VERDICT_SECONDS = 20
# Libraries read these as they are loaded, so a process that has imported torch would miss changes.
_READ_AT_IMPORT = "OMP_", "MKL_", "OPENBLAS_", "GOMP_", "PYTORCH_", "TORCH", "ATEN_"
# The launcher sets the first kind, and torch itself the second.
_HARMLESS = "TORCHELASTIC_", "TORCHINDUCTOR_CACHE_DIR="

_watched_process = 0


def resume(comm: Communicator) -> None:
    """From now on, the job's ranks start again whenever its world changes."""
    choice = os.environ.get("PACELINE_STANDBY", "").strip().lower()
    is_warm = choice not in ("0", "false", "no", "off") and not _has_tuned_imports()
    comm._open().start(_native.resume(is_warm)).wait()
    watch_exceptions(comm)


def _has_tuned_imports() -> bool:
    at_start = set(os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"))
    now = (f"{name}={value}" for name, value in os.environ.items())
    changed = (entry for entry in now if entry not in at_start and not entry.startswith(_HARMLESS))
    return any(entry.startswith(_READ_AT_IMPORT) for entry in changed)


def watch_exceptions(comm: Communicator) -> None:
    """The first rank to fail uses a restart, so one that fails because of another must not be."""
    global _watched_process
    if _watched_process == os.getpid():
        return
    _watched_process, native, inner = os.getpid(), comm._open(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        inner(kind, error, trace)
        if _watched_process != os.getpid():
            return
        if _follows_from_peer(error):
            time.sleep(_VERDICT_SECONDS)
        else:
            native.give_up(f"raised {kind.__name__}: {error}")

    sys.excepthook = hook


def _follows_from_peer(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        is_from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
        if is_from_gloo or isinstance(error, dist.DistError):
            return True
        error = error.__cause__ or error.__context__
    return False


def restart(world: Communicator) -> NoReturn:
    """The launcher kills this process once all ranks of its pod have got here."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with contextlib.suppress(UsageError):
        world.regroup()
    raise Error("the job's world has changed, and no launcher has started this rank again")
