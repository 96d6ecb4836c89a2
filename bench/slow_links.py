"""Slow, long, uneven and shared links, and zones. Each experiment is a job of its own."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import faults
import network
import numpy as np
import paceline
import wire

MIB = 1 << 20
SHARING_SECONDS = 15
# Two cores can emulate about 25,000 packets a second each way.
LINKS = "--gbit 1 --mtu 9000 --sizes 256M", "--gbit 0.25 --sizes 64M"


def compare(flags: str) -> dict[str, float]:
    """Each contestant's seconds for one allreduce."""
    with tempfile.NamedTemporaryFile() as file:
        words = [
            str(Path(__file__).with_name("compare.py")),
            "--peers",
            "gloo",
            "--json",
            file.name,
        ]
        subprocess.run([sys.executable, *words, *flags.split()], check=True)
        seconds: dict[str, float] = json.load(file)[0]["seconds"]
        return seconds


def compression() -> None:
    seconds = compare("--gbit 1 --sizes 64M --compress int8 bfloat16 --rounds 3")
    for name in "int8", "bfloat16":
        print(f"{name} on 1 Gbit/s: {seconds['Gloo'] / seconds[name]:.2f} times Gloo's speed")
    job(rounding, 4)


def rounding(comm: paceline.Communicator) -> None:
    inputs = [np.random.default_rng(rank).standard_normal(4 * MIB, np.float32) for rank in range(4)]
    exact, sent = np.sum(inputs, 0, np.float64), {}
    for compress in None, None, "bfloat16", "int8":
        before = int(comm.allreduce(network.sent_bytes()))
        result = comm.allreduce(inputs[comm.rank], compress=compress)
        comm.barrier()
        sent[compress] = int(comm.allreduce(network.sent_bytes())) - before
        error = np.linalg.norm(result - exact) / np.linalg.norm(exact)
        if compress and comm.rank == 0:
            print(f"{compress}: {sent[compress] / sent[None]:.1%} of the bytes, error {error:.2%}")


def long_path() -> None:
    for link in LINKS:
        near = compare(f"{link} --delay-ms 0 --rounds 1 --peers")
        # Cubic cuts its window about every 20 s, and the turns must span that.
        far = compare(f"{link} --delay-ms 40 --rounds 5 --peers")
        print(f"80 ms with {link}: {near['Paceline'] / far['Paceline']:.0%} of the speed with none")
    # Gloo would take minutes for the larger arrays.
    seconds = compare("--gbit 1 --mtu 9000 --sizes 16M --rounds 2 --delay-ms 40")
    print(f"80 ms: {seconds['Gloo'] / seconds['Paceline']:.2f} times Gloo's speed")


def jitter() -> None:
    for delay_ms in 0, 10:
        link = f"--gbit 0.25 --sizes 16M --rounds 2 --delay-ms {delay_ms}"
        even, uneven = compare(link), compare(f"{link} --jitter-ms 3")
        costs = ", ".join(f"{who} {uneven[who] / even[who]:.2f}" for who in even)
        print(f"3 ms of jitter on {delay_ms} ms of delay multiplies the time by: {costs}")


def fairness() -> None:
    for rate, queue_kib, delay_ms in (1e9, 64, 0), (3e8, 64, 0), (2e8, 64, 0.25), (1e8, 128, 10):
        link = wire.on_all(2, wire.Link(rate, queue_kib << 10, delay_ms / 1000)) if delay_ms else []
        job(sharing, 2, arguments=[rate, queue_kib, delay_ms], before=link)


def sharing(comm: paceline.Communicator, rate: float, queue_kib: int, delay_ms: float) -> None:
    """One Cubic flow goes from pod 0 to pod 1. With no delay, the queue is the kernel's."""
    if not delay_ms:
        faults.limit_rate(rate, queue_kib << 10)
    received = 0

    def flow() -> None:
        nonlocal received
        buffer = bytearray(MIB)
        while True:
            if comm.rank == 0:
                connection.sendall(buffer)
            else:
                received += connection.recv_into(buffer)

    with socket.create_server((network.address(comm.rank), 0)) as server:
        port = int(comm.broadcast(server.getsockname()[1], root=1))
        to = network.address(1), port
        connection = server.accept()[0] if comm.rank else socket.create_connection(to)
    threading.Thread(target=flow, daemon=True).start()
    x = np.zeros(4 * MIB, np.float32)
    comm.allreduce(x, out=x)
    began, before, ours = time.monotonic(), received, 0
    while comm.agree(time.monotonic() < began + SHARING_SECONDS):
        comm.allreduce(x, out=x)
        ours += x.nbytes
    if comm.rank == 1:
        total = ours + received - before
        used = 8 * total / (time.monotonic() - began) / rate
        print(
            f"{rate / 1e6:.0f} Mbit/s, a queue of {queue_kib} KiB, {delay_ms} ms each way: "
            f"Paceline has {ours / total:.0%} beside TCP, and both use {used:.0%} of the link",
            flush=True,
        )
    comm.barrier()
    # The flow's thread would report that its peer has gone.
    threading.excepthook = lambda _: None


def zones() -> None:
    for flags in [], ["--zone", "a,b"]:
        job(crossing, 8, flags)


def crossing(comm: paceline.Communicator) -> None:
    """The least is one copy each way for an allreduce, and one in all for the others."""
    network.count_bytes_to(range(1 - comm.rank % 2, comm.size, 2))
    x = np.ones(8 * MIB, np.float32)
    calls: dict[str, tuple[Callable[[], object], int]] = {
        "allreduce": (lambda: comm.allreduce(x), 2),
        "reduce_scatter": (lambda: comm.reduce_scatter(x), 1),
        "allgather": (lambda: comm.allgather(x[: len(x) // comm.size]), 1),
        "broadcast": (lambda: comm.broadcast(x, root=3), 1),
    }
    for name, (call, copies) in calls.items():
        before = int(comm.allreduce(network.counted_bytes()))
        call()
        comm.barrier()
        ratio = (int(comm.allreduce(network.counted_bytes())) - before) / (copies * x.nbytes)
        if comm.rank == 0:
            print(f"{name}, with{'' if comm.zone else 'out'} zones: {ratio:.3f} times the least")


def job(
    program: Callable[..., None],
    pods: int,
    flags: Sequence[str] = (),
    arguments: Sequence[object] = (),
    before: Sequence[str] = (),
) -> None:
    os.environ["RANK_PROGRAM"] = json.dumps([program.__name__, arguments])
    network.rerun_as_job(pods, 1, 1500, flags, before)


def main() -> None:
    if "PACELINE_SOCKET" in os.environ:
        name, arguments = json.loads(os.environ["RANK_PROGRAM"])
        globals()[name](paceline.connect(), *arguments)
        return
    experiments = {x.__name__: x for x in (compression, long_path, jitter, fairness, zones)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(experiments)}")
    names = parser.parse_args().names or list(experiments)
    if unknown := set(names) - set(experiments):
        parser.error(f"no experiment is called {unknown.pop()}")
    for name in names:
        experiments[name]()


if __name__ == "__main__":
    main()
