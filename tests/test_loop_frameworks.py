"""With one callback, Lightning and Hugging Face's Trainer end as one undisturbed process does."""

import functools
import os
import re
import warnings

import jobs
import lightning
import loops
import paceline
import paceline.lightning
import paceline.transformers
import pytest
import torch
import transformers
from jobs import marker
from lightning.pytorch import callbacks, strategies
from loops import SAMPLES, SEED, die, lose_pod, once, pod
from paceline._loop import keeper
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils import data
from transformers import GPT2ForSequenceClassification
from transformers.distributed import DistributedConfig

# Three ranks have two micro-batches of 2. An epoch's last batch has 7 samples, or with 13, 2.
BATCH, EPOCHS = 12, 3
CLASSES = 3
PRELOADED = __name__, "paceline._torch.backend"

pytestmark = pytest.mark.filterwarnings("ignore")


def rows():
    """Each sample has up to four labels, and some have none."""
    generator = torch.Generator().manual_seed(2)
    labels = torch.randint(CLASSES, (SAMPLES, 4), generator=generator)
    labels[torch.rand(SAMPLES, 4, generator=generator) < 0.6] = -100
    pairs = zip(loops.dataset(), labels, strict=True)
    return [{"x": x, "y": y, "labels": own} for (x, y), own in pairs]


def label_loss(output, labels, reduction="mean"):
    logits = output.repeat_interleave(labels.shape[1], 0)
    return nn.functional.cross_entropy(logits, labels.flatten(), reduction=reduction)


class Shuffled(data.Sampler):
    """The callbacks' order, for a process that has none."""

    def __init__(self):
        self.epochs = iter(range(100))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        yield from loops.order(next(self.epochs)).tolist()


def join_job():
    keeper._VOTE_SECONDS = 1e-9
    warnings.simplefilter("ignore")


def meet_faults(layout, step):
    """A kill within an epoch, a pod lost as one begins, and with DDP that pod's return."""
    size = int(os.environ["WORLD_SIZE"])
    if step == 3 and pod() == 2 and once("kill"):
        die()
    if step == 6 and pod() == 0 and once("pod"):
        lose_pod()
    if step == 10 and size == 2 and layout == "ddp":
        loops.let_in(0)


def check_faults(function, folder, expected, layout):
    torch.save(expected, folder / "expected.pt")
    flags = ["--min-pods", "2", "--max-restarts", "3", *loops.gated(folder)]
    job = jobs.run(function, 3, 1, flags, (str(folder), layout))
    jobs.check(job, range(3 if layout == "ddp" else 2))
    steps = [int(step) for step in re.findall(r"resuming after step (\d+), from mem", job.stderr)]
    assert 0 < steps[0] <= 3 < steps[1] <= 6, job.stderr
    assert layout != "ddp" or 10 < steps[2] < steps[3] == 18, job.stderr


def check_outcome(outcome, expected):
    torch.testing.assert_close(outcome, expected, rtol=0, atol=1e-9)


def end_job(comm, outcome, folder, layout):
    check_outcome(outcome, torch.load(f"{folder}/expected.pt"))
    # A run that has ended makes no more steps when it resumes.
    if layout == "ddp" and not marker("ended").exists():
        jobs.gather_outside(comm)
        if comm.rank == 0:
            marker("ended").touch()
            die()
        comm.barrier()


class Module(lightning.LightningModule):
    def __init__(self, layout="ddp", by_labels=False, dropout=0.0, fault=lambda step: None):
        super().__init__()
        self.net, self.dropout = loops.new_model(), dropout
        self.layout, self.by_labels, self.fault = layout, by_labels, fault
        self.last_batches = 0

    def configure_model(self):
        if self.layout == "fsdp":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.net[0].bias.mul_(0.9)

    def training_step(self, batch, _):
        self.fault(self.global_step)
        self.last_batches += self.trainer.is_last_batch
        output = self.net(nn.functional.dropout(batch["x"], self.dropout))
        if self.by_labels:
            return label_loss(output, batch["labels"])
        return nn.functional.mse_loss(output, batch["y"])

    def validation_step(self, *_):
        self.log("worse", float(self.global_step), batch_size=1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["last_batches"] = self.last_batches

    def on_load_checkpoint(self, checkpoint):
        self.last_batches = checkpoint["last_batches"]

    def configure_optimizers(self):
        optimizer, _ = loops.optimize(self)
        steps = self.trainer.estimated_stepping_batches if self.trainer.max_steps < 0 else 18
        linear = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        each_step = {"scheduler": linear, "interval": "step"}
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "worse"}]


def fit(module, loader, *others, ckpt_path=None, **options):
    stopping = callbacks.EarlyStopping("worse", patience=9, check_on_train_epoch_end=False)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    options = {"max_epochs": EPOCHS, "devices": 1, "enable_progress_bar": False} | quiet | options
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[stopping, *others], **options)
    trainer.fit(module, loader, data.DataLoader(range(3), 3), ckpt_path=ckpt_path)
    counters = trainer.global_step, trainer.current_epoch, stopping.wait_count, module.last_batches
    return loops.weights(module), counters


def plain_loader(batch_size):
    return data.DataLoader(rows(), batch_size, sampler=Shuffled())


def averaging(layout):
    """It keeps its state through `on_save_checkpoint`, and changes the weights at the end."""
    return [callbacks.EMAWeightAveraging(decay=0.5)] if layout == "ddp" else []


def fit_in_job(comm, folder, layout):
    join_job()
    options = {"seed": SEED, "save_every": 1}
    strategy = strategies.DDPStrategy(process_group_backend="paceline")
    if layout == "fsdp":
        strategy = strategies.ModelParallelStrategy(comm.size, 1)
        options |= {"batch_size": 13, "weight": lambda batch: batch["labels"].ne(-100).sum()}
    module = Module(
        layout, by_labels=layout == "fsdp", fault=functools.partial(meet_faults, layout)
    )
    loader = data.DataLoader(rows(), 2, shuffle=True)
    others = [paceline.lightning.ElasticCallback(**options), *averaging(layout)]
    outcome = fit(module, loader, *others, strategy=strategy, accumulate_grad_batches=2)
    end_job(comm, outcome, folder, layout)


@pytest.mark.parametrize(("layout", "batch_size"), [("ddp", BATCH), ("fsdp", 13)])
def test_lightning_meets_faults(layout, batch_size, tmp_path):
    expected = fit(Module(by_labels=layout == "fsdp"), plain_loader(batch_size), *averaging(layout))
    check_faults(fit_in_job, tmp_path, expected, layout)


def test_lightning_goes_on_from_a_folder_outside_a_job(tmp_path):
    def resumable(folder, batch_size=BATCH, **options):
        callback = paceline.lightning.ElasticCallback(folder=folder, batch_size=batch_size)
        return fit(Module(dropout=0.3), data.DataLoader(rows(), 5), callback, **options)

    expected = resumable(None, max_steps=18)
    resumable(tmp_path, max_steps=4)
    resumable(tmp_path, max_steps=12)
    check_outcome(resumable(tmp_path, max_steps=18, enable_progress_bar=True), expected)
    with pytest.raises(paceline.UsageError, match="made with batch_size 12, but it is now 5"):
        resumable(tmp_path, 5, max_epochs=4)


def test_lightning_stays_stopped(tmp_path):
    def run():
        stopping = callbacks.EarlyStopping("worse", min_delta=100, patience=1, mode="max")
        callback = paceline.lightning.ElasticCallback(folder=tmp_path)
        return fit(Module(), data.DataLoader(rows(), BATCH), stopping, callback)

    expected = run()
    assert expected[1][0] == 12
    check_outcome(run(), expected)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(rows())


@pytest.mark.parametrize(
    ("text", "loader", "options"),
    [
        ("an IterableDataset", data.DataLoader(Stream()), {}),
        ("this Shuffled", plain_loader(2), {}),
        (
            "this RandomSampler",
            data.DataLoader(x := rows(), 2, None, data.RandomSampler(x, True)),
            {},
        ),
        ("a batch_sampler", data.DataLoader(rows(), batch_sampler=[[0]]), {}),
        ("a list of training data", [data.DataLoader(rows())] * 2, {}),
        ("reload_dataloaders", None, {"reload_dataloaders_every_n_epochs": 1}),
        ("overfit_batches", None, {"overfit_batches": 1}),
        ("middle of a step", None, {"limit_train_batches": 3, "accumulate_grad_batches": 2}),
        ("GradientAccumulationScheduler", None, {}),
        ("manual optimization", None, {}),
        ("ckpt_path", None, {}),
    ],
)
def test_lightning_refuses(text, loader, options, tmp_path):
    module, others = Module(), [paceline.lightning.ElasticCallback()]
    module.automatic_optimization = text != "manual optimization"
    if text == "GradientAccumulationScheduler":
        others.append(callbacks.GradientAccumulationScheduler({1: 2}))
    if text == "ckpt_path":
        saving = callbacks.ModelCheckpoint(tmp_path)
        fit(Module(), plain_loader(SAMPLES), saving, enable_checkpointing=True, max_epochs=1)
        options = {"ckpt_path": saving.best_model_path}
    with pytest.raises(paceline.UsageError, match=text):
        fit(module, data.DataLoader(rows(), 2) if loader is None else loader, *others, **options)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = loops.new_model()

    def forward(self, x, y):
        return {"loss": loops.loss_of(self.net, x, y)}


class Summing(Regression):
    """As language models do."""

    def forward(self, x, labels, num_items_in_batch=None, **_):
        return {"loss": label_loss(self.net(x), labels, "sum") / num_items_in_batch}


class Averaging(Regression):
    """It accepts the number of labels, and ignores it."""

    def forward(self, x, labels, **_):
        return {"loss": label_loss(self.net(x), labels)}


class Counting(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    def __init__(self, fault):
        self.fault, self.epochs = fault, 0

    def on_step_begin(self, args, state, control, **_):
        self.fault(state.global_step)

    def on_epoch_begin(self, *_, **__):
        self.epochs += 1

    def state(self):
        return {"args": {}, "attributes": {"epochs": self.epochs}}


class PlainTrainer(transformers.Trainer):
    def _get_train_sampler(self, dataset):
        return Shuffled()

    def get_train_dataloader(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.accelerator, "prepare", lambda loader: loader)
            return super().get_train_dataloader()


def new_trainer(kind, model, folder, dataset=None, fault=lambda step: None, **options):
    usual = {"num_train_epochs": EPOCHS, "learning_rate": 0.05, "seed": SEED, "logging_steps": 1}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **usual | options)
    trainer = kind(model, arguments, train_dataset=dataset or rows(), callbacks=[Counting(fault)])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(trainer, **options):
    if type(trainer) is transformers.Trainer:
        trainer.add_callback(paceline.transformers.ElasticCallback(trainer, **options))
    trainer.train()
    [counting] = (x for x in trainer.callback_handler.callbacks if isinstance(x, Counting))
    logged = [row["step"] for row in trainer.state.log_history if "loss" in row]
    counters = trainer.state.global_step, trainer.state.epoch, counting.epochs, logged
    return loops.weights(trainer.model), counters


def pretrained(folder, **options):
    path = f"{folder}/model"
    return GPT2ForSequenceClassification.from_pretrained(path, dtype=torch.float64, **options)


def texts():
    words = torch.randint(1, 9, (SAMPLES, 3), generator=torch.Generator().manual_seed(3))
    return [{"input_ids": text, "labels": text.sum() % 2} for text in words]


def train_in_job(comm, folder, layout):
    join_job()
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    model, dataset, batch_size = Summing(), rows(), 13
    if layout == "fsdp":
        sharding = DistributedConfig(fsdp_size=comm.size, fsdp_plan={"score": "keep_full_weight"})
        model, dataset, batch_size = pretrained(folder, distributed_config=sharding), texts(), None
        assert isinstance(model, FSDPModule)
    fault = functools.partial(meet_faults, layout)
    trainer = new_trainer(transformers.Trainer, model, folder, dataset, fault, **sizes)
    end_job(comm, train(trainer, save_every=1, batch_size=batch_size), folder, layout)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_the_hugging_face_trainer_meets_faults(layout, tmp_path):
    model, dataset, size = Summing(), rows(), 13
    if layout == "fsdp":
        still = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop", "pad_token_id"], 0)
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, **still)
        GPT2ForSequenceClassification(config).save_pretrained(tmp_path / "model")
        model, dataset, size = pretrained(tmp_path), texts(), BATCH
    plain = new_trainer(PlainTrainer, model, tmp_path, dataset, per_device_train_batch_size=size)
    check_faults(train_in_job, tmp_path, train(plain), layout)


@pytest.mark.parametrize(
    ("model", "runs"), [(Regression, [(14, 13)]), (Averaging, [(4, 13), (6, 3), (14, 4)])]
)
def test_the_hugging_face_trainer_goes_on_from_a_folder_outside_a_job(model, runs, tmp_path):
    def run(kind, steps, size, accumulation):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        options |= {"max_steps": steps, "lr_scheduler_type": "constant"}
        return train(new_trainer(kind, model(), tmp_path, **options), folder=tmp_path / "kept")

    expected = run(PlainTrainer, 14, 13, 1)
    for steps, accumulation in runs:
        outcome = run(transformers.Trainer, steps, 1, accumulation)
    check_outcome(outcome, expected)


def test_the_hugging_face_trainer_stays_stopped(tmp_path):
    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    def run():
        trainer = new_trainer(transformers.Trainer, Regression(), tmp_path)
        trainer.add_callback(Stopping())
        return train(trainer, folder=tmp_path / "kept")

    check_outcome(run(), run())


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("an IterableDataset", {"dataset": Stream(), "max_steps": 1}),
        ("group_by_length", {"train_sampling_strategy": "group_by_length"}),
        ("auto_find_batch_size", {"auto_find_batch_size": True}),
        ("ignore_data_skip", {"ignore_data_skip": True}),
        ("overrides get_train_dataloader", {}),
        ("DeepSpeed", {}),
        ("resume_from_checkpoint", {}),
        ("give it to trainer.add_callback", {}),
    ],
)
def test_the_hugging_face_trainer_refuses(text, options, tmp_path):
    kind = PlainTrainer if "overrides" in text else transformers.Trainer
    trainer = new_trainer(kind, Regression(), tmp_path, **options)
    trainer.is_deepspeed_enabled = text == "DeepSpeed"
    callback = paceline.transformers.ElasticCallback(trainer)
    if "add_callback" not in text:
        trainer.add_callback(callback)
    with pytest.raises(paceline.UsageError, match=text):
        trainer.train(resume_from_checkpoint=text == "resume_from_checkpoint")
