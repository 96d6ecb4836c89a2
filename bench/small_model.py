"""A small transformer that predicts bytes, and English text for it that needs no download."""

import random
import re
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT, WIDTH, HEADS, LAYERS, SYMBOLS = 32, 64, 2, 2, 128
_HELD_OUT = 2000


def text(training_rows: int) -> tuple[Tensor, Tensor]:
    """Python's docstrings in rows of one sample, for training and held out. None is in both."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml"
    files = [*library.glob("*.py"), *(x for name in packages for x in library.glob(f"{name}/*.py"))]
    found = {
        b" ".join(docstring.split())
        for file in files
        for docstring in re.findall(rb'(?s):\n +"""(.*?)"""', file.read_bytes())
    }
    joined = b"\n".join(random.Random(0).sample(sorted(found), len(found)))
    symbols = torch.frombuffer(bytearray(joined), dtype=torch.uint8).long().clamp(max=SYMBOLS - 1)
    rows = symbols.unfold(0, CONTEXT + 1, CONTEXT)
    training = rows[_HELD_OUT:][:training_rows]
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0))
    return training[order], rows[:_HELD_OUT]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.feed(x)
        return result


class Model(nn.Module):
    """Its output is the mean loss of the rows that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        nn.init.normal_(self.symbols.weight, std=0.1)
        blocks = (_Block() for _ in range(LAYERS))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.layers(self.symbols(rows[:, :-1]) + self.positions)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
