"""How programs that use `torch.distributed` start and end, under each kind of launcher."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import jobs
import network
import paceline
import pytest
import torch
import torch.distributed as dist
import torch_ranks
from jobs import PACELINE, ROOT, expect, finish, is_gone, needs_namespaces, wait_until
from torch_ranks import SIZE, initialize

pytestmark = pytest.mark.usefixtures("full_shutdown")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def check_sum(rank, size):
    dist.all_reduce(x := torch.tensor(10**rank))
    assert x == int("1" * size)


def cycles(rank, start):
    """Each rank lags in turn, at either end of a group's life. The sleeps are that lag."""
    for turn in range(20):
        time.sleep(0.1 * (turn % 8 == rank))
        start()
        check_sum(rank, SIZE)
        time.sleep(0.1 * (turn % 8 == rank + SIZE))
        dist.destroy_process_group()


def cycles_over_one_store(rank):
    store = dist.FileStore(str(torch_ranks.folder() / "store"))
    cycles(rank, lambda: dist.init_process_group("paceline", None, None, SIZE, rank, store))
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    wait_until(lambda: not children.read_text())


def test_twenty_groups_with_a_lagging_rank_leave_no_sidecar():
    torch_ranks.run(cycles_over_one_store, initializes=False)


@jobs.on_ranks((2, 2))
def test_twenty_groups_with_a_lagging_rank_in_a_job(comm):
    cycles(comm.rank, lambda: dist.init_process_group("paceline"))


def nested(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("paceline")
    check_sum(rank, 2)


@jobs.on_ranks((1, 1))
def test_processes_that_a_rank_starts_make_a_world_of_their_own(comm):
    torch.multiprocessing.start_processes(nested, nprocs=2, start_method="fork")


@jobs.on_ranks((2, 1))
def test_a_child_with_its_parents_rank_and_size_stays_out_of_its_parents_world(comm):
    dist.init_process_group("paceline")
    if comm.rank == 0:
        work = dist.all_reduce(x := torch.ones(3), async_op=True)
    child = "import torch; d = torch.distributed; d.init_process_group('paceline'); d.barrier()"
    assert finish([sys.executable, "-c", child]).returncode == 0
    if comm.rank == 1:
        work = dist.all_reduce(x := torch.ones(3), async_op=True)
    work.wait()
    assert x.tolist() == [2, 2, 2]


def misses_a_rank(rank):
    if rank == 0:
        expect(paceline.StallError, [1, 2, 3], lambda: initialize(0, seconds=1), "did not call")


def test_ranks_that_never_start_are_named():
    torch_ranks.run(misses_a_rank, initializes=False)


def regroups(comm):
    dist.init_process_group("paceline")
    jobs.gather_outside(comm)
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    expect(paceline.PeerLostError, [0], dist.barrier, "killed by signal 9")
    dist.destroy_process_group()
    comm = comm.regroup()
    dist.init_process_group("paceline")
    assert (dist.get_rank(), dist.get_world_size()) == (int(os.environ["RANK"]) - 1, 2)
    check_sum(comm.rank, 2)


def test_the_group_can_be_made_again_after_a_regroup():
    jobs.check(jobs.run(regroups, 3, flags=["--min-pods", "2"]), [1, 2])


CARELESS = """
import os, pathlib, torch, torch.distributed as dist

def main(*rank):
    if rank:
        dist.init_process_group("paceline", f"file://{__file__}.store", rank=rank[0], world_size=2)
    else:
        dist.init_process_group("paceline")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    rows = torch.full((4, 1), float(dist.get_rank()))
    for row in torch.utils.data.DataLoader(rows, num_workers=2, multiprocessing_context="fork"):
        model(row).backward()
    children = pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    os.write(1, f"gradient {model.module.weight.grad.item()} children {children}\\n".encode())
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda _: None)

if __name__ == "__main__":
    main() if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize(
    "launcher",
    [
        [PACELINE, "run", "-n", "2", "--", sys.executable],
        [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        [sys.executable],
    ],
    ids=["run", "torchrun", "spawn"],
)
def test_a_script_with_forked_workers_and_no_teardown_exits_0(launcher, tmp_path):
    (script := tmp_path / "script.py").write_text(CARELESS)
    job = finish([*launcher, script])
    assert (job.returncode, job.stdout.count("gradient 2.0 ")) == (0, 2), job.stdout + job.stderr
    assert "paceline" not in job.stderr
    sidecars = " ".join(re.findall(r"children (.*)", job.stdout)).split()
    assert len(sidecars) == (launcher[0] != PACELINE)
    wait_until(lambda: all(map(is_gone, sidecars)))


@needs_namespaces
def test_ranks_on_two_machines_find_each_other_as_under_slurm():
    script = (
        "import torch, torch.distributed as dist; dist.init_process_group('paceline'); "
        "dist.all_reduce(x := torch.ones(1 << 20) + dist.get_rank()); print(x.unique())"
    )
    world = f"WORLD_SIZE=2 MASTER_ADDR={network.address(0)} MASTER_PORT=29500"
    ranks = f'for r in 0 1; do RANK=$r {world} ip netns exec pod$r "$@" & done; wait'
    program = [*jobs.python_with_torch(), "-c", script]
    job = finish([*network.inside(2, 1500), "sh", "-c", ranks, "sh", *program])
    assert job.stdout.count("tensor([3.])") == 2, job.stderr


def test_an_unmodified_script_gets_the_weights_that_gloo_gives_it():
    def train(*flags):
        script = [*jobs.python_with_torch(), ROOT / "examples/ddp.py"]
        job = finish([PACELINE, "run", "-n", "2", *flags, "--", *script])
        assert job.returncode == 0, job.stderr
        return sorted(job.stdout.splitlines()), job.stderr.count("groups run on Paceline")

    (ours, announced), (theirs, mistaken) = train("--replace-gloo"), train()
    assert (ours, announced, mistaken) == (theirs, 1, 0)
    assert float(re.search(r"accuracy: (.*)%", ours[1])[1]) >= 95


def mismatches_through_gloo(comm):
    for backend in "gloo", "GLOO", "cpu:gloo", None:
        dist.init_process_group(backend)
        for group in dist.new_group(backend="gloo"), None:
            with pytest.raises(paceline.MismatchError):
                dist.all_reduce(torch.ones(1 + comm.rank), group=group)
        dist.destroy_process_group()


def test_each_way_to_ask_for_gloo_is_replaced():
    jobs.check(jobs.run(mismatches_through_gloo, 2, flags=["--replace-gloo"]), range(2))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [("sys.modules['numpy'] = None", "numpy"), ("sys.version_info = 3, 8", "is too old")],
)
def test_a_python_that_cannot_load_the_package_is_told_why(damage, cause):
    error = finish([sys.executable, "-c", f"import sys; {damage}; import paceline"]).stderr
    assert re.search(f"cannot be loaded: .*{cause}.* It needs CPython 3.10", error), error
