"""How the time of a checkpoint in memory, and the sidecar's memory, grow with the state."""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import faults

PODS, TENSORS, REPEATS = 2, 10, 7
MEGABYTES = 100, 1000


def resident_megabytes(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def rank_main(megabytes: int) -> None:
    import torch
    import torch.distributed as dist
    from paceline.checkpoint import MemoryReader, MemoryWriter
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, ones

    dist.init_process_group("paceline")
    mesh, sidecar = init_device_mesh("cpu", (PODS,)), faults.sidecar_pid()
    length = megabytes * 1_000_000 // TENSORS // torch.float32.itemsize
    state = {str(n): ones(length, device_mesh=mesh, placements=[Shard(0)]) for n in range(TENSORS)}
    before, saves, loads = resident_megabytes(sidecar, "VmRSS"), [], []
    for _ in range(REPEATS):
        began = time.monotonic()
        save(state, storage_writer=MemoryWriter())
        saves.append(time.monotonic() - began)
        load(state, storage_reader=MemoryReader())
        loads.append(time.monotonic() - began - saves[-1])
    growth = resident_megabytes(sidecar, "VmHWM") - before
    if dist.get_rank() == 0:
        print(json.dumps([statistics.median(saves), statistics.median(loads), growth]))


def main() -> None:
    results = []
    for megabytes in MEGABYTES:
        job = ["paceline", "run", "-n", str(PODS), "--", sys.executable, __file__, str(megabytes)]
        results.append(json.loads(subprocess.run(job, stdout=subprocess.PIPE, check=True).stdout))
        (saving, loading, growth), formula = results[-1], 4 * megabytes / PODS
        print(
            f"{megabytes} MB: safe after {saving:.3f} s, restored in {loading:.3f} s; a sidecar's "
            f"peak memory grew by {growth:.0f} MB, and the formula gives {formula:.0f} MB"
        )
    saving, loading, _ = (large / small for small, large in zip(*results, strict=True))
    print(f"ten times the state: {saving:.1f} times as long to save, {loading:.1f} to restore")


if __name__ == "__main__":
    rank_main(int(sys.argv[1])) if sys.argv[1:] else main()
