"""Storage for `torch.distributed.checkpoint` in the memory of a job's sidecars.

>>> dcp.save(state, storage_writer=paceline.checkpoint.MemoryWriter(step=step))

>>> reader = paceline.checkpoint.MemoryReader()
>>> if reader.step is not None:
...     dcp.load(state, storage_reader=reader)

A checkpoint outlives the ranks' processes and the loss of any one pod. All of the job's ranks must
make each writer and reader, and use it once.
"""

from __future__ import annotations

from paceline import _arguments
from paceline._checkpoint.memory import Reader, Writer
from paceline._checkpoint.store import Store
from paceline._errors import Error, UsageError
from paceline._loop.ranks import job

__all__ = ["MemoryReader", "MemoryWriter"]


def _store(name: str) -> Store:
    name = _arguments.title(name)
    if (comm := job()) is None:
        raise UsageError("checkpoints in memory need a job; start it with `paceline run`")
    return Store(comm, f"storage/{name}")


class MemoryWriter(Writer):
    """Replaces the checkpoint of this name, once the new one is safe. `step` is kept with it."""

    def __init__(self, name: str = "default", *, step: int = 0) -> None:
        step = _arguments.at_least(0, "step", step)
        super().__init__(_store(name), step)


class MemoryReader(Reader):
    """Reads the newest whole checkpoint of this name, in a world of any size."""

    step: int | None
    """What its writer was given, or `None` if the sidecars hold no checkpoint."""

    def __init__(self, name: str = "default") -> None:
        super().__init__(store := _store(name))
        store.find()
        if store.found is None and store.safe_step is not None:
            raise Error(
                f"the checkpoint {name!r} of step {store.safe_step} was lost: "
                "a part of it and that part's copy are both gone"
            )
        self.step = store.found.step if store.found else None
