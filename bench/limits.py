"""What this machine can do at all, in GB/s: copy memory, seal packets, and move UDP with GSO."""

import argparse
import json
import os
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import network
import numpy as np
import paceline

_UDP_SEGMENT, _UDP_GRO = 103, 104
SECONDS = 1


def rate(work: Callable[[], int]) -> float:
    start, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        done += work()
    return done / seconds / 1e9


def memory_copy() -> float:
    source, target = np.ones((2, 64 << 20), np.uint8)

    def copy() -> int:
        np.copyto(target, source)
        return len(source)

    return rate(copy)


def aes_gcm(packet_bytes: int) -> float:
    flags = f"-mr -aead -evp aes-128-gcm -seconds {SECONDS} -bytes {packet_bytes}"
    speed = subprocess.run(["openssl", "speed", *flags.split()], capture_output=True, check=True)
    return float(speed.stdout.splitlines()[-1].split(b":")[-1]) / 1e9


def udp(comm: paceline.Communicator, packet_bytes: int) -> float:
    """Each way, while each pod sends a batch for each one that it receives."""
    batch, space = bytes(65507 // packet_bytes * packet_bytes), bytearray(1 << 16)
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        link.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, packet_bytes)
        link.setsockopt(socket.SOL_UDP, _UDP_GRO, 1)
        link.bind((network.address(comm.rank), 7000))
        link.connect((network.address(1 - comm.rank), 7000))
        link.setblocking(False)
        comm.barrier()
        for _ in range(2):
            link.send(batch)

        def exchange() -> int:
            try:
                received = link.recv_into(space)
            except BlockingIOError:
                select.select([link], [], [], 0.01)
                return 0
            link.send(batch)
            return received

        return float(comm.allreduce(rate(exchange), "min"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mtu", type=int, default=1500)
    parser.add_argument("--json", type=Path, help="write the results to this file")
    args = parser.parse_args()
    if "PACELINE_SOCKET" not in os.environ:
        return network.rerun_as_job(2, 1, args.mtu)
    comm, packet_bytes = paceline.connect(), args.mtu - 28
    rates = {"UDP with GSO": udp(comm, packet_bytes)}
    if comm.rank == 0:
        rates["memory copy"] = memory_copy()
        if shutil.which("openssl"):
            rates["AES-GCM"] = aes_gcm(packet_bytes)
        print(*(f"{name} {value:.1f} GB/s" for name, value in rates.items()), sep="   ")
        if args.json:
            args.json.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
