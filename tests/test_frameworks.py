"""Stock scripts for Lightning and Hugging Face's Trainer, on several pods of several ranks."""

import json

import fork_server
import pytest
from jobs import PACELINE, finish

LIGHTNING = """
import json, sys, torch, lightning
from lightning.pytorch.strategies import DDPStrategy

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, rows, _):
        loss = (self.layer(rows) - 3 * rows).square().mean()
        self.log("loss", loss, sync_dist=True, on_step=False, on_epoch=True)
        self.log("rank", self.global_rank, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(
    accelerator="cpu", num_nodes=2, devices=2, max_epochs=2, logger=False,
    strategy=DDPStrategy(process_group_backend=sys.argv[1]) if sys.argv[1:] else "ddp",
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
)
rows = torch.utils.data.DataLoader(torch.linspace(-1, 2, 32)[:, None], 4)
trainer.fit(model := Model(), rows)
numbers = [*model.parameters(), trainer.callback_metrics["loss"], trainer.callback_metrics["rank"]]
backend = torch.distributed.get_backend()
print("result", json.dumps([trainer.global_rank, backend, [x.item() for x in numbers]]))
"""

TRAINER = """
import json, tempfile, torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(x) - 3 * x).square().mean()}

torch.manual_seed(0)
model, rows = Model(1, 1), [{"x": x} for x in torch.linspace(-1, 2, 32)[:, None]]
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=8 // SHARES,
        num_train_epochs=2, learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True,
        logging_steps=1,  # Only a loss that is logged is averaged over the ranks.
    )
    loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
numbers = [*(x.item() for x in model.parameters()), loss]
print("\\nresult", json.dumps([arguments.process_index, backend, numbers]))
"""


def results(script, tmp_path, *flags, arguments=(), shape=("-n", "2", "--ranks-per-pod", "2")):
    (file := tmp_path / "script.py").write_text(script)
    python = fork_server.python(*fork_server.FRAMEWORKS)
    job = finish([PACELINE, "run", *shape, *flags, "--", *python, file, *arguments])
    assert job.returncode == 0, job.stderr
    lines = [line[7:] for line in job.stdout.splitlines() if line.startswith("result ")]
    return sorted(map(json.loads, lines))


def on_paceline(numbers):
    return [[rank, "paceline", pytest.approx(numbers, rel=1e-5)] for rank in range(4)]


def test_lightning_gives_what_it_gives_on_gloo(tmp_path):
    on_gloo = results(LIGHTNING, tmp_path)
    numbers = on_gloo[0][2]
    assert on_gloo == [[rank, "gloo", numbers] for rank in range(4)] and numbers[-1] == 1.5
    assert results(LIGHTNING, tmp_path, "--replace-gloo") == on_paceline(numbers)
    assert results(LIGHTNING, tmp_path, arguments=["paceline"]) == on_paceline(numbers)


def test_the_hugging_face_trainer_gives_what_it_gives_in_one_process(tmp_path):
    [(_, _, numbers)] = results(TRAINER.replace("SHARES", "1"), tmp_path, shape=("-n", "1"))
    assert results(TRAINER.replace("SHARES", "4"), tmp_path, "--replace-gloo") == on_paceline(
        numbers
    )
