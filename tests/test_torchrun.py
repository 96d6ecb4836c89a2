"""With torchrun as a job's command, its workers are the job's ranks."""

import os
import sys
from pathlib import Path

import pytest
from jobs import PACELINE, finish

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
PROGRAM = """
import os, sys, paceline
comm = paceline.connect()
if "dies" in sys.argv and comm.rank == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(7)
try:
    total = comm.allreduce([comm.rank + 1] * (1 + ("differs" in sys.argv and comm.rank == 2)))
except paceline.PeerLostError:
    total = comm.regroup().allreduce([comm.rank + 1])
print(comm.rank, os.environ["LOCAL_RANK"], total[0], sys.prefix, *sys.argv[1:])
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    return lambda *words, **variables: finish(
        [PACELINE, "run", "-n", "2", *words], cwd=tmp_path, env=os.environ | variables
    )


def check(job, arguments):
    expected = [f"{rank} {rank % 2} 10 {sys.prefix} {arguments}" for rank in range(4)]
    assert (job.returncode, sorted(job.stdout.splitlines())) == (0, expected), job.stderr


def test_the_workers_of_all_pods_form_one_world(run):
    rendezvous = ["--nnodes=2", "--rdzv_endpoint", "127.0.0.1:1", "--rdzv-backend=c10d"]
    words = [TORCHRUN, *rendezvous, "--nproc_per_node", "2", "train.py", "--nnodes", "5"]
    check(run("--", *words), "--nnodes 5")
    module = [sys.executable, "-m", "torch.distributed.run", "-m", "train", "x"]
    check(run("--ranks-per-pod=2", "--", *module, PET_NPROC_PER_NODE="auto", PET_NNODES="2"), "x")
    path = f"{Path(TORCHRUN).parent}:{os.environ['PATH']}"
    check(run("--", "torchrun", "train.py", "y", PET_NPROC_PER_NODE="2", PATH=path), "y")


def test_the_sidecars_check_and_restart_the_workers(run):
    job = run("--", TORCHRUN, "--nproc-per-node=2", "train.py", "differs")
    assert job.returncode == 1 and "rank 2: allreduce(int64[2]" in job.stderr, job.stderr
    job = run("--", TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "train.py", "dies")
    check(job, "dies")
    assert "rank 3 exited with status 7; starting it again (restart 1 of 1)" in job.stderr


def test_options_that_do_not_fit_the_job_are_named(run, tmp_path):
    job = run("--ranks-per-pod=2", "--", TORCHRUN, "--nproc-per-node=3", "train.py")
    assert job.returncode != 0 and not job.stdout
    assert '--nproc-per-node is "3", but the job\'s ranks per pod are 2' in job.stderr

    # It stands in for the real one, which takes seconds to import torch.
    (tmp_path / "torchrun").write_text(f"#!{sys.executable}\nimport sys; print(*sys.argv[1:])")
    (tmp_path / "torchrun").chmod(0o755)
    job = run("--", "./torchrun", "--nproc-per-node=2", "--log-dir", "logs", "train.py")
    assert job.stdout == "--nproc-per-node=2 --log-dir logs train.py\n" * 2
    assert job.stderr.count('Paceline has nothing like torchrun\'s option "log-dir"') == 1
