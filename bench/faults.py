"""Faults that a rank can cause in its own pod. Those of the network need `network.inside()`."""

import contextlib
import functools
import json
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import network

# What a link with a limit on its rate can queue.
QUEUE_SECONDS, BURST_BYTES = 0.005, 128 << 10


@functools.cache
def sidecar_pid() -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PACELINE_SOCKET"])
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def run_pid() -> int:
    """That of `paceline run`, which is the sidecar's parent."""
    return int(Path(f"/proc/{sidecar_pid()}/stat").read_text().rpartition(")")[2].split()[1])


def outside() -> list[str]:
    """The words that make a command run beside the bridge, instead of in this pod."""
    return ["nsenter", f"--net=/proc/{run_pid()}/ns/net"]


@contextlib.contextmanager
def crowd(thread: int, loops: int) -> Iterator[None]:
    """Confines a thread to one core, at a lower priority than the busy loops that run there."""
    core = {max(os.sched_getaffinity(0))}
    with busy_loops(loops) as pids:
        for each in thread, *pids:
            os.sched_setaffinity(each, core)
        os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + 9)
        yield


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[list[int]]:
    """Gives the ids of so many processes, which each take all the time that they can get."""
    # A loop ends by itself if this process is killed.
    script = f"while kill -0 {os.getpid()}; do :; done"
    busy = [subprocess.Popen(["sh", "-c", script]) for _ in range(count)]
    try:
        yield [loop.pid for loop in busy]
    finally:
        for loop in busy:
            loop.kill()
            loop.wait()


def event_loop_thread() -> int:
    threads = Path(f"/proc/{sidecar_pid()}/task").iterdir()
    return next(int(each.name) for each in threads if (each / "comm").read_text() == "event-loop\n")


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def cut_off() -> None:
    ip(f"link set {network.INTERFACE} down")


def mute_towards(pod: int) -> str:
    """The `ip` command after which packets to that pod vanish, with no error for the sender."""
    return f"neighbour replace {network.address(pod)} dev {network.INTERFACE} lladdr 02:0:0:0:0:1"


def limit_rate(bits_per_second: float, queue_bytes: float | None = None) -> None:
    """Slows the switch port that leads to this pod. It drops what its queue cannot hold."""
    port = Path(f"/sys/class/net/{network.INTERFACE}/iflink").read_text().strip()
    links = json.loads(subprocess.check_output([*outside(), "ip", "-json", "link"]))
    name = next(link["ifname"] for link in links if link["ifindex"] == int(port))
    queue = f"burst {BURST_BYTES} latency {QUEUE_SECONDS}s"
    if queue_bytes:
        queue = f"burst 16k limit {queue_bytes:.0f}"
    shape = f"qdisc add dev {name} root tbf rate {bits_per_second:.0f} {queue}"
    subprocess.run([*outside(), "tc", *shape.split()], check=True)


def lose_packets(share: float) -> None:
    """Drops packets from other pods at random. Every pod must call this.

    A batch would cross veth as one packet and be dropped whole, so senders cut theirs up first.
    """
    offloads = ["tso", "off", "tx-udp-segmentation", "off"]
    subprocess.run(["ethtool", "-K", network.INTERFACE, *offloads], check=True, capture_output=True)
    rule = f"ip saddr {network.PODS} numgen random mod 10000 < {round(share * 10000)} drop"
    chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
    subprocess.run(["nft", f"table ip loss {{ {chain}; }}"], check=True)
