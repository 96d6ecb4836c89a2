"""What the ranks of test jobs run: trainers.py FUNCTION [ARGUMENTS]."""

import gc
import itertools
import os
import signal
import sys
import time
import types
from pathlib import Path

import numpy as np
import paceline

RELEASED, SLOW = Path("/tmp/released"), Path("/tmp/slow")


def count(salt="0"):
    """Checks one sum after another, until any rank is released."""
    comm = paceline.connect()
    for step in itertools.count():
        total = comm.allreduce(comm.rank + step + int(salt))
        assert total == sum(range(comm.size)) + comm.size * (step + int(salt))
        if step == 0:
            print(f"counting as rank {comm.rank} of {comm.size}")
        if comm.allreduce(RELEASED.exists(), "lor"):
            return print(f"counted in epoch {comm.epoch}")
        time.sleep(0.1)


def once():
    print("sum", paceline.connect().allreduce(1))


def place():
    total = paceline.connect().allreduce(1)
    print(total, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])


def clock():
    """When the container started, and when the first allreduce ended. Nodes share a kernel."""
    paceline.connect().allreduce(1)
    ticks = int(Path("/proc/1/stat").read_text().split()[21])
    print(ticks / os.sysconf("SC_CLK_TCK"), time.clock_gettime(time.CLOCK_BOOTTIME))


def groups():
    comm = paceline.connect()
    tensor, data = (comm.group(name).allreduce(10**comm.rank) for name in ("tensor", "data"))
    print(f"rank {comm.rank} as user {os.getuid()}: tensor {tensor}, data {data}")


def fail(culprit):
    comm = paceline.connect()
    comm.barrier()
    if comm.rank == int(culprit):
        raise KeyError("no column 'label'")
    comm.barrier()


def fail_once():
    comm = paceline.connect()
    if (saved := comm.load("step")) is None:
        comm.save("step", 41 + comm.rank)
        comm.barrier()
        sys.exit(3) if comm.rank == 1 else comm.barrier()
    print(f"restart {os.environ['PACELINE_RESTART_COUNT']} has {comm.allgather(saved).tolist()}")


def grow(size):
    comm = paceline.connect()
    while comm.size < int(size):
        comm.agree(True)
        comm = comm.regroup() if comm.joiners else comm
        time.sleep(0.1)


def replace_rank_1():
    if (comm := paceline.connect()).epoch == 1:
        sys.exit(1) if comm.rank == 1 else comm.regroup()


def upload():
    """Rank 0 has more to do after the last call."""
    comm = paceline.connect()
    print("sum", comm.allreduce(1))
    while comm.rank == 0 and not RELEASED.exists():
        time.sleep(0.1)


def dawdle(rank):
    comm = paceline.connect()
    while comm.rank == int(rank) and not RELEASED.exists():
        time.sleep(0.1)
    comm.barrier(label="after the data")


def straggle(rank):
    """That rank is late for every step, and gives a NaN once it is released."""
    comm = paceline.connect()
    is_late = comm.rank == int(rank)
    while True:
        time.sleep(0.3 if is_late else 0)
        comm.allreduce(float("nan") if is_late and RELEASED.exists() else 1.0)


def checkpoint():
    """Makes calls for five seconds after SIGTERM, in which a sidecar that had it would stop."""
    comm, signalled = paceline.connect(), []
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(time.monotonic()))
    print("training")
    while not comm.allreduce(bool(signalled) and time.monotonic() > signalled[0] + 5, "land"):
        time.sleep(0.1)
    print(f"checkpoint of {comm.allgather(comm.rank).tolist()}")


def save_late():
    """Rank 1 fails. The other notices only at SIGTERM, and then takes four seconds to save."""
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4), print("saved"), sys.exit(1)))
    comm = paceline.connect()
    comm.barrier()
    sys.exit(1) if comm.rank == 1 else time.sleep(3600)


def hoard():
    """Saves 40 MB at a time until that is refused."""
    comm = paceline.connect()
    for count in itertools.count():
        try:
            comm.save(str(count), np.ones(40_000_000, np.uint8))
        except paceline.UsageError as error:
            return print(f"kept {comm.load('0').sum()} bytes {count} times; {error}")


def steps():
    """Adds up the steps' numbers until any rank is released. A pod that is slowed takes twice as
    long for each."""
    total = np.zeros(1)
    training = paceline.elastic.Training([total])

    def compute(comm, step):
        time.sleep(0.4 if SLOW.exists() else 0.2)
        return comm.allreduce(step) / comm.size, comm.allreduce(RELEASED.exists(), "lor")

    for number, is_released in training.steps(compute):
        total += number
        place = f"as rank {training.comm.rank} of {training.comm.size}"
        print(f"step {training.step} {place} at {time.time():.3f}")
        if is_released:
            break
    assert total[0] == sum(range(training.step))


def slow_digits():
    """The elastic example, at one step a second until it is released."""
    sys.path.insert(0, "/examples")
    import elastic_digits

    elastic_digits.time = types.SimpleNamespace(sleep=lambda _: RELEASED.exists() or time.sleep(1))
    del sys.argv[1:]
    elastic_digits.main()


def torch_sum():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(10 ** dist.get_rank()))
    print(f"rank {paceline.connect().rank} of {dist.get_world_size()} has {total.item()}")
    dist.destroy_process_group()


def sharded(folder=None):
    """Trains with FSDP2 and `Loop` until any rank is released, and compares with one process."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def start(wrap):
        torch.manual_seed(0)
        model = wrap(torch.nn.Linear(4, 6).double())
        return model, torch.optim.Adam(model.parameters(), 0.01)

    def train(model, optimizer, x, backward):
        optimizer.zero_grad()
        backward(model(x).sin().mean())
        optimizer.step()

    dist.init_process_group("paceline")
    model, optimizer = start(fully_shard)
    data = torch.randn(50, 4, dtype=torch.float64)
    loop = paceline.elastic.Loop(model=model, optimizer=optimizer, folder=folder)
    for x in loop.batches(data, 7, epochs=None):
        train(model, optimizer, x, loop.backward)
        print(f"step {loop.step} as rank {dist.get_rank()} of {dist.get_world_size()}")
        dist.all_reduce(released := torch.tensor(int(RELEASED.exists())))
        if released:
            break
        time.sleep(0.3)
    plain = start(lambda model: model)
    for x in itertools.islice(itertools.cycle(data.split(7)), loop.step):
        train(*plain, x, torch.Tensor.backward)
    torch.testing.assert_close(model.weight.full_tensor(), plain[0].weight, rtol=0, atol=1e-9)
    print("the weights are those of one process")


if __name__ == "__main__":
    gc.set_threshold(100_000)  # By default, collections take a quarter of the imports' time.
    globals()[sys.argv[1]](*sys.argv[2:])
