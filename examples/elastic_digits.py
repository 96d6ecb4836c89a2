"""Trains the network of `digits.py`, and goes on while pods fail, leave and join.

    paceline run -n 4 --min-pods 2 -- python examples/elastic_digits.py --pause 0.05

Try killing a rank while it runs. A step's batch does not depend on the number of ranks, so the
result is the same as without the failure, apart from rounding.
"""

import argparse
import hashlib
import math
import time

import digits
import numpy as np
import paceline


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of digits, elastically.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    arguments = parser.parse_args()
    images, test_images, labels, test_labels = digits.load()
    steps_an_epoch = math.ceil(len(labels) / digits.BATCH)
    weights = digits.initial_weights(seed=0)
    velocity, gradient = np.zeros_like(weights), np.zeros_like(weights)

    def mean_gradient(comm: paceline.Communicator, step: int) -> digits.Floats:
        epoch, position = divmod(step, steps_an_epoch)
        batch = list(digits.batches(len(labels), epoch + 1))[position]
        mine = np.array_split(batch, comm.size)[comm.rank]
        digits.backward(weights, images[mine], labels[mine], gradient)
        time.sleep(arguments.pause)
        comm.allreduce(gradient, out=gradient, label="gradient")
        return np.divide(gradient, len(batch), out=gradient)

    training, world = paceline.elastic.Training([weights, velocity], save_every=10), None
    for mean in training.steps(mean_gradient, until=arguments.epochs * steps_an_epoch):
        velocity[...] = digits.MOMENTUM * velocity + mean
        weights -= digits.LEARNING_RATE * velocity
        if training.comm is not world:
            world = training.comm
            print(f"rank {world.rank} of {world.size} from step {training.step}")

    right = digits.forward(weights, test_images)[1].argmax(axis=1) == test_labels
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
    print(f"weights {digest} after {training.step} steps; held-out accuracy: {right.mean():.2%}")


if __name__ == "__main__":
    main()
