"""Groupings, and the communicators that they give."""

import pickle

import jobs
import numpy as np
import paceline
import pytest
from jobs import on_ranks
from paceline import Grouping


def test_the_shorthands_and_transposes_give_these_groups():
    assert Grouping(8, 2, 2).groups == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert (
        Grouping(6, stride=2).groups == Grouping.orthogonal(6, 3).groups == [[0, 2, 4], [1, 3, 5]]
    )
    assert Grouping.consecutive(6, 3).groups == [[0, 1, 2], [3, 4, 5]]
    assert (Grouping.all(2).groups, Grouping.none(2).groups) == ([[0, 1]], [[0], [1]])
    assert Grouping.consecutive(6, 2).transpose() == Grouping.orthogonal(6, 3)
    assert Grouping.all(4).transpose() == Grouping.none(4) == Grouping(4, 4, 1)
    halves = Grouping.consecutive(8, 4)
    assert Grouping(8, 2, 2).transpose(within=halves).groups == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert len({halves, pickle.loads(pickle.dumps(halves)), Grouping(8, 1, 4)}) == 1


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: Grouping(6, 2, 2), "stride 2 times size 2 does not divide 6"),
        (lambda: Grouping(6, 4), "does not divide"),
        (lambda: Grouping.orthogonal(6, 4), "does not divide"),
        (lambda: Grouping.orthogonal(6, 0), "size must be from 1"),
        (lambda: Grouping(2.0), "replicas must be an integer"),
        (lambda: Grouping(8, 2, 2).transpose(), "no one stride"),
        (lambda: Grouping.all(8).transpose(within=Grouping(8, 2)), "do not lie inside"),
        (lambda: Grouping.none(4).transpose(within=Grouping(8)), "different numbers of replicas"),
    ],
)
def test_what_cannot_be_expressed_says_why(mistake, text):
    with pytest.raises(paceline.UsageError, match=text):
        mistake()


@on_ranks((3, 2), flags=["--group", "tensor=2", "--group", "data=:2", "--group", "twin=2"])
def test_named_groups_need_no_call_and_stay_apart(comm):
    pair = [comm.rank // 2 * 2, comm.rank // 2 * 2 + 1]
    if comm.rank % 2:
        assert comm.group("Data").allgather(comm.rank).tolist() == [1, 3, 5]
    names = ["tensor", "twin"][:: 1 if comm.rank % 2 else -1]
    handles = {
        name: comm.group(name).allgather(np.full(1, len(name)), async_op=True) for name in names
    }
    assert {name: handle.wait().tolist() for name, handle in handles.items()} == {
        "tensor": [6, 6],
        "twin": [4, 4],
    }
    assert comm.group("tensor").allgather(comm.rank).tolist() == pair
    assert comm.group("world").size == 6
    for mistake, text in [
        ("tensors", "groups are world, tensor, data, twin"),
        (Grouping(4), "of 6 ranks"),
        (2, "a name"),
    ]:
        with pytest.raises(paceline.UsageError, match=text):
            comm.group(mistake)
    assert comm.regroup().group("data").allreduce(comm.rank) == (9 if comm.rank % 2 else 6)


@on_ranks((4, 1))
def test_a_group_outlives_the_handle_of_the_split_that_it_divides(comm):
    with comm.split(0, key=-comm.rank) as reverse:
        pairs = reverse.group(Grouping.consecutive(4, 2))
    assert pairs.allgather(comm.rank).tolist() == ([1, 0] if comm.rank < 2 else [3, 2])
    if comm.rank == 0:
        pairs.close()
    elif comm.rank == 1:
        with pytest.raises(paceline.PeerLostError, match="closed the communicator") as caught:
            pairs.barrier()
        assert caught.value.ranks == [0]
    comm.barrier()


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ("tensor=3", "does not divide 4"),
        ("tensor", "NAME=[SIZE][:STRIDE]"),
        ("world=2", "is not world"),
        ("a=2 --group A=4", "twice"),
    ],
)
def test_a_wrong_named_group_is_refused_before_anything_starts(group, text):
    job = jobs.finish(
        [jobs.PACELINE, "run", "-n", "4", "--group", *group.split(), "--", "echo", "started"]
    )
    assert (bool(job.returncode), job.stdout) == (True, "") and text in job.stderr
