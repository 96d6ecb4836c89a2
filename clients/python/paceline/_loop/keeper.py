"""Restores a loop's newest checkpoint, and makes new ones between its steps.

Whatever the ranks do together between two steps follows from a vote, so that they all do the same.
Unless steps are long, a vote runs in the background and is counted a step or more later.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader

from paceline import _ahead, _devices, _failures, _recovery
from paceline._checkpoint import parts
from paceline._checkpoint.folder import Folder
from paceline._checkpoint.memory import Reader
from paceline._checkpoint.peers import PeerReader, PeerStore
from paceline._checkpoint.store import Store
from paceline._communicator import connect
from paceline._errors import Error, UsageError
from paceline._loop import exits, generators
from paceline._loop.islands import Island, Role
from paceline._loop.objects import Objects
from paceline._loop.ranks import Ballot, JobRanks, Ranks
from paceline._loop.snapshot import Checkpoint, Snapshot

_log = logging.getLogger("paceline.elastic")

_POSITION = "paceline.position"
# The share of the time for which checkpoints may hold up training. Their copies take a little
# more of the sidecars' time.
_SHARE = 0.011
# A first checkpoint can take ten times as long as later ones, which reuse its memory.
_FIRST_SLOWNESS = 4
# Votes are at least this far apart, and are counted at once if a step takes the second time.
_VOTE_SECONDS, _LONG_STEP_SECONDS = 0.05, 1.0
# Between islands a vote takes long, and would hold the faster ones back.
_ISLANDS_VOTE_SECONDS = 1.0
_MILESTONE_SECONDS = 1.0

# Outside a job, a second loop with the same folder may be a new run, as in a notebook.
_folders: dict[Path, int] = {}


class Keeper:
    def __init__(
        self,
        objects: Objects,
        ranks: Ranks,
        name: str | None,
        folder: str | os.PathLike[str] | None,
        save_every: int | None,
        island: Island | None = None,
    ) -> None:
        self._objects, self._ranks, self._save_every = objects, ranks, save_every
        self._folder = None if folder is None else Folder(folder, ranks)
        self._name, self._island = name, island
        self._roles = island.survey(ranks) if island and self._folder else None
        self._store: Store | None = None
        if isinstance(ranks, JobRanks):
            self._life = _recovery.life_of(ranks.comm)
            self._identity = self._life.identify(name)
            if name is not None:
                self._life.take_name(name)
            if (
                self._folder
                and _folders.setdefault(self._folder.path, self._identity) != self._identity
            ):
                raise UsageError(
                    f"an earlier loop uses {self._folder.path}; give each loop a folder of its own"
                )
            if island:
                key = f"islands/{self._identity}"
                self._store = PeerStore(ranks.comm, key, island.shard, island.ranks or [ranks.rank])
            else:
                self._store = Store(ranks.comm, f"loop/{self._identity}")
            self._store.find()
            exits.resume(ranks.comm)
        self._ballot: Ballot | None = None
        # The steps between two votes, as the last one has decided.
        self._pause = 0
        self._next_vote = 0
        self._last_vote: tuple[int, float] | None = None
        self._next_save = self._next_milestone = 0.0
        self._costs: deque[float] = deque(maxlen=5)
        # The steps of the checkpoint that is being copied, and of the last that this process made.
        self._copying: int | None = None
        self._in_memory: int | None = None
        self._in_folder: int | None = None
        self._restored: tuple[Callable[[], None], list[int], dict[str, bytes]] | None = None
        _failures.before_exit_if_alive(self._wait_for_background, "the last checkpoint")

    def restore(self) -> dict[str, Any] | None:
        """Returns the position that was saved with the newest checkpoint, if there is one."""
        found = self._store.found if self._store else None
        on_disk = self._folder.newest() if self._folder else None
        if on_disk and not (found and found.step >= on_disk[0]):
            step, checkpoint = on_disk[0], Checkpoint(FileSystemReader(on_disk[1]))
            source = str(on_disk[1])
        elif self._store and found:
            reader = (PeerReader if self._island else Reader)(self._store)
            step, checkpoint, source = found.step, Checkpoint(reader), "memory"
        else:
            self._check_nothing_lost()
            return None
        position: dict[str, Any] = checkpoint.read([_POSITION], 0, _no_tensor)[_POSITION]
        size, roles = position.pop("ranks"), position.pop("roles", None)
        if (name := position.pop("name", None)) != self._name:
            raise UsageError(
                f"{source} is of a loop with name={name!r}, and this one has name={self._name!r}; "
                "give each loop a folder of its own"
            )
        restore_objects = functools.partial(self._restore_objects, checkpoint, size, roles)
        restore_objects()
        peers = self._store if source == "memory" else None
        is_borrowed = isinstance(peers, PeerStore) and not peers.has_own
        self._restore_generators(checkpoint, size, is_borrowed)
        fingerprint = Snapshot(self._objects.state()).fingerprint()
        self._restored = restore_objects, fingerprint, generators.state()
        reached = self._reached()
        if self._ranks.rank == 0:
            redone = f"; steps {step + 1} to {reached} are made again" if reached > step else ""
            _log.warning("paceline: resuming after step %d, from %s%s", step, source, redone)
        if self._store and _recovery.milestone(self._store.comm).training in (0, self._identity):
            self._life.catch_up()
        return position

    def _restore_objects(self, checkpoint: Checkpoint, size: int, roles: list[Role] | None) -> None:
        may_differ, rank = size == self._ranks.size or self._island is not None, self._ranks.rank
        source = self._island.predecessor(rank, roles) if self._island and roles else rank % size
        self._objects.restore(checkpoint, source, may_differ)
        if self._island:
            self._island.level()

    def _restore_generators(self, checkpoint: Checkpoint, size: int, is_borrowed: bool) -> None:
        rank, names = self._ranks.rank, sorted({*generators.names()} & {*checkpoint.names()})
        generators.restore(states := checkpoint.read(names, rank % size, _no_tensor))
        for name in names:
            if is_borrowed or (rank >= size and checkpoint.differs(name)):
                generators.branch(name, states[name], rank)

    def resume(self) -> None:
        """Undoes what the program has done again since the restore, on its way to its loop."""
        assert self._restored is not None
        (restore_objects, fingerprint, states), self._restored = self._restored, None
        is_same = Snapshot(self._objects.state()).fingerprint() == fingerprint
        if self._ranks.least([is_same]) == [0]:
            restore_objects()
        generators.restore(states)

    def _reached(self) -> int:
        """A step up to which this loop is known to have had a checkpoint."""
        if self._store is None:
            return 0
        training, steps = _recovery.milestone(self._store.comm)
        return max(self._store.safe_step or 0, steps if training == self._identity else 0)

    def _check_nothing_lost(self) -> None:
        if self._store is None:
            return
        milestone, lost = _recovery.milestone(self._store.comm), self._reached()
        if milestone.steps and not lost and not self._life.has_caught_up:
            raise Error(
                f"the job had made {milestone.steps} steps of another loop, and the checkpoints of "
                "this one were lost. If the program skips loops when it resumes, give each a name="
            )
        if lost:
            elsewhere = f"{self._folder.path} has none" if self._folder else "no folder= was given"
            raise Error(
                f"steps 1 to {lost} were lost, and perhaps later ones: the sidecars' checkpoint "
                "lacks a part and its copy, as after the only pod or two at once were lost, and "
                f"{elsewhere}"
            )
        self._life.catch_up()

    def between_steps(self, position: dict[str, Any]) -> bool:
        """Makes what checkpoints are due. Returns true if the world is about to change."""
        step = position["step"]
        if not (self._store or self._folder):
            return False
        # The first shows at once whether the state fits, and gives each part a copy in this world.
        if self._in_memory is None and self._store:
            self._life.catch_up()
            self._save(position, in_memory=True, in_folder=False)
            self._finish_copying()
        elif (every := self._save_every) and step // every > (self._in_memory or 0) // every:
            self._save(position, in_memory=True, in_folder=False)
        if step >= self._next_vote:
            if self._count_votes(position):
                return True
            self._vote(step)
            # Each step for which a finished copy goes unnoticed is one more to make again.
            is_urgent = self._pause == 0 or (self._pause == 1 and self._copying is not None)
            return is_urgent and self._count_votes(position)
        return False

    def _propose_pause(self, step: int, now: float) -> int:
        """No pod can come or go during a pause, so a few quick steps must not make a long one."""
        if self._last_vote is None:
            return 0
        steps = max(step - self._last_vote[0], 1)
        seconds = (now - self._last_vote[1]) / steps + 1e-6
        apart = _ISLANDS_VOTE_SECONDS if self._island else _VOTE_SECONDS
        return 0 if seconds > _LONG_STEP_SECONDS else min(math.ceil(apart / seconds), 2 * steps)

    def _vote(self, step: int) -> None:
        pause = self._propose_pause(step, now := time.monotonic())
        is_full = self._store is not None and self._copying is not None and self._store.is_full()
        has_time = self._store is not None and not self._save_every and now >= self._next_save
        folder_is_due = self._folder is not None and self._folder.is_due()
        self._ballot = self._ranks.vote([is_full, has_time, folder_is_due, pause])
        self._last_vote, self._voted_on = (step, now), self._copying

    def _count_votes(self, position: dict[str, Any]) -> bool:
        ballot, self._ballot = self._ballot, None
        if ballot is None:
            return False
        (is_full, has_time, folder_is_due, self._pause), changes = ballot()
        self._next_vote = position["step"] + max(self._pause, 1)
        if (
            is_full
            and self._store
            and self._copying is not None
            and self._copying == self._voted_on
        ):
            self._store.confirm()
            self._note_safe()
        if not changes:
            in_memory = bool(has_time) and self._copying is None
            self._save(position, in_memory=in_memory, in_folder=bool(folder_is_due))
        return changes

    def _save(self, position: dict[str, Any], *, in_memory: bool, in_folder: bool) -> None:
        step = position["step"]
        store = self._store if in_memory and self._in_memory != step else None
        folder = self._folder if in_folder and self._in_folder != step else None
        if store or folder:
            with _without_collections():
                self._write(position, store, folder)

    def _write(self, position: dict[str, Any], store: Store | None, folder: Folder | None) -> None:
        step = position["step"]
        if store:
            self._finish_copying()
        _confirm_collectives()
        self._ranks.barrier()
        began = time.monotonic()
        world = {"ranks": self._ranks.size} | ({"roles": self._roles} if self._roles else {})
        place = {_POSITION: {**position, **world, "name": self._name}}
        state = self._objects.state() | generators.state() | place
        snapshot = Snapshot(state, stands_alone=bool(store and self._island))
        items = snapshot.share(self._ranks)
        if store:
            store.begin(step, parts.pack(items))
            self._copying = self._in_memory = step
            self._plan_next_save(time.monotonic() - began)
        if folder:
            if store and self._island:
                items = (snapshot := Snapshot(state)).share(self._ranks)
            others = snapshot.other_leaves() if self._ranks.rank == 0 else []
            folder.write(step, items + others, snapshot.paths)
            self._in_folder = step

    def _plan_next_save(self, seconds: float) -> None:
        """One slow checkpoint, as the first ones are, must not leave a long time without any."""
        self._costs.append(seconds if self._costs else seconds / _FIRST_SLOWNESS)
        self._next_save = time.monotonic() + statistics.median_low(self._costs) / _SHARE

    def _finish_copying(self) -> None:
        if self._store and self._copying is not None:
            self._store.finish()
            self._next_milestone = 0
            self._note_safe()

    def _note_safe(self) -> None:
        assert self._store is not None
        assert self._copying is not None
        # A program that replays an earlier loop must not hide how far a later one had come.
        reports = self._ranks.rank == 0 and self._life.has_caught_up
        if reports and (now := time.monotonic()) >= self._next_milestone:
            _recovery.reach(self._store.comm, self._identity, self._copying)
            self._next_milestone = now + _MILESTONE_SECONDS
        self._copying = None

    def finish(self, position: dict[str, Any], again: bool = False) -> None:
        """Makes the checkpoints of this step, and waits for them. `again` replaces any it has."""
        if again:
            self._in_memory = self._in_folder = None
        self._save(position, in_memory=True, in_folder=True)
        self._finish_copying()
        if self._folder:
            self._folder.wait()
            self._ranks.barrier()

    def change_world(self, position: dict[str, Any]) -> NoReturn:
        """Makes a checkpoint that needs no pod that leaves, and lets the launcher end this rank."""
        assert self._store is not None
        store = self._store
        while True:
            self._in_memory = None
            self._save(position, in_memory=True, in_folder=False)
            self._finish_copying()
            leaving = {rank for rank, row in enumerate(store.locate()) if row[2]}
            if leaving == store.leaving:
                break
        # When a job is suspended, its pods are stopped one after another.
        if leaving:
            self.finish(position)
        exits.restart(connect())

    def _wait_for_background(self) -> None:
        """After a `break`, other ranks count on what this one has begun."""
        if self._folder:
            self._folder.wait()
        if self._store and self._copying is not None:
            self._store.is_full(wait=True)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A snapshot's many short-lived objects would bring on a full collection, which is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _confirm_collectives() -> None:
    """A collective that has failed may have left anything in the state."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        # NCCL ends the kernels of a failed collective as if they had succeeded.
        for group in _devices.nccl_groups():
            outcome = group._get_backend(torch.device("cuda")).get_error().name
            if outcome != "SUCCESS":
                raise dist.DistBackendError(f"no checkpoint is made after NCCL's {outcome}")
    _ahead.confirm()
    if failure := _failures.first_unseen() or _ahead.first_failure:
        raise Error(f"no checkpoint is made, because {failure}")


def _no_tensor(*_: Any) -> NoReturn:
    raise UsageError("the checkpoint has a tensor where Loop keeps none")
