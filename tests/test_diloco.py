"""Streaming DiLoCo, against the same arithmetic in one plain process."""

import copy
import io
from pathlib import Path

import loops
import paceline
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import check, expect, marker, on_ranks, run
from loops import check_weights, dataset, initialize, loss_of, new_model, once, torch_state, weights
from paceline import UsageError
from paceline._loop import keeper
from paceline.diloco import DiLoCo, island
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

EVERY, OVERLAP, STEPS, BATCH = 4, 3, 22, 12
RATE, MOMENTUM = 0.6, 0.4
# Of the model's parameters: the largest goes to the first fragment, and each next to the lighter.
FRAGMENTS = [[0], [2, 1, 3]]


def inner(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, foreach=False)


def wrap(model, **options):
    outer = lambda shared: torch.optim.SGD(shared, RATE, MOMENTUM, nesterov=True)  # noqa: E731
    return DiLoCo(
        model, inner(model), every=EVERY, fragments=2, overlap=OVERLAP, outer=outer, **options
    )


def samples(step):
    return torch.arange(step * BATCH, (step + 1) * BATCH) % loops.SAMPLES


class Oracle:
    """`islands` gives the ranks of each."""

    def __init__(self, islands):
        self.islands, self.steps, self.due = islands, 0, {}
        self.members = [(model := new_model(), inner(model)) for _ in islands]
        self.shared = [p.detach().clone() for p in new_model().parameters()]
        self.momenta = [torch.zeros_like(x) for x in self.shared]

    def values(self, at):
        return [list(model.parameters())[at].data for model, _ in self.members]

    def mean(self, values):
        sizes = [len(ranks) for ranks in self.islands]
        return sum(x * size for x, size in zip(values, sizes, strict=True)) / sum(sizes)

    def apply(self, at):
        _, sent = self.due.pop(at)
        change = self.shared[at] - self.mean(sent)
        self.momenta[at] = MOMENTUM * self.momenta[at] + change
        self.shared[at] -= RATE * (change + MOMENTUM * self.momenta[at])
        for value, then in zip(self.values(at), sent, strict=True):
            value += self.shared[at] - then

    def train(self, until):
        for step in range(self.steps, until):
            shares = samples(step).tensor_split(sum(map(len, self.islands)))
            for (model, optimizer), ranks in zip(self.members, self.islands, strict=True):
                optimizer.zero_grad()
                loss_of(model, *dataset()[torch.cat([shares[rank] for rank in ranks])]).backward()
                optimizer.step()
            for turn, fragment in zip([2, 0], FRAGMENTS, strict=True):
                for at in fragment:
                    if (step + 1) % EVERY == turn:
                        self.due[at] = step + OVERLAP, [x.clone() for x in self.values(at)]
                    if self.due.get(at, [None])[0] == step:
                        self.apply(at)
        self.steps = until
        return self

    def become(self, sources):
        """Each new pod goes on with the state of one of the old ones."""
        self.islands = [[rank] for rank in range(len(sources))]
        self.members = [copy.deepcopy(self.members[source]) for source in sources]
        self.due = {at: (step, [x[s] for s in sources]) for at, (step, x) in self.due.items()}
        return self

    def result(self):
        for at in list(self.due):
            self.apply(at)
        for at in range(len(self.shared)):
            self.values(at)[0].copy_(self.mean(self.values(at)))
        return self.members[0][0]


def parallel(layout, within):
    model, group = new_model(), island(within)
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))


def own_loss(model, step):
    return loss_of(
        model, *dataset()[samples(step).tensor_split(dist.get_world_size())[dist.get_rank()]]
    )


def in_islands(comm, layout, within, backend, islands):
    initialize(backend)
    optimizer = wrap(model := parallel(layout, within))
    for step in range(STEPS):
        optimizer.zero_grad()
        own_loss(model, step).backward()
        optimizer.step()
        if step == 6:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    expected, probe = Oracle(islands).train(STEPS).result(), dataset()[samples(0)]
    with torch.no_grad():
        loss_of(model, *probe)
        optimizer.synchronize()
        torch.testing.assert_close(loss_of(model, *probe), loss_of(expected, *probe))
    if layout == "fsdp":
        model.reshard()
        states = [None] * comm.size
        dist.all_gather_object(states, optimizer.state_dict()["diloco"])
        neighbours = optimizer.state_dict() | {"diloco": states[comm.rank ^ 1]}
        expect(UsageError, [], lambda: optimizer.load_state_dict(neighbours), "another shard")
    check_weights(model, expected)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((3, 1), ("ddp", "zone", "paceline", [[0, 2], [1]])),
        ((2, 2), ("fsdp", "pod", "gloo", [[0, 1], [2, 3]])),
    ],
    ids=["ddp-in-zones", "fsdp-in-pods"],
)
def test_islands_average_at_every_step_and_fragments_in_turn(shape, arguments):
    job = run(in_islands, *shape, ["--zone", "a,b"], arguments)
    check(job, range(shape[0] * shape[1]))


def start_loop(model, **options):
    keeper._ISLANDS_VOTE_SECONDS = 1e-9
    optimizer = wrap(model)
    return optimizer, paceline.elastic.Loop(model=model, optimizer=optimizer, **options)


def train(model, optimizer, loop, **options):
    optimizer.zero_grad()
    loop.backward(own_loss(model, loop.step), **options)
    optimizer.step()


def loses_and_gains_a_pod(comm):
    initialize()
    optimizer, loop = start_loop(model := new_model(), save_every=1)
    if comm.rank == 0:
        with marker("worlds").open("a") as file:
            print(loop.step, comm.size, file=file)
    for step in loop.steps(STEPS):
        if step == 9 and loops.pod() == 1 and once("lost"):
            loops.lose_pod()
        if step == 14 and comm.size == 2:
            loops.let_in(1)
        train(model, optimizer, loop)
        # No island may get far ahead, or the job could end before the pod is missed.
        comm.barrier()
    worlds = [tuple(map(int, line.split())) for line in marker("worlds").read_text().splitlines()]
    (_, three), (lost, two), (joined, again) = worlds
    assert (three, two, again) == (3, 2, 3) and 7 <= lost <= 9 and 14 < joined < STEPS
    oracle = Oracle([[0], [1], [2]]).train(lost).become([0, 2]).train(joined).become([0, 1, 1])
    check_weights(model, oracle.train(STEPS).result())


def test_under_loop_each_pod_keeps_its_own_state_and_a_new_one_takes_a_peers(tmp_path):
    flags = ["--min-pods=2", "--max-restarts=1", *loops.gated(tmp_path)]
    check(run(loses_and_gains_a_pod, 3, flags=flags), range(3))


def resumes(comm, layout, folder, is_first_job):
    initialize()
    optimizer, loop = start_loop(model := parallel(layout, "pod"), folder=folder, save_every=1)
    for step in loop.steps(STEPS):
        assert is_first_job
        if step == 7 and comm.rank == 3 and once("died"):
            loops.die()
        if step == 11:
            break
        train(model, optimizer, loop, weight=1)
    if is_first_job:
        return loop.save()
    for _ in loop.steps(STEPS):
        train(model, optimizer, loop, weight=1)
    return check_weights(model, Oracle([[0, 1], [2, 3]]).train(STEPS).result())


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_restart_and_a_new_job_resume_in_the_middle_of_a_round(layout, tmp_path):
    for is_first in True, False:
        check(run(resumes, 2, 2, ["--max-restarts=1"], (layout, str(tmp_path), is_first)), range(4))


def resumes_in_other_zones(comm, folder, is_first_job):
    initialize()
    optimizer, loop = start_loop(model := parallel("fsdp", "zone"), folder=folder)
    for step in loop.steps(STEPS):
        if step == 11:
            break
        train(model, optimizer, loop)
    if is_first_job:
        return loop.save()
    for _ in loop.steps(STEPS):
        train(model, optimizer, loop)
    # The first ranks of both new islands were in the same old one.
    oracle = Oracle([[0, 1], [2, 3]]).train(11).become([0, 0])
    oracle.islands = [[0, 2], [1, 3]]
    return check_weights(model, oracle.train(STEPS).result())


def test_a_new_job_may_give_its_ranks_other_shards(tmp_path):
    for zones, is_first in ("a,a,b,b", True), ("a,b", False):
        job = run(resumes_in_other_zones, 4, 1, ["--zone", zones], (str(tmp_path), is_first))
        check(job, range(4))


def replaced_in_a_zone(comm):
    initialize()
    optimizer, loop = start_loop(model := parallel("ddp", "zone"), save_every=1)
    for step in loop.steps(STEPS + 1):
        if step == 9 and loops.pod() == 0 and once("lost"):
            loops.lose_pod()

        # The loop ends with gradients left.
        optimizer.zero_grad()
        loop.backward(own_loss(model, step))
        if step < STEPS:
            optimizer.step()
    check_weights(model, Oracle([[0, 2], [1]]).train(STEPS).result())
    expect(UsageError, [], lambda: wrap(parallel("fsdp", "zone")), "sharded differently on rank")


def test_a_new_pod_takes_the_state_of_its_own_island():
    check(run(replaced_in_a_zone, 3, flags=["--zone", "b,a", "--max-restarts=1"]), range(3))


@on_ranks((2, 1))
def test_ranks_begin_alike_and_an_overflow_on_one_keeps_them_in_step(comm):
    torch.manual_seed(comm.rank)
    model = torch.nn.Linear(200, 200)
    optimizer = DiLoCo(model, inner(model), every=3, fragments=1, compress="int8")
    assert (comm.allgather(weights(model)[None]) == weights(model)).all()
    scaler, before = torch.amp.GradScaler("cpu"), model(torch.ones(200)).square().mean()
    for step in range(10):
        optimizer.zero_grad()
        spoiled = float("inf") if (step, comm.rank) == (4, 1) else 1
        scaler.scale(model(torch.ones(200)).square().mean() * spoiled).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.synchronize(inner_state=False)
    assert (comm.allgather(weights(model)[None]) == weights(model)).all()
    assert weights(model).isfinite().all() and model(torch.ones(200)).square().mean() != before
    assert optimizer.state[model.bias]["step"] == 10 - comm.rank


def test_weights_that_are_loaded_after_a_synchronization_do_not_count_as_learned():
    model = new_model()
    optimizer = DiLoCo(
        model, inner(model), every=EVERY, outer=lambda shared: torch.optim.SGD(shared, 0.5)
    )
    loss_of(model, *dataset()[samples(0)]).backward()
    optimizer.step()
    optimizer.synchronize()
    model.load_state_dict(new_model().state_dict())
    optimizer.zero_grad()
    for _ in range(2 * EVERY):
        optimizer.step()
    check_weights(model, new_model())


def train_alone(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *dataset()[samples(step)]).backward()
        optimizer.step()


def saves_with_torch(comm, layout, folder):
    initialize()
    optimizer = wrap(model := parallel(layout, "pod"))
    for step in range(11):
        optimizer.zero_grad()
        own_loss(model, step).backward()
        optimizer.step()
    optimizer.synchronize(inner_state=False)
    expect(UsageError, [], lambda: torch_state(model, optimizer), "synchronize")
    expect(UsageError, [], lambda: dcp.save({"x": optimizer}, checkpoint_id=folder), "synchronize")
    optimizer.synchronize()
    dcp.save(torch_state(model, optimizer), checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_torchs_checkpoint_of_two_islands_resumes_in_one_process(layout, tmp_path):
    check(run(saves_with_torch, 2, 2, arguments=(layout, str(tmp_path))), range(4))
    optimizer = wrap(model := new_model())
    dcp.load(state := torch_state(model, optimizer), checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train_alone(model, optimizer, range(11, STEPS))
    optimizer.synchronize()
    oracle = Oracle([[0, 1], [2, 3]]).train(11)
    oracle.shared = [p.detach().clone() for p in oracle.result().parameters()]
    check_weights(model, oracle.become([0]).train(STEPS).result())


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_the_step_with_which_torch_makes_an_optimizers_state_does_not_count(kind):
    def trained(look):
        model = new_model()
        optimizer = DiLoCo(model, kind(model.parameters(), 0.02), every=EVERY)
        look(model, optimizer)
        model.load_state_dict({key: x + 1 for key, x in model.state_dict().items()})
        for first in 0, 5:
            train_alone(model, optimizer, range(first, first + 5))
            optimizer.zero_grad()
            optimizer.synchronize()
            look(model, optimizer)
        return model

    looked = trained(torch_state)
    check_weights(looked, trained(lambda model, optimizer: torch_state(model, optimizer.inner)))


@on_ranks((2, 1))
def test_a_parameter_may_have_state_in_only_one_island(comm):
    optimizer = wrap(model := new_model())
    loss_of(model, *dataset()[samples(comm.rank)]).backward()
    model[2 * comm.rank].bias.grad = None
    optimizer.step()
    optimizer.synchronize()
    assert set(optimizer.state) == {model[0].weight, model[2].weight}
    moment = optimizer.state[model[2].weight]["exp_avg"]
    assert (comm.allgather(moment[None]) == moment).all()


def test_saving_and_loading_disturb_no_outer_optimizer_even_with_another_schedule():
    def trained(reloads):
        def make(**options):
            return DiLoCo(model, inner(model), outer=torch.optim.AdamW, **options)

        model = new_model()
        optimizer = make(every=EVERY, fragments=2)
        for step in range(2 * EVERY + 2):
            if reloads:
                state, optimizer = optimizer.state_dict(), make(every=EVERY, fragments=2)
                optimizer.load_state_dict(state)
            train_alone(model, optimizer, [step])
        optimizer.synchronize()
        (other := make(every=2, fragments=1)).load_state_dict(optimizer.state_dict())
        for key, state in optimizer.state_dict()["state"].items():
            outer = other.state_dict()["state"][key]["diloco"]["outer"]
            torch.testing.assert_close(outer["exp_avg"], state["diloco"]["outer"]["exp_avg"])
            assert outer["exp_avg"].any()
        return model

    check_weights(trained(reloads=True), trained(reloads=False))


def test_the_stored_state_opens_and_mistakes_are_named():
    optimizer = wrap(model := new_model())
    stored = torch.load(Path(__file__).with_name("fixtures") / "diloco-2.pt")
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    train_alone(model, optimizer, range(7, STEPS))
    optimizer.synchronize()
    check_weights(model, Oracle([[0]]).train(STEPS).result())

    mistakes = {
        "less than every": lambda: DiLoCo(model, inner(model), every=4, overlap=4),
        "model and then its optimizer": lambda: DiLoCo(inner(model), model),
        "that the model lacks": lambda: DiLoCo(model, inner(new_model())),
        "bfloat16 or int8": lambda: wrap(model, compress="int4"),
        "only change after": lambda: DiLoCo(model, inner(model)).load_state_dict(
            stored["optimizer"]
        ),
        "take its state_dict": lambda: copy.deepcopy(optimizer),
        'a "pod" or a "zone"': lambda: island("rack"),
    }
    for text, mistake in mistakes.items():
        expect(UsageError, [], mistake, text)
    given = {"model": model, "first": optimizer, "second": inner(model)}
    expect(UsageError, [], lambda: paceline.elastic.Loop(**given), "what second changes")
    model[0].requires_grad_(False)
    expect(UsageError, [], wrap(model).step, "was frozen")
