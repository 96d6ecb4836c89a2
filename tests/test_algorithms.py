"""The logarithmic schedules, on real pods and against NumPy.

Ten pods make a cube of eight and two extra pods. Twelve on one node run their checks and allreduces
on a tree. The sizes are above those that travel with the check, and below those for which the cost
model takes the ring, the chain or the direct exchange.
"""

import numpy as np
import paceline
from jobs import expect, on_ranks
from numpy.testing import assert_allclose, assert_array_equal
from paceline._native import Request
from paceline._requests import producing


def data(rank, length, dtype=np.int32):
    return ((np.arange(length) * 7 + rank * 13) % 101).astype(dtype)


def total(comm, length):
    return sum(data(rank, length) for rank in range(comm.size))


def exchange(comm, x, sent, expected):
    """The call behind torch's all-to-all."""
    out = np.zeros(sum(expected), x.dtype)
    return comm._call(
        lambda: producing(x, out, Request.exchange, sent, expected), None, None, False
    )


def reductions(comm):
    for length in (9_001, 20_011):
        x, want = data(comm.rank, length), total(comm, length)
        assert_array_equal(comm.allreduce(x), want)
        assert_array_equal(comm.reduce_scatter(x), np.array_split(want, comm.size)[comm.rank])
        for root in (1, comm.size - 1):
            got = comm.reduce(x, root=root)
            assert_array_equal(got, want if comm.rank == root else None)
        shared = comm.empty(length, np.int32)
        shared[:] = x
        assert_array_equal(comm.allreduce(shared, out=shared), want)

        # Partial results are wider than the input in the first, and narrower in the second.
        halves = x.astype(np.float16)
        assert_allclose(comm.allreduce(halves, "mean"), want / comm.size, rtol=1e-3)
        part = np.array_split(want / comm.size, comm.size)[comm.rank]
        assert_allclose(comm.reduce_scatter(halves, "mean"), part, rtol=1e-3)
        rounded = comm.allreduce(x.astype(np.float32), compress="bfloat16")
        assert_allclose(rounded, want, rtol=0.02)
        assert_array_equal(comm.broadcast(rounded.copy()), rounded)


def movements(comm):
    rank, ranks = comm.rank, range(comm.size)
    blocks = [data(r, 60_000 // comm.size // (1 + r % 3) * (r != 2)) for r in ranks]
    joined = np.concatenate(blocks)
    assert_array_equal(
        comm.allgather(blocks[rank][:4_000]), np.concatenate([b[:4_000] for b in blocks])
    )
    for root in (1, comm.size - 1):
        assert_array_equal(comm.broadcast(data(rank, 70_001), root=root), data(root, 70_001))
        gathered = comm.gather(blocks[rank][:1_500], root=root)
        want = np.concatenate([block[:1_500] for block in blocks])
        assert_array_equal(gathered, want if rank == root else None)
        part = comm.scatter(joined[:8_500] if rank == root else None, root=root)
        assert_array_equal(part, np.array_split(joined[:8_500], comm.size)[rank])


def all_to_all(comm):
    rank, ranks = comm.rank, range(comm.size)
    equal = [np.split(data(src, 256 * comm.size), comm.size) for src in ranks]
    want = np.concatenate([parts[rank] for parts in equal])
    assert_array_equal(comm.alltoall(np.concatenate(equal[rank])), want)

    for scale in (0, 80, 20_000):
        parts = [[data(src + dst, (src + 2 * dst) % 4 * scale) for dst in ranks] for src in ranks]
        x, sent = np.concatenate(parts[rank]), [len(part) for part in parts[rank]]
        want, expected = np.concatenate([p[rank] for p in parts]), [len(p[rank]) for p in parts]
        assert_array_equal(comm.alltoall(x, counts=sent), want)
        assert_array_equal(exchange(comm, x, sent, expected), want)

    whole = data(0, 101 * 103).reshape(101, 103)
    columns = comm.redistribute(np.array_split(whole, comm.size)[rank], 0, 1)
    assert_array_equal(columns, np.array_split(whole, comm.size, axis=1)[rank])


@on_ranks((10, 1), (4, 2), (12, 1))
def test_mid_sized_calls_give_what_numpy_gives(comm):
    reductions(comm)
    movements(comm)
    all_to_all(comm)


@on_ranks((1, 5), (5, 1))
def test_counts_that_differ_name_the_sender_and_the_receiver(comm):
    sent = [2] * comm.size
    expected = [2, 3, 2, 2, 2] if comm.rank == 4 else sent
    text = "input split sizes of rank 1 differ from the output split sizes of rank 4"
    call = lambda: exchange(comm, data(comm.rank, 10), sent, expected)  # noqa: E731
    expect(paceline.MismatchError, [1, 4], call, text)
