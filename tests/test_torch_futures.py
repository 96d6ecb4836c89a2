"""What a `Work` says after a failure, and the order of the calls that callbacks make."""

import time

import paceline
import pytest
import torch
import torch.distributed as dist
from jobs import PACELINE, finish, python_with_torch, wait_until
from torch_ranks import SIZE, folder, on_ranks


def future_of_a_call(group=None):
    return dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()


@on_ranks
def test_a_work_that_failed_says_so(rank):
    good = dist.all_reduce(torch.ones(1), async_op=True)
    bad = dist.all_reduce(torch.ones(1 + (rank == 1)), group=dist.new_group(), async_op=True)
    wait_until(lambda: good.is_completed() and bad.is_completed())
    assert (good.is_success(), bad.is_success()) == (True, False)
    assert good.exception() is None and isinstance(bad.exception(), paceline.MismatchError)


def test_a_work_or_a_future_that_nobody_asks_fails_its_process(full_shutdown):
    program = """if True:
        import contextlib, torch, torch.distributed as dist
        dist.init_process_group("paceline")
        rank = dist.get_rank()
        work = dist.all_reduce(torch.ones(1 + rank), group=dist.new_group(), async_op=True)
        if rank > 0:
            future = work.get_future().then(lambda done: done.value())
        if rank == 2:
            with contextlib.suppress(RuntimeError):
                future.wait()
        for _ in range(20):
            dist.all_reduce(torch.ones(1), async_op=True)
        dist.destroy_process_group()"""
    rank = [*python_with_torch(), "-c", program]
    report = ["sh", "-c", '"$@"; echo "$RANK ends with $?"', "sh", *rank]
    job = finish([PACELINE, "run", "-n", "3", "--", *report])
    assert sorted(job.stdout.splitlines()) == ["0 ends with 1", "1 ends with 1", "2 ends with 0"]
    assert job.stderr.count("nobody waited for failed") == 2, job.stderr


@on_ranks
def test_the_callbacks_of_messages_keep_their_places(rank):
    values = [torch.tensor([1.0]), torch.tensor([100.0])]

    def callback(i):
        time.sleep(0.15 * (rank == i == 0))  # The sleep is the slow work.
        dist.all_reduce(values[i])

    futures = [dist.irecv(torch.ones(1), rank ^ 1, tag=i).get_future() for i in range(2)]
    ends = [future.then(lambda _, i=i: callback(i)) for i, future in enumerate(futures)]
    (folder() / f"attached {rank}").touch()
    wait_until((folder() / f"attached {rank ^ 1}").exists)
    for i in range(2):
        dist.send(torch.ones(1), rank ^ 1, tag=i)
    torch.futures.wait_all(ends)
    assert [x.item() for x in values] == [SIZE, 100 * SIZE]


@on_ranks
def test_a_slow_callback_keeps_its_place(rank):
    """Rank 0 attaches its callbacks before its futures complete, and the others after."""
    first, second, third = dist.new_group(), dist.new_group(), dist.new_group()
    for case, groups in enumerate([(first, first, third), (first,) * 3, (first, second, third)]):
        values = [torch.tensor([1.0]), torch.tensor([100.0])]

        def callback(i, values=values, group=groups[2]):
            time.sleep(0.15 * (rank == i == 0))  # The sleep is the slow work.
            dist.all_reduce(values[i], group=group)

        if rank != 0:
            wait_until((folder() / f"attached {case}").exists)
        futures = [future_of_a_call(group) for group in groups[:2]]
        if rank != 0:
            torch.futures.wait_all(futures)
        ends = [future.then(lambda _, i=i, f=callback: f(i)) for i, future in enumerate(futures)]
        (folder() / f"attached {case}").touch()
        torch.futures.wait_all(ends)
        assert [x.item() for x in values] == [SIZE, 100 * SIZE]


@on_ranks
def test_a_call_of_the_program_comes_after_those_of_an_earlier_callback(rank):
    inner, outer = torch.tensor([1.0]), torch.tensor([100.0])

    def callback(_):
        time.sleep(0.15 * (rank == 0))  # The sleep is the slow work.
        dist.all_reduce(inner)

    if rank != 0:
        wait_until((folder() / "attached").exists)
    future = future_of_a_call()
    if rank != 0:
        future.wait()
    end = future.then(callback)
    (folder() / "attached").touch()
    dist.all_reduce(outer)
    end.wait()
    assert (inner.item(), outer.item()) == (SIZE, 100 * SIZE)


@on_ranks
def test_callbacks_start_in_order_and_may_wait_for_a_later_one(rank):
    started = []

    def first(_):
        time.sleep(0.15)  # The sleep is the slow work.
        started.append("first")
        return second.wait() + 1

    if rank != 0:
        wait_until((folder() / "attached").exists)
    futures = [future_of_a_call() for _ in range(2)]
    if rank == 0:
        second = futures[1].then(lambda _: started.append("second") or 1)
        end = futures[0].then(first)
        (folder() / "attached").touch()
        assert end.wait() == 2 and started == ["first", "second"]


def test_a_callback_that_is_overtaken_is_refused():
    from paceline._torch import callbacks

    other = callbacks.Order()
    origin = callbacks.Origin(callbacks.Order())
    _, in_turn = callbacks.attach(origin, lambda _: callbacks.take_place(other, None))
    callbacks.take_place(other, None)
    with pytest.raises(paceline.UsageError, match="may not agree on their order"):
        in_turn(None)


@on_ranks
def test_the_average_of_integers_is_rounded_towards_zero(rank):
    average = dist.ReduceOp.AVG
    for dtype, values in (torch.int64, [-3, 2**60, 7]), (torch.uint8, [250, 0, 7]):
        inputs = [
            torch.tensor([v + (r == 0) for v in values * SIZE], dtype=dtype) for r in range(4)
        ]
        sums = [sum(int(x[i]) for x in inputs) for i in range(len(values))]
        means = [abs(total) // SIZE * (1 if total > 0 else -1) for total in sums]
        dist.all_reduce(x := inputs[rank].clone(), average)
        assert (x.dtype, x.tolist()) == (dtype, means * SIZE)
        dist.reduce(x := inputs[rank].clone(), 1, average)
        assert x.tolist() == (means * SIZE if rank == 1 else inputs[rank].tolist())
        dist.reduce_scatter_tensor(x := torch.empty(3, dtype=dtype), inputs[rank], average)
        assert x.tolist() == means
    with pytest.raises(paceline.MismatchError):
        dist.all_reduce(torch.tensor(1), average if rank else dist.ReduceOp.SUM)
