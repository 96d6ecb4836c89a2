"""Makes Hugging Face's `Trainer` survive failures, as `paceline.elastic.Loop` does a plain loop.

A callback cannot choose the data or weigh the loss, so this one wraps the methods of its trainer
that subclasses are meant to override. To resume, it gives the trainer a folder that holds nothing
but the step. The trainer then finds its epoch, and the rest comes from Paceline's checkpoint.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from paceline._errors import UsageError
from paceline._loop.data import Place
from paceline._loop.feed import Feed, Options, Stateful, Weight, generators_kept, refuse

__all__ = ["ElasticCallback"]

_IGNORED_LABEL = -100
_LOADING = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "worker_init_fn",
)
# With these, a subclass would choose the samples or scale the gradient.
_OWN_METHODS = "get_train_dataloader", "_get_train_sampler", "get_batch_samples", "training_step"
# The other fields of `TrainerState` follow from the arguments and the world.
_PROGRESS = (
    "best_global_step",
    "best_metric",
    "best_model_checkpoint",
    "epoch",
    "global_step",
    "log_history",
    "num_input_tokens_seen",
    "total_flos",
)


class ElasticCallback(TrainerCallback):  # type: ignore[misc]
    """Keeps checkpoints of `train` in the sidecars' memory, and resumes from them in any world.

    >>> trainer.add_callback(ElasticCallback(trainer))

    `batch_size` is the number of samples in an optimizer step, over all ranks. By default it stays
    what it was in the job's first world. If the loss is a mean over neither samples nor labels,
    `weight(batch)` is the number of items that it is a mean over. `folder`, `save_every` and `name`
    are as for `paceline.elastic.Loop`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        folder: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        weight: Weight | None = None,
        save_every: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise UsageError(f"ElasticCallback takes the Trainer, not {trainer!r}")
        self._options = Options(folder, batch_size, weight, save_every, name)
        self._trainer, self._own_train = trainer, trainer.train
        self._run: _Run | None = None
        self._has_run = False
        trainer.train = self._train

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *a: Any, **k: Any
    ) -> Any:
        trainer = self._trainer
        own = [x for x in trainer.callback_handler.callbacks if isinstance(x, ElasticCallback)]
        if own != [self]:
            raise UsageError("make one ElasticCallback, and give it to trainer.add_callback")
        refuse(
            {
                "resume_from_checkpoint; load the weights before train, and resume with folder=": (
                    resume_from_checkpoint
                ),
                "a search for hyperparameters": trial is not None,
                "a second train; make a new Trainer and a new callback": self._has_run,
            }
        )
        _check_trainer(trainer)
        self._run, self._has_run = _Run(trainer, self._options), True
        try:
            with self._run.in_charge() as folder:
                return self._own_train(folder, None, *a, **k)
        finally:
            self._run = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is None:
            raise UsageError("ElasticCallback was made for another Trainer than this")
        self._run.restore()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            # Neither a run that a callback has stopped, nor the best weights, can be trained on.
            is_over = state.global_step < state.max_steps or args.load_best_model_at_end
            self._run.feed.finish(is_over=is_over)


def _check_trainer(trainer: Trainer) -> None:
    args, dataset, accelerator = trainer.args, trainer.train_dataset, trainer.accelerator
    kind = accelerator.distributed_type.value
    is_known = kind == "NO" or kind.startswith("MULTI_") or accelerator.is_fsdp2
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    splits = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    splits *= getattr(layout, "pp_size", 1) * getattr(layout, "ep_size", 1)
    sampling = args.train_sampling_strategy
    refuse(
        {
            "DeepSpeed; use DDP or FSDP2": trainer.is_deepspeed_enabled,
            f"{kind}; use DDP or FSDP2": not is_known,
            "tensor, pipeline, expert, context or sequence parallelism": splits > 1,
            "several GPUs in one process; start a rank for each": args.n_gpu > 1,
            "an IterableDataset; it needs a length and samples by index": is_stream,
            f"train_sampling_strategy={sampling!r}": sampling not in ("random", "sequential"),
            "auto_find_batch_size": args.auto_find_batch_size,
            "ignore_data_skip": args.ignore_data_skip,
            "split_batches; give batch_size= to the callback": accelerator.split_batches,
            f"the optimizer {args.optim.value}, which steps in the backward pass": (
                "lomo" in args.optim.value or "layerwise" in args.optim.value
            ),
        }
    )
    for name in _OWN_METHODS:
        is_own = getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name)
        refuse({f"a Trainer that overrides {name}": is_own})


class _Run:
    """One call of `train`."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._trainer, args = trainer, trainer.args
        place = Place(args.process_index, args.world_size)
        self.feed = Feed(options, place, args.gradient_accumulation_steps)
        self._is_scaled = trainer.loss_is_scaled_for_ga
        # Whether the loss is a sum divided by `num_items_in_batch`, once that is known.
        self._is_sum = False if self._is_scaled is False else None
        self._is_in_step, self._is_first_epoch, self._index = False, True, 0

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[str | None]:
        """Yields the folder that the trainer is to resume from."""
        trainer, feed = self._trainer, self.feed
        wrappers: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._loader,
            "get_resumed_dataloader": lambda *_: feed,
            "get_total_train_batch_size": lambda *_: feed.global_batch_size,
            "set_initial_training_values": self._plan,
            "get_batch_samples": self._next_step,
            "training_step": self._training_step,
            "compute_loss": self._loss,
            "_load_from_checkpoint": lambda *_: None,
        }
        with contextlib.ExitStack() as stack:
            stack.callback(feed.close)
            for name, wrapper in wrappers.items():
                wrapped = functools.partial(wrapper, getattr(trainer, name))
                stack.enter_context(_replaced(trainer, name, wrapped))
            stack.enter_context(_replaced(trainer, "loss_is_scaled_for_ga", True))
            # This goes before all callbacks, whatever their order.
            handler = trainer.callback_handler
            begin = functools.partial(self._begin_epoch, handler.on_epoch_begin)
            stack.enter_context(_replaced(handler, "on_epoch_begin", begin))
            folder = None
            if feed.resumed:
                stack.enter_context(_replaced(trainer.args, "eval_on_start", False))
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                state = TrainerState(global_step=feed.step)
                for name in "logging_steps", "eval_steps", "save_steps", "train_batch_size":
                    setattr(state, name, getattr(trainer.args, name))
                state.save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
            yield folder

    def _loader(self, original: Callable[[], Any]) -> Feed:
        args = self._trainer.args
        # The trainer's own loader has dropped the columns that the model does not take.
        with _replaced(self._trainer.accelerator, "prepare", lambda loader: loader):
            loader = original()
        order = {
            "shuffle": args.train_sampling_strategy == "random",
            "drop_last": args.dataloader_drop_last,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        loading = {name: getattr(loader, name) for name in _LOADING}
        self.feed.load(loader.dataset, loader.batch_size, order, loading, {})
        self.feed.default_weight = self._count_labels
        return self.feed

    def _plan(self, original: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """The trainer would make one more step of a run that has ended."""
        epochs, *others, steps = original(*arguments)
        resumed = self.feed.resumed
        has_ended = resumed and (resumed.get("is_over") or self.feed.step >= steps)
        return 0 if has_ended else epochs, *others, steps

    def restore(self) -> None:
        trainer = self._trainer
        if self.feed.resumed:
            trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
            trainer.state.stateful_callbacks = TrainerState(
                stateful_callbacks=[*self._stateful(), trainer.control]
            ).stateful_callbacks
        parts = {
            "model": trainer.model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "trainer": Stateful(self._state, self._load_state),
        }
        self.feed.keep(**{name: part for name, part in parts.items() if part is not None})

    def _stateful(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]

    def _state(self) -> dict[str, Any]:
        progress = {name: getattr(self._trainer.state, name) for name in _PROGRESS}
        callbacks: dict[str, list[Any]] = {}
        for callback in self._stateful():
            callbacks.setdefault(type(callback).__name__, []).append(callback.state())
        # As text, a long history is one item of the checkpoint.
        return {"progress": json.dumps(progress, default=float), "callbacks": callbacks}

    def _load_state(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(json.loads(state["progress"]))
        for callback in self._stateful():
            if states := state["callbacks"].get(type(callback).__name__):
                saved = states.pop(0)
                given = {k: x for k, x in saved.get("args", {}).items() if hasattr(callback, k)}
                for name, value in {**given, **saved.get("attributes", {})}.items():
                    setattr(callback, name, value)

    def _begin_epoch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        epoch, in_epoch = divmod(self.feed.step, self.feed.steps_in_epoch)
        refuse({"a callback that ends an epoch early": in_epoch and not self._is_first_epoch})
        self._is_first_epoch = False
        self.feed.set_epoch(epoch)
        return original(*arguments)

    def _count_labels(self, batch: Any) -> Any:
        """Cross entropy is a mean over the labels that are not ignored."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        if "shift_labels" in batch:
            labels = batch["shift_labels"]
        elif getattr(self._trainer, "_loss_shifts_labels", False):
            labels = labels[..., 1:]
        return labels.ne(_IGNORED_LABEL).sum()

    def _on_own_rank(self) -> contextlib.AbstractContextManager[Any]:
        """The trainer would count the labels of stand-ins."""
        return _replaced(self._trainer.args, "average_tokens_across_devices", False)

    def _next_step(
        self, original: Callable[..., Any], batches: Iterator[Any], count: int, device: Any
    ) -> tuple[list[Any], Any]:
        feed, self._index = self.feed, 0
        with self._on_own_rank():
            micro_batches, items = original(batches, count, device)
            if items is None or self._is_sum is False:
                return micro_batches, None
            real = [x for x, samples in zip(micro_batches, feed.samples, strict=True) if samples]
            own = original(iter(real), len(real), device)[1] if real else 0
        return micro_batches, torch.full_like(items, feed.total(float(own)))

    def _training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, items: Any
    ) -> Any:
        with self._on_own_rank():
            if self._is_sum is None:
                self._is_sum = items is not None and self._divides_by_items(model, inputs, items)
                refuse(
                    {
                        "loss_is_scaled_for_ga, for a loss that ignores num_items_in_batch": (
                            self._is_scaled and not self._is_sum
                        )
                    }
                )
            self._is_in_step = True
            try:
                return original(model, inputs, items if self._is_sum else None)
            finally:
                self._is_in_step, self._index = False, self._index + 1
                self.feed.after_backward()

    def _divides_by_items(self, model: Any, inputs: Any, items: torch.Tensor) -> bool:
        """Many models accept `num_items_in_batch` and ignore it, so this tries two values."""
        trainer, losses = self._trainer, []
        modes = {module: module.training for module in model.modules()}
        model.eval()
        for count in 1, 2:
            with generators_kept(), torch.no_grad(), trainer.compute_loss_context_manager():
                batch = trainer._prepare_inputs(copy.copy(inputs))
                given = torch.full_like(items, count)
                losses.append(float(trainer.compute_loss(model, batch, num_items_in_batch=given)))
        for module, mode in modes.items():
            module.training = mode
        is_halved = abs(losses[0] - 2 * losses[1]) < abs(losses[0] - losses[1])
        is_same = losses[0] == losses[1] != 0
        # A loss of 0 or NaN shows nothing. If all ranks have one, the trainer is believed.
        none_halved, none_same = self.feed.ranks.least([not is_halved, not is_same])
        return bool(none_same or not none_halved)

    def _loss(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._is_in_step:
            return original(*arguments, **options)
        self._is_in_step = False
        loss, feed = original(*arguments, **options), self.feed
        factor = feed.factor(self._index)
        if self._is_sum:
            factor = feed.place.size if feed.samples[self._index] else 0
        if factor == 0:
            feed.discard_gradient(loss)
            loss = loss.nan_to_num()
        return loss * factor


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = {key: x for key, x in vars(owner).items() if key == name}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(own)
