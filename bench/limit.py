"""The bare allreduce in `limit/` as a contestant. It shows what the machine allows at best."""

import contextlib
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import network
import paceline
from turns import Turn

PROGRAM = Path(__file__).parents[1] / "target/release/paceline-limit"
PORT = 7000


@contextlib.contextmanager
def twin(comm: paceline.Communicator, mtu: int) -> Iterator[Callable[[int], Turn]]:
    """Starts the program beside each of two ranks. The result makes a turn for a size."""
    ends = [f"{network.address(pod)}:{PORT}" for pod in (comm.rank, 1 - comm.rank)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [PROGRAM, *ends, str(mtu)], stdin=pipe, stdout=pipe, text=True
    ) as process:
        orders, answers = process.stdin, process.stdout
        assert orders and answers
        answers.readline()
        comm.barrier()

        def turn(size: int, calls: int) -> float:
            print(size, calls, file=orders, flush=True)
            return float(answers.readline())

        yield lambda size: lambda calls: turn(size, calls)
