"""The torch backend's calls on CUDA tensors: real ones, or else those of `double/torch_cuda.py`.

torch's dispatcher would take the latter for tensors on the host, so the tests call the backend.
"""

import contextlib
import logging
import os
import signal
import sys
import time
from datetime import timedelta
from typing import Any, NamedTuple

import gpus
import paceline
import pytest
import torch
import torch.distributed as dist
from double import torch_cuda
from gpus import counter, double, gpu, in_time, needs_double  # noqa: F401
from jobs import check, expect, gather_outside, marker, on_ranks, run, wait_until
from numpy.testing import assert_array_equal
from torch._C import _distributed_c10d as c10d

pytestmark = pytest.mark.usefixtures("full_shutdown")

# CUDA does not survive a fork.
REAL_PROCESSES = gpus.IS_REAL
# NCCL alone, crossings alone, and both.
SHAPES = (1, 2), (2, 1), (2, 2)
# More than two stages between pods.
LARGE = 4_500_000


def start(seconds=None):
    """Returns the default group's backend, with NCCL set up."""
    if gpus.IS_REAL:
        gpus.real_device()
    else:
        torch_cuda.install()
    dist.init_process_group("paceline")
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    backend.allreduce([x := cuda(torch.ones(8))], blocking()).wait()
    same(x, torch.full([8], float(dist.get_world_size())))
    if seconds:
        backend.set_timeout(timedelta(seconds=seconds))
    return backend


def cuda(values):
    if not gpus.IS_REAL:
        return torch_cuda.to_gpu(values)
    early = values.to(gpus.real_device())
    torch.cuda._sleep(3_000_000)
    return early.clone()


def values(rank, *shape):
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(rank)).float()


def everyones(comm, *shape):
    return [values(rank, *shape) for rank in range(comm.size)]


def same(x, expected):
    assert_array_equal(x.cpu().numpy(), expected.numpy(), strict=True)


def options(kind=c10d.AllreduceOptions, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def blocking(kind=c10d.AllreduceOptions, **fields):
    return options(kind, asyncOp=False, **fields)


@contextlib.contextmanager
def slow_stream(is_slow=True):
    """The current stream is held up for as long as the body takes."""
    stream = torch.cuda.current_stream()
    if is_slow and gpus.IS_REAL:
        torch.cuda._sleep(4_000_000_000)
    elif is_slow:
        stream.synchronize()
        counter("gate_is_shut").value = 1
        double().double_kernel(stream.cuda_stream, 0)
        # A host that waits for the stream would hang.
        signal.alarm(30)
    yield
    assert not (is_slow and stream.query())
    if is_slow and not gpus.IS_REAL:
        counter("gate_is_shut").value = 0
        signal.alarm(0)


@on_ranks(*SHAPES)
def test_every_call_gives_the_result_of_one_process_on_any_stream(comm):
    backend, rank, size = start(), comm.rank, comm.size
    xs = everyones(comm, size, 5)
    total, joined, last = sum(xs), torch.stack(xs), size - 1
    mean = dist.ReduceOp(dist.ReduceOp.AVG)
    most = dist.ReduceOp(dist.ReduceOp.MAX)
    for waiter in torch.cuda.current_stream(), torch.cuda.Stream():

        def gives(work, outs, expected, waiter=waiter):
            with torch.cuda.stream(waiter):
                work.wait()
                for out, each in zip(outs, expected, strict=True):
                    same(out, each)

        def own():
            return cuda(xs[rank])

        def blank(*shape):
            return cuda(torch.zeros(shape))

        def rows():
            return [blank(size, 5) for _ in range(size)]

        gives(backend.allreduce([x := own()]), [x], [total])
        gives(backend.allreduce([x := own().t()]), [x], [total.T])
        gives(backend.allreduce([x := own()], options(reduceOp=most)), [x], [joined.amax(0)])
        x = cuda(xs[rank].long())
        gives(backend.allreduce([x], options(reduceOp=mean)), [x], [total.long() // size])
        outs = [own(), cuda(xs[rank].double()), own()]
        gives(backend.allreduce_coalesced(outs), outs, [total, total.double(), total])
        root = options(c10d.BroadcastOptions, rootRank=last)
        gives(backend.broadcast([x := own()], root), [x], [xs[last]])
        gives(backend.all_gather_single(x := blank(size, size, 5), own()), [x], [joined])
        gives(backend.allgather([outs := rows()], [own()]), outs, xs)
        outs = [blank(size, size, 5), blank(size, 5)]
        work = backend.all_gather_single_coalesced(outs, [own(), own()[0]])
        gives(work, outs, [joined, joined[:, 0]])
        outs = rows()
        gives(backend.allgather_coalesced([[out] for out in outs], [own()]), outs, xs)
        gives(backend.reduce_scatter_single(x := blank(5), own()), [x], [total[rank]])
        outs = [blank(5), blank(5)]
        work = backend.reduce_scatter_single_coalesced(outs, [own(), own()])
        gives(work, outs, [total[rank]] * 2)
        gives(backend.all_to_all_single(x := blank(size, 5), own(), [], []), [x], [joined[:, rank]])
        outs = [blank(5) for _ in range(size)]
        gives(backend.alltoall(outs, own().split(1)), outs, joined[:, rank])
        outs = rows() if rank == last else []
        work = backend.gather([outs], [own()], options(c10d.GatherOptions, rootRank=last))
        gives(work, outs, xs[: len(outs)])
        work = backend.reduce([x := own()], options(c10d.ReduceOptions, rootRank=last))
        gives(work, [x], [total if rank == last else xs[rank]])
    dist.destroy_process_group()


@on_ranks(*SHAPES)
def test_the_host_runs_ahead_of_a_slow_stream(comm):
    backend, rank, size = start(), comm.rank, comm.size
    xs = everyones(comm, size, LARGE // size)
    x, whole = cuda(xs[rank]), cuda(torch.zeros_like(xs[0]))
    small = [cuda(xs[rank][0, :3]) for _ in range(3)]
    group = dist.new_group()._get_backend(torch.device("cuda"))
    group.allreduce([small[2]], blocking())
    with slow_stream():
        # These are FSDP2's calls, and then DDP's.
        backend.reduce_scatter_single(whole[rank], x, blocking(c10d.ReduceScatterOptions)).wait()
        backend.all_gather_single(whole, whole[rank], blocking(c10d.AllgatherOptions)).wait()
        group.allreduce([whole], blocking()).wait()
        backend.broadcast([small[0]], blocking(c10d.BroadcastOptions)).wait()
        work = backend.allreduce([small[1]])
        work.get_future().wait()
        work.wait()
        assert not work.is_completed()
    # The first launch of a kernel holds the driver's lock until the GPU has nothing left to do.
    if not gpus.IS_REAL:
        waiting = comm.recv(rank, out=cuda(torch.zeros(3)), async_op=True)
        double().double_load_kernel()
        comm.send(torch.zeros(3), rank)
        waiting.wait()
    same(whole, size * sum(xs))
    same(small[0], xs[0][0, :3])
    same(small[1], sum(xs)[0, :3])
    wait_until(work.is_completed)
    dist.destroy_process_group()


@on_ranks((1, 2), (2, 1))
def test_a_future_holds_up_neither_the_host_nor_the_callers_stream(comm):
    """DDP's backward pass goes on while another rank is still behind."""
    backend, xs = start(), everyones(comm, 4, 1000)
    x, outs = cuda(xs[comm.rank]), [cuda(torch.zeros(4, 1000)) for _ in xs]
    with slow_stream(comm.rank == 1):
        work = backend.allgather([outs], [x])
        del x
        work.get_future().wait()
        if comm.rank == 0:
            torch.cuda.current_stream().synchronize()
            assert not work.is_completed()
        gather_outside(comm)
    work.wait()
    for out, expected in zip(outs, xs, strict=True):
        same(out, expected)
    dist.destroy_process_group()


class ReadsWhenShown(NamedTuple):
    x: Any

    def __str__(self):
        return str(self.x.cpu()[0])


def is_killed(how):
    return how in ("killed", "logged")


def fails_behind_the_host(comm, how):
    backend, last = start(seconds=3 if how == "stuck" else None), comm.size - 1
    x, taken = cuda(torch.ones(100_000)), []
    torch.cuda.current_stream().synchronize()
    if comm.rank == last:
        counter("gate_is_shut").value = 1
        double().double_kernel(torch.cuda.current_stream().cuda_stream, 0)
    signal.alarm(60)
    if how == "logged":
        # Neither a like error that the program caught earlier, nor one at the prompt, may hide it.
        sys.last_value = earlier = paceline.PeerLostError("in another group", [last])
        paceline._failures.note_raised(earlier, comm.epoch)
    works = [backend.allreduce([x], blocking()) for _ in range(3)]

    def look():
        gather_outside(comm)
        if comm.rank == last:
            if is_killed(how):
                os.kill(os.getpid(), signal.SIGKILL)
            counter("gpu_has_failed").value = how == "broken"
            wait_until(lambda: False)
        if how == "logged":
            logging.getLogger(__name__).warning("the loss is %s", ReadsWhenShown(x))
        taken.append(x.cpu())

    error = paceline.StallError if how == "stuck" else paceline.PeerLostError
    expect(error, [last], look, "LAUNCH_FAILED" if how == "broken" else None)
    assert not taken and all(works)
    # The error is raised out of the blue only once. The GPU goes on, and later calls fail.
    if comm.rank != last:
        x.cpu()
    expect(error, [last], lambda: backend.allreduce([x], blocking()))
    assert "a call on the GPU failed" in paceline._ahead.first_failure
    dist.destroy_process_group()
    marker(f"ended {comm.rank}").touch()
    wait_until(lambda: all(marker(f"ended {rank}").exists() for rank in range(last)))


@needs_double
@pytest.mark.parametrize(
    ("how", "pods", "ranks"),
    [("killed", 2, 2), ("killed", 2, 1), ("logged", 2, 1), ("stuck", 1, 2), ("broken", 2, 1)],
)
def test_a_failure_behind_the_host_names_the_rank_before_a_result_is_seen(how, pods, ranks):
    flags = ["--min-pods", "1"]
    job = run(fails_behind_the_host, pods, ranks, flags, (how,))
    check(job, range(pods * ranks - is_killed(how)))


def ends_behind_a_stuck_stream(comm):
    backend = start(seconds=1)
    x = cuda(torch.ones(1000))
    counter("gate_is_shut").value = comm.rank
    double().double_kernel(torch.cuda.current_stream().cuda_stream, 0)
    backend.allreduce([x], blocking())


@needs_double
def test_a_failure_after_the_programs_last_line_spoils_its_exit_status():
    job = run(ends_behind_a_stuck_stream, 2)
    assert job.returncode == 1, job.stdout + job.stderr
    assert "a call on the GPU failed" in job.stderr and "rank 1 has a CUDA stream" in job.stderr


def waits_on_the_host(comm, why):
    os.environ["PACELINE_BLOCKING_WAIT"] = " True\n" if why == "asked" else ""
    counter("largest_pin").value = 4 << 20 if why == "no pinned memory" else 0
    backend, xs = start(), everyones(comm, 100_000)
    backend.allreduce([x := cuda(xs[comm.rank])], blocking())
    assert not paceline._ahead._running and torch.cuda.current_stream().query()
    same(x, sum(xs))


@needs_double
@pytest.mark.parametrize("why", ["asked", "no pinned memory"])
def test_the_host_waits_if_it_must(why):
    check(run(waits_on_the_host, 2, 2, arguments=(why,)), range(4))


@on_ranks((2, 1))
def test_the_host_and_the_gpu_each_have_their_own_order_of_calls(comm):
    """`async_save` makes its calls in a thread, so ranks see them at different points."""
    backend, xs = start(), everyones(comm, 100)
    on_host, on_gpu = torch.tensor([comm.rank + 1]), cuda(xs[comm.rank])
    works = [backend.allreduce([x]) for x in (on_host, on_gpu)[:: 1 - 2 * comm.rank]]
    for work in works:
        work.wait()
    assert on_host.item() == 3
    same(on_gpu, sum(xs))
    dist.destroy_process_group()


@needs_double
@on_ranks((1, 2), (2, 1))
def test_a_new_result_belongs_to_the_stream_that_waits_for_it(comm):
    start()
    xs, own = everyones(comm, 4, 1000), torch.cuda.Stream()
    # Polling must neither allocate on the poller's stream nor wait for it.
    for is_slow in False, True:
        with torch.cuda.stream(own):
            handle = comm.alltoall(cuda(xs[comm.rank]), async_op=True)
            own.synchronize()
        with slow_stream(is_slow):
            wait_until(handle.done)
        with torch.cuda.stream(own):
            assert handle.wait().home() is own
            same(handle.wait(), torch.cat([x.chunk(2)[comm.rank] for x in xs]))


@needs_double
@on_ranks((1, 2))
def test_a_call_is_launched_before_any_later_one_of_torchs_own_nccl(comm):
    backend, x = start(), cuda(torch.ones(1000))
    dist.distributed_c10d._world.pg_backend_config["another group"] = "cuda:nccl"
    for call in lambda: backend.allreduce([x]), lambda: comm.allreduce(x, async_op=True):
        before = counter("nccl_launches").value
        if comm.rank == 1:
            # Rank 0 has made the call by now, unless the machine is very busy.
            time.sleep(0.1)
        handle = call()
        assert counter("nccl_launches").value == before + 1
        handle.wait()


@needs_double
@on_ranks((1, 2), (2, 2))
def test_sharded_calls_use_nccl_and_no_copies_or_memory_outside_torchs(comm):
    backend, rank, size = start(), comm.rank, comm.size
    xs = everyones(comm, size, 10_000)
    x, whole, joined, out = map(cuda, [xs[rank], xs[rank], xs[0] * 0, xs[0][0] * 0])
    own_rows = torch.stack([each[at] for at, each in enumerate(xs)])
    gather, scatter = backend.all_gather_single_coalesced, backend.reduce_scatter_single_coalesced
    for call, result, expected in [
        (lambda: gather([joined], [x[0]]), joined, torch.stack(xs)[:, 0]),
        (lambda: backend.all_gather_single(whole, whole[rank]), whole, own_rows),
        (lambda: backend.reduce_scatter_single(out, x), out, sum(xs)[rank]),
        (lambda: scatter([out], [x]), out, sum(xs)[rank]),
    ]:
        counter("nccl_calls").value = counter("host_bytes").value = 0
        call().wait()
        same(result, expected)
        assert counter("nccl_calls").value
        # Between pods, a rank's column has half of the data, and the rank itself a quarter.
        assert counter("host_bytes").value == (size > 2) * x.nbytes * 3 // 4
        assert counter("device_bytes").value == 0
    backend.allreduce_coalesced([x, out]).wait()
    same(x, sum(xs))
    assert counter("allocated_bytes").value == 0

    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    if rank == 1:
        sys.modules["paceline._devices"].scratch = refuse
    backend.allreduce_coalesced([x, out]).wait()
    same(x, size * sum(xs))
