"""Open MPI as a contestant. Only `mpirun` can start its ranks, so each of ours has a twin in the
same pod, which sleeps until it is asked for a turn.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection, Listener

import network
import paceline
import turns
from collectives import Collective


class Twin:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def timed(self, collective: str, size: int) -> turns.Turn:
        def turn(calls: int) -> float:
            self._connection.send((collective, size, calls))
            return float(self._connection.recv())

        return turn


@contextlib.contextmanager
def twin(comm: paceline.Communicator, pods: int) -> Iterator[Twin]:
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(tempfile.TemporaryDirectory())
        folder = bytes(comm.broadcast(bytearray(own.encode()))).decode()
        listener = stack.enter_context(Listener(f"{folder}/{comm.rank}"))
        comm.barrier()
        if comm.rank == 0:
            mpirun = stack.enter_context(_start(folder, pods, comm.size // pods))
            threading.Thread(target=_fail_with, args=[mpirun], daemon=True).start()
        yield Twin(stack.enter_context(listener.accept()))


def _fail_with(mpirun: subprocess.Popen[bytes]) -> None:
    if status := mpirun.wait():
        os._exit(status)


def _start(folder: str, pods: int, ranks_per_pod: int) -> subprocess.Popen[bytes]:
    # To Open MPI all pods are one machine, so it can have shared memory for all pairs or for none.
    settings = {"pml": "ob1", "btl": "self,vader" if pods == 1 else "self,tcp"}
    settings["btl_tcp_if_include"] = network.INTERFACE
    settings["mpi_yield_when_idle"] = str(int(pods * ranks_per_pod > len(os.sched_getaffinity(0))))
    environment = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    environment["PMIX_MCA_ptl_base_if_include"] = network.INTERFACE
    environment["PMIX_MCA_ptl_base_remote_connections"] = "1"
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for pod in range(pods):
        command += [":"] * (pod > 0) + ["-n", str(ranks_per_pod), "ip", "netns", "exec"]
        command += [f"pod{pod}", sys.executable, __file__, folder]
    return subprocess.Popen(command, env=os.environ | environment, stdin=subprocess.DEVNULL)


def _serve(folder: str) -> None:
    from mpi4py import MPI

    world, prepared = MPI.COMM_WORLD, None
    with Client(f"{folder}/{world.rank}") as connection, contextlib.suppress(EOFError):
        while True:
            name, size, calls = connection.recv()
            if prepared != (name, size):
                turn = turns.timed(Collective(name, size, world.rank, world.size).with_mpi())
                prepared = name, size
            connection.send(turn(calls))


if __name__ == "__main__":
    _serve(sys.argv[1])
