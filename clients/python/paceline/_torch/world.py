"""The world that torch's groups are made from: the job's, or that of sidecars of our own."""

from __future__ import annotations

import os
import secrets
import socket
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from paceline._communicator import Communicator, connect, connect_to, form
from paceline._errors import StallError, UsageError, name_ranks
from paceline._handle import finish_owed
from paceline._loop import exits
from paceline._torch import sidecars
from paceline._torch.streams import OnStreams

# A member waits this much longer than the first, whose timeout names the rank that is missing.
_MARGIN_SECONDS = 10
# The process whose default group is the job's world. Its children inherit the variable.
_OWNER = "PACELINE_WORLD_OWNER"
# The launcher sets torchrun's variables, with this as the run. A real torchrun sets another.
_RUN_ID = "paceline"


class _World:
    def __init__(self, comm: Communicator, lifeline: socket.socket | None) -> None:
        self.comm, self.lifeline, self.groups = comm, lifeline, 0


_current: _World | None = None


class Group:
    """One of torch's groups. It fails by itself.

    As with "cpu:gloo,cuda:nccl", it has one sequence of calls for the host and one for the GPU. So
    a thread may use one, as that of `async_save` does, while training goes on in the other.
    """

    def __init__(self, world: _World, ranks: Sequence[int], timeout: timedelta) -> None:
        self.ranks, self.timeout = list(ranks), _seconds(timeout)
        try:
            self.comm = _form(world.comm, self.ranks, self.timeout)
        except StallError as error:
            who = name_ranks(error.ranks)
            raise StallError(f"{who} did not make the group {self.ranks}", error.ranks) from error
        self.gpu_comm = OnStreams.beside(self.comm)
        self._world: _World | None = world
        world.groups += 1

    def close(self) -> None:
        self.gpu_comm.close()
        self.comm.close()
        if world := self._world:
            self._world, world.groups = None, world.groups - 1
            if world.groups == 0:
                world.comm.close()
                if world.lifeline:
                    finish_owed()
                    world.lifeline.close()


def _seconds(timeout: timedelta | None) -> float | None:
    """torch's default gives way to the job's, which is the same unless the job sets another."""
    is_default = timeout is None or timeout == dist.constants.default_pg_timeout
    return None if timeout is None or is_default else timeout.total_seconds()


def _form(world: Communicator, ranks: list[int], timeout: float | None) -> Communicator:
    """torch tells only a group's members of it, so they cannot split the world unless all are."""
    name = zlib.crc32(repr(ranks).encode())
    if len(ranks) == world.size:
        whole = world.split(0, ranks.index(world.rank), label=f"group {name:x}", timeout=timeout)
        assert whole is not None
        return whole
    # torch's own tags have 32 bits.
    tag, (first, *others) = -(1 << 62) - name, ranks
    if world.rank != first:
        group = form(world, ranks, int(world.recv(first, tag=tag, timeout=timeout)))
        world.send(0, first, tag=tag, timeout=timeout)
        world.recv(first, tag=tag, timeout=timeout and timeout + _MARGIN_SECONDS)
        return group
    token = secrets.randbits(63)
    group = form(world, ranks, token)
    for rank in others:
        world.send(token, rank, tag=tag, timeout=timeout)
    for rank in others:
        world.recv(rank, tag=tag, timeout=timeout)
    for rank in others:
        world.send(0, rank, tag=tag, timeout=timeout)
    return group


def _refuse_lone_torchrun() -> None:
    """Unless it is told of the others, each rank's torchrun trains a model of its own."""
    ranks = os.environ.get("PACELINE_LAUNCHED_AS", "0/1").partition("/")[2]
    if ranks != "1" and os.environ.get("GROUP_WORLD_SIZE") == "1":
        raise UsageError(
            f"each of this job's {ranks} ranks has started a torchrun that knows nothing of the "
            "others. Run the script itself, with --ranks-per-pod or ranksPerPod in place of "
            "--nproc-per-node; or unset PACELINE_SOCKET if they are meant to train apart"
        )


def job(rank: int, size: int, timeout: timedelta | None) -> Communicator | None:
    """The job's world, unless this process belongs to one that a rank has started inside it."""
    if not os.environ.get("PACELINE_SOCKET"):
        return None
    # Such as the process in which `async_save` writes, which has its parent's rank and size.
    if os.environ.get(_OWNER, "") not in ("", str(os.getpid())):
        return None
    if os.environ.get("TORCHELASTIC_RUN_ID", _RUN_ID) != _RUN_ID:
        _refuse_lone_torchrun()
        return None
    comm, variables = connect(timeout=_seconds(timeout)), os.environ
    place = f"{variables.get('RANK', rank)}/{variables.get('WORLD_SIZE', size)}"
    # A program that starts processes of its own tells them their places in these variables.
    if is_changed := place != variables.get("PACELINE_LAUNCHED_AS", place):
        given = zip((rank, size), place.split("/"), strict=True)
        rank, size = (int(variable) if number == -1 else number for number, variable in given)
    if size not in (-1, comm.size) and (comm.epoch == 1 or is_changed):
        return None
    if size not in (-1, comm.size) or rank not in (-1, comm.rank):
        raise UsageError(
            f"init_process_group was given rank {rank} of {size}, but this process is rank "
            f"{comm.rank} of {comm.size} in epoch {comm.epoch} of its job; leave both out"
        )
    return comm


def rendezvous(rank: int, size: int, timeout: timedelta | None) -> dict[str, Any]:
    """Arguments for `init_process_group` in a job. Other backends and libraries use the store."""
    if (comm := job(rank, size, timeout)) is None:
        return {}
    patience, where = timeout or dist.constants.default_pg_timeout, None
    with comm:
        if os.environ.get("PACELINE_RESUMES"):
            exits.watch_exceptions(comm)
        if comm.rank == 0:
            host = sidecars.address_towards(os.environ.get("MASTER_ADDR", "127.0.0.1"))
            store = TCPStore(host, 0, is_master=True, timeout=patience, wait_for_workers=False)
            where = np.array([host, str(store.port)])
        where = comm.broadcast(where, label="init_process_group", timeout=_seconds(timeout))
        if comm.rank != 0:
            store = TCPStore(str(where[0]), int(where[1]), timeout=patience)
    return {"store": store, "rank": comm.rank, "world_size": comm.size, "init_method": None}


def default(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    global _current
    if comm := job(rank, size, timeout):
        _current = _World(comm, None)
        os.environ[_OWNER] = str(os.getpid())
    else:
        path, lifeline = sidecars.start(store, rank, size, timeout)
        _current = _World(connect_to(path, timeout.total_seconds()), lifeline)
    return Group(_current, range(size), timeout)


def current() -> Communicator | None:
    """That of torch's default group, if it is one of ours."""
    return _current.comm if _current and _current.groups else None


def subgroup(ranks: Sequence[int], timeout: timedelta) -> Group:
    if _current is None or _current.groups == 0:
        raise UsageError(
            'a "paceline" group, or a "gloo" group that Paceline replaces, '
            "needs a default group that is one too"
        )
    return Group(_current, ranks, timeout)
