"""Sends what a pod has for other pods through an emulated link. Needs `network.inside()`."""

import contextlib
import fcntl
import json
import math
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import network

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_SOURCE = Path(__file__).with_name("wire") / "src" / "main.rs"
_PROGRAM = _SOURCE.parents[3] / "target" / "wire"


class Link(NamedTuple):
    bits_per_second: float = 1e12
    queue_bytes: float = math.inf
    delay_seconds: float = 0
    jitter_seconds: float = 0
    """Each packet takes up to this much longer, whatever the others take."""
    loss: float = 0
    reordering: float = 0


def _built() -> Path:
    """The emulator needs no library, so it builds in a moment and without Cargo's lock."""
    with _SOURCE.open() as source:
        fcntl.flock(source, fcntl.LOCK_EX)
        if not _PROGRAM.exists() or _PROGRAM.stat().st_mtime < _SOURCE.stat().st_mtime:
            _PROGRAM.parent.mkdir(exist_ok=True)
            subprocess.run(["rustc", "-O", "--edition=2024", _SOURCE, "-o", _PROGRAM], check=True)
    return _PROGRAM


def _set_up(pod: int) -> tuple[int, socket.socket]:
    """Not every kernel has netem, so packets take a detour through a TUN device."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", b"detour", _IFF_TUN | _IFF_NO_PI))
    wire = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, network.INTERFACE.encode())
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
    route = f"route add {network.PODS} dev detour src {network.address(pod)} congctl cubic"
    mtu = Path(f"/sys/class/net/{network.INTERFACE}/mtu").read_text()
    for words in f"link set detour up txqueuelen 10000 mtu {mtu}", route:
        subprocess.run(["ip", *words.split()], check=True)
    return tunnel, wire


def impair(pod: int, link: Link) -> None:
    """From anywhere in the network, and until this process ends."""
    reader, writer = os.pipe()
    inside = ["ip", "netns", "exec", f"pod{pod}", sys.executable, __file__]
    words = [*inside, json.dumps([str(_built()), pod, writer, link])]
    os.set_inheritable(writer, True)
    os.posix_spawnp(words[0], words, os.environ)
    os.close(writer)
    with open(reader) as answer:
        if not answer.read():
            raise RuntimeError(f"the link of pod {pod} could not be set up")


def on_all(pods: int, link: Link) -> list[str]:
    """The words, after `network.inside`, that give all pods this link before a command starts."""
    return [sys.executable, __file__, json.dumps([pods, link])]


def _become_emulator(program: str, pod: int, answer: int, link: list[float]) -> None:
    tunnel, wire = _set_up(pod)
    os.dup2(tunnel, 0)
    os.dup2(wire.fileno(), 1)
    # A real link does not wait for a core.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    with open(answer, "w") as file:
        file.write("ready")
    os.execv(program, [program, *map(str, [pod, *link])])


if __name__ == "__main__":
    given, command = json.loads(sys.argv[1]), sys.argv[2:]
    if not command:
        _become_emulator(*given)
    for each in range(given[0]):
        impair(each, Link(*given[1]))
    os.execvp(command[0], command)
