"""Networks as clusters have them: without IPv4, several to a pod, and changing in mid-call."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import faults
import network
import numpy as np
import pytest
from jobs import (
    PACELINE,
    ROOT,
    check,
    command,
    finish,
    gather_outside,
    needs_namespaces,
    run,
    wait_until,
)
from network import sent_bytes
from test_failures import big_sum

from tools import ask

pytestmark = needs_namespaces
needs_ipv6 = pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="no IPv6")
needs_nft = pytest.mark.skipif(not shutil.which("nft"), reason="nft is not installed")
PODS = 3

WITHOUT_IPV4 = """
ip -4 address flush bridge0 && ip address add fd77::ff/64 dev bridge0 nodad
for n in 0 1 2; do
  ip -n pod$n -4 address flush eth0 && ip -n pod$n address add fd77::1$n/64 dev eth0 nodad
done
"""
WITH_A_SECOND_NETWORK = """
ip link add bridge1 up type bridge
for n in 0 1 2; do
  ip link add second$n type veth peer net1 netns pod$n && ip link set second$n master bridge1 up
  ip -n pod$n link set net1 up && ip -n pod$n address add 10.78.0.1$n/24 dev net1
done
"""


def prepared(script):
    return [*network.inside(PODS, 1500), "sh", "-ec", f'{script} exec "$@"', "sh"]


def without_ipv4(function, flags=()):
    flags = [*network.RUN_FLAGS[2:], "--bind=fd77::ff", *flags]
    return finish(prepared(WITHOUT_IPV4) + command(function, PODS, 1, flags))


@needs_ipv6
@pytest.mark.parametrize("transport", ["quic", "tcp"])
def test_a_job_needs_no_ipv4(transport):
    check(without_ipv4(big_sum, ["--lanes=2", f"--transport={transport}"]), range(PODS))


def sums_in_torch(comm):
    import torch
    import torch.distributed as dist

    assert os.environ["MASTER_ADDR"] == "fd77::10"
    dist.init_process_group("paceline")
    dist.all_reduce(x := torch.tensor(10**comm.rank))
    assert x == 111


@needs_ipv6
def test_torch_needs_no_ipv4():
    check(without_ipv4(sums_in_torch), range(PODS))


def sums_over_net1(comm):
    big_sum(comm)
    assert sent_bytes("net1") > 24e6 and sent_bytes("eth0") < 1e5
    assert os.environ["MASTER_ADDR"] == "10.78.0.10"


@pytest.mark.parametrize(
    "flags", [["--interface=NET1"], ["--interface=10.78.0.0/16", "--transport=tcp"]], ids=str
)
def test_calls_take_the_chosen_interface(flags):
    job = command(sums_over_net1, PODS, 1, [*network.RUN_FLAGS, *flags])
    check(finish(prepared(WITH_A_SECOND_NETWORK) + job), range(PODS))


def test_an_mtu_that_is_too_small_for_quic_is_named():
    job = run(big_sum, PODS, mtu=1227)
    assert job.returncode == 1 and "an MTU of 1227, and QUIC needs 1228" in job.stderr
    check(run(big_sum, PODS, mtu=1228), range(PODS))


def test_an_interface_that_a_pod_lacks_is_named_with_those_that_it_has():
    job = run(big_sum, 1, flags=["--interface=ib0"], mtu=1500)
    assert job.returncode == 1 and job.stderr.count("no address on ib0") == 1
    assert "eth0 (10.77.0.1)" in job.stderr
    assert finish([PACELINE, "run", "-n", "1", "--interface=127.0.0.1", "true"]).returncode == 0
    job = finish([PACELINE, "run", "-n", "1", "--interface=10.0.0.0/33", "--", "true"])
    assert job.returncode == 2 and "nor a subnet" in job.stderr


def in_mid_call(comm, disturb):
    """Rank 1 calls `disturb` once a large call is under way. No call may fail for it."""
    x = np.arange(8_000_000)
    comm.barrier()
    if comm.rank == 1:
        before = sent_bytes("eth0")
    gather_outside(comm)
    pending = [comm.allreduce(x + comm.rank, async_op=True) for _ in range(2)]
    if comm.rank == 1:
        wait_until(lambda: sent_bytes("eth0") > before + 4e6)
        # With the sidecar stopped, no call can end before the fault is in place.
        os.kill(faults.sidecar_pid(), signal.SIGSTOP)
        mend = disturb()
        assert not pending[-1].done()
        os.kill(faults.sidecar_pid(), signal.SIGCONT)
        if mend:
            mend()
    for handle in pending:
        np.testing.assert_array_equal(handle.wait(), comm.size * x + sum(range(comm.size)))
    assert comm.allreduce(1) == comm.size and comm.epoch == 1


def shrinking(comm, where):
    def shrink():
        if where == "interface":
            return faults.ip("link set eth0 mtu 1400")
        # The pod's own interface still takes large packets, which then vanish without a word.
        faults.ip("link set eth0 gso_max_size 1400 gso_max_segs 1")
        outside = faults.outside()
        subprocess.run([*outside, "ip", "link", "set", "port1", "mtu", "1400"], check=True)

    def path_mtu():
        [mtus] = [link["mtus"] for link in ask("status")["links"] if link["from"] == 1]
        return mtus[0] if mtus else 0

    comm.barrier()
    wait_until(lambda: comm.rank == 0 or path_mtu() > 8000)
    in_mid_call(comm, shrink)
    wait_until(lambda: comm.rank == 0 or 1350 < path_mtu() <= 1420)
    comm.barrier()


@pytest.mark.parametrize("where", ["interface", "path"])
def test_the_mtu_may_shrink_in_mid_call_and_the_new_one_is_found(where):
    check(run(shrinking, 2, arguments=(where,), mtu=9000), range(2))


def loses_gso(comm):
    in_mid_call(comm, lambda: Path(os.environ["GSO_FAILS_WITH"]).touch())
    assert "no_offload" in [advice["kind"] for advice in ask("status")["advice"]]
    comm.barrier()


def test_gso_may_begin_to_fail_in_mid_call_and_is_reported(tmp_path, monkeypatch):
    shim = tmp_path / "failing_gso.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, ROOT / "tests/double/gso.c"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(shim))
    monkeypatch.setenv("GSO_FAILS_WITH", str(tmp_path / "now"))
    check(run(loses_gso, 2, mtu=1500), range(2))


def walled(comm, hook, seconds):
    def wall():
        chain = f"chain wall {{ type filter hook {hook} priority 0; meta l4proto udp drop; }}"
        subprocess.run(["nft", f"table ip wall {{ {chain}; }}"], check=True)
        return mend

    def mend():
        time.sleep(seconds)
        subprocess.run(["nft", "delete table ip wall"], check=True)

    in_mid_call(comm, wall)


@needs_nft
def test_outgoing_udp_may_be_refused_for_half_a_second():
    check(run(walled, PODS, arguments=("output", 0.5), mtu=1500), range(PODS))


@pytest.mark.alone
@needs_nft
@pytest.mark.parametrize("seconds", [5.5, 7.5])
def test_a_blackout_that_is_shorter_than_the_peer_timeout_loses_nobody(seconds):
    """If the pause between probes went on doubling, it could be as long again."""
    job = run(walled, 2, flags=["--peer-timeout=9.5"], arguments=("input", seconds), mtu=1500)
    check(job, range(2))
