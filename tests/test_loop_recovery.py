"""`Loop` ends with the weights of one undisturbed process, whatever happens to its job."""

import contextlib
import itertools
import json
import os
import re
import signal
import threading

import jobs
import loops
import paceline
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import gather_outside, marker, wait_until
from loops import STEPS, die, lose_pod, once, pod
from paceline._checkpoint import memory, store
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FSDPModule


def die_after(owner, method, condition):
    original = getattr(owner, method)

    def dying(self, *arguments):
        result = original(self, *arguments)
        if condition(self):
            die()
        return result

    setattr(owner, method, dying)


def meet_every_fault(comm, layout, backend, log):
    def has_written_own_part(kept):
        steps = [label.step for label in kept._labels[kept._slot][:1]]
        return comm.rank == 2 and steps == [10] and once("checkpoint")

    def is_restoring(reader):
        return comm.rank == 1 and reader._store.found.step == 8 and once("restore")

    die_after(store.Store, "_list", has_written_own_part)
    die_after(memory.Reader, "read_data", is_restoring)
    # In each new process, DTensor plans each operation anew, and a fused optimizer has only one.
    loop, *training = loops.start(layout, backend, fused=True, save_every=2)
    assert (comm.rank, comm.size) == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def each_step():
        if layout != "tp" or comm.local_rank == 0:
            with open(log, "a") as file:
                print(json.dumps([loop.step, comm.epoch, comm.size, loop.samples]), file=file)
        if loop.step == 3 and comm.rank == 3 and once("one"):
            die()
        if loop.step == 7 and not marker("all have died").exists():
            gather_outside(comm)
            marker("all have died").touch()
            die()
        if loop.step == 13 and pod() == 1 and comm.local_rank == 0 and once("pod"):
            lose_pod()
        if loop.step == 17 and comm.size == 4:
            loops.let_in(1)
        if loop.step == 25 and pod() == 0 and comm.local_rank == 0 and once("for good"):
            lose_pod()

    loops.train(loop, *training, each_step)


@pytest.mark.parametrize("backend", ["paceline", "gloo"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp", "tp"])
def test_every_fault_in_turn(layout, backend, tmp_path):
    # Four kills and two lost pods use a restart each. All other ranks start again for free.
    flags = ["--min-pods", "2", "--max-restarts", "6", *loops.gated(tmp_path)]
    job = jobs.run(meet_every_fault, 3, 2, flags, (layout, backend, str(tmp_path / "log")))
    jobs.check(job, range(4))
    assert "(restart 4 of 6)" in job.stderr, job.stderr

    rows = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    last_epoch = {step: epoch for step, epoch, _, _ in sorted(rows)}
    counted = [row for row in sorted(rows) if row[1] == last_epoch[row[0]]]
    sizes = {step: size for step, _, size, _ in counted}
    assert [sizes[step] for step in (0, 16, 21, STEPS - 1)] == [6, 4, 6, 4]
    for epoch in range(loops.EPOCHS):
        samples = [x for step, _, _, own in counted if step // 6 == epoch for x in own]
        assert sorted(samples) == list(range(loops.SAMPLES))
    # Letting a pod in makes no step again.
    assert all(len({row[1] for row in rows if row[0] == step}) == 1 for step in range(16, 22))


def fail_in_one_pod(comm, backend):
    loop, *training = loops.start("ddp", backend)

    def each_step():
        try:
            assert not (loop.step == 5 and pod() == 0), "a fault of this pod"
        except AssertionError:
            # The others hear of this from the backend first.
            dist.destroy_process_group()
            raise

    loops.train(loop, *training, each_step)


@pytest.mark.parametrize("backend", ["paceline", "gloo"])
def test_min_pods_is_enough_and_only_the_rank_at_fault_is_lost(backend):
    job = jobs.run(fail_in_one_pod, 3, 1, ["--min-pods", "2"], (backend,))
    jobs.check(job, range(2))
    assert "resuming after step" in job.stderr


def always_fail(comm):
    loop, *training = loops.start("ddp", "gloo")
    loops.train(loop, *training, lambda: 1 / (loop.step != 4 or comm.rank != 1))


def test_a_fault_that_comes_back_ends_the_job():
    job = jobs.run(always_fail, 2, 1, ["--max-restarts", "2"])
    jobs.check(job, [], status=1)
    assert job.stderr.count("ZeroDivisionError: division by zero\n") >= 3
    assert "rank 1 failed first" in job.stderr, job.stderr


def hang(comm, how):
    loop, *training = loops.start("ddp", "gloo")

    def each_step():
        if loop.step == 5 and pod() == 1:
            os.kill(os.getpid(), signal.SIGSTOP) if how == "frozen" else threading.Event().wait()

    loops.train(loop, *training, each_step)


@pytest.mark.parametrize("how", ["frozen", "stuck"])
def test_a_rank_that_stops_making_steps_on_gloo_is_named_and_ended(how):
    job = jobs.run(hang, 3, 1, ["--min-pods", "2", "--timeout", "8"], (how,))
    jobs.check(job, range(2))
    assert re.search(r"timed out after 8s: rank 1 \(pod 1 ", job.stderr), job.stderr


def lose_neighbours(comm, folder):
    loop, *training = loops.start(folder=folder, save_every=1)

    def each_step():
        if loop.step == 9 and comm.size == 3:
            if folder:
                wait_until(lambda: any(name.startswith("step") for name in os.listdir(folder)))
            # All must have ended the last step, and neither may be seen to go before the other.
            gather_outside(comm)
            os.kill(loops.sidecar_pid(), signal.SIGSTOP if pod() > 0 else signal.SIGCONT)
            gather_outside(comm, 1)
            if pod() > 0:
                lose_pod()

    loops.train(loop, *training, each_step)


def test_a_part_and_its_copy_are_lost_and_the_folder_has_an_earlier_step(tmp_path):
    job = jobs.run(lose_neighbours, 3, 1, ["--min-pods", "1"], (str(tmp_path / "f"),))
    jobs.check(job, [0])
    assert re.search(r"resuming after step \d, from .*/f/step-\d", job.stderr), job.stderr


def test_a_part_and_its_copy_are_lost_and_there_is_no_folder():
    job = jobs.run(lose_neighbours, 3, 1, ["--min-pods", "1"], (None,))
    jobs.check(job, [], status=1)
    assert "steps 1 to 8 were lost" in job.stderr, job.stderr


def lose_all_pods(comm):
    loop, *training = loops.start(save_every=1)

    def each_step():
        if loop.step == 9:
            # A rank could be stopped for the other pod's loss before it has ended its own.
            sidecars = comm.allgather(loops.sidecar_pid())
            gather_outside(comm)
            for number, pid in itertools.product([signal.SIGSTOP, signal.SIGKILL], sidecars):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            die()

    loops.train(loop, *training, each_step)


def test_new_pods_do_not_begin_again_silently():
    job = jobs.run(lose_all_pods, 2, 1, ["--max-restarts", "1"])
    jobs.check(job, [], status=1)
    assert re.search(r"steps 1 to \d were lost", job.stderr), job.stderr


def use_folder(comm, layout, folder, epochs):
    loops.EPOCHS = epochs
    loop, model, optimizer, scheduler = loops.start(layout, folder=folder)
    assert loop.step == 6 * (epochs - 1)
    loops.train(loop, model, optimizer, scheduler)


def test_a_folder_resumes_in_other_jobs_and_is_an_ordinary_checkpoint(tmp_path):
    folder = tmp_path / "checkpoints"
    for epochs, (layout, pods, per_pod) in enumerate([("tp", 2, 2), ("ddp", 2, 1), ("fsdp", 3, 1)]):
        job = jobs.run(use_folder, pods, per_pod, (), (layout, str(folder), epochs + 1))
        jobs.check(job, range(pods * per_pod))
    assert len(os.listdir(folder)) == 2

    model = loops.new_model()
    optimizer, _ = loops.optimize(model)
    state = loops.torch_state(model, optimizer)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=folder / "step-18")
    loops.check_weights(model, loops.undisturbed(18))
    assert state["optimizer"]["state"]["0.weight"]["step"] == 18
    dcp_to_torch_save(folder / "step-18", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    torch.testing.assert_close(whole["model"], dict(model.state_dict()))


class Counter:
    """State that differs by rank, and that a fresh one lacks."""

    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def keep_own_state(comm):
    loops.initialize()
    torch.manual_seed(100 + pod())
    own, draws = Counter(), []
    loop = paceline.elastic.Loop(own=own, save_every=1)
    for step in loop.steps(12):
        if step == 0:
            own.state = {"pod": pod(), "pair": (torch.full([3], pod()), torch.ones(2).bfloat16())}
        if step == 3 and pod() == 1 and once("kill"):
            die()
        if step == 5:
            assert own.state["pod"] == own.state["pair"][0][0] == pod()
            expected = torch.rand(6, generator=torch.Generator().manual_seed(100 + pod()))
        draws.append(torch.rand(1))
        if step == 5:
            assert draws[-1] == expected[-1]
        if step == 6 and pod() == 2 and once("pod"):
            lose_pod()
        if step == 8 and comm.size == 2:
            loops.let_in(2)
    assert own.state["pod"] == [0, 1, 0][comm.rank]
    assert len(set(comm.allgather(draws[-1]).tolist())) == 3


def test_state_that_differs_by_rank_returns_to_its_rank(tmp_path):
    flags = ["--min-pods", "2", "--max-restarts", "2", *loops.gated(tmp_path)]
    jobs.check(jobs.run(keep_own_state, 3, 1, flags), range(3))


def shard_by_hand(comm):
    loops.initialize()
    torch.manual_seed(comm.rank)
    for step in paceline.elastic.Loop(expert=torch.nn.Linear(2, 2)).steps(9):
        if step == 3 and pod() == 1:
            die()
        dist.barrier()


def test_parameters_that_differ_by_rank_are_not_restored_in_a_smaller_world():
    job = jobs.run(shard_by_hand, 2, 1, ["--min-pods", "1"])
    jobs.check(job, [], status=1)
    assert "expert.bias differs by rank" in job.stderr, job.stderr


def step_between_epochs(comm):
    def program(model, batches, backward, fault):
        optimizer, scheduler = loops.optimize(model)
        each_epoch = batches(model=model, optimizer=optimizer, scheduler=scheduler)
        with torch.no_grad():
            next(model.parameters()).mul_(2)
        for epoch in range(6):
            for number, (x, y) in enumerate(each_epoch):
                backward(loops.loss_of(model, x, y))
                if (epoch, number) == (4, 3):
                    fault()
                # The program's own accumulation.
                if number % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            scheduler.step()
        return model

    def resumable(**state):
        nonlocal loop
        loop = paceline.elastic.Loop(**state, save_every=1)
        return loop.batches(loops.dataset(), loops.BATCH)

    loops.initialize()
    loop, plain = None, torch.utils.data.DataLoader(loops.dataset(), loops.BATCH)
    expected = program(loops.new_model(), lambda **_: plain, torch.Tensor.backward, lambda: None)
    model = loops.parallelize(loops.new_model(), "ddp")
    program(model, resumable, lambda x: loop.backward(x), lambda: once("kill") and pod() and die())
    loops.check_weights(model, expected)


def test_what_a_program_does_before_and_between_its_epochs_happens_once():
    job = jobs.run(step_between_epochs, 2, 1, ["--max-restarts", "1"])
    jobs.check(job, range(2))
    assert "resuming after step 2" in job.stderr


def step_at_different_rates(comm):
    def program(model, run):
        first, second = (torch.optim.SGD(model[n].parameters(), 0.1, 0.5) for n in (0, 2))
        for step in run(model=model, first=first, second=second):
            if isinstance(model, FSDPModule):
                model.set_requires_gradient_sync(step % 3 == 0)
                model[0].set_requires_gradient_sync(True)
                if step == 11 and pod() == 1 and once("kill"):
                    die()
            loops.loss_of(model, *loops.dataset()[step : step + 4]).backward()
            for optimizer in [first, second] if step % 3 == 0 else [first]:
                optimizer.step()
                optimizer.zero_grad()
        return model

    def resumable(**state):
        return paceline.elastic.Loop(**state, save_every=3).steps(16)

    loops.initialize()
    expected = program(loops.new_model(), lambda **_: range(16))
    loops.check_weights(program(loops.parallelize(loops.new_model(), "fsdp"), resumable), expected)


def test_checkpoints_wait_until_no_optimizer_has_gradients_left():
    job = jobs.run(step_at_different_rates, 2, 1, ["--max-restarts", "1"])
    jobs.check(job, range(2))
    assert re.search("resuming after step (7|10),", job.stderr), job.stderr


def fail_after_the_loop(comm):
    loops.train(*loops.start("ddp"))
    if comm.rank == 0:
        with pytest.raises(paceline.PeerLostError):
            comm.recv(1)
        die()


def test_a_job_has_failed_if_a_rank_does_after_the_others_have_finished():
    jobs.check(jobs.run(fail_after_the_loop, 2, 1, ["--min-pods", "1"]), [1], status=137)


def save_too_much(comm):
    loops.initialize()
    loop = paceline.elastic.Loop(model=torch.nn.Linear(1000, 100))
    with pytest.raises(paceline.UsageError, match=r"does not fit.*--max-saved-bytes"):
        list(loop.steps(5))
    assert loop.step == 1


def test_state_that_does_not_fit_is_refused_at_the_first_step():
    jobs.check(jobs.run(save_too_much, 1, 1, ["--max-saved-bytes", "700000"]), [0])
