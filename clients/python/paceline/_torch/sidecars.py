"""Sidecars for ranks that torchrun, `mp.spawn` or Slurm has started. They meet in torch's store.

Rank 0 hears where each rank is, and starts the coordinator. The first rank of each pod starts that
pod's sidecar. A store outlives restarts with its keys, so every key holds a word that its reader
has just made up.
"""

from __future__ import annotations

import importlib.metadata
import ipaddress
import itertools
import json
import os
import secrets
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from paceline._errors import Error, StallError, name_ranks

_PROTOCOL = 1
_RANKS_PER_POD = 256

# A rank that is ahead may reach rank 0's old store as it makes the group anew. While that store
# exists, the next one on its port is the same server.
_last_store: list[Store] = []
_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _forget_lifelines() -> None:
    """A forked worker must not keep its parent's place after the parent has gone."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_forget_lifelines)


def start(store: Store, rank: int, size: int, timeout: timedelta) -> tuple[str, socket.socket]:
    """The path of this rank's socket, and a connection whose end is the rank's."""
    meeting = _Meeting(PrefixStore(f"paceline/{_PROTOCOL}", store), size, timeout)
    _last_store[:] = [store] * (size > 1)
    own = {"word": secrets.token_hex(8), "place": _place(), "address": _own_address(store)}
    own["node"] = socket.gethostname()
    task = meeting.lead(own) if rank == 0 else meeting.follow(own, rank)
    if "order" in task:
        task = meeting.hand_on(task["pod"], lambda: _attach(task["order"], len(task["pod"])))
    if "error" in task:
        raise Error(task["error"])
    path, lifeline_path = task["seat"]
    lifeline = socket.socket(socket.AF_UNIX)
    lifeline.connect(lifeline_path)
    _lifelines.add(lifeline)
    return path, lifeline


class _Meeting:
    def __init__(self, store: Store, size: int, timeout: timedelta) -> None:
        self._store, self._size, self._timeout = store, size, timeout

    def _wait(self, is_ready: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
        deadline, pause = time.monotonic() + self._timeout.total_seconds(), 0.001
        while not is_ready():
            if time.monotonic() > deadline:
                ranks = missing()
                who = name_ranks(ranks)
                raise StallError(f"{who} did not call init_process_group in {self._timeout}", ranks)
            time.sleep(pause := min(pause * 1.3, 0.25))

    def _take(self, key: str) -> Any:
        value = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return value

    def lead(self, own: dict[str, Any]) -> Any:
        self._store.set("round", own["word"])
        keys = [f"{own['word']}/{rank}" for rank in range(1, self._size)]
        self._wait(lambda: not keys or self._store.check(keys), lambda: self._absent(own["word"]))
        members = [own, *map(self._take, keys)]
        self._store.delete_key("round")
        first, *others = pods = _pods(members)

        def start_first() -> Any:
            order = {"address": _leader_address(members), "nodes": [p[0]["node"] for p in pods]}
            answer = _attach({"lead": order}, len(first))
            for pod, invitation in zip(others, answer["invitations"][1:], strict=True):
                task = {"order": {"join": invitation}, "pod": pod}
                self._store.set(pod[0]["word"], json.dumps(task))
            return answer

        return self.hand_on(first, start_first, bystanders=members[len(first) :])

    def _absent(self, word: str) -> list[int]:
        return [rank for rank in range(1, self._size) if not self._store.check([f"{word}/{rank}"])]

    def follow(self, own: dict[str, Any], rank: int) -> Any:
        answered = [""]

        def has_task() -> bool:
            word = self._store.compare_set("round", "none", "none").decode()
            if word not in ("none", answered[0]):
                answered[0] = word
                self._store.set(f"{word}/{rank}", json.dumps(own))
            return bool(self._store.check([own["word"]]))

        def missing() -> list[int]:
            return (self._absent(answered[0]) if answered[0] else []) or [0]

        self._wait(has_task, missing)
        return self._take(own["word"])

    def hand_on(self, pod: list[Any], attach: Callable[[], Any], bystanders: Any = ()) -> Any:
        """Starts the pod's sidecar, and gives its other ranks their seats, or else the error."""
        try:
            tasks = [{"seat": seat} for seat in attach()["seats"]]
        except (Error, OSError) as error:
            pod = [*pod, *bystanders]
            tasks = [{"error": f"cannot start a sidecar on {pod[0]['node']}: {error}"}] * len(pod)
        for member, task in zip(pod[1:], tasks[1:], strict=True):
            self._store.set(member["word"], json.dumps(task))
        return tasks[0]


def _place() -> list[Any]:
    """Ranks in one place can share a sidecar. The first two entries say which network they see."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [boot, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")), os.geteuid()]


def _pods(members: list[Any]) -> list[list[Any]]:
    """Runs of ranks in one place. All pods of a job have the same number of ranks."""
    runs = [len(list(run)) for _, run in itertools.groupby(members, lambda each: each["place"])]
    size = max(n for n in range(1, _RANKS_PER_POD + 1) if not any(run % n for run in runs))
    return [members[first : first + size] for first in range(0, len(members), size)]


def address_towards(host: str) -> str:
    family, *_, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This looks up a route, and sends nothing.
        return str(probe.getsockname()[0])


def _own_address(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    try:
        own = address_towards(getattr(store, "host", None) or socket.gethostname())
    except OSError:
        return None
    return None if ipaddress.ip_address(own).is_loopback else own


def _leader_address(members: list[Any]) -> str:
    if chosen := os.environ.get("PACELINE_ADDRESS", "").strip():
        return chosen
    remote = [each["address"] for each in members if each["place"][:2] != members[0]["place"][:2]]
    if not remote:
        return "127.0.0.1"
    if known := next(filter(None, remote), None):
        return address_towards(known)
    raise Error("set PACELINE_ADDRESS to an address of rank 0 that the other machines can reach")


def _program() -> str:
    """The command of this very package, whether or not its environment is on the PATH."""
    installed = [f for f in importlib.metadata.files("paceline") or [] if f.name == "paceline"]
    provided = Path(__file__).parents[3] / "paceline"  # A pod's launcher.
    return str(installed[0].locate() if installed else provided)


def _attach(order: Any, ranks: int) -> Any:
    # It must outlive a signal to the ranks' process group, to tell the others of their end.
    process = subprocess.Popen(
        [_program(), "attach", f"--protocol={_PROTOCOL}", f"--ranks-per-pod={ranks}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PACELINE_LOG": "error", **os.environ},
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    with process.stdin, process.stdout:
        process.stdin.write(json.dumps(order).encode())
        process.stdin.close()
        answer = process.stdout.readline()
    threading.Thread(target=process.wait, daemon=True).start()
    if not answer:
        raise Error("it ended at once, and has said why on standard error")
    return json.loads(answer)
