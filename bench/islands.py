"""DiLoCo over a slow link, beside DDP and beside a pod that never synchronizes, on the same tokens.

DDP's loss and bytes do not depend on the link, so it trains on a fast one. Only its first steps are
timed on the slow link.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import faults
import network
import paceline
import paceline.diloco
import small_model
import torch
import torch.distributed as dist
import wire

PODS, ROWS, BATCH, RATE, WARM_UP = 3, 9600, 48, 3e-3, 50
OUTER = functools.partial(torch.optim.SGD, lr=0.8, momentum=0.4, nesterov=True)
SLOW = wire.Link(bits_per_second=100e6, queue_bytes=256 << 10, delay_seconds=0.02)
DDP, DILOCO, KILLED, ALONE, SLOW_DDP = (
    "DDP",
    "DiLoCo",
    "DiLoCo, a pod replaced",
    "alone",
    "slow DDP",
)
POINTS, TIMED_STEPS = 15, 40


def train(run: str, steps: int, folder: Path) -> None:
    dist.init_process_group("paceline")
    torch.manual_seed(0)
    model: Any = small_model.Model()
    plain = model
    optimizer: Any = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.99), fused=True)
    if run in (DILOCO, KILLED):
        optimizer = paceline.diloco.DiLoCo(
            model, optimizer, every=32, fragments=2, overlap=28, outer=OUTER, compress="int8"
        )
    elif run != ALONE:
        model = torch.nn.parallel.DistributedDataParallel(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, 1, 2 * (steps - step) / steps)
    )
    # With DDP, checkpoints would add to the bytes.
    rare = None if run in (DILOCO, KILLED) else steps
    loop = paceline.elastic.Loop(
        model=model, optimizer=optimizer, scheduler=scheduler, save_every=rare
    )
    # Each pod has its own third of the text, since the batches are not shuffled.
    text, batch = torch.load(folder / "text"), BATCH
    if run == ALONE:
        batch = BATCH // PODS
        text = text.unflatten(0, (-1, BATCH))[:, :batch].flatten(0, 1)
    log = (folder / f"times-{os.getpid()}").open("w", buffering=1)
    ended, waited, computed = None, 0.0, 0.0
    for rows in loop.batches(text, batch, epochs=None):
        # Between two steps, all time in which this thread does not compute counts as waiting.
        began = time.monotonic() - (time.thread_time() - computed)
        optimizer.zero_grad()
        loop.backward(model(rows))
        optimizer.step()
        scheduler.step()
        if (done := loop.step + 1) == steps and run in (DILOCO, KILLED):
            optimizer.synchronize(inner_state=False)
        if done % max(steps // POINTS, 1) == 0 and dist.get_rank() == 0:
            torch.save(plain.state_dict(), folder / f"model-{done}")
        now, earlier, waited = time.monotonic(), waited, getattr(optimizer, "waited_seconds", 0)
        if ended:
            print(now - ended, began - ended + waited - earlier, dist.get_world_size(), file=log)
        ended, computed = now, time.thread_time()
        is_due = run == KILLED and done == steps // 3 and dist.get_rank() == PODS - 1
        if is_due and not (folder / "killed").exists():
            (folder / "killed").touch()
            for process in faults.sidecar_pid(), os.getpid():
                os.kill(process, signal.SIGKILL)
        if done == steps:
            break


def run_job(run: str, steps: int, folder: Path) -> None:
    """Beside the bridge, where the bytes of all pods can be counted."""
    pods = 1 if run == ALONE else PODS
    shape = ["-n", str(pods), "--min-pods", str(max(pods - 1, 1)), "--max-restarts", "1"]
    rank = [sys.executable, __file__, "--steps", str(steps), "--job", run, str(folder)]
    subprocess.run(["paceline", "run", *shape, *network.RUN_FLAGS, "--", *rank], check=True)
    ports = json.loads(
        subprocess.check_output(["ip", "-json", "-s", "link", "show", "type", "veth"])
    )
    (folder / "bytes").write_text(str(sum(port["stats64"]["rx"]["bytes"] for port in ports)))


def measure(run: str, steps: int) -> dict[str, Any]:
    training, held_out = small_model.text(ROWS)
    with tempfile.TemporaryDirectory() as name:
        torch.save(training, (folder := Path(name)) / "text")
        words = [sys.executable, __file__, "--steps", str(steps), "--job", run, name]
        link = [] if run in (DDP, ALONE) else wire.on_all(PODS, SLOW)
        subprocess.run([*network.inside(PODS, 1500), *link, *words], check=True)
        model, curve = small_model.Model().requires_grad_(False), []
        for file in folder.glob("model-*"):
            model.load_state_dict(torch.load(file))
            curve.append((int(file.name[6:]), model(held_out).item()))
        lines = (line for file in folder.glob("times-*") for line in file.read_text().splitlines())
        seconds, waits, sizes = zip(*(map(float, line.split()) for line in lines), strict=True)
        return {
            "curve": sorted(curve),
            "bytes": int((folder / "bytes").read_text()),
            "step_seconds": sum(seconds) / len(seconds),
            "waiting": sum(waits) / sum(seconds),
            "steps_without_a_pod": sum(size < PODS for size in sizes) // (PODS - 1),
        }


def report(results: dict[str, dict[str, Any]]) -> None:
    ddp = results[DDP]
    for run, result in results.items():
        cells = [f"{result['step_seconds'] * 1000:.0f} ms a step"]
        if run != SLOW_DDP:
            loss = result["curve"][-1][1]
            cells.append(f"held-out loss {loss:.4f} ({loss / ddp['curve'][-1][1] - 1:+.1%})")
        if run in (DILOCO, KILLED):
            cells.append(f"{ddp['bytes'] / result['bytes']:.0f} times fewer bytes")
            cells.append(f"waits {result['waiting']:.1%} of the time")
            cells.append(f"{result['steps_without_a_pod']} steps without a pod")
        print(f"{run}: {', '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4200)
    runs = [DDP, DILOCO, KILLED, ALONE, SLOW_DDP]
    parser.add_argument("--runs", nargs="*", choices=runs, default=runs, help="others are kept")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        part = train if "PACELINE_SOCKET" in os.environ else run_job
        return part(args.job[0], args.steps, Path(args.job[1]))
    network.require()
    (file := Path(__file__).parent / "results" / "islands.json").parent.mkdir(exist_ok=True)
    results = json.loads(file.read_text()) if file.exists() else {}
    for run in args.runs:
        results[run] = measure(run, TIMED_STEPS if run == SLOW_DDP else args.steps)
        file.write_text(json.dumps(results))
    report(results)
    import plots

    curves = {run: result["curve"] for run, result in results.items() if run != SLOW_DDP}
    return plots.draw_losses(curves, Path(__file__).parents[1] / "docs" / "diloco.svg")


if __name__ == "__main__":
    main()
