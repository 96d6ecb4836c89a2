"""Fine-tunes a pretrained encoder with Hugging Face's accelerate, which asks torch for "gloo".

    pip install accelerate transformers
    paceline run -n 2 --replace-gloo -- python examples/finetune.py

The model learns which module of Python's standard library a docstring comes from, so there is no
data set to download. The model is all-MiniLM-L6-v2, by Sentence Transformers, under Apache-2.0.
"""

import argparse
import importlib
import inspect
import random
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = "math", "os", "operator", "socket"
BATCH = 16


def docstrings() -> list[tuple[str, int]]:
    found = {}
    for label, name in enumerate(MODULES):
        for _, function in inspect.getmembers(importlib.import_module(name), inspect.isroutine):
            if text := inspect.getdoc(function):
                found[text.splitlines()[0]] = label
    return random.Random(0).sample(sorted(found.items()), len(found))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a text classifier.")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    with accelerator.local_main_process_first():
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForSequenceClassification.from_pretrained(
            arguments.model, num_labels=len(MODULES)
        )

    def collate(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    rows: Any = docstrings()
    cut, share = len(rows) // 5, max(1, BATCH // accelerator.num_processes)
    model, optimizer, training, held_out = accelerator.prepare(
        model.train(),
        torch.optim.AdamW(model.parameters(), lr=2e-4),
        DataLoader(rows[cut:], share, shuffle=True, collate_fn=collate),
        DataLoader(rows[:cut], share, collate_fn=collate),
    )
    for epoch in range(arguments.epochs):
        for batch in training:
            optimizer.zero_grad()
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
        accelerator.print(
            f"epoch {epoch + 1}: loss {accelerator.reduce(loss.detach(), 'mean'):.3f}"
        )

    model.eval()
    with torch.no_grad():
        right = [
            accelerator.gather_for_metrics(model(**batch).logits.argmax(dim=1) == batch["labels"])
            for batch in held_out
        ]
    accelerator.print(f"held-out accuracy: {torch.cat(right).float().mean():.2%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
