"""The examples, each against one process or an independent oracle."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import fft
import fork_server
import mesh
import numpy as np
import paceline
import pytest
from jobs import PACELINE, ROOT, finish, on_ranks


def output(name, pods, ranks_per_pod=1):
    shape = ["-n", str(pods), "--ranks-per-pod", str(ranks_per_pod)]
    program = ["sh"] if name.endswith(".sh") else fork_server.python(*fork_server.SCIKIT_LEARN)
    job = finish([PACELINE, "run", *shape, "--", *program, ROOT / "examples" / name])
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.fixture(scope="module")
def trees():
    """Imported late, since every rank imports this file and scikit-learn is slow to load."""
    import trees

    return trees


@pytest.fixture(scope="module")
def forest(trees):
    """The trees of one process."""
    rows, _, labels, _ = trees.load()
    with paceline.connect() as comm:
        return trees.train(comm, rows, labels)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_any_number_of_ranks_grows_the_same_accurate_trees(trees, forest, ranks):
    printed = output("trees.py", ranks)
    assert (
        f"{ranks} ranks grew {trees.TREES} trees (SHA-256 {trees.digest(forest)[:16]})" in printed
    )
    assert float(re.search(r"held-out accuracy: (.*)%", printed)[1]) >= 93


def test_the_first_tree_is_that_of_a_search_without_histograms(trees, forest):
    rows, _, labels, _ = trees.load()
    tree, gradients = forest[0], 0.5 - labels
    edges = np.linspace(rows.min(axis=0), rows.max(axis=0), trees.BINS + 1)[1:-1]

    def gain(*sides):
        return sum(gradients[side].sum() ** 2 / (side.sum() / 4 + 1) for side in sides)

    reached = [np.ones(len(rows), bool)]
    for node, (feature, threshold) in enumerate(zip(tree.features, tree.thresholds, strict=True)):
        here, above = reached[node], rows[:, feature] > threshold
        splits = (rows[:, column] > edge for (_, column), edge in np.ndenumerate(edges))
        best = max(gain(here & ~split, here & split) for split in splits)
        reached += [here & ~above, here & above]
        assert gain(*reached[-2:]) == pytest.approx(best)
    steps = [-gradients[leaf].sum() / (leaf.sum() / 4 + 1) for leaf in reached[-len(tree.leaves) :]]
    np.testing.assert_allclose(tree.leaves, trees.LEARNING_RATE * np.array(steps))


@on_ranks((1, 1), (3, 1), (2, 2))
def test_the_fft_of_uneven_slabs_is_numpys(comm):
    rng = np.random.default_rng(0)
    for shape in [(1, 1, 1), (2, 3, 5), (13, 2, 7), (67, 50, 33)]:
        whole = rng.normal(size=shape) + 1j * rng.normal(size=shape)
        cuts = np.sort(rng.integers(0, shape[0] + 1, comm.size - 1))
        slab, want = (np.split(array, cuts)[comm.rank] for array in (whole, np.fft.fftn(whole)))
        np.testing.assert_allclose(fft.fftn(comm, slab), want, rtol=0, atol=1e-9)


def test_the_fft_example_runs():
    printed = output("fft.py", 4)
    assert "slabs of [2, 9, 14, 20] planes" in printed
    assert float(printed.split()[-1]) < 1e-9


@on_ranks((2, 2), (3, 2))
def test_the_mesh_gives_the_weights_of_an_unsharded_loop(comm):
    ours = mesh.train(comm, steps=30)

    start = mesh.initial_weights()
    w1, w2 = start[:, : mesh.INPUTS].T, start[:, mesh.INPUTS :]
    v1 = v2 = 0
    for step in range(1, 31):
        x, y = mesh.batch(step)
        hidden = np.maximum(x @ w1, 0)
        delta = (hidden @ w2 - y) / len(x)
        v1 = mesh.MOMENTUM * v1 + x.T @ np.where(hidden > 0, delta @ w2.T, 0)
        v2 = mesh.MOMENTUM * v2 + hidden.T @ delta
        w1, w2 = w1 - mesh.LEARNING_RATE * v1, w2 - mesh.LEARNING_RATE * v2

    assert np.abs(ours - start).max() > 0.1
    np.testing.assert_allclose(ours, np.hstack([w1.T, w2]), rtol=0, atol=1e-10)
    assert comm.allgather(ours).tobytes() == ours.tobytes() * comm.size


def test_the_mesh_example_learns():
    losses = [float(line.split()[-1]) for line in output("mesh.py", 2, 2).splitlines()]
    assert losses[-1] < losses[0] / 50


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_shell_script_takes_part_in_each_call():
    lines = (line.split(maxsplit=3) for line in output("curl.sh", 3).splitlines())
    assert {(int(rank), call): json.loads(result) for _, rank, call, result in lines} == {
        (rank, call): result
        for rank, passed in enumerate([102, 100, 101])
        for call, result in [
            ("allreduce", [3, 3, 1.5]),
            ("allgather", [0, 1, 4]),
            ("broadcast", [[1, 2], [3, 4]]),
            ("sendrecv", [passed]),
        ]
    }


@pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed")
def test_the_rust_program_finds_the_centres_of_its_three_clouds():
    # The same packages as in `make test-rust` have the same features, and so are built already.
    packages = ["--workspace", "--exclude=paceline-python", "--exclude=paceline-operator"]
    build = ["cargo", "build", "--locked", *packages, "--example=kmeans"]
    built = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT, text=True)
    program = next(
        filter(None, (json.loads(line).get("executable") for line in built.splitlines()))
    )
    index = np.arange(30_000)
    offsets = np.stack([index * 37 % 101, index * 59 % 103], axis=1)
    want = offsets.reshape(-1, 3, 2).mean(axis=0) + np.array([[0, 0], [400, 100], [100, 500]])
    for words in ([program], [PACELINE, "run", "-n", "2", "--ranks-per-pod", "2", "--", program]):
        job = finish(words)
        assert job.returncode == 0, job.stderr
        np.testing.assert_allclose(json.loads(job.stdout.split("centres: ")[1]), want, rtol=1e-14)


def test_xgboost_grows_the_model_of_one_process():
    import boosting
    import xgboost

    rows, test_rows, labels, test_labels = boosting.load()
    booster = xgboost.train(boosting.PARAMETERS, xgboost.DMatrix(rows, labels), boosting.ROUNDS)
    predicted = booster.predict(xgboost.DMatrix(test_rows))
    digest = hashlib.sha256(predicted.tobytes()).hexdigest()[:16]
    assert output("boosting.py", 3).count(f"predictions {digest}") == 3
    assert np.mean(predicted == test_labels) >= 0.93


def test_accelerate_fine_tunes_a_pretrained_model():
    python = fork_server.python(*fork_server.FRAMEWORKS)
    script = [*python, ROOT / "examples/finetune.py", "--epochs", "1"]
    job = finish([PACELINE, "run", "-n", "2", "--replace-gloo", "--", *script])
    if "couldn't connect to" in job.stderr:
        pytest.skip("the model hub cannot be reached")
    assert job.returncode == 0 and "groups run on Paceline" in job.stderr, job.stderr
    assert float(re.search(r"held-out accuracy: (.*)%", job.stdout)[1]) >= 80


def test_a_language_model_is_fine_tuned_while_a_pod_is_lost(tmp_path):
    """The example's own model would take minutes, so this one has only its tokenizer."""
    import transformers

    try:
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(
            tmp_path
        )
    except OSError:
        pytest.skip("the model hub cannot be reached")
    config = transformers.GPT2Config(n_positions=32, n_embd=16, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    script = [ROOT / "examples/elastic_language_model.py", "--model", tmp_path, "--samples", "120"]
    python = fork_server.python(*fork_server.FRAMEWORKS)
    words = [PACELINE, "run", "-n", "2", "--min-pods", "1", "--", *python, *script]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        before = job.stdout.readline()
        assert "step 2\n" in job.stdout
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(children[-1]), signal.SIGKILL)
        after = job.stdout.readlines()[-1]
    assert job.returncode == 0 and "after 10 steps, on 1 ranks" in after, after
    assert float(after.split()[-1]) < float(before.split()[-1])
