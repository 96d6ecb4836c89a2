"""A group's calls, as the class that this version of torch can call into."""

from __future__ import annotations

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from paceline import _ahead
from paceline._torch import NAME, futures, world
from paceline._torch.calls import Calls


def create(request: Any) -> Any:
    futures.install()
    if not torch.accelerator.is_available():
        # DDP then asks us for its buckets. It would ask NCCL too, which is not ours to decide.
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    if request.global_ranks_in_group:
        group = world.subgroup(request.global_ranks_in_group, request.timeout)
    else:
        group = world.default(
            request.store, request.group_rank, request.group_size, request.timeout
        )
    return _Backend(group) if torch.__version__ >= "2.16" else _ProcessGroup(request.store, group)


class _Common(Calls):
    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        try:
            self.backlog.finish()
            _ahead.confirm()
        finally:
            self.group.close()

    def abort(self) -> None:
        self.group.close()

    def _get_sequence_number_for_group(self) -> int:
        return self.made

    def _set_sequence_number_for_group(self) -> None:
        """The sidecars number each group's calls, from the same start."""

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every call is monitored, and names all the ranks that are missing."""
        self.barrier(opts).wait()


class _Backend(_Common, c10d.Backend):
    supports_coalescing = False
    supports_splitting = True

    def __init__(self, group: world.Group) -> None:
        c10d.Backend.__init__(self, group.comm.rank, group.comm.size)
        self.adopt(group)

    @functools.cached_property
    def options(self) -> Any:
        options = c10d.Backend.Options(NAME)
        options.global_ranks_in_group = self.group.ranks
        return options

    def split(self, _store: Any, ranks: list[int], options: Any) -> _Backend | None:
        if self.group.comm.rank not in ranks:
            return None
        return _Backend(world.subgroup([self.group.ranks[r] for r in ranks], options._timeout))

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """A group is made by its members alone."""

    def eager_connect_single_device(self, _device: torch.device | None) -> None:
        """A group is connected once it is made."""

    def supports_tensor_alloc(self, device: Any) -> bool:
        """torch passes a device or its index, which is -1 for the host."""
        return device in (-1, None) or getattr(device, "type", None) == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: Any) -> torch.Tensor:
        return self.buckets.allocate(self.group.comm, size, dtype)


class _ProcessGroup(_Common, dist.ProcessGroup):  # type: ignore[misc]
    """Before 2.16, only a stand-in for a whole group gets all calls, some under older names."""

    _allgather_base: Any = Calls.all_gather_single
    allgather_into_tensor_coalesced: Any = Calls.all_gather_single_coalesced
    _reduce_scatter_base: Any = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced: Any = Calls.reduce_scatter_single_coalesced
    alltoall_base: Any = Calls.all_to_all_single
    supports_coalescing = supports_splitting = False

    def __init__(self, store: c10d.Store, group: world.Group) -> None:
        dist.ProcessGroup.__init__(self, group.comm.rank, group.comm.size)
        self.adopt(group)
        self._store, self._name, self._description = store, "", ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, _device: torch.device) -> Any:
        return self

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
