"""Arrays of every kind, layout and type."""

import array
import itertools
import weakref

import numpy as np
import paceline
import pytest
from jobs import on_ranks
from numpy.testing import assert_array_equal

SIDES = (6, 700)


def grid(side, rank):
    return np.arange(side * side, dtype=np.int32).reshape(side, side) + rank


def total(side, comm):
    return sum(grid(side, rank) for rank in range(comm.size))


@on_ranks((4, 1), (2, 2))
def test_a_view_is_reduced_in_place_and_the_rest_is_untouched(comm):
    for side in SIDES:
        for cut in (np.s_[:, ::2], np.s_[::-1, 1:-1], np.s_[1::3, ::-2]):
            for x in (grid(side, comm.rank), comm.empty((side, side), "int32")):
                x[...] = want = grid(side, comm.rank)
                view = x[cut]
                assert comm.allreduce(view, out=view) is view
                want[cut] = total(side, comm)[cut]
                assert_array_equal(x, want)


@on_ranks((4, 1))
def test_one_rank_may_be_column_major_or_big_endian(comm):
    for side, guilty in itertools.product(SIDES, (0, 2, 3)):
        for odd in (np.asfortranarray, lambda x: x.astype(">i4")):
            make = odd if comm.rank == guilty else np.asarray
            x = make(grid(side, comm.rank))
            assert_array_equal(comm.allreduce(x), total(side, comm))
            assert_array_equal(comm.allgather(x), np.concatenate([grid(side, r) for r in range(4)]))
            assert_array_equal(comm.broadcast(x.copy("K"), root=2), grid(side, 2))
            assert_array_equal(comm.broadcast(x.copy("K"), root=1), grid(side, 1))
            assert comm.allreduce(x, out=x) is x
            assert_array_equal(x, total(side, comm))


@on_ranks((3, 1))
def test_an_output_may_overlap_its_input_in_any_way(comm):
    for side in SIDES:
        x = grid(side, comm.rank)
        comm.allreduce(x, out=x.T)
        assert_array_equal(x.T, total(side, comm))

        x = grid(side, comm.rank)
        comm.allreduce_many([x, x], out=[x, x])
        assert_array_equal(x, total(side, comm))

        x = grid(side, comm.rank)
        block = np.array_split(np.arange(side), 3)[comm.rank]
        assert_array_equal(comm.reduce_scatter(x, out=x[: len(block)]), total(side, comm)[block])

        x, third = grid(side, comm.rank)[: side // 3 * 3], side // 3
        comm.alltoall(x, out=x)
        mine = np.s_[comm.rank * third : (comm.rank + 1) * third]
        assert_array_equal(x, np.concatenate([grid(side, rank)[mine] for rank in range(3)]))

        joined = np.zeros((3 * side, side), np.int32)
        joined[:side] = grid(side, comm.rank)
        comm.allgather(joined[:side], out=joined)
        assert_array_equal(joined, np.concatenate([grid(side, rank) for rank in range(3)]))


@on_ranks((2, 2))
def test_shared_arrays_meet_ordinary_ones_and_outlive_their_communicator(comm):
    for side in SIDES:
        shared = comm.empty((2, side, side), np.int32)
        x, out = shared if comm.rank % 3 else np.empty_like(shared)
        x[...] = grid(side, comm.rank)
        comm.allreduce(x, out=out)
        assert_array_equal(x, grid(side, comm.rank))
        assert_array_equal(out, total(side, comm))
        assert_array_equal(comm.broadcast(x, root=1), grid(side, 1))
    assert comm.empty(0, "bool").shape == (0,) and comm.empty((), "f32").shape == ()
    comm.close()
    assert_array_equal(out, total(side, comm))


def test_a_dlpack_capsule_is_described_and_keeps_its_array_until_it_is_dropped():
    values = np.zeros((4, 6), np.float32)
    alive = weakref.ref(values)
    address = values[1:, 2:].ctypes.data
    tensor = paceline._native.DLPackTensor(values[1:, 2::2].__dlpack__())
    assert (tensor.address, tensor.shape, tensor.strides) == (address, [3, 2], [6, 2])
    assert (tensor.type_code, tensor.bits, tensor.lanes) == (2, 32, 1)
    del values
    assert alive() is not None
    del tensor
    assert alive() is None


@on_ranks((2, 1))
def test_results_are_of_their_inputs_kind(comm):
    class OnlyDLPack:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    assert comm.allreduce(array.array("h", [1, comm.rank])) == array.array("h", [2, 1])
    assert comm.allgather(b"ab"[: comm.rank + 1]) == b"aab"
    assert comm.broadcast(bytearray([comm.rank + 7]), root=1) == bytearray([8])
    assert comm.allreduce(memoryview(array.array("d", [1.5]))).tolist() == [3.0]
    assert comm.allreduce(OnlyDLPack(np.ones(2))).tolist() == [2, 2]
    assert comm.broadcast(42 if comm.rank == 0 else 0) == 42
    for scalar in (np.array(2.5), np.float64(2.5), 2.5):
        result = comm.allreduce(scalar)
        assert (type(result), result.shape, result) == (np.ndarray, (), 5)


@on_ranks((2, 1))
def test_torch_tensors_meet_numpy_arrays(comm):
    import ml_dtypes  # It takes a second, and every rank imports this file.
    import torch

    for theirs, ours in [(torch.float32, np.float32), (torch.bfloat16, ml_dtypes.bfloat16)]:
        if comm.rank == 0:
            x = torch.tensor([[1, 2], [3, 4]], dtype=theirs, requires_grad=True).T
        else:
            x = np.array([[1, 3], [2, 4]], ours)
        for result, want in [
            (comm.allreduce(x), [[2, 6], [4, 8]]),
            (comm.allgather(x), [[1, 3], [2, 4]] * 2),
        ]:
            assert (type(result), result.dtype, result.tolist()) == (type(x), x.dtype, want)
        assert comm.allreduce(x, out=x) is x and x.tolist() == [[2, 6], [4, 8]]
    factor = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * factor).sum()
    comm.allreduce(factor, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert comm.allreduce(torch.tensor(1j).conj()).item() == -2j
    for tensor in (torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(paceline.UsageError, match="dense tensor in host memory"):
            comm.allreduce(tensor)


@on_ranks((2, 1))
def test_calls_that_only_move_bytes_take_any_fixed_size_type(comm):
    import ml_dtypes  # It takes a second, and every rank imports this file.

    samples = [
        np.array(["é", "words"]),
        np.array(["2026-01-02"], "datetime64[s]"),
        np.array([(1, [2.5, 3])], [("id", "u1"), ("at", "f8", (2,))]),
        np.array([(1, 2.5)], np.dtype([("id", "u1"), ("at", "f8")], align=True)),
        np.array([1.5], np.longdouble),
        np.array([1.5], ml_dtypes.float8_e4m3fn),
    ]
    for x in samples:
        received = comm.broadcast(x if comm.rank == 0 else None)
        assert_array_equal(received, x, strict=True)
        assert_array_equal(comm.allgather(x), np.concatenate([x, x]))
        with pytest.raises(
            paceline.UsageError, match=r"cannot be reduced; the types are bool, int8"
        ):
            comm.allreduce(x)
