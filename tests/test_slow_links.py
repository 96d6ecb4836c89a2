"""Zones, and paths that are long or that reorder packets. `bench/slow_links.py` has the speeds."""

import os
import re
import shutil
import sys
import zlib

import network
import numpy as np
import pytest
import wire
from jobs import PACELINE, check, command, finish, needs_namespaces, run

needs_tunnel = pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="no /dev/net/tun")


def values(rank, length):
    return np.arange(length, dtype=np.float32) % 251 + rank


def all_collectives(comm, length):
    """Yields the copies of the array that must cross between two zones, after each right result."""
    inputs, equal = (
        [values(rank, length) for rank in range(comm.size)],
        np.testing.assert_array_equal,
    )
    own, total = inputs[comm.rank], sum(inputs)
    equal(comm.allreduce(own), total)
    yield 2
    equal(comm.reduce_scatter(own), np.array_split(total, comm.size)[comm.rank])
    yield 1
    part = length // comm.size
    equal(comm.allgather(own[:part]), np.concatenate([x[:part] for x in inputs]))
    yield 1
    equal(comm.broadcast(own.copy(), root=3), inputs[3])
    yield 1
    reduced = comm.reduce(own, root=2)
    assert reduced is None if comm.rank != 2 else (reduced == total).all()
    yield 1


def crosses_once(comm):
    assert comm.zone == ["east", "west"][comm.rank % 2]
    network.count_bytes_to(range(1 - comm.rank % 2, comm.size, 2))
    length = 1 << 21
    before = int(comm.allreduce(network.counted_bytes()))
    for copies in all_collectives(comm, length):
        comm.barrier()
        now = int(comm.allreduce(network.counted_bytes()))
        assert 1 < (now - before) / (copies * 4 * length) < 1.1, (now - before, copies)
        before = now


@needs_namespaces
@pytest.mark.skipif(not shutil.which("nft"), reason="nft is not installed")
def test_one_copy_crosses_between_two_zones_whose_ranks_alternate():
    check(run(crosses_once, 8, flags=["--zone", "East, west"], mtu=1500), range(8))


def right_results(comm):
    for length in 24, 20_000, 700_001:
        list(all_collectives(comm, length))


def test_uneven_zones_and_pods_without_one_give_the_right_results():
    check(run(right_results, 5, 2, flags=["--zone", "a,b,a,,a", "--lanes=2"]), range(10))
    job = finish([PACELINE, "run", "-n", "1", "--zone", "z" * 64, "true"])
    assert job.returncode == 2 and "at most 63 bytes" in job.stderr


def sums_and_deals(comm):
    x = np.random.default_rng(comm.rank).standard_normal(2_000_000, np.float32)
    print("digest", zlib.crc32(comm.allreduce(x)), file=sys.stderr)
    list(all_collectives(comm, 400_000))
    dealt = comm.alltoall(np.repeat(np.arange(comm.size) + 10 * comm.rank, 100_000))
    assert (dealt == np.repeat(10 * np.arange(comm.size) + comm.rank, 100_000)).all()


@needs_namespaces
@needs_tunnel
def test_a_long_path_with_jitter_loss_and_a_short_queue_changes_no_bit():
    link = wire.Link(2e8, queue_bytes=3e5, delay_seconds=0.015, jitter_seconds=0.003, loss=0.001)
    job = command(sums_and_deals, 4, flags=network.RUN_FLAGS)
    near, far = (finish([*network.inside(4, 1500), *x, *job]) for x in ([], wire.on_all(4, link)))
    for each in near, far:
        check(each, range(4))
    assert len(set(re.findall(r"digest (\d+)", near.stderr + far.stderr))) == 1
