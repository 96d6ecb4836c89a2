"""A private network of pods on this machine: one namespace each, joined by a bridge.

A command prefixed with `inside()` runs beside the bridge, in network and mount namespaces of its
own. Nothing there has a route out, and all of it vanishes with the command. Linux allows this
without root unless user namespaces are turned off.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

BRIDGE_ADDRESS = "10.77.0.254"
PODS = "10.77.0.0/25"
INTERFACE = "eth0"
RUN_FLAGS = ["--bind", BRIDGE_ADDRESS, "--pod-wrapper", "ip netns exec pod{pod}"]
"""What `paceline run` needs to put each pod into its namespace."""

_UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


def why_unavailable() -> str | None:
    if missing := [tool for tool in ("ip", "unshare") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    probe = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    return probe.stderr.strip() if probe.returncode else None


def require() -> None:
    if reason := why_unavailable():
        sys.exit(f"the benchmark needs network namespaces: {reason}")


def address(pod: int) -> str:
    return f"10.77.0.{pod + 1}"


def sent_bytes(interface: str = INTERFACE) -> int:
    """By this pod. Headers count once for each batch of packets."""
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def count_bytes_to(pods: Iterable[int]) -> None:
    """Makes `counted_bytes` count what this pod sends to those."""
    rule = f"ip daddr {{ {', '.join(map(address, pods))} }} counter name sent"
    chain = f"chain output {{ type filter hook output priority 0; {rule}; }}"
    subprocess.run(["nft", f"table ip count {{ counter sent {{}}; {chain}; }}"], check=True)


def counted_bytes() -> int:
    listed = subprocess.check_output(["nft", "--json", "list", "counter", "ip", "count", "sent"])
    return int(json.loads(listed)["nftables"][-1]["counter"]["bytes"])


def inside(pods: int, mtu: int) -> list[str]:
    """The words that make the command after them run in a new network."""
    return [*_UNSHARE, sys.executable, __file__, str(pods), str(mtu)]


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pods", type=int, default=2)
    parser.add_argument("--ranks-per-pod", type=int, default=1)
    parser.add_argument("--mtu", type=int, default=1500)
    usage = "for `paceline run`, as in --run-flags='--transport tcp'"
    parser.add_argument("--run-flags", type=shlex.split, default=[], help=usage)


def rerun_as_job(
    pods: int, ranks_per_pod: int, mtu: int, flags: Sequence[str] = (), before: Sequence[str] = ()
) -> None:
    """Runs this program again as every rank of a job in a new network. Exits if that fails."""
    require()
    shape = ["-n", str(pods), "--ranks-per-pod", str(ranks_per_pod)]
    job = ["paceline", "run", *shape, *flags, *RUN_FLAGS, "--", sys.executable, *sys.argv]
    if status := subprocess.call([*inside(pods, mtu), *before, *job]):
        sys.exit(status)


def _build(pods: int, mtu: int) -> None:
    # `ip netns` keeps its names under /run, and these should be ours alone.
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    commands = [
        "link set lo up",
        f"link add bridge0 mtu {mtu} up type bridge",
        f"address add {BRIDGE_ADDRESS}/24 dev bridge0",
    ]
    for pod in range(pods):
        commands += [
            f"netns add pod{pod}",
            f"link add port{pod} mtu {mtu} type veth peer {INTERFACE} mtu {mtu} netns pod{pod}",
            f"link set port{pod} master bridge0 up",
            f"-n pod{pod} link set lo up",
            f"-n pod{pod} link set {INTERFACE} up",
            f"-n pod{pod} address add {address(pod)}/24 dev {INTERFACE}",
            # Where the machine's TCP defaults to BBR, Gloo would run at half its speed.
            f"-n pod{pod} route replace 10.77.0.0/24 dev {INTERFACE} congctl cubic",
        ]
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


if __name__ == "__main__":
    _build(int(sys.argv[1]), int(sys.argv[2]))
    os.execvp(sys.argv[3], sys.argv[3:])
