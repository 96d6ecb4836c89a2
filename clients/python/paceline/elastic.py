"""Makes a data-parallel training loop survive pods that fail, leave and join.

>>> training = paceline.elastic.Training([weights, velocity])
>>> for gradient in training.steps(compute_gradient, until=10_000):
...     update(weights, velocity, gradient)

A step has two halves. `compute` makes the step's calls and leaves the state alone, so it can be
tried again. The loop's body changes the state and makes no call, and runs only once all ranks have
computed. So a rank that gets to the end of the body holds the whole state of some step.

After each body the ranks make a `Comparison`. `_synchronise` hands the state to ranks that lack
it, and `_recovery` keeps what must outlive the processes.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from paceline import _arguments, _failures, _state
from paceline._batches import Batches
from paceline._communicator import Communicator, connect
from paceline._comparison import Budget, Comparison, Finding
from paceline._errors import Error, PeerLostError, StallError, UsageError
from paceline._recovery import Recovery
from paceline._state import Arrays, Bytes, State
from paceline._synchronise import Source, synchronise

if TYPE_CHECKING:
    from paceline._loop.loop import Loop

__all__ = ["Batches", "DataParallel", "Loop", "Training"]

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LOSSES = PeerLostError, StallError


def __getattr__(name: str) -> Any:
    """`Loop` needs torch, which the rest of this module does not."""
    if name != "Loop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from paceline._loop.loop import Loop

    return Loop


def _check_functions(compute: Any, accept: Any) -> None:
    if not callable(compute) or not (accept is None or callable(accept)):
        raise UsageError(f"compute and accept must be functions, not {compute!r} and {accept!r}")


class Training:
    """Keeps `state`, arrays that are the same on all ranks, whole through changes of the world.

    `state` is a list or a mapping of arrays, which must be changed in place. At the start all ranks
    get those of rank 0. If the program has filled them from a checkpoint, `step` is that one's.

    The ranks compare their states, and the sidecar keeps a copy for a restart, as often as costs
    about 2% of the time. `save_every` saves every so many steps instead, and `check=False` allows
    states that differ. `name` tells the saves of a program's several trainings apart. After
    `attempts` losses in a row with no step, the last is raised.
    """

    def __init__(
        self,
        state: Iterable[Any] | Mapping[Any, Any],
        comm: Communicator | None = None,
        *,
        step: int | None = None,
        name: str | None = None,
        save_every: int | None = None,
        attempts: int = 20,
        check: bool = True,
    ) -> None:
        arrays = Arrays(state)
        arrays.check_writable()
        self._begin(arrays, comm, step, name, save_every, attempts, check)

    def _begin(
        self,
        state: State,
        comm: Communicator | None,
        step: int | None,
        name: str | None,
        save_every: int | None,
        attempts: int,
        check: bool,
    ) -> None:
        step = None if step is None else _arguments.at_least(0, "step", step)
        save_every = (
            None if save_every is None else _arguments.at_least(1, "save_every", save_every)
        )
        self._attempts = _arguments.at_least(1, "attempts", attempts)
        self._checks = _arguments.truth("check", check)
        name = None if name is None else _arguments.title(name)
        if comm is not None and not (isinstance(comm, Communicator) and comm._is_world):
            raise UsageError(f"comm must be what connect() or regroup() gave, not {comm!r}")
        self._state, self._comm = state, comm or connect()
        self._recovery, self._budget = Recovery(self._comm, state, name, save_every), Budget()
        # The group for comparisons. Without one, the ranks have yet to synchronise.
        self._peers: Communicator | None = None
        self._comparison: Comparison | None = None
        # Steps after which states are compared, and whether the pending comparison is of one.
        self._due: set[int] = set()
        self._is_due = False
        # Stands for the step that has been yielded, while its body runs.
        self._body: object | None = None
        self._step, self._has_checkpoint = step or 0, step is not None
        self._source = Source.CHECKPOINT if self._has_checkpoint else Source.INITIAL
        self._load()

    def _load(self) -> bool:
        """Takes both state and step from the sidecar's save, unless that is behind."""
        packed = self._recovery.load(self._comm, self._has_checkpoint)
        if packed is None or _state.step_of(packed) < self._step:
            return False
        self._step, self._source = _state.unpack(self._state, packed), Source.SAVE
        return True

    @property
    def comm(self) -> Communicator:
        """The current world. Its `rank` and `size` can change from one step to the next."""
        self._confirm_break()
        return self._comm

    @property
    def step(self) -> int:
        """The number of steps that the state has behind it."""
        self._confirm_break()
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        """Says that the program has filled the state from its checkpoint of this step."""
        before, self._step = self._step, _arguments.at_least(0, "step", step)
        self._has_checkpoint = True
        if self._source == Source.INITIAL:
            self._source = Source.CHECKPOINT
        elif self._source == Source.SAVE and not self._load():
            self._step = before
            raise UsageError(
                f"Training has loaded a save of step {before}, perhaps over the checkpoint of step "
                f"{step}; load the checkpoint first, and pass its step to Training as step="
            )

    def steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None = None,
        *,
        accept: Callable[[T], bool] | None = None,
    ) -> Iterator[T]:
        """Yields `compute(comm, step)` for each step below `until`, once all ranks have it.

        If `accept` refuses the result on any rank, as for a gradient that overflowed, all ranks
        skip that step. A step counts once it is yielded. A rank whose body then raises, and which
        calls `steps` again, takes the state of a rank whose body did not.
        """
        _check_functions(compute, accept)
        return _Loop(self, self._steps(compute, until, accept))

    def _steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None,
        accept: Callable[[T], bool] | None,
    ) -> Generator[T, None, None]:
        until = _arguments.optional("until", until)
        self._interrupt(self._body)
        while done := self._retry(lambda: self._attempt(compute, until, accept), until):
            result, accepted = done
            body = self._body = object()
            _in_a_body[self] = until
            try:
                if accepted:
                    yield result
            except BaseException:
                # A generator cannot tell `break` from an exception in the loop's body.
                self._interrupt(body)
                raise
            if self._body is body:
                self._end_body()

    def _interrupt(self, body: object | None) -> None:
        if body is not None and body is self._body:
            self._source = Source.INTERRUPTED
            # Nothing that is raised here reaches the program. Its next call will fail as well.
            with contextlib.suppress(Error):
                self._end_body()

    def _end_body(self) -> None:
        self._body, self._step = None, self._step + 1
        self._compare(self._step == _in_a_body.pop(self, None))

    def _compare(self, is_last: bool) -> None:
        assert self._peers is not None
        step, interrupted = self._step, self._source == Source.INTERRUPTED
        self._is_due = is_last or step in self._due or self._recovery.is_scheduled(step)
        self._due.discard(step)
        checksum = None
        if self._checks and (self._is_due or interrupted):
            with self._budget.spending("checksum"):
                checksum = _state.checksum(self._state, step)
        saves = self._is_due and self._recovery.would_save(step, is_last)
        has_time = self._budget.has_time(after="save" if saves else None)
        self._comparison = Comparison(
            self._peers, step, checksum, interrupted=interrupted, has_time=has_time
        )

    def _confirm_break(self) -> None:
        """Raises a mismatch as soon as a program that has left the loop looks at it again."""
        if self._source == Source.INTERRUPTED and self._comparison:
            with contextlib.suppress(*_LOSSES):
                self._finding(self._comparison, will_repair=False)

    def _finding(self, comparison: Comparison, will_repair: bool = True) -> Finding:
        finding = comparison.wait(will_repair)
        if not finding.needs_repair:
            self._source = Source.TRAINING
        return finding

    def _conclude_comparison(self, is_last: bool) -> bool:
        """Returns false if some rank must take another's state first."""
        comparison, self._comparison = self._comparison, None
        if comparison is None:
            return True
        # Only a comparison that is due is waited for before the next step is computed.
        with self._budget.spending("wait") if self._is_due else contextlib.nullcontext():
            finding = self._finding(comparison)
        if finding.needs_repair:
            self._peers = None
            return False
        if finding.all_have_time:
            self._due.add(self._step + 1)
        # A restart from the step after a `break` would run past it.
        may_save = self._is_due and not finding.any_interrupted
        if may_save and self._recovery.would_save(self._step, is_last):
            with self._budget.spending("save"):
                self._recovery.save(self._comm, self._step)
        self._recovery.pass_step(self._comm, self._step)
        return True

    def _synchronise(self, until: int | None) -> bool:
        """Returns false if the job has finished this loop, and is in a later one.

        A restarted program does again all that it did to the state before and between its loops.
        The state that it resumes already holds those changes, so it is taken anew in each loop.
        """
        comm = self._comm
        if self._source in (Source.INITIAL, Source.SAVE):
            self._load()
        while True:
            self._step, replaying = synchronise(
                comm,
                self._state,
                self._recovery,
                self._step,
                self._source,
                until,
                self._has_checkpoint,
            )
            if comm.rank in replaying:
                self._source = Source.INITIAL
                return False
            self._source = Source.TRAINING
            if not replaying:
                break
        self._peers = comm.split(0, label="comparisons")
        # State that was left out, such as an optimizer's, mostly shows within two steps.
        self._due = {self._step + 2, 1}
        return True

    def _attempt(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None,
        accept: Callable[[T], bool] | None,
    ) -> tuple[T, bool] | None:
        while True:
            if self._peers is None and not self._synchronise(until):
                return None
            is_over = until is not None and self._step >= until
            if is_over and self._comparison is None:
                self._compare(is_last=True)
            if (self._is_due or is_over) and not self._conclude_comparison(is_over):
                continue
            if is_over:
                # A rank whose last agree failed still needs the final state from the others.
                self._comm.barrier(label="the end of training")
                return None
            result = compute(self._comm, self._step)
            if self._conclude_comparison(is_last=False):
                vote = accept is None or _arguments.truth("the result of accept", accept(result))
                return result, self._comm.agree(vote, label=f"step {self._step}")

    def _retry(self, attempt: Callable[[], T], until: int | None) -> T | None:
        regroups = self._comm.joiners > 0 and (until is None or self._step < until)
        for losses in itertools.count(1):
            try:
                if regroups:
                    with contextlib.suppress(*_LOSSES):
                        self._conclude_comparison(is_last=False)
                    self._comm, self._peers = self._comm.regroup(), None
                    regroups = False
                return attempt()
            except _LOSSES as error:
                # There is no next epoch. After a timeout there may be, without the ranks it names.
                is_final = regroups and isinstance(error, PeerLostError)
                is_over = until is not None and self._step >= until
                if is_final and is_over and self._source == Source.TRAINING:
                    break  # The others have passed the last barrier and gone.
                if is_final or losses >= self._attempts:
                    raise
                _log.warning("paceline: regrouping in step %d: %s", self._step, error)
                regroups = True
        return None


class _Loop(Iterator[T]):
    """It notices the end of a `for` statement even if something, such as tqdm, holds it."""

    def __init__(self, training: Training, results: Generator[T, None, None]) -> None:
        self._training, self._results = training, results

    def __next__(self) -> T:
        return next(self._results)

    def __iter__(self) -> Iterator[T]:
        for result in self._results:
            body = self._training._body
            try:
                yield result
            except BaseException:
                self._training._interrupt(body)
                raise

    def close(self) -> None:
        self._results.close()


# With the step at which each loop ends. A program may keep a loop that it has left until it exits.
_in_a_body: weakref.WeakKeyDictionary[Training, int | None] = weakref.WeakKeyDictionary()


def _interrupt_all() -> None:
    for training in list(_in_a_body):
        training._interrupt(training._body)


_failures.before_exit(_interrupt_all)


class DataParallel(Training):
    """`Training` for a torch model, in place of `DistributedDataParallel`.

    `others` are its optimizer and whatever else has a `state_dict`, such as a scheduler.
    `reduction` says whether a rank's loss is the mean or the sum over its share of the batch.
    With `compress`, gradients cross the network as "int8" or "bfloat16", with error feedback.

    >>> training = paceline.elastic.DataParallel(model, optimizer)
    >>> for loss in training.steps(forward_and_backward, until=10_000):
    ...     optimizer.step()
    """

    def __init__(
        self,
        model: Any,
        *others: Any,
        comm: Communicator | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        compress: str | None = None,
        step: int | None = None,
        name: str | None = None,
        save_every: int | None = None,
        attempts: int = 20,
        check: bool = True,
    ) -> None:
        from paceline._torch.replica import Replica
        from paceline._torch.shares import Shares

        compress = None if compress is None else _arguments.compression(compress)
        self._replica = Replica(model, others, compress)
        self._shares = Shares(model, reduction)
        self._begin(self._replica, comm, step, name, save_every, attempts, check)

    def weigh(self, weight: float) -> None:
        """In `compute`, says how many items, such as tokens, this rank's loss is the mean of.

        Without it, a rank weighs as much as the first dimension of the model's inputs. The weights
        of several calls in one step are added.
        """
        self._shares.give(weight)

    def steps(
        self,
        compute: Callable[[Communicator, int], T],
        until: int | None = None,
        *,
        accept: Callable[[T], bool] | None = None,
    ) -> Iterator[T]:
        """As `Training.steps`, where `compute` runs this rank's forward and backward passes.

        It starts with no gradients. When the loop's body runs, they are those of the whole batch,
        and the buffers are those of the first rank that had a share of it.
        """
        _check_functions(compute, accept)
        replica, shares = self._replica, self._shares

        def attempt(comm: Communicator, step: int) -> tuple[T, Bytes]:
            # A forward pass changes buffers, which must wait until the step is agreed.
            before = replica.buffers()
            try:
                replica.clear_gradients()
                with shares.watching():
                    result = compute(comm, step)
                after = replica.buffers()
            finally:
                replica.set_buffers(before)
            factors = shares.factors(comm, replica.has_gradients())
            replica.reduce_gradients(comm, factors[comm.rank], shares.reduction)
            if after.size:
                after = comm.broadcast(after, root=int((factors > 0).argmax()), label="buffers")
            return result, after

        def accepts(attempted: tuple[T, Bytes]) -> bool:
            return accept is None or accept(attempted[0])

        def results() -> Generator[T, None, None]:
            with contextlib.closing(self._steps(attempt, until, accepts)) as attempts:
                for result, buffers in attempts:
                    replica.set_buffers(buffers)
                    yield result

        return _Loop(self, results())
