"""Trains a small network on a 2 x 2 mesh: tensor-parallel one way, data-parallel the other.

    paceline run -n 2 --ranks-per-pod 2 -- python examples/mesh.py

The ranks of a tensor group, [0, 1] or [2, 3], see the same examples, and each holds half of the
hidden units. The ranks of a data group, [0, 2] or [1, 3], hold the same hidden units and split each
batch. They also shard the optimizer's state: each keeps the momentum of one block of the weights.
"""

import numpy as np
import paceline
from numpy.typing import NDArray

Floats = NDArray[np.float64]

INPUTS, HIDDEN, OUTPUTS = 8, 50, 3
BATCH = 64
STEPS = 200
LEARNING_RATE = 0.03
MOMENTUM = 0.9


def initial_weights() -> Floats:
    """A row for each hidden unit: its weights from the inputs, then those to the outputs."""
    return np.random.default_rng(0).normal(0, 0.2, (HIDDEN, INPUTS + OUTPUTS))


def batch(step: int) -> tuple[Floats, Floats]:
    """Random inputs, and the targets that the network should learn for them."""
    inputs = np.random.default_rng(step).normal(size=(BATCH, INPUTS))
    return inputs, np.abs(inputs[:, :OUTPUTS]) - inputs[:, -OUTPUTS:]


def block(group: paceline.Communicator, array: Floats) -> Floats:
    """A view of this rank's rows, cut as `reduce_scatter` cuts them."""
    return np.array_split(array, group.size)[group.rank]


def train(comm: paceline.Communicator, steps: int = STEPS) -> Floats:
    """Trains the network, and returns all of its weights on every rank."""
    pairs = paceline.Grouping.consecutive(comm.size, 2)
    with comm.group(pairs) as tensor, comm.group(pairs.transpose()) as data:
        weights = block(tensor, initial_weights()).copy()
        first, second = weights[:, :INPUTS], weights[:, INPUTS:]
        owned = block(data, weights).copy()
        velocity = np.zeros_like(owned)

        for step in range(1, steps + 1):
            inputs, targets = (block(data, array) for array in batch(step))
            # Each rank's hidden units give a partial output, and the tensor group adds those up.
            hidden = np.maximum(inputs @ first.T, 0)
            errors = tensor.allreduce(hidden @ second, label="outputs") - targets

            hidden_errors = errors @ second.T * (hidden > 0)
            gradient = np.hstack([hidden_errors.T @ inputs, hidden.T @ errors]) / BATCH

            # Each rank gets the summed gradient of the rows it owns, and updates only those.
            velocity = MOMENTUM * velocity + data.reduce_scatter(gradient, label="gradient")
            owned -= LEARNING_RATE * velocity
            data.allgather(owned, out=weights, label="weights")

            if step == 1 or step % 50 == 0:
                loss = float(data.allreduce((errors**2).sum(), label="loss")) / (2 * BATCH)
                if comm.rank == 0:
                    print(f"step {step:3}/{steps}  loss {loss:.4f}")
        whole: Floats = tensor.allgather(weights)
        return whole


def main() -> None:
    with paceline.connect() as comm:
        if comm.size % 2:
            raise SystemExit(f"the mesh needs an even number of ranks, not {comm.size}")
        train(comm)


if __name__ == "__main__":
    main()
