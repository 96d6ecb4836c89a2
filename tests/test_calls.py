"""What each call gives, when nothing goes wrong."""

import gc
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import jobs
import numpy as np
import paceline
import pytest
from jobs import on_ranks
from numpy.testing import assert_array_equal

LENGTHS = (0, 3, 5000, 1_500_001)


def data(rank, length):
    return np.arange(length, dtype=np.int64) * 31 + rank


@on_ranks((1, 1), (3, 2), (5, 1))
def test_broadcast_fills_or_makes_an_array_from_any_root(comm):
    for root in {0, comm.size // 2, comm.size - 1}:
        for length in LENGTHS:
            x = data(comm.rank, length)
            assert comm.broadcast(x, root=root) is x
            assert_array_equal(x, data(root, length))
            given = data(comm.rank, length) if comm.rank == root or comm.rank % 2 else None
            assert_array_equal(comm.broadcast(given, root=root), data(root, length))
            out = np.zeros(length, np.int64)
            assert comm.broadcast(data(comm.rank, length), root=root, out=out) is out
            assert_array_equal(out, data(root, length))


@on_ranks((1, 1), (3, 2), (5, 1))
def test_allgather_joins_lengths_that_nobody_knew(comm):
    for scale in (0, 1, 700, 150_001):
        blocks = [data(r, 2 * scale * ((r + 2) % 3)).reshape(-1, 2) for r in range(comm.size)]
        assert_array_equal(comm.allgather(blocks[comm.rank]), np.concatenate(blocks), strict=True)
        out = np.empty_like(np.concatenate(blocks))
        assert comm.allgather(blocks[comm.rank], out=out) is out
        assert_array_equal(out, np.concatenate(blocks))
    assert comm.allgather(np.array(comm.rank)).tolist() == list(range(comm.size))


@on_ranks((3, 2))
def test_a_barrier_waits_for_the_last_rank(comm):
    if comm.rank == 5:
        for _ in range(5):
            comm.recv(None)
        comm.barrier()
    else:
        handle = comm.barrier(async_op=True)
        assert not handle.done()
        comm.send(np.zeros(0), 5)
        assert handle.wait() is None and handle.done()


@on_ranks((1, 1), (2, 2))
def test_messages_match_by_sender_and_tag_in_order(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    sends = [
        comm.send(data(comm.rank + tag, length), after, tag=tag, async_op=True)
        for tag in (7, -(2**40))
        for length in LENGTHS
    ]
    for tag in (-(2**40), 7):
        for length in LENGTHS:
            out = np.empty(length, np.int64) if tag == 7 else None
            assert_array_equal(
                comm.recv(before, tag=tag, out=out), data(before + tag, length), strict=True
            )
    for send in sends:
        send.wait()
    comm.send(np.float16(comm.rank), 0, tag=1)
    if comm.rank == 0:
        messages = [comm.recv(None, tag=1) for _ in range(comm.size)]
        assert sorted((int(x), sender) for x, sender in messages) == [
            (r, r) for r in range(comm.size)
        ]


@on_ranks((2, 1))
def test_a_late_receiver_holds_back_its_sender_and_nothing_else(comm):
    messages = [data(index, 4000) for index in range(2000)]
    if comm.rank == 0:
        sends = [comm.send(message, 1, async_op=True) for message in messages]
        assert comm.allreduce(np.ones(1 << 20)).min() == 2
        assert sends[0].done() and not sends[-1].done()
        comm.barrier()
        for send in sends:
            send.wait()
    else:
        comm.allreduce(np.ones(1 << 20))
        comm.barrier()
        for message in messages:
            assert_array_equal(comm.recv(0), message)


@on_ranks((2, 1))
def test_hundreds_of_large_messages_at_once_take_little_of_the_sidecars_memory(comm):
    x = comm.empty(1 << 20, "uint8")
    x[:] = comm.rank
    outs = [np.empty_like(x) for _ in range(300)]
    handles = [comm.recv(1 - comm.rank, out=out, async_op=True) for out in outs]
    comm.barrier()
    handles += [comm.send(x, 1 - comm.rank, async_op=True) for _ in outs]
    for handle in handles:
        handle.wait()
    assert all((out == 1 - comm.rank).all() for out in outs)
    status = Path(f"/proc/{faults.sidecar_pid()}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 100 << 10


@on_ranks((3, 2))
def test_splits_order_by_key_and_nest(comm):
    half = comm.split(comm.rank % 2, key=-comm.rank)
    members = [5, 3, 1] if comm.rank % 2 else [4, 2, 0]
    assert (half.size, half.rank, half.local_rank) == (3, members.index(comm.rank), comm.rank % 2)
    assert half.allgather(comm.rank).tolist() == members
    assert half.broadcast(np.array(comm.rank), root=2) == members[2]
    assert_array_equal(
        half.allreduce(data(comm.rank, 300_000)), sum(data(r, 300_000) for r in members)
    )
    pair = half.split(None if half.rank == 1 else 2**62)
    if half.rank == 1:
        assert pair is None
    else:
        with pair:
            assert pair.allgather(comm.rank).tolist() == members[::2]
        with pytest.raises(paceline.UsageError, match="closed"):
            pair.barrier()
    assert comm.allreduce(1) == 6


@on_ranks((3, 1), (2, 2), flags=["--lanes", "3"])
def test_async_calls_run_unattended_and_finish_in_any_order(comm):
    arrays = [data(comm.rank, length) for length in LENGTHS * 25]
    handles = [
        comm.allreduce(x, out=x, async_op=True, label=f"bucket {i}") for i, x in enumerate(arrays)
    ]
    del handles[3]
    gc.collect()
    jobs.wait_until(handles[-1].done)
    for handle in reversed(handles):
        assert handle.wait() is handle.wait()
    comm.barrier()
    for x in arrays:
        assert_array_equal(x, sum(data(rank, len(x)) for rank in range(comm.size)))


@on_ranks((2, 2))
def test_groups_are_independent_in_threads_and_in_any_order(comm):
    groups = [comm.split(0) for _ in range(6)]
    order = groups if comm.rank % 2 else groups[::-1]
    handles = [group.allreduce(np.ones(3 << 20, np.float32), async_op=True) for group in order]
    assert all((handle.wait() == 4).all() for handle in handles)

    def work(group):
        return [
            int(group.allreduce(np.full(length, step)).sum())
            for step, length in enumerate([1, 99_999] * 5)
        ]

    with ThreadPoolExecutor(6) as pool:
        for sums in pool.map(work, order):
            assert sums == [4 * step * length for step, length in enumerate([1, 99_999] * 5)]


@on_ranks((2, 1))
def test_a_waiting_call_lets_threads_and_signal_handlers_run(comm):
    if comm.rank == 1:
        comm.recv(0)
        return comm.barrier()
    signal.signal(signal.SIGUSR1, lambda *_: comm.send(np.zeros(1), 1))
    main = threading.main_thread().ident

    def interrupt():
        jobs.wait_until(lambda: sys._current_frames()[main].f_code.co_name == "_call")
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=interrupt).start()
    comm.barrier()


@on_ranks((2, 1))
def test_a_forked_child_cannot_use_or_end_its_parents_session(comm):
    group, shared = comm.split(0), comm.empty(100_000, "int8")
    if (child := os.fork()) == 0:
        with pytest.raises(paceline.UsageError, match="after fork"):
            comm.barrier()
        group.close()
        del shared
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    shared[:] = 1
    assert group.allreduce(shared).min() == 2


@pytest.mark.alone  # Among other tests, each of its many round trips would wait for a core.
@on_ranks((2, 1))
def test_closed_groups_and_freed_arrays_leave_descriptors_and_memory_level(comm):
    def churn(times):
        for _ in range(times):
            with comm.split(0) as group:
                group.allreduce(comm.empty(1, "int8"))
                group.group(paceline.Grouping.all(2)).sendrecv(
                    np.ones(9), 1 - comm.rank, 1 - comm.rank
                )
        with paceline.connect() as second:
            second.barrier()

    def resources():
        """Descriptors, shared mappings and KiB of memory, of this process and of its sidecar."""
        comm.barrier()
        return np.array(
            [
                [
                    len(list((process / "fd").iterdir())),
                    (process / "maps").read_text().count("memfd:"),
                    int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1]),
                ]
                for process in (Path("/proc/self"), Path(f"/proc/{faults.sidecar_pid()}"))
            ]
        )

    churn(500)
    before = resources()
    # More than the limit on open communicators, and enough that 300 bytes left by each would show.
    churn(8000)
    jobs.wait_until(
        lambda: comm.allreduce((resources() <= before + np.array([0, 0, 2300])).all(), "land")
    )


def test_outside_a_job_there_is_a_world_of_one():
    with paceline.connect() as comm:
        assert (comm.rank, comm.size, comm.local_rank, comm.epoch) == (0, 1, 0, 1)
        for test in (
            test_broadcast_fills_or_makes_an_array_from_any_root,
            test_allgather_joins_lengths_that_nobody_knew,
            test_messages_match_by_sender_and_tag_in_order,
        ):
            test.on_rank(comm)
        x = np.arange(6.0).reshape(2, 3).T
        for call in (comm.reduce, comm.reduce_scatter, comm.gather, comm.scatter, comm.alltoall):
            assert_array_equal(call(x), x, strict=True)
        for call in (comm.allreduce_many, comm.reduce_scatter_many, comm.allgather_many):
            assert [each.tolist() for each in call([x, [1]])] == [x.tolist(), [1]]
        assert_array_equal(comm.redistribute(x, 0, -1), x)
        assert_array_equal(comm.reshape(x, (2, -1)), x.reshape(2, 3))
        assert_array_equal(comm.sendrecv(x, 0, 0), x)
        assert comm.group("data").size == comm.group(paceline.Grouping(1)).size == 1
        assert comm.allreduce(np.array([-3, 0]), "sum_squares").tolist() == [9, 0]
        assert comm.split(1).size == 1 and comm.split(None) is None and comm.regroup().epoch == 2
        with pytest.raises(paceline.StallError):
            comm.recv(0, timeout=0.01)


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "JOB_COMPLETION_INDEX"])
def test_nobody_trains_alone_by_accident(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(paceline.UsageError, match=variable):
        paceline.connect()


def test_a_missing_sidecar_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PACELINE_SOCKET", str(tmp_path / "absent.sock"))
    with pytest.raises(paceline.PeerLostError, match=r"absent\.sock"):
        paceline.connect()
