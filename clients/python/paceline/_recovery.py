"""What an elastic loop keeps outside its process: saves, and how far the job has come.

Saves are in the pod's sidecar. The job's *milestone* goes on from there to the coordinator, so it
outlives all pods. It is how a job that has lost every copy of its state knows that it had one.
"""

from __future__ import annotations

import contextlib
import logging
import os
import zlib
from typing import NamedTuple

import numpy as np

from paceline import _state
from paceline._communicator import Communicator
from paceline._errors import Error, UsageError
from paceline._state import Bytes, State

_log = logging.getLogger("paceline.elastic")

# The sidecar passes an `int64[2]` under this key on, and puts the job's there in each epoch.
_MILESTONE_KEY = "paceline.milestone/1"
# The restart count, the number of unnamed trainings since that restart, and 1 if any training has
# caught up with the milestone since then.
_LIFE_KEY = "paceline.elastic.life/1"
# Followed by a training's name. It holds the restart count at which that name was last used.
_NAME_KEY = "paceline.elastic.name/1/"


class Milestone(NamedTuple):
    training: int
    steps: int


def milestone(comm: Communicator) -> Milestone:
    record = comm.load(_MILESTONE_KEY)
    return Milestone(0, 0) if record is None else Milestone(*record.tolist())


def reach(comm: Communicator, training: int, steps: int) -> None:
    comm.save(_MILESTONE_KEY, np.array([training, steps], np.int64))


class _Life:
    """A rank from one restart to the next. It may run several programs, one after the other."""

    def __init__(self, comm: Communicator) -> None:
        # The program may close its own communicator.
        self._comm, self._process = Communicator(comm._open()), os.getpid()
        self._restarts = int(os.environ.get("PACELINE_START_COUNT") or 0)
        self._trainings, self.has_caught_up = 0, False

    def refresh(self) -> None:
        """Learns what the rank's other processes have done."""
        record = self._comm.load(_LIFE_KEY)
        if record is not None and record[0] == self._restarts:
            self._trainings = max(self._trainings, int(record[1]))
            self.has_caught_up |= bool(record[2])

    def identify(self, name: str | None) -> int:
        """A number for a new training: its name's or, without one, its position."""
        if name is not None:
            return 1 << 32 | zlib.crc32(name.encode())
        self._trainings += 1
        self._store()
        return self._trainings

    def take_name(self, name: str) -> None:
        if self._comm.load(_NAME_KEY + name) == self._restarts:
            raise UsageError(
                f"an earlier training of this job was called {name!r} too, and this one would "
                "take its save; give each a name of its own"
            )
        self._save(_NAME_KEY + name, self._restarts)

    def catch_up(self) -> None:
        if not self.has_caught_up:
            self.has_caught_up = True
            self._store()

    def _store(self) -> None:
        self._save(_LIFE_KEY, [self._restarts, self._trainings, self.has_caught_up])

    def _save(self, key: str, record: int | list[int]) -> None:
        # A job may allow no saves at all. Then there is none to take by mistake either.
        with contextlib.suppress(UsageError):
            self._comm.save(key, np.array(record))


_life: _Life | None = None


def life_of(comm: Communicator) -> _Life:
    global _life
    if _life is None or _life._process != os.getpid():
        _life = _Life(comm)
    _life.refresh()
    return _life


class Recovery:
    """The saves and the milestones of one training."""

    def __init__(
        self, comm: Communicator, state: State, name: str | None, save_every: int | None
    ) -> None:
        self.life, self._state, self._save_every = life_of(comm), state, save_every
        self.identity = self.life.identify(name)
        if name is None:
            self.title, self._key = f"training {self.identity}", f"{state.format}/{self.identity}"
        else:
            self.title, self._key = f"training {name!r}", f"{state.format}/named/{name}"
        self._is_known_by_position = name is None and save_every is None
        restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        if name is not None and (restarts or save_every is not None):
            self.life.take_name(name)
        # Only a restarted rank can use a save, and one in each pod serves them all.
        self._saves = save_every is not None or (restarts and comm.local_rank == 0)
        self._has_saved, self._next_milestone, self._milestone_epoch = False, 0, 0

    def load(self, comm: Communicator, has_checkpoint: bool) -> Bytes | None:
        packed: Bytes | None = comm.load(self._key) if self._saves else None
        training, steps = milestone(comm)
        # A program that skips what it has finished gives its first training another's number.
        if packed is not None and self._is_known_by_position and training not in (0, self.identity):
            if has_checkpoint or self.life.has_caught_up:
                return None
            raise UsageError(
                f"before this restart the job had made {steps} steps of another training, so "
                f"nothing shows which save is this one's; give each Training a name= of its own"
            )
        return packed

    def is_scheduled(self, step: int) -> bool:
        return self._save_every is not None and step % self._save_every == 0

    def would_save(self, step: int, is_last: bool) -> bool:
        """Whether a save follows if the states are compared after this step."""
        is_free = self._save_every is None or not self._has_saved
        return self._saves and (is_free or is_last or self.is_scheduled(step))

    def save(self, comm: Communicator, step: int) -> None:
        try:
            comm.save(self._key, _state.pack(self._state, step))
        except UsageError as error:
            if self._save_every is not None:
                raise
            self._saves = False
            _log.warning("paceline: this job will fail if all ranks restart at once: %s", error)
        self._has_saved = True

    def pass_step(self, comm: Communicator, step: int) -> None:
        """Milestones lie ever further apart, so a long job sends a few hundred of them. Each epoch
        has one too, which shows the coordinator that the job is in no crash loop."""
        is_due = step >= self._next_milestone or comm.epoch != self._milestone_epoch
        if comm.rank == 0 and is_due and step > 0:
            reach(comm, self.identity, step)
            self._next_milestone, self._milestone_epoch = step + 1 + step // 64, comm.epoch

    def check_start(self, milestone: Milestone, step: int | None, has_checkpoint: bool) -> None:
        """No running rank is left from before. `step` is that of the best state, if any."""
        is_own = milestone.training == self.identity
        if milestone.steps and step is None:
            raise Error(
                f"at least {milestone.steps} steps of training were lost: no rank has the state or "
                "a save of it, as after all pods were replaced. Load a checkpoint and pass its "
                "step to Training as step=, or pass step=0 to begin again"
            )
        if is_own and step is not None:
            known = max(step, milestone.steps)
            _log.warning("paceline: resuming at step %d; the job had reached %d", step, known)
        if is_own or has_checkpoint or not milestone.steps:
            self.life.catch_up()
