"""Calls on arrays on a GPU, against NumPy. `gpus.py` says which GPU that is."""

import ctypes.util
import functools
import gc
import os
import re
import signal
import sys

import gpus
import jobs
import numpy as np
import paceline
import pytest
from gpus import counter, gpu, in_time, needs_double, to_gpu, to_host  # noqa: F401
from jobs import check, expect, gather_outside, interrupt_when, marker, on_ranks, run, wait_until
from numpy.testing import assert_array_equal

# CUDA does not survive a fork.
REAL_PROCESSES = gpus.IS_REAL
# One pod, one rank a pod, and both; with sizes that are no power of two.
SHAPES = (1, 3), (2, 1), (2, 2)


def values(rank, shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(0, 4, shape).astype(dtype)


def everyones(comm, shape, dtype=np.float32):
    return [values(rank, shape, dtype) for rank in range(comm.size)]


def same(x, expected):
    assert_array_equal(to_host(x, expected.dtype), expected, strict=True)


@on_ranks(*SHAPES)
def test_reductions_of_every_type_have_the_interfaces_meaning(comm):
    names = "bool int8 int16 int32 int64 uint8 uint32 uint64 float16 float32 float64 complex64"
    ufuncs = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    for dtype in map(np.dtype, names.split()):
        for op, ufunc in ufuncs.items():
            if dtype.kind != "c" or op in ("sum", "prod"):
                xs = [
                    x * (dtype.type(-1) ** r if dtype.kind == "i" else dtype.type(1))
                    for r, x in enumerate(everyones(comm, 37, dtype))
                ]
                same(comm.allreduce(to_gpu(xs[comm.rank]), op), functools.reduce(ufunc, xs))
    xs = everyones(comm, 37, np.int32)
    same(comm.allreduce(to_gpu(xs[comm.rank]), "bxor"), functools.reduce(np.bitwise_xor, xs))
    for op in "min", "max":
        x = np.float32([np.nan if comm.rank == 1 else 1])
        same(comm.allreduce(to_gpu(x), op), np.float32([np.nan]))
    for x in np.float32([3e38, 7, 0.1]), np.float16([6e4, 6e-8]):
        np.testing.assert_allclose(to_host(comm.allreduce(to_gpu(x), "mean"), x.dtype), x, 2e-7)
    xs = [np.random.default_rng(rank).normal(size=999).astype("f") for rank in range(comm.size)]
    same(comm.allreduce(to_gpu(xs[comm.rank]), reproducible=True), functools.reduce(np.add, xs))


def sums_bfloat16(comm):
    import ml_dtypes

    xs = everyones(comm, 1000, ml_dtypes.bfloat16)
    same(comm.allreduce(to_gpu(xs[comm.rank])), functools.reduce(np.add, xs))
    same(
        comm.allreduce(to_gpu(values(comm.rank, 10**5)), compress="bfloat16"),
        sum(everyones(comm, 10**5)),
    )


def test_bfloat16_is_summed_and_serves_on_the_wire():
    pytest.importorskip("ml_dtypes")
    check(run(sums_bfloat16, 2, 2), range(4))


@on_ranks(*SHAPES)
def test_every_collective_gives_numpys_result(comm):
    rank, size, last = comm.rank, comm.size, comm.size - 1
    for shape in (12, 5), (12 * 5003, 3), (0, 2):
        xs = everyones(comm, shape)
        total, x = sum(xs), lambda xs=xs: to_gpu(xs[rank])

        def both(call, expected, *arguments, source=x, **options):
            same(call(source(), *arguments, **options), expected)
            out = to_gpu(np.zeros_like(expected))
            assert call(source(), *arguments, out=out, async_op=True, **options).wait() is out
            same(out, expected)

        both(comm.allreduce, total)
        both(comm.reduce_scatter, np.split(total, size)[rank])
        both(comm.reduce_scatter, np.array_split(total[1:], size)[rank], source=lambda x=x: x()[1:])
        both(comm.allgather, np.concatenate(xs))
        uneven = np.concatenate([x[r:] for r, x in enumerate(xs)])
        both(comm.allgather, uneven, source=lambda x=x: x()[rank:])
        both(comm.alltoall, np.concatenate([np.split(x, size)[rank] for x in xs]))
        both(comm.redistribute, np.array_split(np.concatenate(xs), size, 1)[rank], 0, 1)
        both(comm.reshape, np.split(np.concatenate(xs).ravel(), size)[rank], -1)
        same(comm.broadcast(x(), root=last), xs[last])
        for result, expected in [
            (comm.reduce(x(), root=last), total),
            (comm.gather(x(), root=last), np.concatenate(xs)),
        ]:
            assert result is None if rank != last else same(result, expected) is None
        part = np.split(xs[0], size)[rank]
        same(comm.scatter(x() if rank == 0 else None, out=to_gpu(part * 0)), part)
        both(comm.sendrecv, xs[rank - 1], (rank + 1) % size, (rank - 1) % size)
    sent = np.repeat(np.arange(size) + 10 * rank, np.arange(size))
    received = np.repeat(10 * np.arange(size) + rank, rank)
    same(comm.alltoall(to_gpu(sent), counts=range(size)), received)
    comm.save("state", to_gpu(sent))
    same(comm.load("state", out=to_gpu(sent * 0)), sent)


@on_ranks((1, 2), (2, 2))
def test_arrays_may_be_large_strided_fused_or_overlap(comm):
    rank, size = comm.rank, comm.size
    xs = everyones(comm, 9_000_001)
    x = to_gpu(xs[rank])
    same(comm.allreduce(x, out=x), sum(xs))
    xs = everyones(comm, (30, 40))
    x = to_gpu(xs[rank])
    comm.allreduce(x.T[::2], out=x.T[::2])
    same(x[:, ::2], sum(xs)[:, ::2])
    same(x[:, 1::2], xs[rank][:, 1::2])
    x = to_gpu(xs[rank])
    same(comm.allreduce(x[1:], out=x[:-1]), sum(xs)[1:])
    whole = to_gpu(np.concatenate([xs[rank]] * size))
    comm.allgather(whole[30 * rank : 30 * rank + 30], out=whole)
    same(whole, np.concatenate(xs))

    kinds = [(8, np.float32), ((4, 3), np.int64), (40_000, np.float32), (4, np.int16)]
    lists = [everyones(comm, *kind) for kind in kinds]
    own = lambda: [to_gpu(xs[rank]) for xs in lists]  # noqa: E731
    calls = comm.allreduce_many, comm.reduce_scatter_many, comm.allgather_many
    for xs, total, block, joined in zip(lists, *(call(own()) for call in calls), strict=True):
        same(total, functools.reduce(np.add, xs))
        same(block, np.split(functools.reduce(np.add, xs), size)[rank])
        same(joined, np.concatenate(xs))


@on_ranks(*SHAPES)
def test_ranks_and_lists_may_mix_host_and_gpu(comm):
    xs = everyones(comm, 100_000)
    if comm.rank == 1:
        assert_array_equal(comm.allreduce(xs[1]), sum(xs))
    else:
        same(comm.allreduce(to_gpu(xs[comm.rank])), sum(xs))
    mixed = [xs[comm.rank].copy(), to_gpu(xs[comm.rank])]
    comm.allreduce_many(mixed, out=mixed)
    assert_array_equal(mixed[0], sum(xs))
    same(mixed[1], sum(xs))
    on_host, _ = comm.allreduce_many([xs[comm.rank], to_gpu(xs[0][:0])])
    assert_array_equal(on_host, sum(xs))
    if comm.rank == 0:
        comm.broadcast(to_gpu(xs[0]))
    else:
        assert_array_equal(comm.broadcast(None), xs[0])


@on_ranks((2, 2))
def test_groups_run_side_by_side(comm):
    pod, column = (comm.group(paceline.Grouping(4, stride, 2)) for stride in (1, 2))
    crossed = comm.split(0, [0, 2, 1, 3][comm.rank])
    groups = [(comm, range(4)), (crossed, range(4)), (column, [comm.rank % 2, comm.rank % 2 + 2])]
    groups.append((pod, [comm.rank & 2, comm.rank | 1]))
    x = values(comm.rank, 50_000)
    calls = [(g.allreduce(to_gpu(x), async_op=True), ranks) for g, ranks in groups for _ in "ab"]
    for handle, ranks in reversed(calls):
        same(handle.wait(), sum(values(rank, 50_000) for rank in ranks))


@on_ranks((1, 2))
def test_groups_in_different_orders_are_named_when_the_first_times_out(comm):
    groups = [(comm.split(0), timeout) for timeout in (3, None)][:: 1 - 2 * comm.rank]
    calls = {t: group.allreduce(to_gpu([1]), timeout=t, async_op=True) for group, t in groups}
    expect(paceline.StallError, [1], calls[3].wait, "must make calls on GPUs in the same order")
    same(calls[None].wait(), np.array([2]))


@on_ranks((2, 2))
def test_calls_that_differ_are_caught_before_nccl_sees_them(comm):
    x = to_gpu(np.ones(4 + (comm.rank == 3), np.float32))
    expect(paceline.MismatchError, [3], lambda: comm.allreduce(x, out=x), r"float32\[5\]")
    same(x, np.ones(4 + (comm.rank == 3), np.float32))
    assert gpus.IS_REAL or counter("nccl_calls").value == counter("communicators").value == 0


def loses_a_rank(comm, how):
    ones = np.ones(1 << 20, np.float32)
    comm.allreduce(to_gpu(ones))
    x, pids = to_gpu(ones), comm.allgather(os.getpid())
    gather_outside(comm)
    if comm.rank == 3:
        if not gpus.IS_REAL:
            counter("signal_in_nccl").value = how
        elif comm.allreduce(x, async_op=True):
            os.kill(os.getpid(), how)

    def reduce_forever():
        while True:
            comm.allreduce(x, timeout=3 if how == signal.SIGSTOP else None)

    expect(
        paceline.StallError if how == signal.SIGSTOP else paceline.PeerLostError,
        [3],
        reduce_forever,
    )
    same(x, ones)
    wait_until(lambda: gpus.IS_REAL or counter("communicators").value == 0)
    marker(f"freed {comm.rank}").touch()
    if comm.rank == 0 and how == signal.SIGSTOP:
        wait_until(lambda: marker("freed 1").exists() and marker("freed 2").exists())
        os.kill(pids[3], signal.SIGKILL)
    if comm.rank < 2:
        same(comm.regroup().allreduce(x), 2 * ones)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_lost_rank_frees_the_others_from_nccl_and_they_regroup(how):
    check(run(loses_a_rank, 2, 2, ["--min-pods", "1"], (int(how),)), range(3))


def loses_a_rank_behind_a_copy(comm):
    pod = comm.group(paceline.Grouping(4, 1, 2))
    mixed = [np.ones(3, np.float32), to_gpu(np.ones(1000, np.float32))]
    pod.allreduce_many(mixed, out=mixed)
    gather_outside(comm)
    counter("signal_in_nccl").value = signal.SIGKILL * (comm.rank == 3)
    if comm.rank >= 2:
        expect(paceline.PeerLostError, [3], lambda: pod.allreduce_many(mixed, out=mixed))
        marker().touch()
    wait_until(marker().exists)


@needs_double
def test_a_copy_to_pageable_memory_does_not_hide_a_lost_rank():
    check(run(loses_a_rank_behind_a_copy, 2, 2, ["--min-pods", "1"]), range(3))


@needs_double
@on_ranks((2, 2))
def test_a_graph_that_is_being_captured_is_not_spoiled(comm):
    x = to_gpu(values(comm.rank, 300_000))
    counter("is_capturing").value = 1
    calls = [call(x, async_op=True) for call in (comm.allreduce, comm.alltoall)]
    same(calls[0].wait(), sum(everyones(comm, 300_000)))
    calls[1].wait()
    assert counter("spoiled_captures").value == 0


@needs_double
@on_ranks((2, 1))
def test_staging_takes_few_large_copies_and_no_waits(comm):
    """A copy costs a GPU some microseconds to start, and each wait leaves its copy engine idle."""
    xs = everyones(comm, (2, 2_200_000))
    x, block = to_gpu(xs[comm.rank]), gpus.Array((1, 2_200_000), np.float32)
    for call, out, expected in [
        (comm.reduce_scatter, block, sum(xs)[[comm.rank]]),
        (lambda _, out: comm.allgather(block, out=out), x, sum(xs)),
        (comm.allreduce, x, 2 * sum(xs)),
        (comm.broadcast, x, 2 * sum(xs)),
    ]:
        counter("host_copies").value = counter("waits").value = 0
        same(call(x, out=out), expected)
        assert counter("host_copies").value <= 9 and counter("waits").value == 0


@needs_double
@on_ranks((1, 2), (2, 2))
def test_only_a_ranks_share_crosses_the_host_and_nothing_leaks(comm):
    pods, xs = comm.size // 2, everyones(comm, 1 << 20)
    group = comm.split(0)
    same(group.allreduce(to_gpu(xs[comm.rank])), sum(xs))
    assert counter("host_bytes").value == (pods > 1) * xs[0].nbytes
    counter("host_bytes").value = 0
    block = group.reduce_scatter(to_gpu(xs[comm.rank]), "mean")
    same(group.allgather(block, out=to_gpu(xs[0])), sum(xs) / comm.size)
    assert counter("host_bytes").value == (pods > 1) * xs[0].nbytes * 3 // 2
    # The staging buffer, the group's marks, and between pods its slots.
    assert (counter("communicators").value, counter("pins").value) == (1, 2 + (pods > 1))
    group.close()
    comm.close()
    gc.collect()
    wait_until(lambda: not any(counter(n).value for n in ("communicators", "allocations", "pins")))


@needs_double
@on_ranks((1, 2), (2, 1))
def test_the_double_gives_wrong_values_without_events(comm):
    counter("ignores_events").value = counter("gate_is_shut").value = 1
    total = comm.allreduce(to_gpu(np.ones(100_000, np.int32)), out=gpus.Array(100_000, np.int32))
    counter("gate_is_shut").value = 0
    assert (total.get() != 2).all()


@needs_double
@on_ranks((1, 2), (2, 1), (2, 2))
def test_a_stream_that_is_stuck_is_named_and_holds_up_no_other_group(comm):
    group, ones = comm.split(0), np.ones(100_000, np.float32)
    group.allreduce(to_gpu(ones))
    counter("gate_is_shut").value = comm.rank == 1
    gather_outside(comm)
    handle = group.allreduce(to_gpu(ones), timeout=3, async_op=True)
    assert_array_equal(comm.allreduce(ones), comm.size * ones)
    expect(paceline.StallError, [1], handle.wait)
    expect(paceline.StallError, [1], group.barrier)
    assert_array_equal(comm.allreduce(ones), comm.size * ones)


@needs_double
@on_ranks((2, 1), (2, 2))
def test_a_gpus_error_reaches_every_rank_with_its_cause(comm):
    x = to_gpu(np.ones(100_000))
    counter("failing_copies").value = comm.rank == 1
    expect(paceline.PeerLostError, [1], lambda: comm.allreduce(x), "CUDA_ERROR_ILLEGAL_ADDRESS")


@needs_double
@on_ranks((1, 2))
def test_ctrl_c_ends_a_call_inside_nccl(comm):
    comm.allreduce(to_gpu([1]))
    counter("gate_is_shut").value = comm.rank
    if comm.rank == 1:
        call = lambda: comm.allreduce(to_gpu([1]))  # noqa: E731
        return expect(paceline.PeerLostError, [0], call, "was interrupted in allreduce")
    before = counter("nccl_calls").value
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: counter("nccl_calls").value > before)
        comm.allreduce(to_gpu([1]))


def cannot_set_up(comm, file, text):
    os.environ.update({"PACELINE_NCCL": file} if comm.rank == 3 else {})
    for _ in range(2):
        expect(paceline.UsageError, [3], lambda: comm.allreduce(to_gpu([1])), text)


@needs_double
@pytest.mark.parametrize(
    "case",
    [("/no/such.so", "cannot load NCCL ./no/such.so"), ("libm.so.6", "symbol: ncclGetVersion")],
    ids=["no file", "no NCCL"],
)
def test_a_wrong_file_for_nccl_is_told_to_every_rank(case):
    check(run(cannot_set_up, 2, 2, arguments=case), range(4))


def does_without_nccl(comm, variables):
    rank, size, is_odd_one = comm.rank, comm.size, comm.rank == comm.size - 1
    os.environ.update(variables if is_odd_one else {})
    xs = everyones(comm, (size * 3, 5000))
    x = to_gpu(xs[rank], gpu=0 if is_odd_one and not variables else None)
    # The first round is offered to NCCL before any rank knows better.
    for _ in range(2):
        calls = [
            (comm.alltoall, x, np.concatenate([np.split(each, size)[rank] for each in xs])),
            (comm.allreduce, x, sum(xs)),
            (comm.reduce_scatter, x, np.split(sum(xs), size)[rank]),
            (comm.allgather, x, np.concatenate(xs)),
            (comm.allgather, x[rank:], np.concatenate([each[r:] for r, each in enumerate(xs)])),
        ]
        for handle, expected in [(call(x, async_op=True), result) for call, x, result in calls]:
            same(handle.wait(), expected)
    assert counter("nccl_calls").value == counter("communicators").value == 0


@needs_double
@pytest.mark.parametrize(
    ("pods", "variables", "text"),
    [
        (1, {}, "ranks 0.* 1 use the same GPU"),
        (2, {}, "ranks 2.* 3 use the same GPU"),
        (1, {"DOUBLE_NCCL_VERSION": "22707"}, "and 2.27.7, and need the same"),
        (2, {"DOUBLE_NCCL_VERSION": "22501"}, "rank 3 says: NCCL is 2.25.1, and must be 2.26.0"),
        (1, {"NCCL_COMM_BLOCKING": "1"}, "unset it"),
    ],
    ids=["one GPU", "one GPU in another pod", "two versions", "too old", "blocking"],
)
def test_ranks_that_cannot_use_nccl_take_the_host_path_and_say_why(pods, variables, text):
    check(job := run(does_without_nccl, pods, 2, arguments=(variables,)), range(2 * pods))
    assert len(re.findall(f"through host memory instead of NCCL.*{text}", job.stderr)) == 1


def needs_no_nccl(comm):
    x = to_gpu([1.5], gpu=0)
    os.environ["PACELINE_NCCL"] = "/no/such.so"
    same(comm.allreduce(x), np.array([3.0]))
    expect(
        paceline.UsageError, [], lambda: comm.allreduce(x, out=to_gpu([0.0], gpu=1)), "GPUs 0 and 1"
    )
    expect(
        paceline.UsageError, [], lambda: comm.allreduce(to_gpu([1], gpu=99)), "cannot use GPU 99"
    )


@needs_double
def test_pods_of_one_rank_need_no_nccl():
    check(run(needs_no_nccl, 2), range(2))


def python(code, **variables):
    clean = {k: v for k, v in os.environ.items() if k not in ("LD_LIBRARY_PATH", "PACELINE_NCCL")}
    return jobs.finish([sys.executable, "-c", code], env=clean | variables)


@needs_double
def test_a_world_of_one_and_an_elastic_loop_take_arrays_on_a_gpu():
    code = """if True:
        import gpus, paceline
        from paceline._state import Arrays
        x = gpus.to_gpu([1.0, 2.0])
        assert paceline.connect().allreduce(x, "sum_squares").get().tolist() == [1, 4]
        y = gpus.to_gpu([0.0, 0.0])
        Arrays([y]).unpack(*Arrays([x]).pack())
        assert y.get().tolist() == [1, 2]
    """
    job = jobs.finish([sys.executable, "-c", code], cwd=jobs.ROOT / "tests")
    assert job.returncode == 0, job.stderr


def test_the_real_nccl_loads_with_every_symbol_that_we_use():
    header = gpus.nvidia_file("nccl/include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    library = gpus.nvidia_file("nccl/lib/libnccl.so.2")
    report = "from paceline import _native; print(_native.nccl_version())"
    named = python(report, PACELINE_NCCL=str(library))
    loaded = python(f"import ctypes; ctypes.CDLL({str(library)!r}); {report}")
    assert named.stdout == loaded.stdout == f"{version}\n", named.stderr + loaded.stderr


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_a_missing_or_old_driver_is_a_clear_error(tmp_path):
    code = "from paceline import _native; _native.intake_stream(0)"
    assert "UsageError: cannot use GPU 0: there is no CUDA driver" in python(code).stderr
    jobs.finish(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcuda.so"])
    assert "the CUDA driver lacks cuInit" in python(code, LD_LIBRARY_PATH=str(tmp_path)).stderr
