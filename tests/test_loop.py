"""`Loop` with no fault: its batches, its gradients, its errors, and where else it runs."""

import os
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jobs
import loops
import numpy as np
import paceline
import pytest
import torch
import torch.distributed as dist
from jobs import PACELINE, ROOT, finish, on_ranks
from loops import BATCH, SAMPLES, dataset, loss_of, new_model, optimize
from paceline import UsageError
from paceline._loop import keeper, objects, ranks
from paceline.elastic import Batches, Loop
from torch.utils.data import DataLoader


def new_loop(**options):
    model = new_model()
    optimizer, scheduler = optimize(model)
    loop = Loop(model=model, optimizer=optimizer, scheduler=scheduler, **options)
    return loop, model, optimizer, scheduler


def test_it_runs_outside_a_job():
    loops.train(*new_loop())


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"collate_fn": sum}])
def test_batches_keeps_the_defaults_of_a_data_loader(options):
    batches = new_loop()[0].batches(range(10), 4, epochs=2, **options)
    expected = 2 * list(DataLoader(range(10), 4, **options))
    assert len(batches) == len(expected)
    torch.testing.assert_close(list(batches), expected)


def test_each_epoch_has_its_own_order_however_it_is_loaded():
    def orders(calls, **options):
        loop, state = new_loop()[0], torch.get_rng_state()
        batches = loop.batches(range(SAMPLES), SAMPLES, shuffle=True, seed=loops.SEED, **options)
        seen = [(loop.epoch, x.tolist()) for _ in range(calls) for x in batches]
        assert torch.equal(state, torch.get_rng_state())
        return seen

    expected = [(epoch, loops.order(epoch).tolist()) for epoch in range(3)]
    assert orders(1, epochs=3, num_workers=1) == orders(3) == expected


def test_step_counts_finished_steps():
    loop, _, optimizer, _ = new_loop()
    assert [(step, loop.step) for step in loop.steps(2)] == [(0, 0), (1, 1)]
    for _ in loop.batches(range(5), epochs=None):
        if loop.step == 8:
            break
    for _ in loop.steps(20):
        optimizer.step()
        break
    assert (loop.step, list(loop.steps(11))) == (9, [9, 10])


def test_a_loop_that_was_saved_after_a_break_stays_ended(tmp_path):
    def program():
        loop = new_loop(folder=tmp_path)[0]
        seen = [loop.is_replaying, len(first := loop.batches(range(4))), len(list(first))]
        seen.append(loop.is_replaying)
        for x in loop.batches(range(50), epochs=None):
            if x == 7:
                break
        loop.save()
        return [*seen, loop.is_replaying, loop.step]

    assert program() == [False, 4, 4, False, False, 11]
    assert program() == [True, 4, 0, True, False, 11]
    with pytest.raises(UsageError, match="give each loop a folder of its own"):
        new_loop(folder=tmp_path, name="another")


def test_loops_do_not_nest():
    loop = new_loop()[0]
    with pytest.raises(UsageError, match="inside another one"):
        [list(loop.batches(range(2))) for _ in loop.steps(1)]


def test_an_optimizer_cannot_gain_parameters(tmp_path):
    model = new_model()
    optimizer = torch.optim.Adam(model[0].parameters())
    loop = Loop(model=model, optimizer=optimizer, folder=tmp_path)
    optimizer.add_param_group({"params": model[2].parameters()})
    with pytest.raises(UsageError, match="parameters of optimizer have changed"):
        list(loop.steps(1))


def test_weights_do_not_rescale_the_gradients_of_earlier_steps():
    loop, model, *_ = new_loop()
    with pytest.raises(UsageError, match="cannot add to gradients from earlier steps"):
        for micro_batches in loop.batches(dataset(), 4, micro_batch_size=2):
            step = loop.step
            for x, y in micro_batches:
                loop.backward(loss_of(model, x, y), weight=len(x))
    assert step == 1


def masked_loss(model, x, y):
    """A mean over "tokens", of which some samples have none."""
    mask = (y > 0.5).double()
    return ((model(x) - y).square() * mask).sum() / mask.sum(), mask.sum()


@on_ranks((3, 1))
def test_gradients_are_those_of_the_whole_batch(comm):
    loops.initialize()
    for layout in "ddp", "fsdp":
        for by_tokens, micro_batch_size in (False, 2), (True, None), (True, 2):
            model, plain = loops.parallelize(new_model(), layout), new_model()
            loop = Loop(model=model)
            batches = loop.batches(dataset(), BATCH, micro_batch_size=micro_batch_size)
            for share, whole in zip(batches, DataLoader(dataset(), BATCH), strict=True):
                micro_batches = share if micro_batch_size else [share]
                for x, y in micro_batches:
                    assert len(x) <= (micro_batch_size or BATCH)
                    if layout == "fsdp":
                        model.set_requires_gradient_sync(x is micro_batches[-1][0])
                    loss, weight = masked_loss(model, x, y)
                    if by_tokens:
                        loop.backward(loss, weight=weight)
                    else:
                        loop.backward(loss_of(model, x, y))
                (masked_loss(plain, *whole)[0] if by_tokens else loss_of(plain, *whole)).backward()
                for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
                    gradient = ours.grad.full_tensor() if layout == "fsdp" else ours.grad
                    torch.testing.assert_close(gradient, expected.grad, rtol=0, atol=1e-12)
                    ours.grad = expected.grad = None


@pytest.mark.parametrize(("left_out", "kind"), [("optimizer", "AdamW"), ("scheduler", "StepLR")])
def test_what_steps_must_be_given(left_out, kind):
    model = new_model()
    optimizer, scheduler = optimize(model)
    given = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loop = Loop(**{name: x for name, x in given.items() if name != left_out})
    with pytest.raises(UsageError, match=f"{kind} has stepped.*{left_out}={left_out}"):
        loops.train(loop, model, optimizer, scheduler)
    assert loop.step == 0


def test_an_optimizer_that_lives_for_one_step_is_no_state():
    loops.train(*new_loop(), lambda: torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).step())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dataset": range(11)}, "dataset length 10, but it is now 11"),
        ({"batch_size": 3}, "batch_size 2, but it is now 3"),
        ({"seed": 1}, "seed 0, but it is now 1"),
        ({"shuffle": True}, "shuffle False, but it is now True"),
    ],
)
def test_resuming_with_other_batches_is_an_error(change, named, tmp_path):
    settings = {"dataset": range(10), "batch_size": 2}
    list(new_loop(folder=tmp_path)[0].batches(**settings))
    with pytest.raises(UsageError, match=named):
        list(new_loop(folder=tmp_path)[0].batches(**settings | change))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Loop(), "give Loop what it is to keep"),
        (lambda: Loop(model=3), "model has no state_dict"),
        (lambda: Loop(optimizer=optimize(new_model())[0]), "in none of the modules"),
        (lambda: new_loop(folder="/proc/none"), "cannot write checkpoints to /proc/none"),
        (lambda: new_loop(save_every=0), "save_every must be at least 1"),
        (lambda: new_loop()[0].batches(iter([])), "needs a length"),
        (lambda: new_loop()[0].batches(DataLoader(range(3))), "a DataLoader lacks"),
        (lambda: new_loop()[0].batches([]), "0 samples make no batch"),
        (lambda: new_loop()[0].batches([1], sampler=[0]), "takes no sampler"),
        (lambda: new_loop()[0].batches([1], in_order=False), "takes no in_order"),
        (lambda: new_loop()[0].batches([1], workers=2), "unexpected keyword argument 'workers'"),
        (lambda: new_loop()[0].backward(torch.ones(1)), "belongs inside a loop"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    with pytest.raises(UsageError, match=named):
        mistake()


def test_a_folder_keeps_what_is_not_the_loops_and_refuses_other_state(tmp_path):
    (tmp_path / "step-0").mkdir()
    with pytest.raises(UsageError, match="step-0 was not written by Loop"):
        new_loop(folder=tmp_path)
    (tmp_path / "step-0").rename(tmp_path / "notes")
    loop = new_loop(folder=tmp_path)[0]
    for until in 2, 4, 6:
        list(loop.steps(until))
    assert "notes" in os.listdir(tmp_path) and len(os.listdir(tmp_path)) == 3
    with pytest.raises(UsageError, match="holds model, optimizer, scheduler, but Loop was given m"):
        Loop(model=new_model(), folder=tmp_path)


def test_random_generators_go_on_where_they_were(tmp_path):
    def draws(until, **options):
        loop = new_loop(**options)[0]
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(3)
        return [
            (random.random(), np.random.rand(), torch.rand(1).item()) for _ in loop.steps(until)
        ]

    assert draws(2, folder=tmp_path) + draws(5, folder=tmp_path) == draws(5)


def test_a_folder_of_version_1_resumes(tmp_path):
    """Two ranks wrote it with FSDP2, after the first epoch of `loops.train`."""
    shutil.copytree(ROOT / "tests/fixtures/loop-1", tmp_path / "folder")
    loop, *training = new_loop(folder=tmp_path / "folder")
    assert loop.step == 6
    loops.train(loop, *training)


@on_ranks((2, 1))
def test_data_parallel_has_the_same_batches(comm):
    model = new_model()
    optimizer, scheduler = optimize(model)
    batches = Batches(dataset(), BATCH, shuffle=True, seed=loops.SEED)

    def compute(comm, step):
        if (share := batches.share(comm, step)) is not None:
            loss_of(model, *share).backward()

    training = paceline.elastic.DataParallel(model, optimizer, scheduler)
    for _ in training.steps(compute, until=loops.EPOCHS * len(batches)):
        optimizer.step()
        scheduler.step()
    loops.check_weights(model, loops.undisturbed())


def under_torchrun(comm, folder):
    """The variables are torchrun's, and there is no sidecar."""
    del os.environ["PACELINE_SOCKET"]
    dist.init_process_group("gloo")
    model = loops.parallelize(new_model(), "fsdp")
    optimizer, scheduler = optimize(model)
    for loops.EPOCHS in 1, 2:
        loop = Loop(model=model, optimizer=optimizer, scheduler=scheduler, folder=folder)
        assert loop.step == 6 * (loops.EPOCHS - 1)
        loops.train(loop, model, optimizer, scheduler)


def test_it_runs_and_resumes_under_another_launcher(tmp_path):
    jobs.check(jobs.run(under_torchrun, 3, arguments=(str(tmp_path),)), range(3))


WARM = """
import atexit, os, pickle, sys
was_warm = "torch" in sys.modules
import paceline, torch, neighbour

count = int(os.environ["PACELINE_START_COUNT"])
has_no_input = sys.stdin.read() == ""
print("start", count, was_warm, __name__, sys.argv[1:], has_no_input, torch.rand(1).item())
for step in paceline.elastic.Loop(model=torch.nn.Linear(1, 1), save_every=1).steps(6):
    if step == 2 * count + 2:
        os.kill(os.getpid(), 9)

class Own: ...
atexit.register(lambda: sys.stderr.write(f"pickled {type(pickle.loads(pickle.dumps(Own())))}"))
raise SystemExit(7)
"""


def test_a_rank_starts_again_from_a_process_that_has_imported_torch(tmp_path):
    (tmp_path / "warm.py").write_text(WARM)
    (tmp_path / "neighbour.py").touch()
    program = [sys.executable, "-u", tmp_path / "warm.py", "-x"]
    job = finish([PACELINE, "run", "-n", "1", "--max-restarts", "2", "--", *program])
    starts, draws = zip(*(line.rsplit(" ", 1) for line in job.stdout.splitlines()), strict=True)
    assert starts == tuple(f"start {n} {n > 0} __main__ ['-x'] True" for n in range(3)), job.stderr
    assert (len(set(draws)), job.returncode) == (3, 7), job.stderr
    assert "pickled <class '__main__.Own'>" in job.stderr
    commands = (path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline") if path.exists())
    assert not any(bytes(tmp_path) in command for command in commands)


@pytest.mark.parametrize("first", [0, 1_000_000])
@pytest.mark.parametrize("quick_steps", [0, 2])
def test_a_loop_that_begins_at_any_step_keeps_asking_whether_pods_leave(
    first, quick_steps, tmp_path, monkeypatch
):
    """Steps take 0.1 s, apart from the quick ones at the start."""
    now, votes = 0.0, []

    class Counting(ranks.Ranks):
        def vote(self, numbers):
            votes.append(now)
            return super().vote(numbers)

    monkeypatch.setattr(keeper, "time", SimpleNamespace(monotonic=lambda: now))
    kept = objects.Objects({"model": new_model()})
    between_steps = keeper.Keeper(kept, Counting(), None, tmp_path, None).between_steps
    for step in range(40):
        between_steps({"step": first + step})
        now += 0.0001 if step < quick_steps else 0.1
    assert np.diff([*votes, now]).max() < 0.5
