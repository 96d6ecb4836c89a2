"""A rank is one process at a time, and a process of a larger job never trains alone."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paceline
import pytest
from jobs import (
    PACELINE,
    check,
    expect,
    finish,
    marker,
    on_ranks,
    python_with_torch,
    run,
    wait_until,
)

REAL_PROCESSES = True

POINTER = "--ranks-per-pod"
CURL = ["curl", "-sS", "--fail-with-body", "--unix-socket"]
ALLREDUCE = "http://paceline/v1/groups/world/allreduce"


def add(number, turn, overlaps):
    """The second worker calls only after the first has its result, or after it has exited."""
    first = marker(f"worker of {os.environ['RANK']}")
    if turn == 1:
        wait_until(marker(f"go {os.environ['RANK']}").exists)
    try:
        comm = paceline.connect()
        print("sum", comm.allreduce(number))
    except paceline.Error as error:
        print("error", error)
    first.touch()
    if turn == 0 and overlaps:
        wait_until(marker(f"done {os.environ['RANK']}").exists)


def starts_two_workers(comm, method, overlaps):
    context = multiprocessing.get_context(method)
    numbers = [10 ** (2 * comm.rank + turn) for turn in range(2)]
    workers = [context.Process(target=add, args=(n, i, overlaps)) for i, n in enumerate(numbers)]
    for worker in reversed(workers):
        worker.start()
    wait_until(marker(f"worker of {comm.rank}").exists) if overlaps else workers[0].join()
    marker(f"go {comm.rank}").touch()
    workers[1].join()
    marker(f"done {comm.rank}").touch()
    workers[0].join()
    with pytest.raises(paceline.Error, match=POINTER):
        comm.barrier()


@pytest.mark.parametrize(
    ("method", "overlaps"), [("fork", True), ("fork", False), ("spawn", False)]
)
def test_two_workers_of_one_rank_fail_the_job(method, overlaps):
    job = run(starts_two_workers, 2, arguments=(method, overlaps))
    check(job, range(2))
    errors = [line for line in job.stdout.splitlines() if line.startswith("error")]
    assert len(errors) >= 2 and all(POINTER in line for line in errors), job.stdout


TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    "program",
    [
        "import paceline; c = paceline.connect(); [c.allreduce(1) for _ in range(9)]",
        "import torch; torch.distributed.init_process_group('paceline')",
    ],
    ids=["connect", "init_process_group"],
)
def test_torchrun_in_each_pod_is_refused(program):
    python = python_with_torch()
    workers = [*TORCHRUN, "--nproc-per-node=2", "--no-python", *python, "-c", program]
    job = finish([PACELINE, "run", "-n", "2", "--", *python, *workers])
    assert job.returncode != 0 and POINTER in job.stderr, job.stderr


@on_ranks((2, 1), flags=["--group", "data=2"])
def test_processes_may_follow_each_other_use_other_groups_or_only_look(comm):
    def python(call):
        program = f"import paceline; comm = paceline.connect(); print({call})"
        return subprocess.check_output([sys.executable, "-c", program], text=True).strip()

    assert [python("comm.allreduce(1)") for _ in range(2)] == ["2", "2"]
    assert comm.allreduce(2) == 4
    assert python("comm.group('data').allreduce(3)") == "6"
    assert python("comm.size") == "2"
    assert finish([PACELINE, "status"]).returncode == 0
    curl = " ".join([*CURL, '"$PACELINE_SOCKET"', ALLREDUCE])
    line = f"{curl} -d [1] | {curl} -d @- | {curl} -d @-; {curl} -d [5]"
    assert subprocess.check_output(line, shell=True).split() == [b"[8.0]", b"[10.0]"]
    assert paceline.connect().allreduce(4) == 8


@on_ranks((2, 1))
def test_two_curls_at_once_are_refused(comm):
    def call(_):
        return finish([*CURL, os.environ["PACELINE_SOCKET"], "-d", "[1]", ALLREDUCE]).stdout

    if comm.rank == 0:
        with ThreadPoolExecutor() as pool:
            assert all(POINTER in json.loads(reply)["detail"] for reply in pool.map(call, "ab"))
        marker().touch()
    else:
        wait_until(marker().exists)
        expect(paceline.PeerLostError, [0], comm.barrier, POINTER)


@pytest.mark.parametrize(
    "variable",
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_NTASKS", "PMIX_RANK"],
)
def test_a_process_of_mpirun_or_slurm_does_not_train_alone(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(paceline.UsageError, match=variable):
        paceline.connect()


def test_a_single_task_may_run_alone_inside_a_larger_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setenv("PMIX_RANK", "0")
    assert paceline.connect().size == 1
