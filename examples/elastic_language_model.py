"""Fine-tunes a pretrained language model with FSDP2, and goes on while pods fail, leave and join.

    pip install transformers
    paceline run -n 3 --min-pods 2 -- python examples/elastic_language_model.py

Try killing a rank while it runs. The model learns to write the docstrings of Python's standard
library, so there is no data set to download. It is DistilGPT2, by Hugging Face, under Apache-2.0.
"""

import argparse
import importlib
import inspect
import os
import random
from typing import Any

import paceline
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
MODULES = "math", "os", "operator", "socket"
BATCH, HELD_OUT, IGNORED = 12, 24, -100


def docstrings() -> list[str]:
    modules = map(importlib.import_module, MODULES)
    functions = [f for module in modules for _, f in inspect.getmembers(module, inspect.isroutine)]
    found = sorted({text.splitlines()[0] for f in functions if (text := inspect.getdoc(f))})
    return random.Random(0).sample(found, len(found))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model, elastically.")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--samples", type=int, help="train on only this many")
    parser.add_argument("--folder", help="a shared folder for checkpoints on disk")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("paceline")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, IGNORED)
        return {**tokens, "labels": labels}

    def report(texts: list[str]) -> None:
        with torch.no_grad():
            loss = model.eval()(**collate(texts)).loss
        model.train().reshard()
        if dist.get_rank() == 0:
            size = dist.get_world_size()
            print(f"held-out loss after {loop.step} steps, on {size} ranks: {loss:.3f}")

    texts = docstrings()
    held_out, training = texts[:HELD_OUT], texts[HELD_OUT:][: arguments.samples]
    loop = paceline.elastic.Loop(model=model, optimizer=optimizer, folder=arguments.folder)
    report(held_out)
    for batch in loop.batches(
        training, BATCH, epochs=arguments.epochs, shuffle=True, collate_fn=collate
    ):
        optimizer.zero_grad()
        # The loss is the mean over the tokens that are predicted.
        loop.backward(model(**batch).loss, weight=(batch["labels"][:, 1:] != IGNORED).sum())
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {loop.step}")
    report(held_out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
