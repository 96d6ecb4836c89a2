"""The storage of `torch.distributed.checkpoint` in the sidecars' memory."""

import jobs
import loops
import numpy as np
import paceline
import pytest
import torch
import torch.distributed.checkpoint as dcp
from jobs import ROOT, on_ranks
from loops import die, pod
from paceline import _native
from paceline._loop import ranks
from paceline._loop.snapshot import Snapshot
from paceline.checkpoint import MemoryReader, MemoryWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

WHOLE = {
    "large": torch.arange(700_001.0),
    "rows": torch.arange(35).reshape(7, 5).bfloat16(),
    "short": torch.tensor([True]),
    "none": torch.empty(0, 3),
}


def sharded(size, tensors):
    mesh = init_device_mesh("cpu", (size,))
    return {key: distribute_tensor(x, mesh, [Shard(0)]) for key, x in tensors.items()}


def check_whole(state):
    torch.testing.assert_close({key: state[key].full_tensor() for key in WHOLE}, WHOLE)
    assert state["note"] == {"text": "é", "scalar": torch.tensor(2j)}


def blank(size):
    zeros = {key: torch.zeros_like(x) for key, x in WHOLE.items()}
    return sharded(size, zeros) | {"note": {"text": "", "scalar": torch.tensor(0j)}}


def outlive_a_pod(comm):
    loops.initialize()
    assert MemoryReader().step is None
    dcp.save(blank(3), storage_writer=MemoryWriter(step=1))
    state = sharded(3, WHOLE) | {"note": {"text": "é", "scalar": torch.tensor(2j)}}
    dcp.save(state, storage_writer=MemoryWriter(step=2))
    if pod() == 0:
        die()
    with pytest.raises(paceline.PeerLostError):
        comm.barrier()
    torch.distributed.destroy_process_group()
    comm.regroup()
    torch.distributed.init_process_group("paceline")
    reader = MemoryReader()
    assert (MemoryReader("other").step, reader.step) == (None, 2)
    dcp.load(state := blank(2), storage_reader=reader)
    check_whole(state)


def test_a_checkpoint_outlives_a_pod_and_is_resharded():
    jobs.check(jobs.run(outlive_a_pod, 3, 1, ["--min-pods", "2"]), [1, 2])


@on_ranks((2, 1))
def test_writers_and_readers_may_be_made_long_before_they_are_used(comm):
    loops.initialize()
    for writer in [MemoryWriter(step=step) for step in (1, 2)]:
        dcp.save({"x": torch.ones(2)}, storage_writer=writer)
    keys = (f"paceline.checkpoint/1/storage/default/{slot}/labels" for slot in (0, 1))
    assert [comm.load(key)[0, 2] for key in keys] == [1, 2]
    reader = MemoryReader()
    dcp.async_save({"x": torch.zeros(2)}, storage_writer=MemoryWriter(step=3)).result()
    with pytest.raises(paceline.UsageError, match="of step 2 was replaced"):
        reader.read_metadata()


def test_it_needs_a_job():
    with pytest.raises(paceline.UsageError, match="need a job"):
        MemoryWriter()


@on_ranks((3, 1))
def test_only_what_is_equal_is_stored_once(comm):
    loops.initialize()
    mesh = init_device_mesh("cpu", (3,))
    state = {f"equal{n}": torch.ones(1000) for n in range(3)}
    state["replicated"] = distribute_tensor(torch.ones(9), mesh, [Replicate()])
    state["permuted"] = torch.arange(3).roll(comm.rank)
    state["nearly"] = torch.tensor(comm.rank == 2)
    items = Snapshot({"x": state}).share(ranks.connect())
    keys = [item.entry.key for item in items if item.entry.dtype]
    assert sum(key.startswith("x.equal") for key in keys) == 1
    assert sorted(comm.allgather(np.array(keys, "U40")).tolist()) == [
        "paceline.rank1.x.permuted",
        "paceline.rank2.x.nearly",
        "paceline.rank2.x.permuted",
        *(f"x.{key}" for key in sorted(state)),
    ]


@on_ranks((1, 1))
def test_a_part_of_version_1_is_read(comm):
    """It holds all of `WHOLE` but the large tensor, and a text."""
    part = np.fromfile(ROOT / "tests/fixtures/checkpoint-part-1.bin", np.uint8)
    key = "paceline.checkpoint/1/storage/default/1"
    comm._open().start(_native.reserve(f"{key}/0", part.size)).wait()
    receiving = comm._open().start(_native.recv_area(f"{key}/0", part.size, 0, 0))
    comm.send(part, 0)
    receiving.wait()
    comm.save(f"{key}/labels", np.array([[1, 1, 40, 1, 0, 1]]))

    expected = {key: x for key, x in WHOLE.items() if key != "large"}
    state = {key: torch.zeros_like(x) for key, x in expected.items()} | {"text": ""}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=(reader := MemoryReader()))
    assert (reader.step, state.pop("text")) == (40, "é")
    torch.testing.assert_close(state, expected)
