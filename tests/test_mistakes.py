"""Wrong arguments, and ranks whose calls differ."""

import pickle

import numpy as np
import paceline
import pytest
from jobs import marker, on_ranks, wait_until

SHAPES = [(4, 1), (2, 2), (1, 4)]


def expect_mismatch(comm, call, ranks, *texts):
    """Runs `call` in a group of its own, since a mismatch is the end of one."""
    with comm.split(0) as group:
        for attempt in (lambda: call(group), group.barrier):
            with pytest.raises(paceline.MismatchError) as caught:
                attempt()
            assert caught.value.ranks == ranks, caught.value
            assert all(text in str(caught.value) for text in texts), caught.value
    assert pickle.loads(pickle.dumps(caught.value)).ranks == ranks


@on_ranks(*SHAPES)
def test_the_rank_whose_call_differs_is_named_and_no_array_changes(comm):
    for length in (4, 300_000):
        for guilty in (0, 2, 3):
            x, usual = np.ones(length + 1, np.float32), f"allreduce(float32[{length}], op=sum)"
            part = x[:length]
            deviations = {
                f"float32[{length + 1}]": lambda g, x=x: g.allreduce(x, out=x),
                f"int32[{length}]": lambda g, x=part: g.allreduce(x.view(np.int32)),
                f"float32[2, {length // 2}]": lambda g, x=part: g.allreduce(x.reshape(2, -1)),
                "op=max": lambda g, x=part: g.allreduce(x, "max", out=x),
                "broadcast(": lambda g, x=part: g.broadcast(x),
                "barrier()": lambda g: g.barrier(),
                'label "a\\nb"': lambda g, x=part: g.allreduce(x, label="a\nb"),
            }
            for text, deviation in deviations.items():
                call = deviation if comm.rank == guilty else lambda g, x=part: g.allreduce(x, out=x)
                expect_mismatch(comm, call, [guilty], f"rank {guilty}: ", text, usual)
            assert (x == 1).all()


@on_ranks(*SHAPES)
def test_a_skipped_call_shows_in_the_labels(comm):
    def step(group):
        for label in ["loss", "gradient"][comm.rank == guilty :]:
            group.allreduce(np.ones(3), label=label)

    for guilty in (0, 2, 3):
        expect_mismatch(comm, step, [guilty], '"loss"', '"gradient"')


@on_ranks(*SHAPES)
def test_two_halves_that_name_different_roots_are_all_at_fault(comm):
    for length in (3, 300_000):
        x = np.full(length, comm.rank)
        for root in (comm.rank // 2 * 2, 2 - comm.rank // 2 * 2):
            call = lambda group, x=x, root=root: group.broadcast(x, root=root)  # noqa: E731
            expect_mismatch(comm, call, [0, 1, 2, 3], "root=0", "root=2", "no call has a majority")
        assert (x == comm.rank).all()


@on_ranks((4, 1))
def test_sizes_that_do_not_fit_together_are_a_mismatch(comm):
    odd = comm.rank == 1
    expect_mismatch(comm, lambda g: g.allgather(np.ones((1, 2 + odd))), [1], "[any, 3]", "[any, 2]")
    expect_mismatch(
        comm, lambda g: g.allgather(np.ones(1), out=np.ones(4 + odd)), [1], "float64[5]"
    )

    def message(group):
        if comm.rank == 0:
            group.send(np.ones(100_000), 3)
        group.recv(0, out=np.ones(7))

    expect_mismatch(comm, message, [0, 3], "float64[100000]", "float64[7]")


@on_ranks((4, 1), (2, 2))
def test_shards_lists_and_options_that_differ_name_the_rank_and_change_no_input(comm):
    odd, everyone = comm.rank == 2, [0, 1, 2, 3]
    for rows in (4, 40_000):
        x = np.ones((rows, 4))
        cases = [
            (lambda g, x=x: g.reduce(x, root=int(odd)), [2], "root=1"),
            (
                lambda g, x=x: g.reduce_scatter(x[odd:]),
                [2],
                f"reduce_scatter(float64[{rows - 1}, 4]",
            ),
            (lambda g, x=x: g.allreduce(x, reproducible=odd), [2], "reproducible=True"),
            (
                lambda g, x=x: g.allreduce(x, compress="bf16" if odd else None),
                [2],
                "compress=bfloat16",
            ),
            (lambda g, x=x: g.gather(x[:, odd:]), [2], "gather(float64[any, 3], root=0)"),
            (lambda g, x=x: g.scatter(x, root=2 * odd), [2], "root=2"),
            (
                lambda g, x=x: g.scatter(x, out=np.ones((len(x) // 4, 4), "f" if odd else "d")),
                [2],
                "float32",
            ),
            (
                lambda g, x=x: g.alltoall(x, out=np.ones((len(x) + odd, 4))),
                [2],
                f"out is float64[{rows + 1}, 4]",
            ),
            (lambda g, x=x: g.redistribute(x, 0, 1 - odd), [2], "to_axis=0"),
            (lambda g, x=x: g.redistribute(x[odd:], 1, 0), [2], f"float64[{rows - 1}, any]"),
            (
                lambda g, x=x: g.redistribute(x, 0, 1, out=np.ones((4 * len(x), 2))),
                everyone,
                "adds up to 8",
            ),
            (lambda g, x=x: g.reshape(x, (7, -1)), everyone, "do not fill the shape [7, -1]"),
            (
                lambda g, x=x: g.allreduce_many([x, x[0]][:: -1 if odd else 1]),
                [2],
                "fused from 2 arrays",
            ),
            (
                lambda g, x=x: g.allreduce_many([x[0]] * 20 + [x.T if odd else x.ravel()]),
                [2],
                "21 arrays",
            ),
            (lambda g, x=x: g.allgather_many([x.view("i8") if odd else x]), [2], "int64[4]"),
        ]
        for call, ranks, text in cases:
            expect_mismatch(comm, call, ranks, text)
        assert (x == 1).all()
    with pytest.raises(paceline.MismatchError, match=r"out\[0\] on rank 2") as caught:
        comm.split(0, -comm.rank).allgather_many([np.ones(1)], out=[np.ones(4 + odd)])
    assert caught.value.ranks == [2]


@on_ranks((4, 1))
def test_a_groups_error_names_world_ranks_and_spares_other_groups(comm):
    group = comm.split(None if comm.rank == 0 else 0, key=-comm.rank)
    if group:
        with pytest.raises(paceline.MismatchError) as caught:
            group.allreduce(np.ones(1 + (comm.rank == 3)))
        assert caught.value.ranks == [3]
    assert comm.allreduce(1) == 4


@on_ranks((2, 1))
def test_usage_errors_name_the_choices_and_leave_the_communicator_usable(comm):
    x, frozen = np.ones(3), np.frombuffer(bytes(24))
    mistakes = {
        "the operators are sum, prod, min, max, mean": lambda: comm.allreduce(x, "total"),
        "the operators are": lambda: comm.allreduce(x, None),
        "int64 takes sum, prod, min, max, sum_squares": lambda: comm.allreduce([1], "mean"),
        "root must be a rank from 0 to 1, not 2": lambda: comm.broadcast(x, root=2),
        "root must be a rank from 0 to 1, not -1": lambda: comm.broadcast(x, root=-1),
        "root must be an integer": lambda: comm.broadcast(x, root="0"),
        "must give an array": lambda: comm.broadcast(None, root=comm.rank),
        "dst must be a rank": lambda: comm.send(x, 9),
        "tag must fit in 64 bits": lambda: comm.recv(0, tag=2**64),
        r"out is float32\[3\], but the result is float64\[3\]": lambda: comm.allreduce(
            x, out=x.astype("f")
        ),
        "out must be an array that can be written": lambda: comm.allreduce(x, out=frozen),
        "elements share memory": lambda: comm.allreduce(
            x, out=np.lib.stride_tricks.as_strided(x, strides=[0])
        ),
        "counts add up to 4, but x has 3 rows": lambda: comm.alltoall(x, counts=[2, 2]),
        "counts has 3 entries, but there are 2 ranks": lambda: comm.alltoall(x, counts=[1, 1, 1]),
        "counts cannot hold -1": lambda: comm.alltoall(x, counts=[4, -1]),
        "x has 3 rows, which 2 ranks do not divide": lambda: comm.alltoall(x),
        "to_axis is -2, but x is": lambda: comm.redistribute(x, 0, -2),
        "from_axis is 0, but x is": lambda: comm.redistribute(1.0, 0, 0),
        "of which one may be -1": lambda: comm.reshape(x, (-1, -1)),
        "root must be a rank from 0 to 1, not 3": lambda: comm.reduce(x, root=3),
        "root must be a rank from 0 to 1, not 4": lambda: comm.gather(x, root=4),
        "scatter needs an array": lambda: comm.scatter(None, root=comm.rank),
        "src must be a rank": lambda: comm.sendrecv(x, 0, 2),
        "cannot be the allgather": lambda: comm.allgather(x, out=np.ones((6, 1))),
        r"out is float64.3., but the result is float64.[12]": lambda: comm.reduce_scatter(x, out=x),
        "xs must be a list of arrays": lambda: comm.allreduce_many(x),
        "out has 1 arrays, but xs has 2": lambda: comm.allreduce_many([x, x], out=[x]),
        r"xs\[1\] must be a NumPy array": lambda: comm.allgather_many([x, None]),
        r"xs\[1\]: mean is not defined for int64": lambda: comm.allreduce_many([x, [1]], "mean"),
        "compress can only be bfloat16 or int8": lambda: comm.allreduce(x, compress="int4"),
        "compress is for floats": lambda: comm.allreduce([1], compress="bfloat16"),
        "not NoneType": lambda: comm.allreduce(None),
        "vary in size": lambda: comm.allgather(np.array([{}])),
        "x is not an array": lambda: comm.allreduce([[1], [2, 3]]),
        "mask would be lost": lambda: comm.allreduce(np.ma.ones(3)),
        "timeout must be a number of seconds above 0": lambda: comm.barrier(timeout=float("nan")),
        "label must be text": lambda: comm.barrier(label=3),
        "at most 1024 bytes": lambda: comm.barrier(label="x" * 1025),
        "the types are bool": lambda: comm.empty(3, "floaty"),
        "shape cannot hold -1": lambda: comm.empty((2, -1), "f32"),
        "no array can have": lambda: comm.empty((1 << 40, 1 << 40), "f32"),
        "more than the machine has": lambda: comm.empty(1 << 50, "int8"),
    }
    for text, mistake in mistakes.items():
        with pytest.raises(paceline.UsageError, match=text) as caught:
            mistake()
        assert isinstance(caught.value, ValueError) and isinstance(caught.value, RuntimeError)
        assert comm.allreduce(x, timeout=float("inf")).tolist() == [2, 2, 2]


def test_bytes_from_another_rank_are_never_taken_for_objects():
    with pytest.raises(paceline.UsageError, match="vary in size"):
        paceline._types.named("[('field', '|O')]")


@on_ranks((3, 1))
def test_a_call_refused_on_one_rank_does_not_pair_its_next_with_the_others(comm):
    for mistake in ({"op": "total"}, {"op": "band"}, {"out": [0.0]}):

        def step(group, mistake=mistake):
            if comm.rank == 1:
                with pytest.raises(paceline.UsageError):
                    group.allreduce(np.ones(1), **mistake)
            group.allreduce(np.ones(1))

        expect_mismatch(comm, step, [1], "after 1 calls refused")


@on_ranks((2, 1))
def test_a_call_past_the_limit_is_refused_and_the_others_finish(comm):
    if comm.rank == 0:
        handles = [comm.recv(1, async_op=True) for _ in range(4097)]
        with pytest.raises(paceline.UsageError, match="4096 unfinished calls"):
            handles.pop().wait()
        marker().touch()
        assert [int(handle.wait()) for handle in handles] == list(range(4096))
    else:
        wait_until(marker().exists)
        for index in range(4096):
            comm.send(index, 0)
