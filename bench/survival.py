"""What `Loop` costs, with and without kills, beside torchrun with checkpoints on disk.

Two ranks train a small transformer with FSDP2. All jobs use the same backend, so the figures show
the cost of surviving and not that of the data path.

A shared machine's speed can drift by more than those costs. So each step rate is also given *at
equal speed*: multiplied by the processor time that a step's own computation took in that job.
"""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

RANKS, BATCH, TOKENS, WIDTH, LAYERS, WORDS = 2, 16, 64, 256, 4, 1024
# The jobs settle for this long before they are measured, or get their first kill.
WARM_UP_SECONDS, KILL_SECONDS = 25, 30
# torchrun's script saves as often as costs about 3% of its time, as Loop does.
DISK_SHARE = 0.03


def rank_main(kind: str, backend: str, folder: str) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(backend)
    torch.manual_seed(0)
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True) for _ in range(LAYERS)
    ]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    texts = torch.randint(WORDS, (4096, TOKENS))

    def train(step: int, x: torch.Tensor, backward: Any = torch.Tensor.backward) -> None:
        began = time.thread_time()
        optimizer.zero_grad()
        backward(nn.functional.cross_entropy(model(x).flatten(0, 1), x.flatten()))
        optimizer.step()
        if rank == RANKS - 1:
            print(
                json.dumps([step, time.monotonic(), os.getpid(), time.thread_time() - began]),
                flush=True,
            )

    if kind == "loop":
        import paceline

        loop = paceline.elastic.Loop(model=model, optimizer=optimizer)
        for x in loop.batches(texts, BATCH, epochs=None):
            train(loop.step, x, loop.backward)
    steps = on_disk(model, optimizer, Path(folder)) if kind == "disk" else itertools.count()
    for step in steps:
        train(step, texts[step * BATCH % len(texts) :][:BATCH].chunk(RANKS)[rank])


def on_disk(model: Any, optimizer: Any, folder: Path) -> Iterator[int]:
    """Yields the steps from the last checkpoint on, as a careful script for torchrun would."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state() -> dict[str, Any]:
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=folder / str(first))  # type: ignore[attr-defined]
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    next_save = first + 1
    for step in itertools.count(first):
        began = time.monotonic()
        yield step
        if step + 1 == next_save:
            stepped = time.monotonic()
            dcp.save(state(), checkpoint_id=folder / str(step + 1))  # type: ignore[attr-defined]
            ratio = (time.monotonic() - stepped) / (stepped - began)
            dist.broadcast(pause := torch.tensor(1 + int(ratio / DISK_SHARE)), 0)
            next_save += int(pause)


class Result(NamedTuple):
    steps_a_second: float
    at_equal_speed: float
    recoveries: list[float]


def measure(kind: str, backend: str, seconds: float, kills: int = 0) -> Result:
    launcher = ["paceline", "run", "-n", str(RANKS), "--max-restarts=99", "--", sys.executable]
    if kind != "loop":
        launcher = ["torchrun", f"--nproc-per-node={RANKS}", "--max-restarts=99"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Without this, restarted ranks find the addresses of dead ones in torchrun's store.
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        words = [*launcher, __file__, "--rank", kind, backend, folder]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, env=variables) as job:
            assert job.stdout
            try:
                return follow(map(json.loads, job.stdout), seconds, kills)
            except StopIteration:
                errors.seek(0)
                sys.exit(errors.read())
            finally:
                job.send_signal(signal.SIGTERM)
                job.communicate()


def follow(lines: Iterator[Any], seconds: float, kills: int) -> Result:
    """Kills come at random moments of a step. Steps that are made again count once."""
    rows: list[Any] = []

    def until(condition: Callable[[Any], bool]) -> Any:
        rows.append(next(lines))
        while not condition(rows[-1]):
            rows.append(next(lines))
        return rows[-1]

    settled = next(lines)[1] + WARM_UP_SECONDS
    first, began, pid, _ = until(lambda row: row[1] >= settled)
    recoveries, start = [], len(rows)
    for kill in range(max(kills, 1)):
        if kills:
            time.sleep(random.random() * (rows[-1][1] - rows[-2][1]))
            os.kill(pid, signal.SIGKILL)
            killed = time.monotonic()
            recoveries.append(until(lambda row: row[2] != pid)[1] - killed)  # noqa: B023
        last, ended, pid, _ = until(lambda row: row[1] >= began + (kill + 1) * seconds)  # noqa: B023
    # A process's first step is slower, which is a cost of the restart.
    usual = [row[3] for before, row in itertools.pairwise(rows[start:]) if before[2] == row[2]]
    rate = (last - first) / (ended - began)
    return Result(rate, rate * statistics.mean(usual), recoveries)


def compare(what: str, ours: list[Result], theirs: list[Result], target: float | None) -> None:
    measured, equal = (
        statistics.mean(map(rate, ours)) / statistics.mean(map(rate, theirs))
        for rate in (attrgetter("steps_a_second"), attrgetter("at_equal_speed"))
    )
    verdict = f" (target {target}: {'met' if equal >= target else 'MISSED'})" if target else ""
    print(f"{what}: {measured:.3f} as measured, {equal:.3f} at equal speed{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--rounds", type=int, default=3, help="of 30 s for each job")
    arguments = parser.parse_args()
    backend, rounds = arguments.backend, arguments.rounds
    calm: dict[str, list[Result]] = {"plain": [], "loop": []}
    for _, kind in itertools.product(range(rounds), calm):
        calm[kind].append(measure(kind, backend, KILL_SECONDS))
        print(f"{kind}, undisturbed: {calm[kind][-1]}", flush=True)
    loop, disk = (measure(kind, backend, KILL_SECONDS, rounds) for kind in ("loop", "disk"))
    print(f"loop, killed: {loop}\ndisk, killed: {disk}")

    ratio = statistics.median(loop.recoveries) / statistics.median(disk.recoveries)
    verdict = "met" if 3 * ratio <= 1 else "MISSED"
    print(f"time to the next step, over torchrun's: {ratio:.3f} (target 1/3: {verdict})")
    compare("step rate with kills, over that without", [loop], calm["loop"], 0.9)
    compare("the same for torchrun", [disk], calm["plain"], None)
    compare("undisturbed step rate, over the plain script's", calm["loop"], calm["plain"], 0.97)


if __name__ == "__main__":
    rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
