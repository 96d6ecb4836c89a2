"""Each test plants one fault, and the tools must name it and nothing else.

A busy machine starves sidecars and ranks, so tests that look at a working job run alone.
"""

import functools
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import network
import numpy as np
import paceline
import pytest
import wire
from jobs import (
    PACELINE,
    check,
    command,
    expect,
    finish,
    gather_outside,
    marker,
    needs_namespaces,
    on_ranks,
    passed,
    run,
)

from tools import ask, first, named, needs_nft, tool, train


def faults_in(report):
    """Without the advice that this machine's own settings may deserve."""
    return [each for each in named(report) if each[0] not in ("small_buffer", "throttled")]


def is_warm(status):
    """Whether the job has worked for long enough that lateness would show."""
    return status["links"] and min(link["sent_packets"] for link in status["links"]) > 300


def healthy(comm):
    def look():
        assert not named(status := first("status", is_warm)) and not status["stragglers"]
        assert all(row["calls_per_second"] > 5 for row in status["ranks"])
        assert tool("status").endswith("nothing is wrong\n")
        assert re.search(r"RANK +POD.*(\n +[0-3] .*){4}\n$", tool("top"))
        assert not faults_in(ask("doctor"))

    train(comm, look)


@pytest.mark.alone
def test_a_healthy_job_reports_nothing():
    check(job := run(healthy, 2, 2), range(4))
    assert not job.stderr


def late(comm):
    def look():
        status = first("status", named)
        assert (named(status), status["stragglers"]) == ([("straggler", [2])], [2])
        assert 60 < int(re.search(r"(\d+) ms late", status["findings"][0]["detail"])[1]) < 120
        assert [row["lateness"] > 0.5 for row in status["ranks"]] == [False, False, True, False]

    gather_outside(comm)
    train(comm, look, seconds=0.11 if comm.rank == 2 else 0.02)


@pytest.mark.alone
@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_a_rank_that_is_90_ms_late_is_the_straggler(shape):
    check(run(late, *shape), range(4))


@on_ranks((3, 2))
def test_an_absent_rank_is_named_and_not_those_that_wait_behind_it(comm):
    pair = comm.split(comm.rank // 2)
    if comm.rank == 3:
        status = first("status", lambda status: named(status) and len(status["waits"]) == 2)
        assert (named(status), status["waiting_for"]) == ([("absent", [3])], [2, 3])
        assert re.search(r"rank 2 has waited .* s for rank 3 in barrier", tool("status"))
        assert "others wait for it" in tool("top")
    pair.barrier()
    comm.barrier()


@pytest.mark.alone
@on_ranks((2, 1))
def test_ranks_that_wait_for_each_other_are_a_deadlock(comm):
    receipt = comm.recv(1 - comm.rank, async_op=True)
    gather_outside(comm)
    status = first("status", lambda status: named(status) and len(status["waits"]) == 2)
    assert named(status) == [("deadlock", [0, 1])]
    gather_outside(comm, 1)
    comm.send(np.ones(1), 1 - comm.rank)
    receipt.wait()


def delayed(comm):
    if comm.rank == 1:
        wire.impair(1, wire.Link(delay_seconds=0.02))
    # TCP would remember the round trips from before the delay for five minutes.
    Path("/proc/sys/net/ipv4/tcp_min_rtt_wlen").write_text("2")
    gather_outside(comm)
    slow = [("slow_link", [0, 1]), ("slow_link", [1, 2])][: comm.size - 1]
    if status := train(comm, lambda: first("status", lambda s: len(named(s)) >= len(slow))):
        assert named(status) == slow


@pytest.mark.alone
@needs_namespaces
@pytest.mark.parametrize(("transport", "pods"), [("quic", 3), ("tcp", 2)])
def test_a_slow_link_is_named_and_makes_no_straggler(transport, pods):
    check(run(delayed, pods, flags=["--transport", transport], mtu=1500), range(pods))


def run_behind(packets, function, mtu=1500, flags=()):
    """Puts up a firewall in each pod before anything runs there. It sees packets, not batches."""
    chain = f"chain input {{ type filter hook input priority 0; {packets} drop; }}"
    script = f"ethtool -K {network.INTERFACE} tx-udp-segmentation off >/dev/null"
    script += f' && nft "table ip wall {{ {chain}; }}" && exec "$@"'
    wrapper = f"ip netns exec pod{{pod}} sh -c '{script}' sh"
    flags = [*flags, "--bind", network.BRIDGE_ADDRESS, "--pod-wrapper", wrapper]
    return finish(network.inside(2, mtu) + command(function, 2, 1, flags))


def narrow(comm):
    def is_found(report):
        return re.search(r"only about (14\d\d|1500) bytes, but .* is 9000", str(report["findings"]))

    if report := train(comm, lambda: first("doctor", is_found)):
        assert faults_in(report) == [("path_mtu", [0, 1])]


@pytest.mark.alone
@needs_namespaces
@needs_nft
def test_a_path_mtu_below_the_interfaces_is_named():
    check(run_behind("meta l4proto udp ip length 1501-9000", narrow, mtu=9000), range(2))


def blocked(comm):
    if comm.rank == 0:
        report = first("doctor", lambda report: "unreachable" in str(report))
        assert faults_in(report) == [("unreachable", [0, 1])]
    gather_outside(comm)
    with pytest.raises(paceline.PeerLostError, match=r"NetworkPolicy.*UDP"):
        comm.barrier()
    gather_outside(comm, 1)


@needs_namespaces
@needs_nft
def test_blocked_udp_is_named_by_the_doctor_and_in_the_jobs_own_error():
    job = run_behind("meta l4proto udp", blocked, flags=["--peer-timeout=3"])
    assert passed(job) == [0, 1], job.stdout + job.stderr


@on_ranks((2, 2), (3, 1), flags=["--check-finite"])
def test_the_rank_that_gave_a_nan_is_named(comm):
    for size, dtype, value in (3, "f4", np.nan), (1 << 20, "f2", np.inf), (9, "f8", -np.inf):
        values = np.ones(size, dtype)
        assert comm.allreduce(values)[-1] == comm.size
        values[-1] = value if comm.rank == 2 else 1
        expect(paceline.NonFiniteError, [2], functools.partial(comm.allreduce, values))
        assert np.isfinite(comm.allgather(values)).sum() == comm.size * size - 1


@on_ranks((2, 1))
def test_a_nan_passes_unless_the_job_checks(comm):
    assert np.isnan(comm.allreduce(np.array([np.nan if comm.rank else 1.0]))[0])


def slices(file):
    events = json.loads(file.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["name"] != "moving"]


@on_ranks((2, 2))
def test_the_trace_has_a_bounded_number_of_every_ranks_last_calls(comm):
    for _ in range(5000):
        comm.barrier()
    comm.allreduce(np.ones(3), label='the "last"\n')
    gather_outside(comm)
    if comm.rank == 1:
        assert finish([PACELINE, "trace", "-o", marker()]).returncode == 0
        calls = slices(marker())
        last = [call["pid"] - 1 for call in calls if call["args"]["label"] == 'the "last" ']
        assert last == [0, 1, 2, 3] and 4 * 256 <= len(calls) < 4 * 5000
    gather_outside(comm, 1)


def dying(comm):
    comm.allreduce(np.ones(3), label="its last")
    gather_outside(comm)
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    comm.barrier()


def test_the_dead_trainers_last_calls_outlive_the_job(tmp_path):
    job = run(dying, 2, flags=["--trace", file := tmp_path / "last.json"])
    calls = [(call["pid"] - 1, call["name"], call["args"]["label"]) for call in slices(file)]
    assert job.returncode and (1, "allreduce", "its last") in calls, job.stderr


def test_the_tools_say_when_there_is_no_job(tmp_path):
    for name in "status", "top", "trace", "doctor":
        done = finish([PACELINE, name, "--socket", tmp_path / "none"])
        assert done.returncode == 1 and "does not answer" in done.stderr


@pytest.mark.alone
@on_ranks((2, 1), flags=["--peer-timeout=60"])
def test_a_frozen_sidecar_is_named_and_not_its_rank(comm):
    pid = int(comm.broadcast(faults.sidecar_pid(), root=1))
    gather_outside(comm)
    if comm.rank == 0:
        os.kill(pid, signal.SIGSTOP)
        try:
            with ThreadPoolExecutor() as pool:
                status, trace = pool.map(ask, ["status", "trace"])
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (named(status), trace["silent_pods"]) == ([("silent", [1])], 1)
    gather_outside(comm, 1)
