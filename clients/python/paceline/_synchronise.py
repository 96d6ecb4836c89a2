"""Gives all ranks of a world the best state that any of them has."""

from __future__ import annotations

import enum
import zlib
from typing import NamedTuple

import numpy as np

from paceline import _state
from paceline._communicator import Communicator
from paceline._errors import MismatchError, name_ranks
from paceline._recovery import Milestone, Recovery, milestone
from paceline._state import State

_NEVER = np.iinfo(np.int64).max


class Source(enum.IntEnum):
    """Where a rank's state comes from. Between equal steps, the highest is preferred."""

    INTERRUPTED = 0
    """A step whose body was left early, so it may be torn."""
    INITIAL = 1
    CHECKPOINT = 2
    SAVE = 3
    TRAINING = 4


class _Claim(NamedTuple):
    step: int
    source: int
    until: int
    checksum: int
    has_checkpoint: int
    has_caught_up: int
    milestone_training: int
    milestone_steps: int


class Outcome(NamedTuple):
    step: int
    """The step that all ranks are now at."""
    replaying: list[int]
    """The ranks that are in a loop which the job has finished, as after a restart."""


def synchronise(
    comm: Communicator,
    state: State,
    recovery: Recovery,
    step: int,
    source: Source,
    until: int | None,
    has_checkpoint: bool,
) -> Outcome:
    end = _NEVER if until is None else max(0, min(until, _NEVER))
    layout = zlib.crc32(repr(state.layout()).encode())
    label = f"{recovery.title}, of names, types and shapes with CRC {layout:08x}"
    checksum = _state.checksum(state, step) if source == Source.INTERRUPTED else 0
    caught_up = recovery.life.has_caught_up
    own = _Claim(step, source, end, checksum, has_checkpoint, caught_up, *milestone(comm))
    claims = [_Claim(*row) for row in comm.allgather(np.array([own]), label=label).tolist()]
    best = claims[root := _choose(claims)]

    if any(claim.has_caught_up for claim in claims):
        recovery.life.catch_up()
    else:
        recovery.check_start(
            Milestone(claims[0].milestone_training, claims[0].milestone_steps),
            None if best.source == Source.INITIAL else best.step,
            any(claim.has_checkpoint for claim in claims),
        )
    is_only_saved = all(claim.source != Source.TRAINING for claim in claims)
    if best.source == Source.SAVE and is_only_saved:
        state.check_complete()

    # Only states that the loop has made are known to be the same.
    same = best.source >= Source.SAVE
    behind = [
        rank != root and not (same and _position(claim) == _position(best))
        for rank, claim in enumerate(claims)
    ]
    if any(behind):
        takes_part = comm.rank == root or behind[comm.rank]
        if group := comm.split(0 if takes_part else None, key=comm.rank != root):
            with group:
                # Into a copy: a rank that lost its own state halfway could not pass it on.
                given = _state.pack(state, step) if comm.rank == root else None
                packed = group.broadcast(given, label="state")
            if comm.rank != root:
                _state.unpack(state, packed)
    return Outcome(best.step, [rank for rank, claim in enumerate(claims) if _replays(claim, best)])


def _position(claim: _Claim) -> tuple[int, int, int]:
    """At the step where one loop ends and the next begins, the program may change the state."""
    return claim.step, claim.source, claim.until


def _replays(claim: _Claim, best: _Claim) -> bool:
    if best.source == Source.SAVE:
        return claim.until < best.step
    has_trained = best.source in (Source.TRAINING, Source.INTERRUPTED)
    return has_trained and claim.until <= best.step and claim.until < best.until


def _choose(claims: list[_Claim]) -> int:
    """The rank that is furthest on, among those whose state is known to be whole."""
    ranks = range(len(claims))
    if whole := [rank for rank in ranks if claims[rank].source >= Source.CHECKPOINT]:
        return max(whole, key=lambda rank: _position(claims[rank]))
    if not (doubted := [rank for rank in ranks if claims[rank].source == Source.INTERRUPTED]):
        return 0
    # Several ranks that stopped with the same state have most likely left by `break`.
    if len(doubted) > 1 and len({claims[rank].checksum for rank in doubted}) == 1:
        return doubted[0]
    raise MismatchError(
        f"{name_ranks(doubted)} left the loop's body early in step {claims[doubted[0]].step - 1}, "
        "and no rank is left whose state is known to be whole",
        doubted,
    )
