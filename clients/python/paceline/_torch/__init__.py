"""The `torch.distributed` backend.

`register` runs at the end of every `import torch`, so it loads and changes as little as it can.
`calls` turns torch's calls into ours, and `work` lets them run in the background. `streams` orders
those on a GPU by CUDA stream. `callbacks` and `futures` keep the calls that callbacks make in
order. `buckets` and `reducer` make DDP's calls cheaper. `backend` gives all that the form that each
version of torch wants, and `world` finds or starts the sidecars.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

NAME = "paceline"


@functools.cache
def register() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    if torch.__version__ < "2.16":
        _allow_monitored_barrier(dist)
        _skip_flight_recorder(dist.distributed_c10d)
    if replaces_gloo := is_turned_on("PACELINE_REPLACE_GLOO"):
        _replace_gloo(dist)
    if os.environ.get("PACELINE_SOCKET"):
        _take_world_from_sidecar(dist, (NAME, "gloo") if replaces_gloo else (NAME,))


def is_turned_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def _create(request: Any, _options: Any) -> Any:
    from paceline._torch import backend

    return backend.create(request)


def _adapt(dist: Any, function: str, change: Callable[[dict[str, Any]], None]) -> None:
    """Lets `change` edit the arguments of each call to one of torch's functions."""
    original = getattr(dist.distributed_c10d, function)

    @functools.wraps(original)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        change(call.arguments)
        return original(*call.args, **call.kwargs)

    _put_in_place(dist, original, adapted)


def _put_in_place(dist: Any, original: Any, adapted: Any) -> None:
    name = original.__name__
    for module in dist, dist.distributed_c10d, dist.device_mesh:
        if getattr(module, name, None) is original:
            setattr(module, name, adapted)


def _allow_monitored_barrier(dist: Any) -> None:
    """Older versions refuse it to any backend that is not called "gloo"."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def adapted(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        is_member = group != dist.GroupMember.NON_GROUP_MEMBER
        if not is_member or _cpu_backend(dist.get_backend(group)) != NAME:
            return original(group, timeout, wait_all_ranks)
        options = dist.BarrierOptions()
        if timeout is not None:
            options.timeout = timeout
        (group or dist.group.WORLD).barrier(options).wait()
        return None

    _put_in_place(dist, original, adapted)


def _skip_flight_recorder(c10d: Any) -> None:
    """That of 2.15 fails on a group that is written in Python. The sidecars have their own."""
    if original := getattr(c10d, "_maybe_attach_flight_recorder", None):

        def adapted(group: Any, *others: Any) -> None:
            if type(group).__module__ != f"{__name__}.backend":
                original(group, *others)

        c10d._maybe_attach_flight_recorder = adapted


def _cpu_backend(choice: str | None) -> str | None:
    """Reads "gloo", "cpu:gloo,cuda:nccl", or no choice at all."""
    import torch

    if choice is None or choice == "undefined":
        return None if torch.accelerator.is_available() else "gloo"
    pairs = (pair.rpartition(":") for pair in choice.lower().split(","))
    return next((name for device, _, name in pairs if device in ("", "cpu")), None)


def _replace_gloo(dist: Any) -> None:
    @functools.cache
    def announce() -> None:
        if os.environ.get("RANK", "0") == "0":
            print('paceline: this program\'s "gloo" groups run on Paceline', file=sys.stderr)

    def rename(arguments: dict[str, Any]) -> None:
        if _cpu_backend(choice := arguments["backend"]) == "gloo":
            announce()
            renamed = NAME if choice == "undefined" else choice.replace("gloo", NAME)
            arguments["backend"] = dist.Backend(renamed)

    # torch makes Gloo's groups by name, whatever was registered while it was imported.
    _adapt(dist, "_new_process_group_helper", rename)


def _take_world_from_sidecar(dist: Any, names: tuple[str, ...]) -> None:
    """torch reads RANK and MASTER_ADDR before it asks the backend, and a regroup outdates them."""

    def supply(arguments: dict[str, Any]) -> None:
        from_variables = arguments.get("init_method") in (None, "env://")
        # After a restart, rank 0 of the last world may still hold MASTER_PORT.
        is_ours = _cpu_backend(arguments.get("backend")) in names or os.getenv("PACELINE_RESUMES")
        if is_ours and from_variables and not (arguments.get("store") or dist.is_initialized()):
            from paceline._torch import world

            rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
            arguments.update(world.rendezvous(rank, size, arguments.get("timeout")))

    _adapt(dist, "init_process_group", supply)
