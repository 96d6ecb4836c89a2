"""Faults that a rank can cause in its own pod. Those of the network need `network.inside()`."""

import contextlib
import fcntl
import functools
import itertools
import json
import os
import queue
import random
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import network

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# How many packets pass one that is reordered. QUIC and TCP take three for a sign of loss.
_OVERTAKERS = 5


@functools.cache
def sidecar_pid() -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PACELINE_SOCKET"])
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


@contextlib.contextmanager
def crowd(thread: int, loops: int) -> Iterator[None]:
    """Confines a thread to one core, at a lower priority than the busy loops that run there."""
    core = {max(os.sched_getaffinity(0))}
    # A loop ends by itself if this process is killed.
    script = f"while kill -0 {os.getpid()}; do :; done"
    busy = [subprocess.Popen(["sh", "-c", script]) for _ in range(loops)]
    try:
        for each in thread, *(loop.pid for loop in busy):
            os.sched_setaffinity(each, core)
        os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + 9)
        yield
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


def limit_rate(bits_per_second: float) -> None:
    """Slows the switch port that leads to this pod. It queues 5 ms of packets, and drops more."""
    port = Path(f"/sys/class/net/{network.INTERFACE}/iflink").read_text().strip()
    # The ports are in the namespace of `paceline run`, which is this process's parent.
    outside = ["nsenter", f"--net=/proc/{os.getppid()}/ns/net"]
    links = json.loads(subprocess.check_output([*outside, "ip", "-json", "link"]))
    name = next(link["ifname"] for link in links if link["ifindex"] == int(port))
    shape = f"qdisc add dev {name} root tbf rate {bits_per_second:.0f} burst 128k latency 5ms"
    subprocess.run([*outside, "tc", *shape.split()], check=True)


def lose_packets(share: float) -> None:
    """Drops packets from other pods at random. Every pod must call this.

    A batch would cross veth as one packet and be dropped whole, so senders cut theirs up first.
    """
    offloads = ["tso", "off", "tx-udp-segmentation", "off"]
    subprocess.run(["ethtool", "-K", network.INTERFACE, *offloads], check=True, capture_output=True)
    rule = f"ip saddr {network.PODS} numgen random mod 10000 < {round(share * 10000)} drop"
    chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
    subprocess.run(["nft", f"table ip loss {{ {chain}; }}"], check=True)


def impair(pod: int, *, delay_seconds: float = 0, loss: float = 0, reordering: float = 0) -> None:
    """Delays, drops and reorders what this pod sends to others, until the process ends.

    Not every kernel has netem, so packets take a detour through a TUN device and two threads.
    """
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", b"detour", _IFF_TUN | _IFF_NO_PI))
    wire = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, network.INTERFACE.encode())
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        chance = random.Random(pod)
        # Packets that wait to be overtaken, by the count at which each goes on.
        held: dict[int, bytes] = {}
        for count in itertools.count():
            packet = os.read(tunnel, 1 << 16)
            due = time.monotonic() + delay_seconds
            if packet[0] >> 4 == 4 and chance.random() >= loss:
                if chance.random() < reordering:
                    held[count + _OVERTAKERS] = packet
                else:
                    on_the_way.put((due, packet))
            if count in held:
                on_the_way.put((due, held.pop(count)))

    def deliver() -> None:
        while True:
            due, packet = on_the_way.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            wire.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))

    for work in take, deliver:
        threading.Thread(target=work, daemon=True).start()
    ip("link set detour up txqueuelen 10000")
    ip(f"route add {network.PODS} dev detour src {network.address(pod)} congctl cubic")
