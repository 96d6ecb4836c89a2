"""Makes a Lightning `Trainer` survive failures, as `paceline.elastic.Loop` does a plain loop.

The callback puts a `Feed` in place of the training loader, and weighs each loss. It restores
Lightning's counters itself. Lightning's own way to resume in the middle of an epoch leaves out
that epoch's step of `ReduceLROnPlateau`.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, strategies
from torch.utils import data

from paceline import _arguments
from paceline._errors import UsageError
from paceline._loop.data import Place
from paceline._loop.feed import Feed, Options, Stateful, Weight, refuse

__all__ = ["ElasticCallback"]

_LOADING = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
# These change the batches, or which parameters, optimizers and schedulers there are.
_RESHAPING_CALLBACKS = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
)


class ElasticCallback(Callback):
    """Keeps checkpoints of `fit` in the sidecars' memory, and resumes from them in any world.

    >>> trainer = lightning.Trainer(strategy="ddp", callbacks=[ElasticCallback()])

    `batch_size` is the number of samples in an optimizer step, over all ranks. By default it stays
    what it was in the job's first world. `seed` decides the order of a loader that shuffles. If the
    loss is not a mean over samples, `weight(batch)` is the number of items that it is a mean over.
    `folder`, `save_every` and `name` are as for `paceline.elastic.Loop`.
    """

    def __init__(
        self,
        *,
        folder: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        weight: Weight | None = None,
        save_every: int | None = None,
        name: str | None = None,
    ) -> None:
        self._options = Options(folder, batch_size, weight, save_every, name)
        self._seed = None if seed is None else _arguments.at_least(0, "seed", seed)
        self._run: _Run | None = None
        self._has_run = False
        if _is_launched():
            # Lightning compares num_nodes with the world before it calls any callback.
            TorchElasticEnvironment.validate_settings = _validate_devices  # type: ignore[method-assign]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _is_launched() and isinstance(trainer.strategy, strategies.DDPStrategy):
            trainer.strategy.num_nodes = trainer.world_size // trainer.num_devices
        if stage == "fit":
            refuse({"a second fit; make a new Trainer and a new callback": self._has_run})
            _check_trainer(trainer, pl_module)
            self._run, self._has_run = _Run(trainer, self._options, self._seed), True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.restore()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        if self._run:
            feed = self._run.feed
            # Lightning has divided the loss by the number of micro-batches.
            factor = feed.factor(trainer.fit_loop.batch_idx % feed.accumulation) * feed.accumulation
            if factor != 1:
                loss.register_hook(lambda gradient: gradient * factor)  # type: ignore[no-untyped-call]
            if factor == 0:
                feed.discard_gradient(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.feed.after_backward()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.finish()
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _close(self) -> None:
        if self._run:
            self._run.close()
        self._run = None


def _is_launched() -> bool:
    return os.environ.get("TORCHELASTIC_RUN_ID") == "paceline"


def _validate_devices(self: TorchElasticEnvironment, num_devices: int, num_nodes: int) -> None:
    if num_devices != (ranks := int(os.environ["LOCAL_WORLD_SIZE"])):
        raise UsageError(f"the Trainer has devices={num_devices}, but each pod has {ranks} ranks")


def _check_trainer(trainer: Any, module: LightningModule) -> None:
    strategy = trainer.strategy
    is_known = type(strategy).__name__ != "DeepSpeedStrategy" and isinstance(
        strategy,
        strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.ModelParallelStrategy,
    )
    is_alone = _is_launched() and int(os.environ["WORLD_SIZE"]) > trainer.world_size
    spawns = getattr(strategy, "_start_method", "popen") != "popen"
    takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
    own = [callback for callback in trainer.callbacks if isinstance(callback, ElasticCallback)]
    refuse(
        {
            f'{type(strategy).__name__}; use "ddp", or ModelParallelStrategy for FSDP2': (
                not is_known or strategy.root_device.type == "xla"
            ),
            'a strategy for one device in a job of several ranks; set strategy="ddp"': is_alone,
            'a strategy that spawns or forks its ranks; set strategy="ddp"': spawns,
            "manual optimization; use paceline.elastic.Loop": not module.automatic_optimization,
            "a training_step that takes dataloader_iter": takes_iterator,
            "overfit_batches": trainer.overfit_batches,
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "a second ElasticCallback": len(own) > 1,
        }
    )
    for callback in trainer.callbacks:
        refuse({type(callback).__name__: isinstance(callback, _RESHAPING_CALLBACKS)})


def _order_of(loader: Any, seed: int | None) -> dict[str, Any]:
    name = type(loader).__name__
    refuse({f"a {name} of training data; give one DataLoader": type(loader) is not data.DataLoader})
    sampler, usual_seed = loader.sampler, int(os.environ.get("PL_GLOBAL_SEED", "0"))
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    refuse(
        {
            "an IterableDataset; it needs a length and samples by index": is_stream,
            "a DataLoader that has no batch_size, or a batch_sampler": loader.batch_size is None,
        }
    )
    if type(sampler) is data.DistributedSampler:
        shuffle, usual_seed = sampler.shuffle, sampler.seed
        is_usual = len(sampler.dataset) == len(loader.dataset)  # type: ignore[arg-type]
    else:
        shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        is_known = shuffle or type(sampler) is data.SequentialSampler
        is_usual = is_known and len(sampler) == len(loader.dataset)
    refuse({f"this {type(sampler).__name__}; use the DataLoader's shuffle=": not is_usual})
    seed = usual_seed if seed is None else seed
    return {"shuffle": shuffle, "drop_last": loader.drop_last, "seed": seed if shuffle else 0}


class _Run:
    """One call of `fit`. `Trainer` does not declare the types of many public attributes."""

    def __init__(self, trainer: Any, options: Options, seed: int | None) -> None:
        self._trainer, self._seed = trainer, seed
        shares = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        place = Place(shares["rank"], shares["num_replicas"])
        self.feed = Feed(options, place, trainer.accumulate_grad_batches)
        self.feed.before_step = self._before_step
        self._is_first_step = True
        # Lightning has no hook for this, and the module may not be able to make its loader yet.
        self._source = trainer.fit_loop._data_source
        self._own_loader, self._source.dataloader = self._source.dataloader, self._loader
        trainer.fit_loop._combined_loader = None

    def close(self) -> None:
        del self._source.dataloader
        self.feed.close()

    def _loader(self) -> Feed:
        loader = self._own_loader()
        order = _order_of(loader, self._seed)
        loading = {name: getattr(loader, name) for name in _LOADING}
        # Lightning's counters are in micro-batches.
        fixed = {"accumulate_grad_batches": self.feed.accumulation}
        self.feed.load(loader.dataset, loader.batch_size, order, loading, fixed)
        return self.feed

    def _optimized(self) -> dict[str, Any]:
        optimizers, configs = self._trainer.optimizers, self._trainer.lr_scheduler_configs
        parts: dict[str, Any] = {"optimizer": optimizers[0]}
        return parts | {f"scheduler{n or ''}": x.scheduler for n, x in enumerate(configs)}

    def _shape(self) -> list[Any]:
        groups = [len(group["params"]) for group in self._trainer.optimizers[0].param_groups]
        return [*map(id, self._optimized().values()), groups, self._trainer.accumulate_grad_batches]

    def restore(self) -> None:
        trainer = self._trainer
        is_lbfgs = isinstance(trainer.optimizers[0], torch.optim.LBFGS)
        refuse({"LBFGS, which would see only its own rank's loss": is_lbfgs})
        self._first_shape = self._shape()
        own = Stateful(self._state, self._load_state)
        self.feed.keep(model=trainer.lightning_module, **self._optimized(), trainer=own)
        if self.feed.resumed and not self._has_made_all_steps():
            # The epoch begins again, with its hooks. The first step restores all once more.
            epochs = trainer.fit_loop.epoch_progress
            epochs.reset()
            epochs.increment_by(self.feed.epoch)

    def _has_made_all_steps(self) -> bool:
        return bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    def _before_step(self) -> None:
        trainer, feed = self._trainer, self.feed
        if self._shape() != self._first_shape:
            refuse({"an optimizer, scheduler or accumulation that is changed during fit": True})
        if not self._is_first_step:
            return
        self._is_first_step = False
        refuse(
            {
                "ckpt_path; load the weights before fit, and resume with folder=": (
                    trainer.ckpt_path
                ),
                "a limit_train_batches that ends an epoch in the middle of a step": (
                    trainer.num_training_batches % feed.accumulation
                ),
            }
        )
        if feed.resumed:
            loop = trainer.fit_loop
            loop.epoch_progress.reset()
            loop.epoch_progress.increment_by(feed.epoch)
            loop.epoch_progress.increment_ready()
            loop.epoch_progress.increment_started()
            if feed.in_epoch == 0:
                loop.epoch_loop.batch_progress.reset_on_run()
            assert loop._data_fetcher is not None
            loop._data_fetcher.fetched = feed.in_epoch * feed.accumulation

    def finish(self) -> None:
        trainer, feed = self._trainer, self.feed
        # A later run with a larger max_steps goes on in the epoch that this one has cut short.
        is_cut_short = feed.in_epoch * feed.accumulation < trainer.num_training_batches
        if not (is_cut_short and self._has_made_all_steps()):
            feed.move_to(trainer.current_epoch)
        feed.finish()

    def _counters(self) -> dict[str, Any]:
        loop = self._trainer.fit_loop.epoch_loop
        return {
            "epochs": self._trainer.fit_loop.epoch_progress,
            "batches": loop.batch_progress,
            "optimizer": loop.automatic_optimization.optim_progress,
            "schedulers": loop.scheduler_progress,
            "validation": loop.val_loop.batch_progress,
        }

    def _holders(self) -> dict[str, Any]:
        trainer = self._trainer
        holders = {callback.state_key: callback for callback in trainer.callbacks}
        holders |= {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        return {key: holder for key, holder in holders.items() if holder is not None}

    def _state(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        weights = module.state_dict()
        hooked: dict[str, Any] = {"epoch": trainer.current_epoch, "state_dict": dict(weights)}
        hooked["global_step"] = trainer.global_step
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, hooked)
        module.on_save_checkpoint(hooked)
        # The model is saved by itself, so only weights that a hook has changed are saved here.
        changed = hooked.get("state_dict", {}).items()
        hooked["state_dict"] = {key: x for key, x in changed if x is not weights.get(key)}
        return {
            "counters": {key: counter.state_dict() for key, counter in self._counters().items()},
            "epoch_loop": trainer.fit_loop.epoch_loop.on_save_checkpoint(),
            "holders": {key: holder.state_dict() for key, holder in self._holders().items()},
            "hooked": hooked,
            "metrics": dict(trainer.callback_metrics),
            "should_stop": trainer.should_stop,
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        for key, counter in self._counters().items():
            counter.load_state_dict(state["counters"][key])
        trainer.fit_loop.epoch_loop.on_load_checkpoint(state["epoch_loop"])
        hooked = state["hooked"]
        hooked["state_dict"] = {**module.state_dict(), **hooked["state_dict"]}
        module.on_load_checkpoint(hooked)
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, hooked)
        for key, holder in self._holders().items():
            if saved := state["holders"].get(key):
                holder.load_state_dict(saved)
        trainer.callback_metrics.update(state["metrics"])
        trainer.should_stop = state["should_stop"]
