"""The demo, against one process."""

import re
import sys

import digits
import numpy as np
from jobs import PACELINE, finish, on_ranks


def test_the_demo_reaches_95_percent():
    job = finish([PACELINE, "run", "-n", "4", "--", sys.executable, digits.__file__])
    assert job.returncode == 0, job.stderr
    assert "all 4 ranks hold the same weights" in job.stdout
    assert float(re.fullmatch(r"held-out accuracy: (.*)%", job.stdout.splitlines()[-1])[1]) >= 95


@on_ranks((4, 1), (3, 2))
def test_the_weights_are_those_of_one_process_on_the_same_batches(comm):
    images, _, labels, _ = digits.load()
    ours = digits.train(comm, images, labels, epochs=3)

    weights = digits.initial_weights(seed=0)
    gradient, velocity = np.empty_like(weights), np.zeros_like(weights)
    for epoch in (1, 2, 3):
        for batch in digits.batches(len(labels), epoch):
            digits.backward(weights, images[batch], labels[batch], gradient)
            velocity = digits.MOMENTUM * velocity + gradient / len(batch)
            weights -= digits.LEARNING_RATE * velocity

    assert np.abs(weights - digits.initial_weights(seed=0)).max() > 0.1
    np.testing.assert_allclose(ours, weights, rtol=0, atol=1e-5)
    assert comm.allgather(ours).tobytes() == ours.tobytes() * comm.size
