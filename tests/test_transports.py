"""Some of the other files' tests, over TCP. `make test-transports` runs all of them."""

import os
import subprocess

import faults
import jobs
import numpy as np
import pytest
import test_failures as failures
from jobs import check, needs_namespaces, run


@pytest.fixture(params=["tcp", "TCP-Plain"])
def over_tcp(request, monkeypatch):
    monkeypatch.setenv("PACELINE_TRANSPORT", request.param)


def sums_without_udp(comm):
    subprocess.run(["ip", "rule", "add", "ipproto", "udp", "prohibit"], check=True)
    failures.gather_outside(comm)
    failures.big_sum(comm)


@needs_namespaces
def test_large_calls_need_no_udp(over_tcp):
    check(run(sums_without_udp, 3, flags=["--lanes", "2"], mtu=1500), range(3))


def test_survivors_name_a_killed_sidecar_and_go_on(over_tcp):
    failures.test_with_min_pods_the_survivors_regroup_and_go_on(1, "sidecar")


def test_a_rank_that_exits_cleanly_breaks_no_link(over_tcp):
    failures.test_a_rank_that_exits_cleanly_is_lost_only_to_calls_that_it_never_made()


@needs_namespaces
def test_a_link_that_is_broken_one_way_names_both_ends(over_tcp):
    failures.test_a_link_that_is_broken_one_way_names_both_ends_and_costs_one((2, 1))


def test_a_small_socket_buffer_gives_the_same_sums():
    check(run(failures.big_sum, 3, flags=["--socket-buffer", "64K"]), range(3))


def reduces_at_once(comm):
    length = 2_500_003
    inputs = [np.random.default_rng(rank).normal(size=length).astype("f") for rank in range(4)]
    shared = comm.empty(length, "f")
    x = shared[:] = inputs[comm.rank]
    exact = comm.allreduce(x, reproducible=True, async_op=True)
    mean = comm.allreduce(shared, "mean", out=shared, async_op=True)
    block = comm.reduce_scatter(x, "max", async_op=True)
    joined = comm.allgather(x, async_op=True)
    np.testing.assert_array_equal(exact.wait(), sum(inputs))
    np.testing.assert_allclose(mean.wait(), np.mean(inputs, 0), atol=1e-6)
    np.testing.assert_array_equal(block.wait(), np.array_split(np.max(inputs, 0), 4)[comm.rank])
    np.testing.assert_array_equal(joined.wait(), np.concatenate(inputs))


@pytest.mark.parametrize("shape, count", [((4, 1), 2), ((2, 2), 8), ((1, 4), 4)], ids=str)
def test_lanes_share_the_reductions_and_change_no_reproducible_result(shape, count):
    check(run(reduces_at_once, *shape, flags=[f"--lanes={count}"]), range(4))


def lanes(comm, expected):
    tasks = f"/proc/{faults.sidecar_pid()}/task"
    names = [jobs.Path(tasks, task, "comm").read_text() for task in os.listdir(tasks)]
    assert 1 + sum(name.startswith("lane-") for name in names) == expected


def test_pods_that_share_a_machine_get_lanes_only_for_spare_cores():
    check(
        run(lanes, 1, len(os.sched_getaffinity(0)), arguments=(1,)),
        range(len(os.sched_getaffinity(0))),
    )
    check(run(lanes, 1, flags=["--lanes", "3"], arguments=(3,)), [0])


def test_an_unknown_transport_is_refused_with_the_choices():
    job = jobs.finish([jobs.PACELINE, "run", "-n", "1", "--transport", "rdma", "--", "true"])
    assert job.returncode == 2 and "the choices are quic, tcp, tcp-plain" in job.stderr
