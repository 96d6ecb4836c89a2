"""The calls of `torch.distributed`, against plain loops over every rank's input."""

import functools
import os
import signal
from datetime import timedelta

import paceline
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import expect, wait_until
from torch.testing import assert_close
from torch_ranks import SIZE, folder, on_ranks, run

RANKS = range(SIZE)
Op = dist.ReduceOp


def data(rank, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in every type."""
    return torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def total(*shape, ranks=RANKS):
    return sum(data(rank, *shape) for rank in ranks)


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


@on_ranks
def test_every_operator_reduces_every_type(rank):
    ordered = {
        Op.SUM: torch.add,
        Op.PRODUCT: torch.mul,
        Op.MIN: torch.minimum,
        Op.MAX: torch.maximum,
    }
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    cases = [(dtype, ordered) for dtype in floats] + [(torch.complex64, {Op.SUM: torch.add})]
    cases += [(dtype, ordered | bitwise) for dtype in (torch.uint8, torch.int32, torch.int64)]
    cases += [(torch.bool, {Op.SUM: torch.logical_or, Op.MIN: torch.logical_and})]
    for dtype, operators in cases:
        inputs = [(data(r, 50) - int(dtype == torch.bool)).to(dtype) for r in RANKS]
        for op, combine in operators.items():
            dist.all_reduce(x := inputs[rank].clone(), op)
            same(x, functools.reduce(combine, inputs))
    dist.all_reduce(x := data(rank, 300_000), Op.AVG)
    same(x, total(300_000) / SIZE)


@on_ranks
def test_tensors_may_be_strided_empty_tracked_or_of_inference_mode(rank):
    for async_op in False, True:
        whole, empty, tracked = data(rank, 6, 8), torch.empty(0, 3), data(rank).requires_grad_()
        with torch.inference_mode():
            inferred = data(rank, 4, 5).T
        tensors = whole[:, ::2], empty, tracked, inferred
        for work in [dist.all_reduce(x, async_op=async_op) for x in tensors]:
            assert work is None or work.get_future().wait()
        same((whole[:, ::2], whole[:, 1::2]), (total(6, 8)[:, ::2], data(rank, 6, 8)[:, 1::2]))
        same((tracked.detach(), inferred), (total(), total(4, 5).T))


@on_ranks
def test_rooted_calls(rank):
    for root in 0, 3:
        dist.broadcast(x := data(rank, 3, 2), root)
        same(x, data(root, 3, 2))
        dist.reduce(x := data(rank, 5), root)
        same(x, total(5) if rank == root else data(rank, 5))
        parts = [torch.empty(2, 3) for _ in RANKS] if rank == root else None
        dist.gather(data(rank, 2, 3), parts, root)
        same(parts, parts and [data(r, 2, 3) for r in RANKS])
        dist.scatter(x := torch.empty(2, 3), parts, root)
        same(x, data(rank, 2, 3))


@on_ranks
def test_gathering_and_scattering_calls_take_even_and_uneven_parts(rank):
    for rows in [3] * SIZE, [2, 0, 5, 1]:
        dist.all_gather(parts := [torch.empty(n, 2) for n in rows], data(rank, rows[rank], 2))
        same(parts, [data(r, rows[r], 2) for r in RANKS])
        dist.reduce_scatter(x := torch.empty(rows[rank]), [data(rank, n) for n in rows])
        same(x, total(rows[rank]))
        sent, expected = data(rank, sum(rows), 2), [data(r, sum(rows), 2) for r in RANKS]
        expected = [each.split(rows)[rank] for each in expected]
        dist.all_to_all(parts := [torch.empty_like(e) for e in expected], list(sent.split(rows)))
        same(parts, expected)
        dist.all_to_all_single(
            x := torch.empty(SIZE * rows[rank], 2), sent, [rows[rank]] * SIZE, rows
        )
        same(x, torch.cat(expected))
    x = torch.zeros(SIZE, 100_000)
    x[rank] = data(rank, 100_000)
    dist.all_gather_into_tensor(x.view(-1), x[rank])
    same(x, torch.stack([data(r, 100_000) for r in RANKS]))
    x = data(rank, SIZE, 100_000)
    dist.reduce_scatter_tensor(x[rank], x.view(-1), Op.AVG)
    same(x[rank], total(SIZE, 100_000)[rank] / SIZE)


@on_ranks
def test_coalesced_and_functional_forms(rank):
    world, lengths = dist.group.WORLD, (4, 8, 40_000)
    inputs, sums = [data(rank, n) for n in lengths], [total(n) for n in lengths]
    gathered = [torch.cat([data(r, n) for r in RANKS]) for n in lengths]
    blocks = [x.chunk(SIZE)[rank] for x in sums]
    with dist._coalescing_manager():
        for x in (copies := [x.clone() for x in inputs]):
            dist.all_reduce(x)
    same(copies, sums)
    exchanged = torch.stack([data(r, 4)[rank] for r in RANKS])
    for found, expected in [
        ([functional.all_reduce(x, "avg", world) for x in inputs], [x / SIZE for x in sums]),
        ([functional.all_gather_tensor(x, 0, world) for x in inputs], gathered),
        ([functional.reduce_scatter_tensor(x, "sum", 0, world) for x in inputs], blocks),
        (functional.all_reduce_coalesced(inputs, "sum", world), sums),
        (functional.all_gather_into_tensor_coalesced(inputs, world), gathered),
        (functional.reduce_scatter_tensor_coalesced(inputs, "sum", [0] * 3, world), blocks),
        ([functional.all_to_all_single(inputs[0], None, None, world)], [exchanged]),
        ([functional.broadcast(inputs[1], 2, world)], [data(2, 8)]),
    ]:
        same([x + 0 for x in found], expected)


@on_ranks
def test_sparse_tensors_are_summed(rank):
    def dense(rank):
        return data(rank, 9, 2) * (torch.arange(9) < 2 * rank)[:, None]

    dist.all_reduce(x := dense(rank).to_sparse(1))
    same(x.to_dense(), sum(map(dense, RANKS)))


@on_ranks
def test_objects_travel(rank):
    everyone = [{"rank": "x" * 1000 * r} for r in RANKS]
    dist.all_gather_object(found := [None] * SIZE, everyone[rank])
    assert found == everyone
    dist.broadcast_object_list(found := [everyone[rank]], 2)
    assert found == [everyone[2]]
    dist.gather_object(everyone[rank], found := [None] * SIZE if rank == 1 else None, 1)
    assert found == (everyone if rank == 1 else None)
    dist.scatter_object_list(found := [None], everyone, 3)
    assert found == [everyone[rank]]


@on_ranks
def test_messages_match_by_tag_and_hold_up_no_collective(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    first, second = torch.empty(200_000), torch.empty(3)
    pending = dist.irecv(first, before, tag=1)
    dist.all_reduce(x := data(rank, 2), async_op=True).get_future().wait()
    assert not pending.is_completed()
    same(x, total(2))
    dist.barrier()
    sends = [dist.isend(data(rank, 3), after, tag=2), dist.isend(data(rank, 200_000), after, tag=1)]
    assert pending.wait() and dist.recv(second, tag=2) == before
    same((first, second), (data(before, 200_000), data(before, 3)))
    batch = [dist.P2POp(dist.isend, data(rank, 3), before), dist.P2POp(dist.irecv, second, after)]
    assert all(work.wait() for work in sends + dist.batch_isend_irecv(batch))
    same(second, data(after, 3))


@on_ranks
def test_a_call_returns_before_the_others_have_made_it(rank):
    if rank != 0:
        wait_until((folder() / "returned").exists)
    work = dist.all_reduce(data(rank, 500_000), async_op=True)
    doubled = work.get_future().then(lambda future: 2 * future.value()[0])
    if rank == 0:
        assert not work.is_completed() and not doubled.done()
        (folder() / "returned").touch()
    same(doubled.wait(), 2 * total(500_000))


@on_ranks
def test_a_barrier_and_a_teardown_finish_what_nobody_waited_for(rank):
    for finish in dist.barrier, dist.destroy_process_group:
        parts, strided, large = (
            [torch.zeros(2) for _ in RANKS],
            data(rank, 2, 3).T,
            data(rank, 10**6),
        )
        dist.all_gather(parts, data(rank, 2), async_op=True)
        dist.all_reduce(strided, async_op=True)
        dist.all_reduce(large, async_op=True)
        finish()
        same(large.clone(), total(10**6))
        same((parts, strided), ([data(r, 2) for r in RANKS], total(2, 3).T))


@on_ranks
def test_a_callback_may_wait_for_a_later_future(rank):
    if rank != 0:
        wait_until((folder() / "chained").exists)
    first, second = (dist.all_reduce(data(rank, 3), async_op=True).get_future() for _ in range(2))
    both = first.then(lambda first: first.value()[0] + second.wait()[0])
    (folder() / "chained").touch()
    same(both.wait(), 2 * total(3))


@on_ranks
def test_split_sizes_that_do_not_fit_fail_their_work_and_move_nothing(rank):
    # Rank 1 expects the right total, but from the wrong senders.
    group, rows = dist.new_group(), [1, 1, 2, 0] if rank == 1 else None
    out = torch.zeros(SIZE)
    work = dist.all_to_all_single(out, data(rank, SIZE), rows, group=group, async_op=True)
    wait_until(work.is_completed)
    text = "input split sizes of ranks 2, 3 differ from the output split sizes of rank 1"
    expect(paceline.MismatchError, [1, 2, 3], work.wait, text)
    same(out, torch.zeros(SIZE))


@on_ranks
def test_subgroups_overlap_and_come_and_go(rank):
    for ranks in [[0, 2], [1, 2, 3], [0, 2], [3], [0, 1, 2, 3]] * 3:
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(x := data(rank, 70_000), group=group)
            same(x, total(70_000, ranks=ranks))
            dist.broadcast(x := data(rank, 2), ranks[-1], group=group)
            same(x, data(ranks[-1], 2))
            dist.destroy_process_group(group)
    if rank in (1, 2):
        group = dist.new_group([1, 2], use_local_synchronization=True)
        dist.all_reduce(x := data(rank, 2), group=group)
        same(x, total(2, ranks=[1, 2]))


@on_ranks
def test_mistakes_name_their_ranks_in_calls_and_futures(rank):
    short = [torch.empty(2)] * (SIZE - 1) + [torch.empty(2, dtype=torch.int32)]
    with pytest.raises(ValueError, match="type"):
        dist.all_gather(short, torch.empty(2))
    x, groups = torch.ones(3 + (rank == 2)), [dist.new_group(), dist.new_group()]
    expect(
        paceline.MismatchError, [2], lambda: dist.all_reduce(x, group=groups[0]), r"float32\[4\]"
    )
    with pytest.raises(RuntimeError, match="at fault: rank 2"):
        dist.all_reduce(x, group=groups[1], async_op=True).get_future().wait()
    dist.barrier()


@on_ranks
def test_a_monitored_barrier_names_all_who_are_missing(rank):
    group = dist.new_group()
    dist.monitored_barrier(group)
    if rank in (0, 2):
        brief = timedelta(seconds=5)
        expect(paceline.StallError, [1, 3], lambda: dist.monitored_barrier(group, brief))
    dist.barrier()


def loses_a_rank(rank, victim):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    loss = model(torch.ones(3)).sum()
    (folder() / str(rank)).touch()
    if rank == victim:
        wait_until(lambda: all((folder() / str(r)).exists() for r in RANKS))
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=rf"rank {victim} \(pod {victim // 2} on .*\) ended"):
        loss.backward()


@pytest.mark.parametrize("victim", [0, 3])
def test_the_backward_pass_names_a_rank_that_died(victim):
    run(loses_a_rank, victim, killed=[victim])


@on_ranks
def test_a_large_allgather_may_take_its_input_from_any_block_of_its_output(rank):
    expected = torch.arange(SIZE * 300_001, dtype=torch.float64).view(SIZE, -1)
    for block in rank, (rank + 1) % SIZE:
        whole = torch.zeros_like(expected)
        whole[block] = expected[rank]
        dist.all_gather_into_tensor(whole.view(-1), whole[block])
        assert torch.equal(whole, expected)
